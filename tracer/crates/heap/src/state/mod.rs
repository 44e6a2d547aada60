//! Module state: which variables and collections outlive requests, and how large they are.
//!
//! A *survey* scans the heap for scopes and explores from their variables. It yields *routes*: ways
//! from a variable to a piece of state, by name. Objects move, so each poll follows the routes anew.

mod caps;
pub mod contents;
mod explore;
pub mod graph;
mod indexed;
mod pinned;
mod roots;
mod route;
mod sources;
mod visited;

mod measure_bytes;

use crate::{
    source::{
        ScriptCache,
        excerpts::{self, Wanted},
    },
    v8::{Heap, Reach, check_invariants, scan},
};
use anyhow::{Context, Result};
use caps::CapReader;
use explore::Discovery;
use measure_bytes::ByteCounter;
use roots::Roots;
use route::{Measure, Route};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{Event, Kind, Nanos, Origin, Place, gaps::GapCode};
use sources::Sources;
use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, OnceLock},
};
use tracing::debug;

/// How often the first scan is tried. A compaction during a scan can fail the invariants, and
/// rarely does so each time.
const MAX_SCANS: usize = 12;
/// Further places are not tracked, and that is reported as a gap.
const MAX_PLACES: usize = 50_000;
/// Deep inside libraries, smaller collections are listed only once they change.
const NOTABLE_SIZE: u64 = 32;
/// The cap of a smaller collection is not read, since no rule looks at its growth.
const MIN_CAPPED_SIZE: u64 = 8;
/// The cache is refreshed after this many routes, since a garbage collection may have outdated it.
const ROUTES_PER_VIEW: usize = 256;

const TRUNCATED: &str = "the heap holds more state than is kept track of: some of it is not listed";
const HEAP_MOVED: &str = "the heap was compacted while it was read: some state may not be listed";

/// A place's file, path and Worker.
type Name = (Arc<str>, String, Option<u32>);

/// A place, the route to it, and what has been reported of it.
struct Tracked {
    place: Place,
    route: Route,
    /// What `assigned_part` has found for this route: the length of the prefix, and its steps.
    assigned: OnceLock<Option<(usize, usize)>>,
    /// It is polled, but no survey finds it under this route and its size is not reported.
    is_pinned: bool,
    always_listed: bool,
    is_commonplace: bool,
    listed: bool,
    changed: bool,
    /// The last whole survey did not find it. Its scope may have ended, as when its Worker has.
    is_gone: bool,
    /// The first measure, kept until the place is listed.
    first: Option<(Nanos, Measure)>,
    last: Option<Measure>,
    bytes: Option<u64>,
    /// Where the route fans out, it is the cap of each collection.
    cap: Option<u64>,
    /// The size at which the cap was last read.
    cap_read_at: u64,
}

/// Which places a survey or a poll covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// The application's own state, and whatever has changed before.
    Likely,
    All,
}

/// Finds the places of one process, and measures them.
pub struct StateReader {
    heap: Heap,
    /// Whether the state of Node's own modules is listed too.
    internals: bool,
    sources: Sources,
    roots: Roots,
    /// The `threadId` of the one Worker whose state is read. With none, all threads' state is.
    only_worker: Option<u32>,
    /// The Workers that the last scan saw. It is `None` before the first.
    seen_workers: Option<BTreeSet<u32>>,
    /// That scan left out a new Worker, which the next will take if it is still there.
    has_new_workers: bool,
    places: Vec<Tracked>,
    /// Indexes into `places`. The number tells apart places that have the same name.
    index: FxHashMap<(Name, u32), usize>,
    pinned: pinned::Indexes,
    page_bytes: u64,
    truncated: bool,
    /// No garbage collection moved the scopes during the last scan.
    was_scan_steady: bool,
    /// Nor has one moved them since.
    has_held_still: bool,
    has_ever_held_still: bool,
}

impl StateReader {
    /// Makes the first survey, and fails if the heap is not laid out as expected.
    pub fn open(heap: Heap, script_cache: Arc<ScriptCache>, internals: bool) -> Result<Self> {
        let mut reader = Self::unexplored(heap, script_cache, internals)?;
        reader.explore();
        Ok(reader)
    }

