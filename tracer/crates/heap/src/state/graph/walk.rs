//! Reaches each live object once, by its most useful path.
//!
//! It goes breadth first, and in tiers: references from the application's objects are followed
//! before those from a library's, and those before Node's. A long table reserves its entries, and
//! is then walked slice by slice.

use super::{
    HeapWalker,
    kinds::{INTERNAL, KindId},
    labels::{EACH, INNER, Label, NEXT_TIMER, PART, WEAK_KEY, WEAK_VALUE},
    links::{Edge, Edges, Graph, LongTable},
    paths::{NONE, Path, Paths},
    starts::{Seed, TIMERS},
    walked::Walked,
};
use crate::{
    state::{explore::Tier, visited::VisitedSet},
    v8::{Class, Heap, Object, is_pointer},
};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::Origin;
use std::collections::VecDeque;

const LAST_TIER: usize = Tier::Node as usize + 1;
/// With more objects queued, the walk goes depth first and puts none off to a later tier.
const MANY_QUEUED: usize = 1 << 19;
/// With this many, objects are left out. That bounds the tracer's memory.
const MAX_QUEUED: usize = 1 << 21;
/// A WeakMap's value may be the key of another entry. Such chains are followed this far in each
/// tier.
const MAX_WEAK_PASSES: usize = 8;
/// How often the caller is asked whether to go on.
const STEPS_BETWEEN_CHECKS: u64 = 1 << 12;
/// How often one walk may empty the cache to read something again.
const MAX_REREADS: u32 = 256;
/// How many objects are kept to confirm a path that starts at no variable.
const MAX_EXAMPLES: usize = 32;

/// Sees each reference, also those to objects that have their path already.
pub trait Observer {
    /// Whether each start keeps its route. A large server has tens of thousands, which take megabytes.
    const NEEDS_ROUTES: bool = false;

    /// `is_claimed` says that the object has another path. `tier` is the `Tier` that the walk is in.
    fn observe(&mut self, heap: &Heap, from: Path, edge: Edge, is_claimed: bool, tier: usize);

    /// Whether the walk goes on to what this object holds.
    fn enters(&mut self, _: &mut Graph, _: Object) -> bool {
        true
    }
}

struct Walk<'a, 'b, W> {
    walked: Walked<'a>,
    observer: &'b mut W,
    /// The bit of an object's first word says that it has a path, and that of its second that a
    /// table has reserved it.
    visited: VisitedSet,
    maps: FxHashSet<u64>,
    tier: usize,
    queues: [VecDeque<(Object, Path)>; LAST_TIER + 1],
    queued: usize,
    tables: Vec<(LongTable, Path)>,
    /// Entries of WeakMaps whose keys have not been reached: key, value and the table's path.
    weak: Vec<(u64, u64, Path)>,
    inherited: Vec<(Path, Edge)>,
    edges: Edges,
    /// A reference of the object that is being expanded led to no object.
    has_dangling: bool,
    rereads: u32,
}

impl HeapWalker {
    /// `go_on` is asked about once a millisecond.
    pub(super) fn walk<'a, W: Observer>(
        &'a mut self,
        heap: &'a Heap,
        observer: &mut W,
        go_on: &mut dyn FnMut() -> bool,
    ) -> Option<Walked<'a>> {
        let (starts, seeds) = self.starts(heap, W::NEEDS_ROUTES);
        let mut visited = VisitedSet::default();
        let modules = self
            .roots
            .scopes
            .iter()
            .filter(|scope| scope.prefix.is_none())
            .map(|scope| scope.context);
        modules
            .chain(self.roots.native_contexts.iter().copied())
            .for_each(|context| _ = visited.insert(context.address));
        let graph = Graph::new(heap, &mut self.sources);
        let walked = Walked {
            graph,
            paths: Paths::default(),
            starts,
            examples: FxHashMap::default(),
            moved: 0,
            is_partial: false,
        };
        let (maps, queues, tables, weak, inherited, edges) = Default::default();
        let mut walk = Walk {
            walked,
            observer,
            visited,
            maps,
            tier: 0,
            queues,
            queued: 0,
            tables,
            weak,
            inherited,
            edges,
            has_dangling: false,
            rereads: 0,
        };
        walk.run(seeds, go_on)?;
        Some(walk.walked)
    }
}

