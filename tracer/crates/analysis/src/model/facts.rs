//! Keeps the facts that the rules read, each kind within a bound.

use super::exposures::Exposures;
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{
    ANONYMOUS, Nanos, Tenant,
    facts::{
        Basis, Credential, Crossing, Fact, HandleUse, Issuer, Overwrite, PlaceRef, RequestRef,
        Sink, UpstreamCall,
    },
    gaps::Dropped,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};
use tracing::debug;

/// Bounds each table of places, tools or issuers. A real server has far fewer.
const MAX_KEYS: usize = 4096;
/// There is a group for each tool's replies, and one for its upstream calls.
const MAX_CROSSING_GROUPS: usize = 256;
/// Enough for a clear vote on the place to blame, whose cost grows with the square of this.
const MAX_CROSSINGS_PER_GROUP: usize = 192;
const MAX_TENANT_USERS: usize = 1 << 16;
/// A finding shows only a few examples.
const MAX_EXAMPLES: usize = 16;
/// Bounds memory on a server that issues a handle with every call.
const MAX_HISTORIES: usize = 1 << 14;
/// How many of the oldest histories are searched for one that no rule needs, when room must be made.
const EVICTION_CANDIDATES: usize = 256;
/// Bounds the history of a session id, which comes with every call.
const MAX_USES: usize = 64;
/// Bounds the ids of values that turned out to be public, at a few megabytes.
const MAX_PUBLIC: usize = 1 << 18;

/// How often something happened, and its first few times.
#[derive(Clone)]
pub struct Tally<T> {
    pub count: u64,
    pub examples: Vec<T>,
}

impl<T> Default for Tally<T> {
    fn default() -> Self {
        Self { count: 0, examples: Vec::new() }
    }
}

impl<T> Tally<T> {
    fn add(&mut self, example: T) {
        self.count += 1;
        if self.examples.len() < MAX_EXAMPLES {
            self.examples.push(example);
        }
    }

    /// Each example with a count, so that the counts add up.
    pub fn counted(&self) -> impl Iterator<Item = (&T, u64)> {
        let unlisted = self.count - self.examples.len() as u64;
        self.examples
            .iter()
            .enumerate()
            .map(move |(index, example)| (example, if index == 0 { 1 + unlisted } else { 1 }))
    }
}

/// What happened to one handle.
#[derive(Clone)]
pub struct HandleHistory {
    pub issuer: u32,
    pub issued: RequestRef,
    pub shown: Option<String>,
    pub uses: Vec<HandleUse>,
    pub ended_ns: Option<Nanos>,
    pub logged: Option<(RequestRef, Arc<str>)>,
}

impl HandleHistory {
    pub fn accepted(&self) -> impl Iterator<Item = &HandleUse> + Clone {
        self.uses.iter().filter(|used| used.accepted)
    }

    /// The evidence of its being issued.
    pub fn issuance(&self) -> String {
        self.shown.as_ref().map_or("was issued the handle".into(), |handle| {
            format!("was issued the handle {handle}")
        })
    }

    /// Whether it worked for another user or after its end, so that a rule may report it.
    fn is_suspicious(&self) -> bool {
        let is_odd = |used: &HandleUse| {
            used.by.user != self.issued.user
                || self.ended_ns.is_some_and(|at_ns| at_ns < used.by.at_ns)
        };
        self.accepted().any(is_odd)
    }
}

/// Upstream calls that are alike in everything that a rule asks.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct UpstreamKey {
    pub tool: Option<Arc<str>>,
    pub host: Arc<str>,
    pub user: Option<Arc<str>>,
    pub credential: Credential,
    /// The call carries data that its request brought.
    pub data_agrees: bool,
    /// The request succeeded, and no call carried its user's own credential.
    pub is_own_credential_unused: bool,
    pub uses_per_request: u32,
}

