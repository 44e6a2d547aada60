//! Asks for a search of the whole heap when the polls know of no place that holds what crossed.

use super::waits::SECOND;
use skillspy_event::{Nanos, bounded::BoundedMap};
use skillspy_observation::Feedback;
use std::sync::Arc;

const MAX_TOOLS: usize = 4096;
/// A search reads the whole heap. So while a tool's searches fail, the wait doubles, between these.
const FIRST_INTERVAL_NS: Nanos = SECOND;
const LAST_INTERVAL_NS: Nanos = 300 * SECOND;

/// How far the search for one crossing's values has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Search {
    #[default]
    NotAsked,
    Running(u64),
    /// It was not needed or not due, or it has found holders.
    Done,
    /// The values are nowhere in the heap.
    FoundNothing,
}

#[derive(Default)]
pub struct HeapSearches {
    /// For each tool, when it may search again, and the wait before that.
    paces: BoundedMap<Arc<str>, (Nanos, Nanos), MAX_TOOLS>,
    last_id: u64,
    requests: Vec<Feedback>,
}

impl HeapSearches {
    pub fn is_due(&self, tool: &str, at_ns: Nanos) -> bool {
        self.paces.get(tool).is_none_or(|pace| pace.0 <= at_ns)
    }

    pub fn start(&mut self, tool: &Arc<str>, values: Vec<Arc<str>>, at_ns: Nanos) -> Search {
        let (next_ns, interval_ns) = self.paces.get_or_insert_with(tool.clone(), || (0, 0));
        *interval_ns = (2 * *interval_ns).clamp(FIRST_INTERVAL_NS, LAST_INTERVAL_NS);
        *next_ns = at_ns + *interval_ns;
        self.last_id += 1;
        self.requests.push(Feedback::Search { id: self.last_id, values });
        Search::Running(self.last_id)
    }

    pub fn take_requests(&mut self) -> Vec<Feedback> {
        std::mem::take(&mut self.requests)
    }
}
