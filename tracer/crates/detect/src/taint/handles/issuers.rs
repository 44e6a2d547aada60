//! What is learnt about each kind of handle: its pattern, its store, and whether Math.random made it.

use super::{
    patterns::{SAMPLES, Sample, pattern_of},
    stages::Stages,
};
use crate::taint::{
    draws::{Draws, best_match},
    waits::SECOND,
};
use rustc_hash::{FxBuildHasher, FxHashMap};
use skillspy_event::{
    Nanos,
    bounded::{BoundedMap, BoundedQueue},
    facts::{Carrier, Drawn, Fact, Issuer, PlaceRef, RequestRef},
};
use skillspy_observation::PolledPlace;
use std::{collections::BTreeSet, hash::BuildHasher, sync::Arc};

const MAX_ISSUERS: usize = 4096;
const MAX_TOOLS: usize = 64;
/// This many handles in a row overturn any earlier verdict on a pattern.
const MAX_REGULARITY: i32 = 16;
/// Math.random made the handles once its matches are worth this much. Chance alone gathers that in about
/// one of a trillion tries.
const MIN_RANDOM_BITS: f64 = 40.0;
/// Without this, rare chance matches would add up over a long trace.
const BITS_LOST_PER_MISS: f64 = 4.0;
/// A test is expensive, so after this many an issuer's handles are tested only now and then.
const EAGER_TESTS: u32 = 24;
const TEST_INTERVAL_NS: Nanos = SECOND;
/// An issuer's count changes with every handle, and this bounds what that adds to a recording.
const REPORT_INTERVAL_NS: Nanos = SECOND;
/// A tool changes the state behind a handle once it has been seen to this often. A single change may
/// have been a timer's.
const MIN_CHANGES: u32 = 2;

/// The handles that one tool issues in one field.
pub struct HandleKind {
    issuer: Issuer,
    reported: Option<(Nanos, Issuer)>,
    has_weak_store: bool,
    samples: BoundedQueue<Sample, SAMPLES>,
    /// Goes up each time that the latest handles show a pattern, and down when they do not.
    regularity: i32,
    /// What the matches are worth, by the stack of the Math.random call.
    random_bits: FxHashMap<u32, f64>,
    tests: u32,
    next_test_ns: Nanos,
    /// For each tool, how often its call was the only one between two polls that saw a change.
    changes: BoundedMap<Arc<str>, u32, MAX_TOOLS>,
    stages: Stages,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    tool: Arc<str>,
    carrier: Carrier,
    adopts: bool,
    /// A field's name may itself be data, so only its hash is kept.
    field: u64,
}

/// Every kind of handle. An issuer's id is its index.
#[derive(Default)]
pub struct Issuers {
    kinds: Vec<HandleKind>,
    ids: BoundedMap<Key, u32, MAX_ISSUERS>,
}

impl Issuers {
    /// `None` if the kind is new and has no room.
    pub fn find_or_add(
        &mut self,
        by: &RequestRef,
        carrier: Carrier,
        adopts: bool,
        field: &str,
    ) -> Option<&mut HandleKind> {
        let key =
            Key { tool: by.tool.clone(), carrier, adopts, field: FxBuildHasher.hash_one(field) };
        let id = *self.ids.try_get_or_insert_with(key, || {
            let id = self.kinds.len() as u32;
            self.kinds.push(HandleKind::new(id, by, carrier, adopts));
            id
        })?;
        self.get_mut(id)
    }

    pub fn get_mut(&mut self, id: u32) -> Option<&mut HandleKind> {
        self.kinds.get_mut(id as usize)
    }

    pub fn is_confirmed(&self, id: u32) -> bool {
        self.kinds.get(id as usize).is_some_and(HandleKind::is_confirmed)
    }

    pub fn store_of(&self, id: u32) -> Option<&Arc<PlaceRef>> {
        self.kinds.get(id as usize)?.issuer.store.as_ref()
    }

    /// Puts out the confirmed issuers that have changed.
    pub fn report(&mut self, now_ns: Nanos, facts: &mut Vec<Fact>) {
        for kind in self.kinds.iter_mut().filter(|kind| kind.is_confirmed()) {
            let seen_changing = kind
                .changes
                .iter()
                .filter(|(_, count)| **count >= MIN_CHANGES)
                .map(|(tool, _)| tool);
            let changers: BTreeSet<&Arc<str>> =
                seen_changing.chain(kind.stages.changing_steps()).collect();
            kind.issuer.changed_by = changers.into_iter().cloned().collect();
            let is_due = |(at_ns, known): &(Nanos, Issuer)| {
                now_ns.saturating_sub(*at_ns) >= REPORT_INTERVAL_NS && *known != kind.issuer
            };
            if kind.reported.as_ref().is_none_or(is_due) {
                kind.reported = Some((now_ns, kind.issuer.clone()));
                facts.push(Fact::Issuer(Box::new(kind.issuer.clone())));
            }
        }
    }
}

