//! The rules: pure functions from the model and the policy to findings. `docs/rules.md` explains each.
//!
//! To add a rule, write a file with a `RULE` in it, and name that file in the list below.

mod blame;
mod exposed;
mod finding;
mod growing;
mod growth;
mod ids;
mod wrong_replies;

pub use finding::{Confidence, Evidence, Finding, Handover, Severity};
pub use wrong_replies::{Owner, WrongReplies, WrongReply};

use crate::{
    model::{Model, UserRow, facts::HandleHistory},
    policy::Policy,
    words,
};
use blame::Blame;
use rustc_hash::FxHashMap;
use skillspy_event::{
    ANONYMOUS,
    facts::{Carrier, Issuer, RequestRef},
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
    connection_state,
    unplaced_data,
}

impl Finding {
    pub(crate) fn is_race(&self) -> bool {
        self.rule.id == race::RULE.id
    }

    pub(crate) fn is_random_id(&self) -> bool {
        self.rule.id == random_id::RULE.id
    }

    /// Whether all that it reports is a collection's rise.
    pub fn is_growth(&self) -> bool {
        let steps = || self.examples.iter().flatten();
        self.handovers.is_empty()
            && self.state.is_some()
            && steps().next().is_some_and(|step| step.by.is_none())
    }

    pub(crate) fn is_unplaced_data(&self) -> bool {
        self.rule.id == unplaced_data::RULE.id
    }

    /// Whether users may do this on purpose. No one shares a credential, a reply, a session or a race so.
    pub(crate) fn may_be_sharing(&self) -> bool {
        let never_shared =
            [&wrong_credential::RULE, &wrong_connection::RULE, &race::RULE, &fixation::RULE];
        !self.handovers.is_empty() && never_shared.iter().all(|rule| rule.id != self.rule.id)
    }
}

impl Rule {
    /// Whether a config's entry for the rule with this id applies to it.
    pub(crate) fn answers_to(&self, id: &str) -> bool {
        // Data with no known place was reported as an accumulator's before it had a rule of its own.
        self.id == id || (self.id == unplaced_data::RULE.id && id == accumulator::RULE.id)
    }
}

/// One kind of fault, and the function that looks for it.
pub struct Rule {
    /// Config files and scripts name the rule by this, so it never changes.
    pub id: &'static str,
    pub name: &'static str,
    /// One sentence of advice, shown with each finding.
    pub fix: &'static str,
    /// The same for one finding, whose names take the place of `{place}` and `{tools}`.
    advice: &'static str,
    /// Returns a finding for each occurrence. Those at one place are merged afterwards.
    check: fn(&RuleContext) -> Vec<Finding>,
}

/// All that a rule may look at.
struct RuleContext<'a> {
    model: &'a Model,
    policy: &'a Policy,
    users: FxHashMap<&'a str, &'a UserRow>,
    exposures: Vec<exposed::Group<'a>>,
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
        let checked = self.model.checked.as_ref().filter(|_| self.model.header.is_client_view());
        all.filter(move |(issuer, history)| {
            issuer.carrier != Carrier::Reply
                || checked.is_some_and(|checked| checked.issuers.contains(&history.issued.tool))
                || issuer.store.is_some()
                || issuer.is_remembered
                || issuer.drawn.is_some()
                || issuer.is_session
        })
    }

    /// Adds a step that may have come after its request had ended. It then names only the user.
    fn seen_or_later(&self, mut finding: Finding, by: &RequestRef, what: &str) -> Finding {
        let reply = self.model.requests.get(by.request).and_then(|row| row.reply);
        let Some(reply) = reply.filter(|reply| reply.at_ns < by.at_ns) else {
            return finding.seen(by, what);
        };
        finding.involve([&by.user].into_iter(), &by.tool);
        let later = words::duration(by.at_ns - reply.at_ns);
        finding.noted(format!(
            "{} {what}, {later} after {} #{} had ended",
            by.user, by.tool, by.request
        ))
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

    /// Makes one finding of the occurrences at each place.
    fn merge(&self, occurrences: impl Iterator<Item = Finding>) -> Vec<Finding> {
        let mut merged = BTreeMap::new();
        for finding in occurrences.filter(|finding| !self.is_between_teammates(finding)) {
            let Some(mut finding) = self.allow_for_same_person(finding) else { continue };
            let requests =
                finding.examples.iter().flatten().filter_map(|evidence| evidence.by.as_ref());
            let processes =
                requests.filter_map(|by| Some(self.model.requests.get(by.request)?.process));
            finding.processes.extend(processes.map(|number| self.model.process_of(number)));
            match merged.entry(finding.key()) {
                Entry::Vacant(entry) => _ = entry.insert(finding),
                Entry::Occupied(mut entry) => entry.get_mut().absorb(finding),
            }
        }
        merged.into_values().collect()
    }

    fn is_between_teammates(&self, finding: &Finding) -> bool {
        finding.may_be_sharing()
            && finding.rests_on.as_ref().is_some_and(|(one, other)| {
                self.model.facts.are_teammates(one, other) == Some(true)
            })
    }

    /// The user whom a session turned out to belong to, or else the user.
    fn person<'u>(&'u self, user: &'u str) -> &'u str {
        self.users.get(user).and_then(|row| row.named_as.as_deref()).unwrap_or(user)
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
        if one != other && self.person(one) == self.person(other) {
            debug!(rule, request, "finding dropped: one user is the other's session");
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
pub fn findings(model: &Model, users: &[UserRow], policy: &Policy) -> (Vec<Finding>, WrongReplies) {
    let exposures = exposed::groups(&model.facts);
    let context = RuleContext {
        model,
        policy,
        users: users.iter().map(|user| (&*user.user, user)).collect(),
        blame: Blame::of(&model.facts, &exposures),
        exposures,
        growth: growth::find(model, users),
    };
    let mut findings = context.merge(RULES.iter().flat_map(|rule| (rule.check)(&context)));
    let unplaced = unplaced_data::account_for_exposures(&context, &mut findings);
    findings.extend(context.merge(unplaced.into_iter()));
    for finding in &mut findings {
        // Crossings are sampled, and exposures are not.
        finding.count = finding.count.max(finding.exposures);
        policy.adjust(finding);
    }
    findings.sort_by_key(|finding| {
        (finding.silenced.is_some(), Reverse((finding.severity, finding.confidence)))
    });
    ids::assign(&mut findings);
    let wrong_replies = wrong_replies::list(&context, &mut findings);
    (findings, wrong_replies)
}
