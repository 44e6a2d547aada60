//! Walks over all live objects while the target runs, for a heap histogram or to search for a
//! value.
//!
//! `links` says what each object holds, and under which names. `walk` gives each object the first
//! path that reaches it, and `paths` keeps a tally for each path and not for each object.

mod closures;
mod histogram;
mod holders;
mod holding_place;
mod kinds;
mod labels;
mod links;
mod moved_modules;
mod needle;
mod paths;
mod search;
mod starts;
mod walk;
mod walked;

pub use holders::Holders;
pub(super) use holding_place::HoldingPlace;
pub use needle::Needle;
pub use search::{Found, Match};

use super::{
    roots::{self, Roots},
    sources::Sources,
};
use crate::v8::{Heap, Reach, scan};

/// Walks the whole heap of one process.
pub struct HeapWalker {
    heap: Heap,
    sources: Sources,
    roots: Roots,
    /// As in `StateReader`.
    only_worker: Option<u32>,
    /// Where an isolate has its `Heap`. Without it no isolate is found, and so no global handle.
    heap_offset: Option<u64>,
    /// The main thread's comes first, unless only a Worker's is walked.
    isolates: Vec<u64>,
    /// Those of the first whole histogram.
    first_closures: Option<closures::Counts>,
    moved_modules: moved_modules::MovedModules,
}

impl HeapWalker {
    pub(super) fn new(
        heap: Heap,
        sources: Sources,
        roots: Roots,
        only_worker: Option<u32>,
        heap_offset: Option<u64>,
    ) -> Self {
        let mut heap_walker = Self {
            heap,
            sources,
            roots,
            only_worker,
            heap_offset,
            isolates: Vec::new(),
            first_closures: None,
            moved_modules: Default::default(),
        };
        heap_walker.moved_modules.note_scan(&heap_walker.roots);
        heap_walker.find_isolates();
        heap_walker
    }

    pub fn isolates(&self) -> &[u64] {
        &self.isolates
    }

    /// Finds scopes that are new, or have moved.
    pub fn rescan(&mut self) {
        let heap = self.heap.fork(Reach::Walk);
        self.roots = roots::find(&heap, &scan::scan(&heap).captures, &mut self.sources);
        if self.only_worker.is_some() {
            self.roots.retain_threads(|thread| thread == self.only_worker);
        }
        self.moved_modules.note_scan(&self.roots);
        self.find_isolates();
    }

    fn is_current(&self) -> bool {
        self.heap.refresh();
        !self.roots.scopes.is_empty() && self.roots.are_in_place(&self.heap)
    }

    fn find_isolates(&mut self) {
        self.heap.refresh();
        let Some(heap_offset) = self.heap_offset else { return };
        let mut found: Vec<(u64, bool)> = Vec::new();
        for &context in &self.roots.native_contexts {
            let is_worker = self.roots.workers.contains_key(&context.address);
            found.extend(
                self.heap.isolate_of(context, heap_offset).map(|isolate| (isolate, is_worker)),
            );
        }
        let workers: Vec<u64> = found.iter().filter(|found| found.1).map(|found| found.0).collect();
        if self.only_worker.is_some() {
            self.isolates = workers;
            return;
        }
        // The main isolate never changes. A `vm` context may be in any isolate, so it proves
        // nothing.
        let main = self
            .isolates
            .first()
            .copied()
            .or(found.iter().map(|found| found.0).find(|isolate| !workers.contains(isolate)));
        self.isolates = main.map(|main| [&[main], &workers[..]].concat()).unwrap_or_default();
    }
}
