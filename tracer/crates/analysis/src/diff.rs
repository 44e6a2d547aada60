//! Compares the findings of two traces. One that has gone is fixed only if the new trace could have shown it.

use crate::{
    Analysis,
    model::RequestRow,
    rules::{Finding, Severity},
    words::{self, count, short_file},
};
use skillspy_event::{Group, Nanos, Outcome, gaps::GapCode};
use std::{collections::BTreeSet, sync::Arc};

const MAX_NAMED_TOOLS: usize = 5;

/// Findings at medium or above. `new` and `remaining` are the new trace's, and the others the old one's.
#[derive(Default)]
pub struct Diff<'a> {
    pub new: Vec<&'a Finding>,
    pub fixed: Vec<&'a Finding>,
    pub remaining: Vec<&'a Finding>,
    /// Each with the reason.
    pub not_exercised: Vec<(&'a Finding, String)>,
}

fn alarms<'a>(analysis: &'a Analysis) -> impl Iterator<Item = &'a Finding> {
    analysis.findings.iter().filter(|finding| finding.severity >= Severity::Medium)
}

/// Whether two findings are one fault. Load decides whether its place is found, and which rule reports it.
fn is_same(one: &Finding, other: &Finding) -> bool {
    let has_same_readers = !one.readers.is_disjoint(&other.readers);
    let is_placeless = |finding: &Finding| finding.state.is_none() && finding.function.is_none();
    one.id == other.id
        || (has_same_readers
            && (one.is_unplaced_data()
                || other.is_unplaced_data()
                || (one.place().is_some()
                    && one.place() == other.place()
                    && one.is_race() != other.is_race())
                || (one.rule.id == other.rule.id && (is_placeless(one) || is_placeless(other)))))
}

/// Whether the baseline has this finding too. One that was below medium there and is now above is new.
pub fn is_known(finding: &Finding, baseline: &Analysis) -> bool {
    let least = finding.severity.min(Severity::Medium);
    baseline.findings.iter().any(|old| old.severity >= least && is_same(old, finding))
}

fn tools<'a>(analysis: &'a Analysis) -> BTreeSet<&'a Arc<str>> {
    analysis.model.requests.rows().filter_map(|row| row.request.tool.as_ref()).collect()
}

/// Why two traces are not of one server. `None` if they may be.
pub fn why_unrelated(old: &Analysis, new: &Analysis) -> Option<String> {
    let script = |analysis: &Analysis| {
        let header = &analysis.model.header;
        header
            .script
            .as_deref()
            .map_or(header.target.command.clone(), |script| short_file(script).into())
    };
    let state = |analysis: &Analysis| {
        let rows = analysis.model.state.rows().into_iter();
        let own = rows.filter(|row| row.place.origin == skillspy_event::Origin::App);
        BTreeSet::from_iter(own.map(|row| row.place.path.clone()))
    };
    let (old_state, new_state) = (state(old), state(new));
    let are_both_known = !old_state.is_empty() && !new_state.is_empty();
    // Many servers have a script of the same name, and a fix may remove a server's only variable.
    let is_other_code =
        script(old) != script(new) || (are_both_known && old_state.is_disjoint(&new_state));
    (is_other_code && tools(old).is_disjoint(&tools(new))).then(|| {
        format!(
            "the two are traces of different servers ({} and {}), with no tool in common",
            script(old),
            script(new)
        )
    })
}

/// The tools that must be called for a finding to show.
fn needed_tools(finding: &Finding) -> Vec<&Arc<str>> {
    // Where the readers' own tools have been seen to leave the data, no other has to.
    let mut writes = finding.handovers.iter().filter_map(|handover| handover.write.as_ref());
    if writes.any(|write| finding.readers.contains(&write.tool)) {
        return finding.readers.iter().collect();
    }
    let steps = finding.examples.iter().take(1).flatten().filter_map(|step| step.by.as_ref());
    let named: BTreeSet<_> = steps.map(|by| &by.tool).chain(&finding.readers).collect();
    if named.is_empty() { finding.tools.iter().collect() } else { named.into_iter().collect() }
}

/// Whether requests of two users were in flight together.
fn have_overlapped(rows: &[&RequestRow], now_ns: Nanos) -> bool {
    let mut latest: Option<&RequestRow> = None;
    rows.iter().any(|row| {
        let is_open = |other: &&RequestRow| other.span(now_ns).end > row.request.at_ns;
        let overlaps = latest
            .filter(is_open)
            .is_some_and(|other| other.request.caller.user != row.request.caller.user);
        latest = latest.filter(|other| other.span(now_ns).end > row.span(now_ns).end).or(Some(row));
        overlaps
    })
}

