//! Finds the state that holds a value.

use super::{
    HeapWalker, Needle,
    kinds::{INTERNAL, KindId},
    labels::{ELLIPSIS, INNER, Label, NEXT_TIMER, PART},
    links::Edge,
    needle::Hit,
    paths::{NONE, Path},
    walk::Observer,
    walked::Walked,
};
use crate::{
    state::{contents::environment, explore::Tier, visited::VisitedSet},
    v8::{Class, Heap, Key, Reach},
};
use hashlink::LinkedHashSet;
use rustc_hash::FxHashMap;
use serde::Serialize;
use skillspy_event::{Location, Origin, memory::Anchor};
use std::{collections::BTreeMap, ops::Range};

/// How often the heap is walked while the target runs, until the walks agree.
const MAX_WALKS: usize = 4;
/// With more, the result is marked as approximate.
const MAX_MATCHES: usize = 1000;
/// Bounds the memory for finding further paths to shared objects.
const MAX_REFERENCES: usize = 1 << 19;
/// Bounds the time. Strings that are built from one another are each read whole, so this may exceed
/// the heap.
const MAX_SEARCHED_BYTES: u64 = 32 << 30;
/// Another way to an object that holds the value is found if the value is this close to that object.
const MAX_SHARED_STEPS: usize = 5;
/// Bounds the time for finding those.
const STEPS_FOR_OTHER_WAYS: u64 = 1 << 22;
/// Linux's limit for an environment variable at `execve`.
const MAX_VARIABLE_BYTES: usize = 1 << 17;

/// A path that leads to the value.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Match {
    pub origin: Origin,
    pub path: String,
    pub file: String,
    pub line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<u32>,
    /// `string`, `buffer`, `environment` or `source`.
    pub form: &'static str,
    /// The value is all of the string or the buffer, and not a part of it.
    pub is_whole: bool,
    /// How many values at this path hold it.
    pub count: u64,
}

/// The result of a search.
#[derive(Default, Serialize)]
pub struct Found {
    pub matches: Vec<Match>,
    /// Live copies that are in no state of the application's or a library's.
    pub held_by_node: Vec<Match>,
    /// Copies in the heap that nothing which was reached holds.
    pub garbage: u64,
    /// The heap kept moving, or a limit was reached: a holder may be missing.
    pub is_approximate: bool,
}

/// The count of each match. The flag says whether it is in state.
type Matches = BTreeMap<(bool, Match), u64>;

/// Searches each object that a walk reaches.
pub(super) struct Searcher<'a> {
    /// At most as many as `Hit::needles` has bits.
    needles: &'a [Needle],
    /// Up to this tier, further references to an object give further paths.
    last_shared_tier: Tier,
    reads_buffers: bool,
    read: VisitedSet,
    hits: FxHashMap<u64, Hit>,
    pieces: Vec<Range<u64>>,
    budget: u64,
    is_partial: bool,
    /// For each reference to a hit, one of the values and their count.
    holders: FxHashMap<(Path, Label, Hit), (u64, u64)>,
    /// References from the application's objects to objects that have another path.
    references: LinkedHashSet<(Path, Edge), rustc_hash::FxBuildHasher>,
}

impl<'a> Searcher<'a> {
    /// It leaves out buffers, which keep what has passed through them, and also finds further paths
    /// through the libraries' objects that the application holds.
    pub fn of_strings(needles: &'a [Needle]) -> Self {
        Self { last_shared_tier: Tier::HeldByApp, reads_buffers: false, ..Self::new(needles) }
    }

    fn new(needles: &'a [Needle]) -> Self {
        let (read, hits, pieces, holders, references) = Default::default();
        Self {
            needles,
            last_shared_tier: Tier::Startup,
            reads_buffers: true,
            read,
            hits,
            pieces,
            budget: MAX_SEARCHED_BYTES,
            is_partial: false,
            holders,
            references,
        }
    }

    fn hit(&mut self, heap: &Heap, value: u64) -> Option<Hit> {
        if self.read.insert(value) {
            let hit = self.look_in(heap, value)?;
            self.hits.insert(value, hit);
        }
        self.hits.get(&value).copied()
    }

    /// Reads the value anew.
    pub fn look_in(&mut self, heap: &Heap, value: u64) -> Option<Hit> {
        let (object, mut hit) = (heap.object(value)?, None::<Hit>);
        if !self.reads_buffers && heap.class(object) != Class::String {
            return None;
        }
        for (needle, bit) in self.needles.iter().zip(0..u8::BITS) {
            let found = needle.look_in(heap, object, &mut self.budget, &mut self.pieces);
            self.is_partial |= found.is_none();
            if let Some(found) = found? {
                hit = Some(Hit { needles: hit.map_or(0, |hit| hit.needles) | 1 << bit, ..found });
            }
        }
        hit
    }

