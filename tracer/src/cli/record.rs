//! `skillspy record`

use super::{
    launch::Launch,
    output,
    progress::Progress,
    say,
    selection::Selection,
    session::{Session, Setup, Tracing},
    signals::Signals,
};
use anyhow::Result;
use skillspy_analysis::{gaps, words::count};
use skillspy_event::{EndReason, Event};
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
    #[arg(short, long, value_parser = duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    tracing: Tracing,
    /// Start this and trace it. Its input, output, signals and exit status are passed through
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "selection")]
    command: Vec<OsString>,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or_else(|| "use a time such as 30s or 5m".to_owned())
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

fn record(arguments: &Arguments, mut session: Session) -> Result<()> {
    let (file, target, is_in_charge) =
        (arguments.output.display(), &session.header.target, session.signals.is_in_charge);
    let advice = if is_in_charge { ". Ctrl-C ends it" } else { "" };
    say(&format!("recording process {} (Node {}) to {file}{advice}", target.pid, target.node));
    session.telemetry.announcements.iter().for_each(|line| say(line));
    let (mut requests, mut lost, progress) =
        (0, 0, if is_in_charge { Progress::spinner("") } else { Progress::hidden() });
    let mut ledgers = 0;
    let tally = |requests, lost, ledgers| match arguments.tracing.no_probes {
        true => count(ledgers, "ledger"),
        false => format!("{}, with {} lost", count(requests, "request"), count(lost, "event")),
    };
    let say_between = |line: &str| progress.0.suspend(|| say(line));
    while let Some(events) = session.next_headless()? {
        for event in events {
            match event {
                Event::Request(_) => requests += 1,
                Event::Death { oom_kill: Some(true), .. } => {
                    say_between("its cgroup counted an OOM kill")
                }
                Event::MemoryBreakdown(_) => ledgers += 1,
                Event::Gap { wire, other, .. } => lost += wire + other,
                Event::BlindSpot { text, .. } => say_between(&format!("warning: {text}")),
                Event::End { reason: EndReason::TargetExited, .. } => {
                    say_between("the target has exited")
                }
                _ => {}
            }
        }
        progress.0.set_message(tally(requests, lost, ledgers));
    }
    drop(progress);
    session
        .telemetry
        .delivery()
        .as_ref()
        .and_then(gaps::export)
        .iter()
        .for_each(|text| say(&format!("warning: {text}")));
    say(&format!("saved {}. Read it with: skillspy report {file}", tally(requests, lost, ledgers)));
    Ok(())
}
