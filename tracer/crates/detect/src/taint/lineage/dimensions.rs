//! Learns which slots are scopes: those whose value follows from who asks.
//!
//! Scopes that agree, such as a column and a part of a key that both hold the tenant, form a *dimension*.

use super::{
    origins::HashedSlot,
    outbound::{Naming, Position},
    terms::Term,
};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{bounded::BoundedMap, facts::RequestRef};
use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

const MAX_SLOTS: usize = 1 << 11;
const MAX_TALLIES: usize = 1 << 16;
const MAX_TOOLS: usize = 16;
const VALUES_PER_TALLY: usize = 4;
/// With fewer calls of one user, any slot looks steady.
const MIN_LINKS: u32 = 3;
/// A user's most frequent value is no chance only after this many calls.
const MIN_LINKS_UNDER_RACE: u32 = 30;
/// The share of a user's calls that must carry their usual value. Wrong links and faults are the rest.
const MIN_AGREEMENT: f64 = 0.7;
/// A frequent race hides its own slot. That still matches a known dimension this many standard
/// deviations above chance.
const MIN_LEAN: f64 = 4.0;

/// The values that one user's calls had in one slot. Only the most frequent are counted.
#[derive(Default)]
struct Tally {
    calls: u32,
    values: [(Term, u32); VALUES_PER_TALLY],
}

/// One user's calls with one slot.
#[derive(Default)]
struct Usage {
    all: Tally,
    /// Those of requests that no other user's overlapped, which no race can have touched.
    alone: Tally,
}

struct SlotHistory {
    position: Position,
    naming: Naming,
    has_small_values: bool,
    from_arguments: u32,
    /// The last user and value of each tool's calls.
    by_tool: BoundedMap<Arc<str>, (Arc<str>, Term), MAX_TOOLS>,
    /// Two users have differed in one tool. Otherwise the value may only follow each user's favourite tool.
    differs_within_tool: bool,
}

type Tallies<'a> = Vec<(&'a Arc<str>, &'a Tally)>;

/// The value that each user has in some scopes.
pub struct Dimension {
    usual: FxHashMap<Arc<str>, Term>,
    /// One user for each value.
    holders: FxHashMap<Term, Arc<str>>,
    naming: Naming,
    is_host: bool,
}

#[derive(Default)]
pub struct Dimensions {
    slots: BoundedMap<u64, SlotHistory, MAX_SLOTS>,
    tallies: BoundedMap<(u64, Arc<str>), Usage, MAX_TALLIES>,
    has_news: bool,

    learnt: Vec<Dimension>,
    by_slot: FxHashMap<u64, usize>,
    /// The slots whose value is steady for each user, also where all users have the same.
    steady: FxHashSet<u64>,
    /// The slots and values that the calls of several users have had.
    common: FxHashSet<(u64, Term)>,
    /// The index of the dimension that stands for tenants.
    tenants: Option<usize>,
}

impl Tally {
    fn add(&mut self, value: Term) {
        self.calls = self.calls.saturating_add(1);
        let index = self.values.iter().position(|known| known.0 == value);
        let count = index.map_or(0, |index| self.values[index].1).saturating_add(1);
        self.values[index.unwrap_or(VALUES_PER_TALLY - 1)] = (value, count);
        self.values.sort_by_key(|known| Reverse(known.1));
    }

    fn is_steady(&self) -> bool {
        f64::from(self.values[0].1) >= MIN_AGREEMENT * f64::from(self.calls)
    }

    fn count(&self, value: Term) -> u32 {
        self.values.iter().find(|known| known.0 == value).map_or(0, |known| known.1)
    }

    fn seen(&self) -> impl Iterator<Item = Term> {
        self.values.iter().filter(|known| known.1 > 0).map(|known| known.0)
    }
}

impl SlotHistory {
    /// Each user's usual value, if the slot is steady.
    fn usual(&self, tallies: &Tallies) -> Option<BTreeMap<Arc<str>, Term>> {
        let is_credential = self.position == Position::Credential;
        let min_links = if is_credential || self.naming == Naming::Tenant { 1 } else { MIN_LINKS };
        let (mut usual, mut agreeing, mut calls, mut users) = (BTreeMap::new(), 0.0, 0.0, 0.0);
        for (user, tally) in tallies.iter().filter(|(_, tally)| tally.calls >= min_links) {
            let (value, count) = tally.values[0];
            calls += f64::from(tally.calls);
            agreeing += f64::from(count);
            users += 1.0;
            if tally.is_steady() {
                usual.insert(Arc::clone(user), value);
            }
        }
        // A signature is new in each call, which shows only when someone calls again.
        let may_be_signature = is_credential && agreeing <= users;
        (!usual.is_empty() && agreeing >= MIN_AGREEMENT * calls && !may_be_signature)
            .then_some(usual)
    }
}

