//! Places that are polled although no survey gives them a route of their own: a Map in one entry of
//! another collection, and whatever a search of the heap has found a value in.

use super::{
    StateReader, Tracked,
    explore::variables::Root,
    route::{Route, Step, first_entries, kind_of, object_of},
    sources::Sources,
};
use crate::v8::{Class, Heap, Object};
use rustc_hash::FxHashMap;
use skillspy_event::{Kind, Origin, Place, bounded::BoundedMap};
use std::sync::Arc;

/// Further places are not pinned. Surveys use at most half, which leaves the rest to searches.
const MAX_PINNED: usize = 1024;
/// A larger collection holds data, and is no list of named parts.
const MAX_NAMED_ENTRIES: usize = 32;

/// A variable, by its file, path and Worker.
type VariableName = (Arc<str>, Arc<str>, Option<u32>);

/// Where each pinned place is in `StateReader::places`, by its variable and its steps.
pub type Indexes = BoundedMap<(VariableName, Vec<Step>), usize, MAX_PINNED>;

fn variable_of(place: &Place, route: &Route) -> VariableName {
    (place.file.clone(), route.declared.path.clone(), place.worker)
}

/// Whether a key is part of the program: an array's index, or a string of the application's source.
pub fn is_name(heap: &Heap, sources: &Sources, collection: Object, key: u64) -> bool {
    match heap.object(key).map(|key| heap.class(key)) {
        Some(Class::String) => sources.is_written_in_app(&heap.summarize(key).text),
        Some(class) => class == Class::Symbol,
        None => heap.class(collection) == Class::Array,
    }
}

impl StateReader {
    /// The index of the place with this route, which is added if there is none.
    pub(super) fn find_or_pin(&mut self, place: Place, route: Route) -> Option<usize> {
        let variable = variable_of(&place, &route);
        let is_same = |tracked: &Tracked| {
            tracked.route.steps == route.steps
                && variable_of(&tracked.place, &tracked.route) == variable
        };
        self.places.iter().position(is_same).or_else(|| self.pin(place, route))
    }

    fn pin(&mut self, mut place: Place, route: Route) -> Option<usize> {
        let (key, next) = ((variable_of(&place, &route), route.steps.clone()), self.places.len());
        let index = *self.pinned.try_get_or_insert_with(key, || next)?;
        if index == next {
            place.is_weak = route.is_weak(&self.heap);
            self.places.push(Tracked { is_pinned: true, ..Tracked::new(place, route) });
        }
        Some(index)
    }

    /// Gives the pinned places the present addresses of their scopes.
    pub(super) fn update_pinned(&mut self, variables: &[Root]) {
        if self.pinned.is_empty() {
            return;
        }
        let routes: FxHashMap<VariableName, &Route> = variables
            .iter()
            .map(|root| (variable_of(&root.place, &root.route), &root.route))
            .collect();
        for ((variable, _), &index) in self.pinned.iter() {
            let route = &mut self.places[index].route;
            if let Some(current) = routes.get(variable)
                && !route.is_scope_in_place(&self.heap)
            {
                route.context_ref = current.context_ref.clone();
            }
        }
    }

    /// Pins each Map that the application keeps under a name in another collection, as in
    /// `caches.get('bills')`. The entries of such a Map have keys and lives of their own.
    pub(super) fn pin_named_maps(&mut self) {
        let nested = self.places.iter().filter(|Tracked { route, .. }| {
            route.kind == Kind::Map && route.declared.origin == Origin::App && route.fans_out()
        });
        let named = nested.flat_map(|Tracked { place, route, .. }| {
            let all_steps = self.named_steps(route).into_iter();
            all_steps.map(|steps| (place.clone(), Route { steps, ..route.clone() }))
        });
        for (place, route) in named.take(MAX_PINNED).collect::<Vec<_>>() {
            if self.pinned.len() < MAX_PINNED / 2 {
                self.pin(place, route);
            }
        }
    }

    /// The steps to each Map of a route that fans out, where all keys on the way are names.
    fn named_steps(&self, route: &Route) -> Vec<Vec<Step>> {
        let heap = &self.heap;
        let first = route.values_after(heap, 0).into_iter().flatten();
        let mut ways: Vec<(Vec<Step>, u64)> = first.map(|value| (Vec::new(), value)).collect();
        for step in &route.steps {
            let longer = ways.iter().flat_map(|(steps, value)| {
                let next = step.container(heap, *value).map(|container| match step {
                    Step::Each => self.named_entries(container),
                    _ => {
                        let mut values = Vec::new();
                        step.follow(heap, container, 1, &mut values);
                        values.into_iter().map(|value| (step.clone(), value)).collect()
                    }
                });
                let next = next.into_iter().flatten();
                next.map(|(step, value)| ([&steps[..], &[step]].concat(), value))
            });
            ways = longer.take(MAX_NAMED_ENTRIES).collect();
        }
        let is_map =
            |value| object_of(heap, value).is_some_and(|map| kind_of(heap, map) == Kind::Map);
        ways.into_iter().filter(|(_, value)| is_map(*value)).map(|(steps, _)| steps).collect()
    }

    fn named_entries(&self, collection: Object) -> Vec<(Step, u64)> {
        let heap = &self.heap;
        if heap.size(collection) > Some(MAX_NAMED_ENTRIES as u64) {
            return Vec::new();
        }
        let entries = first_entries(heap, collection).into_iter();
        entries
            .filter(|&(key, _)| is_name(heap, &self.sources, collection, key))
            .map(|(key, value)| (Step::Entry(heap.summarize(key).hash), value))
            .collect()
    }

    /// Whether `last`, the last step of a route, is to an entry whose key is a name.
    pub(super) fn is_named_entry(&self, route: &Route, last: &Step) -> bool {
        let outer = route.values_after(&self.heap, route.steps.len().saturating_sub(1));
        let mut outer =
            outer.into_iter().flatten().filter_map(|value| object_of(&self.heap, value));
        outer.any(|outer| self.named_entries(outer).iter().any(|(step, _)| step == last))
    }
}
