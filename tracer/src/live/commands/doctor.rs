//! `skillspy doctor`: tries what a trace needs, on the tracer itself, and then looks at the target.

use super::selection::Selection;
use crate::cli::{ERROR, output, progress::Progress, units};
use anyhow::Result;
use skillspy_analysis::{
    gaps,
    words::{count, plain},
};
use skillspy_event::{Event, Group, Origin, Skip};
use skillspy_live::{
    probe::{
        Plan,
        rehearsal::{Rehearsal, rehearse},
    },
    target::{Target, presence::Presence, privileges},
    trace::{
        self,
        listening::{self, Heard},
    },
};
use skillspy_views::report::table::{
    Align::{Left, Right},
    Cell, Table,
};
use std::{fs, io::Write, process::ExitCode, time::Duration};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// For how long to listen to its requests, for the fields that could name a user. 0 sets no probe
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = units::duration)]
    listen: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Works,
    Limited,
    Fails,
}
use Grade::{Fails, Limited, Works};

impl Grade {
    fn label(self) -> &'static str {
        match self {
            Works => "ok",
            Limited => "limited",
            Fails => "FAILS",
        }
    }

    /// The last line of the output, when this is the worst grade.
    fn conclusion(self) -> &'static str {
        match self {
            Works => "Tracing works here.",
            Limited => "Tracing works here, within those limits.",
            Fails => {
                "Tracing does not work yet. `report`, `view` and `demo --replay` need none of this."
            }
        }
    }
}

/// One line of the output.
#[derive(Clone)]
struct Check {
    grade: Grade,
    subject: &'static str,
    text: String,
}

fn check(grade: Grade, subject: &'static str, text: impl Into<String>) -> Check {
    Check { grade, subject, text: text.into() }
}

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
    check(grade, "Memory", text)
}

fn host() -> Vec<Check> {
    let system = rustix::system::uname();
    let kernel = format!(
        "Linux {} on {}",
        system.release().to_string_lossy(),
        system.machine().to_string_lossy()
    );
    let mut checks = vec![check(Works, "Kernel", kernel), memory_access()];
    let Rehearsal { has_multi, has_loop_helper, has_arrival_times, uprobe, sampler, watchpoint } =
        match rehearse() {
            Ok(rehearsal) => rehearsal,
            Err(error) => {
                return [checks, vec![check(Fails, "eBPF", format!("{error:#}"))]].concat();
            }
        };
    checks.push(check(Works, "eBPF", "the kernel accepts every program"));
    if !has_loop_helper {
        checks.push(check(Works, "Loops", "without bpf_loop (Linux 5.17) the programs walk an array instead. They see the same, and each turn costs a little more"));
    }
    if !has_arrival_times {
        checks.push(check(Limited, "Queue times", "the kernel has no BTF, so it is not known how long a request waited before Node read it. Use one with CONFIG_DEBUG_INFO_BTF"));
    }
    checks.push(match uprobe {
        Ok(cost_ns) if has_multi => check(Works, "Uprobes", format!("a hit costs about {:.1} µs", cost_ns as f64 / 1e3)),
        Ok(_) => check(Limited, "Uprobes", "without uprobe_multi they take seconds to come off, so a flood can exceed the budget. Linux 6.6 has it"),
        Err(error) => check(Fails, "Uprobes", format!("{error:#}")),
    });
    checks.push(match sampler {
        Ok(()) => check(Works, "CPU samples", "the CPU clock can interrupt"),
        Err(error) => check(Fails, "CPU samples", format!("{error:#}")),
    });
    checks.push(match watchpoint {
        Ok(()) => check(Works, "Watchpoints", "the debug registers can be set"),
        Err(error) => check(Limited, "Watchpoints", format!("{error}. Variables are only polled, so evidence has fewer stacks. Use a newer kernel, or a host that offers debug registers")),
    });
    checks
}

