//! `skillspy doctor`: tries what a trace needs, on the tracer itself, and reads the target without probing it.

use super::{ERROR, output, progress::Progress};
use crate::{
    event::{Event, Origin},
    probe::rehearsal::{Rehearsal, rehearse},
    report::words::{count, plain},
    target::{Target, points, presence::Presence, privileges},
    trace,
};
use anyhow::Result;
use std::{fs, process::ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    /// Also check this Node process
    #[arg(short, long)]
    pid: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Works,
    Limited,
    Fails,
}
use Grade::{Fails, Limited, Works};

type Check = (Grade, &'static str, String);

fn memory_access() -> Check {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let (grade, text) = match (scope.trim(), privileges::may_read_others()) {
        ("3", _) => (
            Fails,
            "kernel.yama.ptrace_scope is 3, so no process can be read. Lower it, which takes a reboot",
        ),
        (_, true) => (Works, "any process's can be read"),
        ("" | "0", false) => {
            (Limited, "only your own processes' can be read. Use sudo, or grant CAP_SYS_PTRACE")
        }
        _ => (Fails, "no other process's can be read. Use sudo, or grant CAP_SYS_PTRACE"),
    };
    (grade, "Memory", text.into())
}

fn host() -> Vec<Check> {
    let system = rustix::system::uname();
    let kernel = format!(
        "Linux {} on {}",
        system.release().to_string_lossy(),
        system.machine().to_string_lossy()
    );
    let mut checks = vec![(Works, "Kernel", kernel), memory_access()];
    let Rehearsal { has_multi, uprobe, sampler, watchpoint } = match rehearse() {
        Ok(rehearsal) => rehearsal,
        Err(error) => return [checks, vec![(Fails, "eBPF", format!("{error:#}"))]].concat(),
    };
    checks.push((Works, "eBPF", "the kernel accepts every program".into()));
    checks.push(match uprobe {
        Ok(cost_ns) if has_multi => (Works, "Uprobes", format!("a hit costs about {:.1} µs", cost_ns as f64 / 1e3)),
        Ok(_) => (Limited, "Uprobes", "without uprobe_multi they take seconds to come off, so a flood can exceed the budget. Linux 6.6 has it".into()),
        Err(error) => (Fails, "Uprobes", format!("{error:#}")),
    });
    checks.push(match sampler {
        Ok(()) => (Works, "CPU samples", "the CPU clock can interrupt".into()),
        Err(error) => (
            Fails,
            "CPU samples",
            format!(
                "{error}. Allow perf_event_open in seccomp, and check kernel.perf_event_paranoid"
            ),
        ),
    });
    checks.push(match watchpoint {
        Ok(()) => (Works, "Watchpoints", "the debug registers can be set".into()),
        Err(error) => (Limited, "Watchpoints", format!("{error}. Variables are only polled, so evidence has fewer stacks. Use a host that offers debug registers")),
    });
    checks
}

/// Adds to `checks` until one fails.
fn target(pid: u32, checks: &mut Vec<Check>) -> Result<()> {
    let target = Target::open(pid)?;
    checks.push((
        Works,
        "Target",
        format!("Node {}: {}", target.node_version, target.info().command),
    ));
    let plan = points::derive(&target.binary, &target.layout)
        .map_err(|error| target.unreadable(&error))?;
    checks.push(match target.blindness(&Presence::of(&target))? {
        Some(blindness) => (Limited, "Probe points", blindness.explanation().into()),
        None => (Works, "Probe points", format!("all {} are found", plan.points.len())),
    });
    let events = trace::snapshot(&target, false)?;
    let is_own =
        |event: &&Event| matches!(event, Event::Place(place) if place.origin == Origin::App);
    let own = count(events.iter().filter(is_own).count() as u64, "piece");
    checks.push((
        Works,
        "Heap",
        format!("it can be read, and has {own} of the application's state"),
    ));
    checks.extend(events.into_iter().filter_map(|event| match event {
        Event::BlindSpot { text } => Some((Limited, "Heap", text)),
        _ => None,
    }));
    Ok(())
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let (progress, mut checks) = (Progress::spinner("checking"), host());
    if let Some(Err(error)) = arguments.pid.map(|pid| target(pid, &mut checks)) {
        checks.push((Fails, "Target", format!("{error:#}")));
    }
    drop(progress);
    let worst = checks.iter().map(|check| check.0).max().unwrap_or(Works);
    output::write(None, false, |out| {
        for (grade, subject, text) in &checks {
            writeln!(
                out,
                "{:8} {subject:13} {}",
                ["ok", "limited", "FAILS"][*grade as usize],
                plain(text)
            )?;
        }
        let conclusions = [
            "Tracing works here.",
            "Tracing works here, within those limits.",
            "Tracing does not work yet. `report`, `view` and `demo --replay` need none of this.",
        ];
        Ok(writeln!(out, "\n{}", conclusions[worst as usize])?)
    })?;
    Ok(if worst == Fails { ERROR.into() } else { ExitCode::SUCCESS })
}
