//! The processes that a target has started, also those whose parent has since gone.

use super::{Process, cgroup, discovery};
use procfs::{
    FromRead,
    process::{Stat, Status},
};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::memory::Children;
use std::fs;

/// Bounds the count if a process forks without end.
const MAX_PROCESSES: usize = 1 << 14;
/// No real tree is this deep, but PIDs that are reused during the walk could form a loop.
const MAX_ANCESTORS: usize = 64;

#[derive(Default)]
pub struct Offspring {
    /// Each PID with its start time, as of the last look.
    known: FxHashSet<(u32, u64)>,
}

fn stat(pid: u32) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// Nearest first.
pub fn ancestors(pid: u32) -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| Some(stat(*pid)?.ppid as u32).filter(|&parent| parent != 0);
    std::iter::successors(parent(&pid), parent).take(MAX_ANCESTORS)
}

/// The orphans that the init of its container or service has adopted. Elsewhere, an orphan may be any
/// process's.
fn adopted(pid: u32) -> Option<Vec<u32>> {
    let namespace = |name: &str| fs::read_link(format!("/proc/{name}/ns/pid")).ok();
    let is_own_group = |path: &str| {
        path.ends_with(".service")
            || path.split(|letter: char| !letter.is_ascii_hexdigit()).any(|word| word.len() == 64)
    };
    let groups = cgroup::memberships(pid);
    if namespace(&pid.to_string()) == namespace("self")
        && !groups.iter().any(|(path, _)| is_own_group(path))
    {
        return None;
    }
    let is_init = |pid: &u32| {
        Status::from_file(format!("/proc/{pid}/status"))
            .is_ok_and(|status| status.nspid.is_some_and(|ids| ids.last() == Some(&1)))
    };
    let line: Vec<u32> = [pid].into_iter().chain(ancestors(pid)).collect();
    let init = line.iter().copied().find(is_init).filter(|&init| init != pid)?;
    // A Node that is the init has started its children itself.
    Process::open(init).ok().filter(|init| !discovery::runs_javascript(init))?;
    let started = stat(pid)?.starttime;
    let is_its = |other: &u32| {
        !line.contains(other)
            && stat(*other).is_some_and(|stat| stat.starttime > started)
            && cgroup::memberships(*other) == groups
    };
    Some(discovery::children(init).into_iter().filter(is_its).collect())
}

impl Offspring {
    pub fn count(&mut self, pid: u32) -> Children {
        let earlier = std::mem::take(&mut self.known).into_iter();
        let remembered = earlier
            .filter(|&(pid, started)| stat(pid).is_some_and(|stat| stat.starttime == started));
        let strays = remembered.map(|(pid, _)| pid).chain(adopted(pid).unwrap_or_default());
        let (mut children, mut programs) =
            (Children::default(), FxHashMap::<String, u32>::default());
        let mut pending: Vec<(u32, bool)> = strays
            .map(|pid| (pid, true))
            .chain(discovery::children(pid).into_iter().map(|pid| (pid, false)))
            .collect();
        while let Some((pid, is_orphan)) =
            pending.pop().filter(|_| self.known.len() < MAX_PROCESSES)
        {
            let Some(stat) = stat(pid).filter(|stat| {
                pid != std::process::id() && self.known.insert((pid, stat.starttime))
            }) else {
                continue;
            };
            children.count += 1;
            children.orphans += u32::from(is_orphan);
            children.bytes += stat.rss * procfs::page_size();
            // Its title is its own to choose, and may say anything.
            let program = fs::read_link(format!("/proc/{pid}/exe")).ok();
            if let Some(name) = program.as_deref().and_then(|path| path.file_name()) {
                *programs.entry(name.to_string_lossy().into_owned()).or_default() += 1;
            }
            pending.extend(discovery::children(pid).into_iter().map(|child| (child, is_orphan)));
        }
        children.commonest = programs
            .into_iter()
            .max_by_key(|(name, count)| (*count, name.clone()))
            .map(|(name, _)| name);
        children
    }
}
