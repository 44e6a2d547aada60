//! SPY-HANDLE-002: a live handle or a credential is written to a log.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use crate::model::facts::HandleHistory;
use skillspy_event::{Nanos, facts::Carrier};

pub static RULE: Rule = Rule {
    id: "SPY-HANDLE-002",
    name: "logged handle",
    fix: "Log a hash or the last few characters instead.",
    advice: "Where the value is logged, log a hash or the last few characters instead. Treat the existing logs as secret.",
    check,
};

/// A session that is deleted this soon is of little use to whoever reads the log.
const BRIEF_NS: Nanos = 10_000_000_000;

/// Whether at least half of an issuer's logged sessions were deleted, and none has outlived `BRIEF_NS`.
fn are_brief(context: &RuleContext, issuer: u32) -> bool {
    let logged = context
        .model
        .facts
        .histories
        .values()
        .filter(|history| history.issuer == issuer && history.logged.is_some());
    let life_ns = |history: &HandleHistory| {
        history.ended_ns.unwrap_or(context.model.now_ns).saturating_sub(history.issued.at_ns)
    };
    2 * logged.clone().filter(|history| history.ended_ns.is_some()).count()
        >= logged.clone().count()
        && logged.into_iter().all(|history| life_ns(history) < BRIEF_NS)
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let transports =
        context.model.facts.issuers.values().filter(|issuer| issuer.carrier == Carrier::Transport);
    let brief: Vec<u32> =
        transports.map(|issuer| issuer.id).filter(|&issuer| are_brief(context, issuer)).collect();
    let handles = context.handles().filter(|(issuer, _)| !issuer.is_public).filter_map(
        |(issuer, history)| {
            let (by, log) = history
                .logged
                .as_ref()
                .filter(|(by, _)| history.ended_ns.is_none_or(|ended_ns| by.at_ns < ended_ns))?;
            let (severity, summary) = match brief.contains(&issuer.id) {
                true => (
                    Severity::Low,
                    format!(
                        "Session ids are written to {log}, though each was deleted within seconds"
                    ),
                ),
                false => (Severity::Medium, format!("A live handle is written to {log}")),
            };
            let finding = Finding::new(&RULE, severity, Confidence::Observed, summary)
                .seen(&history.issued, history.issuance());
            let mut finding =
                context.seen_or_later(finding, by, &format!("had it written to {log}"));
            finding.tools.extend(history.accepted().map(|used| used.by.tool.clone()));
            Some(finding.in_state(issuer.store.as_ref()).about(&history.issued.tool))
        },
    );
    let credentials = context.model.facts.logged_credentials.iter().flat_map(|(log, tally)| {
        tally.counted().map(move |(by, count)| {
            let finding = Finding::new(
                &RULE,
                Severity::High,
                Confidence::Observed,
                format!("A user's credential is written to {log}"),
            );
            context
                .seen_or_later(finding, by, &format!("had their credential written to {log}"))
                .about(log)
                .times(count)
        })
    });
    handles.chain(credentials).collect()
}
