//! `skillspy top`

use super::session::{Session, Tracing};
use crate::{
    model::Model,
    tui::{Screen, Wish},
};
use anyhow::{Result, ensure};
use std::{
    io::{self, IsTerminal},
    path::PathBuf,
    process::ExitCode,
    thread,
    time::Duration,
};

const KEPT_REQUESTS: usize = 50_000;
const KEY_INTERVAL: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Arguments {
    /// The Node process to trace
    #[arg(short, long)]
    pid: u32,
    /// Also write a recording
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Overwrite it if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    tracing: Tracing,
}

pub fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    if !has_terminal() {
        // A wrong PID is the more useful thing to hear of.
        crate::target::Target::open(arguments.pid)?;
    }
    ensure!(
        has_terminal(),
        "top needs a terminal. Without one, use `skillspy record --pid {} -o FILE`",
        arguments.pid
    );
    // In the background, this stops the process now, and not once its probes are on.
    let _ = rustix::termios::tcdrain(io::stdin());
    watch(Session::start(
        arguments.pid,
        &arguments.tracing,
        arguments.output.as_deref(),
        arguments.force,
    )?)?;
    Ok(ExitCode::SUCCESS)
}

/// Shows the trace until the user leaves, also after the target has exited.
pub fn watch(mut session: Session) -> Result<()> {
    let mut model = Model::new(session.header.clone(), KEPT_REQUESTS);
    let mut screen = Screen::open()?;
    // A terminal that has hung up fails to update, and the recording must still be completed.
    while !session.is_interrupted() {
        let wish = screen.update(&model, &session.config).unwrap_or(Wish::Leave);
        if wish == Wish::Leave {
            break;
        }
        if wish == Wish::Suspend || session.should_suspend() {
            session.suspend(|stop| screen.put_away_for(stop));
        }
        match session.next()? {
            Some(events) => events.into_iter().for_each(|event| model.apply(event)),
            None => thread::sleep(KEY_INTERVAL),
        }
    }
    drop(screen);
    session.stop_after(Duration::ZERO);
    while session.next()?.is_some() {}
    Ok(())
}
