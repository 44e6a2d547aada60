//! The exposure list: one row for each reply that had another user's data, under the finding that explains it.

use super::{Finding, RuleContext, Severity};
use crate::model::{exposures::Kind, suspect_replies::LogIds};
use rustc_hash::FxHashMap;
use skillspy_event::{
    ANONYMOUS, Nanos, RulesVersion, Seq,
    exposure::{Exposure, Reason, Route},
    facts::RequestRef,
    gaps::Dropped,
};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

/// Where a finding's wrong replies are to be found.
#[derive(Clone, Default)]
pub struct Sources {
    /// The groups of exposures that it accounts for, each with whether a place vouches for them.
    pub groups: BTreeMap<Kind, bool>,
    /// The tools whose replies had values that the process made for another user.
    pub results_of: BTreeSet<Arc<str>>,
    pub has_strays: bool,
    /// Those that were investigated one by one, each with its owner.
    replies: Vec<(Arc<str>, RequestRef)>,
    /// How many those stand for.
    stands_for: u64,
}

pub struct WrongReply {
    pub reader: RequestRef,
    pub owner: Arc<str>,
    pub other_owners: Vec<Arc<str>>,
    pub ids: LogIds,
    /// The id of its finding.
    pub finding: Arc<str>,
}

/// What became of one user's data.
pub struct Owner<'a> {
    pub user: &'a Arc<str>,
    pub readers: BTreeSet<&'a Arc<str>>,
    pub replies: u64,
    pub first_ns: Nanos,
    pub last_ns: Nanos,
}

#[derive(Default)]
pub struct WrongReplies {
    /// In the order of their times.
    pub rows: Vec<WrongReply>,
    /// It includes those that are only counted.
    pub count: u64,
    pub count_is_exact: bool,
}

impl Sources {
    pub fn add_reply(&mut self, owner: &Arc<str>, reader: &RequestRef, stands_for: u64) {
        self.replies.push((owner.clone(), reader.clone()));
        self.stands_for = self.stands_for.saturating_add(stands_for);
    }

    pub fn absorb(&mut self, other: Self) {
        self.groups.extend(other.groups);
        self.results_of.extend(other.results_of);
        self.has_strays |= other.has_strays;
        self.replies.extend(other.replies);
        self.stands_for = self.stands_for.saturating_add(other.stands_for);
    }
}

impl WrongReply {
    pub fn owners(&self) -> impl Iterator<Item = &Arc<str>> {
        [&self.owner].into_iter().chain(&self.other_owners)
    }
}

impl WrongReplies {
    /// Whose data went out the most often comes first.
    pub fn by_owner(&self) -> Vec<Owner<'_>> {
        let mut owners: BTreeMap<&Arc<str>, Owner> = BTreeMap::new();
        for (row, user) in
            self.rows.iter().flat_map(|row| row.owners().map(move |user| (row, user)))
        {
            let (first_ns, readers) = (row.reader.at_ns, BTreeSet::new());
            let new = Owner { user, readers, replies: 0, first_ns, last_ns: first_ns };
            let owner = owners.entry(user).or_insert(new);
            owner.readers.insert(&row.reader.user);
            (owner.replies, owner.last_ns) = (owner.replies + 1, row.reader.at_ns);
        }
        let mut owners = Vec::from_iter(owners.into_values());
        owners.sort_by_key(|owner| Reverse(owner.replies));
        owners
    }
}

/// An `INSERT` under another user's scope is a fault, but its answer is the row that the caller has just made.
fn returns_callers_own_row(exposure: &Exposure) -> bool {
    matches!(exposure.route, Route::WrongScope | Route::WrongCredential | Route::Connection(_))
        && exposure.call.as_ref().is_some_and(|call| call.starts_with("INSERT "))
}

