//! What the state holds, entry by entry: polls each place, and tells what came and went.
//!
//! A place that changes is polled every few milliseconds, and a quiet one more rarely the longer it
//! stays so. Each rests many times as long as its last poll took.
//!
//! Entries belong to a `PolledPlace`: a collection, a variable, or one field of a record. What is
//! scheduled is a `Tracked` of the survey, by its index. One poll of a record reads all its fields.

mod entries;
pub(super) mod environment;
mod history;
mod searched;

use super::{
    Name, StateReader, Tracked,
    route::{Slot, Step, object_of},
};
use crate::{
    clock::thread_cpu_ns,
    v8::{Class, Key, LENGTH_OR_TABLE, Reach, scripts::ScriptKey},
};
use entries::{Extent, Places, Reader, Reading, nonzero_hash};
use history::History;
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_abi::WatchTarget;
use skillspy_event::{Kind, Location, Nanos, Origin, facts::PlaceRef};
use skillspy_observation::{Change, Form, PollRequest, PolledPlace, StateEntry};
use std::{
    cmp::Reverse,
    collections::{BTreeSet, BinaryHeap},
    sync::Arc,
};

const MILLISECOND: Nanos = 1_000_000;
/// A place rests this many times as long as its poll took, which bounds its share of a core.
const REST_FACTOR: u64 = 400;
/// The factor for a place that detection suspects.
const SUSPECT_REST_FACTOR: u64 = 120;
/// The factor for a place of the application's whose poll took less than `QUICK_NS`.
const QUICK_REST_FACTOR: u64 = 40;
const QUICK_NS: Nanos = 300_000;
/// A place counts as busy for this long after a change.
const BUSY_NS: Nanos = 5000 * MILLISECOND;
/// A library's place waits twice as long as it has been quiet, up to this.
const LONGEST_WAIT_NS: Nanos = 60_000 * MILLISECOND;
/// The shortest times between polls: of a busy place of the application's, a busy one of a library's, a
/// quiet one of the application's, and a quiet one of a library's that has changed before.
const BUSY_APP_INTERVAL_NS: Nanos = 3 * MILLISECOND;
const BUSY_LIBRARY_INTERVAL_NS: Nanos = 25 * MILLISECOND;
const QUIET_APP_INTERVAL_NS: Nanos = 100 * MILLISECOND;
const QUIET_LIBRARY_INTERVAL_NS: Nanos = 1000 * MILLISECOND;
/// A quiet place of a library's is polled this often if it is *close*: a search found a value in it, or
/// it may be a cache that the application has made.
const QUIET_CLOSE_INTERVAL_NS: Nanos = 200 * MILLISECOND;
/// A library's Map or variable may be such a cache up to this many steps from the application's variable.
const MAX_CLOSE_STEPS: usize = 4;
/// Surveys make at most this many places close, the nearest first. That is about 0.5% of a core.
const MAX_CLOSE_PLACES: usize = 96;
/// A long collection is read whole at most this often. In between, only its newest entries are read.
const WHOLE_INTERVAL_NS: Nanos = 250 * MILLISECOND;
/// Quiet places are read from one cache for this long, which saves system calls.
const VIEW_NS: Nanos = MILLISECOND;
/// The same while more than `MANY_PLACES` are read for the first time.
const SWEEP_VIEW_NS: Nanos = 20 * MILLISECOND;
const MANY_PLACES: usize = 256;
/// What a place that was not polled from the start holds may have come at any time.
const SINCE_THE_START: Option<Nanos> = Some(0);
/// Stands for `process.env` among the places.
const ENVIRONMENT: usize = usize::MAX;

/// The queue that a place waits in. Each has an allowance of its own, so that the many places that never
/// change do not hold up the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// It has changed lately.
    Busy,
    /// It is made to change, as a collection or an assigned variable is, or it has changed before.
    Likely,
    /// The application's other objects, most of which are configuration.
    Records,
    /// Constants, and libraries' state.
    Unlikely,
}

