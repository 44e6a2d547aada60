//! `skillspy record`

use super::{
    progress::Progress,
    say,
    session::{Session, Tracing},
};
use crate::{
    event::{EndReason, Event},
    report::words::count,
};
use anyhow::Result;
use std::{path::PathBuf, process::ExitCode, time::Duration};

#[derive(clap::Args)]
pub struct Arguments {
    /// The Node process to trace
    #[arg(short, long)]
    pid: u32,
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
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or_else(|| "use a time such as 30s or 5m".to_owned())
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (mut session, _) = Session::start(
        arguments.pid,
        &arguments.tracing,
        Some(&arguments.output),
        arguments.force,
    )?;
    let (file, node) = (arguments.output.display(), &session.header.target.node);
    say(&format!("recording process {} (Node {node}) to {file}. Ctrl-C ends it", arguments.pid));
    if let Some(duration) = arguments.duration {
        session.stop_after(duration);
    }
    let (mut requests, mut lost, progress) = (0, 0, Progress::spinner(""));
    let say_between = |line: &str| progress.0.suspend(|| say(line));
    while let Some(events) = session.next_headless()? {
        for event in events {
            match event {
                Event::Request(_) => requests += 1,
                Event::Gap { wire, other, .. } => lost += wire + other,
                Event::BlindSpot { text } => say_between(&format!("warning: {text}")),
                Event::End { reason: EndReason::TargetExited, .. } => {
                    say_between("the target has exited")
                }
                _ => {}
            }
        }
        progress.0.set_message(format!(
            "{}, {} lost",
            count(requests, "request"),
            count(lost, "event")
        ));
    }
    drop(progress);
    let (requests, lost) = (count(requests, "request"), count(lost, "event"));
    say(&format!("saved {requests}, with {lost} lost. Read it with: skillspy report {file}"));
    Ok(ExitCode::SUCCESS)
}
