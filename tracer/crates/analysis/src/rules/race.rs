//! SA-SKL-SESS-001: a request writes a variable and yields, another overwrites it, and the first reads it.

use super::{Confidence, Finding, Rule, RuleContext, Severity, blame::Leak};
use skillspy_event::facts::Shape;

pub static RULE: Rule = Rule {
    id: "SA-SKL-SESS-001",
    name: "race on shared state",
    fix: "Pass the value as an argument, or keep it in an AsyncLocalStorage.",
    check,
};

/// Tells a race from a stale value. Requests also overlap by chance, so this is decided for a tool and a
/// variable as a whole. A tool that writes the variable itself races if most of its reads overlap with the
/// writer's request. Any other tool races only if the writer is always still in flight.
pub fn is_race(context: &RuleContext, leak: &Leak) -> bool {
    let tool = &leak.crossing.reader.tool;
    let at_place =
        context.blame.shaped(Shape::Slot).filter(|other| other.holder.place == leak.holder.place);
    let mut reads = at_place
        .clone()
        .filter(|other| other.crossing.reader.tool == *tool)
        .map(|other| other.holder);
    if at_place.into_iter().any(|other| other.holder.write.tool == *tool) {
        return 2 * reads.clone().filter(|holder| holder.is_concurrent).count() > reads.count();
    }
    reads.all(|holder| holder.was_writer_in_flight)
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let crossed = context
        .blame
        .shaped(Shape::Slot)
        .filter(|leak| leak.holder.class.is_own() && is_race(context, leak));
    let crossed = crossed.map(|leak| {
        leak.finding(
            &RULE,
            Severity::Critical,
            "One user's request reads what another's has just written",
        )
    });

    let overwrites = context.model.facts.overwrites.values().flat_map(|tally| tally.counted());
    let overwritten = overwrites.map(|(seen, count)| {
        let summary = "A request reads back a value that another user's request has replaced";
        Finding::new(&RULE, Severity::High, Confidence::Observed, summary.into())
            .seen(&seen.write, format!("wrote {} and yielded", seen.place.path))
            .seen(&seen.overwrite, "overwrote it")
            .seen(&seen.read, format!("went on, and read {}'s value", seen.overwrite.user))
            .in_state(Some(&seen.place))
            .times(count)
            .between(&seen.write, &seen.overwrite)
            .handed(Some(&seen.overwrite), &seen.read)
    });
    crossed.chain(overwritten).collect()
}
