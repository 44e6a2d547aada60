//! SA-SKL-SESS-002: a step succeeds on a handle without the step that must come before it.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use crate::model::facts::HandleHistory;
use skillspy_event::facts::{Carrier, HandleUse, Issuer};
use std::{collections::BTreeMap, sync::Arc};

pub static RULE: Rule = Rule {
    id: "SA-SKL-SESS-002",
    name: "skipped step",
    fix: "Keep the workflow's stage with its handle, and refuse a step that comes out of turn.",
    check,
};

const CONVINCING_FLOWS: usize = 8;

/// The first success of `step`, and whether `earlier` had succeeded by then.
fn reaches<'a>(
    context: &RuleContext,
    history: &'a HandleHistory,
    earlier: &str,
    step: &str,
) -> Option<(&'a HandleUse, bool)> {
    let used = history.accepted().find(|used| &*used.party.tool == step)?;
    let came_first = &*history.issued.tool == earlier
        || history
            .accepted()
            .any(|other| &*other.party.tool == earlier && other.party.at_ns <= used.party.at_ns);
    // The missing step may be among what was lost.
    (came_first || !context.model.coverage.has_gap(history.issued.at_ns, used.party.at_ns))
        .then_some((used, came_first))
}

fn skipped(
    issuer: &Issuer,
    history: &HandleHistory,
    used: &HandleUse,
    earlier: &str,
    severity: Severity,
    why: &str,
) -> Finding {
    let step = &used.party.tool;
    let confidence =
        if severity == Severity::Critical { Confidence::Observed } else { Confidence::Suspected };
    let mut finding = Finding::new(
        &RULE,
        severity,
        confidence,
        format!("{step} succeeds without {earlier}, {why}"),
    )
    .seen(&history.issued, history.issuance())
    .seen(&used.party, format!("succeeded on it with no {earlier} before"));
    finding.tools.insert(earlier.into());
    finding
        .in_state(issuer.store.as_ref().filter(|_| issuer.carrier != Carrier::Transport))
        .about(step)
}

fn declared(context: &RuleContext) -> Vec<Finding> {
    let facts = &context.model.facts;
    let pairs = context.policy.workflows.iter().flat_map(|workflow| workflow.steps.windows(2));
    let findings = pairs.flat_map(|pair| {
        let (earlier, step) = (pair[0].as_str(), pair[1].as_str());
        facts.histories.values().filter_map(move |history| {
            let (issuer, (used, came_first)) =
                (facts.issuers.get(&history.issuer)?, reaches(context, history, earlier, step)?);
            // A call also presents its session, and ids from elsewhere, which are not this flow's.
            let is_of_workflow = context.policy.workflows.iter().any(|workflow| {
                workflow.steps.first().is_some_and(|first| **first == *history.issued.tool)
            });
            let is_the_flow = is_of_workflow
                || issuer.accepted_by.iter().any(|tool| &**tool == earlier)
                    && (issuer.carrier == Carrier::Reply || !used.has_other_handle);
            (!came_first && is_the_flow).then(|| {
                skipped(
                    issuer,
                    history,
                    used,
                    earlier,
                    Severity::Critical,
                    "which the config puts first",
                )
            })
        })
    });
    findings.collect()
}

fn learnt(context: &RuleContext) -> Vec<Finding> {
    let mut flows: BTreeMap<(u32, &Arc<str>, &Arc<str>), Vec<_>> = BTreeMap::new();
    for (issuer, history) in
        context.handles().filter(|(issuer, _)| issuer.carrier != Carrier::Transport)
    {
        let pairs = issuer
            .changed_by
            .iter()
            .flat_map(|earlier| issuer.accepted_by.iter().map(move |step| (earlier, step)));
        for (earlier, step) in pairs.filter(|(earlier, step)| earlier != step) {
            let flow = reaches(context, history, earlier, step)
                .map(|(used, came_first)| (issuer, history, used, came_first));
            flows.entry((issuer.id, earlier, step)).or_default().extend(flow);
        }
    }
    let findings = flows.iter().flat_map(|((_, earlier, _), flows)| {
        let orderly = flows.iter().filter(|flow| flow.3).count();
        let why = format!("which came first in {orderly} of {} flows", flows.len());
        let is_custom = orderly >= CONVINCING_FLOWS && 5 * orderly >= 4 * flows.len();
        let skips = flows.iter().filter(move |flow| is_custom && !flow.3);
        skips.map(move |(issuer, history, used, _)| {
            skipped(issuer, history, used, earlier, Severity::Medium, &why)
        })
    });
    findings.collect()
}

fn check(context: &RuleContext) -> Vec<Finding> {
    let mut findings = declared(context);
    let is_declared = |finding: &Finding| {
        context
            .policy
            .workflows
            .iter()
            .any(|workflow| workflow.steps.iter().any(|step| **step == *finding.subject))
    };
    findings.extend(learnt(context).into_iter().filter(|finding| !is_declared(finding)));
    findings
}