/// How to find a place's word again.
struct Address {
    /// The index of the `Tracked` whose polls read it.
    tracked: usize,
    word: Word,
}

/// Which word changes when a place does.
enum Word {
    /// This many steps along the route.
    After(usize),
    Field(Key),
    /// An array's length. A Map needs none.
    OfCollection,
}

/// When a place was polled and changed, and what it held.
#[derive(Default)]
struct Polled {
    history: History,
    changed_ns: Option<Nanos>,
    gained_ns: Option<Nanos>,
    /// Before this time, not even a `PollRequest` makes it due.
    rested_ns: Nanos,
    /// Before this, only the newest entries are read.
    next_whole_ns: Nanos,
    /// The steps to the fields and entries that are places themselves.
    children: FxHashSet<Step>,
    is_close: bool,
}

/// Schedules the polls of all places, and reports their changes.
#[derive(Default)]
pub struct Contents {
    environ: Option<u64>,
    polled: FxHashMap<usize, Polled>,
    /// For each `Lane`, the places by the time of their next poll.
    due: [BinaryHeap<Reverse<(Nanos, usize)>>; 4],
    places: Places,
    by_path: FxHashMap<Name, usize>,
    /// The indexes of those that have a suspect among their places.
    suspects: FxHashSet<usize>,
    viewed_ns: Nanos,
    is_sweeping: bool,
    places_known: usize,
    /// The indexes of the places that are polled only once their size changes or a search finds them.
    unpolled: FxHashSet<usize>,
    close_places: usize,
    sources_known: FxHashSet<ScriptKey>,
    /// When places were last looked for. What is found later was not there then.
    adopted_ns: Option<Nanos>,
    /// The `threadId` of each Worker whose own trace polls its state.
    pub traced_apart: BTreeSet<u32>,
}

impl Contents {
    pub fn new(environ: Option<u64>) -> Self {
        Self { environ, ..Self::default() }
    }

    /// Takes on the places that the last survey found, and reads each once.
    pub fn adopt(
        &mut self,
        state: &StateReader,
        now: &impl Fn() -> Nanos,
        changes: &mut Vec<Change>,
    ) {
        let mut indexes = self.add_new_places(state, changes);
        indexes.extend(self.adopted_ns.is_none().then_some(ENVIRONMENT));
        if indexes.len() > MANY_PLACES {
            state.heap.set_reach(Reach::Sweep);
            self.is_sweeping = true;
        }
        for index in indexes {
            self.polled.entry(index).or_default().history = History::since(self.adopted_ns);
            self.poll(state, index, now, changes);
        }
        state.heap.set_reach(Reach::Glance);
        self.is_sweeping = false;
        if state.truncated || self.places.is_full() {
            changes.push(Change::Unread);
        }
        changes.push(Change::Surveyed { has_found_all: state.has_ever_held_still });
        self.adopted_ns = Some(now());

        for (source, outline) in
            state.sources.of_app().filter(|(source, _)| self.sources_known.insert(source.key))
        {
            let file = &source.script_info.file;
            let reference = Arc::new(PlaceRef::new("", Location::of_file(file.clone())));
            let place = Arc::new(PolledPlace {
                id: nonzero_hash(&(file, source.key)),
                reference,
                is_application: true,
                is_weak: false,
                is_library_field: false,
            });
            let (id, key, text) = (place.id, String::new(), outline.literals.clone());
            changes.push(Change::Came(StateEntry {
                place,
                form: Form::Source,
                id,
                key,
                text,
                traits: 0,
                since_ns: None,
                at_ns: 0,
                is_new_key: false,
            }));
        }
    }

    /// Takes on the places that were left unpolled, and whose size has changed since.
    pub fn adopt_changed(
        &mut self,
        state: &StateReader,
        now: &impl Fn() -> Nanos,
        changes: &mut Vec<Change>,
    ) {
        let changed = self.unpolled.extract_if(|&index| state.places[index].changed);
        for index in changed.collect::<Vec<_>>() {
            self.add_place(state, index, changes);
            self.polled.entry(index).or_default().history = History::since(SINCE_THE_START);
            self.poll(state, index, now, changes);
        }
    }

