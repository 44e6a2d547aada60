//! Grades the exposures, and makes sure that each is in exactly one finding.
//!
//! The wire decides that data crossed, and how grave that is. The other rules add where.

use super::{Confidence, Finding, Rule, RuleContext, Severity, race};
use crate::model::{
    exposures::{Counted, Kind},
    facts::Facts,
};
use skillspy_event::{
    exposure::{Exposure, Reason, Route},
    facts::{Crossing, Sink},
};
use std::{collections::BTreeSet, sync::Arc};

/// A plain word may be two users' by chance. So many different ones are not.
const MIN_WEAK_VALUES: usize = 3;
/// Requests overlap by chance, but in a race nearly all of them do.
const MIN_CONCURRENT_SHARE: f64 = 0.8;

/// The exposures of one tool that took one way.
pub struct Group<'a> {
    pub tool: &'a Arc<str>,
    pub route: &'a Route,
    members: Vec<&'a Counted>,
    crossings: &'a [Crossing],
    /// Most of its values were in the server before anyone sent them.
    is_catalogue: bool,
    /// The values that were.
    predating: BTreeSet<u64>,
    /// It has an exposure that stands by itself, so those of `Reason::FetchedLater` count too.
    counts_inferred: bool,
}

pub fn groups(facts: &Facts) -> Vec<Group<'_>> {
    let mut groups = Vec::new();
    for ((tool, route), members) in &facts.exposures.groups {
        let crossings =
            facts.crossings.get(&(tool.clone(), Sink::Reply)).map_or(&[][..], Vec::as_slice);
        // Only some crossings are investigated, so what most of those show holds for the rest.
        let own = || crossings.iter().filter(|crossing| crossing.class.is_own());
        let is_catalogue = 2 * own().filter(|crossing| crossing.predates).count() > own().count();
        let predating = own().filter(|crossing| crossing.predates).map(|crossing| crossing.value);
        let predating = predating.collect();
        let mut group = Group {
            tool,
            route,
            members: Vec::new(),
            crossings,
            is_catalogue,
            predating,
            counts_inferred: true,
        };
        group.members =
            members.iter().filter(|member| group.has(&member.exposure, facts)).collect();
        let is_inferred = |member: &&Counted| member.exposure.reason == Reason::FetchedLater;
        if group.members.iter().all(|member| is_inferred(member) || member.exposure.is_weak) {
            group.members.retain(|member| !is_inferred(member));
            group.counts_inferred = false;
        }
        groups.extend((!group.members.is_empty()).then_some(group));
    }
    groups
}

fn what_crossed(reason: Reason) -> &'static str {
    match reason {
        Reason::Credential => "credential",
        Reason::Name => "identity",
        _ => "data",
    }
}

/// Says why the data is private, after "One user gets" or the like.
fn explanation(reason: Reason) -> &'static str {
    match reason {
        Reason::Credential => "another's credential",
        Reason::Input => "what another has sent",
        Reason::Name => "another's name in the place of their own",
        Reason::ReadBack => {
            "what another has stored, from a call that is limited to no user or tenant"
        }
        Reason::Scoped => "data that was fetched for another, which is fine only if it is public",
        Reason::SaidPrivate => {
            "data that was fetched for another, and that upstream marked as private"
        }
        Reason::ScopeSelects => "data that was selected by another's tenant or name",
        Reason::OthersRefused => {
            "data that was fetched for another, and that upstream refuses to others"
        }
        Reason::AnswersDiffer => {
            "data that was fetched for another, from a call whose answer depends on who asks"
        }
        Reason::FetchedLater => "data that only calls for another have returned",
        Reason::SentOut => "their input sent upstream under another's tenant or account",
        Reason::Setting => "an answer under a setting that another's request made",
        Reason::FollowsConnection => {
            "an answer that depends on the connection, and not on who asks"
        }
    }
}

impl<'a> Group<'a> {
    pub fn kind(&self) -> Kind {
        (self.tool.clone(), self.route.clone())
    }

    /// Whether an exposure is of this kind, and its value has not turned out to be public.
    pub fn has(&self, exposure: &Exposure, facts: &Facts) -> bool {
        let may_be_public = matches!(exposure.reason, Reason::Input | Reason::Name)
            && exposure.call.is_none()
            && exposure.route == Route::Unseen;
        let is_public = (exposure.reason.is_own_data() && facts.public.contains(&exposure.value))
            || (may_be_public && (self.is_catalogue || self.predating.contains(&exposure.value)));
        let stands = self.counts_inferred || exposure.reason != Reason::FetchedLater;
        exposure.reader.tool == *self.tool && exposure.route == *self.route && stands && !is_public
    }

