//! Loads the kernel side, and turns its groups of probes on and off.
//!
//! Every probe is held by a file descriptor, so the kernel removes them all however the tracer ends.

mod features;
mod kernel_layout;
mod meters;
mod multi;
mod perf;
mod points;
mod programs;
pub mod records;
pub mod rehearsal;
mod ring;
mod ring_memory;
mod syscall;
mod traced_threads;
mod traps;
mod verdicts;
mod watch_targets;
mod workers;

pub use meters::{Meters, Usage};
pub use points::Plan;
pub use ring::{Counters, Ring};
pub use verdicts::Verdicts;
pub use watch_targets::WatchSlots;

use crate::{
    path_walk::path_of,
    target::{Mapping, Process, privileges, threads::Thread},
};
use anyhow::{Result, anyhow};
use programs::{Link, Programs};
use skillspy_abi::TRAP_SHIFT;
use skillspy_event::{Group, Nanos};
use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    thread::{self, JoinHandle},
};
use traced_threads::TracedThreads;
use traps::Traps;
use workers::Workers;

/// Odd, so that sampling does not keep step with a timer.
pub const SAMPLE_HZ: u64 = 499;
pub const SAMPLE_PERIOD_NS: Nanos = 1_000_000_000 / SAMPLE_HZ;
/// While samples cannot be attributed, only one in this many is taken.
const THINNING: u64 = 7;
const LAST_LINES_SHOWN: usize = 6;
const KERNEL_NEEDED: &str = "skillspy needs Linux 5.15 or later with CONFIG_BPF_SYSCALL, \
    CONFIG_UPROBE_EVENTS and CONFIG_PERF_EVENTS, and no lockdown or seccomp filter against them";

/// All probes for one thread of the target. Dropping it removes them.
pub struct Probes {
    pid: NonZeroU32,
    thread: NonZeroU32,
    pub plan: Plan,
    programs: Programs,
    sampler: OwnedFd,
    random_event: OwnedFd,
    /// Where debug registers stand in for the uprobe on `Math.random`.
    random_addresses: Vec<u64>,
    traps: Traps,
    links: BTreeMap<Group, Vec<Link>>,
    /// Closing a link takes its breakpoints out and then waits for a grace period.
    closing: Vec<(Group, JoinHandle<()>)>,
    pub watch_targets: WatchSlots,
    pub workers: Workers,
    pub traced_threads: TracedThreads,
    pub meters: Meters,
    _cpu_clock: OwnedFd,
}

/// Where no thread can start, the link is dropped in this thread.
fn close(link: Link) -> Option<JoinHandle<()>> {
    thread::Builder::new().name("close".into()).spawn(move || drop(link)).ok()
}

fn cookie(point: u64, trap_ns: Nanos) -> u64 {
    point | trap_ns << TRAP_SHIFT
}

impl Probes {
    /// Changes nothing in the target.
    pub fn load(
        process: &Process,
        thread: Thread,
        mut plan: Plan,
        ring_bytes: u32,
    ) -> Result<(Self, Ring)> {
        privileges::require_for_probes()?;
        features::require()?;
        let cpu_clock = perf::cpu_clock(thread.id).map_err(perf::refusal)?;
        plan.build.thread = thread.describe(process);
        Self::load_programs(process.pid(), thread.id, plan, ring_bytes, cpu_clock).map_err(refusal)
    }

    fn load_programs(
        pid: NonZeroU32,
        thread: NonZeroU32,
        plan: Plan,
        ring_bytes: u32,
        cpu_clock: OwnedFd,
    ) -> Result<(Self, Ring)> {
        // A kernel in lockdown refuses programs that read its memory.
        let with_arrivals = skillspy_abi::Build { kernel: *kernel_layout::KERNEL, ..plan.build };
        let mut programs = Programs::load(&with_arrivals, ring_bytes)
            .or_else(|_| Programs::load(&plan.build, ring_bytes))?;
        syscall::store_descriptor(programs.map("CPU_CLOCK")?.as_fd(), cpu_clock.as_fd())?;

        let idle = programs.event_program("idle_event")?;
        let probe = |own_binary: &Path, own_pid, offsets: [u64; 2]| {
            programs.attach("idle", own_binary, own_pid, &offsets.map(|offset| (offset, 0))).ok()
        };
        let (traps, own_links) = traps::measure(probe, idle.as_fd());
        for link in own_links.into_iter().flatten() {
            close(link);
        }

        let watch = programs.event_program("watch")?;
        let watch_targets = WatchSlots::new(
            thread,
            watch,
            traps.watchpoint_cost().map(|cost_ns| cookie(0, cost_ns)),
            programs.array("WATCH_TARGETS")?,
        );
        let alarms = programs.ring("ALARMS")?;
        let ring = Ring::new(
            ring_memory::RingMemory::new(programs.map("RECORDS")?, ring_bytes as usize)?,
            programs.array("COUNTERS")?,
            Verdicts::new(programs.array("VERDICTS")?),
        );
        let workers =
            Workers::new(programs.event_program("sample_worker")?, cookie(0, traps.sample_ns));
        let mut probes = Self {
            pid,
            thread,
            plan,
            workers,
            traced_threads: TracedThreads::new(programs.hash_map("TRACED_THREADS")?),
            sampler: programs.event_program("sample")?,
            random_event: programs.event_program("random_event")?,
            random_addresses: Vec::new(),
            traps,
            links: BTreeMap::new(),
            closing: Vec::new(),
            watch_targets,
            meters: Meters::new(programs.array("METERS")?, programs.array("GRANTS")?, alarms),
            programs,
            _cpu_clock: cpu_clock,
        };
        probes.programs.finish_loading()?;
        Ok((probes, ring))
    }

