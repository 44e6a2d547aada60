//! `skillspy record`

use super::{
    launch::Launch,
    selection::Selection,
    session::{Session, Setup},
};
use crate::cli::{
    output, progress::Progress, say, signals::Signals, trace_flags::TraceFlags, units,
};
use anyhow::Result;
use skillspy_analysis::{gaps, words::count};
use skillspy_event::{EndReason, Event, bounded::BoundedQueue};
use skillspy_live::target::privileges;
use std::{
    ffi::OsString, os::unix::fs::MetadataExt, path::PathBuf, process::ExitCode, time::Duration,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// The recording to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Overwrite it if it exists
    #[arg(long)]
    force: bool,
    /// How long to record, such as 30s or 5m. Without it, until Ctrl-C or the target's exit
    #[arg(short, long, value_parser = units::duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    tracing: TraceFlags,
    /// Start this and trace it. Its input, output, signals and exit status are passed through
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "selection")]
    command: Vec<OsString>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let Arguments { tracing, output, force, .. } = arguments;
    let setup = Setup::of(tracing)?.for_at_most(arguments.duration);
    if arguments.command.is_empty() {
        let servers = arguments.selection.servers(tracing.subprocesses)?;
        record(
            arguments,
            Session::start(servers, setup, Some(output), *force, Signals::catch()?)?,
        )?;
        return Ok(ExitCode::SUCCESS);
    }
    if !tracing.no_probes {
        privileges::require_for_probes()?;
    }
    let (file, destination) = output::create(output, *force)?;
    let traced = Launch::start(&arguments.command).map(|mut launch| {
        let session = launch.await_server().and_then(|servers| {
            Session::start(servers, setup, Some(output), true, launch.signals.clone())
        });
        launch.release_input();
        // The client is now talking to the command, which must outlive any trouble of ours.
        if let Err(error) = session.and_then(|session| record(arguments, session)) {
            say(&format!("skillspy: the command is not traced: {error:#}"));
        }
        launch
    });
    if file.metadata().is_ok_and(|file| file.is_file() && file.len() == 0 && file.nlink() > 0) {
        let _ = destination.remove();
    }
    traced?.finish()
}

const MAX_REMEMBERED_WARNINGS: usize = 64;

/// What has been recorded so far.
#[derive(Clone, Copy, Default, PartialEq)]
struct Totals {
    requests: u64,
    lost_events: u64,
    memory_breakdowns: u64,
}

impl Totals {
    fn describe(&self, no_probes: bool) -> String {
        if no_probes {
            return count(self.memory_breakdowns, "memory breakdown");
        }
        format!(
            "{}, with {} lost",
            count(self.requests, "request"),
            count(self.lost_events, "event")
        )
    }
}

fn record(arguments: &Arguments, mut session: Session) -> Result<()> {
    let file = arguments.output.display();
    let no_probes = arguments.tracing.no_probes;
    let owns_terminal = session.signals.owns_terminal;
    let target = &session.header().target;
    let advice = if owns_terminal { ". Ctrl-C ends it" } else { "" };
    say(&format!("recording process {} (Node {}) to {file}{advice}", target.pid, target.node));
    session.announce();
    let progress = if owns_terminal { Progress::spinner("") } else { Progress::hidden() };
    let say_above_spinner = |line: &str| progress.0.suspend(|| say(line));
    let mut totals = Totals::default();
    // Some gaps are reported both at the start and at the end.
    let mut warned = BoundedQueue::<_, MAX_REMEMBERED_WARNINGS>::default();
    progress.0.set_message(totals.describe(no_probes));
    while let Some(events) = session.next_headless()? {
        let before = totals;
        for event in events {
            match event {
                Event::Request(_) => totals.requests += 1,
                Event::Death { oom_kill: Some(true), .. } => {
                    say_above_spinner("its cgroup counted an OOM kill")
                }
                Event::MemoryBreakdown(_) => totals.memory_breakdowns += 1,
                Event::Gap { wire, other, .. } => totals.lost_events += wire + other,
                Event::BlindSpot { text, .. } if !warned.contains(&text) => {
                    say_above_spinner(&format!("warning: {text}"));
                    warned.push(text);
                }
                Event::End { reason: EndReason::TargetExited, .. } => {
                    say_above_spinner("the target has exited")
                }
                _ => {}
            }
        }
        if totals != before {
            progress.0.set_message(totals.describe(no_probes));
        }
    }
    drop(progress);
    if let Some(text) = session.telemetry().delivery().as_ref().and_then(gaps::export) {
        say(&format!("warning: {text}"));
    }
    say(&format!("saved {}. Read it with: skillspy report {file}", totals.describe(no_probes)));
    Ok(())
}
