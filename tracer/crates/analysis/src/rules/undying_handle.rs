//! SPY-HANDLE-003: a handle works after it should have ended.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use crate::{model::facts::HandleHistory, words};
use skillspy_event::{
    facts::{Carrier, Issuer},
    names::Name,
};

pub static RULE: Rule = Rule {
    id: "SPY-HANDLE-003",
    name: "undying handle",
    fix: "Delete a handle when its session or workflow ends, and give it an expiry.",
    advice: "Delete a handle from {place} when its session or workflow ends, and give it an expiry.",
    check,
};

/// Words that mark a tool as a logout by themselves.
const LOGOUTS: [&str; 5] = ["logout", "signout", "logoff", "revoke", "invalidate"];
/// A verb and a noun from these lists mark one too, as in `close_session`.
const ENDING_VERBS: [&str; 6] = ["end", "close", "destroy", "terminate", "delete", "finish"];
const ENDED_NOUNS: [&str; 3] = ["session", "workflow", "flow"];

fn is_logout(tool: &str) -> bool {
    let name = Name::of(tool);
    name.has(&LOGOUTS)
        || (name.has(&["log", "sign"]) && name.has(&["out", "off"]))
        || (name.has(&ENDING_VERBS) && name.has(&ENDED_NOUNS))
}

fn ends_handle(context: &RuleContext, tool: &str) -> bool {
    is_logout(tool)
        || context
            .policy
            .workflows
            .iter()
            .any(|workflow| workflow.steps.last().is_some_and(|last| last == tool))
}

fn check_handle(
    context: &RuleContext,
    issuer: &Issuer,
    history: &HandleHistory,
) -> Option<Finding> {
    let is_transport = issuer.carrier == Carrier::Transport;
    let last_step =
        history.accepted().find(|used| !is_transport && ends_handle(context, &used.by.tool));
    let age = context.policy.max_age(&history.issued.tool);
    let endings = [
        history.ended_ns.map(|at_ns| (at_ns, "its session was deleted".to_owned())),
        last_step.map(|used| (used.by.at_ns, format!("{} had ended it", used.by.tool))),
        age.map(|age_ns| {
            (
                history.issued.at_ns.saturating_add(age_ns),
                format!("its age had passed {}", words::duration(age_ns)),
            )
        }),
    ];
    let (ended_ns, cause) = endings.into_iter().flatten().min()?;
    // A second logout does not count as a use of the handle.
    let late =
        history.accepted().find(|used| used.began_ns > ended_ns && !is_logout(&used.by.tool))?;
    let mut finding = Finding::new(
        &RULE,
        Severity::Medium,
        Confidence::Observed,
        format!("A handle still works after {cause}"),
    )
    .seen(&history.issued, history.issuance());
    if let Some(last) = last_step.filter(|last| last.by.at_ns == ended_ns) {
        finding = finding.seen(&last.by, "ended it");
    }
    let what = format!(
        "presented it {} after {cause}, and it was accepted",
        words::duration(late.by.at_ns.saturating_sub(ended_ns))
    );
    Some(finding.seen(&late.by, what).in_state(issuer.store.as_ref()).about(&history.issued.tool))
}

fn check(context: &RuleContext) -> Vec<Finding> {
    context
        .handles()
        .filter_map(|(issuer, history)| check_handle(context, issuer, history))
        .collect()
}
