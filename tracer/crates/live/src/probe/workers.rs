//! CPU samples of the Workers that have no trace of their own. Nothing outside says which threads are
//! Workers, so all that may be are sampled, and the samples without JavaScript are dropped later.

use super::{SAMPLE_PERIOD_NS, THINNING, perf};
use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    os::fd::{AsFd, OwnedFd},
};

const MAX_THREADS: usize = 128;

/// One sampler for each thread that may be a Worker.
pub struct Workers {
    program: OwnedFd,
    cookie: u64,
    samplers: BTreeMap<NonZeroU32, [OwnedFd; 2]>,
}

impl Workers {
    pub(super) fn new(program: OwnedFd, cookie: u64) -> Self {
        Self { program, cookie, samplers: BTreeMap::new() }
    }

    /// Samples these threads, and no others.
    pub fn follow(&mut self, threads: impl Iterator<Item = NonZeroU32>) {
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
