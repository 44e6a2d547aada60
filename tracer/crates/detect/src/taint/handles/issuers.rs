//! What is learnt about each kind of handle: its pattern, its store, and whether Math.random made it.

use super::{
    patterns::{SAMPLES, Sample, pattern_of},
    randomness::{Randomness, Specimen},
    stages::Stages,
};
use crate::taint::{draws::Draws, waits::SECOND};
use rustc_hash::FxBuildHasher;
use skillspy_event::{
    Nanos,
    bounded::{BoundedMap, BoundedQueue},
    facts::{Carrier, Fact, Issuer, PlaceRef, RequestRef},
    names::Name,
};
use skillspy_observation::PolledPlace;
use std::{collections::BTreeSet, hash::BuildHasher, sync::Arc};

const MAX_ISSUERS: usize = 4096;
const MAX_TOOLS: usize = 64;
/// This many handles in a row overturn any earlier verdict on a pattern.
const MAX_REGULARITY: i32 = 16;
/// An issuer's count changes with every handle, and this bounds what that adds to a recording.
const REPORT_INTERVAL_NS: Nanos = SECOND;
/// A tool changes the state behind a handle once it has been seen to this often. A single change may
/// have been a timer's.
const MIN_CHANGES: u32 = 2;

/// The handles that one tool issues in one field.
pub struct HandleKind {
    issuer: Issuer,
    making: Making,
    reported: Option<(Nanos, Issuer)>,
    has_weak_store: bool,
    samples: BoundedQueue<Sample, SAMPLES>,
    /// Goes up each time that the latest handles show a pattern, and down when they do not.
    regularity: i32,
    randomness: Randomness,
    /// Its field is named like a session or a secret.
    is_secret: bool,
    /// For each tool, how often its call was the only one between two polls that saw a change.
    changes: BoundedMap<Arc<str>, u32, MAX_TOOLS>,
    stages: Stages,
}

/// How the server comes by a kind of handle.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Making {
    Issued,
    /// A client chooses the id, and the server takes it on.
    Adopted,
    /// A client comes with a token that the server had at attach, and the server keeps state under it.
    Brought,
    /// It is the number of a row that no poll sees.
    Row,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    tool: Arc<str>,
    carrier: Carrier,
    making: Making,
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
        making: Making,
        field: &str,
    ) -> Option<&mut HandleKind> {
        let key =
            Key { tool: by.tool.clone(), carrier, making, field: FxBuildHasher.hash_one(field) };
        let id = *self.ids.try_get_or_insert_with(key, || {
            let id = self.kinds.len() as u32;
            self.kinds.push(HandleKind::new(id, by, carrier, making, Name::of(field)));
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
    fn new(id: u32, first: &RequestRef, carrier: Carrier, making: Making, field: Name) -> Self {
        let adopts = making == Making::Adopted;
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
            is_row: making == Making::Row,
            is_public: carrier == Carrier::Reply && field.is_public_id(),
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
            randomness: Randomness::default(),
            is_secret: field.is_secret() || field.is_session(),
            making,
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
            || self.making != Making::Issued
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
        // A token that a client brings is its credential, which no login is expected to replace.
        self.issuer.is_session |= self.making != Making::Brought;
        self.issuer.is_public = false;
        self.is_secret = true;
    }

    /// The server has told a second user one of its handles.
    pub fn note_listed(&mut self) {
        self.issuer.is_public |= self.issuer.carrier == Carrier::Reply && !self.is_secret;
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

    /// Looks in a handle for the numbers that were drawn while it was made.
    pub fn test_draws(&mut self, handle: &Specimen, draws: &mut Draws) {
        if self.issuer.drawn.is_none() {
            self.issuer.drawn = self.randomness.test(handle, draws);
        }
    }
}
