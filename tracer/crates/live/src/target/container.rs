//! From a container's id to its processes. Every runtime puts that id in the name of its cgroup.

use super::{Process, discovery};
use anyhow::{Result, ensure};
use procfs::process::all_processes;
use std::collections::{BTreeMap, BTreeSet};

/// A shorter start of an id could match another container by chance.
const MIN_PREFIX: usize = 4;

/// The id in a cgroup's path that `wanted` is, or is the start of.
fn id_in<'a>(path: &'a str, wanted: &str) -> Option<&'a str> {
    let is_prefix =
        wanted.len() >= MIN_PREFIX && wanted.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut words = path.split(|letter: char| !letter.is_ascii_alphanumeric());
    let by_start = words.rfind(|word| is_prefix && word.starts_with(wanted));
    by_start.or_else(|| {
        // As in `docker-ID.scope`.
        let names = path.split('/').map(|name| name.trim_end_matches(".scope"));
        let ends = |name: &&str| {
            name.strip_suffix(wanted)
                .is_some_and(|start| start.is_empty() || start.ends_with(['-', ':']))
        };
        names.rev().find(ends).filter(|_| !wanted.is_empty())
    })
}

/// `id` may be as Kubernetes shows it, with its runtime in front.
pub fn servers(id: &str) -> Result<Vec<Process>> {
    let wanted = id.trim().rsplit("://").next().unwrap_or_default().to_lowercase();
    // By PID, each with its parent.
    let mut members = BTreeMap::new();
    let mut ids = BTreeSet::new();
    for process in all_processes().into_iter().flatten().flatten() {
        let groups = process.cgroups().into_iter().flatten();
        let found = groups
            .into_iter()
            .find_map(|group| id_in(&group.pathname.to_lowercase(), &wanted).map(str::to_owned));
        if let Some((found, stat)) = found.zip(process.stat().ok()) {
            members.insert(process.pid as u32, stat.ppid as u32);
            ids.insert(found);
        }
    }
    ensure!(
        !ids.is_empty(),
        "no process that can be seen from here is in a container `{id}`. Give its id, not its name, as `docker ps` \
         or `crictl ps` shows it, and run skillspy in the host's PID namespace"
    );
    ensure!(
        ids.len() == 1,
        "`{id}` is the start of {} containers' ids. Give more of it",
        ids.len()
    );
    let tops = members.iter().filter(|(_, parent)| !members.contains_key(parent));
    let found = discovery::servers(tops.map(|(pid, _)| *pid).collect());
    ensure!(
        !found.is_empty(),
        "container `{id}` has no Node process that can be read. Check the id, and use sudo"
    );
    Ok(found)
}

#[test]
fn each_runtimes_cgroup_gives_its_id() {
    for path in [
        "/docker/3f9a07c2d1e4",
        "/system.slice/docker-3f9a07c2d1e4.scope",
        "/../../kubepods-burstable-pod12_34.slice/cri-containerd-3f9a07c2d1e4.scope",
        "/machine.slice/libpod-3f9a07c2d1e4.scope/container",
    ] {
        assert_eq!(
            [id_in(path, "3f9a07"), id_in(path, "9a07c2"), id_in(path, "3"), id_in(path, "")],
            [Some("3f9a07c2d1e4"), None, None, None]
        );
    }
}
