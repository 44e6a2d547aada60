//! The way from a variable to a piece of state, in terms that survive garbage collection.

use super::sources::Source;
use crate::{
    source::outline::{Outline, Usage},
    v8::{Class, Heap, Key, Object, is_pointer},
};
use rustc_hash::FxHashSet;
use skillspy_event::{Kind, Origin};
use std::{
    ops::ControlFlow,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// How many entries of a collection a `[*]` looks into.
const MAX_MEMBERS: usize = 100_000;
/// A route goes through one entry of a collection only up to this size, since each poll reads the keys.
pub const MAX_ENTRIES_TO_PASS: usize = 256;

/// A context by its address, which is right until the garbage collector moves it.
#[derive(Debug)]
pub struct ContextRef {
    context: AtomicU64,
    /// Recognizes the context, since an object that takes its address has another `ScopeInfo` or
    /// none.
    scope_info: u64,
}

impl ContextRef {
    pub fn new(heap: &Heap, context: Object) -> Option<Arc<Self>> {
        let scope_info = heap.scope_of(context)?.info.address;
        Some(Arc::new(Self { context: AtomicU64::new(context.address), scope_info }))
    }

    pub fn context(&self, heap: &Heap) -> Option<Object> {
        let context = heap.object(self.context.load(Ordering::Relaxed))?;
        let same = heap.scope_of(context)?.info.address == self.scope_info;
        // It may have come through a forwarding address, which will not last.
        same.then(|| self.context.store(context.address, Ordering::Relaxed))?;
        Some(context)
    }
}

/// How a route's first value is found in its context.
#[derive(Clone, Debug)]
pub enum Variable {
    Local(u64),
    Export(u64),
    Global(Key),
}

/// One step of a route, from an object to what it holds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    Property(Key),
    /// A variable of a closure's scope, or of the scope this many levels further out.
    Captured {
        levels: u32,
        index: u64,
    },
    /// Every value of a collection.
    Each,
    /// The value of one entry, by the `Summary::hash` of its key.
    Entry(u64),
    /// A reference that the language has no name for, such as that of a Proxy to its handler.
    Inner {
        instance_type: u16,
        offset: u64,
    },
}

/// The variable that a route starts from, as its source knows it.
pub struct Declared {
    pub path: Arc<str>,
    pub source: Option<Arc<Source>>,
    pub usage: Usage,
    pub origin: Origin,
}

impl Declared {
    fn outline(&self) -> Option<&Outline> {
        self.source.as_ref()?.parsed()
    }

    pub fn is_reassigned(&self) -> bool {
        self.usage.is_reassigned || self.assigns(last_name(&self.path))
    }

    /// Whether its source assigns to this global or `.field` after startup.
    pub fn assigns(&self, name: &str) -> bool {
        self.outline().is_some_and(|outline| outline.is_reassigned(self.usage.part, name))
    }

    /// Whether its source writes to the object at `path` under computed keys.
    pub fn indexes(&self, path: &str) -> bool {
        match *self.path == *path && !path.starts_with("globalThis") {
            true => self.usage.is_indexed,
            false => self
                .outline()
                .is_some_and(|outline| outline.is_indexed(self.usage.part, last_name(path))),
        }
    }
}

fn last_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// The address of a word that holds a value, and the object that has this word.
#[derive(Clone, Copy)]
pub struct Slot {
    pub address: u64,
    pub container: Object,
}

/// The way from a variable to a place.
#[derive(Clone)]
pub struct Route {
    pub context_ref: Arc<ContextRef>,
    pub variable: Variable,
    pub declared: Arc<Declared>,
    pub steps: Vec<Step>,
    /// What was found at the end. Where a route fans out, other kinds are not counted.
    pub kind: Kind,
    /// The first closure's variable on the way that is assigned to after startup: the length of its
    /// path, and the number of steps to it.
    pub reassigned: Option<(usize, usize)>,
    /// The class of the object at the end is a library's, or Node's.
    pub ends_in_library: bool,
}

/// A place's kind, and how many entries it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Measure {
    pub kind: Kind,
    pub size: u64,
}

pub fn kind_of(heap: &Heap, object: Object) -> Kind {
    match heap.class(object) {
        Class::Array => Kind::Array,
        Class::Map | Class::WeakMap => Kind::Map,
        Class::Set | Class::WeakSet => Kind::Set,
        Class::Ordinary => Kind::Object,
        _ => Kind::Value,
    }
}

/// The object behind a value, seen through a proxy.
pub fn object_of(heap: &Heap, value: u64) -> Option<Object> {
    heap.object(value).map(|object| heap.unwrap_proxy(object))
}

/// The keys and values that a `Step::Entry` can lead to.
pub fn first_entries(heap: &Heap, collection: Object) -> Vec<(u64, u64)> {
    let mut entries = Vec::new();
    heap.visit_entries(collection, |key, value| {
        let Some(key) = key.filter(|_| entries.len() < MAX_ENTRIES_TO_PASS) else {
            return ControlFlow::Break(());
        };
        entries.push((key, value));
        ControlFlow::Continue(())
    });
    entries
}

impl Route {
    /// Whether it goes through every entry of a collection, and so leads to many values.
    pub fn fans_out(&self) -> bool {
        self.steps.contains(&Step::Each)
    }

