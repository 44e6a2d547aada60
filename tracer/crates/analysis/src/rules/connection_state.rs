//! SPY-POOL-001: a pooled connection serves one user under a setting that was made for another.

use super::{Finding, Rule, RuleContext};
use skillspy_event::exposure::{Reason, Route};

pub static RULE: Rule = Rule {
    id: "SPY-POOL-001",
    name: "connection state",
    fix: "Make the setting at each use of a connection, with SET LOCAL inside a transaction.",
    advice: "In {readers}, make the setting ({place}) at each use of a connection, with SET LOCAL inside a transaction.",
    check,
};

fn check(context: &RuleContext) -> Vec<Finding> {
    let groups =
        || context.exposures.iter().filter(|group| matches!(group.route, Route::Connection(_)));
    // The older connections of a pool most likely have the setting that its newer ones were seen to get.
    let named =
        groups().find(|group| group.exposures().any(|exposure| exposure.reason == Reason::Setting));
    let mut findings = Vec::new();
    for group in groups() {
        let is_named = group.exposures().any(|exposure| exposure.reason == Reason::Setting);
        let place = named.filter(|_| !is_named).unwrap_or(group).route.place();
        let found = group.findings(context, &RULE, "On a pooled connection, one user gets");
        findings.extend(found.into_iter().map(|finding| finding.in_state(place)));
    }
    findings
}
