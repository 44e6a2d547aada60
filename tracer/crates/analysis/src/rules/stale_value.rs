//! SA-SKL-MEM-001: a request reads what another user's finished request left in a variable.

use super::{Finding, Rule, RuleContext, Severity, blame::Leak, race::is_race};
use skillspy_event::facts::{Basis, Privacy, Shape};
use std::collections::BTreeSet;
use tracing::debug;

pub static RULE: Rule = Rule {
    id: "SA-SKL-MEM-001",
    name: "stale value",
    fix: "Keep the value in the request, or under the user's key.",
    advice: "Make {place} a Map with the user as its key, or have {tools} keep the value in the request.",
    check,
};

/// A public value is also replaced now and then, so one or two writes show no pattern.
const MIN_WRITES: usize = 3;
/// If more than one crossing in this many is the writing tool returning the stored value, the variable is
/// a cache. Fewer can be chance: two searches may find the same results.
const CROSSINGS_PER_CHANCE_HIT: usize = 5;

/// Tells one user's results from a public value. Every call replaces results with what its arguments asked
/// for. A public value is refreshed by one call, and then served to later calls of the same tool.
fn holds_results(leaks: &[&Leak], leak: &Leak) -> bool {
    let at_place = || leaks.iter().filter(|other| other.holder.place == leak.holder.place);
    let writes: BTreeSet<_> = at_place().map(|other| other.holder.write.request).collect();
    let writers: BTreeSet<_> = at_place().map(|other| &other.holder.write.user).collect();
    let served = at_place().filter(|other| {
        other.crossing.reader.tool == leak.holder.write.tool
            && other.holder.basis >= Basis::Fresh
            && !other.holder.is_concurrent
    });
    let is_cache = CROSSINGS_PER_CHANCE_HIT * served.count() > at_place().count();
    leak.holder.depends_on_request && writes.len() >= MIN_WRITES && writers.len() > 1 && !is_cache
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let leaks: Vec<&Leak> =
        context.blame.shaped(Shape::Slot).filter(|leak| !is_race(context, leak)).collect();
    let stale = leaks.iter().filter_map(|leak| {
        if leak.holder.class.is_own() {
            return Some(leak.finding(
                &RULE,
                Severity::Critical,
                "One user gets the data that another's request left behind",
            ));
        }
        let tool = &leak.crossing.reader.tool;
        let is_same_call = *tool == leak.holder.write.tool && !leak.holder.depends_on_request;
        let is_private = context.policy.is_private(tool)
            || (is_same_call && context.model.facts.personal_tools.contains(tool))
            || leak.holder.privacy >= Privacy::SaidByUpstream;
        let is_decided =
            context.exposures.iter().any(|group| group.tool == tool && group.is_decided());
        if is_decided && !is_private && !holds_results(&leaks, leak) {
            let summary =
                "One user gets what was fetched for another, whose request left it behind";
            return Some(leak.finding(&RULE, Severity::Medium, summary));
        }
        if !is_private && !holds_results(&leaks, leak) {
            let request = leak.crossing.reader.request;
            debug!(rule = RULE.id, request, "finding dropped: the value may be public");
            return None;
        }
        let summary = "One user gets the results that another's request left behind";
        Some(leak.finding(&RULE, Severity::High, summary))
    });
    let prefilled = context.blame.prefilled.iter().filter(|leak| leak.holder.shape == Shape::Slot);
    stale
        .chain(prefilled.map(|leak| {
            leak.finding(
                &RULE,
                Severity::Medium,
                "A reply names another user, out of a value that was kept before the trace",
            )
        }))
        .collect()
}
