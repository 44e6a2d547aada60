//! `skillspy demo`: its flags, and `--replay`, which works on any host.

use super::{
    output,
    replay::{KEPT_REQUESTS, Replay},
    signals::Signals,
    trace_flags::TraceFlags,
    tui_loop, units,
};
use crate::{config::Config, live};
use anyhow::Result;
use skillspy_analysis::{Analysis, model::Model};
use skillspy_event::{Nanos, recording::Writer};
use skillspy_views::{
    report::{self, Format, Options},
    tui::Source,
};
use std::{path::PathBuf, process::ExitCode, time::Duration};

/// Made by `skillspy demo --duration 30s -o FILE`.
pub const RECORDING: &[u8] = include_bytes!("../../demo/demo.spy");

#[derive(clap::Args)]
pub struct Arguments {
    /// Play a recording of the demo, which needs neither root nor Node
    #[arg(long, conflicts_with_all = ["node", "duration", "budget", "user_from", "internals", "keep_values", "no_probes", "otlp", "metrics"])]
    replay: bool,
    /// The Node to run it on
    #[arg(long, default_value = "node", value_name = "PATH")]
    pub node: PathBuf,
    /// How long to trace when there is no terminal
    #[arg(short, long, default_value = "15s", value_parser = units::duration)]
    pub duration: Duration,
    /// Also write a recording
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Overwrite it if it exists
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub tracing: TraceFlags,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    if arguments.replay { replay(arguments) } else { live::commands::demo::run(arguments) }
}

fn replay(arguments: &Arguments) -> Result<ExitCode> {
    let config = Config::load(arguments.tracing.config.as_deref())?;
    let open = || Replay::new(RECORDING, arguments.tracing.pseudonymize);
    if let Some(path) = &arguments.output {
        output::write(Some(path), arguments.force, |out| {
            let mut replay = open()?;
            let mut writer = Writer::new(out, &replay.header)?;
            while let Some(event) = replay.next_event()? {
                writer.write(&event)?;
            }
            Ok(writer.finish().map(drop)?)
        })?;
    }
    let mut replay = open()?;
    if !tui_loop::has_terminal() {
        return print(&replay.fold(0..=Nanos::MAX)?, &config);
    }
    let model = Model::new(replay.header.clone(), KEPT_REQUESTS);
    tui_loop::run(model, &config.policy, Source::Replay, &mut replay.paced(), &Signals::catch()?)?;
    Ok(ExitCode::SUCCESS)
}

pub fn print(model: &Model, config: &Config) -> Result<ExitCode> {
    output::write(None, false, |out| {
        report::write(&Analysis::of(model, &config.policy), Format::Text, &Options::default(), out)
    })?;
    Ok(ExitCode::SUCCESS)
}
