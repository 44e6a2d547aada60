//! What the state holds, entry by entry: polls each place, and tells what came and went.
//!
//! A place that changes is polled every few milliseconds and a quiet one rarely. Each rests many
//! times as long as its last poll took.

mod entries;
mod environment;
mod history;

use super::{
    StateReader, Tracked,
    route::{Slot, Step, object_of},
};
use crate::{
    event::{Kind, Nanos, Origin, facts::Spot},
    probe::abi::Aim,
    v8::{Class, Key, LENGTH_OR_TABLE, scripts::ScriptKey},
};
use entries::{Extent, Reader, spot_id};
use history::History;
use rustc_hash::{FxHashMap, FxHashSet};
use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc};

const MILLISECOND: Nanos = 1_000_000;
const REST_FACTOR: u64 = 20;
/// A place counts as busy for this long after a change.
const BUSY_NS: Nanos = 5000 * MILLISECOND;
/// Stands for `process.env` among the places.
const ENVIRONMENT: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Slot,
    List,
    Keyed,
    /// The strings in the application's source.
    Source,
}

/// A variable, a field, or a whole collection.
pub struct Site {
    pub id: u64,
    pub spot: Arc<Spot>,
    pub is_own: bool,
}

pub struct Sighting {
    pub site: Arc<Site>,
    pub form: Form,
    /// Stands for the key and the content together.
    pub id: u64,
    pub key: String,
    pub text: String,
    /// It came to be so between these times. There is no first if it was so at attach.
    pub since_ns: Option<Nanos>,
    pub at_ns: Nanos,
    pub is_new_key: bool,
}

pub enum Change {
    Came(Sighting),
    Went {
        id: u64,
        at_ns: Nanos,
    },
    /// A variable that the source assigns to, which may hold a value too briefly for any poll.
    Assignable(Arc<Site>),
}

/// How to find a site's word again.
#[derive(Clone)]
struct Address {
    place: usize,
    field: Option<Key>,
}

#[derive(Default)]
struct Polled {
    history: History,
    changed_ns: Option<Nanos>,
    /// Before this, only the newest entries are read.
    next_whole_ns: Nanos,
    /// Fields that are places themselves.
    children: FxHashSet<Key>,
}

#[derive(Default)]
pub struct Contents {
    environ: Option<u64>,
    polled: FxHashMap<usize, Polled>,
    due: BinaryHeap<Reverse<(Nanos, usize)>>,
    sites: FxHashMap<u64, (Arc<Site>, Address)>,
    by_path: FxHashMap<(Arc<str>, String), usize>,
    places_known: usize,
    sources_known: FxHashSet<ScriptKey>,
    /// When places were last looked for. What is found later was not there then.
    adopted_ns: Option<Nanos>,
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
        let fresh = state.places.iter().enumerate().skip(self.places_known);
        let fresh = fresh.filter(|(_, tracked)| {
            !tracked.route.fans_out() && tracked.place.origin != Origin::Node
        });
        let mut indexes: Vec<usize> = fresh.map(|(index, _)| index).collect();
        self.places_known = state.places.len();
        indexes.iter().for_each(|&index| self.add_place(state, index, changes));
        indexes.extend(self.adopted_ns.is_none().then_some(ENVIRONMENT));
        for index in indexes {
            self.polled.entry(index).or_default().history = History::since(self.adopted_ns);
            self.poll(state, index, now, changes);
        }
        self.adopted_ns = Some(now());

