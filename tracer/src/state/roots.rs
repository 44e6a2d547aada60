//! The scopes that live as long as the process: those of modules, and those that startup code made.

use super::sources::{Source, Sources};
use crate::{
    event::Origin,
    v8::{Heap, Object, Scope, ScopeKind, scan::Capture},
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::{ops::Range, sync::Arc};

const MAX_NESTING: usize = 32;

pub struct RootScope {
    pub context: Object,
    pub scope: Scope,
    pub script: Object,
    pub source: Arc<Source>,
    /// Where in the source its variables are declared.
    pub range: Range<u32>,
    /// For a scope inside a module: what its variables' paths start with.
    pub prefix: Option<String>,
}

#[derive(Default)]
pub struct Roots {
    pub scopes: Vec<RootScope>,
    pub native_contexts: Vec<Object>,
}

impl Roots {
    /// Whether no collection has moved any of them.
    pub fn are_in_place(&self, heap: &Heap) -> bool {
        let is_in_place = |object: Object| heap.object(object.address) == Some(object);
        self.native_contexts.iter().copied().all(is_in_place)
            && self.scopes.iter().all(|root| {
                is_in_place(root.context)
                    && heap
                        .scope_of(root.context)
                        .is_some_and(|scope| scope.info == root.scope.info)
                    && heap.script_key(root.script) == Some(root.source.key)
            })
    }
}

pub fn find(heap: &Heap, captures: &[Capture], sources: &mut Sources) -> Roots {
    let mut native_contexts = FxHashMap::default();
    let mut chains = Vec::new();
    let mut seen = FxHashSet::default();
    for capture in captures {
        let Some(script) = heap.script_of(capture.shared) else { continue };
        let Some(source) = sources.get(heap, script) else { continue };
        if !seen.insert((capture.context.address, source.key)) {
            continue;
        }
        if let Some((native, chain)) = outermost_first(heap, capture.context) {
            native_contexts.insert(native.address, native);
            chains.push((script, source, chain));
        }
    }

    let mut instances: FxHashMap<u64, FxHashSet<u64>> = FxHashMap::default();
    for (context, scope) in chains.iter().flat_map(|(_, _, chain)| chain) {
        instances.entry(scope.info.address).or_default().insert(context.address);
    }

    let mut scopes = FxHashMap::default();
    for (script, source, chain) in chains {
        let mut range = 0..source.key.source_length as u32;
        let mut prefix = String::new();
        for (level, (context, scope)) in chain.into_iter().enumerate() {
            let kind = heap.scope_kind(context);
            let own_range = heap.scope_range(&scope).filter(|_| kind != Some(ScopeKind::Block));
            // A stale closure may point into another script, whose length would differ.
            let is_module = level == 0 && own_range.as_ref() == Some(&range);
            if !is_module {
                let exists_once =
                    instances.get(&scope.info.address).is_some_and(|all| all.len() == 1);
                if source.origin != Origin::App || !exists_once {
                    break;
                }
                if kind != Some(ScopeKind::Block) {
                    let outline = source.outline(heap, script);
                    let at_startup = |own: &Range<u32>| {
                        outline.is_some_and(|found| found.0.runs_at_startup(own.end))
                    };
                    let Some(own_range) = own_range.filter(at_startup) else { break };
                    range = own_range;
                    prefix = heap.scope_function_name(&scope).map_or(prefix, |name| name + ".");
                }
            }
            scopes.entry(context.address).or_insert_with(|| RootScope {
                context,
                scope,
                script,
                source: source.clone(),
                range: range.clone(),
                prefix: (!is_module).then(|| prefix.clone()),
            });
        }
    }

    let mut scopes: Vec<RootScope> = scopes.into_values().collect();
    // Scripts are numbered as they load, which keeps the order the same from survey to survey.
    scopes.sort_by_key(|root| {
        (root.source.origin, root.source.key, root.range.start, root.context.address)
    });
    let mut native_contexts: Vec<Object> = native_contexts.into_values().collect();
    native_contexts.sort_by_key(|context| context.address);
    Roots { scopes, native_contexts }
}

/// The native context that a context belongs to, and the contexts from there down to it.
fn outermost_first(heap: &Heap, mut context: Object) -> Option<(Object, Vec<(Object, Scope)>)> {
    let mut chain = Vec::new();
    while heap.scope_kind(context)? != ScopeKind::Native {
        if chain.len() == MAX_NESTING {
            return None;
        }
        chain.push((context, heap.scope_of(context)?));
        context = heap.outer_context(context)?;
    }
    chain.reverse();
    Some((context, chain))
}