impl HandleKind {
    fn new(id: u32, first: &RequestRef, carrier: Carrier, adopts: bool) -> Self {
        let issuer = Issuer {
            id,
            carrier,
            first: first.clone(),
            accepted: None,
            issued: 0,
            accepted_by: Vec::new(),
            is_session: carrier == Carrier::Transport || adopts,
            adopts,
            store: None,
            is_remembered: false,
            pattern: None,
            drawn: None,
            changed_by: Vec::new(),
        };
        Self {
            issuer,
            reported: None,
            has_weak_store: false,
            samples: BoundedQueue::default(),
            regularity: 0,
            random_bits: FxHashMap::default(),
            tests: 0,
            next_test_ns: 0,
            changes: BoundedMap::default(),
            stages: Stages::default(),
        }
    }

    pub fn id(&self) -> u32 {
        self.issuer.id
    }

    pub fn carrier(&self) -> Carrier {
        self.issuer.carrier
    }

    /// An id in a reply is a handle only if such ids come back.
    fn is_confirmed(&self) -> bool {
        self.issuer.accepted.is_some()
            || self.issuer.carrier != Carrier::Reply
            || self.issuer.adopts
    }

    pub fn count_issued(&mut self) {
        self.issuer.issued += 1;
    }

    /// Counts a handle, and looks for a pattern in the latest ones.
    pub fn on_issue(&mut self, text: &str, user: &str, unix_ms: u64) {
        self.count_issued();
        self.samples.push(Sample { text: text.replace(user, ""), unix_ms });
        // Short random ids now and then fall close together, and a counter always does.
        let pattern = pattern_of(self.samples.make_contiguous());
        if self.samples.is_full() {
            let step = if pattern.is_some() { 1 } else { -1 };
            self.regularity = (self.regularity + step).clamp(-MAX_REGULARITY, MAX_REGULARITY);
        }
        self.issuer.pattern =
            if self.regularity > 0 { pattern.or(self.issuer.pattern) } else { None };
    }

    /// One of its handles has come back in a field that is named like a session.
    pub fn note_session(&mut self) {
        self.issuer.is_session = true;
    }

    pub fn note_remembered(&mut self) {
        self.issuer.is_remembered = true;
    }

    pub fn note_stage(&mut self, place: u64, steps: &[&Arc<str>], traits: u128) {
        self.stages.add(place, steps, traits);
    }

    /// The first place to gain the handles as keys is their store. A WeakMap gives way to any other, since
    /// it only adds to objects that are kept elsewhere.
    pub fn offer_store(&mut self, place: &PolledPlace) {
        if self.issuer.store.is_none() || (self.has_weak_store && !place.is_weak) {
            self.issuer.store = Some(place.reference.clone());
            self.has_weak_store = place.is_weak;
        }
    }

    /// A place has gained a client's id as a key.
    pub fn note_adopting_store(&mut self, place: &PolledPlace) {
        self.issuer.store.get_or_insert_with(|| place.reference.clone());
    }

    /// The transport's own entry for a session changes with every call, whatever the tool does.
    pub fn could_be_transports_entry(&self, place: &PolledPlace) -> bool {
        self.issuer.carrier == Carrier::Transport
            && self.issuer.store.as_ref().is_none_or(|store| *store == place.reference)
    }

    pub fn on_accepted(&mut self, by: &RequestRef) {
        self.issuer.accepted.get_or_insert_with(|| by.clone());
        let tools = &mut self.issuer.accepted_by;
        if !tools.contains(&by.tool) && tools.len() < MAX_TOOLS {
            tools.push(by.tool.clone());
        }
    }

    pub fn on_change(&mut self, tool: &Arc<str>) {
        if !self.changes.is_full() {
            let count = self.changes.get_or_insert_with(tool.clone(), || 0);
            *count = count.saturating_add(1);
        }
    }

    /// Looks in `text` for the numbers that were drawn from `from_ns` until it was `issued`.
    pub fn test_draws(&mut self, text: &str, issued: &RequestRef, from_ns: Nanos, draws: &Draws) {
        if self.issuer.drawn.is_some() || issued.at_ns < self.next_test_ns {
            return;
        }
        let draws = draws.between(from_ns, issued.at_ns);
        if draws.is_empty() {
            return;
        }
        self.tests += 1;
        if self.tests > EAGER_TESTS {
            self.next_test_ns = issued.at_ns + TEST_INTERVAL_NS;
        }
        let found = best_match(text, &draws);
        self.random_bits.retain(|stack, bits| {
            if found.as_ref().is_some_and(|found| found.draw.stack == *stack) {
                return true;
            }
            *bits -= BITS_LOST_PER_MISS;
            *bits > 0.0
        });
        let Some(found) = found else { return };
        let bits = self.random_bits.entry(found.draw.stack).or_default();
        *bits += found.worth;
        if *bits >= MIN_RANDOM_BITS {
            let by = issued.at(found.draw.at_ns, Some(found.draw.stack));
            self.issuer.drawn =
                Some(Drawn { by, form: found.form.into(), bits: found.bits as u32 });
        }
    }
}