impl<W: Observer> Walk<'_, '_, W> {
    fn run(&mut self, seeds: Vec<Seed>, go_on: &mut dyn FnMut() -> bool) -> Option<()> {
        // A module's own variable is the best name for its object, whoever else holds it.
        let is_declared = |seed: &Seed| {
            matches!(seed.tier, Some(Tier::App | Tier::Library) | None) && seed.context != 0
        };
        let tier_of = |seed: &Seed| seed.tier.map_or(LAST_TIER, |tier| tier as usize);
        let (declared, others): (Vec<Seed>, Vec<Seed>) = seeds.into_iter().partition(is_declared);
        for seed in &declared {
            self.tier = tier_of(seed);
            self.start(seed);
        }
        // The blocks that the starts have left in the cache are old by now, and the application's
        // objects change the most.
        self.refresh();
        for tier in 0..=LAST_TIER {
            self.tier = tier;
            // A startup scope that a closure has led into has its names already.
            let is_due = |seed: &&Seed| {
                tier_of(seed) == tier
                    && (seed.tier != Some(Tier::Startup) || !self.visited.contains(seed.context))
            };
            for seed in others.iter().filter(is_due).collect::<Vec<_>>() {
                self.start(seed);
            }
            for _ in 0..MAX_WEAK_PASSES {
                self.drain(go_on)?;
                let (due, waiting) = std::mem::take(&mut self.weak)
                    .into_iter()
                    .partition(|(key, ..)| self.visited.contains(*key));
                self.weak = waiting;
                if Vec::is_empty(&due) {
                    break;
                }
                due.into_iter()
                    .for_each(|(_, value, path)| self.follow(path, (EACH, value), false));
            }
        }
        self.drain(go_on)
    }

    fn start(&mut self, seed: &Seed) {
        let heap = self.walked.graph.heap;
        let seed = &self.with_current_value(seed);
        let Some(object) = heap.object(seed.value) else { return };
        let is_import = matches!(seed.tier, Some(Tier::AppImport | Tier::LibraryImport));
        let is_claimed = self.visited.contains(seed.value);
        if heap.scope_kind(object).is_some() && seed.context == 0 {
            let path = self.walked.paths.child(NONE, seed.start, INTERNAL);
            self.walked.examples.entry(path).or_default().push(seed.value);
            return self.enqueue(LAST_TIER, object, path);
        }
        if !(is_import && is_claimed) {
            self.follow(NONE, (seed.start, seed.value), true);
        }
        if seed.tier == Some(Tier::Startup) {
            self.visited.insert(seed.context);
        }
    }

    /// Reads a variable again if its value leads to no object.
    fn with_current_value(&mut self, seed: &Seed) -> Seed {
        let heap = self.walked.graph.heap;
        let is_dangling = is_pointer(seed.value) && heap.object(seed.value).is_none();
        let slot = self.walked.starts[seed.start as usize].slot;
        let value = slot.filter(|_| is_dangling && self.refresh()).and_then(|slot| heap.word(slot));
        Seed { value: value.unwrap_or(seed.value), ..*seed }
    }

    /// Cached blocks differ in age, so a reference can be newer or older than the block that it leads
    /// to. If it is the head of a list, all of the list would be missed.
    fn refresh(&mut self) -> bool {
        let is_allowed = self.rereads < MAX_REREADS;
        if is_allowed {
            self.rereads += 1;
            self.walked.graph.heap.refresh();
        }
        is_allowed
    }

    /// Reads an object again, and follows the strong references that have not been reached.
    fn follow_missed(&mut self, object: Object, path: Path) {
        let (heap, mut edges) = (self.walked.graph.heap, Edges::default());
        let Some(object) = heap.object(object.address).filter(|now| now.map == object.map) else {
            return;
        };
        self.walked.graph.edges(object, &mut edges);
        edges.direct.retain(|&(label, value)| {
            !matches!(label, WEAK_KEY | WEAK_VALUE) && !self.visited.contains(value)
        });
        self.follow_all(path, &edges.direct, false);
    }

    fn drain(&mut self, go_on: &mut dyn FnMut() -> bool) -> Option<()> {
        for step in 1u64.. {
            if step % STEPS_BETWEEN_CHECKS == 0 && !go_on() {
                return None;
            }
            let queue = &mut self.queues[self.tier];
            let next = if self.queued > MANY_QUEUED { queue.pop_back() } else { queue.pop_front() };
            if let Some((object, path)) = next {
                self.queued -= 1;
                self.expand(object, path);
            } else if let Some((mut long, path)) = self.tables.pop() {
                let mut edges = Vec::new();
                match long.next_slice(self.walked.graph.heap, &mut edges) {
                    Some(true) => self.tables.push((long, path)),
                    Some(false) => {}
                    None => self.walked.moved += 1,
                }
                self.follow_all(path, &edges, true);
            } else if let Some((path, edge)) =
                (self.tier == LAST_TIER).then(|| self.inherited.pop()).flatten()
            {
                self.follow(path, edge, false);
            } else {
                break;
            }
        }
        Some(())
    }