fn why_not_called(finding: &Finding, new: &Analysis) -> Option<String> {
    let (model, needed) = (new.model, needed_tools(finding));
    // A refusal may be the fix at work, so a tool's own error counts as a call.
    let is_served = |row: &&RequestRow| {
        row.reply.is_some_and(|reply| matches!(reply.outcome, Outcome::Ok | Outcome::ToolError))
    };
    let rows =
        model.requests.rows().filter(is_served).filter(|row| needed.contains(&row.operation()));
    let rows = Vec::from_iter(rows);
    let calls_of =
        |tool: &'_ Arc<str>| Vec::from_iter(rows.iter().filter(|row| row.operation() == tool));
    let has_worked =
        |row: &&&RequestRow| row.reply.is_some_and(|reply| reply.outcome == Outcome::Ok);
    let lacking = |is_lacking: &dyn Fn(&Arc<str>) -> bool| {
        let tools = Vec::from_iter(needed.iter().filter(|tool| is_lacking(tool)));
        (!tools.is_empty()).then(|| words::list(tools, MAX_NAMED_TOOLS))
    };
    if let Some(tools) = lacking(&|tool| calls_of(tool).is_empty()) {
        return Some(format!("the new trace has no call of {tools}"));
    }
    let users = BTreeSet::from_iter(rows.iter().map(|row| &row.request.caller.user));
    if needed.is_empty() {
        return (model.requests.total() == 0 && !model.header.no_probes)
            .then(|| "the new trace has no request".into());
    }
    if !rows.iter().any(|row| has_worked(&row)) {
        return Some(format!("every call of {} failed", words::list(&needed, MAX_NAMED_TOOLS)));
    }
    if users.len() < 2 {
        let tools = words::list(&needed, MAX_NAMED_TOOLS);
        return Some(format!("only {} called {tools}", count(users.len() as u64, "user")));
    }
    let first = users.first()?;
    let is_one_team = users.iter().all(|user| model.facts.are_teammates(first, user) == Some(true));
    if finding.may_be_sharing() && is_one_team {
        return Some("all who called its tools are in one tenant".into());
    }
    (finding.is_race() && !have_overlapped(&rows, model.now_ns))
        .then(|| "no two users' calls were in flight together, as a race needs".into())
}

fn why_not_seen(finding: &Finding, new: &Analysis) -> Option<String> {
    let model = new.model;
    let has = |code| new.gaps.iter().find(|gap| gap.code == code);
    let gap = match finding.is_growth() {
        true => has(GapCode::ShortTrace).or(has(GapCode::StateLimit)),
        false => new.gaps.iter().find(|gap| gap.hazard().is_some()),
    };
    if let Some(gap) = gap {
        return Some(format!(
            "the new trace has a gap that can hide it ({}): {}",
            gap.code.name(),
            gap.text
        ));
    }
    // These show only to probes that are on for part of the time.
    let needs_probes =
        finding.is_random_id() || (finding.is_race() && finding.severity < Severity::Critical);
    let group = if finding.is_race() { Group::Watchpoints } else { Group::Random };
    (needs_probes && model.best_coverage(group).on_ns(group, model.now_ns) == 0)
        .then(|| "the probes that show it were never on".into())
}

impl<'a> Diff<'a> {
    pub fn of(old: &'a Analysis, new: &'a Analysis) -> Self {
        let mut diff = Self::default();
        (diff.remaining, diff.new) = alarms(new).partition(|finding| is_known(finding, old));
        for finding in alarms(old) {
            let mut again =
                new.findings.iter().chain(&new.silenced).filter(|now| is_same(finding, now));
            let reason = match again.next() {
                Some(now) if diff.remaining.iter().any(|known| known.id == now.id) => continue,
                Some(now) if now.silenced.is_some() => Some("the config silences it".into()),
                Some(now) => Some(format!(
                    "the new trace still shows signs of it, at {} severity",
                    words::variant(now.severity)
                )),
                None => why_not_called(finding, new).or_else(|| why_not_seen(finding, new)),
            };
            match reason {
                Some(reason) => diff.not_exercised.push((finding, reason)),
                None => diff.fixed.push(finding),
            }
        }
        diff
    }
}
