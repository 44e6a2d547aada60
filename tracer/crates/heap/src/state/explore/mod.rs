//! Walks from the root scopes' variables to the collections that they hold.
//!
//! An object gets one path, the first to reach it. So the walk goes by tiers and then by depth: the
//! application's own variables name things before a library's or an import's can.

pub(super) mod neighbours;
pub(super) mod variables;

use super::{
    roots::Roots,
    route::{Route, Step, kind_of},
    sources::Sources,
};
use crate::v8::{Heap, Object};
use neighbours::{Maker, Neighbours, proxy_at};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{Kind, Origin, Place};
use std::collections::{BTreeMap, VecDeque};
use variables::Root;

/// State that is further from a variable counts only toward the bytes of what contains it.
const MAX_STEPS: usize = 8;
/// How many `[*]` a path may have. Each multiplies the cost of a poll.
const MAX_FAN_OUTS: usize = 2;
/// Bounds the time of a survey. Reaching it is reported as a gap.
const MAX_VISITS: usize = 400_000;
/// Objects of one library class or one shape are explored under this many paths. So many of a kind are
/// descriptions and not state, as the thousands of objects in a server's schemas are.
const MAX_PATHS_OF_A_KIND: u32 = 32;
/// What a library holds this close to a variable is always listed.
const SHALLOW_STEPS: usize = 2;

/// A place that a survey found.
pub struct Discovery {
    pub place: Place,
    pub route: Route,
    /// Otherwise it is listed only once it changes, or if it is large.
    pub always_listed: bool,
    /// It is a variable whose object is one of very many of its kind, and is not explored.
    pub is_commonplace: bool,
}

/// The order in which variables get to name objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Tier {
    App,
    /// A variable of a function that ran at startup.
    Startup,
    AppImport,
    /// Inside a library's object that the application holds.
    HeldByApp,
    Library,
    LibraryImport,
    Node,
}

/// Objects that one path leads to: one, or a sample of a collection's entries.
struct Visit {
    place: Place,
    route: Route,
    objects: Vec<Object>,
    /// The path without the name of a method, since a closure's variables belong to its object.
    closure_path: String,
}

struct Explorer<'a> {
    heap: &'a Heap,
    neighbours: Neighbours<'a>,
    claimed: FxHashSet<u64>,
    queue: BTreeMap<Tier, VecDeque<Visit>>,
    found: Vec<Discovery>,
    visits_left: usize,
    /// By `Neighbours::sort_of`.
    paths_of_sorts: FxHashMap<u64, u32>,
}

/// Returns the places, and whether the walk came to its end.
pub fn explore(
    heap: &Heap,
    roots: &Roots,
    variables: Vec<Root>,
    sources: &mut Sources,
    internals: bool,
) -> (Vec<Discovery>, bool) {
    let modules = roots.scopes.iter().filter(|scope| scope.prefix.is_none());
    let mut explorer = Explorer {
        heap,
        neighbours: Neighbours::new(
            heap,
            sources,
            internals,
            modules.map(|scope| scope.context.address).collect(),
        ),
        claimed: FxHashSet::default(),
        queue: BTreeMap::new(),
        found: Vec::new(),
        visits_left: MAX_VISITS,
        paths_of_sorts: FxHashMap::default(),
    };

    // A module's own variable is the best name for its object, whoever else holds it.
    let (declared, others): (Vec<Root>, Vec<Root>) = variables
        .into_iter()
        .partition(|root| matches!(root.tier, Tier::App | Tier::Library | Tier::Node));
    declared.into_iter().for_each(|root| explorer.add_root(root));
    let mut others = others.into_iter().peekable();
    for tier in [
        Tier::App,
        Tier::Startup,
        Tier::AppImport,
        Tier::HeldByApp,
        Tier::Library,
        Tier::LibraryImport,
        Tier::Node,
    ] {
        // Startup scopes that a variable led to, such as a factory's, have their names already.
        let due = std::iter::from_fn(|| others.next_if(|root| root.tier == tier));
        let due: Vec<Root> = due
            .filter(|root| tier != Tier::Startup || !explorer.neighbours.has_entered(root.context))
            .collect();
        for root in due {
            explorer.neighbours.mark_entered(root.context);
            explorer.add_root(root);
        }
        while let Some(visit) = explorer.queue.get_mut(&tier).and_then(VecDeque::pop_front) {
            explorer.expand(tier, &visit);
        }
    }
    (explorer.found, explorer.visits_left > 0)
}

