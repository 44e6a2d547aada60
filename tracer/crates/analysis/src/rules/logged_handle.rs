//! SPY-HANDLE-002: a live handle or a credential is written to a log.

use super::{Case, Confidence, Finding, Rule, Severity};
use crate::model::facts::Story;
use skillspy_event::{Nanos, facts::Carrier};

pub static RULE: Rule = Rule {
    id: "SPY-HANDLE-002",
    name: "logged handle",
    fix: "Log a hash or the last few characters instead.",
    check,
};

/// A session that is deleted this soon is of little use to whoever reads the log.
const BRIEF_NS: Nanos = 10_000_000_000;

/// Whether the logged sessions of an issuer are as a rule deleted at once.
fn are_brief(case: &Case, issuer: u32) -> bool {
    let logged = case
        .model
        .facts
        .stories
        .values()
        .filter(|story| story.issuer == issuer && story.logged.is_some());
    let life_ns = |story: &Story| {
        story.ended_ns.unwrap_or(case.model.now_ns).saturating_sub(story.issued.at_ns)
    };
    2 * logged.clone().filter(|story| story.ended_ns.is_some()).count() >= logged.clone().count()
        && logged.into_iter().all(|story| life_ns(story) < BRIEF_NS)
}

fn check(case: &Case) -> Vec<Finding> {
    let transports =
        case.model.facts.issuers.values().filter(|issuer| issuer.carrier == Carrier::Transport);
    let brief: Vec<u32> =
        transports.map(|issuer| issuer.id).filter(|&issuer| are_brief(case, issuer)).collect();
    let handles = case.handles().filter_map(|(issuer, story)| {
        let (party, log) = story
            .logged
            .as_ref()
            .filter(|(party, _)| story.ended_ns.is_none_or(|ended_ns| party.at_ns < ended_ns))?;
        let (severity, summary) = match brief.contains(&issuer.id) {
            true => (
                Severity::Low,
                format!("Session ids are written to {log}, though each was deleted within seconds"),
            ),
            false => (Severity::Medium, format!("A live handle is written to {log}")),
        };
        let mut finding = Finding::new(&RULE, severity, Confidence::Observed, summary)
            .seen(&story.issued, story.issuance())
            .seen(party, format!("had it written to {log}"));
        finding.tools.extend(story.accepted().map(|used| used.party.tool.clone()));
        Some(finding.in_state(issuer.store.as_ref()).about(&story.issued.tool))
    });
    let credentials = case.model.facts.logged_credentials.iter().flat_map(|(log, tally)| {
        tally.counted().map(move |(party, count)| {
            let finding = Finding::new(
                &RULE,
                Severity::High,
                Confidence::Observed,
                format!("A user's credential is written to {log}"),
            );
            finding
                .seen(party, format!("had their credential written to {log}"))
                .about(log)
                .times(count)
        })
    });
    handles.chain(credentials).collect()
}
