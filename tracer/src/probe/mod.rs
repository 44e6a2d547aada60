//! Loads the kernel side, and turns its groups of probes on and off.
//!
//! Every probe is held by a file descriptor, so the kernel removes them all however the tracer ends.

#[allow(dead_code, reason = "the kernel side uses the rest")]
pub mod abi;
mod aims;
mod multi;
mod perf;
pub mod records;
mod ring;
mod syscall;

pub use aims::Aims;
pub use ring::{Counters, Ring};

use crate::{
    event::Group,
    target::{points::Plan, privileges},
};
use abi::slot;
use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Array, Map, MapData},
    programs::{
        PerfEvent, UProbe,
        uprobe::{UProbeAttachLocation, UProbeAttachPoint, UProbeLink, UProbeScope},
    },
};
use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    os::fd::{AsFd, AsRawFd, OwnedFd},
    path::PathBuf,
    thread,
};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../../bpf/tracer.bpf.o");
/// Odd, so that sampling does not keep step with a timer.
pub const SAMPLE_HZ: u64 = 499;
const UPROBE_GROUPS: [(Group, &str); 5] = [
    (Group::Wire, "wire"),
    (Group::Gc, "gc"),
    (Group::Owners, "owners"),
    (Group::Random, "random"),
    (Group::Maps, "map_calls"),
];
const LAST_LINES_SHOWN: usize = 6;
const KERNEL_NEEDED: &str = "skillspy needs Linux 5.17 or later with CONFIG_BPF_SYSCALL, \
    CONFIG_UPROBE_EVENTS and CONFIG_PERF_EVENTS, and no lockdown or seccomp filter against them";

#[allow(dead_code, reason = "a link works by being held")]
enum Link {
    Descriptor(OwnedFd),
    Single(UProbeLink),
}

pub struct Probes {
    pid: NonZeroU32,
    binary: PathBuf,
    plan: Plan,
    ebpf: Ebpf,
    shared: Array<MapData, u64>,
    /// Empty on kernels without uprobe_multi, where each probe is a perf event.
    multi_programs: BTreeMap<Group, OwnedFd>,
    links: BTreeMap<Group, Vec<Link>>,
    pub aims: Aims,
    owner_windows: u64,
    _cpu_clock: OwnedFd,
}

impl Probes {
    /// Changes nothing in the target.
    pub fn load(pid: NonZeroU32, binary: PathBuf, plan: Plan) -> Result<(Self, Ring)> {
        privileges::require_for_probes()?;
        Self::load_programs(pid, binary, plan).map_err(|error| {
            anyhow!(
                "this kernel refuses the probes: {}. {KERNEL_NEEDED}",
                abridge(&format!("{error:#}"))
            )
        })
    }

    fn load_programs(pid: NonZeroU32, binary: PathBuf, plan: Plan) -> Result<(Self, Ring)> {
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .override_global("BUILD", bytemuck::bytes_of(&plan.build), true)
            .load(OBJECT)?;
        let maps: Vec<(String, i32)> = ebpf
            .maps()
            .filter_map(|(name, map)| {
                Some((name.to_owned(), data_of(map)?.fd().as_fd().as_raw_fd()))
            })
            .collect();

        let mut multi_programs = BTreeMap::new();
        if let Some(loader) = multi::Loader::new(OBJECT, &maps)? {
            for (group, name) in UPROBE_GROUPS {
                multi_programs.insert(group, loader.load(name)?);
            }
        } else if privileges::is_admin() {
            for (_, name) in UPROBE_GROUPS {
                uprobe(&mut ebpf, name)?.load()?;
            }
        } else {
            bail!("without uprobe_multi (Linux 6.6), attaching takes CAP_SYS_ADMIN");
        }
        perf_program(&mut ebpf, "sample")?.load()?;
        let watch = perf_program(&mut ebpf, "watch")?;
        watch.load()?;
        let watch = watch.fd()?.as_fd().try_clone_to_owned()?;
        let aims = Aims::new(pid, watch, ebpf.take_map("AIMS").context("no AIMS map")?.try_into()?);

        let cpu_clock = perf::cpu_clock(pid).context("perf_event_open")?;
        let clocks = ebpf.map("CPU_CLOCK").and_then(data_of).context("no CPU_CLOCK map")?;
        syscall::store_descriptor(clocks.fd().as_fd(), cpu_clock.as_fd())?;
        let records = ebpf.take_map("RECORDS").context("no RECORDS map")?;
        let shared = ebpf.take_map("SHARED").context("no SHARED map")?;
        let counters =
            data_of(&shared).context("no SHARED map")?.fd().as_fd().try_clone_to_owned()?;
        let ring =
            Ring::new(records.try_into()?, Map::Array(MapData::from_fd(counters)?).try_into()?);
        let shared = shared.try_into()?;
        let links = BTreeMap::new();
        let probes = Self {
            pid,
            binary,
            plan,
            ebpf,
            shared,
            multi_programs,
            links,
            aims,
            owner_windows: 0,
            _cpu_clock: cpu_clock,
        };
        Ok((probes, ring))
    }

