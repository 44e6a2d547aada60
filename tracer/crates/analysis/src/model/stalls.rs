//! The stretches in which one request or one garbage collection kept the event loop from all other work.

use skillspy_event::{Nanos, Seq, bounded::BoundedQueue};
use std::{collections::BTreeMap, ops::Range};

/// An ordinary request runs for less than this at a time.
pub const MIN_STALL_NS: Nanos = 5_000_000;
/// Of each kind in each process. It is more than an hour of nothing but the shortest.
const MAX_STALLS: usize = 1 << 20;

/// Stretches that follow each other, each with what held the loop.
#[derive(Clone)]
pub struct Stretches<T>(BoundedQueue<(Range<Nanos>, T), MAX_STALLS>);

#[derive(Clone, Default)]
pub struct Stalls {
    pub requests: Stretches<Seq>,
    pub collections: Stretches<()>,
}

/// By process.
pub type AllStalls = BTreeMap<u32, Stalls>;

impl<T> Default for Stretches<T> {
    fn default() -> Self {
        Self(BoundedQueue::default())
    }
}

impl<T> Stretches<T> {
    /// Forgets those that ended before `oldest_ns`. One that is out of order is left out.
    pub fn add(&mut self, span: Range<Nanos>, holder: T, oldest_ns: Nanos) {
        while self.0.pop_front_if(|oldest| oldest.0.end < oldest_ns).is_some() {}
        if self.0.back().is_none_or(|last| last.0.end <= span.start) {
            self.0.push((span, holder));
        }
    }

    /// The parts of them that lie in `span`.
    pub fn within(
        &self,
        span: &Range<Nanos>,
    ) -> impl Iterator<Item = (Range<Nanos>, &T)> + use<'_, T> {
        let (from_ns, to_ns) = (span.start, span.end);
        let first = self.0.partition_point(|stall| stall.0.end <= from_ns);
        let touching = self.0.range(first..).take_while(move |stall| stall.0.start < to_ns);
        touching.map(move |(span, holder)| (span.start.max(from_ns)..span.end.min(to_ns), holder))
    }
}
