//! SPY-HANDLE-001: a handle that was issued to one user works for another.

use super::{Case, Confidence, Finding, Rule, Severity};

pub static RULE: Rule = Rule {
    id: "SPY-HANDLE-001",
    name: "foreign handle",
    fix: "Store the owner with each handle, and compare it with the caller on every use.",
    check,
};

fn check(case: &Case) -> Vec<Finding> {
    let findings =
        case.handles().filter(|(issuer, _)| !issuer.adopts).flat_map(|(issuer, story)| {
            // An anonymous session belongs to whoever then logs in to it.
            let is_anonymous =
                case.users.get(&*story.issued.user).is_some_and(|user| user.is_channel())
                    && issuer.is_session;
            let foreign = story.accepted().filter(move |used| {
                used.party.user != story.issued.user && !used.was_given && !is_anonymous
            });
            // The reply that gave it to them may be among what was lost.
            foreign
                .filter(|used| !case.model.coverage.has_gap(story.issued.at_ns, used.party.at_ns))
                .map(move |used| {
                    Finding::new(
                        &RULE,
                        Severity::High,
                        Confidence::Observed,
                        "A handle that was issued to one user works for another".into(),
                    )
                    .seen(&story.issued, story.issuance())
                    .seen(&used.party, "presented it, and it was accepted")
                    .in_state(issuer.store.as_ref())
                    .about(&story.issued.tool)
                    .between(&story.issued, &used.party)
                    .handed(Some(&story.issued), &used.party)
                })
        });
    findings.collect()
}
