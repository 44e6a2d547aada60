//! One step of the walk: what some objects hold in fields, entries and closures.

use crate::{
    state::{
        route::{Step, kind_of, object_of},
        sources::{HIDDEN_KEY, Source, Sources},
    },
    v8::{Class, Heap, Key, Object, PROXY_HANDLER, ScopeKind},
};
use hashlink::LinkedHashMap;
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{Kind, Origin};
use std::{
    ops::{ControlFlow, Range},
    sync::Arc,
};

/// How many of a collection's entries are explored, to learn their shape.
const SAMPLE: usize = 16;
/// An object with more properties is a store, whatever their names.
const MAX_FIELDS: usize = 256;
/// How many scopes around a closure are explored.
const MAX_CLOSURE_LEVELS: u32 = 4;
/// How many block scopes may lie between a context and its function's.
const MAX_BLOCKS: usize = 16;
/// An emitter's listeners are the application's, though the class is Node's.
const LISTENERS: &str = "_events";

/// Who wrote an object's class, or a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::state) enum Maker {
    /// No class: an object literal, or a plain array, Map or Set.
    Literal,
    Script(Origin),
    Native,
}

/// A step, and the objects that it leads to.
pub(super) struct Edge {
    pub step: Step,
    /// What the step adds to a path.
    pub label: String,
    /// Empty for a closure's variable that holds a plain value.
    pub objects: Vec<Object>,
    /// The proxies that stand for some of them. A handler may hold state of its own.
    pub proxies: Vec<Object>,
    /// It is a closure's variable that is assigned to after startup.
    pub is_reassigned: bool,
}

/// A variable that a closure has captured.
pub(in crate::state) struct Captured {
    pub step: Step,
    pub label: String,
    pub value: u64,
    pub is_reassigned: bool,
}

pub(super) fn proxy_at(heap: &Heap, value: u64) -> Option<Object> {
    heap.object(value).filter(|&object| heap.class(object) == Class::Proxy)
}

type Edges = LinkedHashMap<Step, Edge>;

/// Lists the edges that lead on from objects.
pub(in crate::state) struct Neighbours<'a> {
    heap: &'a Heap,
    sources: &'a mut Sources,
    internals: bool,
    /// Contexts whose variables have their paths.
    entered: FxHashSet<u64>,
    makers_by_map: FxHashMap<u64, Maker>,
}

impl<'a> Neighbours<'a> {
    pub fn new(
        heap: &'a Heap,
        sources: &'a mut Sources,
        internals: bool,
        entered: FxHashSet<u64>,
    ) -> Self {
        Self { heap, sources, internals, entered, makers_by_map: FxHashMap::default() }
    }

    pub fn has_entered(&self, context: u64) -> bool {
        self.entered.contains(&context)
    }

    pub fn mark_entered(&mut self, context: u64) {
        self.entered.insert(context);
    }

    pub(super) fn of(
        &mut self,
        objects: &[Object],
        may_fan_out: bool,
    ) -> impl Iterator<Item = Edge> + use<> {
        let mut edges = Edges::new();
        for &object in objects {
            let class = self.heap.class(object);
            if class == Class::Proxy {
                let step =
                    Step::Inner { instance_type: object.instance_type, offset: PROXY_HANDLER };
                let handler = self.heap.field(object, PROXY_HANDLER).unwrap_or(0);
                self.add(&mut edges, step, String::new(), handler);
                continue;
            }
            let is_hidden = match self.maker(object) {
                Maker::Script(Origin::Node) => !self.internals,
                maker => maker == Maker::Native,
            };
            let (fields, is_store) = match class {
                Class::Ordinary | Class::Function | Class::Map | Class::Set => self.fields(object),
                _ => (Vec::new(), false),
            };
            for (key, value) in fields {
                if !is_hidden || matches!(&key, Key::Name(name) if name == LISTENERS) {
                    let label = self.sources.label(&key);
                    self.add(&mut edges, Step::Property(key), label, value);
                }
            }
            let is_collection =
                matches!(class, Class::Array | Class::Map | Class::Set | Class::WeakMap);
            if may_fan_out && (is_collection || (is_store && !is_hidden)) {
                let mut values = Vec::new();
                Step::Each.follow(self.heap, object, SAMPLE, &mut values);
                values
                    .into_iter()
                    .for_each(|value| self.add(&mut edges, Step::Each, "[*]".into(), value));
            }
            if class == Class::Function && !is_hidden {
                self.add_captured(&mut edges, object);
            }
        }
        edges.into_iter().map(|(_, edge)| edge)
    }

