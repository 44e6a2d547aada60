//! Reads a place as entries: a variable is one, a record has one for each field, and so on.

use super::{Address, Word};
use crate::{
    state::{
        StateReader, Tracked,
        indexed::IndexedCache,
        route::{Step, object_of},
    },
    v8::{Class, Key, Object, as_smi},
};
use rustc_hash::{FxBuildHasher, FxHashSet};
use skillspy_event::{Origin, bounded::BoundedMap, facts::PlaceRef};
use skillspy_observation::{Form, PolledPlace, Summary};
use std::{
    collections::VecDeque,
    hash::{BuildHasher, Hash},
    ops::ControlFlow,
    sync::Arc,
};

/// Of a larger collection, the newest this many are read.
const MAX_ENTRIES: usize = 20_000;
/// Bounds the text of one reading. Older entries are left out.
const MAX_TEXT_BYTES: usize = 8 << 20;
/// How many entries are read between readings of the whole collection.
pub(super) const NEWEST_ENTRIES: usize = 24;
/// An object with more properties is a store, whatever their names.
const MAX_FIELDS: usize = 256;
/// Further places are not read, and that is reported.
const MAX_PLACES: usize = 1 << 17;
pub(super) const MAX_KEY_BYTES: usize = 1024;

/// The places that have been read, by their ids.
pub(super) type Places = BoundedMap<u64, (Arc<PolledPlace>, Address), MAX_PLACES>;

/// How much of a collection is read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Extent {
    Whole,
    Newest,
}

/// One entry, field or variable, as it was read.
pub(super) struct Entry {
    pub place: Arc<PolledPlace>,
    /// Tells a record's fields apart where they share a place.
    pub field: u64,
    pub key: String,
    pub content: Summary,
}

/// All entries that one poll of a place found.
pub(super) struct Reading {
    pub form: Form,
    pub entries: Vec<Entry>,
    /// Whether an entry that is missing has gone.
    pub is_whole: bool,
    /// Whether new entries come last.
    pub has_order: bool,
    /// Whether the whole collection may be replaced by another.
    pub is_replaceable: bool,
    /// The collection is past a limit, so some entries are never read.
    pub is_partial: bool,
    /// A garbage collection was moving what was read, so entries may be missing.
    pub is_moving: bool,
}

impl Reading {
    pub fn of_slots(entries: Vec<Entry>) -> Self {
        Self {
            form: Form::Slot,
            entries,
            is_whole: true,
            has_order: false,
            is_replaceable: false,
            is_partial: false,
            is_moving: false,
        }
    }
}

/// An id. It is never 0, which the kernel side takes for no place.
pub(super) fn nonzero_hash(parts: &impl Hash) -> u64 {
    FxBuildHasher.hash_one(parts) | 1
}

/// Reads the place that has this index.
pub(super) struct Reader<'a> {
    pub state: &'a StateReader,
    pub index: usize,
    pub places: &'a mut Places,
}

