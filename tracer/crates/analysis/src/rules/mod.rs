//! The rules: pure functions from the model and the config to findings. `docs/rules.md` explains each.

mod accumulator;
mod blame;
mod finding;
mod fixation;
mod foreign_handle;
mod growth;
mod logged_handle;
mod race;
mod random_id;
mod session_store;
mod shared_cache;
mod skipped_step;
mod stale_value;
mod undying_handle;
mod wrong_connection;
mod wrong_credential;

pub use finding::{Confidence, Evidence, Finding, Handover, Severity};

use crate::{
    model::{Model, UserRow, facts::HandleHistory},
    policy::Policy,
};
use blame::Blame;
use rustc_hash::FxHashMap;
use skillspy_event::{
    ANONYMOUS,
    facts::{Carrier, Issuer},
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, btree_map::Entry},
};

pub struct Rule {
    pub id: &'static str,
    pub name: &'static str,
    pub fix: &'static str,
    check: fn(&RuleContext) -> Vec<Finding>,
}

pub static RULES: [&Rule; 13] = [
    &race::RULE,
    &skipped_step::RULE,
    &random_id::RULE,
    &fixation::RULE,
    &stale_value::RULE,
    &session_store::RULE,
    &shared_cache::RULE,
    &accumulator::RULE,
    &foreign_handle::RULE,
    &logged_handle::RULE,
    &undying_handle::RULE,
    &wrong_connection::RULE,
    &wrong_credential::RULE,
];

/// All that a rule may look at.
struct RuleContext<'a> {
    model: &'a Model,
    policy: &'a Policy,
    users: FxHashMap<&'a str, &'a UserRow>,
    blame: Blame<'a>,
    growth: Vec<growth::Growth<'a>>,
}

impl<'a> RuleContext<'a> {
    /// The handles that the server made for one user, unlike ids out of a catalogue.
    fn handles(&self) -> impl Iterator<Item = (&'a Issuer, &'a HandleHistory)> + use<'a> {
        let facts = &self.model.facts;
        let all = facts
            .histories
            .values()
            .filter_map(|history| Some((facts.issuers.get(&history.issuer)?, history)));
        all.filter(|(issuer, _)| {
            issuer.carrier != Carrier::Reply
                || issuer.store.is_some()
                || issuer.is_remembered
                || issuer.drawn.is_some()
                || issuer.is_session
        })
    }

    /// The most that a finding can weigh if it rests on two users being different people, and why.
    fn doubt(&self, one: &str, other: &str) -> Option<(Severity, &'static str)> {
        let (one, other) = (self.users.get(one)?, self.users.get(other)?);
        let is_token = |user: &UserRow| skillspy_event::is_named_by_credential(&user.user);
        let took_turns = one.last_ns < other.first_ns || other.last_ns < one.first_ns;
        if one.is_channel() || other.is_channel() {
            return Some((
                Severity::Medium,
                "the users are known only by session or connection, and may be one person",
            ));
        }
        (is_token(one) && is_token(other) && took_turns).then_some((
            Severity::Low,
            "the two tokens were never in use together, so one may be a refresh of the other",
        ))
    }
}

/// The gravest first, and the silenced ones last.
pub fn findings(model: &Model, users: &[UserRow], policy: &Policy) -> Vec<Finding> {
    let (blame, growth) = (Blame::of(&model.facts), growth::find(model, users));
    let context = RuleContext {
        model,
        policy,
        users: users.iter().map(|user| (&*user.user, user)).collect(),
        blame,
        growth,
    };
    let mut merged = BTreeMap::new();
    for mut finding in RULES.iter().flat_map(|rule| (rule.check)(&context)) {
        // Whoever does not say who they are may be anyone.
        if finding
            .rests_on
            .as_ref()
            .is_some_and(|(one, other)| [&**one, &**other].contains(&ANONYMOUS))
        {
            continue;
        }
        let doubt = finding.rests_on.as_ref().and_then(|(one, other)| context.doubt(one, other));
        if let Some((limit, reason)) = doubt.filter(|(limit, _)| finding.severity > *limit) {
            (finding.severity, finding.summary) =
                (limit, format!("{}. But {reason}", finding.summary));
            finding.confidence = finding.confidence.min(Confidence::Observed);
        }
        let parties =
            finding.examples.iter().flatten().filter_map(|evidence| evidence.party.as_ref());
        finding
            .processes
            .extend(parties.filter_map(|party| Some(model.requests.get(party.request)?.process)));
        match merged.entry(finding.key()) {
            Entry::Vacant(place) => _ = place.insert(finding),
            Entry::Occupied(mut place) => place.get_mut().absorb(finding),
        }
    }
    let mut findings: Vec<Finding> = merged.into_values().collect();
    findings.iter_mut().for_each(|finding| policy.adjust(finding));
    findings.sort_by_key(|finding| {
        (finding.silenced.is_some(), Reverse((finding.severity, finding.confidence)))
    });
    findings
}
