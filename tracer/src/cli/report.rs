//! `skillspy report`

use super::{output, say};
use crate::{
    config::Config,
    event::{Event, recording},
    model::Model,
    report::{self, Analysis, Format, blind_spots, words},
    rules::Severity,
};
use anyhow::{Context, Result, ensure};
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

pub const KEPT_REQUESTS: usize = 2_000_000;
const FOUND: u8 = 1;
const TOO_LITTLE_SEEN: u8 = 3;
const CUT_OFF: &str = "the recording was cut off: it is read up to its last whole event";

#[derive(clap::Args)]
pub struct Arguments {
    /// A recording, from `record` or `top -o`
    file: PathBuf,
    #[arg(short, long, default_value = "text", ignore_case = true)]
    format: Format,
    /// Write here, and not to stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite it if it exists
    #[arg(long)]
    force: bool,
    /// Workflows, private tools, silences and more, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Exit with 1 if a finding is at least this grave, and with 3 if too little was seen to pass
    #[arg(long, value_name = "SEVERITY", ignore_case = true)]
    fail_on: Option<Severity>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let config = Config::load(arguments.config.as_deref())?;
    let model = replay(&arguments.file)?;
    let analysis = Analysis::of(&model, &config);
    let output = arguments.output.as_deref();
    let is_input = output.and_then(|path| path.canonicalize().ok())
        == Some(arguments.file.canonicalize().unwrap_or_default());
    ensure!(!is_input, "the report would overwrite its own recording. Give -o another name");
    output::write(output, arguments.force, |out| report::write(&analysis, arguments.format, out))?;
    Ok(arguments
        .fail_on
        .or(config.fail_on)
        .map_or(ExitCode::SUCCESS, |threshold| verdict(&analysis, threshold)))
}

fn verdict(analysis: &Analysis, threshold: Severity) -> ExitCode {
    let failing = analysis.findings.iter().filter(|finding| finding.severity >= threshold).count();
    if failing > 0 {
        say(&format!(
            "skillspy: {} at {} or above",
            words::count(failing as u64, "finding"),
            words::variant(threshold)
        ));
        return FOUND.into();
    }
    let Some(reason) = blind_spots::too_little_seen(analysis.model, &analysis.users) else {
        return ExitCode::SUCCESS;
    };
    say(&format!(
        "skillspy: too little was seen to pass: {reason}. The report's coverage has more"
    ));
    TOO_LITTLE_SEEN.into()
}

fn replay(path: &Path) -> Result<Model> {
    let (header, mut reader) = recording::Reader::new(std::fs::File::open(path)?)?;
    let mut model = Model::new(header, KEPT_REQUESTS);
    while let Some(event) =
        reader.next_event().with_context(|| format!("cannot read {}", path.display()))?
    {
        model.apply(event);
    }
    if model.end.is_none() {
        model.apply(Event::BlindSpot { text: CUT_OFF.into() });
    }
    Ok(model)
}
