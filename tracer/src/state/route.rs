//! The way from a variable to a piece of state, in terms that survive garbage collection.

use crate::{
    event::Kind,
    v8::{Class, Heap, Key, Object},
};
use std::{
    ops::ControlFlow,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

/// How many entries of a collection a `[*]` looks into.
const MAX_MEMBERS: usize = 100_000;

/// A context by its address, which is right until a collection moves it.
#[derive(Debug)]
pub struct Anchor {
    context: AtomicU64,
    /// Recognizes the context: what takes its place has another.
    scope_info: u64,
}

impl Anchor {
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

#[derive(Clone, Debug)]
pub enum Variable {
    Local(u64),
    Export(u64),
    Global(Key),
}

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
}

#[derive(Clone, Debug)]
pub struct Route {
    pub anchor: Arc<Anchor>,
    pub variable: Variable,
    pub steps: Vec<Step>,
    /// What was found at the end. Where a route fans out, other kinds are not counted.
    pub kind: Kind,
}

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

impl Route {
    pub fn fans_out(&self) -> bool {
        self.steps.contains(&Step::Each)
    }

    pub fn is_anchored(&self, heap: &Heap) -> bool {
        self.anchor.context(heap).is_some()
    }

    /// What the route leads to now. `None` if the scope is not where it was.
    pub fn values(&self, heap: &Heap) -> Option<Vec<u64>> {
        let context = self.anchor.context(heap)?;
        let slot = match &self.variable {
            Variable::Local(index) => heap.variable_slot(context, *index),
            Variable::Export(index) => heap.export_slot(context, *index),
            Variable::Global(key) => {
                heap.property(heap.global_object(context)?, key).map(|found| found.slot)
            }
        };
        let mut values = Vec::from_iter(slot.and_then(|slot| heap.word(slot)));
        for step in &self.steps {
            let holders = values.iter().filter_map(|&value| object_of(heap, value));
            let mut next = Vec::new();
            holders.for_each(|holder| step.follow(heap, holder, MAX_MEMBERS, &mut next));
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
    pub fn fence(&self, heap: &Heap) -> Option<u64> {
        let object = object_of(heap, *self.values(heap)?.first()?)?;
        (kind_of(heap, object) != Kind::Value).then_some(object.address)
    }
}

impl Step {
    /// Adds what this step leads to from `holder`, while `into` has fewer than `limit`.
    pub fn follow(&self, heap: &Heap, holder: Object, limit: usize, into: &mut Vec<u64>) {
        match self {
            Self::Property(key) => into.extend(heap.property(holder, key).map(|found| found.value)),
            Self::Captured { levels, index } => {
                let context = heap.context_of(holder);
                let context = (0..*levels).fold(context, |context, _| heap.outer_context(context?));
                into.extend(
                    context.and_then(|context| heap.word(heap.variable_slot(context, *index)?)),
                );
            }
            Self::Each => {
                heap.visit_entries(holder, |_, value| {
                    if into.len() >= limit {
                        return ControlFlow::Break(());
                    }
                    into.push(value);
                    ControlFlow::Continue(())
                });
            }
        }
    }
}
