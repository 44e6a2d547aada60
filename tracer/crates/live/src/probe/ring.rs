//! What the kernel side puts out: its records, and its counts of those that it had to drop.

use super::{
    queue::Queue,
    records::{self, Record},
};
use aya::maps::{Array, MapData};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use skillspy_abi::{Header, slot};
use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub lost_wire: u64,
    pub lost_other: u64,
    pub other_thread_hits: u64,
    pub other_thread_requests: u64,
    pub lost_worker_samples: u64,
}

pub struct Ring {
    records: Queue,
    counters: Array<MapData, u64>,
}

impl Ring {
    pub(super) fn new(records: Queue, counters: Array<MapData, u64>) -> Self {
        Self { records, counters }
    }

    /// Takes up to `limit` records. If that empties the ring, it returns the counters as they stood
    /// before any record that is still to come.
    pub fn drain(
        &mut self,
        limit: usize,
        mut take: impl FnMut(Header, Record),
    ) -> Option<Counters> {
        let mut take_next = || {
            self.records.next(|bytes| {
                records::parse(bytes).into_iter().for_each(|(header, record)| take(header, record))
            })
        };
        (0..limit).all(|_| take_next());
        let read = |slot| self.counters.get(&slot, 0).unwrap_or(0);
        let counters = Counters {
            lost_wire: read(slot::LOST_WIRE),
            lost_other: read(slot::LOST_OTHER),
            other_thread_hits: read(slot::OTHER_THREAD_HITS),
            other_thread_requests: read(slot::OTHER_THREAD_REQUESTS),
            lost_worker_samples: read(slot::LOST_WORKER_SAMPLES),
        };
        (!take_next()).then_some(counters)
    }

    /// Sleeps for `limit`, or until the kernel side has put out a lot.
    pub fn wait(&self, limit: Duration) {
        let limit = Timespec::try_from(limit).unwrap_or_default();
        // Woken or not, the caller looks at the ring next.
        let _ = poll(&mut [PollFd::new(&self.records, PollFlags::IN)], Some(&limit));
    }
}
