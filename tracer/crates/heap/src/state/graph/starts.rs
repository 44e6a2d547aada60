//! Where paths start: variables, timers, and what Node and V8 hold.

use super::{HeapWalker, labels::Label};
use crate::{
    state::{
        explore::{Tier, variables},
        route::Route,
    },
    v8::Heap,
};
use skillspy_event::{Location, Origin};

pub const TIMERS: Label = 1;
const HANDLES: Label = 2;
const REALMS: Label = 3;
/// The starts that are no variable, in the order of `OVERFLOW` and the three labels above.
const FIXED_STARTS: [&str; 4] = ["(not told)", "(timer)", "(handle)", "(realm)"];

/// The first part of a path.
pub struct Start {
    pub path: String,
    pub location: Location,
    pub origin: Origin,
    pub worker: Option<u32>,
    /// The word that holds a variable's value.
    pub slot: Option<u64>,
    /// The way to a variable of the application's or of a library's, if the walk has a use for it.
    pub route: Option<Box<Route>>,
}

/// A value to start from. Without a tier it comes last.
pub struct Seed {
    pub tier: Option<Tier>,
    pub start: Label,
    pub value: u64,
    /// The context that has the variable, or 0 if it is no variable's value.
    pub context: u64,
}

fn of_node(path: String, file: &str, worker: Option<u32>, slot: Option<u64>) -> Start {
    let location = Location::of_file(file.into());
    Start { path, location, origin: Origin::Node, worker, slot, route: None }
}

impl HeapWalker {
    pub(super) fn starts(&self, heap: &Heap, with_routes: bool) -> (Vec<Start>, Vec<Seed>) {
        let mut starts: Vec<Start> =
            FIXED_STARTS.map(|name| of_node(name.into(), "", None, None)).into();
        let mut seeds = Vec::new();
        let mut add = |tier, context, start: Start| {
            let value = start.slot.and_then(|slot| heap.word(slot));
            seeds.extend(value.map(|value| Seed {
                tier,
                start: starts.len() as Label,
                value,
                context,
            }));
            starts.push(start);
        };
        for root in variables::all(heap, &self.roots, &self.sources, false) {
            let (location, slot) =
                (root.place.location(), root.route.slot(heap, 0).map(|slot| slot.address));
            add(
                Some(root.tier),
                root.context,
                Start {
                    path: root.place.path,
                    location,
                    origin: root.place.origin,
                    worker: root.place.worker,
                    slot,
                    route: with_routes.then(|| root.route.into()),
                },
            );
        }
        // Node's own sources are not worth parsing for their lines.
        for scope in self.roots.scopes.iter().filter(|scope| scope.source.origin() == Origin::Node)
        {
            let worker = self.roots.workers.get(&scope.realm).copied();
            for (name, index) in heap.variables(&scope.scope).unwrap_or_default() {
                add(
                    None,
                    scope.context.address,
                    of_node(
                        name,
                        &scope.source.script_info.file,
                        worker,
                        heap.variable_slot(scope.context, index),
                    ),
                );
            }
        }
        let handles = self
            .isolates
            .iter()
            .flat_map(|&isolate| heap.strong_handles(isolate))
            .map(|value| (HANDLES, value));
        let realms = self.roots.native_contexts.iter().map(|context| (REALMS, context.address));
        seeds.extend(handles.chain(realms).map(|(start, value)| Seed {
            tier: None,
            start,
            value,
            context: 0,
        }));
        starts.shrink_to_fit();
        (starts, seeds)
    }
}
