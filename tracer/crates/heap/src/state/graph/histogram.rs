//! Counts live objects by kind, and finds the paths that hold the most.

use super::{
    HeapWalker, closures,
    kinds::{INTERNAL, KindId},
    labels::{EACH, ELLIPSIS, KEY, Label},
    paths::{NONE, Path},
    walked::Walked,
};
use crate::v8::{Reach, links::Weight};
use rustc_hash::FxHashMap;
use skillspy_event::{
    Origin,
    memory::{self, Anchor, ClosureRise, HeapHistogram, Holder},
};
use std::cmp::Reverse;

/// A histogram is recorded many times, so it keeps only this many kinds, paths and holders.
const MAX_KINDS: usize = 80;
const PATHS_PER_KIND: usize = 2;
const MAX_HOLDERS: usize = 24;
/// A path is a holder once it leads to this many objects, or to objects of `HEAVY_BYTES`.
const MANY: u64 = 10;
const HEAVY_BYTES: u64 = 256 << 10;
/// If a holder of more than one part in this many cannot be confirmed, the walk is made again.
const MAJOR_HOLDER_PARTS: u64 = 4;
/// How often a walk is tried while garbage collections disturb it.
const MAX_ATTEMPTS: usize = 3;
/// A closure is taken for the callback of the objects up to this far along its path.
const CALLBACK_DEPTH: usize = 3;

/// A rise in a function's closures is listed from this size on, and only so many are looked at.
const MIN_CLOSURE_RISE: u64 = 24;
const MAX_CLOSURE_RISES: usize = 32;

/// Makes a histogram from a walk.
struct Builder<'a> {
    walked: Walked<'a>,
    totals: Vec<Weight>,
    /// For each path, the commonest closure at it or just below it.
    callbacks: FxHashMap<Path, Path>,
    /// The target ran during the walk, so each path must be confirmed.
    has_run: bool,
    /// A path that matters could not be confirmed.
    is_torn: bool,
}

impl HeapWalker {
    /// `now_ns` is the trace's clock, and `cpu_ns` the target's. `None` if `go_on` ended it.
    pub fn histogram(
        &mut self,
        now_ns: &dyn Fn() -> u64,
        cpu_ns: &dyn Fn() -> Option<u64>,
        go_on: &mut dyn FnMut() -> bool,
    ) -> Option<HeapHistogram> {
        let mut has_missed_module = false;
        for attempt in 1.. {
            if has_missed_module || !self.is_current() {
                self.rescan();
            }
            let (heap, before_ns) = (self.heap.fork(Reach::Walk), cpu_ns());
            // Counts are compared with the requests up to this time, so it must be the last attempt's.
            let at_ns = now_ns();
            let first_closures = self.first_closures.clone();
            let mut moved_modules = self.moved_modules.clone();
            let walked = self.walk(&heap, &mut moved_modules, go_on)?;
            has_missed_module = moved_modules.has_met_one;
            let mut count = Builder::new(walked, cpu_ns() != before_ns);
            let (mut histogram, is_torn) = (count.histogram(), count.is_torn);
            let closures;
            (histogram.closure_rises, closures) = count.closure_rises(first_closures.as_ref());
            // A compaction moves old objects too, and a walk that spans one misses much.
            let is_whole = !is_torn && !has_missed_module && self.is_current();
            if is_whole || attempt == MAX_ATTEMPTS {
                histogram.is_partial |= !is_whole;
                self.first_closures =
                    first_closures.or((!histogram.is_partial).then_some(closures));
                return Some(HeapHistogram { at_ns, ..histogram });
            }
        }
        None
    }
}

impl<'a> Builder<'a> {
    fn new(mut walked: Walked<'a>, has_run: bool) -> Self {
        walked.paths.finish();
        let (paths, mut callbacks) = (&walked.paths, FxHashMap::<Path, Path>::default());
        let closures = (0..paths.nodes.len() as Path).filter(|&path| {
            paths[path].count() >= MANY && walked.graph.kinds.is_closure(paths[path].kind)
        });
        for closure in closures {
            for above in paths.ancestors(closure).take(CALLBACK_DEPTH) {
                let best = callbacks.entry(above).or_insert(closure);
                *best = if paths[closure].count() > paths[*best].count() { closure } else { *best };
            }
        }
        Self { totals: paths.totals(), walked, callbacks, has_run, is_torn: false }
    }

