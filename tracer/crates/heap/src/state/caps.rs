//! Reads how large a collection can get, from the source that adds to it or from the cache that it is
//! a part of.

use super::{
    Tracked,
    indexed::IndexedCache,
    route::{Route, Step, Variable, kind_of, object_of},
    sources::{Source, Sources},
};
use crate::{
    source::outline::caps::{Bound, Cap, Reach, is_cap_name},
    v8::{Class, Heap, Key, Object},
};
use skillspy_event::Origin;
use std::{ops::ControlFlow, sync::Arc};

/// A collection may pass its cap by one part in this many, as where a timer trims it.
const SLACK_DIVISOR: u64 = 4;
/// A larger number is a way to say that there is no cap.
const MAX_CAP: f64 = u32::MAX as f64;
/// How many scopes are searched for the variable that has a cap.
const MAX_SCOPES: usize = 16;
/// How many fields of an object are looked at. A cache has fewer.
const MAX_FIELDS: usize = 96;
/// The fields in which a cache may keep its options.
const OPTIONS: [&str; 3] = ["options", "opts", "config"];

/// Whether a collection of this size is within a cap.
pub fn obeys(size: u64, cap: u64) -> bool {
    size <= cap + cap / SLACK_DIVISOR + 1
}

/// How many collections a route leads to, and the size of the largest.
pub fn members(heap: &Heap, route: &Route) -> (u64, u64) {
    let objects =
        route.values(heap).into_iter().flatten().filter_map(|value| object_of(heap, value));
    let sizes = objects
        .filter(|&object| kind_of(heap, object) == route.kind)
        .filter_map(|object| heap.size(object));
    sizes.fold((0, 0), |(count, largest), size| (count + 1, size.max(largest)))
}

/// Finds the cap of one place.
pub struct CapReader<'a> {
    pub heap: &'a Heap,
    pub sources: &'a mut Sources,
    /// All places, among which are the variables that modules export.
    pub places: &'a [Tracked],
}

