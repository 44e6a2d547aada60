//! Keeps a histogram's walk out of a module's scope that a compaction has moved.
//!
//! The walk knows those scopes by address. It would take a moved one for a closure's own, and count the
//! module's state again under that closure's path.

use super::{
    links::{Edge, Graph},
    paths::Path,
    walk::Observer,
};
use crate::{
    state::roots::Roots,
    v8::{Heap, Object, ScopeKind},
};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A target may make any number of scripts with `eval`.
const MAX_MODULES: usize = 1 << 16;

/// Knows each module's scope by its range in the source, which a move does not change.
#[derive(Clone, Default)]
pub struct MovedModules {
    /// Where the latest scan saw a scope with each range. A scan that a compaction has torn misses some.
    addresses: FxHashMap<Range<u32>, Vec<u64>>,
    pub has_met_one: bool,
}

fn range_of(heap: &Heap, context: Object) -> Option<Range<u32>> {
    matches!(heap.scope_kind(context)?, ScopeKind::Function | ScopeKind::Module)
        .then(|| heap.scope_range(&heap.scope_of(context)?))?
}

impl MovedModules {
    pub fn note_scan(&mut self, roots: &Roots) {
        self.addresses.values_mut().for_each(Vec::clear);
        if self.addresses.len() > MAX_MODULES {
            self.addresses.clear();
        }
        for root in roots.scopes.iter().filter(|root| root.prefix.is_none()) {
            self.addresses.entry(root.range.clone()).or_default().push(root.context.address);
        }
    }
}

impl Observer for MovedModules {
    fn observe(&mut self, _: &Heap, _: Path, _: Edge, _: bool, _: usize) {}

    fn enters(&mut self, graph: &mut Graph, object: Object) -> bool {
        let heap = graph.heap;
        let Some(range) = range_of(heap, object) else { return true };
        let Some(addresses) = self.addresses.get(&range) else { return true };
        heap.refresh();
        let is_in_place = |&address: &u64| {
            let context = heap.object(address).filter(|context| context.address == address);
            context.and_then(|context| range_of(heap, context)).as_ref() == Some(&range)
        };
        // Then this is a further instance of the module, as when it is loaded again and again.
        let is_another = addresses.iter().any(is_in_place);
        self.has_met_one |= !is_another;
        is_another
    }
}