impl RuleContext<'_> {
    /// Whether it is a fault that `owner`'s data reached `reader` in the way that this finding describes.
    fn is_wrong(&self, finding: &Finding, owner: &str, reader: &RequestRef) -> bool {
        let may_share = || {
            self.model.facts.are_teammates(owner, &reader.user) == Some(true)
                || self.policy.shared_tools.iter().any(|tool| **tool == *reader.tool)
        };
        ![owner, &reader.user].contains(&ANONYMOUS)
            && self.person(owner) != self.person(&reader.user)
            && self.severity_cap(owner, &reader.user).is_none_or(|(cap, _)| cap >= Severity::Medium)
            && !(finding.may_be_sharing() && may_share())
    }

    /// How many exposures have been counted for a finding, listed or not.
    fn exposures_of(&self, finding: &Finding) -> u64 {
        let groups = self.exposures.iter();
        let counts = groups.filter_map(|group| {
            let is_placed = *finding.sources.groups.get(&group.kind())?;
            Some(group.certain_count(self, is_placed))
        });
        counts.fold(0, u64::saturating_add)
    }

    /// The rows of one finding, by their requests. The flag says whether they are all that there were.
    fn rows_of(&self, finding: &Finding) -> (FxHashMap<Seq, WrongReply>, bool) {
        let (model, sources) = (self.model, &finding.sources);
        let (mut rows, mut are_all) = (FxHashMap::default(), true);
        // The data of these tools comes from calls. A value of theirs with no known call is older than
        // the trace, and the first to get it need not be its owner.
        let mut fetching = BTreeSet::new();
        let mut add = |reader: &RequestRef, owners: &[&Arc<str>], ids: &dyn Fn() -> LogIds| {
            for &owner in owners.iter().filter(|owner| self.is_wrong(finding, owner, reader)) {
                let row = rows.entry(reader.request).or_insert_with(|| WrongReply {
                    reader: reader.clone(),
                    owner: owner.clone(),
                    other_owners: Vec::new(),
                    ids: ids(),
                    finding: finding.id.clone(),
                });
                if !row.owners().any(|known| known == owner) {
                    row.other_owners.push(owner.clone());
                }
            }
        };
        for group in &self.exposures {
            let Some(&is_placed) = sources.groups.get(&group.kind()) else { continue };
            let grade = group.grader(self, is_placed);
            for (exposure, ids) in model.suspect_replies.exposures.values() {
                if !group.has(exposure, &model.facts) || grade(exposure) < Severity::Medium {
                    continue;
                }
                fetching.extend(exposure.call.as_ref().map(|_| &exposure.reader.tool));
                if returns_callers_own_row(exposure) {
                    continue;
                }
                // Such an answer is right whenever the caller happens to get a connection of their own.
                match exposure
                    .owner
                    .as_ref()
                    .filter(|_| exposure.reason != Reason::FollowsConnection)
                {
                    Some(owner) => {
                        let owners =
                            Vec::from_iter([owner].into_iter().chain(&exposure.other_owners));
                        add(&exposure.reader, &owners, &|| ids.clone())
                    }
                    None => are_all = false,
                }
            }
        }
        if sources.has_strays || !sources.results_of.is_empty() {
            for reply in &model.suspect_replies.unjudged {
                let belongs = reply.value.map_or(sources.has_strays, |value| {
                    sources.results_of.contains(&reply.reader.tool)
                        && !model.facts.public.contains(&value)
                        && !fetching.contains(&reply.reader.tool)
                });
                if belongs {
                    add(&reply.reader, &[&reply.owner], &|| reply.ids.clone());
                }
            }
        }
        // An exposure names the owner better than a sample does, which may name a teammate of theirs.
        let listed: BTreeSet<Seq> = rows.keys().copied().collect();
        for (owner, reader) in
            sources.replies.iter().filter(|reply| !listed.contains(&reply.1.request))
        {
            if self.is_wrong(finding, owner, reader) && !fetching.contains(&reader.tool) {
                rows.entry(reader.request).or_insert_with(|| WrongReply {
                    reader: reader.clone(),
                    owner: owner.clone(),
                    other_owners: Vec::new(),
                    ids: LogIds::of(reader.request, &model.requests),
                    finding: finding.id.clone(),
                });
            }
        }
        are_all &= rows.len() as u64 >= sources.stands_for || !sources.groups.is_empty();
        are_all &= finding.tools.iter().all(|tool| model.suspect_replies.has_all_of(tool));
        (rows, are_all)
    }
}

/// Lists the wrong replies of the findings at medium or above, and counts each finding's by that list.
pub fn list(context: &RuleContext, findings: &mut [Finding]) -> WrongReplies {
    let model = context.model;
    let has_every_reply = model.header.rules >= RulesVersion::INCIDENTS
        && model.coverage.lost_wire == 0
        && !model.facts.dropped.contains_key(&Dropped::Facts);
    let (mut all, mut unlisted) = (FxHashMap::default(), 0u64);
    let mut count_is_exact = true;
    for finding in findings.iter_mut().filter(|finding| !finding.handovers.is_empty()) {
        finding.count_is_exact = false;
        if finding.silenced.is_some() || finding.severity < Severity::Medium {
            continue;
        }
        let (rows, are_all) = context.rows_of(finding);
        // In some faults nothing reaches a reply, and probes see only a sample of those.
        if rows.is_empty() && are_all {
            continue;
        }
        finding.count_is_exact = are_all && has_every_reply;
        count_is_exact &= finding.count_is_exact;
        if finding.count_is_exact {
            finding.count = rows.len() as u64;
        } else {
            let counted =
                finding.count.min(finding.sources.stands_for.max(context.exposures_of(finding)));
            unlisted = unlisted.saturating_add(counted.saturating_sub(rows.len() as u64));
        }
        // The gravest finding comes first, and keeps a reply that two explain.
        for (request, row) in rows {
            all.entry(request).or_insert(row);
        }
    }
    let mut rows = Vec::from_iter(all.into_values());
    rows.sort_by_key(|row| (row.reader.at_ns, row.reader.request));
    WrongReplies { count: unlisted.saturating_add(rows.len() as u64), rows, count_is_exact }
}
