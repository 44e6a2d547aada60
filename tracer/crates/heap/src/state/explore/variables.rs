//! The variables that the walk starts from, each with its declaration.

use super::Tier;
use crate::{
    source::{
        ascii,
        outline::{Import, Usage},
    },
    state::{
        roots::{RootScope, Roots},
        route::{ContextRef, Declared, Route, Variable, kind_of, object_of},
        sources::{Source, Sources},
    },
    v8::{Class, Heap, Key, Object, ScopeKind},
};
use skillspy_event::{Kind, Location, Origin, Place};
use std::{ops::ControlFlow, sync::Arc};

/// What CommonJS hands to each module. Only what is stored on `exports` is the module's state.
const WRAPPER_PARAMETERS: [&str; 4] = ["require", "module", "__filename", "__dirname"];
const EXPORTS: &str = "exports";

/// A variable of a root scope, or a global.
pub(in crate::state) struct Root {
    pub tier: Tier,
    pub context: u64,
    pub place: Place,
    pub route: Route,
    pub object: Option<Object>,
    /// Functions and symbols are code, though a function may lead to state.
    pub is_data: bool,
}

/// Every root variable, sorted by tier.
pub(in crate::state) fn all(
    heap: &Heap,
    roots: &Roots,
    sources: &Sources,
    internals: bool,
) -> Vec<Root> {
    let mut found = Vec::new();
    for scope in
        roots.scopes.iter().filter(|scope| internals || scope.source.origin() != Origin::Node)
    {
        add_scope(heap, scope, roots.workers.get(&scope.realm).copied(), &mut found);
    }
    for &context in &roots.native_contexts {
        add_globals(heap, context, roots, sources, &mut found);
    }
    found.sort_by_key(|root| root.tier);
    found
}

pub(in crate::state) fn place(
    path: String,
    Location { file, line, column }: Location,
    origin: Origin,
    worker: Option<u32>,
) -> Place {
    Place { id: 0, path, file, line, column, origin, worker, is_weak: false }
}

fn root(
    heap: &Heap,
    tier: Tier,
    context_ref: &Arc<ContextRef>,
    variable: Variable,
    place: Place,
    source: Option<&Arc<Source>>,
    usage: Usage,
) -> Option<Root> {
    let declared = Arc::new(Declared {
        path: place.path.as_str().into(),
        source: source.cloned(),
        usage,
        origin: place.origin,
    });
    let mut route = Route {
        context_ref: context_ref.clone(),
        variable,
        declared,
        steps: Vec::new(),
        kind: Kind::Value,
        reassigned: None,
        ends_in_library: false,
    };
    let object = object_of(heap, *route.values(heap)?.first()?);
    route.kind = object.map_or(Kind::Value, |object| kind_of(heap, object));
    let is_data =
        object.is_none_or(|object| !matches!(heap.class(object), Class::Function | Class::Symbol));
    Some(Root { tier, context: context_ref.context(heap)?.address, place, route, object, is_data })
}

fn add_scope(
    heap: &Heap,
    scope: &RootScope,
    worker: Option<u32>,
    found: &mut Vec<Root>,
) -> Option<()> {
    let context_ref = ContextRef::new(heap, scope.context)?;
    let locals = heap
        .variables(&scope.scope)?
        .into_iter()
        .map(|(name, index)| (name, Variable::Local(index)));
    let is_esm = heap.scope_kind(scope.context) == Some(ScopeKind::Module);
    let exports = is_esm.then(|| heap.exports(&scope.scope)).flatten().into_iter().flatten();
    let (script_info, outline) =
        (&scope.source.script_info, scope.source.outline(heap, scope.script)?);
    for (name, variable) in
        locals.chain(exports.map(|(name, index)| (name, Variable::Export(index))))
    {
        let declaration = outline.declaration(&ascii(&name), &scope.range);
        let name = declaration.and_then(|found| found.original.as_deref()).unwrap_or(&name);
        let is_undeclared = declaration.map_or(!is_esm, |found| found.is_from_bundler);
        // What a bundler hands to a module is not in its map.
        let middle = scope.range.start.midpoint(scope.range.end);
        let position = declaration.filter(|_| !is_undeclared).map(|found| found.position);
        let origin = script_info.origin_at(position.unwrap_or(middle));
        if is_undeclared && WRAPPER_PARAMETERS.contains(&name) {
            continue;
        }
        let (tier, origin) = match (origin, declaration.and_then(|found| found.import)) {
            (Origin::Node, _) => (Tier::Node, origin),
            (Origin::Library, None) => (Tier::Library, origin),
            (Origin::Library, Some(_)) | (_, Some(Import::Package)) => {
                (Tier::LibraryImport, Origin::Library)
            }
            (Origin::App, Some(Import::Local)) => (Tier::AppImport, origin),
            (Origin::App, None) if scope.prefix.is_some() => (Tier::Startup, origin),
            (Origin::App, None) => (Tier::App, origin),
        };
        let path = format!("{}{name}", scope.prefix.as_deref().unwrap_or_default());
        let location = position.map_or_else(
            || Location::of_file(script_info.locate(middle).file),
            |at| script_info.locate(at),
        );
        let usage = declaration.map(|found| found.usage).unwrap_or_default();
        let Some(mut root) = root(
            heap,
            tier,
            &context_ref,
            variable,
            place(path, location, origin, worker),
            Some(&scope.source),
            usage,
        ) else {
            continue;
        };
        root.is_data &= !(is_undeclared && name == EXPORTS);
        found.push(root);
    }
    Some(())
}

/// V8's own globals are not enumerable, and Node's are functions and accessors.
fn add_globals(
    heap: &Heap,
    context: Object,
    roots: &Roots,
    sources: &Sources,
    found: &mut Vec<Root>,
) -> Option<()> {
    let context_ref = ContextRef::new(heap, context)?;
    let mut keys = Vec::new();
    heap.visit_properties(heap.global_object(context)?, |property| {
        keys.extend(heap.key(property.key).filter(|_| property.enumerable));
        ControlFlow::Continue(())
    });
    let mut labelled: Vec<(String, Key)> =
        keys.into_iter().map(|key| (sources.label(&key), key)).collect();
    labelled.sort_by(|left, right| left.0.cmp(&right.0));

    for (label, key) in labelled {
        let path = format!("globalThis{label}");
        let mut modules = roots.scopes.iter().filter(|scope| scope.source.origin() != Origin::Node);
        let assigned = modules.find_map(|scope| {
            Some((&scope.source, scope.source.outline(heap, scope.script)?.assignment(&path)?))
        });
        let unassigned = if matches!(key, Key::Symbol(_)) { Origin::Library } else { Origin::App };
        let origin = assigned.map_or(unassigned, |(source, at)| source.script_info.origin_at(at));
        let location = assigned.map_or(Location::of_file("globalThis".into()), |(source, at)| {
            source.script_info.locate(at)
        });
        let place = place(path, location, origin, roots.workers.get(&context.address).copied());
        let tier = if origin == Origin::App { Tier::App } else { Tier::Library };
        let usage = Usage {
            part: assigned.map_or(0, |(source, at)| source.script_info.part_at(at)),
            ..Usage::default()
        };
        let root = root(
            heap,
            tier,
            &context_ref,
            Variable::Global(key),
            place,
            assigned.map(|(source, _)| source),
            usage,
        );
        found.extend(
            root.filter(|root| {
                root.object.is_none_or(|object| heap.class(object) != Class::Global)
            }),
        );
    }
    Some(())
}
