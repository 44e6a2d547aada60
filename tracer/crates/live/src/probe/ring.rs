//! What the kernel side puts out: its records, and its counts of those that it had to drop.

use super::{
    Verdicts,
    records::{self, Record},
    ring_memory::RingMemory,
};
use aya::maps::{Array, MapData};
use skillspy_abi::{Header, slot};
use std::os::fd::{AsFd, BorrowedFd};

/// A longer record counts as several, so that a verdict on bulk data is not put off until the ring is full.
const USUAL_RECORD_BYTES: usize = 256;

/// What the kernel side has counted in place of sending it, since it was loaded.
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub lost_wire: u64,
    pub lost_other: u64,
    pub other_thread_hits: u64,
    pub other_thread_requests: u64,
    pub serving_thread: u64,
    pub lost_elsewhere: u64,
}

/// The reading end of the records.
pub struct Ring {
    records: RingMemory,
    counters: Array<MapData, [u64; slot::COUNT as usize]>,
    pub verdicts: Verdicts,
}

impl Ring {
    pub(super) fn new(
        records: RingMemory,
        counters: Array<MapData, [u64; slot::COUNT as usize]>,
        verdicts: Verdicts,
    ) -> Self {
        Self { records, counters, verdicts }
    }

    /// Takes up to `limit` records, or fewer if they are long. If that empties the ring, it returns the
    /// counters as they stood before any record that is still to come.
    pub fn drain(
        &mut self,
        limit: usize,
        mut take: impl FnMut(Header, Record, &mut Verdicts),
    ) -> Option<Counters> {
        let mut take_next = || {
            self.records.next(|bytes| {
                if let Some((header, record)) = records::parse(bytes) {
                    take(header, record, &mut self.verdicts);
                }
                bytes.len().div_ceil(USUAL_RECORD_BYTES)
            })
        };
        let mut taken = 0;
        while taken < limit
            && let Some(weight) = take_next()
        {
            taken += weight;
        }
        let all = self.counters.get(&0, 0).unwrap_or_default();
        let read = |slot: u32| all[slot as usize];
        let counters = Counters {
            lost_wire: read(slot::LOST_WIRE),
            lost_other: read(slot::LOST_OTHER),
            other_thread_hits: read(slot::OTHER_THREAD_HITS),
            other_thread_requests: read(slot::OTHER_THREAD_REQUESTS),
            serving_thread: read(slot::SERVING_THREAD),
            lost_elsewhere: read(slot::LOST_ELSEWHERE),
        };
        take_next().is_none().then_some(counters)
    }
}

/// A `poll` of it returns at once if there are records. Else it is woken only by a mebibyte of them,
/// or by the first after `WAKE_UP_AFTER_NS`.
impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.records.as_fd()
    }
}
