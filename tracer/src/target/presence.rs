//! Notices when the node binary leaves the disk, from when on a new Worker would copy our breakpoints.

use super::{Target, files};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::inotify,
};
use std::{
    fs,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    os::unix::fs::MetadataExt,
    path::PathBuf,
    time::Duration,
};

const READ_BITS: u32 = 0o444;

pub struct Presence {
    /// Where V8 would look for the binary. It is only examined, never opened.
    path: PathBuf,
    /// Device, inode and who may read it.
    identity: Option<(u64, u64, u32)>,
    /// Without it, changes are noticed only as often as they are asked for.
    changes: Option<OwnedFd>,
}

fn identify(path: &PathBuf) -> Option<(u64, u64, u32)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino(), file.mode() & READ_BITS))
}

impl Presence {
    pub fn of(target: &Target) -> Self {
        let changes =
            inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK).ok();
        // Unlinking a file that is in use shows as a change of its link count.
        let flags = inotify::WatchFlags::ATTRIB | inotify::WatchFlags::MOVE_SELF;
        let (open, process) = (files::path_of(&target.binary.file), &target.process);
        let changes = changes.filter(|changes| inotify::add_watch(changes, &open, flags).is_ok());
        let own = process.own_path(&target.binary.mapping.path.clone().unwrap_or_default());
        let path = process.proc_path("root").join(own.strip_prefix("/").unwrap_or(&own));
        Self { path, identity: identify(&open), changes }
    }

    pub fn is_gone(&self) -> bool {
        self.identity.is_none() || identify(&self.path) != self.identity
    }

    /// Sleeps until the file may have changed, until `other` is readable, or for `limit`.
    pub fn wait(&self, other: BorrowedFd, limit: Duration) {
        let watched = [other].into_iter().chain(self.changes.as_ref().map(AsFd::as_fd));
        let mut watched: Vec<PollFd> =
            watched.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN)).collect();
        let limit = Timespec::try_from(limit).unwrap_or_default();
        if poll(&mut watched, Some(&limit)).is_ok_and(|ready| ready > 0)
            && let Some(changes) = &self.changes
        {
            let _ = rustix::io::read(changes, &mut [0; 4096]);
        }
    }
}
