//! Recordings, through the reader, the model, the rules and every report.

use crate::{
    config::Config,
    event::recording::Reader,
    model::Model,
    report::{self, Analysis, Format},
};
use clap::ValueEnum;

/// Few, so that requests are retired too.
const KEPT_REQUESTS: usize = 8;

/// Input that is not compressed is compressed first. Returns how many events were read.
pub fn recording(input: &[u8]) -> usize {
    let compressed = input.starts_with(b"{").then(|| zstd::encode_all(input, -5).ok()).flatten();
    let Ok((header, mut reader)) = Reader::new(compressed.as_deref().unwrap_or(input)) else {
        return 0;
    };
    let (mut model, mut events) = (Model::new(header, KEPT_REQUESTS), 0);
    while let Ok(Some(event)) = reader.next_event() {
        model.apply(event);
        events += 1;
    }
    let analysis = Analysis::of(&model, &Config::default());
    for &format in Format::value_variants() {
        // A refusal is as good as a report.
        let _ = report::write(&analysis, format, &report::Options::default(), &mut std::io::sink());
    }
    events
}