impl Dimension {
    pub fn usual(&self, user: &str) -> Option<Term> {
        self.usual.get(user).copied()
    }

    pub fn holder(&self, value: Term) -> Option<&Arc<str>> {
        self.holders.get(&value)
    }

    pub fn users(&self) -> impl Iterator<Item = (&Arc<str>, &Term)> {
        self.usual.iter()
    }

    fn agrees_with(&self, usual: &BTreeMap<Arc<str>, Term>, slot: &SlotHistory) -> bool {
        let mut shared = FxHashSet::default();
        for (user, value) in usual {
            match self.usual(user) {
                Some(known) if known != *value => return false,
                known => shared.extend(known),
            }
        }
        // One small number that both have may be chance.
        let is_named_alike = slot.naming > Naming::Other && slot.naming == self.naming;
        shared.len() > usize::from(slot.has_small_values && !is_named_alike)
    }

    /// Whether a slot that is not steady by itself holds this dimension's values all the same.
    fn explains(&self, slot: &SlotHistory, tallies: &Tallies) -> bool {
        let tallies =
            || tallies.iter().filter_map(|(user, tally)| Some((self.usual(user)?, *tally)));
        let mut seen = tallies().flat_map(|(_, tally)| tally.seen()).peekable();
        if seen.peek().is_none() || !seen.all(|value| self.holders.contains_key(&value)) {
            return false;
        }
        let calls: f64 = tallies().map(|(_, tally)| f64::from(tally.calls)).sum();
        let mut overall: FxHashMap<Term, f64> = FxHashMap::default();
        for (value, count) in tallies().flat_map(|(_, tally)| tally.values) {
            *overall.entry(value).or_default() += f64::from(count);
        }
        let (mut matched, mut expected) = (0.0, 0.0);
        for (usual, tally) in tallies() {
            matched += f64::from(tally.count(usual));
            expected += f64::from(tally.calls) * overall.get(&usual).unwrap_or(&0.0) / calls;
        }
        let deviation = (expected * (1.0 - expected / calls)).sqrt().max(1.0);
        let is_tenant_id = self.naming == Naming::Tenant
            && (slot.naming == Naming::Tenant || !slot.has_small_values);
        is_tenant_id || matched - expected >= MIN_LEAN * deviation
    }
}

impl Dimensions {
    /// Learns from one slot of a call that was made for this request.
    pub fn add(&mut self, slot: &HashedSlot, request: &RequestRef, is_alone: bool) {
        let RequestRef { user, tool, .. } = request;
        let history = self.slots.get_or_insert_with(slot.id, || SlotHistory {
            position: slot.position,
            naming: slot.naming,
            has_small_values: false,
            from_arguments: 0,
            by_tool: BoundedMap::default(),
            differs_within_tool: false,
        });
        if slot.is_argument {
            history.from_arguments = history.from_arguments.saturating_add(1);
            return;
        }
        history.has_small_values |= slot.is_small;
        if !history.differs_within_tool {
            let last = history.by_tool.get(tool);
            history.differs_within_tool =
                last.is_some_and(|last| last.0 != *user && last.1 != slot.value);
            history.by_tool.insert(tool.clone(), (user.clone(), slot.value));
        }
        let usage = self.tallies.get_or_insert_with((slot.id, user.clone()), Usage::default);
        usage.all.add(slot.value);
        if is_alone {
            usage.alone.add(slot.value);
        }
        self.has_news = true;
    }

    /// The dimension of a slot that is a scope, and whether it stands for tenants.
    pub fn of(&self, slot: u64) -> Option<(&Dimension, bool)> {
        let index = *self.by_slot.get(&slot)?;
        Some((&self.learnt[index], self.tenants == Some(index)))
    }

    pub fn tenants(&self) -> Option<&Dimension> {
        self.learnt.get(self.tenants?)
    }

    pub fn is_steady(&self, slot: u64) -> bool {
        self.steady.contains(&slot)
    }

    pub fn is_common(&self, slot: &HashedSlot) -> bool {
        self.common.contains(&(slot.id, slot.value))
    }

    /// How many tallies `learn` reads.
    pub fn size(&self) -> usize {
        self.tallies.len()
    }

