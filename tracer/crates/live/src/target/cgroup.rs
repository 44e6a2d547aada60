//! The memory limits that a process runs under, in either version of cgroups.

use super::Process;
use std::{
    fs,
    path::{Component, Path, PathBuf},
};

/// Version 1 says "no limit" with a number near 2^63.
const UNLIMITED: u64 = 1 << 62;

/// The limit, the use, the line of `memory.stat` with what is dropped before anything is killed,
/// and the file that counts kills.
type Names = [&'static str; 4];
const VERSION_1: Names =
    ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "memory.oom_control"];
const VERSION_2: Names = ["memory.max", "memory.current", "inactive_file", "memory.events"];

#[derive(Default)]
pub struct Cgroup {
    /// Its own folder, and then those above it. Empty if none can be seen from here.
    folders: Vec<PathBuf>,
    names: Names,
}

/// The paths of its cgroups, each with its controllers. Version 2 has none.
pub fn memberships(pid: u32) -> Vec<(String, String)> {
    let text = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let pairs = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    pairs.map(|(controllers, path)| (path.to_owned(), controllers.to_owned())).collect()
}

fn number_in(file: &Path, label: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

/// What the machine could still give.
pub fn available_bytes() -> Option<u64> {
    number_in(Path::new("/proc/meminfo"), "MemAvailable:")?.checked_mul(1024)
}

fn mounted(path: &str, is_version_1: bool) -> Option<Vec<PathBuf>> {
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    mounts.into_iter().find_map(|mount| {
        let fits = match is_version_1 {
            true => mount.fs_type == "cgroup" && mount.super_options.contains_key("memory"),
            false => mount.fs_type == "cgroup2",
        };
        let inside = Path::new(path).strip_prefix(&mount.root).ok().filter(|_| fits)?;
        let is_below = !inside.components().any(|part| part == Component::ParentDir);
        is_below.then(|| inside.ancestors().map(|group| mount.mount_point.join(group)).collect())
    })
}

impl Cgroup {
    pub fn of(process: &Process) -> Self {
        let all = memberships(process.pid().get());
        let first =
            all.iter().find(|(_, controllers)| controllers.split(',').any(|name| name == "memory"));
        let Some((path, _)) = first.or(all.iter().find(|(_, controllers)| controllers.is_empty()))
        else {
            return Self::default();
        };
        // From another cgroup namespace, only the container's own mount shows it.
        let own = || {
            let folder = process.proc_path(if first.is_some() {
                "root/sys/fs/cgroup/memory"
            } else {
                "root/sys/fs/cgroup"
            });
            let is_real = rustix::fs::statfs(&folder).is_ok_and(|found| {
                [libc::CGROUP_SUPER_MAGIC, libc::CGROUP2_SUPER_MAGIC].contains(&found.f_type)
            });
            is_real.then(|| vec![folder])
        };
        let folders = mounted(path, first.is_some()).or_else(own).unwrap_or_default();
        Self { folders, names: if first.is_some() { VERSION_1 } else { VERSION_2 } }
    }

    /// The limit that leaves the least room, and what counts against it.
    pub fn limit(&self) -> Option<(u64, u64)> {
        let [limit, usage, inactive, _] = self.names;
        let limits = self.folders.iter().filter_map(|folder| {
            let limit = number_in(&folder.join(limit), "").filter(|&limit| limit < UNLIMITED)?;
            let reclaimable =
                number_in(&folder.join("memory.stat"), &format!("{inactive} ")).unwrap_or(0);
            Some((
                limit,
                number_in(&folder.join(usage), "").unwrap_or(0).saturating_sub(reclaimable),
            ))
        });
        limits.min_by_key(|&(limit, used)| limit.saturating_sub(used))
    }

    /// From its own cgroup up. A runtime removes that at once, and only in version 2 do those above
    /// it count its kills too.
    pub fn oom_kills(&self) -> Vec<Option<u64>> {
        let folders = self.folders.iter().take(if self.names == VERSION_1 { 1 } else { 2 });
        folders.map(|folder| number_in(&folder.join(self.names[3]), "oom_kill ")).collect()
    }
}

#[test]
fn version_2_gives_the_tightest_limit_and_the_kills() {
    let root = tempfile::tempdir().unwrap();
    let folders = ["pod/skill", "pod"].map(|name| root.path().join(name));
    fs::create_dir_all(&folders[0]).unwrap();
    for (folder, limit) in folders.iter().zip(["max\n", "9000\n"]) {
        let files = [
            ("memory.max", limit),
            ("memory.current", "5000\n"),
            ("memory.stat", "anon 1\ninactive_file 1000\n"),
            ("memory.events", "oom 3\noom_kill 2\n"),
        ];
        files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    }
    let cgroup = Cgroup { folders: folders.into(), names: VERSION_2 };
    assert_eq!((cgroup.limit(), cgroup.oom_kills()), (Some((9000, 4000)), vec![Some(2); 2]));
}
