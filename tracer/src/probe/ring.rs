//! What the kernel side puts out: its records, and its counts of those that it had to drop.

use super::{
    abi::{Header, slot},
    records::{self, Record},
};
use aya::maps::{Array, MapData, RingBuf};

#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub lost_wire: u64,
    pub lost_other: u64,
    pub other_thread_hits: u64,
}

pub struct Ring {
    records: RingBuf<MapData>,
    shared: Array<MapData, u64>,
}

impl Ring {
    pub(super) fn new(records: RingBuf<MapData>, shared: Array<MapData, u64>) -> Self {
        Self { records, shared }
    }

    /// Takes up to `limit` records. If that empties the ring, it returns the counters as they stood
    /// before any record that is still to come.
    pub fn drain(
        &mut self,
        limit: usize,
        mut take: impl FnMut(Header, Record),
    ) -> Option<Counters> {
        for _ in 0..limit {
            let Some(item) = self.records.next() else { break };
            if let Some((header, record)) = records::parse(&item) {
                take(header, record);
            }
        }
        let read = |slot| self.shared.get(&slot, 0).unwrap_or(0);
        let counters = Counters {
            lost_wire: read(slot::LOST_WIRE),
            lost_other: read(slot::LOST_OTHER),
            other_thread_hits: read(slot::OTHER_THREAD_HITS),
        };
        let Some(item) = self.records.next() else { return Some(counters) };
        if let Some((header, record)) = records::parse(&item) {
            take(header, record);
        }
        None
    }
}
