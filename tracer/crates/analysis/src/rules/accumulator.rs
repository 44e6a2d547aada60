//! SA-SKL-MEM-004: a collection gives one user's data to another, gathers everyone's, or only grows.

use super::{
    Confidence, Finding, Rule, RuleContext, Severity,
    blame::{Leak, data_of, reached},
    growing,
};
use skillspy_event::facts::{Basis, Class, Crossing, Holder, Shape, Sink};
use tracing::debug;

pub static RULE: Rule = Rule {
    id: "SA-SKL-MEM-004",
    name: "accumulator",
    fix: "Keep one collection for each user, and give it a size limit or an expiry.",
    advice: "Give {place} a size limit or an expiry. If it holds users' data from {tools}, keep one for each user.",
    check,
};

/// Reports own data that crossed with no place to blame, in a recording from before SPY-LEAK-001.
fn unplaced(context: &RuleContext, crossing: &Crossing) -> Option<Finding> {
    // Other rules report misrouted replies and upstream calls.
    if crossing.lineage.is_some() || crossing.misrouted.is_some() || crossing.sink != Sink::Reply {
        return None;
    }
    if crossing.predates {
        let request = crossing.reader.request;
        debug!(rule = RULE.id, request, "finding dropped: the value was there before it was sent");
        return None;
    }
    let (severity, summary) = match crossing.class {
        Class::Sent if context.policy.is_private(&crossing.reader.tool) => {
            (Severity::High, "A private tool gives one user another's data")
        }
        Class::Sent if crossing.holders.is_empty() => (
            Severity::Info,
            "One user's data reaches another, perhaps through a file or a database",
        ),
        Class::Sent => (
            Severity::Low,
            "One user's data reaches another, and the way that it took was not seen",
        ),
        Class::Identity if crossing.names_writer_alone => {
            (Severity::Low, "A reply names another user, and where the name came from was not seen")
        }
        _ => return None,
    };
    let finding = Finding::new(&RULE, severity, Confidence::Suspected, summary.into())
        .seen(&crossing.writer, format!("sent their {}", data_of(crossing.class)))
        .seen(&crossing.reader, reached(crossing, crossing.class, &crossing.writer.user));
    Some(
        finding
            .about(&crossing.reader.tool)
            .times(crossing.count)
            .between(&crossing.writer, &crossing.reader)
            .handed(Some(&crossing.writer), &crossing.reader)
            .replied(&crossing.writer.user, &crossing.reader),
    )
}

/// If one object keeps the data in several collections and no read was seen, any of them may have leaked
/// it. A recording from before findings had candidates blames each.
fn with_siblings<'a>(leak: &Leak<'a>) -> impl Iterator<Item = Leak<'a>> + use<'a> {
    let leak = *leak;
    let object_of =
        |holder: &'a Holder| Some((&holder.place.file, holder.place.path.rsplit_once('.')?.0));
    let siblings = leak.crossing.holders.iter().filter(move |other| {
        let is_alike = (other.shape, other.basis, other.class)
            == (Shape::Accumulated, Basis::Fresh, leak.holder.class);
        leak.holder.read.is_none()
            && leak.crossing.lineage.is_none()
            && is_alike
            && other.place != leak.holder.place
            && object_of(other).is_some()
            && object_of(other) == object_of(leak.holder)
    });
    [leak].into_iter().chain(siblings.map(move |holder| Leak { holder, is_certain: false, ..leak }))
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let returned = context.blame.shaped(Shape::Accumulated).flat_map(with_siblings).map(|leak| {
        if leak.holder.class.is_own() {
            leak.finding(
                &RULE,
                Severity::Critical,
                "A collection gives one user's own data to another",
            )
        } else {
            leak.finding(
                &RULE,
                Severity::Medium,
                "A collection gives one user what was fetched for another",
            )
        }
    });
    returned
        .chain(growing::findings(context))
        .chain(context.blame.unplaced.iter().filter_map(|crossing| unplaced(context, crossing)))
        .collect()
}
