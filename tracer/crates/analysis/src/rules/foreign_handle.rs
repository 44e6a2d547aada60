//! SPY-HANDLE-001: a handle that was issued to one user works for another.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use tracing::debug;

pub static RULE: Rule = Rule {
    id: "SPY-HANDLE-001",
    name: "foreign handle",
    fix: "Store the owner with each handle, and compare it with the caller on every use.",
    check,
};

fn check(context: &RuleContext) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (issuer, history) in context.handles() {
        let issued = &history.issued;
        // An anonymous session belongs to whoever then logs in to it.
        let is_anonymous_session = issuer.is_session
            && context.users.get(&*issued.user).is_some_and(|user| user.is_channel());
        // An id that a client chose is a matter for the rule on session fixation.
        if issuer.adopts || is_anonymous_session {
            continue;
        }
        for used in history.accepted() {
            if used.by.user == issued.user || used.was_given {
                continue;
            }
            if context.model.coverage.has_gap(issued.at_ns, used.by.at_ns) {
                debug!(
                    rule = RULE.id,
                    request = used.by.request,
                    "finding dropped: a reply that gave this user the handle may have been lost"
                );
                continue;
            }
            let summary = "A handle that was issued to one user works for another";
            let finding = Finding::new(&RULE, Severity::High, Confidence::Observed, summary.into())
                .seen(issued, history.issuance())
                .seen(&used.by, "presented it, and it was accepted")
                .in_state(issuer.store.as_ref())
                .about(&issued.tool)
                .between(issued, &used.by)
                .handed(Some(issued), &used.by);
            findings.push(finding);
        }
    }
    findings
}