    /// Polls what is due, until `until_ns`. Returns the CPU time that this took.
    pub fn poll_due(
        &mut self,
        state: &StateReader,
        lane: Lane,
        now: &impl Fn() -> Nanos,
        until_ns: Nanos,
        changes: &mut Vec<Change>,
    ) -> Nanos {
        let (started_ns, mut cost_ns) = (now(), 0);
        while let Some(&Reverse((due_ns, index))) = self.due[lane as usize].peek()
            && due_ns <= started_ns
            && now() < until_ns
        {
            self.due[lane as usize].pop();
            cost_ns += self.poll(state, index, now, changes);
        }
        cost_ns
    }

    /// Polls every place, rested or not, the likely ones first, until `until_ns`.
    pub fn poll_all(
        &mut self,
        state: &StateReader,
        now: &impl Fn() -> Nanos,
        until_ns: Nanos,
        changes: &mut Vec<Change>,
    ) {
        let places = std::mem::take(&mut self.due).into_iter().flatten();
        for Reverse((_, index)) in places.take_while(|_| now() < until_ns) {
            self.poll(state, index, now, changes);
        }
    }

    /// Makes places due as soon as they have rested.
    pub fn poll_request(&mut self, state: &StateReader, poll_request: PollRequest) {
        let is_map = |index: usize| {
            state.places.get(index).is_some_and(|tracked| tracked.route.kind == Kind::Map)
        };
        for lane in self.due.iter_mut().take(if poll_request == PollRequest::Maps { 2 } else { 4 })
        {
            let mut due = std::mem::take(lane).into_vec();
            for Reverse((due_ns, index)) in &mut due {
                let polled = self
                    .polled
                    .get(index)
                    .filter(|_| poll_request == PollRequest::Everything || is_map(*index));
                *due_ns = polled.map_or(*due_ns, |polled| polled.rested_ns.min(*due_ns));
            }
            *lane = due.into();
        }
    }

    pub fn set_suspects(&mut self, places: impl Iterator<Item = u64>) {
        self.suspects =
            places.filter_map(|place| Some(self.places.get(&place)?.1.tracked)).collect();
    }

    /// When the next place that is busy or likely to change is due.
    pub fn next_due_ns(&self) -> Option<Nanos> {
        let lanes = [Lane::Busy, Lane::Likely].into_iter();
        lanes.filter_map(|lane| Some(self.due[lane as usize].peek()?.0.0)).min()
    }

    pub fn place(&self, id: u64) -> Option<&PolledPlace> {
        self.places.get(&id).map(|(place, _)| &**place)
    }

    /// Whether a place has recently gained a key.
    pub fn gains_keys(&self, place: u64, now_ns: Nanos) -> bool {
        let polled =
            self.places.get(&place).and_then(|(_, address)| self.polled.get(&address.tracked));
        polled.and_then(|polled| polled.gained_ns).is_some_and(|at_ns| now_ns < at_ns + 3 * BUSY_NS)
    }

    /// Where a place is now, if a watchpoint or the Map probes can see it.
    pub fn watch_target(&self, state: &StateReader, place: u64) -> Option<WatchTarget> {
        let (heap, (_, address)) = (&state.heap, self.places.get(&place)?);
        // Only the traced thread is watched.
        let route = &state
            .places
            .get(address.tracked)
            .filter(|tracked| tracked.place.worker == state.only_worker)?
            .route;
        heap.refresh();
        let end = route.values(heap)?.first().and_then(|&value| object_of(heap, value));
        let Slot { address: word, container } =
            match (&address.word, end.map(|object| (object, heap.class(object)))) {
                (Word::Field(key), end) => Step::Property(key.clone()).slot(heap, end?.0)?,
                (_, Some((map, Class::Map))) => Slot { address: 0, container: map },
                (Word::After(steps), _) => route.slot(heap, *steps)?,
                (Word::OfCollection, Some((array, Class::Array))) => {
                    Slot { address: array.address - 1 + LENGTH_OR_TABLE, container: array }
                }
                (Word::OfCollection, _) => return None,
            };
        Some(WatchTarget {
            word,
            holder: container.address,
            holder_map: container.map,
            place,
            hits: 0,
        })
    }

