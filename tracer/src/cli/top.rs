//! `skillspy top`

use super::{
    selection::Selection,
    session::{Session, Setup, Tracing},
    signals::Signals,
    watch::{self, has_terminal},
};
use anyhow::{Result, ensure};
use skillspy_analysis::model::Model;
use skillspy_views::tui::Source;
use std::{io, path::PathBuf, process::ExitCode};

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
    tracing: Tracing,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let servers = arguments.selection.servers(arguments.tracing.subprocesses)?;
    if !has_terminal() {
        // A wrong PID is the more useful thing to hear of.
        skillspy_live::target::Target::open(servers.0)?;
    }
    ensure!(
        has_terminal(),
        "top needs a terminal. Without one, use `skillspy record --pid {} -o FILE`",
        servers.0
    );
    // In the background, this stops the process now, and not once its probes are on.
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
    let (model, signals) =
        (Model::new(session.header.clone(), KEPT_REQUESTS), session.signals.clone());
    watch::watch(model, &session.config.clone().policy, Source::Live, &mut session, &signals)?;
    session.finish()?;
    Ok(ExitCode::SUCCESS)
}
