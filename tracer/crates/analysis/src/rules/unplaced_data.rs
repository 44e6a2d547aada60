//! SPY-LEAK-001: private data crossed, and no other rule knows the place.

use super::{Finding, Rule, RuleContext};
use skillspy_event::exposure::Route;

pub static RULE: Rule = Rule {
    id: "SPY-LEAK-001",
    name: "cross-user data",
    fix: "Find what keeps or selects this data without the user or the tenant. If it is shared on purpose, list the tool in shared_tools.",
    advice: "Find what keeps or selects the data of {readers} without the user or the tenant. If it is shared on purpose, list the tool in shared_tools.",
    // It reports what the other rules leave, so `account_for_exposures` runs after them.
    check: |_| Vec::new(),
};

/// Adds each group of exposures to the finding that is its cause. Returns findings for the others.
pub fn account_for_exposures(context: &RuleContext, findings: &mut [Finding]) -> Vec<Finding> {
    let has_own_rule = |route: &Route| {
        matches!(route, Route::Cache(_) | Route::Connection(_) | Route::WrongCredential)
    };
    let mut unplaced = Vec::new();
    for group in context.exposures.iter().filter(|group| !has_own_rule(group.route)) {
        match group.cause(findings) {
            Some(cause) => group.add_to(context, cause),
            None => unplaced.extend(group.findings(context, &RULE, "One user gets")),
        }
    }
    unplaced
}
