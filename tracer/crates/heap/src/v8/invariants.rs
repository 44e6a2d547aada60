//! Checks that a heap is laid out as we think. A wrong layout gives answers that look right.

use super::{Class, Heap, Object, ScopeKind, scan::Capture};
use anyhow::{Result, bail};
use rustc_hash::FxHashSet;

/// A check must hold for this many scopes. Node's own modules alone have several times as many.
const MIN_SCOPES: usize = 10;
/// `MathRandom::kStateSize` (`src/numbers/math-random.h`).
const RANDOM_STATE_BYTES: u64 = 16;

/// How often an invariant held.
#[derive(Default)]
struct Tally {
    held: usize,
    checked: usize,
}

impl Tally {
    fn add(&mut self, held: bool) {
        self.held += usize::from(held);
        self.checked += 1;
    }

    /// A live heap has some stale objects, so three cases in four are enough.
    fn passes(&self, at_least: usize) -> bool {
        self.held >= at_least && self.held * 4 >= self.checked * 3
    }
}

/// Fails with the first invariant that does not hold for the scopes that a scan found.
pub fn check_invariants(heap: &Heap, captures: &[Capture]) -> Result<()> {
    let [mut lengths, mut ranges, mut names, mut tables, mut generators] = Default::default();
    let mut seen = FxHashSet::default();
    for capture in captures.iter().filter(|capture| seen.insert(capture.context.address)) {
        let context = capture.context;
        let outer = heap.outer_context(context).and_then(|outer| heap.scope_kind(outer));
        match heap.scope_kind(context) {
            Some(ScopeKind::Native) => Tally::add(&mut generators, has_generator(heap, context)),
            Some(ScopeKind::Function | ScopeKind::Module) if outer == Some(ScopeKind::Native) => {
                let scope = heap.scope_of(context);
                let spare =
                    scope.and_then(|scope| heap.length(context)?.checked_sub(scope.slots()));
                // A function that calls itself by name has one more slot.
                Tally::add(&mut lengths, matches!(spare, Some(0 | 1)));
                let range = scope.and_then(|scope| heap.scope_range(&scope));
                let script =
                    heap.script_of(capture.shared).and_then(|script| heap.script_key(script));
                if let Some(script) = script {
                    let fits = range.is_some_and(|range| {
                        !range.is_empty() && u64::from(range.end) <= script.source_length
                    });
                    Tally::add(&mut ranges, fits);
                }
                let variables = scope.and_then(|scope| heap.variables(&scope));
                Tally::add(&mut names, variables.is_some());
                let values = variables.into_iter().flatten().filter_map(|(_, index)| {
                    heap.object(heap.word(heap.variable_slot(context, index)?)?)
                });
                for value in
                    values.filter(|&value| matches!(heap.class(value), Class::Map | Class::Set))
                {
                    Tally::add(&mut tables, heap.size(value).is_some());
                }
            }
            _ => {}
        }
    }
    let checks: [(Tally, usize, &str); 5] = [
        (lengths, MIN_SCOPES, "a scope has one slot for each variable"),
        (ranges, MIN_SCOPES, "a scope lies within its script"),
        (names, MIN_SCOPES, "variables have names"),
        (tables, 1, "a Map's table has the length that its buckets call for"),
        (generators, 1, "a native context holds Math.random's state"),
    ];
    for (tally, at_least, invariant) in checks {
        if !tally.passes(at_least) {
            bail!(
                "the invariant \"{invariant}\" held in {} of {} cases",
                tally.held,
                tally.checked
            );
        }
    }
    Ok(())
}

fn has_generator(heap: &Heap, native_context: Object) -> bool {
    let (index, types) = (heap.layout.random_index, &heap.layout.types);
    let state = heap.typed_child(native_context, index + 8, types.byte_array);
    let cache = heap.typed_child(native_context, index + 16, types.double_array);
    state.and_then(|state| heap.length(state)) == Some(RANDOM_STATE_BYTES)
        && cache.and_then(|cache| heap.length(cache)) == Some(super::random::CACHE_SIZE)
}