    fn histogram(&mut self) -> HeapHistogram {
        let (mut all, mut named_bytes) = (Weight::default(), 0u64);
        let nodes = self.walked.paths.nodes.iter().zip(&self.totals);
        for (node, &total) in nodes.filter(|(node, _)| node.parent == NONE) {
            all += total;
            if self.walked.starts[node.label as usize].origin != Origin::Node {
                named_bytes = named_bytes.saturating_add(total.total());
            }
        }
        let holders = self.holders(all.total());
        let is_beyond_variables =
            |(holder, is_in_node): &&(Holder, bool)| *is_in_node && holder.from != Anchor::Runtime;
        HeapHistogram {
            at_ns: 0,
            is_approximate: self.has_run,
            is_partial: self.walked.is_partial,
            objects: self
                .walked
                .paths
                .nodes
                .iter()
                .filter(|node| node.kind != INTERNAL)
                .map(|node| node.count())
                .sum(),
            heap_bytes: all.heap,
            external_bytes: all.external,
            named_bytes: holders
                .iter()
                .filter(is_beyond_variables)
                .map(|(holder, _)| holder.bytes())
                .fold(named_bytes, u64::saturating_add),
            kinds: self.kinds(),
            holders: holders.into_iter().map(|(holder, _)| holder).collect(),
            ..HeapHistogram::default()
        }
    }

    /// The rises since `first`, and the present counts. Closures in a collection are left to the rules
    /// on growth, which know of caps, and those of timers go when the timers fire.
    fn closure_rises(
        &mut self,
        first: Option<&closures::Counts>,
    ) -> (Vec<ClosureRise>, closures::Counts) {
        let Walked { paths, graph, .. } = &self.walked;
        let mut tallies: FxHashMap<KindId, (u64, Path)> = FxHashMap::default();
        for (node, path) in
            paths.nodes.iter().zip(0..).filter(|(node, _)| graph.kinds.is_closure(node.kind))
        {
            let (count, commonest) = tallies.entry(node.kind).or_insert((0, path));
            *count += node.count();
            *commonest = if node.count() > paths[*commonest].count() { path } else { *commonest };
        }
        let (mut counts, mut risen) = (closures::Counts::default(), Vec::new());
        for (kind, (count, path)) in
            tallies.into_iter().filter(|(_, tally)| tally.0 >= closures::MIN_COUNT)
        {
            let function = graph
                .kinds
                .shared_of(kind)
                .and_then(|shared| closures::function_of(graph.heap, shared));
            let Some(function) = function else { continue };
            counts.insert(function, count);
            let gained = first.map_or(0, |first| {
                count.saturating_sub(first.get(&function).copied().unwrap_or(0))
            });
            // The commonest path must hold what was gained, or it says nothing of that.
            if gained >= MIN_CLOSURE_RISE && 2 * paths[path].count() >= gained {
                let is_chain = paths
                    .ancestors(path)
                    .any(|step| paths[step].parent != NONE && paths[step].label == ELLIPSIS);
                risen.push((Reverse(gained), !is_chain, path));
            }
        }
        risen.sort_unstable();
        let rises = risen.into_iter().take(MAX_CLOSURE_RISES).filter_map(
            |(Reverse(gained), is_flat, path)| {
                let holder = self.holder(path).filter(|holder| match holder.from {
                    Anchor::Listener => true,
                    Anchor::Module => !is_flat,
                    Anchor::Timer | Anchor::Runtime => false,
                })?;
                let function = self.describe(self.walked.paths[path].kind).function?;
                Some(ClosureRise { function, gained, holder })
            },
        );
        (rises.collect(), counts)
    }

    fn holder(&mut self, path: Path) -> Option<Holder> {
        if !self.walked.is_named(path) || (self.has_run && !self.walked.confirms(path)) {
            return None;
        }
        let paths = &self.walked.paths;
        let (first, below) = (
            &paths[paths.first(path)],
            self.callbacks.get(&path).map(|&closure| paths[closure].kind),
        );
        let (count, total) = (paths[path].count(), self.totals[path as usize]);
        let named = self.walked.name(first.label, first.kind, &paths.steps(path), below);
        Some(Holder { count, heap_bytes: total.heap, external_bytes: total.external, ..named })
    }