    /// Whether an object is empty, or has keys that are data.
    pub fn may_be_store(&self, object: Object) -> bool {
        self.fields(object).1 || self.heap.size(object) == Some(0)
    }

    /// Whether a key of an object is part of the program, and not data.
    pub fn is_field(&self, object: Object, key: &Key) -> bool {
        self.fields(object).0.iter().any(|(field, _)| field == key)
    }

    pub fn maker(&mut self, object: Object) -> Maker {
        if self.heap.class(object) == Class::Function {
            return self.author(object).map_or(Maker::Native, Maker::Script);
        }
        if let Some(&known) = self.makers_by_map.get(&object.map) {
            return known;
        }
        let heap = self.heap;
        let constructor = heap.constructor(object);
        let name =
            constructor.and_then(|constructor| heap.function_name(heap.shared_of(constructor)?));
        let maker = match constructor.and_then(|constructor| self.author(constructor)) {
            Some(origin) => Maker::Script(origin),
            None if heap.class(object) != Class::Ordinary => Maker::Literal,
            None if constructor.is_none() || name.as_deref() == Some("Object") => Maker::Literal,
            None => Maker::Native,
        };
        self.makers_by_map.insert(object.map, maker);
        maker
    }

    /// A number for what an object is one of: a library's class or function, or with `by_shape` also the
    /// shape of a record. `None` for collections and for the application's classes.
    pub(super) fn sort_of(&mut self, object: Object, by_shape: bool) -> Option<u64> {
        let heap = self.heap;
        match (heap.class(object), self.maker(object)) {
            (Class::Function, Maker::Script(Origin::Library)) => {
                Some(heap.shared_of(object)?.address)
            }
            (Class::Ordinary, Maker::Script(Origin::Library)) => {
                Some(heap.shared_of(heap.constructor(object)?)?.address)
            }
            (Class::Ordinary, Maker::Literal) if by_shape && !heap.is_dictionary(object) => {
                (heap.size(object)? > 0).then_some(object.map)
            }
            _ => None,
        }
    }

    fn source_of(&mut self, function: Object) -> Option<Arc<Source>> {
        self.sources.get(self.heap, self.heap.script_of(self.heap.shared_of(function)?)?)
    }

    /// The source range of the nearest function around a context.
    fn range_of(&self, context: Object) -> Option<Range<u32>> {
        let heap = self.heap;
        let outwards = std::iter::successors(Some(context), |&inner| heap.outer_context(inner));
        let is_function = |found: &Object| {
            matches!(heap.scope_kind(*found), Some(ScopeKind::Function | ScopeKind::Module))
        };
        heap.scope_range(&heap.scope_of(outwards.take(MAX_BLOCKS).find(is_function)?)?)
    }

    fn author(&mut self, function: Object) -> Option<Origin> {
        let (heap, source) = (self.heap, self.source_of(function)?);
        if source.script_info.mapped.is_none() {
            return Some(source.origin());
        }
        // A function that has never run does not say where it is.
        let range = heap
            .function_range(heap.shared_of(function)?)
            .or_else(|| self.range_of(heap.context_of(function)?));
        Some(range.map_or(source.origin(), |range| {
            source.script_info.origin_at(range.start.midpoint(range.end))
        }))
    }

