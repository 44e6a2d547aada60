//! SA-SKL-SESS-001: a user writes a variable, another overwrites it, and the first reads it.

use super::{
    Confidence, Evidence, Finding, Rule, RuleContext, Severity, blame::Leak, shared_cache,
    stale_value, wrong_credential,
};
use skillspy_event::facts::{Overwrite, Shape};

pub static RULE: Rule = Rule {
    id: "SA-SKL-SESS-001",
    name: "race on shared state",
    fix: "Pass the value as an argument, or keep it in an AsyncLocalStorage.",
    advice: "In {tools}, pass the value as an argument or keep it in an AsyncLocalStorage. All requests share {place}, and another can overwrite it at any await.",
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
        let summary = "One user's request reads what another's has just written";
        let mut finding = leak.finding(&RULE, Severity::Critical, summary);
        if let Some(write) = leak.holder.overwritten.as_ref() {
            let what = format!("wrote their own value to {}, and yielded", leak.holder.place.path);
            finding.examples[0].insert(0, Evidence { by: Some(write.clone()), what });
        }
        finding
    });

    crossed.chain(overwrites(context)).collect()
}

fn spans_calls(seen: &Overwrite) -> bool {
    seen.write.request != seen.read.request
}

/// The races that a watchpoint saw, whether or not anything reached a reply.
fn overwrites(context: &RuleContext) -> Vec<Finding> {
    let all = context.model.facts.overwrites.values().flat_map(|tally| tally.counted());
    let mut all: Vec<_> = all.collect();
    // Where the next call gives the value away, that fault has its finding under another rule.
    if all.iter().any(|(seen, _)| spans_calls(seen)) {
        let rules = [&stale_value::RULE, &shared_cache::RULE, &wrong_credential::RULE];
        let leaks = rules.into_iter().flat_map(|rule| (rule.check)(context));
        let leaking: Vec<_> = leaks
            .filter(|finding| finding.severity >= Severity::High)
            .filter_map(|finding| finding.state)
            .collect();
        all.retain(|(seen, _)| !spans_calls(seen) || !leaking.contains(&seen.place));
    }
    all.into_iter().map(|(seen, count)| overwritten(seen).times(count)).collect()
}

fn overwritten(seen: &Overwrite) -> Finding {
    let (path, other) = (&seen.place.path, &seen.overwrite.user);
    let (summary, wrote, read) = if spans_calls(seen) {
        (
            "A call goes on from what another user's call has left, in place of its own session's",
            format!("wrote {path}"),
            format!("read {other}'s value in a later call"),
        )
    } else {
        (
            "A request reads back a value that another user's request has replaced",
            format!("wrote {path} and yielded"),
            format!("went on, and read {other}'s value"),
        )
    };
    Finding::new(&RULE, Severity::High, Confidence::Observed, summary.into())
        .seen(&seen.write, wrote)
        .seen(&seen.overwrite, "overwrote it")
        .seen(&seen.read, read)
        .in_state(Some(&seen.place))
        .between(&seen.write, &seen.overwrite)
        .handed(Some(&seen.overwrite), &seen.read)
}
