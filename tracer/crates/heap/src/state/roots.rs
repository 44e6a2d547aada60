//! The scopes that live as long as the process: those of modules, and those that startup code made.

use super::sources::{Source, Sources};
use crate::v8::{Heap, Object, Scope, ScopeKind, scan::Capture};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::Origin;
use std::{ops::Range, sync::Arc};

/// A longer chain of contexts is taken for garbage.
const MAX_NESTING: usize = 32;
/// Node runs this script in every Worker, and nowhere else.
const WORKER_MAIN: &str = "node:internal/main/worker_thread";
/// Node's scripts that have a variable `threadId`.
const HAVE_THREAD_ID: [&str; 2] = [WORKER_MAIN, "node:internal/worker"];

/// A scope whose variables outlive requests.
#[derive(Clone)]
pub struct RootScope {
    pub context: Object,
    pub scope: Scope,
    pub script: Object,
    pub source: Arc<Source>,
    /// Where in the source its variables are declared.
    pub range: Range<u32>,
    /// For a scope inside a module: what its variables' paths start with.
    pub prefix: Option<String>,
    /// The native context that it is in.
    pub realm: u64,
}

/// Where exploring and walking the heap start.
#[derive(Clone, Default)]
pub struct Roots {
    pub scopes: Vec<RootScope>,
    pub native_contexts: Vec<Object>,
    /// The `threadId` of each native context that is a Worker's.
    pub workers: FxHashMap<u64, u32>,
}

/// It stands for a Worker's `threadId` that cannot be read.
pub const NO_THREAD_ID: u32 = 0;

impl Roots {
    /// Keeps those of some threads. `is_kept` takes a Worker's `threadId`, or `None` for the main thread.
    pub fn retain_threads(&mut self, is_kept: impl Fn(Option<u32>) -> bool) {
        let is_realm_kept = |realm: u64| is_kept(self.workers.get(&realm).copied());
        self.scopes.retain(|root| is_realm_kept(root.realm));
        self.native_contexts.retain(|context| is_realm_kept(context.address));
    }

    /// The `threadId` of the Worker that runs on a stack. The range ends at its stack pointer.
    pub fn worker_on(&self, heap: &Heap, stack: &Range<u64>, heap_offset: u64) -> Option<u32> {
        let limits = self.native_contexts.iter().filter_map(|&context| {
            let worker = *self.workers.get(&context.address)?;
            Some((heap.stack_limit_in(heap.isolate_of(context, heap_offset)?, stack)?, worker))
        });
        // Stacks with no guard page between them are one mapping, so the nearest limit counts.
        limits.max().map(|(_, worker)| worker)
    }

    /// Whether no garbage collection has moved any of them.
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

/// Picks the root scopes from those that a scan found.
pub fn find(heap: &Heap, captures: &[Capture], sources: &mut Sources) -> Roots {
    let mut native_contexts = FxHashMap::default();
    let mut chains = Vec::new();
    let mut seen = FxHashSet::default();
    for capture in captures {
        let Some(script) = heap.script_of(capture.shared) else { continue };
        if !seen.insert((capture.context.address, script.address)) {
            continue;
        }
        let Some(source) = sources.get(heap, script) else { continue };
        if let Some((native, chain)) = outermost_first(heap, capture.context) {
            native_contexts.insert(native.address, native);
            chains.push((script, source, native.address, chain));
        }
    }

    let mut instances: FxHashMap<u64, FxHashSet<u64>> = FxHashMap::default();
    for (context, scope) in chains.iter().flat_map(|(.., chain)| chain) {
        instances.entry(scope.info.address).or_default().insert(context.address);
    }

    let mut scopes = FxHashMap::default();
    for (script, source, realm, chain) in chains {
        let mut range = 0..source.key.source_length as u32;
        let mut prefix = String::new();
        for (level, (context, scope)) in chain.into_iter().enumerate() {
            let kind = heap.scope_kind(context);
            let scope_range = heap.scope_range(&scope).filter(|_| kind != Some(ScopeKind::Block));
            // A stale closure may point into another script, whose length would differ.
            let mut is_module = level == 0 && scope_range.as_ref() == Some(&range);
            if !is_module {
                let exists_once =
                    instances.get(&scope.info.address).is_some_and(|all| all.len() == 1);
                if source.origin() != Origin::App || !exists_once {
                    break;
                }
                if kind != Some(ScopeKind::Block) {
                    let Some(outline) = source.outline(heap, script) else { break };
                    let Some(scope_range) =
                        scope_range.filter(|found| outline.runs_at_startup(found.end))
                    else {
                        break;
                    };

                    let name = outline
                        .function_name(scope_range.end)
                        .map(str::to_owned)
                        .or_else(|| heap.scope_function_name(&scope));
                    // A compiler may put a whole file inside a function that it calls at once.
                    let is_wrapper = source.script_info.mapped.is_some()
                        && level <= 1
                        && name.is_none()
                        && prefix.is_empty();
                    is_module = is_wrapper || outline.is_module(scope_range.end);
                    prefix = if is_module {
                        String::new()
                    } else {
                        name.map_or(prefix, |name| name + ".")
                    };
                    range = scope_range;
                }
            }
            scopes.entry(context.address).or_insert_with(|| RootScope {
                context,
                scope,
                script,
                source: source.clone(),
                range: range.clone(),
                prefix: (!is_module).then(|| prefix.clone()),
                realm,
            });
        }
    }

    let mut scopes: Vec<RootScope> = scopes.into_values().collect();
    let workers = workers(heap, &scopes);
    // Scripts are numbered as they load, which keeps the order the same from survey to survey.
    scopes.sort_by_key(|root| {
        (
            root.source.origin(),
            workers.get(&root.realm),
            root.source.key,
            root.range.start,
            root.context.address,
        )
    });
    let mut native_contexts: Vec<Object> = native_contexts.into_values().collect();
    native_contexts.sort_by_key(|context| context.address);
    Roots { scopes, native_contexts, workers }
}

fn workers(heap: &Heap, scopes: &[RootScope]) -> FxHashMap<u64, u32> {
    let thread_in = |root: &RootScope| {
        let (_, index) =
            heap.variables(&root.scope)?.into_iter().find(|(name, _)| name == "threadId")?;
        heap.summarize(heap.word(heap.variable_slot(root.context, index)?)?).text.parse().ok()
    };
    let thread_of = |realm| {
        let knowing = scopes.iter().filter(|root| {
            root.realm == realm && HAVE_THREAD_ID.contains(&&*root.source.script_info.file)
        });
        knowing.into_iter().find_map(thread_in).unwrap_or(NO_THREAD_ID)
    };
    let mains = scopes.iter().filter(|root| &*root.source.script_info.file == WORKER_MAIN);
    mains.map(|root| (root.realm, thread_of(root.realm))).collect()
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
