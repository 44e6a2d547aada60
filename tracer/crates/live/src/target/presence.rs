//! Whether V8 could map the node binary again. If not, a new Worker would copy our breakpoints.

use super::{Mapping, Process, Target};
use crate::path_walk::path_of;
use procfs::{FromRead, process::Status};
use rustix::{fs::inotify, thread::CapabilitySet};
use std::{
    fs,
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::PathBuf,
    sync::Arc,
};

const READ_BITS: u32 = 0o444;
const MAY_READ: u32 = 4;
const MAY_SEARCH: u32 = 1;

/// Watches the node binary at the path where V8 would look for it.
pub struct Presence {
    process: Arc<Process>,
    /// Where V8 would look for the binary. It is only examined, never opened.
    path: PathBuf,
    /// Device, inode and who may read it.
    identity: Option<(u64, u64, u32)>,
    /// An inotify descriptor. Without one, a change is noticed only at the next check.
    changes: Option<OwnedFd>,
    /// The target's CPU clock as its user was read. Only a process that runs can change its user.
    user: Option<(u64, User)>,
}

fn identify(path: &PathBuf) -> Option<(u64, u64, u32)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino(), file.mode() & READ_BITS))
}

/// The ids and capabilities by which the kernel decides a process's access to files.
struct User {
    uid: u32,
    groups: Vec<u32>,
    capabilities: u64,
}

impl User {
    fn of(status: &Status) -> Self {
        let groups = status.groups.iter().map(|&group| group as _).chain([status.fgid]).collect();
        Self { uid: status.fuid, groups, capabilities: status.capeff }
    }

    /// Judges by the mode alone. An access control list that allows more costs some probes, and no safety.
    fn may(&self, wanted: u32, mode: u32, (owner, group): (u32, u32)) -> bool {
        let shift = if self.uid == owner { 6 } else { 3 * u32::from(self.groups.contains(&group)) };
        let overriding = CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
        mode >> shift & wanted != 0 || self.capabilities & overriding.bits() != 0
    }
}

impl Presence {
    pub fn of(target: &Target) -> Self {
        let changes =
            inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK).ok();
        // Unlinking a file that is in use shows as a change of its link count.
        let flags = inotify::WatchFlags::ATTRIB | inotify::WatchFlags::MOVE_SELF;
        let open = path_of(&target.binary.file);
        let process = &target.process;
        let changes = changes.filter(|changes| inotify::add_watch(changes, &open, flags).is_ok());
        let own = process.own_path(&target.binary.mapping.path.clone().unwrap_or_default());
        let path = process.proc_path("root").join(own.strip_prefix("/").unwrap_or(&own));
        Self { process: process.clone(), path, identity: identify(&open), changes, user: None }
    }

    pub fn is_gone(&self) -> bool {
        self.identity.is_none() || identify(&self.path) != self.identity
    }

    /// This is the comparison of V8's `OS::RemapPages`.
    pub fn is_known_as(&self, mapping: &Mapping) -> bool {
        self.identity
            .is_some_and(|(device, inode, _)| (device, inode) == (mapping.device, mapping.inode))
    }

    /// Whether the target, as the user that it now is, can find the binary in its maps and open it.
    pub fn is_in_reach(&mut self) -> bool {
        let cpu_ns = self.process.cpu_ns();
        if self.user.as_ref().is_none_or(|&(then_ns, _)| Some(then_ns) != cpu_ns) {
            let status = Status::from_file(self.process.proc_path("status")).ok();
            self.user = status.map(|status| (cpu_ns.unwrap_or(0), User::of(&status)));
        }
        let Some((_, user)) = &self.user else { return true };
        let root = self.process.proc_path("root");
        let mut way = self.path.ancestors().take_while(|part| part.starts_with(&root));
        let allows = |part: &std::path::Path| {
            let wanted = if part == self.path { MAY_READ } else { MAY_SEARCH };
            fs::metadata(part)
                .is_ok_and(|file| user.may(wanted, file.mode(), (file.uid(), file.gid())))
        };
        root.join("proc/self").symlink_metadata().is_ok() && way.all(allows)
    }

    /// A descriptor that is readable once the file may have changed.
    pub fn changes(&self) -> Option<BorrowedFd<'_>> {
        self.changes.as_ref().map(AsFd::as_fd)
    }

    pub fn clear_changes(&self) {
        if let Some(changes) = &self.changes {
            // What the events say does not matter, since `is_gone` looks at the file itself.
            let _ = rustix::io::read(changes, &mut [0; 4096]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn user(capabilities: CapabilitySet) -> User {
        User { uid: 1000, groups: vec![100], capabilities: capabilities.bits() }
    }

    #[test]
    fn only_the_bits_of_the_closest_class_count() {
        let user = user(CapabilitySet::empty());
        for (ids, bit) in [((1000, 100), 0o400), ((0, 100), 0o040), ((0, 0), 0o004)] {
            assert!(user.may(MAY_READ, bit, ids), "{ids:?}");
            assert!(!user.may(MAY_READ, 0o777 & !bit, ids), "{ids:?}");
            assert!(!user.may(MAY_SEARCH, bit, ids), "{ids:?}");
        }
    }

    #[test]
    fn only_the_file_capabilities_override_the_mode() {
        assert!(user(CapabilitySet::DAC_OVERRIDE).may(MAY_READ, 0, (0, 0)));
        assert!(user(CapabilitySet::DAC_READ_SEARCH).may(MAY_SEARCH, 0, (0, 0)));
        assert!(!user(CapabilitySet::SYS_PTRACE).may(MAY_READ, 0, (0, 0)));
    }
}