    /// Returns the indexes of the places that are to be polled from now on.
    fn add_new_places(&mut self, state: &StateReader, changes: &mut Vec<Change>) -> Vec<usize> {
        let fresh = state.places.iter().enumerate().skip(self.places_known);
        let fresh = fresh.filter(|(_, tracked)| {
            !tracked.route.fans_out() && tracked.place.origin != Origin::Node
        });
        let (indexes, unpolled): (Vec<usize>, Vec<usize>) = fresh
            .map(|(index, _)| index)
            .partition(|&index| state.places[index].is_worth_polling());
        self.unpolled.extend(unpolled);
        self.places_known = state.places.len();
        for &index in &indexes {
            self.add_place(state, index, changes);
        }
        indexes
    }

    fn add_place(&mut self, state: &StateReader, index: usize, changes: &mut Vec<Change>) {
        let Tracked { place, route, .. } = &state.places[index];
        self.by_path.insert((place.file.clone(), place.path.clone(), place.worker), index);
        let parent_path = match route.steps.last() {
            Some(Step::Property(key)) => place.path.strip_suffix(&state.sources.label(key)),
            // Under a key that is data, the entry tells whose the inner collection is.
            Some(step @ Step::Entry(_)) if state.is_named_entry(route, step) => {
                place.path.strip_suffix("[*]")
            }
            _ => None,
        };
        if let Some(path) = parent_path
            && let Some(parent) =
                self.by_path.get(&(place.file.clone(), path.to_owned(), place.worker))
        {
            self.polled.entry(*parent).or_default().children.extend(route.steps.last().cloned());
        }
        let may_be_cache = route.kind == Kind::Map || route.reassigned.is_some();
        if (route.declared.origin, place.origin) == (Origin::App, Origin::Library)
            && may_be_cache
            && route.steps.len() <= MAX_CLOSE_STEPS
            && self.close_places < MAX_CLOSE_PLACES
        {
            self.close_places += 1;
            self.polled.entry(index).or_default().is_close = true;
        }
        if place.origin == Origin::App && route.steps.is_empty() && route.declared.is_reassigned() {
            let mut reader = Reader { state, index, places: &mut self.places };
            changes
                .extend(reader.place(&route.declared.path, Word::After(0)).map(Change::Assignable));
        }
    }