    /// The same for the one Worker that runs on a stack, which ends at its stack pointer. `heap_offset`
    /// is where an isolate has its `Heap`.
    pub fn open_worker(
        heap: Heap,
        script_cache: Arc<ScriptCache>,
        internals: bool,
        stack: &Range<u64>,
        heap_offset: u64,
    ) -> Result<Self> {
        let mut reader = Self::unexplored(heap, script_cache, internals)?;
        let worker = reader.roots.worker_on(&reader.heap, stack, heap_offset);
        reader.only_worker = Some(worker.context("no Worker runs on that thread")?);
        reader.roots.retain_threads(|thread| thread == worker);
        reader.explore();
        Ok(reader)
    }

    fn unexplored(heap: Heap, script_cache: Arc<ScriptCache>, internals: bool) -> Result<Self> {
        heap.set_reach(Reach::Walk);
        let mut found = scan::scan(&heap);
        let mut checked = check_invariants(&heap, &found.captures);
        for _ in 1..MAX_SCANS {
            if checked.is_ok() {
                break;
            }
            heap.refresh();
            found = scan::scan(&heap);
            checked = check_invariants(&heap, &found.captures);
        }
        checked?;
        let mut reader = Self {
            heap,
            internals,
            sources: Sources::new(script_cache),
            roots: Roots::default(),
            only_worker: None,
            seen_workers: None,
            has_new_workers: false,
            places: Vec::new(),
            index: FxHashMap::default(),
            pinned: pinned::Indexes::default(),
            page_bytes: 0,
            truncated: false,
            was_scan_steady: false,
            has_held_still: false,
            has_ever_held_still: false,
        };
        reader.take_roots(&found);
        Ok(reader)
    }

    /// Finds new state, and the new addresses of scopes that have moved. Returns whether the
    /// application has more state than was known.
    ///
    /// The scan is most of the cost. At `Depth::Likely` it is left out unless a scope has moved,
    /// and modules that were loaded since the last one are then not found.
    pub fn survey(&mut self, depth: Depth) -> bool {
        let known = self.places.len();
        self.heap.set_reach(Reach::Walk);
        self.heap.refresh();
        if depth == Depth::All || self.has_new_workers || !self.roots.are_in_place(&self.heap) {
            self.take_roots(&scan::scan(&self.heap));
        }
        self.explore();
        let is_notable = |new: &Tracked| new.place.origin == Origin::App && new.always_listed;
        self.has_new_workers || self.places[known..].iter().any(is_notable)
    }

    /// Whether no scope has moved during the last survey or since.
    pub fn has_held_still(&self) -> bool {
        self.has_held_still
    }

    /// The gaps that say why state may be missing.
    pub fn blind_spots(&self) -> impl Iterator<Item = Event> {
        let truncated = self.truncated.then(|| Event::blind_spot(GapCode::StateLimit, TRUNCATED));
        let moved =
            (!self.has_held_still).then(|| Event::blind_spot(GapCode::MovingHeap, HEAP_MOVED));
        truncated.into_iter().chain(moved).chain(self.sources.script_cache.blind_spots())
    }

    /// Redacted lines of a file. `None` if its script is not where the last survey saw it.
    pub fn source_lines(&self, file: &Arc<str>, wanted: &[Wanted]) -> Option<Vec<Event>> {
        self.heap.refresh();
        let lines = match self.sources.script_cache.original_text(file) {
            Some(original) => excerpts::original_lines(&original, file, wanted),
            None => excerpts::lines(&self.sources.text(&self.heap, file)?, "", wanted),
        };
        Some(
            lines
                .into_iter()
                .map(|((line, column), text)| Event::SourceLine {
                    file: file.clone(),
                    line,
                    column,
                    text,
                })
                .collect(),
        )
    }

    /// A reader for walks of the whole heap, which may be used on another thread.
    pub fn heap_walker(&self, heap_offset: Option<u64>) -> graph::HeapWalker {
        graph::HeapWalker::new(
            self.heap.fork(Reach::Glance),
            self.sources.clone(),
            self.roots.clone(),
            self.only_worker,
            heap_offset,
        )
    }

    pub fn script_cache(&self) -> &Arc<ScriptCache> {
        &self.sources.script_cache
    }

    /// The size of the pages that the last scan has read.
    pub fn heap_bytes(&self) -> u64 {
        self.page_bytes
    }

    pub fn has_workers(&self) -> bool {
        !self.roots.workers.is_empty()
    }

    pub fn only_worker(&self) -> Option<u32> {
        self.only_worker
    }

    /// Has the next survey take these Workers, even if they are new.
    pub fn expect_workers(&mut self, workers: &BTreeSet<u32>) {
        self.seen_workers.get_or_insert_default().extend(workers);
    }

