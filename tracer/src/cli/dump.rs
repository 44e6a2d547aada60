//! `skillspy dump`

use super::{output, progress::Progress, selection::Selection};
use crate::{
    model::Model,
    report::{self, DumpFormat},
    target::Target,
    trace,
};
use anyhow::Result;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    #[arg(short, long, default_value = "text", ignore_case = true)]
    format: DumpFormat,
    /// List the state of Node's own modules too
    #[arg(long)]
    internals: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let target = Target::open(arguments.selection.server()?)?;
    let mut model = Model::new(trace::header_for(&target), 0);
    let progress = Progress::spinner("reading the heap");
    trace::snapshot(&target, arguments.internals)?.into_iter().for_each(|event| model.apply(event));
    drop(progress);
    output::write(None, false, |out| report::write_dump(&model, arguments.format, out))?;
    Ok(ExitCode::SUCCESS)
}
