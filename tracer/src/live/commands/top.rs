//! `skillspy top`

use super::{
    selection::Selection,
    session::{Session, Setup},
};
use crate::cli::{
    signals::Signals,
    trace_flags::TraceFlags,
    tui_loop::{self, has_terminal},
};
use anyhow::{Result, ensure};
use skillspy_analysis::model::Model;
use skillspy_views::tui::Source;
use std::{io, path::PathBuf, process::ExitCode};

/// The screen analyzes the model several times a second, so it keeps fewer requests than a report.
const KEPT_REQUESTS: usize = 50_000;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// Also write a recording
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite it if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    tracing: TraceFlags,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let servers = arguments.selection.servers(arguments.tracing.subprocesses)?;
    if !has_terminal() {
        // If the PID is wrong too, that is the more useful error.
        skillspy_live::target::Target::open(servers.first)?;
    }
    ensure!(
        has_terminal(),
        "top needs a terminal. Without one, use `skillspy record --pid {} -o FILE`",
        servers.first
    );
    // If `top` runs in the background, this suspends it now, and not once its probes are on.
    let _ = rustix::termios::tcdrain(io::stdin());
    let setup = Setup::of(&arguments.tracing)?;
    show(Session::start(
        servers,
        setup,
        arguments.output.as_deref(),
        arguments.force,
        Signals::catch()?,
    )?)
}

pub fn show(mut session: Session) -> Result<ExitCode> {
    let model = Model::new(session.header().clone(), KEPT_REQUESTS);
    let signals = session.signals.clone();
    tui_loop::run(model, &session.config().policy, Source::Live, &mut session, &signals)?;
    session.finish()?;
    Ok(ExitCode::SUCCESS)
}
