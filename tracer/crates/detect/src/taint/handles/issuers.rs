//! What is learnt about each kind of handle: its pattern, its store, and whether Math.random made it.

use super::{
    patterns::{SAMPLES, Sample, pattern_of},
    stages::Stages,
};
use crate::taint::draws::{Draws, best_match};
use rustc_hash::{FxBuildHasher, FxHashMap};
use skillspy_event::{
    Nanos,
    facts::{Carrier, Drawn, Fact, Issuer, PlaceRef, RequestRef},
};
use skillspy_observation::PolledPlace;
use std::{collections::BTreeSet, hash::BuildHasher, sync::Arc};

const MAX_ISSUERS: usize = 4096;
const MAX_TOOLS: usize = 64;
const MAX_REGULARITY: i32 = 16;
/// Chance alone gathers this much in about one of a trillion tries.
const CONVINCING_BITS: f64 = 40.0;
const BITS_LOST_PER_MISS: f64 = 4.0;
/// After this many tests in vain, an issuer's handles are tested only now and then.
const EAGER_TESTS: u32 = 24;
const TEST_INTERVAL_NS: Nanos = 1_000_000_000;
const REPORT_INTERVAL_NS: Nanos = 1_000_000_000;
/// A change that a timer made could be put down to a tool once.
const CONVINCING_CHANGES: u32 = 2;

pub struct Kind {
    pub issuer: Issuer,
    reported: Option<(Nanos, Issuer)>,
    has_weak_store: bool,
    samples: Vec<Sample>,
    /// Goes up each time that the latest handles show a pattern, and down when they do not.
    regularity: i32,
    /// By the stack of the call.
    evidence: FxHashMap<u32, f64>,
    tests: u32,
    next_test_ns: Nanos,
    /// How often two polls enclosed a change and only this tool's call.
    changes: FxHashMap<Arc<str>, u32>,
    pub stages: Stages,
}

#[derive(Default)]
pub struct Issuers {
    kinds: Vec<Kind>,
    index: FxHashMap<(Arc<str>, Carrier, bool, u64), u32>,
}

impl Issuers {
    /// A field's name may itself be data, so it only tells issuers apart.
    pub fn find(
        &mut self,
        party: &RequestRef,
        carrier: Carrier,
        adopts: bool,
        field: &str,
    ) -> Option<&mut Kind> {
        let key = (party.tool.clone(), carrier, adopts, FxBuildHasher.hash_one(field));
        if !self.index.contains_key(&key) && self.kinds.len() < MAX_ISSUERS {
            let id = self.kinds.len() as u32;
            let (accepted_by, changed_by, samples, evidence, changes, stages) = Default::default();
            let issuer = Issuer {
                id,
                carrier,
                first: party.clone(),
                accepted: None,
                issued: 0,
                accepted_by,
                is_session: carrier == Carrier::Transport || adopts,
                adopts,
                store: None,
                is_remembered: false,
                pattern: None,
                drawn: None,
                changed_by,
            };
            self.kinds.push(Kind {
                issuer,
                reported: None,
                has_weak_store: false,
                samples,
                regularity: 0,
                evidence,
                tests: 0,
                next_test_ns: 0,
                changes,
                stages,
            });
            self.index.insert(key.clone(), id);
        }
        self.get(*self.index.get(&key)?)
    }

    pub fn get(&mut self, id: u32) -> Option<&mut Kind> {
        self.kinds.get_mut(id as usize)
    }

    pub fn is_confirmed(&self, id: u32) -> bool {
        self.kinds.get(id as usize).is_some_and(Kind::is_confirmed)
    }

    pub fn store_of(&self, id: u32) -> Option<&Arc<PlaceRef>> {
        self.kinds.get(id as usize)?.issuer.store.as_ref()
    }

    pub fn report(&mut self, now_ns: Nanos, facts: &mut Vec<Fact>) {
        for kind in self.kinds.iter_mut().filter(|kind| kind.is_confirmed()) {
            let enclosed = kind
                .changes
                .iter()
                .filter(|(_, count)| **count >= CONVINCING_CHANGES)
                .map(|(tool, _)| tool);
            let changers: BTreeSet<&Arc<str>> =
                enclosed.chain(kind.stages.changing_steps()).collect();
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

impl Kind {
    /// An id in a reply is a handle only if such ids come back.
    pub fn is_confirmed(&self) -> bool {
        self.issuer.accepted.is_some()
            || self.issuer.carrier != Carrier::Reply
            || self.issuer.adopts
    }

    pub fn on_issue(&mut self, text: &str, user: &str, unix_ms: u64) {
        self.issuer.issued += 1;
        if self.samples.len() == SAMPLES {
            self.samples.remove(0);
        }
        self.samples.push(Sample { text: text.replace(user, ""), unix_ms });
        // Short random ids now and then fall close together, and a counter always does.
        let pattern = pattern_of(&self.samples);
        if self.samples.len() == SAMPLES {
            self.regularity = (self.regularity + if pattern.is_some() { 1 } else { -1 })
                .clamp(-MAX_REGULARITY, MAX_REGULARITY);
        }
        self.issuer.pattern = pattern.or(self.issuer.pattern).filter(|_| self.regularity > 0);
    }

    /// The first to gain the handles as keys is their store, unless it only hangs on another's entries.
    pub fn offer_store(&mut self, site: &PolledPlace) {
        if self.issuer.store.is_none() || (self.has_weak_store && !site.is_weak) {
            (self.issuer.store, self.has_weak_store) = (Some(site.spot.clone()), site.is_weak);
        }
    }

    pub fn on_accepted(&mut self, party: &RequestRef) {
        self.issuer.accepted.get_or_insert_with(|| party.clone());
        if !self.issuer.accepted_by.contains(&party.tool)
            && self.issuer.accepted_by.len() < MAX_TOOLS
        {
            self.issuer.accepted_by.push(party.tool.clone());
        }
    }

    pub fn on_change(&mut self, tool: &Arc<str>) {
        if self.changes.len() < MAX_TOOLS {
            let count = self.changes.entry(tool.clone()).or_default();
            *count = count.saturating_add(1);
        }
    }

    /// Looks for the numbers that were drawn from `from_ns` until `party` was given `text`.
    pub fn test_draws(&mut self, text: &str, party: &RequestRef, from_ns: Nanos, draws: &Draws) {
        if self.issuer.drawn.is_some() || party.at_ns < self.next_test_ns {
            return;
        }
        let draws = draws.between(from_ns, party.at_ns);
        if draws.is_empty() {
            return;
        }
        self.tests += 1;
        if self.tests > EAGER_TESTS {
            self.next_test_ns = party.at_ns + TEST_INTERVAL_NS;
        }
        let found = best_match(text, &draws);
        self.evidence.retain(|stack, bits| {
            let is_missed = found.as_ref().is_none_or(|found| found.draw.stack != *stack);
            *bits -= if is_missed { BITS_LOST_PER_MISS } else { 0.0 };
            !is_missed || *bits > 0.0
        });
        let Some(found) = found else { return };
        let bits = self.evidence.entry(found.draw.stack).or_default();
        *bits += found.worth;
        if *bits >= CONVINCING_BITS {
            let party = party.at(found.draw.at_ns, Some(found.draw.stack));
            self.issuer.drawn =
                Some(Drawn { party, form: found.form.into(), bits: found.bits as u32 });
        }
    }
}