    fn take_roots(&mut self, found: &scan::Scan) {
        self.page_bytes = found.page_bytes;
        self.was_scan_steady = !found.is_torn;
        self.roots = roots::find(&self.heap, &found.captures, &mut self.sources);
        if self.only_worker.is_some() {
            return self.roots.retain_threads(|thread| thread == self.only_worker);
        }
        // A Worker's state is listed once two scans have seen it, so short-lived ones leave no places behind.
        let mut workers: BTreeSet<u32> = self.roots.workers.values().copied().collect();
        // One that is starting or exiting has no id, and the next scan may find another such.
        if self.seen_workers.as_ref().is_some_and(|seen| !seen.contains(&roots::NO_THREAD_ID)) {
            workers.remove(&roots::NO_THREAD_ID);
        }
        if let Some(seen) = self.seen_workers.replace(workers.clone()) {
            self.has_new_workers = !workers.is_subset(&seen);
            self.roots.retain_threads(|thread| thread.is_none_or(|worker| seen.contains(&worker)));
        }
    }

    /// The second half of a survey: it explores from the known scopes, with no new scan.
    pub fn explore(&mut self) {
        self.heap.set_reach(Reach::Walk);
        self.heap.refresh();
        let variables =
            explore::variables::all(&self.heap, &self.roots, &self.sources, self.internals);
        self.update_pinned(&variables);
        let (discoveries, complete) =
            explore::explore(&self.heap, &self.roots, variables, &mut self.sources, self.internals);
        self.truncated |= !complete;
        self.heap.refresh();
        self.has_held_still = self.was_scan_steady && self.roots.are_in_place(&self.heap);
        self.has_ever_held_still |= self.has_held_still;

        let mut name_counts: FxHashMap<Name, u32> = FxHashMap::default();
        if self.has_held_still {
            self.places.iter_mut().for_each(|tracked| tracked.is_gone = true);
        }
        for Discovery { mut place, route, always_listed, is_commonplace } in discoveries {
            let name = (place.file.clone(), place.path.clone(), place.worker);
            let ordinal = name_counts.entry(name.clone()).or_default();
            let key = (name, *ordinal);
            *ordinal += 1;
            if let Some(&known) = self.index.get(&key) {
                let tracked = &mut self.places[known];
                (tracked.route, tracked.assigned, tracked.is_gone) =
                    (route, OnceLock::new(), false);
            } else if self.places.len() < MAX_PLACES {
                place.id = self.places.len() as u32;
                place.is_weak = route.is_weak(&self.heap);
                self.index.insert(key, self.places.len());
                self.places.push(Tracked {
                    always_listed,
                    is_commonplace,
                    ..Tracked::new(place, route)
                });
            } else {
                self.truncated = true;
            }
        }
        self.pin_named_maps();
        self.places.shrink_to_fit();
        self.heap.set_reach(Reach::Glance);
        debug!(
            scopes = self.roots.scopes.len(),
            places = self.places.len(),
            "the heap was explored"
        );
    }

    /// Reports sizes that are new or changed. Returns false if a scope has moved, which calls for a survey.
    pub fn poll(&mut self, depth: Depth, at_ns: Nanos, emit: &mut impl FnMut(Event)) -> bool {
        let due: Vec<usize> =
            (0..self.places.len()).filter(|&index| self.places[index].is_within(depth)).collect();
        let mut all_found = true;
        self.heap.set_reach(if due.len() > ROUTES_PER_VIEW { Reach::Sweep } else { Reach::Glance });
        for (count, index) in due.into_iter().enumerate() {
            let (heap, tracked) = (&self.heap, &self.places[index]);
            if count % ROUTES_PER_VIEW == 0 {
                heap.refresh();
            }
            let mut measure = tracked.route.measure(heap);
            if measure != tracked.last && tracked.last.is_some() {
                // A read during a garbage collection may be wrong. A second, short one is unlikely
                // to meet another.
                heap.refresh();
                measure = tracked.route.measure(heap);
            }
            let changed = measure.filter(|&now| tracked.last.is_some_and(|last| last != now));
            let cap = changed.and_then(|now| self.cap_of(index, now.size));
            let (heap, tracked) = (&self.heap, &mut self.places[index]);
            match measure {
                Some(measure) => tracked.record(at_ns, measure, cap, emit),
                None if tracked.is_gone && tracked.place.worker.is_some() => {
                    tracked.record(at_ns, Measure { kind: tracked.route.kind, size: 0 }, None, emit)
                }
                None if tracked.is_gone => {}
                None => all_found &= tracked.route.is_scope_in_place(heap),
            }
        }
        self.heap.set_reach(Reach::Glance);
        self.has_held_still &= all_found;
        all_found
    }