impl CapReader<'_> {
    /// The lowest cap that a collection of this size obeys. Where the route fans out, it is the cap
    /// of each collection.
    pub fn cap_of(&mut self, tracked: &Tracked, size: u64) -> Option<u64> {
        let (heap, route) = (self.heap, &tracked.route);
        // The object that has the collection in a field, or the closure that has it in a variable.
        let named = route.steps.iter().rposition(|step| *step != Step::Each);
        let owner = named.and_then(|at| object_of(heap, *route.values_after(heap, at)?.first()?));
        let function = owner.and_then(|owner| match heap.class(owner) {
            Class::Function => Some(owner),
            _ => heap.constructor(owner),
        });

        let scope = route.context_ref.context(heap);
        let mut scripts = vec![(route.declared.source.clone(), scope)];
        scripts
            .extend(function.map(|function| (self.source_of(function), heap.context_of(function))));
        let mut caps: Vec<(&Cap, Option<Object>)> = Vec::new();
        for (source, scope) in &scripts {
            let written = source
                .iter()
                .filter_map(|source| source.parsed())
                .flat_map(|outline| outline.caps.iter());
            caps.extend(written.map(|cap| (cap, *scope)));
        }
        // Any module may trim what another exports.
        if matches!(route.variable, Variable::Export(_) | Variable::Global(_)) {
            let written = self.sources.of_app().flat_map(|(_, outline)| outline.caps.iter());
            caps.extend(written.map(|cap| (cap, None)));
        }
        let applying = caps.into_iter().filter(|(cap, _)| applies(cap, tracked));
        let mut numbers: Vec<f64> =
            applying.filter_map(|(cap, scope)| self.number(&cap.bound, scope, owner)).collect();

        // The application's own class may have a `maxSize` that nothing enforces.
        if tracked.place.origin == Origin::Library && !route.steps.ends_with(&[Step::Each]) {
            numbers.extend(owner.into_iter().flat_map(|owner| self.in_fields(owner)));
        }
        let caps = numbers.into_iter().filter(|number| (2.0..MAX_CAP).contains(number));
        caps.map(|number| number as u64).filter(|&cap| obeys(size, cap)).min()
    }

    fn source_of(&mut self, function: Object) -> Option<Arc<Source>> {
        let script = self.heap.script_of(self.heap.shared_of(function)?)?;
        let source = self.sources.get(self.heap, script)?;
        (source.origin() != Origin::Node).then(|| source.outline(self.heap, script))??;
        Some(source)
    }

    /// The value of a bound, in code that runs in this scope and has `owner` as its `this`.
    fn number(&self, bound: &Bound, scope: Option<Object>, owner: Option<Object>) -> Option<f64> {
        let heap = self.heap;
        let (first, fields) = match bound {
            Bound::Number(number) => return Some(*number),
            Bound::Names(names) => names.split_first()?,
        };
        let start = match &**first {
            "this" => owner?.address,
            name => self.variable(name, scope).or_else(|| self.exported(name))?,
        };
        let value = fields.iter().try_fold(start, |value, name| {
            let keys = [Key::Name(name.to_string()), Key::Symbol(format!("#{name}"))];
            let object = object_of(heap, value)?;
            Some(keys.iter().find_map(|key| heap.property(object, key))?.value)
        })?;
        // A cap from the environment may still be a string.
        let text = heap.object(value).filter(|&text| heap.class(text) == Class::String);
        heap.number(value).or_else(|| heap.summarize(text?.address).text.parse().ok())
    }

    fn variable(&self, name: &str, scope: Option<Object>) -> Option<u64> {
        let heap = self.heap;
        let outwards = std::iter::successors(scope, |&inner| heap.outer_context(inner));
        outwards.take(MAX_SCOPES).find_map(|context| {
            let variables = heap.variables(&heap.scope_of(context)?)?;
            let (_, index) = variables.into_iter().find(|(found, _)| found == name)?;
            heap.word(heap.variable_slot(context, index)?)
        })
    }

    fn exported(&self, name: &str) -> Option<u64> {
        let is_it = |Tracked { place, route, .. }: &&Tracked| {
            matches!(route.variable, Variable::Export(_)) && place.path == name
        };
        self.places.iter().find(is_it)?.route.values(self.heap)?.first().copied()
    }

    /// The numbers in a library's object that may be the cap of its collections.
    fn in_fields(&self, owner: Object) -> Vec<f64> {
        let heap = self.heap;
        let fields = fields_of(heap, owner);
        let options = fields
            .iter()
            .filter(|(name, _)| OPTIONS.contains(&name.trim_start_matches(['_', '#'])))
            .filter_map(|&(_, value)| object_of(heap, value))
            .flat_map(|options| fields_of(heap, options));
        // Such a cache makes its arrays as long as its cap, whose field may have any name.
        let room = IndexedCache::of(heap, owner).and_then(|cache| cache.spare_length(heap));
        let numbers = options.chain(fields.iter().cloned()).filter_map(|(name, value)| {
            heap.number(value).filter(|&number| is_cap_name(&name) || Some(number as u64) == room)
        });
        numbers.collect()
    }
}

fn fields_of(heap: &Heap, object: Object) -> Vec<(String, u64)> {
    let mut fields = Vec::new();
    heap.visit_properties(object, |property| {
        let Some(Key::Name(name) | Key::Symbol(name)) = heap.key(property.key) else {
            return ControlFlow::Continue(());
        };
        fields.push((name, property.value));
        if fields.len() < MAX_FIELDS { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    fields
}

/// Whether a cap of the source names this place.
fn applies(cap: &Cap, Tracked { place, .. }: &Tracked) -> bool {
    let mut parts = place.path.rsplit('.').map(|part| part.trim_start_matches('#'));
    let last = parts.next().unwrap_or_default();
    match cap.reach {
        Reach::Itself => last == &*cap.name,
        Reach::Entries => last.strip_suffix("[*]") == Some(&cap.name),
        Reach::Inside => {
            let is_owner = |part: &str| part.split('[').next() == Some(&cap.name);
            place.origin == Origin::Library
                && (is_owner(last) || parts.next().is_some_and(is_owner))
        }
    }
}
