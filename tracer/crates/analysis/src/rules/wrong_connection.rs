//! SPY-ROUTE-001: the reply to one user's request is written to another's connection.

use super::{Confidence, Finding, Rule, RuleContext, Severity, blame::reached};

pub static RULE: Rule = Rule {
    id: "SPY-ROUTE-001",
    name: "wrong connection",
    fix: "Use one transport and one server for each session, or for each request if there are no sessions.",
    advice: "Use one transport and one server for each session, or for each request if there are no sessions.",
    check,
};

const SUMMARY: &str = "The reply to one user's request goes out on another's connection";

fn check(context: &RuleContext) -> Vec<Finding> {
    let misrouted = context
        .blame
        .unplaced
        .iter()
        .filter_map(|crossing| Some((crossing, crossing.misrouted.as_ref()?)));
    // The table that mixes up the replies is the same for all of them, and polls see it only now and then.
    let table = misrouted.clone().find_map(|(_, misrouting)| misrouting.through.as_ref());
    let by_data = misrouted
        .filter(|(crossing, _)| !crossing.predates || crossing.names_writer_alone)
        .map(|(crossing, _)| {
            let confidence =
                if crossing.class.is_own() { Confidence::Proven } else { Confidence::Observed };
            Finding::new(&RULE, Severity::Critical, confidence, SUMMARY.into())
                .seen(
                    &crossing.writer,
                    "had a request open under the same JSON-RPC id, and did not get its reply",
                )
                .seen(&crossing.reader, reached(crossing, crossing.class, &crossing.writer.user))
                .times(crossing.count)
                .between(&crossing.writer, &crossing.reader)
                .handed(Some(&crossing.writer), &crossing.reader)
                .replied(&crossing.writer.user, &crossing.reader)
        });
    let by_id = context.model.facts.strays.counted().map(|((sent_to, meant_for), count)| {
        let mut finding =
            Finding::new(&RULE, Severity::Critical, Confidence::Observed, SUMMARY.into())
                .seen(meant_for, "had a request open");
        finding.sources.has_strays = true;
        context
            .seen_or_later(finding, sent_to, "got a reply with that request's id")
            .times(count)
            .between(meant_for, sent_to)
            .handed(Some(meant_for), sent_to)
    });
    by_data.chain(by_id).map(|finding| finding.in_state(table)).collect()
}