    /// How large a place that has this size can get. The cap is read again each time that the size has
    /// doubled or has passed it.
    fn cap_of(&mut self, index: usize, size: u64) -> Option<u64> {
        let (heap, tracked) = (&self.heap, &self.places[index]);
        let has_doubled = size >= MIN_CAPPED_SIZE.max(tracked.cap_read_at.saturating_mul(2));
        if !has_doubled && tracked.cap.is_none() {
            return None;
        }
        let (count, largest) =
            if tracked.route.fans_out() { caps::members(heap, &tracked.route) } else { (1, size) };
        if has_doubled || tracked.cap.is_some_and(|cap| !caps::obeys(largest, cap)) {
            let mut reader = CapReader { heap, sources: &mut self.sources, places: &self.places };
            let cap = reader.cap_of(tracked, largest);
            (self.places[index].cap, self.places[index].cap_read_at) = (cap, size);
        }
        Some(self.places[index].cap?.saturating_mul(count))
    }

    /// Reports bytes that are new or changed, for as many places as `go_on` leaves time for. It is told
    /// whether the size of the place at hand has changed. Such places come first.
    pub fn measure_bytes(
        &mut self,
        depth: Depth,
        at_ns: Nanos,
        go_on: &impl Fn(bool) -> bool,
        emit: &mut impl FnMut(Event),
    ) {
        let heap = &self.heap.fork(Reach::Sweep);
        let mut listed: Vec<&mut Tracked> =
            self.places.iter_mut().filter(|tracked| tracked.listed).collect();
        // A place that is listed does not count toward those that contain it. `a[*].b` is an
        // exception, since it is only a view into `a`.
        let singles = listed.iter().filter(|tracked| !tracked.route.fans_out());
        let ends = singles.flat_map(|tracked| tracked.route.end_address(heap));
        // What a module's variables hold is not kept alive by the module's closures.
        let scopes = self.roots.scopes.iter().map(|scope| scope.context.address);
        let boundaries: FxHashSet<u64> = ends.chain(scopes).collect();
        listed.retain(|tracked| tracked.is_within(depth) || tracked.bytes.is_none());
        listed.sort_by_key(|tracked| (!tracked.changed, tracked.place.origin));

        let mut counter = ByteCounter::new(heap, boundaries, self.page_bytes);
        for tracked in listed {
            if tracked.changed {
                heap.refresh();
            }
            let Some(values) = tracked
                .route
                .values(heap)
                .or((tracked.is_gone && tracked.place.worker.is_some()).then(Vec::new))
            else {
                continue;
            };
            let Some(bytes) = counter.measure_bytes(&values, &|| go_on(tracked.changed)) else {
                return;
            };
            if tracked.bytes.replace(bytes) != Some(bytes) {
                emit(Event::Bytes { place: tracked.place.id, at_ns, bytes });
            }
        }
    }
}

impl Tracked {
    fn new(place: Place, route: Route) -> Self {
        Self {
            place,
            route,
            assigned: OnceLock::new(),
            is_pinned: false,
            always_listed: false,
            is_commonplace: false,
            listed: false,
            changed: false,
            is_gone: false,
            first: None,
            last: None,
            bytes: None,
            cap: None,
            cap_read_at: 0,
        }
    }

    fn is_within(&self, depth: Depth) -> bool {
        let is_likely = self.changed || (self.place.origin == Origin::App && !self.is_commonplace);
        !self.is_pinned && (depth == Depth::All || is_likely)
    }

    fn record(
        &mut self,
        at_ns: Nanos,
        measure: Measure,
        cap: Option<u64>,
        emit: &mut impl FnMut(Event),
    ) {
        let previous = self.last.replace(measure);
        if previous == Some(measure) {
            return;
        }
        self.changed |= previous.is_some();
        let (first_ns, first) = *self.first.get_or_insert((at_ns, measure));
        let place = self.place.id;
        let size = |at_ns, measure: Measure| Event::Size {
            place,
            at_ns,
            kind: measure.kind,
            size: measure.size,
            cap,
        };
        if !self.listed {
            let notable =
                self.changed || (measure.kind != Kind::Value && measure.size >= NOTABLE_SIZE);
            if !self.always_listed && !notable {
                return;
            }
            self.listed = true;
            emit(Event::Place(self.place.clone()));
            if previous.is_some() {
                emit(size(first_ns, first));
            }
        }
        emit(size(at_ns, measure));
    }
}
