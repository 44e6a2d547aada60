//! CPU samples of Worker threads. Nothing outside says which threads those are, so all that may be
//! are sampled, and the samples without JavaScript are dropped later.

use super::{SAMPLE_PERIOD_NS, THINNING, perf};
use std::{
    collections::BTreeMap,
    fs,
    num::NonZeroU32,
    os::fd::{AsFd, OwnedFd},
};

const MAX_THREADS: usize = 128;
/// Newer Nodes name their helper threads.
const HELPERS: [&str; 4] = ["libuv-worker", "V8Worker", "DelayedTaskSche", "SignalInspector"];

/// One sampler for each thread that may be a Worker.
pub struct Workers {
    pid: NonZeroU32,
    program: OwnedFd,
    cookie: u64,
    samplers: BTreeMap<NonZeroU32, [OwnedFd; 2]>,
}

impl Workers {
    pub(super) fn new(pid: NonZeroU32, program: OwnedFd, cookie: u64) -> Self {
        Self { pid, program, cookie, samplers: BTreeMap::new() }
    }

    /// Samples the threads that there are now.
    pub fn follow(&mut self) {
        let entries =
            fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten().flatten();
        let threads = entries.filter_map(|entry| {
            let name = fs::read_to_string(entry.path().join("comm")).ok()?;
            let thread: NonZeroU32 = entry.file_name().to_str()?.parse().ok()?;
            (thread != self.pid && !HELPERS.iter().any(|helper| name.contains(helper)))
                .then_some(thread)
        });
        let mut known = std::mem::take(&mut self.samplers);
        let start = |thread| {
            perf::sampler(thread, THINNING * SAMPLE_PERIOD_NS, self.program.as_fd(), self.cookie)
                .ok()
        };
        let samplers = threads
            .take(MAX_THREADS)
            .filter_map(|thread| Some((thread, known.remove(&thread).or_else(|| start(thread))?)));
        self.samplers = samplers.collect();
    }

    pub fn clear(&mut self) {
        self.samplers.clear();
    }
}
