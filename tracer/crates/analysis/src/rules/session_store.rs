//! SA-SKL-MEM-002: a store of handles that can be guessed, that gives away entries, or that only fills.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use skillspy_event::facts::{Carrier, Issuer, Pattern, PlaceRef, Shape};
use tracing::debug;

pub static RULE: Rule = Rule {
    id: "SA-SKL-MEM-002",
    name: "unsafe session store",
    fix: "Issue ids from crypto.randomUUID(), check each entry's owner, and expire entries.",
    advice: "Make the keys of {place} with crypto.randomUUID(), have {tools} check each entry's owner, and expire entries.",
    check,
};

/// Whether handles are the keys of this place.
pub fn is_store(context: &RuleContext, place: &PlaceRef) -> bool {
    context.model.facts.issuers.values().any(|issuer| issuer.store.as_deref() == Some(place))
}

fn guessable(issuer: &Issuer) -> Option<Finding> {
    let pattern = issuer.pattern?;
    let accepted = issuer.accepted.as_ref()?;
    // Guessing an id that leads to no state, such as an offset into a list, gains nothing.
    let opens_state =
        issuer.store.is_some() || issuer.is_session || issuer.carrier == Carrier::Cookie;
    if !opens_state {
        debug!(rule = RULE.id, issuer = issuer.id, "finding dropped: the ids lead to no state");
        return None;
    }
    let kind = if pattern == Pattern::Counter { "counter" } else { "timestamp" };
    let summary = format!("Handles are {kind}s, so one user can work out another's");
    let mut finding = Finding::new(&RULE, Severity::Critical, Confidence::Observed, summary)
        .seen(&issuer.first, format!("was issued a {kind} as a handle"))
        .seen(accepted, "presented such a handle, and it was accepted")
        .in_state(issuer.store.as_ref())
        .about(&issuer.first.tool)
        .times(issuer.issued);
    finding.tools.extend(issuer.accepted_by.iter().cloned());
    Some(finding)
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let guessable = context.model.facts.issuers.values().filter_map(guessable);
    let given = context.blame.shaped(Shape::ByHandle).map(|leak| {
        leak.finding(
            &RULE,
            Severity::Critical,
            "One user is given the entry behind another's handle",
        )
    });
    let prefilled =
        context.blame.prefilled.iter().filter(|leak| leak.holder.shape == Shape::ByHandle);
    let prefilled = prefilled.map(|leak| {
        leak.finding(
            &RULE,
            Severity::Medium,
            "A reply names another user, out of an entry from before the trace",
        )
    });
    let growing = context.growth.iter().filter(|growth| is_store(context, &growth.place));
    guessable
        .chain(given)
        .chain(prefilled)
        .chain(growing.map(|growth| growth.finding(&RULE, "Entries pile up")))
        .collect()
}
