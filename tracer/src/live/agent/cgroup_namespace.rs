//! In a cgroup namespace, as in a pod, /proc shows each cgroup by its path from the agent's own, such as
//! `/../../pod7/app`. That leaves out the names that both share, such as `kubepods`. This finds those.

use procfs::process::{MountInfo, Process};
use skillspy_heap::source::files::normalized;
use skillspy_live::target::cgroup::memberships;
use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

/// The kernel gives the first cgroup namespace this number.
const HOST_NAMESPACE: u64 = 0xEFFF_FFFB;
/// Bounds the search at each depth. A host has far fewer cgroups.
const MAX_FOLDERS: usize = 1 << 14;

/// For each hierarchy, by its controllers, the path of this namespace's root.
#[derive(Default)]
pub struct CgroupNamespace(Vec<(String, PathBuf)>);

fn is_hierarchy(mount: &MountInfo, controllers: &str) -> bool {
    let has =
        |option: &str| mount.super_options.contains_key(option.split('=').next().unwrap_or(option));
    match controllers {
        "" => mount.fs_type == "cgroup2",
        _ => mount.fs_type == "cgroup" && controllers.split(',').all(has),
    }
}

/// A mount of a cgroup above the namespace's root says only how far above it is. So this
/// searches that depth for the cgroup that holds this process.
fn root_below(mount: &Path, depth: usize, own: &str) -> Option<PathBuf> {
    let children = |folder: &PathBuf| {
        let entries = fs::read_dir(mount.join(folder)).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.map(|entry| folder.join(entry.file_name())).collect::<Vec<_>>()
    };
    let level = (0..depth).fold(vec![PathBuf::new()], |level, _| {
        level.iter().flat_map(children).take(MAX_FOLDERS).collect()
    });
    let pid = std::process::id().to_string();
    let has_us = |root: &PathBuf| {
        let list = mount.join(root).join(own.trim_start_matches('/')).join("cgroup.procs");
        fs::read_to_string(list).is_ok_and(|list| list.lines().any(|line| line == pid))
    };
    level.into_iter().find(has_us).map(|root| Path::new("/").join(root))
}

/// With the host's PID namespace, process 1 has the host's mounts.
fn root_of(own: &str, controllers: &str) -> Option<PathBuf> {
    [std::process::id(), 1].into_iter().find_map(|pid| {
        let mounts = Process::new(pid as i32).ok()?.mountinfo().ok()?;
        mounts.iter().filter(|mount| is_hierarchy(mount, controllers)).find_map(|mount| {
            let steps = || Path::new(&mount.root).components().skip(1);
            let is_above =
                steps().next().is_some() && steps().all(|step| step == Component::ParentDir);
            if !is_above {
                return None;
            }
            let folder = Path::new(&format!("/proc/{pid}/root"))
                .join(mount.mount_point.strip_prefix("/").ok()?);
            root_below(&folder, steps().count(), own)
        })
    })
}

impl CgroupNamespace {
    /// Returns `None` in a namespace whose root cannot be found.
    pub fn own() -> Option<Self> {
        if !fs::metadata("/proc/self/ns/cgroup").is_ok_and(|file| file.ino() != HOST_NAMESPACE) {
            return Some(Self::default());
        }
        let hierarchies = memberships(std::process::id()).into_iter();
        let roots = hierarchies.filter_map(|(own, controllers)| {
            root_of(&own, &controllers).map(|root| (controllers, root))
        });
        Some(Self(roots.collect())).filter(|namespace| !namespace.0.is_empty())
    }

    /// A process's cgroups, as /proc shows them and as the host names them.
    pub fn paths_of(&self, pid: u32) -> Vec<String> {
        let both = memberships(pid).into_iter().flat_map(|(shown, controllers)| {
            let root = self.0.iter().find(|known| known.0 == controllers);
            let whole = root.map(|(_, root)| normalized(&root.join(shown.trim_start_matches('/'))));
            [whole.map(|path| path.to_string_lossy().into_owned()), Some(shown)]
        });
        both.flatten().collect()
    }
}
