//! `skillspy report`

use super::output;
use crate::{
    event::{Event, recording},
    model::Model,
    report::{self, Format},
};
use anyhow::{Context, Result, ensure};
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

pub const KEPT_REQUESTS: usize = 2_000_000;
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
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let model = replay(&arguments.file)?;
    let output = arguments.output.as_deref();
    let is_input = output.and_then(|path| path.canonicalize().ok())
        == Some(arguments.file.canonicalize().unwrap_or_default());
    ensure!(!is_input, "the report would overwrite its own recording. Give -o another name");
    output::write(output, arguments.force, |out| report::write(&model, arguments.format, out))?;
    Ok(ExitCode::SUCCESS)
}

fn replay(path: &Path) -> Result<Model> {
    let (header, mut reader) = recording::open(path)?;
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
