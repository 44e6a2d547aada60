//! Recordings, through the reader, the model, the rules and every report.

use clap::ValueEnum;
use skillspy_analysis::{
    Analysis,
    model::{Measure, Model},
    policy::Policy,
};
use skillspy_event::recording::Reader;
use skillspy_views::report::{self, Format, Options, stacks::Scope};

/// The limit is low, so that the code that drops old requests runs too.
const KEPT_REQUESTS: usize = 8;

/// The input may be compressed or not. Returns how many events were read.
pub fn recording(input: &[u8]) -> usize {
    let Ok((header, mut reader)) = Reader::new(input) else { return 0 };
    let (mut model, mut events) = (Model::new(header, KEPT_REQUESTS), 0);
    while let Ok(Some(event)) = reader.next_event() {
        model.apply(event);
        events += 1;
    }
    let analysis = Analysis::of(&model, &Policy::default());
    let measure = Measure::value_variants()[events % Measure::value_variants().len()];
    let options = Options { scope: Scope { measure, ..Scope::default() }, ..Options::default() };
    for &format in Format::value_variants() {
        // A refusal is as good as a report.
        let _ = report::write(&analysis, format, &options, &mut std::io::sink());
    }
    events
}