    /// How many wrong replies it stands for.
    pub fn certain_count(&self, context: &RuleContext, is_placed: bool) -> u64 {
        let certain = self.graded(context, is_placed).into_iter().filter(|(severity, member)| {
            *severity >= Severity::Medium && member.exposure.reason != Reason::FollowsConnection
        });
        certain.map(|(_, member)| member.count).fold(0, u64::saturating_add)
    }

    pub fn exposures(&self) -> impl Iterator<Item = &'a Exposure> + Clone {
        self.members.iter().map(|member| &member.exposure)
    }

    fn looks_like_race(&self) -> bool {
        let concurrent = self.exposures().filter(|exposure| exposure.is_concurrent).count();
        concurrent as f64 >= MIN_CONCURRENT_SHARE * self.members.len() as f64
    }

    /// Whether it was written to storage, or recurs while searches find no holder in the heap.
    pub fn is_from_storage(&self) -> bool {
        let is_off_heap =
            |crossing: &Crossing| crossing.lineage.is_some_and(|lineage| lineage.is_off_heap);
        *self.route == Route::Storage
            || (*self.route == Route::Unseen
                && self.members.len() > 1
                && self.exposures().all(|exposure| exposure.call.is_none())
                && self.crossings.iter().any(is_off_heap)
                && !self.looks_like_race())
    }

    /// Whether values that are weak one by one are too many for chance.
    fn has_many_weak_values(&self) -> bool {
        let values = |counts: fn(&Exposure) -> bool| {
            let weak = self.exposures().filter(|exposure| exposure.is_weak && counts(exposure));
            weak.map(|exposure| exposure.value).collect::<BTreeSet<_>>().len()
        };
        match self.route {
            Route::Cache(_) => values(|exposure| !exposure.reason.is_own_data()) >= MIN_WEAK_VALUES,
            Route::Unseen => {
                self.looks_like_race() && values(|exposure| exposure.reason == Reason::Name) > 1
            }
            _ => false,
        }
    }

    /// Whether the wire alone shows that private data crossed, and that the process had kept it.
    pub fn is_decided(&self) -> bool {
        *self.route == Route::Unseen
            && !self.is_from_storage()
            && (self
                .exposures()
                .any(|exposure| !exposure.is_weak && exposure.reason != Reason::ReadBack)
                || self.has_many_weak_values())
    }

    /// Gives the severity of an exposure. If `is_placed`, a place with provenance rules out chance and storage.
    pub fn grader(&self, context: &RuleContext, is_placed: bool) -> impl Fn(&Exposure) -> Severity {
        let is_from_storage = !is_placed && self.is_from_storage();
        let is_no_chance = is_placed || self.has_many_weak_values();
        let is_private = context.policy.is_private(self.tool);
        move |exposure: &Exposure| {
            let teammates =
                |owner: &Arc<str>| context.model.facts.are_teammates(&exposure.reader.user, owner);
            let is_other_tenant = exposure.owner.as_ref().and_then(teammates) == Some(false);
            let unless_known =
                |otherwise| if is_other_tenant || is_private { Severity::High } else { otherwise };
            match exposure.reason {
                Reason::Credential => Severity::Critical,
                _ if exposure.is_weak && !is_no_chance => {
                    if is_private {
                        Severity::High
                    } else {
                        Severity::Low
                    }
                }
                _ if *self.route == Route::WrongCredential => Severity::Critical,
                Reason::Input | Reason::Name if is_from_storage => unless_known(Severity::Low),
                Reason::Input | Reason::Name => Severity::Critical,
                Reason::ReadBack | Reason::Setting | Reason::FollowsConnection => {
                    unless_known(Severity::Medium)
                }
                Reason::FetchedLater => Severity::Medium,
                Reason::Scoped if !is_private && *self.route != Route::WrongScope => {
                    Severity::Medium
                }
                _ => Severity::High,
            }
        }
    }

    fn graded(&self, context: &RuleContext, is_placed: bool) -> Vec<(Severity, &'a Counted)> {
        let grade = self.grader(context, is_placed);
        self.members.iter().map(|member| (grade(&member.exposure), *member)).collect()
    }

    /// A finding for each exposure. `subject` starts their summaries, as in "One user gets".
    pub fn findings(
        &self,
        context: &RuleContext,
        rule: &'static Rule,
        subject: &str,
    ) -> Vec<Finding> {
        let is_from_storage = self.is_from_storage();
        let finding = |(severity, Counted { exposure, count }): (Severity, &Counted)| {
            let mut summary = format!("{subject} {}", explanation(exposure.reason));
            if is_from_storage {
                summary +=
                    ", perhaps through a file, a child process or a database that is not read";
            }
            let confidence = if severity <= Severity::Low {
                Confidence::Suspected
            } else {
                Confidence::Observed
            };
            let mut finding = Finding::new(rule, severity, confidence, summary);
            finding.sources.groups.insert(self.kind(), false);
            with_evidence(finding, exposure)
                .in_state(self.route.place())
                .about(self.tool)
                .times(*count)
        };
        self.graded(context, false).into_iter().map(finding).collect()
    }

    /// The finding among the other rules' that accounts for these exposures.
    pub fn cause<'f>(&self, findings: &'f mut [Finding]) -> Option<&'f mut Finding> {
        let has_tool = |finding: &Finding| finding.readers.contains(self.tool);
        // One variable with the current tenant sends every tool astray.
        let is_race = |finding: &Finding| {
            *self.route == Route::WrongScope && finding.rule.id == race::RULE.id
        };
        let fits = |finding: &&mut Finding| match self.route {
            Route::WrongScope if !has_tool(finding) => is_race(finding),
            _ => {
                has_tool(finding)
                    && (finding.severity >= Severity::Medium || finding.state.is_some())
            }
        };
        findings
            .iter_mut()
            .filter(fits)
            .max_by_key(|finding| (has_tool(finding), finding.severity, finding.count))
    }

    /// Gives a finding with a place what the wire knows: the severity, and all users.
    pub fn add_to(&self, context: &RuleContext, finding: &mut Finding) {
        let is_placed = finding.confidence > Confidence::Suspected && self.route == &Route::Unseen;
        finding.sources.groups.insert(self.kind(), is_placed);
        let mut graded = self.graded(context, is_placed);
        graded.retain(|(severity, _)| *severity >= Severity::Medium);
        for (severity, Counted { exposure, .. }) in &graded {
            let cap = exposure
                .owner
                .as_ref()
                .and_then(|owner| context.severity_cap(owner, &exposure.reader.user));
            let severity = cap.map_or(*severity, |(cap, _)| cap.min(*severity));
            if severity > finding.severity
                && matches!(self.route, Route::Unseen | Route::WrongScope)
            {
                finding.severity = severity;
                finding.summary = format!("One user gets {}", explanation(exposure.reason));
            }
            let owners = exposure.owner.iter().chain(&exposure.other_owners);
            finding.involve(owners.chain([&exposure.reader.user]), self.tool);
        }
        let count = graded.iter().map(|(_, member)| member.count).fold(0, u64::saturating_add);
        finding.exposures = finding.exposures.saturating_add(count);
    }
}

