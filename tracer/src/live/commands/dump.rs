//! `skillspy dump`

use super::{earlier_dump::EarlierDump, selection::Selection};
use crate::cli::{output, progress::Progress};
use anyhow::Result;
use skillspy_analysis::model::Model;
use skillspy_live::{target::Target, trace};
use skillspy_views::report::{self, DumpFormat};
use std::{path::PathBuf, process::ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    #[arg(short, long, default_value = "text", ignore_case = true)]
    format: DumpFormat,
    /// List the state of Node's own modules too
    #[arg(long)]
    internals: bool,
    /// An earlier `dump --format json` of the same process, to show what has grown since
    #[arg(long, value_name = "FILE")]
    since: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let earlier = arguments.since.as_deref().map(EarlierDump::read).transpose()?;
    let target = Target::open(arguments.selection.server()?)?;
    let mut header = trace::header_for(&target);
    let at_ns = earlier.as_ref().map_or(Ok(0), |earlier| earlier.backdate(&mut header))?;
    let mut model = Model::new(header, 0);
    let progress = Progress::spinner("reading the heap");
    let mut events = trace::snapshot(&target, arguments.internals, at_ns)?;
    if let Some(earlier) = earlier {
        events = earlier.merge_into(events);
    }
    for event in events {
        model.apply(event);
    }
    drop(progress);
    output::write(None, false, |out| report::write_dump(&model, arguments.format, out))?;
    Ok(ExitCode::SUCCESS)
}