impl Reader<'_> {
    pub fn place(&mut self, path: &str, word: Word) -> Option<Arc<PolledPlace>> {
        let Tracked { place, route, .. } = self.state.places.get(self.index)?;
        // The collections in the entries of another one all have the same path.
        let entries: Vec<&Step> =
            route.steps.iter().filter(|step| matches!(step, Step::Entry(_))).collect();
        let reference = || PlaceRef::new(path, place.location());
        self.place_at(
            nonzero_hash(&(path, &place.file, place.worker, entries)),
            place.origin == Origin::App,
            word,
            reference,
        )
    }

    pub fn place_at(
        &mut self,
        id: u64,
        is_application: bool,
        word: Word,
        reference: impl FnOnce() -> PlaceRef,
    ) -> Option<Arc<PolledPlace>> {
        let new = || {
            let tracked = self.state.places.get(self.index);
            let is_weak = tracked.is_some_and(|tracked| tracked.place.is_weak);
            let is_library_field = tracked.is_some_and(|Tracked { route, .. }| {
                let is_unassigned = |key| !route.declared.assigns(&self.state.sources.label(key));
                route.ends_in_library && matches!(&word, Word::Field(key) if is_unassigned(key))
            });
            let reference = Arc::new(reference());
            let place =
                Arc::new(PolledPlace { id, reference, is_application, is_weak, is_library_field });
            (place, Address { tracked: self.index, word })
        };
        Some(self.places.try_get_or_insert_with(id, new)?.0.clone())
    }

    /// `children` are the steps to fields and entries that are read as places of their own.
    pub fn entries(&mut self, children: &FxHashSet<Step>, extent: Extent) -> Option<Reading> {
        let (heap, tracked) = (&self.state.heap, self.state.places.get(self.index)?);
        let (path, declared) = (&*tracked.place.path, &tracked.route.declared);
        let Some(&value) = tracked.route.values(heap)?.first() else {
            return Some(Reading::of_slots(Vec::new()));
        };
        let assigned = self.assigned_part(tracked);
        match object_of(heap, value).map(|object| (object, heap.class(object))) {
            Some((array, Class::Array)) if self.is_read_with_its_keys(tracked, array) => {
                Some(Reading { form: Form::List, ..Reading::of_slots(Vec::new()) })
            }
            Some((array, Class::Array)) => {
                let is_replaceable = assigned.is_some() || !tracked.route.steps.is_empty();
                let reading = self.collection(array, Form::List, children, extent)?;
                Some(Reading { is_replaceable, ..reading })
            }
            Some((set, Class::Set)) => self.collection(set, Form::List, children, extent),
            Some((map, Class::Map | Class::WeakMap)) => {
                self.collection(map, Form::Keyed, children, extent)
            }
            Some((object, Class::Ordinary)) => {
                match self.fields(object).filter(|_| !declared.indexes(path)) {
                    Some(fields) => {
                        let plain = fields.into_iter().filter(|(key, value)| {
                            !children.contains(&Step::Property(key.clone()))
                                && self.is_plain(*value)
                        });
                        let entries =
                            plain.collect::<Vec<_>>().into_iter().filter_map(|(key, value)| {
                                let place = match assigned {
                                    Some((part, steps)) => self.place(part, Word::After(steps))?,
                                    None => self.place(
                                        &format!("{path}{}", self.state.sources.label(&key)),
                                        Word::Field(key.clone()),
                                    )?,
                                };
                                Some(Entry {
                                    place,
                                    field: nonzero_hash(&(path, &key)),
                                    key: String::new(),
                                    content: heap.summarize(value),
                                })
                            });
                        Some(Reading::of_slots(entries.collect()))
                    }
                    None => self.collection(object, Form::Keyed, children, Extent::Whole),
                }
            }
            _ => {
                let (part, steps) = assigned.unwrap_or((path, tracked.route.steps.len()));
                let place = self.place(part, Word::After(steps))?;
                let entry = Entry {
                    place,
                    field: nonzero_hash(&path),
                    key: String::new(),
                    content: heap.summarize(value),
                };
                Some(Reading::of_slots(vec![entry]))
            }
        }
    }

    /// The shortest prefix of a place's path that requests assign to, and how many steps it has.
    /// All that is reached through it counts as one value.
    fn assigned_part<'a>(&self, tracked: &'a Tracked) -> Option<(&'a str, usize)> {
        let route = &tracked.route;
        if route.declared.is_reassigned() {
            return Some((&route.declared.path, 0));
        }
        let find = || {
            let (mut path, mut found) = (&*tracked.place.path, None);
            for (index, step) in route.steps.iter().enumerate().rev() {
                let Step::Property(key) = step else { break };
                let label = self.state.sources.label(key);
                found = route.declared.assigns(&label).then_some((path.len(), index + 1)).or(found);
                path = path.strip_suffix(&label).unwrap_or(path);
            }
            found
        };
        let (length, steps) = route.reassigned.or_else(|| *tracked.assigned.get_or_init(find))?;
        Some((tracked.place.path.get(..length)?, steps))
    }

    /// `None` if the object is a store: its keys are data.
    fn fields(&self, object: Object) -> Option<Vec<(Key, u64)>> {
        let (heap, sources) = (&self.state.heap, &self.state.sources);
        let (mut fields, mut dynamic) = (Vec::new(), heap.indexed_count(object)? as usize);
        heap.visit_properties(object, |property| {
            match heap.key(property.key) {
                Some(key) if matches!(key, Key::Symbol(_)) || sources.is_field_name(&key) => {
                    fields.push((key, property.value))
                }
                _ => dynamic += 1,
            }
            if fields.len() + dynamic > MAX_FIELDS {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        (dynamic < fields.len().max(1) && fields.len() + dynamic <= MAX_FIELDS).then_some(fields)
    }

    /// A collection in a field has a name of its own, here or elsewhere.
    fn is_plain(&self, value: u64) -> bool {
        let heap = &self.state.heap;
        object_of(heap, value).is_none_or(|object| match heap.class(object) {
            Class::Map | Class::Set | Class::WeakMap | Class::WeakSet | Class::Function => false,
            _ => heap.size(object) <= Some(MAX_FIELDS as u64),
        })
    }

    /// The cache that a place is a field of, if that keeps its keys and values in arrays.
    fn indexed_cache(&self, tracked: &Tracked) -> Option<IndexedCache> {
        let (heap, route) = (&self.state.heap, &tracked.route);
        let (Step::Property(_), before) = route.steps.split_last()? else { return None };
        IndexedCache::of(heap, object_of(heap, *route.values_after(heap, before.len())?.first()?)?)
    }

    fn is_read_with_its_keys(&self, tracked: &Tracked, array: Object) -> bool {
        self.state.heap.size(array) > Some(0)
            && self.indexed_cache(tracked).is_some_and(|cache| cache.has_array(array))
    }

    fn collection(
        &mut self,
        object: Object,
        form: Form,
        children: &FxHashSet<Step>,
        extent: Extent,
    ) -> Option<Reading> {
        let heap = &self.state.heap;
        let class = heap.class(object);
        let has_order = matches!(class, Class::Array | Class::Map | Class::Set);
        let limit =
            if has_order && extent == Extent::Newest { NEWEST_ENTRIES } else { MAX_ENTRIES };
        let (mut pairs, mut is_whole) = (VecDeque::new(), true);
        heap.visit_entries(object, |key, value| {
            pairs.push_back((key, value));
            if pairs.len() > limit {
                is_whole = pairs.pop_front().is_none();
            }
            ControlFlow::Continue(())
        })?;
        let tracked = self.state.places.get(self.index)?;
        let assigned =
            self.assigned_part(tracked).filter(|(_, steps)| *steps == tracked.route.steps.len());
        let place = self.place(
            &tracked.place.path,
            assigned.map_or(Word::OfCollection, |(_, steps)| Word::After(steps)),
        )?;
        if !children.is_empty() {
            let is_child = |key| children.contains(&Step::Entry(heap.summarize(key).hash));
            let is_map =
                |value| object_of(heap, value).is_some_and(|map| heap.class(map) == Class::Map);
            pairs.retain(|&(key, value)| !(is_map(value) && key.is_some_and(is_child)));
        }
        let has_indexes =
            class == Class::Map && pairs.back().is_some_and(|&(_, value)| as_smi(value).is_some());
        let cache = has_indexes.then(|| self.indexed_cache(tracked)).flatten();
        let cache = cache.filter(|cache| cache.index == object);
        let mut text_bytes = 0;
        let newest_first = pairs.into_iter().rev().map_while(|(key, value)| {
            let value =
                cache.as_ref().and_then(|cache| cache.value_at(heap, value)).unwrap_or(value);
            let content = heap.summarize(value);
            let mut key = match key {
                _ if class == Class::Array => String::new(),
                Some(key) => heap.summarize(key).text,
                None => content.text.clone(),
            };
            key.truncate(key.floor_char_boundary(MAX_KEY_BYTES));
            text_bytes += key.len() + content.text.len();
            (text_bytes <= MAX_TEXT_BYTES).then(|| Entry {
                place: place.clone(),
                field: 0,
                key,
                content,
            })
        });
        let mut entries: Vec<Entry> = newest_first.collect();
        entries.reverse();
        let is_partial = text_bytes > MAX_TEXT_BYTES || (!is_whole && limit == MAX_ENTRIES);
        // What lies before the limit is never read, so it counts as gone.
        let is_whole = is_whole || limit == MAX_ENTRIES;
        Some(Reading { form, is_whole, has_order, is_partial, ..Reading::of_slots(entries) })
    }
}