    /// The shortest paths at which objects become many or large, each with whether it starts in
    /// Node.
    fn holders(&mut self, all_bytes: u64) -> Vec<(Holder, bool)> {
        let paths = &self.walked.paths;
        let mut has_many_below = vec![false; paths.nodes.len()];
        paths
            .nodes
            .iter()
            .filter(|node| node.count() >= MANY && node.parent != NONE)
            .for_each(|node| has_many_below[node.parent as usize] = true);
        let (mut is_inside, mut groups) =
            (Vec::<bool>::new(), FxHashMap::<(Path, Label), (Weight, Path)>::default());
        for (node, path) in paths.nodes.iter().zip(0..) {
            let (index, is_below) =
                (path as usize, is_inside.get(node.parent as usize) == Some(&true));
            let is_list = node.label == ELLIPSIS && node.parent != NONE;
            let is_holder = node.count() >= MANY
                || is_list
                || (node.weight.total() >= HEAVY_BYTES && !has_many_below[index]);
            is_inside.push(is_below || is_holder);
            if is_holder && !is_below {
                let is_entry = node.parent != NONE && matches!(node.label, KEY | EACH);
                let table = if is_entry { paths[node.parent].weight } else { Weight::default() };
                let (weight, best) = groups
                    .entry((node.parent, if is_entry { EACH } else { node.label }))
                    .or_insert((table, path));
                *weight += self.totals[index];
                let rank =
                    |path: Path| (paths[path].label != KEY, self.totals[path as usize].total());
                *best = if rank(path) > rank(*best) { path } else { *best };
            }
        }
        let mut groups = Vec::from_iter(groups.into_values());
        groups.sort_by_key(|(weight, path)| (Reverse(weight.total()), *path));
        let mut holders = Vec::new();
        for (weight, path) in groups.into_iter().take(MAX_HOLDERS) {
            let Some(mut holder) = self.holder(path) else {
                self.is_torn |=
                    self.walked.is_named(path) && weight.total() > all_bytes / MAJOR_HOLDER_PARTS;
                continue;
            };
            // An ellipsis has no objects of its own, so the links of its list are counted.
            let links = self
                .walked
                .paths
                .nodes
                .iter()
                .filter(|node| holder.count == 0 && node.parent == path);
            if let Some((count, kind)) =
                links.map(|node| (node.count(), node.kind)).rev().max_by_key(|link| link.0)
            {
                (holder.count, holder.kind) = (count, self.describe(kind).name);
            }
            let is_in_node = self.walked.start_of(path).origin == Origin::Node;
            holders.push((
                Holder { heap_bytes: weight.heap, external_bytes: weight.external, ..holder },
                is_in_node,
            ));
        }
        holders
    }

    fn describe(&mut self, kind: KindId) -> memory::Kind {
        let graph = &mut self.walked.graph;
        let found = graph.kinds.describe(graph.heap, graph.sources, kind);
        memory::Kind { name: found.name, function: found.function, ..memory::Kind::default() }
    }

    /// The kinds that have the most objects, and those that have the most bytes.
    fn kinds(&mut self) -> Vec<memory::Kind> {
        let mut tallies: FxHashMap<KindId, (u64, Weight, Vec<Path>)> = FxHashMap::default();
        let paths = &self.walked.paths;
        for (node, path) in paths.nodes.iter().zip(0..).filter(|(node, _)| node.kind != INTERNAL) {
            let (count, weight, commonest) = tallies.entry(node.kind).or_default();
            *count += node.count();
            *weight += node.weight;
            let rank = commonest.partition_point(|&other| paths[other].count() >= node.count());
            commonest.insert(rank, path);
            commonest.truncate(PATHS_PER_KIND);
        }
        let mut tallies = Vec::from_iter(tallies);
        tallies.sort_by_key(|(kind, (count, ..))| (Reverse(*count), *kind));
        let by_count = tallies.len().min(MAX_KINDS / 2);
        tallies[by_count..].sort_by_key(|(_, (_, weight, _))| Reverse(weight.total()));
        tallies.truncate(MAX_KINDS);
        let mut kinds: Vec<memory::Kind> = Vec::new();
        for (kind, (count, weight, commonest)) in tallies {
            let described = self.describe(kind);
            let paths = commonest.into_iter().filter_map(|path| self.holder(path));
            let paths = paths.filter(|holder| holder.count * MANY >= count).collect();
            // Classes of one name count as one, as they do in a heap snapshot.
            match kinds.iter_mut().find(|known| {
                (&known.name, &known.function) == (&described.name, &described.function)
            }) {
                Some(known) => {
                    (known.count, known.bytes) =
                        (known.count + count, known.bytes.saturating_add(weight.total()))
                }
                None => {
                    kinds.push(memory::Kind { count, bytes: weight.total(), paths, ..described })
                }
            }
        }
        kinds.sort_by_key(|kind| Reverse(kind.bytes));
        kinds
    }
}