    fn expand(&mut self, object: Object, path: Path) {
        let heap = self.walked.graph.heap;
        // If it has moved, another object may be at its address, and must not get its path.
        let Some(object) = heap.object(object.address).filter(|now| now.map == object.map) else {
            return self.walked.moved += 1;
        };
        let mut edges = std::mem::take(&mut self.edges);
        match self.walked.graph.edges(object, &mut edges) {
            Some(weight) => self.walked.paths.nodes[path as usize].weight += weight,
            None => self.walked.moved += 1,
        }
        if !self.maps.contains(&object.map) {
            self.maps.insert(object.map);
            let mut inherited = Vec::new();
            self.walked.graph.inherited(object, &mut inherited);
            self.inherited.extend(inherited.into_iter().map(|edge| (path, edge)));
        }
        for long in edges.long.drain(..) {
            self.reserve(long.clone());
            self.tables.push((long, path));
        }
        self.has_dangling = false;
        self.follow_all(path, &edges.direct, false);
        edges.direct.clear();
        self.edges = edges;
        if self.has_dangling && self.refresh() {
            self.follow_missed(object, path);
        }
    }

    fn reserve(&mut self, mut long: LongTable) {
        let mut edges = Vec::new();
        while long.next_slice(self.walked.graph.heap, &mut edges) == Some(true) {
            let strong = edges.drain(..).filter(|edge| !matches!(edge.0, WEAK_KEY | WEAK_VALUE));
            strong.for_each(|(_, value)| _ = self.visited.insert(value + 8));
        }
    }

    fn follow_all(&mut self, from: Path, edges: &[Edge], may_take_reserved: bool) {
        let mut key = 0;
        for &(label, value) in edges {
            match label {
                WEAK_KEY => key = value,
                WEAK_VALUE if self.visited.contains(key) => self.follow(from, (EACH, value), false),
                WEAK_VALUE if self.weak.len() >= MAX_QUEUED => self.walked.is_partial = true,
                WEAK_VALUE => self.weak.extend((key != value).then_some((key, value, from))),
                _ => self.follow(from, (label, value), may_take_reserved),
            }
        }
    }

    /// Gives the object at the end of a reference its path, unless it has one, and queues it.
    #[inline]
    fn follow(&mut self, from: Path, (label, value): Edge, may_take_reserved: bool) {
        let heap = self.walked.graph.heap;
        let is_claimed = self.visited.contains(value)
            || (!may_take_reserved && self.visited.contains(value + 8));
        self.observer.observe(heap, from, (label, value), is_claimed, self.tier);
        if is_claimed {
            return;
        }
        let Some(object) = heap.object(value) else {
            self.has_dangling |= is_pointer(value);
            return;
        };
        self.visited.insert(value);
        // The garbage collector has just moved it, and the new copy may have a path already.
        if object.address != value && !self.visited.insert(object.address) {
            return;
        }
        if !self.observer.enters(&mut self.walked.graph, object) {
            return;
        }
        let (kind, author) = self.walked.graph.kind_of(object);
        let is_piece = from != NONE && (label == PART || (label == INNER && kind == INTERNAL));
        let path = if is_piece { from } else { self.count(from, label, kind, object) };
        let class = heap.class(object);
        let tier = match author.filter(|_| {
            matches!(class, Class::Ordinary | Class::Exotic) && self.queued < MANY_QUEUED
        }) {
            Some(Origin::Library) => Tier::HeldByApp as usize,
            Some(Origin::Node) => Tier::Node as usize,
            _ => 0,
        };
        self.enqueue(tier.max(self.tier), object, path);
    }

    fn count(&mut self, from: Path, label: Label, kind: KindId, object: Object) -> Path {
        let (from, label) =
            if label == NEXT_TIMER && from != NONE { (NONE, TIMERS) } else { (from, label) };
        let path = self.walked.paths.child(from, label, kind);
        let node = &mut self.walked.paths.nodes[path as usize];
        node.count_one();
        if from == NONE
            && node.count() <= MAX_EXAMPLES as u64
            && self.walked.starts[label as usize].slot.is_none()
        {
            self.walked.examples.entry(path).or_default().push(object.address);
        }
        path
    }

    fn enqueue(&mut self, tier: usize, object: Object, path: Path) {
        self.walked.is_partial |= self.queued == MAX_QUEUED;
        if self.queued < MAX_QUEUED {
            self.queues[tier].push_back((object, path));
            self.queued += 1;
        }
    }
}
