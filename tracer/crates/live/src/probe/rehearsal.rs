//! Tries each kind of probe on the tracer itself, to learn what this kernel allows.

use super::{features, perf, programs::Programs, refusal, traps};
use crate::target::privileges;
use anyhow::{Context, Result, anyhow};
use skillspy_event::Nanos;
use std::{io, num::NonZeroU32, os::fd::AsFd, path::Path};

/// How each kind of probe fared.
pub struct Rehearsal {
    pub has_multi: bool,
    pub has_loop_helper: bool,
    /// The kernel says how it lays out its sockets, which have the time at which data arrived.
    pub has_arrival_times: bool,
    /// What one costs its target.
    pub uprobe: Result<Nanos>,
    pub sampler: Result<()>,
    pub watchpoint: io::Result<()>,
}

pub fn rehearse() -> Result<Rehearsal> {
    privileges::require_for_probes()?;
    features::require()?;
    let load = || {
        let mut programs =
            Programs::load(&bytemuck::Zeroable::zeroed(), skillspy_abi::ALARM_BYTES)?;
        ["sample", "sample_worker", "watch", "random_event"]
            .into_iter()
            .try_for_each(|name| programs.event_program(name).map(drop))?;
        Ok((programs.event_program("idle_event")?, programs))
    };
    let (idle, mut programs) = load().map_err(refusal)?;
    let mut uprobe = Err(anyhow!("the tracer's own binary cannot be found"));
    let probe = |binary: &Path, pid, offsets: [u64; 2]| {
        let links = programs.attach("idle", binary, pid, &offsets.map(|offset| (offset, 0)));
        uprobe = links.as_ref().map(drop).map_err(|error| anyhow!("{error:#}"));
        links.ok()
    };
    let (traps, _) = traps::measure(probe, idle.as_fd());
    let thread = NonZeroU32::new(std::process::id()).context("no PID")?;
    let word = 0u64;
    Ok(Rehearsal {
        has_multi: programs.has_multi(),
        has_loop_helper: features::has_loop_helper(),
        has_arrival_times: super::kernel_layout::KERNEL.jiffy_ns != 0,
        uprobe: uprobe.map(|()| traps.emulated_ns).map_err(refusal),
        sampler: perf::sampler(thread, super::SAMPLE_PERIOD_NS, idle.as_fd(), 0)
            .map(drop)
            .map_err(perf::refusal),
        watchpoint: match traps.watchpoint_cost() {
            Some(_) => perf::watchpoint(thread, &raw const word as u64, idle.as_fd(), 0).map(drop),
            None => Err(traps::hang()),
        },
    })
}