    /// From now on `Math.random` is seen through debug registers, if they can be had.
    ///
    /// `builtins` are those of the isolate, and `original` is the binary's mapping of them. Where the two
    /// differ, each gets a register, since function objects may still point into the original.
    pub fn use_hardware_for_random(&mut self, builtins: &Mapping, original: &Mapping) {
        let point = self.plan.points.iter().find(|point| point.group == Group::Random);
        let address_in = |mapping: &Mapping| {
            Some(mapping.start + point?.file_offset.checked_sub(mapping.offset)?)
        };
        self.random_addresses = [builtins, original].into_iter().filter_map(address_in).collect();
        self.random_addresses.dedup();
        if self.break_at_random().is_err() {
            self.random_addresses.clear();
        }
        self.watch_targets.registers -= self.random_addresses.len();
    }

    pub fn has_hardware_for_random(&self) -> bool {
        !self.random_addresses.is_empty()
    }

    fn break_at_random(&self) -> std::io::Result<Vec<Link>> {
        let cost_ns = self.traps.watchpoint_cost().ok_or_else(traps::hang)?;
        let cookie = cookie(skillspy_abi::point::MATH_RANDOM, cost_ns);
        let break_at =
            |&address| perf::breakpoint(self.thread, address, self.random_event.as_fd(), cookie);
        self.random_addresses
            .iter()
            .map(|address| break_at(address).map(Link::Descriptor))
            .collect()
    }

    pub fn is_on(&self, group: Group) -> bool {
        self.links.contains_key(&group)
    }

    /// Until this is over, turning the group on could report each hit twice.
    pub fn is_closing(&mut self, group: Group) -> bool {
        self.closing.retain(|(_, thread)| !thread.is_finished());
        self.closing.iter().any(|(closing, _)| *closing == group)
    }

    /// The kernel side cuts the group off once it has cost `limit_ns` since it was loaded.
    pub fn turn_on(&mut self, group: Group, limit_ns: Nanos) -> Result<()> {
        let links = self.attach(group).map_err(|error| {
            anyhow!("cannot attach to process {}: {error:#}. {KERNEL_NEEDED}", self.pid)
        })?;
        self.links.insert(group, links);
        // The group counts only from here, since attribution would go wrong with some of its probes missing.
        self.meters.open(group, limit_ns);
        self.pace_samples(group);
        Ok(())
    }

    /// The group falls silent at once, and its breakpoints go in the background.
    pub fn turn_off(&mut self, group: Group) {
        let Some(links) = self.links.remove(&group) else { return };
        self.meters.close(group);
        self.pace_samples(group);
        match group {
            Group::Watchpoints => self.watch_targets.clear(),
            Group::Samples => self.workers.clear(),
            _ => {}
        }
        self.closing.extend(links.into_iter().filter_map(close).map(|thread| (group, thread)));
    }

    /// Returns once the breakpoints of all groups that are off have gone.
    pub fn await_removal(&mut self) {
        for (_, thread) in self.closing.drain(..) {
            let _ = thread.join();
        }
    }

    fn sample_period_ns(&self) -> Nanos {
        SAMPLE_PERIOD_NS * if self.is_on(Group::Owners) { 1 } else { THINNING }
    }

    fn pace_samples(&self, switched: Group) {
        if switched == Group::Owners
            && let Some([Link::Descriptor(event), ..]) =
                self.links.get(&Group::Samples).map(Vec::as_slice)
        {
            perf::set_period(event.as_fd(), self.sample_period_ns());
        }
    }

    fn attach(&mut self, group: Group) -> Result<Vec<Link>> {
        let Traps { emulated_ns, stepped_ns, sample_ns, .. } = self.traps;
        let program = match group {
            Group::Wire => "wire",
            Group::Gc => "gc",
            Group::Owners => "owners",
            Group::Random if self.has_hardware_for_random() => return Ok(self.break_at_random()?),
            Group::Random => "random",
            Group::Maps => "map_calls",
            // They come and go one by one, in `watch_targets`.
            Group::Watchpoints => return Ok(Vec::new()),
            Group::Samples => {
                let program = self.sampler.as_fd();
                let cookie = cookie(0, sample_ns);
                let event_and_link =
                    perf::sampler(self.thread, self.sample_period_ns(), program, cookie)?;
                return Ok(event_and_link.map(Link::Descriptor).into());
            }
        };
        let mut links = Vec::new();
        for (index, file) in self.plan.files.iter().enumerate() {
            let own =
                self.plan.points.iter().filter(|point| point.group == group && point.file == index);
            let points: Vec<(u64, u64)> = own
                .map(|point| {
                    let trap_ns = if point.is_emulated { emulated_ns } else { stepped_ns };
                    let factor = if group == Group::Wire { traps::WHEN_RARE } else { 1 };
                    (point.file_offset, cookie(point.cookie, factor * trap_ns))
                })
                .collect();
            if !points.is_empty() {
                links.extend(self.programs.attach(program, &path_of(file), self.pid, &points)?);
            }
        }
        Ok(links)
    }
}

fn refusal(error: anyhow::Error) -> anyhow::Error {
    anyhow!("this kernel refuses the probes: {}. {KERNEL_NEEDED}", abridge(&format!("{error:#}")))
}

/// A verifier's log has thousands of lines, and gives its reason at the end.
fn abridge(message: &str) -> String {
    let lines: Vec<&str> = message.lines().collect();
    let first = lines.iter().take(usize::from(lines.len() > LAST_LINES_SHOWN));
    first
        .chain(&lines[lines.len().saturating_sub(LAST_LINES_SHOWN)..])
        .copied()
        .collect::<Vec<_>>()
        .join("; ")
}