/// The detector's facts, grouped as the rules read them.
#[derive(Clone, Default)]
pub struct Facts {
    pub exposures: Exposures,
    /// By user.
    pub tenants: FxHashMap<Arc<str>, Tenant>,
    /// By the reader's tool.
    pub crossings: BTreeMap<(Arc<str>, Sink), Vec<Crossing>>,
    /// The ids of values that crossed, and then turned out to be public.
    pub public: FxHashSet<u64>,
    pub overwrites: BTreeMap<Arc<PlaceRef>, Tally<Overwrite>>,
    /// A request of each user whose data a collection has gathered.
    pub gathered: BTreeMap<Arc<PlaceRef>, Tally<RequestRef>>,
    /// Tools whose answer to the same call depends on who asks.
    pub personal_tools: BTreeSet<Arc<str>>,
    /// Replies on the wrong connection: the request that got each, and the one that it was meant for.
    pub strays: Tally<(RequestRef, RequestRef)>,
    pub upstream: BTreeMap<UpstreamKey, Tally<Option<RequestRef>>>,
    pub issuers: BTreeMap<u32, Issuer>,
    pub histories: BTreeMap<u64, HandleHistory>,
    /// By log.
    pub logged_credentials: BTreeMap<Arc<str>, Tally<RequestRef>>,
    pub dropped: BTreeMap<Dropped, u64>,
}

/// The entry for `key`, unless it is new and the map is full.
fn within<K: Ord, V: Default>(map: &mut BTreeMap<K, V>, key: K, limit: usize) -> Option<&mut V> {
    (map.len() < limit || map.contains_key(&key)).then(|| map.entry(key).or_default())
}

/// Whether a leak could be reported from this fact.
fn may_show_leak(fact: &Fact) -> bool {
    match fact {
        Fact::Exposure(_)
        | Fact::Crossing(_)
        | Fact::Overwrite(_)
        | Fact::Stray { .. }
        | Fact::Personal { .. } => true,
        Fact::Upstream(call) => has_foreign_credential(call),
        _ => false,
    }
}

fn has_foreign_credential(call: &UpstreamCall) -> bool {
    match (&call.credential, &call.by) {
        (Credential::Of { user, .. }, Some(by)) => *user != by.user,
        _ => false,
    }
}

impl Facts {
    pub fn apply(&mut self, fact: Fact) {
        let kind = if may_show_leak(&fact) { Dropped::Facts } else { Dropped::BackgroundFacts };
        if self.keep(fact).is_none() {
            debug!(?kind, "fact dropped: its table is full, or its handle is forgotten");
            self.count_dropped(kind, 1);
        }
    }

    /// Whether two users share a tenant. `None` if that is not known.
    pub fn are_teammates(&self, one: &str, other: &str) -> Option<bool> {
        let (one, other) = (self.tenants.get(one)?, self.tenants.get(other)?);
        // A tenant that is claimed has another name than the same one when it is learnt.
        (one.is_learnt() == other.is_learnt()).then(|| one.name == other.name)
    }

    fn count_dropped(&mut self, kind: Dropped, count: u64) {
        let total = self.dropped.entry(kind).or_default();
        *total = total.saturating_add(count);
    }