    /// Works the dimensions out anew. Returns false if there was nothing to learn from.
    pub fn learn(&mut self) -> bool {
        if !std::mem::take(&mut self.has_news) {
            return false;
        }
        let Self { slots, tallies, learnt, by_slot, steady, .. } = self;
        let mut by_id: BTreeMap<u64, Tallies> = BTreeMap::new();
        for ((slot, user), Usage { all, alone }) in tallies.iter() {
            let tally = if all.is_steady() || alone.calls < MIN_LINKS { all } else { alone };
            by_id.entry(*slot).or_default().push((user, tally));
        }
        let calls = |tallies: &Tallies| {
            tallies.iter().map(|(_, tally)| u64::from(tally.calls)).sum::<u64>()
        };
        let mut candidates: Vec<(u64, &SlotHistory, Tallies)> = by_id
            .into_iter()
            .filter_map(|(id, tallies)| Some((id, slots.get(&id)?, tallies)))
            .filter(|(_, slot, tallies)| u64::from(slot.from_arguments) <= calls(tallies))
            .collect();
        candidates.sort_by_cached_key(|(_, slot, tallies)| Reverse((slot.naming, calls(tallies))));

        learnt.clear();
        by_slot.clear();
        steady.clear();
        for (id, slot, tallies) in &candidates {
            let Some(usual) = slot.usual(tallies) else { continue };
            steady.insert(*id);
            let varies = usual.values().any(|value| Some(value) != usual.values().next());
            // One value is a scope if its name says so. Others may never fetch, and only hit a cache.
            let is_scope = slot.naming == Naming::Tenant
                || (varies && (slot.differs_within_tool || slot.naming == Naming::User));
            let known = learnt.iter().position(|known| known.agrees_with(&usual, slot));
            let index = match known {
                Some(index) => index,
                None if is_scope => {
                    let (usual, holders) = Default::default();
                    let is_host = slot.position == Position::Host;
                    learnt.push(Dimension { usual, holders, naming: slot.naming, is_host });
                    learnt.len() - 1
                }
                None => continue,
            };
            for (user, value) in usual {
                learnt[index].holders.entry(value).or_insert_with(|| user.clone());
                learnt[index].usual.insert(user, value);
            }
            by_slot.insert(*id, index);
        }
        // Under load a race may hide the only slot that holds the tenant.
        for (id, slot, tallies) in &candidates {
            let is_hidden_tenant = slot.naming == Naming::Tenant && !by_slot.contains_key(id);
            if is_hidden_tenant && learnt.iter().all(|known| known.naming != Naming::Tenant) {
                let frequent =
                    tallies.iter().filter(|(_, tally)| tally.calls >= MIN_LINKS_UNDER_RACE);
                let usual: FxHashMap<_, _> =
                    frequent.map(|(user, tally)| (Arc::clone(user), tally.values[0].0)).collect();
                let holders = usual.iter().map(|(user, value)| (*value, user.clone())).collect();
                let guess = Dimension { usual, holders, naming: Naming::Other, is_host: false };
                if guess.explains(slot, tallies) {
                    learnt.push(Dimension { naming: Naming::Tenant, ..guess });
                }
            }
        }
        for (id, slot, tallies) in &candidates {
            if !by_slot.contains_key(id)
                && let Some(index) = learnt.iter().position(|known| known.explains(slot, tallies))
            {
                by_slot.insert(*id, index);
            }
        }

        // Once a slot is known to be a scope, a user's first call with a known value in it is no chance.
        for (id, _, tallies) in &candidates {
            let Some(dimension) = by_slot.get(id).map(|&index| &mut learnt[index]) else {
                continue;
            };
            for (user, tally) in tallies {
                let (value, count) = tally.values[0];
                if 2 * count > tally.calls && dimension.holders.contains_key(&value) {
                    dimension.usual.entry(Arc::clone(user)).or_insert(value);
                }
            }
        }

        let mut seen = FxHashSet::default();
        let values = tallies.iter().filter(|((slot, _), _)| by_slot.contains_key(slot));
        let values =
            values.flat_map(|((slot, _), usage)| usage.all.seen().map(|value| (*slot, value)));
        self.common = values.filter(|value| !seen.insert(*value)).collect();

        // Tenants are what is named so, or else the smallest groups that users form.
        let is_group = |dimension: &Dimension| {
            dimension.naming == Naming::Tenant
                || (!dimension.is_host && dimension.holders.len() < dimension.usual.len())
        };
        let groups = learnt.iter().enumerate().filter(|(_, dimension)| is_group(dimension));
        let rank = |dimension: &Dimension| {
            (dimension.naming == Naming::Tenant, dimension.holders.len(), dimension.usual.len())
        };
        self.tenants = groups.max_by_key(|(_, dimension)| rank(dimension)).map(|(index, _)| index);
        true
    }
}
