//! Turns the objects between a variable and a value into a place that can be polled.
//!
//! In `caches[*][*].rows[*].label` the place is the inner Map: the Map before it only names the caches,
//! and all that follows is one cached value.

use super::{labels::Label, walked::Walked};
use crate::{
    state::{
        explore::neighbours::{Maker, Neighbours},
        indexed::IndexedCache,
        pinned::is_name,
        route::{MAX_ENTRIES_TO_PASS, Route, Step, kind_of, object_of},
    },
    v8::{Class, Heap, Key, Object, ScopeKind},
};
use rustc_hash::FxHashSet;
use skillspy_event::{Kind, Origin, Place};
use skillspy_observation::{Form, Summary};
use std::ops::ControlFlow;

/// How many scopes around a closure are searched for a variable.
const MAX_CLOSURE_LEVELS: usize = 16;
/// A Proxy, a promise and a bound function have their references within this many bytes.
const MAX_INNER_BYTES: u64 = 64;

/// A place that a search has found values in, and the entry that had them.
pub struct HoldingPlace {
    pub place: Place,
    pub route: Route,
    pub form: Form,
    /// The field that has them, if the place is a record.
    pub field: Option<Key>,
    pub key: String,
    pub content: Summary,
    pub values: Vec<String>,
}

/// How one object holds the next.
struct Link {
    from: Object,
    /// `None` if no route can take it.
    step: Option<Step>,
    label: String,
    /// The key and the value, if it is an entry of a collection.
    entry: Option<(Option<u64>, u64)>,
    value: u64,
    is_reassigned: bool,
}

impl Link {
    fn new(from: Object, step: Option<Step>, label: String, value: u64) -> Self {
        Self { from, step, label, entry: None, value, is_reassigned: false }
    }

    fn is_variable(&self) -> bool {
        matches!(self.step, Some(Step::Captured { .. }))
    }
}

/// Finds the links of a chain of objects, and the place among them.
struct Linker<'a> {
    heap: &'a Heap,
    neighbours: Neighbours<'a>,
}

