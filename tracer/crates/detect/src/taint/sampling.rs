//! Decides which crossings are investigated.
//!
//! An investigation reads the whole shadow state, and a leaking tool may leak on every call. So crossings
//! of one kind are sampled, more thinly as they go on, and the rest are counted.

use super::waits::{MILLISECOND, SECOND};
use skillspy_event::{
    Nanos,
    bounded::BoundedMap,
    facts::{Class, RequestRef, Sink},
};
use std::sync::Arc;
use tracing::debug;

const MAX_KINDS: usize = 4096;
/// While this many crossings wait, only the first of each kind may join them.
const MAX_WAITING: usize = 256;
/// Each kind has room for its first.
const MAX_WAITING_WITH_FIRSTS: usize = MAX_KINDS;
const FIRST_INTERVAL_NS: Nanos = 40 * MILLISECOND;
const LAST_INTERVAL_NS: Nanos = SECOND;
/// Each interval is longer than the last by this fraction of it. That gives about 40 samples in the
/// first 12 s, enough for the rules' vote on a place, before the rate settles at one a second.
const INTERVAL_GROWTH_DIVISOR: Nanos = 12;

/// What else is known of a crossing. Each clue is sampled apart, so that the many crossings with none
/// do not displace the few that have one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Clue {
    None,
    /// The value's owner had an open request with the reader's JSON-RPC id.
    IdCollision,
    /// Lineage has shown that fetched data crossed.
    Exposure,
    /// Lineage is about to show that.
    LikelyExposure,
    /// A probe saw the reader read the application's state.
    Read,
    /// A watchpoint saw the reader read what another user's request had left there.
    StaleRead,
}

#[derive(Default)]
struct Pace {
    next_ns: Nanos,
    interval_ns: Nanos,
    /// The crossings since the last sample.
    count: u64,
}

/// The pace of each kind of crossing.
#[derive(Default)]
pub struct Sampler {
    /// By the reader's tool, and by what crossed where.
    paces: BoundedMap<(Arc<str>, Sink, Class, Clue), Pace, MAX_KINDS>,
    dropped: u64,
}

impl Sampler {
    /// How many crossings this one stands for, if it is to be investigated. `waiting` others are.
    pub fn admit(
        &mut self,
        reader: &RequestRef,
        sink: Sink,
        class: Class,
        clue: Clue,
        waiting: usize,
    ) -> Option<u64> {
        if self.paces.is_full() {
            self.paces.clear();
        }
        let kind = (reader.tool.clone(), sink, class, clue);
        let pace = self.paces.get_or_insert_with(kind, Pace::default);
        pace.count += 1;
        let is_first = pace.interval_ns == 0;
        let room = if is_first { MAX_WAITING_WITH_FIRSTS } else { MAX_WAITING };
        if reader.at_ns < pace.next_ns || waiting >= room {
            self.dropped += u64::from(is_first);
            debug!(request = reader.request, ?sink, ?class, waiting, "a crossing is sampled out");
            return None;
        }
        pace.interval_ns = (pace.interval_ns + pace.interval_ns / INTERVAL_GROWTH_DIVISOR)
            .clamp(FIRST_INTERVAL_NS, LAST_INTERVAL_NS);
        pace.next_ns = reader.at_ns + pace.interval_ns;
        Some(std::mem::take(&mut pace.count))
    }

    /// How many crossings of a new kind had no room to wait, since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_testing::request_by;

    fn admit(sampler: &mut Sampler, at_ms: u64, clue: Clue, waiting: usize) -> Option<u64> {
        let reader = request_by("bob").at(at_ms * MILLISECOND, None);
        sampler.admit(&reader, Sink::Reply, Class::Sent, clue, waiting)
    }

    #[test]
    fn a_sample_stands_for_the_crossings_that_were_passed_over() {
        let mut sampler = Sampler::default();
        let counts = [0, 10, 20, 40].map(|at_ms| admit(&mut sampler, at_ms, Clue::None, 0));
        assert_eq!(counts, [Some(1), None, None, Some(3)]);
    }

    #[test]
    fn a_steady_leak_is_sampled_densely_at_first_and_then_once_a_second() {
        let mut sampler = Sampler::default();
        let mut samples_in = |times: std::ops::Range<u64>| {
            times.filter_map(|at_ms| admit(&mut sampler, at_ms, Clue::None, 0)).count()
        };
        assert!((38..=42).contains(&samples_in(0..12_000)));
        assert_eq!(samples_in(12_000..22_000), 10);
    }

    #[test]
    fn a_backlog_still_admits_the_first_of_a_kind_and_counts_one_that_it_cannot() {
        let mut sampler = Sampler::default();
        assert_eq!(admit(&mut sampler, 0, Clue::None, MAX_WAITING), Some(1));
        assert_eq!(admit(&mut sampler, 500, Clue::None, MAX_WAITING), None);
        assert_eq!(admit(&mut sampler, 500, Clue::Read, MAX_WAITING), Some(1));
        assert_eq!(sampler.take_dropped(), 0);
        assert_eq!(admit(&mut sampler, 500, Clue::StaleRead, MAX_WAITING_WITH_FIRSTS), None);
        assert_eq!(sampler.take_dropped(), 1);
    }
}