    /// The ways to the hits with their counts, and whether any were left out.
    pub fn ways(&mut self, walked: &mut Walked) -> (Vec<(Way, Hit, u64)>, bool) {
        let mut holders = Vec::from_iter(std::mem::take(&mut self.holders));
        holders.sort_unstable_by_key(|&((from, label, hit), _)| (from.wrapping_add(1), label, hit));
        let is_partial = self.is_partial || walked.is_partial || holders.len() > MAX_MATCHES;
        let holders = holders.into_iter().take(MAX_MATCHES);
        let mut ways: Vec<_> = holders
            .map(|((from, label, hit), (value, count))| {
                (way(walked, from, (label, value)), hit, count)
            })
            .collect();
        ways.extend(other_ways(walked, self, &ways));
        (ways, is_partial)
    }
}

impl Observer for Searcher<'_> {
    fn observe(
        &mut self,
        heap: &Heap,
        from: Path,
        (label, value): Edge,
        is_claimed: bool,
        tier: usize,
    ) {
        // A slice keeps its whole string alive, and a Buffer its whole pool, but shows only its own part.
        if from != NONE && matches!(label, PART | NEXT_TIMER) {
            return;
        }
        if let Some(hit) = self.hit(heap, value) {
            self.holders.entry((from, label, hit)).or_insert((value, 0)).1 += 1;
        } else if is_claimed
            && tier <= self.last_shared_tier as usize
            && (label != INNER || from == NONE)
            && self.references.len() < MAX_REFERENCES
        {
            let is_data = |object| {
                matches!(
                    heap.class(object),
                    Class::Ordinary | Class::Array | Class::Map | Class::Set | Class::Exotic
                )
            };
            self.references
                .extend(heap.object(value).is_some_and(is_data).then_some((from, (label, value))));
        }
    }
}

/// The start, the kind there, and the steps from there.
pub(super) type Way = (Label, KindId, Vec<(Label, KindId)>);

fn way(walked: &mut Walked, from: Path, (label, value): Edge) -> Way {
    let kind =
        walked.graph.heap.object(value).map_or(INTERNAL, |object| walked.graph.kind_of(object).0);
    if from == NONE {
        return (label, kind, Vec::new());
    }
    let (first, mut steps) = (&walked.paths[walked.paths.first(from)], walked.paths.steps(from));
    // An ellipsis is followed by only the last step.
    if steps.len() > 1 && steps[steps.len() - 2].0 == ELLIPSIS {
        steps.pop();
    }
    steps.push((label, kind));
    (first.label, first.kind, steps)
}

/// Finds further paths to the hits. The walk gives an object only one, though several places may
/// share it.
fn other_ways(
    walked: &mut Walked,
    searcher: &mut Searcher,
    ways: &[(Way, Hit, u64)],
) -> Vec<(Way, Hit, u64)> {
    let mut endings = FxHashMap::<KindId, Vec<(&[(Label, KindId)], Label, Hit)>>::default();
    for ((start, first, steps), hit, _) in ways {
        for at in steps.len().saturating_sub(MAX_SHARED_STEPS)..steps.len() {
            let kind = at.checked_sub(1).map_or(*first, |before| steps[before].1);
            endings.entry(kind).or_default().push((&steps[at..], *start, *hit));
        }
    }
    let (mut found, mut budget) =
        (BTreeMap::<(Label, Label), (Way, Hit, u64)>::new(), STEPS_FOR_OTHER_WAYS);
    for (from, (label, value)) in std::mem::take(&mut searcher.references) {
        let Some(object) = walked.graph.heap.object(value) else { continue };
        let start = if from == NONE { label } else { walked.paths[walked.paths.first(from)].label };
        for &(ending, named_start, hit) in
            endings.get(&walked.graph.kind_of(object).0).into_iter().flatten()
        {
            let is_new = start != named_start && !found.contains_key(&(start, named_start));
            if is_new
                && walked.graph.leads(value, ending, &mut budget, &mut |heap, value| {
                    searcher.hit(heap, value).is_some_and(|found| found.needles == hit.needles)
                })
            {
                let (start, first, steps) = way(walked, from, (label, value));
                found.insert(
                    (start, named_start),
                    ((start, first, [&steps, ending].concat()), hit, 1),
                );
            }
        }
    }
    found.into_values().collect()
}