impl Linker<'_> {
    fn links(&mut self, chain: &[u64]) -> Option<Vec<Link>> {
        let (heap, mut links) = (self.heap, Vec::<Link>::new());
        for pair in chain.windows(2) {
            let (from, to) = (heap.object(pair[0])?, pair[1]);
            // Routes see through a Proxy.
            if heap.class(from) == Class::Proxy && heap.unwrap_proxy(from).address == to {
                continue;
            }
            let link = self
                .field(from, to)
                .or_else(|| self.entry(from, to))
                .or_else(|| self.variable(from, to))
                .unwrap_or_else(|| self.inner(from, to));
            links.push(link);
            self.go_through_index(&mut links);
        }
        Some(links)
    }

    fn field(&self, from: Object, to: u64) -> Option<Link> {
        let (heap, sources, mut found) = (self.heap, self.neighbours.sources(), None);
        heap.visit_properties(from, |property| {
            found = (property.value == to).then_some(property.key);
            if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let key = heap.key(found?)?;
        let is_field = self.neighbours.is_field(from, &key);
        let label = sources.label(&key);
        is_field.then(|| Link::new(from, Some(Step::Property(key)), label, to))
    }

    fn entry(&self, from: Object, to: u64) -> Option<Link> {
        let (heap, mut found) = (self.heap, None);
        heap.visit_entries(from, |key, value| {
            found = (value == to || key == Some(to)).then_some((key, value));
            if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let (key, value) = found?;
        let can_pass = value == to && heap.size(from)? <= MAX_ENTRIES_TO_PASS as u64;
        let step = key.filter(|_| can_pass).map(|key| Step::Entry(heap.summarize(key).hash));
        Some(Link { entry: found, ..Link::new(from, step, "[*]".into(), value) })
    }

    fn variable(&mut self, from: Object, to: u64) -> Option<Link> {
        let heap = self.heap;
        let contexts = std::iter::successors(heap.context_of(from), |&at| heap.outer_context(at))
            .take_while(|&context| heap.scope_kind(context) != Some(ScopeKind::Native));
        let found = contexts.take(MAX_CLOSURE_LEVELS).zip(0..).find_map(|(context, levels)| {
            let mut captured = self.neighbours.captured(from, levels, context)?.into_iter();
            captured.find(|variable| variable.value == to)
        })?;
        let link = Link::new(from, Some(found.step), found.label, to);
        Some(Link { is_reassigned: found.is_reassigned, ..link })
    }

    fn inner(&self, from: Object, to: u64) -> Link {
        let mut offsets = (8..MAX_INNER_BYTES).step_by(8);
        let offset = offsets.find(|&offset| self.heap.field(from, offset) == Some(to));
        let step = offset.map(|offset| Step::Inner { instance_type: from.instance_type, offset });
        Link::new(from, step, String::new(), to)
    }

    /// If the last two links go through an array of an `IndexedCache`, they go through its Map instead.
    fn go_through_index(&self, links: &mut [Link]) -> Option<()> {
        let (heap, [.., field, item]) = (self.heap, links) else { return None };
        let index = item.entry?.0?;
        let cache =
            IndexedCache::of(heap, field.from).filter(|cache| cache.has_array(item.from))?;
        let (key, value) = (cache.key_at(heap, index)?, cache.value_at(heap, index)?);
        *field = self.field(field.from, cache.index.address)?;
        let link = Link::new(cache.index, None, "[*]".into(), value);
        *item = Link { entry: Some((Some(key), value)), ..link };
        Some(())
    }

    /// How many of the links lead to the place. `is_reassigned` is about the variable before them.
    fn links_to_place(&self, links: &[Link], is_reassigned: bool) -> usize {
        let heap = self.heap;
        let is_of_map = |link: &Link| link.entry.is_some() && kind_of(heap, link.from) == Kind::Map;
        for (index, link) in links.iter().enumerate() {
            let later = &links[index + 1..];
            let leads_to_map = later.iter().any(is_of_map);
            let is_replaced =
                index.checked_sub(1).map_or(is_reassigned, |before| links[before].is_reassigned);
            let goes_on = match link.entry {
                _ if link.step.is_none() => false,
                _ if leads_to_map => true,
                // A list of handlers or of middleware only names the closures that have the state.
                Some((key, _)) => {
                    later.iter().any(Link::is_variable)
                        && key.is_some_and(|key| {
                            is_name(heap, self.neighbours.sources(), link.from, key)
                        })
                }
                None if link.is_variable() => true,
                None => !later.is_empty() && (!is_replaced || later.iter().any(Link::is_variable)),
            };
            if !goes_on {
                return index;
            }
        }
        links.len()
    }
}

impl HoldingPlace {
    /// `chain` has the value of the variable `start`, and each object from there to the values.
    pub(super) fn along(
        walked: &mut Walked,
        start: Label,
        chain: &[u64],
        values: &[String],
    ) -> Option<Self> {
        let (heap, start) = (walked.graph.heap, &walked.starts[start as usize]);
        let neighbours = Neighbours::new(heap, walked.graph.sources, false, FxHashSet::default());
        let (mut linker, mut route) =
            (Linker { heap, neighbours }, start.route.as_deref()?.clone());
        let links = linker.links(chain)?;
        let (to_place, inside) =
            links.split_at(linker.links_to_place(&links, route.declared.is_reassigned()));

        let (mut path, mut origin) = (start.path.clone(), start.origin);
        for (index, link) in to_place.iter().enumerate() {
            if linker.neighbours.maker(link.from) == Maker::Script(Origin::Library) {
                origin = Origin::Library;
            }
            // A method's captured variables are named after its object.
            let is_method = matches!(link.step, Some(Step::Property(_)))
                && to_place.get(index + 1).is_some_and(Link::is_variable);
            path += if is_method { "" } else { &link.label };
            route.steps.push(link.step.clone()?);
            if link.is_reassigned {
                route.reassigned.get_or_insert((path.len(), route.steps.len()));
            }
        }
        let end = to_place.last().map_or(*chain.first()?, |link| link.value);
        route.kind = object_of(heap, end).map_or(Kind::Value, |end| kind_of(heap, end));

        let (form, field, key, value) = match inside.first() {
            Some(Link { entry: Some((key, value)), .. }) => match route.kind {
                Kind::Array => (Form::List, None, None, *value),
                Kind::Set => (Form::List, None, Some(*value), *value),
                _ => (Form::Keyed, None, *key, *value),
            },
            Some(Link { step: Some(Step::Property(field)), value, .. }) => {
                (Form::Slot, Some(field.clone()), None, *value)
            }
            _ => (Form::Slot, None, None, end),
        };
        let (location, worker) = (start.location.clone(), start.worker);
        Some(Self {
            place: crate::state::explore::variables::place(path, location, origin, worker),
            route,
            form,
            field,
            key: key.map(|key| heap.summarize(key).text).unwrap_or_default(),
            content: heap.summarize(value),
            values: values.to_vec(),
        })
    }
}