/// Adds to `checks` until one fails.
fn target(arguments: &Arguments, checks: &mut Vec<Check>) -> Result<Option<Heard>> {
    let pid = arguments.selection.server()?;
    let target = Target::open(pid)?;
    checks.push(check(
        Works,
        "Target",
        format!("process {pid}, Node {}: {}", target.node_version, target.info().command),
    ));
    let plan = Plan::of(&target)?;
    let blindness = target
        .blindness(&mut Presence::of(&target))?
        .map(|blindness| blindness.explanation().into());
    checks.push(match plan.blind_spot().map(|(_, text)| text).or(blindness) {
        Some(text) => check(Limited, "Probe points", text),
        None => check(Works, "Probe points", format!("all {} are found", plan.points.len())),
    });
    if target.binary.elf.is_stripped {
        checks.push(check(
            Limited,
            "Symbols",
            "its binary is stripped, so native frames are named only where they are exported",
        ));
    }
    let events = trace::snapshot(&target, false, 0)?;
    let is_own =
        |event: &&Event| matches!(event, Event::Place(place) if place.origin == Origin::App);
    let own = count(events.iter().filter(is_own).count() as u64, "piece");
    checks.push(check(
        Works,
        "Heap",
        format!("it can be read, and has {own} of the application's state"),
    ));
    checks.extend(events.into_iter().filter_map(|event| match event {
        Event::BlindSpot { text, .. } => Some(check(Limited, "Heap", text)),
        _ => None,
    }));
    let can_listen =
        !plan.missing.contains(&Group::Wire) && checks.iter().all(|check| check.grade != Fails);
    let heard = (can_listen && !arguments.listen.is_zero())
        .then(|| listening::listen(&target, arguments.listen))
        .transpose()?;
    checks.extend(heard.iter().flat_map(|heard| traffic(heard, arguments.listen)));
    Ok(heard)
}

fn traffic(heard: &Heard, time: Duration) -> Vec<Check> {
    let time = humantime::format_duration(time);
    let unread =
        heard.skipped.iter().filter(|(reason, _)| !matches!(reason, Skip::NotMcp | Skip::Partial));
    let mut checks: Vec<Check> = unread
        .map(|(&reason, &number)| check(Limited, "Traffic", gaps::skipped(reason, number)))
        .collect();
    let users: Vec<String> = heard
        .users
        .iter()
        .map(|(source, users)| format!("{} by {source}", count(users.len() as u64, "user")))
        .collect();
    checks.push(match heard.requests {
        0 => check(if checks.is_empty() { Works } else { Limited }, "Traffic", format!("no MCP request could be read in {time}. To see what could name its users, try again while it has some, or with --listen 30s")),
        requests => check(Works, "Traffic", format!("{} in {time}, from {}", count(requests, "MCP request"), users.join(" and "))),
    });
    checks
}

fn print_fields(heard: &Heard, out: &mut dyn Write) -> Result<()> {
    let rows = heard.fields.fields().into_iter().map(|(field, tally)| {
        let remark = match tally.values() {
            1 => "the same for all",
            values if values == tally.requests => "never the same twice",
            _ => "",
        };
        [
            Cell::of(field.to_string()),
            Cell::number(tally.values()),
            Cell::number(tally.requests),
            Cell::of(remark),
        ]
    });
    let table =
        Table::new([("FIELD", Left), ("VALUES", Right), ("REQUESTS", Right), ("", Left)], rows);
    if !table.rows.is_empty() {
        writeln!(out, "\nFields that could name a user, as --user-from takes them")?;
        table.print(out)?;
    }
    Ok(())
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let progress = Progress::spinner("checking");
    let mut checks = host();
    let mut heard = None;
    if arguments.selection.is_given() {
        match target(arguments, &mut checks) {
            Ok(traffic) => heard = traffic,
            Err(error) => checks.push(check(Fails, "Target", format!("{error:#}"))),
        }
    }
    drop(progress);
    let worst = checks.iter().map(|check| check.grade).max().unwrap_or(Works);
    output::write(None, false, |out| {
        for Check { grade, subject, text } in &checks {
            writeln!(out, "{:8} {subject:13} {}", grade.label(), plain(text))?;
        }
        if let Some(heard) = &heard {
            print_fields(heard, out)?;
        }
        Ok(writeln!(out, "\n{}", worst.conclusion())?)
    })?;
    Ok(if worst == Fails { ERROR.into() } else { ExitCode::SUCCESS })
}