fn with_evidence(mut finding: Finding, exposure: &Exposure) -> Finding {
    let Exposure { reader, owner, writer, reason, route, call, .. } = exposure;
    let (data, call) = (what_crossed(*reason), call.as_deref().unwrap_or("a call"));
    let whose = owner.as_deref().unwrap_or("another user");
    if let Some(writer) = writer {
        finding = finding.seen(
            writer,
            match reason {
                Reason::Setting => "made the setting".to_owned(),
                _ if reason.is_own_data() => format!("sent their {data}"),
                _ => format!("fetched their data with {call}"),
            },
        );
    }
    let what = match (reason, route) {
        (Reason::FollowsConnection, _) => {
            format!("ran {call}, and got another answer than on another connection")
        }
        (Reason::Setting, _) => format!("ran {call} under {whose}'s setting"),
        (Reason::SentOut, Route::WrongCredential) => {
            format!("sent their input to {call} with {whose}'s credential")
        }
        (Reason::SentOut, _) => format!("sent their input to {call} under {whose}'s scope"),
        (_, Route::WrongCredential) => format!("got what {call} returned for {whose}'s credential"),
        (_, Route::WrongScope) => format!("got what {call} returned under {whose}'s scope"),
        (_, Route::Cache(place)) => format!("got {whose}'s {data} from {}", place.path),
        (_, Route::Unscoped) => format!("got {whose}'s {data} from {call}"),
        _ => format!("got {whose}'s {data} in the reply"),
    };
    finding = finding.seen(reader, what).handed(writer.as_ref(), reader);
    if let Some(owner) = owner.as_ref().filter(|_| *reason != Reason::FollowsConnection) {
        finding.users.insert(owner.clone());
        finding.involve(exposure.other_owners.iter(), &reader.tool);
        finding.rests_on = Some((owner.clone(), reader.user.clone()));
    }
    finding
}
