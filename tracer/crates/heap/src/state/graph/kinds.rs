//! What objects are counted as: their constructor, or for a closure its function.

use crate::{
    state::sources::Sources,
    v8::{Class, Heap, Object},
};
use rustc_hash::FxHashMap;
use skillspy_event::{Frame, Location, Origin};
use std::sync::Arc;

/// An index into `Kinds`.
pub type KindId = u32;

/// V8's own structures, which count toward whatever holds them.
pub const INTERNAL: KindId = 0;
/// Objects of further kinds count as `INTERNAL`.
const MAX_KINDS: usize = 1 << 18;
/// How far up the prototype chain a constructor is looked for.
const MAX_PROTOTYPES: usize = 4;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity {
    Named(Arc<str>, Origin),
    /// Its `SharedFunctionInfo`. Few are ever shown, so it is read only then.
    Closure(u64),
}

/// A kind as it is shown.
pub struct Description {
    pub name: Arc<str>,
    pub function: Option<Frame>,
    /// Built-in classes and functions count as Node's.
    pub origin: Origin,
}

/// The kinds that one walk has met.
pub struct Kinds {
    all: Vec<Identity>,
    numbers: FxHashMap<Identity, KindId>,
}

fn describe(heap: &Heap, sources: &mut Sources, shared: Object) -> Option<(Frame, Origin)> {
    let source = sources.get(heap, heap.script_of(shared)?)?;
    let script_info = &source.script_info;
    let range = heap.function_extent(shared);
    let name = heap.function_name(shared);
    let original = script_info.mapped.as_ref().zip(range.as_ref()).and_then(|(mapped, range)| {
        let declared =
            || mapped.outline.declared_before(name.as_deref()?, range.start)?.original.as_deref();
        mapped.outline.function_name(range.end).or_else(declared)
    });
    let function = original.or(name.as_deref()).unwrap_or(Frame::ANONYMOUS).into();
    let start = range.map(|range| range.start);
    let Location { file, line, column } =
        start.map_or(Location::of_file(script_info.file.clone()), |at| script_info.locate(at));
    Some((
        Frame { function, file, line, column, native: false },
        start.map_or(source.origin(), |at| script_info.origin_at(at)),
    ))
}

impl Kinds {
    pub fn new() -> Self {
        Self {
            all: vec![Identity::Named("(internal)".into(), Origin::Node)],
            numbers: FxHashMap::default(),
        }
    }

    /// An object's kind, and whose code its class is, unless that is built in.
    pub fn of_instance(
        &mut self,
        heap: &Heap,
        sources: &mut Sources,
        object: Object,
    ) -> (KindId, Option<Origin>) {
        let name = match heap.class(object) {
            Class::Table | Class::Context | Class::Internal | Class::Oddball => {
                return (INTERNAL, None);
            }
            Class::String => "(string)",
            Class::Number => "(number)",
            Class::Symbol => "(symbol)",
            Class::Proxy => "Proxy",
            Class::Function => "(bound function)",
            _ => {
                let mut chain = std::iter::successors(Some(object), |&inner| heap.prototype(inner))
                    .take(MAX_PROTOTYPES);
                let shared = chain.find_map(|inner| heap.shared_of(heap.constructor(inner)?));
                let (name, origin) = match shared.and_then(|shared| describe(heap, sources, shared))
                {
                    Some((frame, origin)) => (frame.function, Some(origin)),
                    None => (
                        shared
                            .and_then(|shared| heap.function_name(shared))
                            .as_deref()
                            .unwrap_or("Object")
                            .into(),
                        None,
                    ),
                };
                return (
                    self.number(Identity::Named(name, origin.unwrap_or(Origin::Node))),
                    origin,
                );
            }
        };
        (self.number(Identity::Named(name.into(), Origin::Node)), None)
    }

    pub fn of_closure(&mut self, shared: u64) -> KindId {
        self.number(Identity::Closure(shared))
    }

    pub fn is_closure(&self, kind: KindId) -> bool {
        matches!(self.all[kind as usize], Identity::Closure(_))
    }

    /// The address of a closure's `SharedFunctionInfo`.
    pub fn shared_of(&self, kind: KindId) -> Option<u64> {
        match self.all[kind as usize] {
            Identity::Closure(shared) => Some(shared),
            Identity::Named(..) => None,
        }
    }

    pub fn describe(&self, heap: &Heap, sources: &mut Sources, kind: KindId) -> Description {
        match &self.all[kind as usize] {
            Identity::Named(name, origin) => {
                Description { name: name.clone(), function: None, origin: *origin }
            }
            &Identity::Closure(shared) => {
                let shared = heap
                    .object(shared)
                    .filter(|found| found.instance_type == heap.layout.types.shared);
                match shared.and_then(|shared| describe(heap, sources, shared)) {
                    Some((frame, origin)) => {
                        Description { name: frame.function.clone(), function: Some(frame), origin }
                    }
                    None => Description {
                        name: "(built-in function)".into(),
                        function: None,
                        origin: Origin::Node,
                    },
                }
            }
        }
    }

    fn number(&mut self, identity: Identity) -> KindId {
        if self.all.len() == MAX_KINDS {
            return self.numbers.get(&identity).copied().unwrap_or(INTERNAL);
        }
        *self.numbers.entry(identity).or_insert_with_key(|identity| {
            self.all.push(identity.clone());
            self.all.len() as KindId - 1
        })
    }
}
