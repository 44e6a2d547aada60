//! SA-SKL-MEM-001: a request reads what another user's finished request left in a slot.

use super::{Finding, Rule, RuleContext, Severity, blame::Leak, race::is_race};
use skillspy_event::facts::{Basis, Privacy, Shape};
use std::collections::BTreeSet;

pub static RULE: Rule = Rule {
    id: "SA-SKL-MEM-001",
    name: "stale value",
    fix: "Keep the value in the request, or under the user's key.",
    check,
};

const CONVINCING_WRITES: usize = 3;

/// A public value is refreshed by whoever comes and served to the next. Results are replaced by
/// every call, with what its arguments asked for.
fn holds_results(leaks: &[&Leak], leak: &Leak) -> bool {
    let here = || leaks.iter().filter(|other| other.holder.spot == leak.holder.spot);
    let writes: BTreeSet<_> = here().map(|other| other.holder.write.request).collect();
    let writers: BTreeSet<_> = here().map(|other| &other.holder.write.user).collect();
    let served = here().filter(|other| {
        other.crossing.reader.tool == leak.holder.write.tool
            && other.holder.basis >= Basis::Fresh
            && !other.holder.is_concurrent
    });
    // A search may also come upon the last one's results by itself.
    let is_served_from_slot = 5 * served.count() > here().count();
    leak.holder.depends_on_request
        && writes.len() >= CONVINCING_WRITES
        && writers.len() > 1
        && !is_served_from_slot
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
        (is_private || holds_results(&leaks, leak)).then(|| {
            leak.finding(
                &RULE,
                Severity::High,
                "One user gets the results that another's request left behind",
            )
        })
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