    /// The properties that are part of the program, and whether others are data.
    fn fields(&self, object: Object) -> (Vec<(Key, u64)>, bool) {
        let mut fields = Vec::new();
        let mut dynamic =
            usize::from(self.heap.indexed_count(object).is_some_and(|count| count > 0));
        self.heap.visit_properties(object, |property| {
            match self.heap.key(property.key) {
                Some(key @ Key::Symbol(_)) => fields.push((key, property.value)),
                Some(key) if self.sources.is_field_name(&key) => fields.push((key, property.value)),
                Some(_) => dynamic += 1,
                None => {}
            }
            if fields.len() + dynamic > MAX_FIELDS {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        // Several hidden keys would all have one path, as the entries of a store do.
        let is_hidden = |(key, _): &(Key, u64)| self.sources.label(key) == HIDDEN_KEY;
        let holds_state = |(_, value): &&(Key, u64)| {
            object_of(self.heap, *value)
                .is_some_and(|object| kind_of(self.heap, object) != Kind::Value)
        };
        if fields.iter().filter(holds_state).filter(|field| is_hidden(field)).count() > 1 {
            dynamic += fields.extract_if(.., |field| is_hidden(field)).count();
        }
        // Among keys that are data, one that is also a word of the source is data too.
        if dynamic >= fields.len().max(1) {
            fields.clear();
        }
        (fields, dynamic > 0 && self.heap.class(object) == Class::Ordinary)
    }

    fn add_captured(&mut self, edges: &mut Edges, function: Object) -> Option<()> {
        let heap = self.heap;
        let mut context = heap.context_of(function)?;
        for levels in 0..MAX_CLOSURE_LEVELS {
            if heap.scope_kind(context)? == ScopeKind::Native
                || !self.entered.insert(context.address)
            {
                break;
            }
            for Captured { step, label, value, is_reassigned } in
                self.captured(function, levels, context)?
            {
                self.add(edges, step.clone(), label, value);
                edges.get_mut(&step)?.is_reassigned |= is_reassigned;
            }
            context = heap.outer_context(context)?;
        }
        Some(())
    }

    /// The variables of the context that is this many levels around a function.
    pub fn captured(
        &mut self,
        function: Object,
        levels: u32,
        context: Object,
    ) -> Option<Vec<Captured>> {
        let (heap, source) = (self.heap, self.source_of(function)?);
        let script = heap.script_of(heap.shared_of(function)?)?;
        let outline = (source.origin() != Origin::Node).then(|| source.outline(heap, script));
        let declared_in = outline.flatten().zip(self.range_of(context));
        let variables = heap.variables(&heap.scope_of(context)?)?.into_iter();
        let captured = variables.filter_map(|(name, index)| {
            let declaration =
                declared_in.as_ref().and_then(|(outline, range)| outline.declaration(&name, range));
            let original = declaration.and_then(|found| found.original.as_deref());
            Some(Captured {
                step: Step::Captured { levels, index },
                label: format!(".{}", original.unwrap_or(&name)),
                value: heap.word(heap.variable_slot(context, index)?)?,
                is_reassigned: declaration.is_some_and(|found| found.usage.is_reassigned),
            })
        });
        Some(captured.collect())
    }

    pub fn sources(&self) -> &Sources {
        self.sources
    }

    fn add(&self, edges: &mut Edges, step: Step, label: String, value: u64) {
        use Class::{Array, Function, Map, Ordinary, Set, WeakMap, WeakSet};
        let may_hold_state = |object: &Object| {
            matches!(
                self.heap.class(*object),
                Array | Map | Set | WeakMap | WeakSet | Ordinary | Function
            )
        };
        let object = object_of(self.heap, value).filter(may_hold_state);
        if object.is_none() && !matches!(step, Step::Captured { .. }) {
            return;
        }
        if !edges.contains_key(&step) {
            let (objects, proxies) = Default::default();
            let edge = Edge { step: step.clone(), label, objects, proxies, is_reassigned: false };
            edges.insert(step.clone(), edge);
        }
        if let Some(edge) = edges.get_mut(&step).filter(|edge| edge.objects.len() < SAMPLE) {
            edge.objects.extend(object);
            edge.proxies.extend(proxy_at(self.heap, value));
        }
    }
}