impl HeapWalker {
    /// `cpu_ns` is the target's CPU clock. If the target runs meanwhile, a match counts only once
    /// two walks have found it.
    pub fn find(
        &mut self,
        needle: &Needle,
        environ: Option<u64>,
        cpu_ns: &dyn Fn() -> Option<u64>,
    ) -> Found {
        let mut votes: BTreeMap<(bool, Match), (usize, u64)> = BTreeMap::new();
        let (mut found, mut needed) = (Found::default(), 2);
        for walks in 1..=MAX_WALKS {
            if !self.is_current() {
                self.rescan();
            }
            let (heap, before_ns) = (self.heap.fork(Reach::Walk), cpu_ns());
            let (matches, pieces, is_partial) = self.search(&heap, needle);
            if cpu_ns() == before_ns {
                (votes, needed) = (BTreeMap::new(), 1);
            }
            for (key, count) in matches {
                let vote = votes.entry(key).or_default();
                *vote = (vote.0 + 1, count);
            }
            found.is_approximate =
                is_partial || !self.is_current() || votes.values().any(|vote| vote.0 < needed);
            if needed == 1 || walks == MAX_WALKS || (walks > 1 && !found.is_approximate) {
                found.garbage = needle.copies_outside(&heap, pieces);
                break;
            }
        }
        for ((is_state, held), (_, count)) in votes.into_iter().filter(|(_, vote)| vote.0 >= needed)
        {
            if is_state { &mut found.matches } else { &mut found.held_by_node }
                .push(Match { count, ..held });
        }
        found.matches.extend(self.in_environment(needle, environ));
        for held in found.matches.iter_mut().chain(&mut found.held_by_node) {
            (held.path, held.file) = (needle.hidden_in(&held.path), needle.hidden_in(&held.file));
        }
        found
    }

    /// One walk's matches, the addresses of the strings that matched, and whether any were left
    /// out.
    fn search(&mut self, heap: &Heap, needle: &Needle) -> (Matches, Vec<Range<u64>>, bool) {
        let mut searcher = Searcher::new(std::slice::from_ref(needle));
        let mut matches = self.in_sources(heap, &mut searcher);
        let Some(mut walked) = self.walk(heap, &mut searcher, &mut || true) else {
            return (matches, Vec::new(), true);
        };
        let (ways, is_partial) = searcher.ways(&mut walked);
        for ((start, first, steps), hit, count) in ways {
            let holder = walked.name(start, first, &steps, None);
            let is_state = holder.from != Anchor::Runtime;
            let origin = if is_state {
                walked.starts[start as usize]
                    .origin
                    .min(crate::v8::scripts::origin_of(&holder.file))
            } else {
                Origin::Node
            };
            let (form, file) =
                (if hit.is_buffer { "buffer" } else { "string" }, holder.file.to_string());
            let held = Match {
                origin,
                path: holder.path,
                file,
                line: holder.line,
                column: holder.column,
                worker: holder.worker,
                form,
                is_whole: hit.is_whole,
                count: 0,
            };
            *matches.entry((is_state, held)).or_default() += count;
        }
        (matches, searcher.pieces, is_partial)
    }

    /// A value that is written in a script is there for as long as the script is.
    fn in_sources(&self, heap: &Heap, searcher: &mut Searcher) -> Matches {
        let scripts = self.roots.scopes.iter().filter(|scope| {
            heap.source_of(scope.script)
                .and_then(|source| searcher.hit(heap, source.address))
                .is_some()
        });
        let files = scripts.map(|scope| Location::of_file(scope.source.script_info.file.clone()));
        files
            .map(|file| {
                (
                    (
                        false,
                        outside_heap("(source text)".into(), file, Origin::Node, "source", false),
                    ),
                    1,
                )
            })
            .collect()
    }

    fn in_environment(&self, needle: &Needle, environ: Option<u64>) -> Vec<Match> {
        let variables = environ
            .and_then(|environ| environment::variables(&self.heap, environ, MAX_VARIABLE_BYTES));
        let held = variables.into_iter().flatten().filter_map(|variable| {
            let (name, value) =
                variable.split_once('=').filter(|(_, value)| needle.is_in(value))?;
            let path = format!("process.env{}", self.sources.label(&Key::Name(name.into())));
            Some(Match {
                count: 1,
                ..outside_heap(
                    path,
                    Location::of_file("process.env".into()),
                    Origin::App,
                    "environment",
                    needle.is(value),
                )
            })
        });
        held.collect()
    }
}

fn outside_heap(
    path: String,
    location: Location,
    origin: Origin,
    form: &'static str,
    is_whole: bool,
) -> Match {
    Match {
        origin,
        path,
        file: location.file.to_string(),
        line: None,
        column: None,
        worker: None,
        form,
        is_whole,
        count: 0,
    }
}