    pub fn is_weak(&self, heap: &Heap) -> bool {
        let values =
            matches!(self.kind, Kind::Map | Kind::Set).then(|| self.values(heap)).flatten();
        let first = values.into_iter().flatten().find_map(|value| object_of(heap, value));
        first.is_some_and(|object| matches!(heap.class(object), Class::WeakMap | Class::WeakSet))
    }

    pub fn is_scope_in_place(&self, heap: &Heap) -> bool {
        self.context_ref.context(heap).is_some()
    }

    fn variable_slot(&self, heap: &Heap) -> Option<Slot> {
        let container = self.context_ref.context(heap)?;
        let address = match &self.variable {
            Variable::Local(index) => heap.variable_slot(container, *index),
            Variable::Export(index) => heap.export_slot(container, *index),
            Variable::Global(key) => {
                heap.property(heap.global_object(container)?, key).map(|found| found.slot)
            }
        };
        Some(Slot { address: address?, container })
    }

    /// The word that this many of its steps lead to.
    pub fn slot(&self, heap: &Heap, steps: usize) -> Option<Slot> {
        match steps.checked_sub(1) {
            None => self.variable_slot(heap),
            Some(before) => {
                let step = self.steps.get(before)?;
                step.slot(heap, step.container(heap, *self.values_after(heap, before)?.first()?)?)
            }
        }
    }

    /// What the route leads to now. `None` if the scope is not where it was.
    pub fn values(&self, heap: &Heap) -> Option<Vec<u64>> {
        self.values_after(heap, self.steps.len())
    }

    /// What this many of its steps lead to.
    pub fn values_after(&self, heap: &Heap, steps: usize) -> Option<Vec<u64>> {
        self.context_ref.context(heap)?;
        let mut values =
            Vec::from_iter(self.variable_slot(heap).and_then(|slot| heap.word(slot.address)));
        for step in self.steps.iter().take(steps) {
            let containers = values.iter().filter_map(|&value| step.container(heap, value));
            let mut next = Vec::new();
            containers.for_each(|container| step.follow(heap, container, MAX_MEMBERS, &mut next));
            if next.len() > 1 {
                // Many entries may lead to one object, which counts once.
                let mut seen = FxHashSet::default();
                next.retain(|&value| !is_pointer(value) || seen.insert(value));
            }
            values = next;
        }
        Some(values)
    }

    pub fn measure(&self, heap: &Heap) -> Option<Measure> {
        let values = self.values(heap)?;
        let mut objects = values.into_iter().filter_map(|value| object_of(heap, value));
        if self.fans_out() {
            let members = objects.filter(|&object| kind_of(heap, object) == self.kind);
            let size = members.filter_map(|member| heap.size(member)).fold(0, u64::saturating_add);
            return Some(Measure { kind: self.kind, size });
        }
        match objects.next().map(|object| (object, kind_of(heap, object))) {
            None | Some((_, Kind::Value)) => Some(Measure { kind: Kind::Value, size: 0 }),
            Some((object, kind)) => Some(Measure { kind, size: heap.size(object)? }),
        }
    }

    /// The address of the collection or object at the end.
    pub fn end_address(&self, heap: &Heap) -> Option<u64> {
        let object = object_of(heap, *self.values(heap)?.first()?)?;
        (kind_of(heap, object) != Kind::Value).then_some(object.address)
    }
}

impl Step {
    /// The object that this step starts from, if the step before has led to `value`.
    pub fn container(&self, heap: &Heap, value: u64) -> Option<Object> {
        match self {
            Self::Inner { .. } => heap.object(value),
            _ => object_of(heap, value),
        }
    }

    /// The word that this step leads to. An entry has none that could be watched.
    pub fn slot(&self, heap: &Heap, container: Object) -> Option<Slot> {
        match self {
            Self::Property(key) => {
                Some(Slot { address: heap.property(container, key)?.slot, container })
            }
            Self::Captured { levels, index } => {
                let container = (0..*levels)
                    .try_fold(heap.context_of(container)?, |context, _| {
                        heap.outer_context(context)
                    })?;
                Some(Slot { address: heap.variable_slot(container, *index)?, container })
            }
            Self::Inner { instance_type, offset } => (container.instance_type == *instance_type)
                .then(|| Slot { address: container.address - 1 + offset, container }),
            Self::Each | Self::Entry(_) => None,
        }
    }

    /// Adds what this step leads to from `container`, while `into` has fewer than `limit`.
    pub fn follow(&self, heap: &Heap, container: Object, limit: usize, into: &mut Vec<u64>) {
        if let Self::Entry(wanted) = self {
            let mut entries = first_entries(heap, container).into_iter();
            let found = entries.find(|&(key, _)| heap.summarize(key).hash == *wanted);
            return into.extend(found.map(|(_, value)| value));
        }
        if *self != Self::Each {
            return into
                .extend(self.slot(heap, container).and_then(|slot| heap.word(slot.address)));
        }
        heap.visit_entries(container, |_, value| {
            if into.len() >= limit {
                return ControlFlow::Break(());
            }
            into.push(value);
            ControlFlow::Continue(())
        });
    }
}
