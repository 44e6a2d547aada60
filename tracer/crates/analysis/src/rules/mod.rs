//! The rules: pure functions from the model and the policy to findings. `docs/rules.md` explains each.
//!
//! To add a rule, write a file with a `RULE` in it, and name that file in the list below.

mod blame;
mod finding;
mod growing;
mod growth;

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
    is_named_by_credential,
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, btree_map::Entry},
};
use tracing::debug;

/// Declares each rule's module and lists its `RULE`. `cargo fmt` does not look inside a macro, so these
/// files are formatted by naming them: `rustfmt --edition 2024 FILE`.
macro_rules! rules {
    ($($module:ident,)*) => {
        $(mod $module;)*

        /// Every rule, in the order in which reports list them.
        pub static RULES: [&Rule; [$(stringify!($module)),*].len()] = [$(&$module::RULE),*];
    };
}

rules! {
    race,
    skipped_step,
    random_id,
    fixation,
    stale_value,
    session_store,
    shared_cache,
    accumulator,
    foreign_handle,
    logged_handle,
    undying_handle,
    wrong_connection,
    wrong_credential,
}

/// One kind of fault, and the function that looks for it.
pub struct Rule {
    /// Config files and scripts name the rule by this, so it never changes.
    pub id: &'static str,
    pub name: &'static str,
    /// One sentence of advice, shown with each finding.
    pub fix: &'static str,
    /// Returns a finding for each occurrence. Those at one place are merged afterwards.
    check: fn(&RuleContext) -> Vec<Finding>,
}

/// All that a rule may look at.
struct RuleContext<'a> {
    model: &'a Model,
    policy: &'a Policy,
    users: FxHashMap<&'a str, &'a UserRow>,
    blame: Blame<'a>,
    growth: Vec<growth::Growth<'a>>,
}

impl<'a> RuleContext<'a> {
    /// The handles that the server made for one user. Ids from a shared catalogue are left out.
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

    /// If two users may be one person: the highest severity of a finding between them, and the reason.
    fn severity_cap(&self, one: &str, other: &str) -> Option<(Severity, &'static str)> {
        let one = self.users.get(one)?;
        let other = self.users.get(other)?;
        if one.is_channel() || other.is_channel() {
            return Some((
                Severity::Medium,
                "the users are known only by session or connection, and may be one person",
            ));
        }
        let is_token = |user: &UserRow| is_named_by_credential(&user.user);
        let never_overlapped = one.last_ns < other.first_ns || other.last_ns < one.first_ns;
        (is_token(one) && is_token(other) && never_overlapped).then_some((
            Severity::Low,
            "the two tokens were never in use together, so one may be a refresh of the other",
        ))
    }

    /// Lowers or drops a finding that holds only if two users are different people.
    fn allow_for_same_person(&self, mut finding: Finding) -> Option<Finding> {
        let Some((one, other)) = &finding.rests_on else { return Some(finding) };
        let rule = finding.rule.id;
        let request = finding.first_request();
        if [&**one, &**other].contains(&ANONYMOUS) {
            debug!(rule, request, "finding dropped: an anonymous caller may be either user");
            return None;
        }
        if let Some((cap, reason)) = self.severity_cap(one, other)
            && finding.severity > cap
        {
            debug!(rule, request, from = ?finding.severity, to = ?cap, "finding capped: {reason}");
            finding.severity = cap;
            finding.summary = format!("{}. But {reason}", finding.summary);
            finding.confidence = finding.confidence.min(Confidence::Observed);
        }
        Some(finding)
    }
}

/// Runs every rule. The most severe findings come first, and the silenced ones last.
pub fn findings(model: &Model, users: &[UserRow], policy: &Policy) -> Vec<Finding> {
    let context = RuleContext {
        model,
        policy,
        users: users.iter().map(|user| (&*user.user, user)).collect(),
        blame: Blame::of(&model.facts),
        growth: growth::find(model, users),
    };
    let mut merged = BTreeMap::new();
    for finding in RULES.iter().flat_map(|rule| (rule.check)(&context)) {
        let Some(mut finding) = context.allow_for_same_person(finding) else { continue };
        let requests =
            finding.examples.iter().flatten().filter_map(|evidence| evidence.by.as_ref());
        finding
            .processes
            .extend(requests.filter_map(|by| Some(model.requests.get(by.request)?.process)));
        match merged.entry(finding.key()) {
            Entry::Vacant(entry) => _ = entry.insert(finding),
            Entry::Occupied(mut entry) => entry.get_mut().absorb(finding),
        }
    }
    let mut findings: Vec<Finding> = merged.into_values().collect();
    for finding in &mut findings {
        policy.adjust(finding);
    }
    findings.sort_by_key(|finding| {
        (finding.silenced.is_some(), Reverse((finding.severity, finding.confidence)))
    });
    findings
}
