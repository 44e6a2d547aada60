//! Searches the whole heap for values that have crossed between users, and finds the places that hold them.

use super::{
    HeapWalker, HoldingPlace, Needle,
    kinds::KindId,
    labels::{EACH, ELLIPSIS, KEY},
    links::{Edge, Graph},
    needle::Hit,
    paths::Path,
    search::{Searcher, Way},
    walk::Observer,
    walked::Walked,
};
use crate::v8::{Class, Heap, Object, Reach};
use rustc_hash::FxHashMap;
use skillspy_event::Origin;
use std::sync::Arc;
use tracing::debug;

/// Each string is searched once for each value, so further values are left out.
const MAX_VALUES: usize = u8::BITS as usize;
/// A value with more holders is everywhere, and further ones tell nothing.
const MAX_HOLDERS: usize = 32;
/// A walk misses the objects that a garbage collection moves meanwhile. Those have soon come to rest.
const MAX_WALKS: usize = 2;
/// Bounds the time for following the paths of one walk again, in references.
const STEPS_TO_FOLLOW: u64 = 1 << 24;
/// A library's class with such a name has data only while that passes through.
const PASSING_CLASSES: [&str; 4] = ["Socket", "Parser", "Request", "Query"];
/// Node's classes that lead to the application's listeners. All its others are left out.
const EMITTERS: [&str; 2] = ["EventEmitter", "Server"];

/// The result of a search. By default it has found nothing, and may have missed anything.
#[derive(Default)]
pub struct Holders {
    /// The application's come first, and then those with the shortest paths.
    pub(in crate::state) places: Vec<HoldingPlace>,
    pub(in crate::state) is_whole: bool,
}

/// Searches the strings of all state, but not those of sockets, parsers and requests in flight.
struct StateSearcher<'a> {
    searcher: Searcher<'a>,
    /// Whether each class that has been met is entered.
    entered: FxHashMap<KindId, bool>,
}

impl Observer for StateSearcher<'_> {
    const NEEDS_ROUTES: bool = true;

    fn observe(&mut self, heap: &Heap, from: Path, edge: Edge, is_claimed: bool, tier: usize) {
        self.searcher.observe(heap, from, edge, is_claimed, tier);
    }

    fn enters(&mut self, graph: &mut Graph, object: Object) -> bool {
        match graph.heap.class(object) {
            // A pending promise leads through these to the variables of whoever awaits it.
            Class::Internal | Class::View | Class::ArrayBuffer => false,
            Class::Ordinary | Class::Exotic => {
                let (kind, Some(author)) = graph.kind_of(object) else { return true };
                *self.entered.entry(kind).or_insert_with(|| {
                    let name = graph.kinds.describe(graph.heap, graph.sources, kind).name;
                    match author {
                        Origin::App => true,
                        Origin::Library => !PASSING_CLASSES.iter().any(|end| name.ends_with(end)),
                        Origin::Node => EMITTERS.contains(&&*name),
                    }
                })
            }
            _ => true,
        }
    }
}

impl HeapWalker {
    /// The places that have any of these values in a string. `go_on` is asked about once a millisecond.
    pub fn holders(&mut self, values: &[Arc<str>], go_on: &mut dyn FnMut() -> bool) -> Holders {
        let searched = values.iter().filter(|value| !value.is_empty()).take(MAX_VALUES);
        let needles: Vec<Needle> = searched.map(|value| Needle::new(value.to_string())).collect();
        let mut holders = Holders::default();
        for walks in 1..=MAX_WALKS {
            if !self.is_current() {
                self.rescan();
            }
            let Some((found, has_moved)) = self.walk_for_holders(&needles, go_on) else { break };
            holders = found;
            holders.is_whole &= self.is_current() && (!has_moved || walks == MAX_WALKS);
            if holders.is_whole || !holders.places.is_empty() {
                break;
            }
        }
        holders.is_whole &= needles.len() == values.len();
        holders
    }

    /// Also returns whether objects moved during the walk.
    fn walk_for_holders(
        &mut self,
        needles: &[Needle],
        go_on: &mut dyn FnMut() -> bool,
    ) -> Option<(Holders, bool)> {
        let heap = self.heap.fork(Reach::Walk);
        let searcher = Searcher::of_strings(needles);
        let mut observer = StateSearcher { searcher, entered: FxHashMap::default() };
        let mut walked = self.walk(&heap, &mut observer, go_on)?;
        let mut searcher = observer.searcher;
        let (mut ways, is_partial) = searcher.ways(&mut walked);
        ways.retain(|((start, ..), ..)| walked.starts[*start as usize].route.is_some());
        ways.sort_by_key(|((start, _, steps), ..)| {
            (walked.starts[*start as usize].origin, steps.len())
        });

        let mut holders = Holders { places: Vec::new(), is_whole: !is_partial };
        let mut budget = STEPS_TO_FOLLOW;
        for (way, hit, _) in ways {
            if holders.places.len() == MAX_HOLDERS || !go_on() {
                holders.is_whole = false;
                break;
            }
            let values = needles.iter().enumerate().filter(|(bit, _)| hit.needles >> bit & 1 == 1);
            let values: Vec<String> = values.map(|(_, needle)| needle.text().to_owned()).collect();
            // A garbage collection may disturb one attempt, and rarely the next as well.
            let place = (0..MAX_WALKS).find_map(|_| {
                let chain = follow(&mut walked, &mut searcher, &way, hit, &mut budget);
                debug!(steps = way.2.len(), is_followed = chain.is_some(), "a search has a hit");
                HoldingPlace::along(&mut walked, way.0, &chain?, &values)
            });
            holders.is_whole &= place.is_some();
            holders.places.extend(place);
        }
        Some((holders, walked.moved > 0))
    }
}

/// The objects from a variable to a hit, as the heap is now. A linked list is followed only to its start.
fn follow(
    walked: &mut Walked,
    searcher: &mut Searcher,
    (start, _, steps): &Way,
    hit: Hit,
    budget: &mut u64,
) -> Option<Vec<u64>> {
    let heap = walked.graph.heap;
    heap.refresh();
    let route = walked.starts[*start as usize].route.as_ref()?;
    let value = *route.values(heap)?.first()?;
    if steps.iter().any(|step| step.0 == ELLIPSIS) {
        let known = steps.split(|step| matches!(step.0, ELLIPSIS | EACH | KEY)).next()?;
        return walked.graph.chain(value, known, budget, &mut |_, _| true);
    }
    walked.graph.chain(value, steps, budget, &mut |heap, value| {
        searcher.look_in(heap, value).is_some_and(|now| now.needles == hit.needles)
    })
}
