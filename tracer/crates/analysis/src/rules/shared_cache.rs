//! SA-SKL-MEM-003: one user is served a cache entry that another's request filled.

use super::{Finding, Rule, RuleContext, Severity, blame::Leak};
use skillspy_event::{
    exposure::Route,
    facts::{Privacy, Shape},
};

pub static RULE: Rule = Rule {
    id: "SA-SKL-MEM-003",
    name: "shared cache",
    fix: "Put the user in the cache key, or cache only what is the same for everyone.",
    advice: "In {readers}, put the user or the tenant in the key of {place}, and clear the entries that it has now.",
    check,
};

/// The severity goes by how sure it is that the entry is private. The text gives the reason.
fn severity_of(context: &RuleContext, leak: &Leak) -> (Severity, &'static str) {
    let tool = &leak.crossing.reader.tool;
    match leak.holder.privacy {
        _ if leak.holder.class.is_own() => (Severity::Critical, "which holds that user's own data"),
        Privacy::HoldsOwnData => (Severity::Critical, "which holds that user's own data"),
        Privacy::SaidByUpstream => (Severity::Critical, "which upstream marked as private"),
        _ if context.policy.is_private(tool) => {
            (Severity::Critical, "for a tool that the config calls private")
        }
        _ if context.model.facts.personal_tools.contains(tool) => {
            (Severity::Critical, "though the tool's answer depends on who asks")
        }
        Privacy::FetchedWithCredential => {
            (Severity::Medium, "which was fetched with that user's credential")
        }
        Privacy::Unknown
            if leak.holder.read.is_none()
                && leak.crossing.lineage.is_some_and(|lineage| !lineage.was_fetched) =>
        {
            (Severity::Info, "or the server has worked out the same answer again")
        }
        Privacy::Unknown => (Severity::Low, "which is fine only if it is public. Is it?"),
    }
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let served = context.blame.shaped(Shape::ByArgument).map(|leak| {
        let (severity, reason) = severity_of(context, leak);
        leak.finding(
            &RULE,
            severity,
            &format!("One user is served the entry that another filled, {reason}"),
        )
    });
    let prefilled =
        context.blame.prefilled.iter().filter(|leak| leak.holder.shape == Shape::ByArgument);
    let in_redis = context.exposures.iter().filter(|group| matches!(group.route, Route::Cache(_)));
    served
        .chain(in_redis.flat_map(|group| {
            group.findings(context, &RULE, "Under a key that they share, one user gets")
        }))
        .chain(prefilled.map(|leak| {
            leak.finding(
                &RULE,
                Severity::Medium,
                "A reply names another user, out of an entry that was filled before the trace",
            )
        }))
        .collect()
}
