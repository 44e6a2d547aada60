//! SPY-HANDLE-001: a handle that was issued to one user works for another.

use super::{Confidence, Finding, Rule, RuleContext, Severity, fixation::is_login};
use crate::model::facts::HandleHistory;
use skillspy_event::facts::{HandleUse, Issuer};
use std::collections::BTreeSet;
use tracing::debug;

pub static RULE: Rule = Rule {
    id: "SPY-HANDLE-001",
    name: "foreign handle",
    fix: "Store the owner with each handle, and compare it with the caller on every use.",
    advice: "Store the owner with each handle, and compare it with the caller in {tools}.",
    check,
};

fn foreign_use(
    context: &RuleContext,
    issuer: &Issuer,
    history: &HandleHistory,
    used: &HandleUse,
) -> Option<Finding> {
    let issued = &history.issued;
    if used.by.user == issued.user || used.was_given {
        return None;
    }
    let reason = if context.model.coverage.has_gap(issued.at_ns, used.by.at_ns) {
        "a reply that gave this user the handle may have been lost"
    } else if used.renews && is_login(context, used) {
        "it was a login that replaced the session"
    } else {
        let (summary, outcome) = match issuer.is_row {
            true => ("The number of one user's row opens it for another", "got the row's data"),
            false => ("A handle that was issued to one user works for another", "it was accepted"),
        };
        let finding = Finding::new(&RULE, Severity::High, Confidence::Observed, summary.into())
            .seen(issued, history.issuance())
            .seen(&used.by, format!("presented it, and {outcome}"))
            .in_state(issuer.store.as_ref())
            .about(&issued.tool)
            .between(issued, &used.by)
            .handed(Some(issued), &used.by)
            .replied(&issued.user, &used.by);
        return Some(finding);
    };
    debug!(rule = RULE.id, request = used.by.request, "finding dropped: {reason}");
    None
}

/// Handles that the server was seen to make.
fn issued(context: &RuleContext) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (issuer, history) in context.handles() {
        // An anonymous session belongs to whoever then logs in to it.
        let is_anonymous_session = issuer.is_session
            && context.users.get(&*history.issued.user).is_some_and(|user| user.is_channel());
        // An id that a client chose is a matter for the rule on session fixation.
        if !issuer.adopts && !is_anonymous_session {
            let uses = history.accepted();
            findings.extend(uses.filter_map(|used| foreign_use(context, issuer, history, used)));
        }
    }
    findings
}

/// Numbers of rows. A tool that refuses some users does check, so it may be right to serve others.
fn rows(context: &RuleContext) -> Vec<Finding> {
    let facts = &context.model.facts;
    let attempts = facts.histories.values().flat_map(|history| {
        let issuer = facts.issuers.get(&history.issuer).filter(|issuer| issuer.is_row);
        history.uses.iter().filter_map(move |used| Some((issuer?, history, used)))
    });
    let refused = attempts.clone().filter(|(_, _, used)| !used.accepted);
    let checking: BTreeSet<_> =
        refused.map(|(issuer, _, used)| (issuer.id, &used.by.tool)).collect();
    let opened = attempts.filter(|(issuer, history, used)| {
        let is_checked = checking.contains(&(issuer.id, &used.by.tool));
        let are_teammates = facts.are_teammates(&history.issued.user, &used.by.user);
        used.accepted && (!is_checked || are_teammates == Some(false))
    });
    opened
        .filter_map(|(issuer, history, used)| foreign_use(context, issuer, history, used))
        .collect()
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let mut findings = issued(context);
    // The rows may be in a store that the polls do see.
    let reported: BTreeSet<_> = findings.iter().map(|finding| finding.subject.clone()).collect();
    findings.extend(rows(context).into_iter().filter(|row| !reported.contains(&row.subject)));
    findings
}
