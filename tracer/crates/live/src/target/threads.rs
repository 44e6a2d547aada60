//! The threads of a process, and which of them wait for connections.

use super::{Process, sockets};
use procfs::{FromRead, process::Status};
use std::{fs, num::NonZeroU32, ops::Range, os::unix::fs::MetadataExt};

const MAX_THREADS: usize = 1024;
/// Newer Nodes name their helper threads.
const HELPERS: [&str; 4] = ["libuv-worker", "V8Worker", "DelayedTaskSche", "SignalInspector"];
/// The kernel keeps a device's major number above this bit.
const MAJOR_SHIFT: u32 = 20;

/// One thread of the target.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Thread {
    pub id: NonZeroU32,
    /// Its id in the target's own PID namespace, by which the kernel side knows it.
    pub inner_id: u32,
}

/// What a thread is doing.
pub enum Activity {
    /// Nothing more can be told of a thread that runs.
    Running,
    /// Its event loop waits on a listening socket.
    Listening {
        stack_pointer: u64,
    },
    Other,
}

fn status_of(process: &Process, id: NonZeroU32) -> Option<(Thread, String)> {
    let status = Status::from_file(process.proc_path(&format!("task/{id}/status"))).ok()?;
    let inner_id = status.nspid.and_then(|ids| ids.last().copied()).unwrap_or(status.pid);
    Some((Thread { id, inner_id: inner_id as u32 }, status.name))
}

/// The ids of all threads. They are far quicker to read than the threads' names.
pub fn ids(process: &Process) -> Vec<NonZeroU32> {
    let entries = fs::read_dir(process.proc_path("task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// All threads but the main one and those that are named as helpers.
pub fn possible_workers(process: &Process) -> Vec<Thread> {
    let ids = ids(process).into_iter().filter(|&id| id != process.pid());
    let threads = ids.filter_map(|id| status_of(process, id));
    let unnamed = threads.filter(|(_, name)| !HELPERS.iter().any(|helper| name.contains(helper)));
    unnamed.map(|(thread, _)| thread).take(MAX_THREADS).collect()
}

/// The part of a thread's stack that is below its stack pointer.
pub fn stack_below(process: &Process, stack_pointer: u64) -> Option<Range<u64>> {
    let mappings = process.mappings().ok()?;
    Some(mappings.iter().find(|mapping| mapping.contains(stack_pointer))?.start..stack_pointer)
}

impl Thread {
    pub fn main(process: &Process) -> Self {
        let id = process.pid();
        status_of(process, id).map_or(Self { id, inner_id: id.get() }, |(thread, _)| thread)
    }

    pub fn has_exited(self, process: &Process) -> bool {
        !process.proc_path(&format!("task/{}", self.id)).exists()
    }

    /// As the kernel side needs it.
    pub fn describe(self, process: &Process) -> skillspy_abi::Thread {
        let namespace = fs::metadata(process.proc_path("ns/pid"));
        let (device, namespace_inode) = namespace.map_or((0, 0), |file| (file.dev(), file.ino()));
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        skillspy_abi::Thread {
            id: if self.id == process.pid() { 0 } else { self.inner_id.into() },
            namespace_device: u64::from(major << MAJOR_SHIFT | minor),
            namespace_inode,
        }
    }

    /// Reading this does not stop the thread.
    pub fn activity(self, process: &Process) -> Activity {
        let path = process.proc_path(&format!("task/{}/syscall", self.id));
        let line = fs::read_to_string(path).unwrap_or_default();
        let hex = |word: &str| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok();
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["running"] => Activity::Running,
            [call, epoll, .., stack_pointer, _pc] if call.parse() == Ok(libc::SYS_epoll_pwait) => {
                match (hex(epoll), hex(stack_pointer)) {
                    (Some(epoll), Some(stack_pointer)) if sockets::accepts(process, epoll) => {
                        Activity::Listening { stack_pointer }
                    }
                    _ => Activity::Other,
                }
            }
            _ => Activity::Other,
        }
    }
}