    /// Returns the CPU time that it took.
    fn poll(
        &mut self,
        state: &StateReader,
        index: usize,
        now: &impl Fn() -> Nanos,
        changes: &mut Vec<Change>,
    ) -> Nanos {
        let worker = state.places.get(index).and_then(|tracked| tracked.place.worker);
        if worker.is_some_and(|worker| self.traced_apart.contains(&worker)) {
            return 0;
        }
        let (started_ns, cpu_before_ns) = (now(), thread_cpu_ns());
        let polled = self.polled.entry(index).or_default();
        let extent =
            if started_ns >= polled.next_whole_ns { Extent::Whole } else { Extent::Newest };
        let mut reader = Reader { state, index, places: &mut self.places };
        let is_busy =
            |polled: &Polled| polled.changed_ns.is_some_and(|at_ns| started_ns - at_ns < BUSY_NS);
        let view_ns = if self.is_sweeping { SWEEP_VIEW_NS } else { VIEW_NS };
        let mut needs_view = is_busy(polled) || started_ns > self.viewed_ns + view_ns;
        if needs_view {
            self.viewed_ns = started_ns;
        }
        let read = || {
            if std::mem::replace(&mut needs_view, true) {
                state.heap.refresh();
            }
            state.heap.take_has_met_forwarding();
            let reading = match index {
                ENVIRONMENT => reader.environment(self.environ?),
                _ => reader.entries(&polled.children, extent),
            };
            Some(Reading { is_moving: state.heap.take_has_met_forwarding(), ..reading? })
        };
        let (is_first, known) = (polled.history.is_unread(), changes.len());
        if polled.history.update(read, self.viewed_ns, now, changes) && !is_first {
            polled.changed_ns = Some(started_ns);
        }

        if changes[known..]
            .iter()
            .any(|change| matches!(change, Change::Came(entry) if entry.is_new_key))
        {
            polled.gained_ns = Some(started_ns);
        }
        let ended_ns = now();
        let cost_ns = thread_cpu_ns() - cpu_before_ns;
        let tracked = state.places.get(index);
        let is_app = tracked.is_none_or(|tracked| tracked.place.origin == Origin::App);
        let is_map = tracked.is_some_and(|tracked| tracked.route.kind == Kind::Map);
        let rest_factor = match self.suspects.contains(&index) {
            _ if is_app && cost_ns < QUICK_NS => QUICK_REST_FACTOR,
            true => SUSPECT_REST_FACTOR,
            false => REST_FACTOR,
        };
        let rest_ns = cost_ns * rest_factor;
        polled.rested_ns = ended_ns + rest_ns;
        let quiet_ns =
            (2 * (ended_ns - polled.changed_ns.unwrap_or(0))).clamp(2 * BUSY_NS, LONGEST_WAIT_NS);
        let (lane, interval_ns) = match (is_app, is_busy(polled)) {
            (true, true) => (Lane::Busy, BUSY_APP_INTERVAL_NS),
            (false, true) => (Lane::Busy, BUSY_LIBRARY_INTERVAL_NS),
            (true, false) if polled.changed_ns.is_some() || polled.is_close => {
                (Lane::Likely, QUIET_APP_INTERVAL_NS)
            }
            (true, false) => {
                (tracked.map_or(Lane::Likely, Tracked::quiet_lane), QUIET_APP_INTERVAL_NS)
            }
            (false, false) if polled.is_close => (Lane::Likely, QUIET_CLOSE_INTERVAL_NS),
            (false, false) if polled.changed_ns.is_some() => {
                (Lane::Likely, QUIET_LIBRARY_INTERVAL_NS)
            }
            (false, false) if is_map => (Lane::Likely, quiet_ns / 4),
            (false, false) => (Lane::Unlikely, quiet_ns),
        };
        let mut wait_ns = interval_ns.max(rest_ns);
        if extent == Extent::Whole && polled.history.has_order() {
            polled.next_whole_ns = ended_ns + rest_ns.max(WHOLE_INTERVAL_NS);
            wait_ns = interval_ns;
        }
        self.due[lane as usize].push(Reverse((ended_ns + wait_ns, index)));
        cost_ns
    }
}

impl Tracked {
    fn is_assigned(&self) -> bool {
        self.route.reassigned.is_some() || self.route.declared.is_reassigned()
    }

    /// Libraries have thousands of places, nearly all constant. Those that the application does not hold
    /// are polled only if they are of a kind that often keeps what a request has left.
    fn is_worth_polling(&self) -> bool {
        let is_likely = self.is_pinned || self.route.kind == Kind::Map || self.is_assigned();
        is_likely || (self.route.declared.origin == Origin::App && !self.is_commonplace)
    }

    /// For a place of the application's that has not changed yet.
    fn quiet_lane(&self) -> Lane {
        let is_empty = self.last.is_some_and(|measure| measure.size == 0);
        match self.route.kind {
            _ if self.is_assigned() => Lane::Likely,
            Kind::Value
                if self.route.steps.is_empty() && !self.place.path.starts_with("globalThis") =>
            {
                Lane::Unlikely
            }
            Kind::Map => Lane::Likely,
            Kind::Array | Kind::Set | Kind::Object if is_empty || self.changed => Lane::Likely,
            _ => Lane::Records,
        }
    }
}