        for (source, (outline, _)) in
            state.sources.own().filter(|(source, _)| self.sources_known.insert(source.key))
        {
            let spot = Arc::new(Spot { path: "".into(), file: source.file.clone(), line: None });
            let site =
                Arc::new(Site { id: spot_id(&(&source.file, source.key)), spot, is_own: true });
            let (id, key, text) = (site.id, String::new(), outline.literals.clone());
            changes.push(Change::Came(Sighting {
                site,
                form: Form::Source,
                id,
                key,
                text,
                since_ns: None,
                at_ns: 0,
                is_new_key: false,
            }));
        }
    }

    /// Polls what is due, until `until_ns`.
    pub fn poll_due(
        &mut self,
        state: &StateReader,
        now: &impl Fn() -> Nanos,
        until_ns: Nanos,
        changes: &mut Vec<Change>,
    ) {
        let started_ns = now();
        while let Some(&Reverse((due_ns, index))) = self.due.peek()
            && due_ns <= started_ns
            && now() < until_ns
        {
            self.due.pop();
            self.poll(state, index, now, changes);
        }
    }

    /// Makes every keyed collection due, since one of them may hold what is being looked for.
    pub fn hurry(&mut self, state: &StateReader) {
        let is_map = |index: usize| {
            state.places.get(index).is_some_and(|tracked| tracked.route.kind == Kind::Map)
        };
        let due = std::mem::take(&mut self.due).into_iter();
        self.due = due
            .map(|Reverse((due_ns, index))| {
                Reverse((if is_map(index) { 0 } else { due_ns }, index))
            })
            .collect();
    }

    /// Where a site is now, if a watchpoint or the Map probes can see it.
    pub fn aim(&self, state: &StateReader, site: u64) -> Option<Aim> {
        let (heap, (_, address)) = (&state.heap, self.sites.get(&site)?);
        let route = &state.places.get(address.place)?.route;
        heap.refresh();
        let end = route.slot(heap);
        let object = end.and_then(|end| object_of(heap, heap.word(end.address)?));
        let is_variable =
            site == spot_id(&(&route.declared.path, &state.places[address.place].place.file));
        let Slot { address: word, holder } =
            match (object.map(|object| (object, heap.class(object))), &address.field) {
                (Some((map, Class::Map)), None) => Slot { address: 0, holder: map },
                _ if is_variable && route.declared.is_reassigned() => route.variable_slot(heap)?,
                (Some((record, _)), Some(field)) => {
                    Step::Property(field.clone()).slot(heap, record)?
                }
                (Some((array, Class::Array)), None) if route.kind == Kind::Array => {
                    Slot { address: array.address - 1 + LENGTH_OR_TABLE, holder: array }
                }
                _ => end.filter(|_| route.kind == Kind::Value)?,
            };
        Some(Aim { word, holder: holder.address, holder_map: holder.map, spot: site, hits: 0 })
    }

    fn add_place(&mut self, state: &StateReader, index: usize, changes: &mut Vec<Change>) {
        let Tracked { place, route, .. } = &state.places[index];
        self.by_path.insert((place.file.clone(), place.path.clone()), index);
        if let Some(Step::Property(key)) = route.steps.last()
            && let Some(path) = place.path.strip_suffix(&state.sources.label(key))
            && let Some(parent) = self.by_path.get(&(place.file.clone(), path.to_owned()))
        {
            self.polled.entry(*parent).or_default().children.insert(key.clone());
        }
        if place.origin == Origin::App && route.steps.is_empty() && route.declared.is_reassigned() {
            let mut reader = Reader { state, index, sites: &mut self.sites };
            changes.extend(reader.site(&route.declared.path, None).map(Change::Assignable));
        }
    }

    fn poll(
        &mut self,
        state: &StateReader,
        index: usize,
        now: &impl Fn() -> Nanos,
        changes: &mut Vec<Change>,
    ) {
        let started_ns = now();
        let polled = self.polled.entry(index).or_default();
        let extent =
            if started_ns >= polled.next_whole_ns { Extent::Whole } else { Extent::Newest };
        let mut reader = Reader { state, index, sites: &mut self.sites };
        let read = || {
            state.heap.refresh();
            match index {
                ENVIRONMENT => reader.environment(self.environ?),
                _ => reader.entries(&polled.children, extent),
            }
        };
        let is_first = polled.history.is_unread();
        if polled.history.update(read, started_ns, now, changes) && !is_first {
            polled.changed_ns = Some(started_ns);
        }

        let ended_ns = now();
        let rest_ns = (ended_ns - started_ns) * REST_FACTOR;
        let tracked = state.places.get(index);
        let is_own = tracked.is_none_or(|tracked| tracked.place.origin == Origin::App);
        let is_collection = tracked.is_some_and(|tracked| {
            matches!(tracked.route.kind, Kind::Map | Kind::Set | Kind::Array)
        });
        let is_busy = polled.changed_ns.is_some_and(|at_ns| ended_ns - at_ns < BUSY_NS);
        let interval_ns = MILLISECOND
            * match (is_own, is_busy) {
                (true, true) => 3,
                (false, true) => 25,
                (true, false) => 100,
                (false, false) if is_collection || polled.changed_ns.is_some() => 1000,
                (false, false) => 4000,
            };
        let mut wait_ns = interval_ns.max(rest_ns);
        if extent == Extent::Whole && polled.history.has_order() {
            polled.next_whole_ns = ended_ns + (4 * rest_ns).max(250 * MILLISECOND);
            wait_ns = interval_ns;
        }
        self.due.push(Reverse((ended_ns + wait_ns, index)));
    }
}
