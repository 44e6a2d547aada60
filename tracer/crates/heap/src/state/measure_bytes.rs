//! Adds up the bytes that a piece of state keeps alive, with what its closures have captured.

use super::visited::VisitedSet;
use crate::v8::{Heap, Object};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// A list deeper than this is counted this far.
const MAX_DEPTH: usize = 1 << 21;
/// How often the caller is asked whether to go on.
const WORDS_BETWEEN_CHECKS: u64 = 1 << 14;
/// Once this many times the heap's size has been read, what several places share counts only for
/// the first. That bounds the time.
const MAX_PASSES: u64 = 4;

/// Measures one place after another, within one budget.
pub struct ByteCounter<'a> {
    heap: &'a Heap,
    /// Objects that are counted only where a walk starts at them.
    boundaries: FxHashSet<u64>,
    visited: VisitedSet,
    words_read: u64,
    word_budget: u64,
}

impl<'a> ByteCounter<'a> {
    pub fn new(heap: &'a Heap, boundaries: FxHashSet<u64>, heap_bytes: u64) -> Self {
        Self {
            heap,
            boundaries,
            visited: VisitedSet::default(),
            words_read: 0,
            word_budget: MAX_PASSES * heap_bytes / 8,
        }
    }

    /// The bytes that are reachable from `values`. `None` if `go_on` ended it.
    pub fn measure_bytes(&mut self, values: &[u64], go_on: &impl Fn() -> bool) -> Option<u64> {
        if self.words_read < self.word_budget {
            self.visited = VisitedSet::default();
        }
        let mut total = 0u64;
        // Ranges of words still to read, so that a wide array takes one entry.
        let mut pending: Vec<Range<u64>> = Vec::new();
        for start in values.iter().filter_map(|&value| self.heap.object(value)) {
            total = total.saturating_add(self.enter(self.heap.unwrap_proxy(start), &mut pending));
            while let Some(words) = pending.last_mut() {
                let value = self.heap.word(words.start);
                words.start += 8;
                if words.is_empty() || value.is_none() {
                    pending.pop();
                }
                self.words_read += 1;
                if self.words_read.is_multiple_of(WORDS_BETWEEN_CHECKS) && !go_on() {
                    return None;
                }
                let object = value.and_then(|value| self.heap.object(value));
                if let Some(object) =
                    object.filter(|object| !self.boundaries.contains(&object.address))
                {
                    total = total.saturating_add(self.enter(object, &mut pending));
                }
            }
        }
        Some(total)
    }

    fn enter(&mut self, object: Object, pending: &mut Vec<Range<u64>>) -> u64 {
        let footprint = self.heap.footprint(object).or_else(|| self.heap.closure_footprint(object));
        let Some(footprint) = footprint.filter(|_| self.visited.insert(object.address)) else {
            return 0;
        };
        if !footprint.references.is_empty() && pending.len() < MAX_DEPTH {
            pending.push(footprint.references);
        }
        footprint.bytes
    }
}
