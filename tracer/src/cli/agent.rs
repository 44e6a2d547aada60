//! `skillspy agent`

use super::{record::duration, say, session::Tracing, signals::Signals};
use crate::{
    agent::{Agent, Archive, Selector},
    config::Config,
    telemetry::OtlpMode,
};
use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use skillspy_analysis::gaps;
use skillspy_live::{
    allocator,
    probe::rehearsal::{Rehearsal, rehearse},
    trace::Options,
};
use std::{path::PathBuf, process::ExitCode, sync::Arc, time::Duration};

const SELECTORS: &str = "Selectors. Give at least one. A process must fit each kind that is given";
const FLIGHT: &str = "The flight recorder";
const MIN_CAP_BYTES: f64 = 1e6;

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
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/skillspy", help_heading = FLIGHT)]
    dir: PathBuf,
    /// How far back they go
    #[arg(long, value_name = "TIME", default_value = "5m", value_parser = window, help_heading = FLIGHT)]
    keep: Duration,
    /// The most that the agent keeps on disk, saved or not
    #[arg(long, value_name = "SIZE", default_value = "512MB", value_parser = size, help_heading = FLIGHT)]
    disk_cap: u64,
    /// Further ones wait for their turn
    #[arg(long, value_name = "COUNT", default_value = "64", value_parser = clap::value_parser!(u16).range(1..), help_heading = None)]
    max_processes: u16,
    #[command(flatten)]
    tracing: Tracing,
}

fn window(text: &str) -> Result<Duration, String> {
    duration(text)
        .ok()
        .filter(|time| time.as_secs() >= 1)
        .ok_or_else(|| "use a time of at least 1s, such as 5m".into())
}

fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim_end_matches('b');
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix);
    let bytes = number
        .trim()
        .parse::<f64>()
        .ok()
        .zip(power)
        .map(|(number, power)| number * base.powi(power as i32));
    bytes
        .filter(|&bytes| bytes >= MIN_CAP_BYTES)
        .map(|bytes| bytes as u64)
        .ok_or_else(|| "use a size of at least 1MB, such as 512MB or 2GiB".into())
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (tracing, selector) = (
        &arguments.tracing,
        Selector::new(&arguments.cgroup, &arguments.unit, &arguments.command)?,
    );
    allocator::give_back_at_once();
    let config = Config::load(tracing.config.as_deref())?;
    let telemetry = tracing.telemetry(OtlpMode::IfNamed)?;
    // Better now than at the first process, hours later.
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
    selector.warning().iter().for_each(|text| say(&format!("warning: {text}")));
    telemetry.announcements.iter().for_each(|line| say(line));
    let agent = Agent {
        selector: Arc::new(selector),
        options: Options { interrupts: signals.without_suspension(), ..tracing.options(&config) },
        pseudonymize: tracing.pseudonymize,
        config,
        telemetry,
        archive,
        keep: arguments.keep,
        max_processes: arguments.max_processes.into(),
        is_stopping: &|| signals.is_interrupted(),
        say,
    };
    agent.run();
    agent
        .telemetry
        .finish()
        .as_ref()
        .and_then(gaps::export)
        .iter()
        .for_each(|text| say(&format!("warning: {text}")));
    Ok(ExitCode::SUCCESS)
}
