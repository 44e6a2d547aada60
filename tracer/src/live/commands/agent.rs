//! `skillspy agent`

use crate::{
    cli::{say, signals::Signals, trace_flags::TraceFlags, units},
    live::{
        agent::{Agent, Archive, Selector},
        telemetry::OtlpMode,
    },
};
use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use skillspy_analysis::gaps;
use skillspy_live::{
    probe::rehearsal::{Rehearsal, rehearse},
    trace::{Interrupts, Options},
};
use std::{
    path::PathBuf,
    process::ExitCode,
    sync::{Arc, Mutex},
    time::Duration,
};

const SELECTORS: &str = "Selectors. Give at least one. A process must fit each kind that is given";
const FLIGHT_RECORDER: &str = "The flight recorder";

#[derive(clap::Args)]
pub struct Arguments {
    /// A cgroup and those below it, by its path or its name. * stands for any text in a name
    #[arg(long, value_name = "PATH", help_heading = SELECTORS)]
    cgroup: Vec<String>,
    /// A systemd unit, such as skill.service or 'skill@*'
    #[arg(long, value_name = "NAME", help_heading = SELECTORS)]
    unit: Vec<String>,
    /// A regular expression that is found in the command line
    #[arg(long, value_name = "PATTERN", help_heading = SELECTORS)]
    command: Vec<String>,
    /// Where recordings are saved, at a finding and at a process's exit
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/skillspy", help_heading = FLIGHT_RECORDER)]
    dir: PathBuf,
    /// How far back they go
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = units::duration_from_a_second, help_heading = FLIGHT_RECORDER)]
    keep: Duration,
    /// The most that the agent keeps on disk, saved or not
    #[arg(long, value_name = "SIZE", default_value = "512MB", value_parser = units::size, help_heading = FLIGHT_RECORDER)]
    disk_cap: u64,
    /// Further ones wait for their turn
    #[arg(long, value_name = "COUNT", default_value = "64", value_parser = clap::value_parser!(u16).range(1..), help_heading = None)]
    max_processes: u16,
    #[command(flatten)]
    tracing: TraceFlags,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let tracing = &arguments.tracing;
    let selector = Selector::new(&arguments.cgroup, &arguments.unit, &arguments.command)?;
    let pipeline = tracing.pipeline(OtlpMode::IfNamed)?;
    // A host that cannot trace should fail now, and not at the first process, hours later.
    if !tracing.no_probes {
        let Rehearsal { sampler, uprobe, .. } = rehearse()?;
        sampler.and(uprobe)?;
    }
    let archive = Archive::open(arguments.dir.clone(), arguments.disk_cap)?;
    // Each trace has some dozens of descriptors.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let signals = Signals::catch()?;
    say(&format!("the agent is running, and saves recordings in {}", archive.folder.display()));
    if let Some(text) = selector.warning() {
        say(&format!("warning: {text}"));
    }
    for line in &pipeline.telemetry.announcements {
        say(line);
    }
    // The agent ignores Ctrl-Z, so its traces get only the flag that stops them.
    let interrupts = Interrupts { stop: signals.stop.clone(), ..Interrupts::default() };
    let agent = Agent {
        selector: Arc::new(selector),
        options: Options { interrupts, ..tracing.options(&pipeline.config)? },
        pipeline,
        archive,
        keep: arguments.keep,
        max_processes: arguments.max_processes.into(),
        signals,
        attach_lock: Mutex::default(),
    };
    agent.run()?;
    if let Some(text) = agent.pipeline.telemetry.finish().as_ref().and_then(gaps::export) {
        say(&format!("warning: {text}"));
    }
    Ok(ExitCode::SUCCESS)
}