impl Explorer<'_> {
    /// Counts one more path to an object that is this many steps from its variable.
    fn is_commonplace(&mut self, object: Object, steps: usize) -> bool {
        self.neighbours.sort_of(object, steps >= SHALLOW_STEPS).is_some_and(|sort| {
            let paths = self.paths_of_sorts.entry(sort).or_default();
            *paths = paths.saturating_add(1);
            *paths > MAX_PATHS_OF_A_KIND
        })
    }

    fn is_of_library(&mut self, object: Option<Object>) -> bool {
        // A class that mixes in `EventEmitter`, as ioredis does, also gets its `constructor`.
        let maker = object.map(|object| self.neighbours.maker(object));
        matches!(maker, Some(Maker::Script(Origin::Library | Origin::Node)))
    }

    fn add_root(&mut self, mut root: Root) {
        root.route.ends_in_library = self.is_of_library(root.object);
        let is_new = root.object.filter(|object| self.claimed.insert(object.address));
        let is_commonplace = is_new.is_some_and(|object| self.is_commonplace(object, 0));
        let is_import = matches!(root.tier, Tier::AppImport | Tier::LibraryImport);
        let is_collection = matches!(root.route.kind, Kind::Array | Kind::Map | Kind::Set);
        if root.is_data && (!is_import || (is_new.is_some() && is_collection)) {
            self.found.push(Discovery {
                place: root.place.clone(),
                route: root.route.clone(),
                always_listed: true,
                is_commonplace,
            });
        }
        let value = root.route.values(self.heap).and_then(|values| values.first().copied());
        let proxies = value.and_then(|value| proxy_at(self.heap, value)).into_iter().collect();
        self.add_proxies(root.tier, &root.place, &root.route, proxies);
        if let Some(object) = is_new.filter(|_| !is_commonplace) {
            let closure_path = root.place.path.clone();
            let visit =
                Visit { place: root.place, route: root.route, objects: vec![object], closure_path };
            self.queue.entry(root.tier).or_default().push_back(visit);
        }
    }

    /// A Proxy's target is explored in its stead. This adds the way to its handler.
    fn add_proxies(&mut self, tier: Tier, place: &Place, route: &Route, mut objects: Vec<Object>) {
        objects.retain(|proxy| self.claimed.insert(proxy.address));
        if !objects.is_empty() {
            let closure_path = place.path.clone();
            let visit = Visit { place: place.clone(), route: route.clone(), objects, closure_path };
            self.queue.entry(tier).or_default().push_back(visit);
        }
    }

    fn expand(&mut self, tier: Tier, visit: &Visit) {
        let steps = &visit.route.steps;
        if steps.len() == MAX_STEPS || self.visits_left == 0 {
            return;
        }
        // A library's object that the application holds is the library's state, and is explored
        // later.
        let maker = self.neighbours.maker(visit.objects[0]);
        let origin = match maker {
            Maker::Script(Origin::Library) => visit.place.origin.max(Origin::Library),
            _ => visit.place.origin,
        };
        let next_tier = if origin == Origin::Library { tier.max(Tier::HeldByApp) } else { tier };
        let fan_outs = steps.iter().filter(|step| **step == Step::Each).count();

        // Here any field or variable may come to hold a user's data, so each is kept track of.
        let is_near_app = tier <= Tier::HeldByApp && fan_outs == 0;

        for mut edge in self.neighbours.of(&visit.objects, fan_outs < MAX_FAN_OUTS) {
            let is_plain_variable = edge.objects.is_empty() && is_near_app;
            edge.objects.retain(|object| self.claimed.insert(object.address));
            let first = edge.objects.first().copied();
            let is_dead_end = first.is_none() && !is_plain_variable && edge.proxies.is_empty();
            if is_dead_end || first.is_some_and(|first| self.is_commonplace(first, steps.len() + 1))
            {
                continue;
            }
            self.visits_left = self.visits_left.saturating_sub(edge.objects.len());

            let parent_path = if matches!(edge.step, Step::Captured { .. }) {
                &visit.closure_path
            } else {
                &visit.place.path
            };
            let place = Place {
                path: format!("{parent_path}{}", edge.label),
                origin,
                ..visit.place.clone()
            };
            let closure_path =
                if matches!(edge.step, Step::Property(_)) { parent_path } else { &place.path }
                    .clone();
            let kind = first.map_or(Kind::Value, |first| kind_of(self.heap, first));
            let mut route =
                Route { kind, ends_in_library: self.is_of_library(first), ..visit.route.clone() };
            let is_handler = matches!(edge.step, Step::Inner { .. });
            route.steps.push(edge.step);
            if edge.is_reassigned && is_near_app {
                route.reassigned.get_or_insert((place.path.len(), route.steps.len()));
            }
            self.add_proxies(next_tier, &place, &route, edge.proxies);
            let Some(first) = first else {
                let discovery =
                    Discovery { place, route, always_listed: false, is_commonplace: false };
                self.found.extend(is_plain_variable.then_some(discovery));
                continue;
            };

            let listing = match route.kind {
                Kind::Value => None,
                // It has the same path as the Proxy's target.
                _ if is_handler => None,
                Kind::Object if self.neighbours.maker(first) != Maker::Literal => {
                    let is_scripted = matches!(
                        self.neighbours.maker(first),
                        Maker::Script(Origin::App | Origin::Library)
                    );
                    (is_near_app && is_scripted && !route.fans_out()).then_some(false)
                }
                // A record with fixed fields may yet turn out to be a store, if it changes.
                Kind::Object if !self.neighbours.may_be_store(first) => {
                    (!route.fans_out()).then_some(false)
                }
                _ => Some(
                    origin == Origin::App
                        || (route.steps.len() <= SHALLOW_STEPS && !route.fans_out()),
                ),
            };
            if let Some(always_listed) = listing {
                self.found.push(Discovery {
                    place: place.clone(),
                    route: route.clone(),
                    always_listed,
                    is_commonplace: false,
                });
            }
            self.queue.entry(next_tier).or_default().push_back(Visit {
                place,
                route,
                objects: edge.objects,
                closure_path,
            });
        }
    }
}