    /// Returns `None` if the fact could not be kept.
    fn keep(&mut self, fact: Fact) -> Option<()> {
        match fact {
            Fact::Exposure(exposure) => self.exposures.add(*exposure)?,
            Fact::Withdrawn { exposure } => _ = self.exposures.withdraw(exposure),
            Fact::Tenant { user, tenant } => {
                self.tenants.remove(&user);
                if let Some(tenant) = tenant {
                    (self.tenants.len() < MAX_TENANT_USERS)
                        .then(|| self.tenants.insert(user, tenant))?;
                }
            }
            Fact::Crossing(crossing) => self.add_crossing(*crossing)?,
            Fact::Public { value } => {
                _ = (self.public.len() < MAX_PUBLIC).then(|| self.public.insert(value))?
            }
            Fact::Overwrite(overwrite) => {
                within(&mut self.overwrites, overwrite.place.clone(), MAX_KEYS)?.add(*overwrite)
            }
            Fact::Gathers { place, example } => {
                within(&mut self.gathered, place, MAX_KEYS)?.add(example)
            }
            Fact::Personal { tool } => {
                _ = (self.personal_tools.len() < MAX_KEYS)
                    .then(|| self.personal_tools.insert(tool))?
            }
            Fact::Stray { sent_to, meant_for } => self.strays.add((sent_to, meant_for)),
            Fact::Upstream(call) => {
                // Thousands of users' ordinary calls must leave room for a wrong one.
                let limit = if has_foreign_credential(&call) { 2 * MAX_KEYS } else { MAX_KEYS };
                let UpstreamCall {
                    by,
                    host,
                    credential,
                    data_agrees,
                    is_own_credential_unused,
                    uses_per_request,
                } = *call;
                let (tool, user) = by.as_ref().map(|by| (by.tool.clone(), by.user.clone())).unzip();
                let key = UpstreamKey {
                    tool,
                    host,
                    user,
                    credential,
                    data_agrees,
                    is_own_credential_unused,
                    uses_per_request,
                };
                within(&mut self.upstream, key, limit)?.add(by);
            }
            Fact::Issuer(issuer) => {
                _ = (issuer.id < MAX_KEYS as u32)
                    .then(|| self.issuers.insert(issuer.id, *issuer))?
            }
            Fact::Handle { id, issuer, by, shown } => {
                self.make_room_for_history();
                self.histories.insert(
                    id,
                    HandleHistory {
                        issuer,
                        issued: by,
                        shown,
                        uses: Vec::new(),
                        ended_ns: None,
                        logged: None,
                    },
                );
            }
            Fact::Use(used) => {
                let HandleHistory { uses, issued, .. } = self.histories.get_mut(&used.handle)?;
                // What a login has issued belongs to the first user who comes with it.
                if &*issued.user == ANONYMOUS {
                    issued.user = used.by.user.clone();
                }
                if uses.len() == MAX_USES {
                    // The order of the first steps matters, and so does the latest use.
                    let repeats = |index: &usize| {
                        uses[..*index].iter().any(|earlier| {
                            earlier.by.tool == uses[*index].by.tool
                                && earlier.by.user == uses[*index].by.user
                                && earlier.accepted == uses[*index].accepted
                        })
                    };
                    uses.remove((1..MAX_USES).find(repeats).unwrap_or(MAX_USES / 2));
                }
                uses.push(used);
            }
            Fact::Ended { handle, at_ns } => {
                self.histories.get_mut(&handle)?.ended_ns = Some(at_ns)
            }
            Fact::Logged { handle: Some(handle), by, log } => {
                self.histories.get_mut(&handle)?.logged = Some((by, log))
            }
            Fact::Logged { handle: None, by, log } => {
                within(&mut self.logged_credentials, log, MAX_EXAMPLES)?.add(by)
            }
            Fact::Dropped { table, count } => self.count_dropped(table, count),
            Fact::Added { .. } | Fact::SampledOut { .. } | Fact::Unknown => {}
        }
        Some(())
    }

    /// A full group drops the crossing with the weakest evidence, and keeps that one's count.
    fn add_crossing(&mut self, mut crossing: Crossing) -> Option<()> {
        let group = within(
            &mut self.crossings,
            (crossing.reader.tool.clone(), crossing.sink),
            MAX_CROSSING_GROUPS,
        )?;
        if group.len() == MAX_CROSSINGS_PER_GROUP {
            let weight = |known: &Crossing| {
                let basis =
                    known.holders.iter().map(|holder| holder.basis).max().unwrap_or(Basis::Initial);
                (!self.public.contains(&known.value), known.misrouted.is_some(), basis, known.class)
            };
            let weakest = (0..group.len()).min_by_key(|&index| weight(&group[index]))?;
            let gone = group.remove(weakest);
            crossing.count = crossing.count.saturating_add(if gone.class == crossing.class {
                gone.count
            } else {
                0
            });
        }
        group.push(crossing);
        Some(())
    }

    fn make_room_for_history(&mut self) {
        if self.histories.len() >= MAX_HISTORIES {
            let ordinary = self
                .histories
                .iter()
                .take(EVICTION_CANDIDATES)
                .find(|(_, history)| !history.is_suspicious());
            let oldest =
                ordinary.or(self.histories.iter().nth(EVICTION_CANDIDATES)).map(|(id, _)| *id);
            if let Some(id) = oldest {
                self.histories.remove(&id);
            }
            self.count_dropped(Dropped::HandleHistories, 1);
        }
    }
}
