//! SPY-HANDLE-001: a handle that was issued to one user works for another.

use super::{Confidence, Finding, Rule, RuleContext, Severity};

pub static RULE: Rule = Rule {
    id: "SPY-HANDLE-001",
    name: "foreign handle",
    fix: "Store the owner with each handle, and compare it with the caller on every use.",
    check,
};

fn check(context: &RuleContext) -> Vec<Finding> {
    let findings =
        context.handles().filter(|(issuer, _)| !issuer.adopts).flat_map(|(issuer, history)| {
            // An anonymous session belongs to whoever then logs in to it.
            let is_anonymous =
                context.users.get(&*history.issued.user).is_some_and(|user| user.is_channel())
                    && issuer.is_session;
            let foreign = history.accepted().filter(move |used| {
                used.party.user != history.issued.user && !used.was_given && !is_anonymous
            });
            // The reply that gave it to them may be among what was lost.
            foreign
                .filter(|used| {
                    !context.model.coverage.has_gap(history.issued.at_ns, used.party.at_ns)
                })
                .map(move |used| {
                    Finding::new(
                        &RULE,
                        Severity::High,
                        Confidence::Observed,
                        "A handle that was issued to one user works for another".into(),
                    )
                    .seen(&history.issued, history.issuance())
                    .seen(&used.party, "presented it, and it was accepted")
                    .in_state(issuer.store.as_ref())
                    .about(&history.issued.tool)
                    .between(&history.issued, &used.party)
                    .handed(Some(&history.issued), &used.party)
                })
        });
    findings.collect()
}