    pub fn is_on(&self, group: Group) -> bool {
        self.links.contains_key(&group)
    }

    pub fn turn_on(&mut self, group: Group) -> Result<()> {
        let links = self.attach(group).map_err(|error| {
            anyhow!("cannot attach to process {}: {error:#}. {KERNEL_NEEDED}", self.pid)
        })?;
        self.links.insert(group, links);
        if group == Group::Owners {
            // Only now: with some of its probes missing, the tracker would book wrongly.
            self.owner_windows += 1;
            self.shared.set(slot::OWNER_WINDOW, self.owner_windows, 0)?;
        }
        Ok(())
    }

    /// Returns once their breakpoints are gone.
    pub fn turn_off(&mut self, groups: &[Group]) {
        if groups.contains(&Group::Owners) {
            // An index that is in range cannot fail.
            let _ = self.shared.set(slot::OWNER_WINDOW, 0, 0);
        }
        if groups.contains(&Group::Watchpoints) && self.is_on(Group::Watchpoints) {
            self.aims.clear();
        }
        let links = groups.iter().filter_map(|group| self.links.remove(group)).flatten();
        // Closing a link waits for a grace period, and those waits can overlap.
        thread::scope(|scope| {
            for link in links {
                // Where no thread can start, the link is dropped here instead.
                let _ = thread::Builder::new().spawn_scoped(scope, move || drop(link));
            }
        });
    }

    fn attach(&mut self, group: Group) -> Result<Vec<Link>> {
        if group == Group::Watchpoints {
            // They come and go one by one, in `aims`.
            return Ok(Vec::new());
        }
        let Some((_, name)) = UPROBE_GROUPS.into_iter().find(|known| known.0 == group) else {
            let program = perf_program(&mut self.ebpf, "sample")?.fd()?.as_fd();
            return Ok(vec![Link::Descriptor(perf::sampler(self.pid, SAMPLE_HZ, program)?)]);
        };
        let points: Vec<_> = self.plan.points.iter().filter(|point| point.group == group).collect();
        if let Some(program) = self.multi_programs.get(&group) {
            let link = multi::attach(program.as_fd(), &self.binary, self.pid, &points)?;
            return Ok(vec![Link::Descriptor(link)]);
        }
        let program = uprobe(&mut self.ebpf, name)?;
        let links = points.into_iter().map(|point| {
            let location = UProbeAttachLocation::AbsoluteOffset(point.file_offset);
            let point = UProbeAttachPoint { location, cookie: Some(point.cookie) };
            let id = program.attach(point, &self.binary, UProbeScope::OneProcess(self.pid))?;
            Ok(Link::Single(program.take_link(id)?))
        });
        links.collect()
    }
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

fn data_of(map: &Map) -> Option<&MapData> {
    match map {
        Map::Array(data)
        | Map::HashMap(data)
        | Map::LruHashMap(data)
        | Map::PerfEventArray(data)
        | Map::RingBuf(data) => Some(data),
        _ => None,
    }
}

fn uprobe<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut UProbe> {
    Ok(ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}

fn perf_program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut PerfEvent> {
    Ok(ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?)
}
