//! SA-SKL-SESS-002: a step succeeds on a handle without the step that must come before it.

use super::{Confidence, Finding, Rule, RuleContext, Severity};
use crate::model::facts::HandleHistory;
use skillspy_event::facts::{Carrier, HandleUse, Issuer};
use std::collections::BTreeMap;
use tracing::debug;

pub static RULE: Rule = Rule {
    id: "SA-SKL-SESS-002",
    name: "skipped step",
    fix: "Keep the workflow's stage with its handle, and refuse a step that comes out of turn.",
    advice: "Keep the workflow's stage with each handle in {place}, and have {tools} refuse a step that comes out of turn.",
    check,
};

/// An order is learnt from this many flows that keep it. Fewer may be one client's habit.
const MIN_ORDERLY_FLOWS: usize = 8;
/// They must also be this share of all flows. A step that is skipped more often is likely optional.
const MIN_ORDERLY_PERCENT: usize = 80;

/// The first success of `step`, and whether `earlier` had succeeded by then.
fn reaches<'a>(
    context: &RuleContext,
    history: &'a HandleHistory,
    earlier: &str,
    step: &str,
) -> Option<(&'a HandleUse, bool)> {
    let used = history.accepted().find(|used| &*used.by.tool == step)?;
    let came_first = &*history.issued.tool == earlier
        || history
            .accepted()
            .any(|other| &*other.by.tool == earlier && other.by.at_ns <= used.by.at_ns);
    if !came_first && context.model.coverage.has_gap(history.issued.at_ns, used.by.at_ns) {
        let request = used.by.request;
        debug!(rule = RULE.id, request, "finding dropped: the earlier step may have been lost");
        return None;
    }
    Some((used, came_first))
}

fn skipped(
    issuer: &Issuer,
    history: &HandleHistory,
    used: &HandleUse,
    earlier: &str,
    severity: Severity,
    why: &str,
) -> Finding {
    let step = &used.by.tool;
    let confidence =
        if severity == Severity::Critical { Confidence::Observed } else { Confidence::Suspected };
    let mut finding = Finding::new(
        &RULE,
        severity,
        confidence,
        format!("{step} succeeds without {earlier}, {why}"),
    )
    .seen(&history.issued, history.issuance())
    .seen(&used.by, format!("succeeded on it with no {earlier} before"));
    finding.tools.insert(earlier.into());
    // The table of MCP sessions is not where a workflow's stage is kept.
    let store = if issuer.carrier == Carrier::Transport { None } else { issuer.store.as_ref() };
    finding.in_state(store).about(step)
}

/// Skips of a step that the config puts first.
fn declared(context: &RuleContext) -> Vec<Finding> {
    let facts = &context.model.facts;
    let pairs = context.policy.workflows.iter().flat_map(|workflow| workflow.steps.windows(2));
    let findings = pairs.flat_map(|pair| {
        let (earlier, step) = (pair[0].as_str(), pair[1].as_str());
        facts.histories.values().filter_map(move |history| {
            let issuer = facts.issuers.get(&history.issuer).filter(|issuer| !issuer.is_row)?;
            let (used, came_first) = reaches(context, history, earlier, step)?;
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

/// One handle on which a step succeeded.
struct Flow<'a> {
    issuer: &'a Issuer,
    history: &'a HandleHistory,
    used: &'a HandleUse,
    /// The earlier step had succeeded before it.
    came_first: bool,
}

/// Skips of a step that changes the handle's state and usually comes first.
fn learnt(context: &RuleContext) -> Vec<Finding> {
    // `check` chooses the order of its calls itself, so nothing can be learnt from that.
    if context.model.header.check.is_some() {
        return Vec::new();
    }
    // The key is an issuer, a step that changes state, and a step that may depend on it.
    let mut flows: BTreeMap<_, Vec<Flow>> = BTreeMap::new();
    for (issuer, history) in
        context.handles().filter(|(issuer, _)| issuer.carrier != Carrier::Transport)
    {
        let pairs = issuer
            .changed_by
            .iter()
            .flat_map(|earlier| issuer.accepted_by.iter().map(move |step| (earlier, step)));
        for (earlier, step) in pairs.filter(|(earlier, step)| earlier != step) {
            let flow = reaches(context, history, earlier, step).map(|(used, came_first)| Flow {
                issuer,
                history,
                used,
                came_first,
            });
            flows.entry((issuer.id, earlier, step)).or_default().extend(flow);
        }
    }
    let mut findings = Vec::new();
    for ((issuer, earlier, _), flows) in &flows {
        let orderly = flows.iter().filter(|flow| flow.came_first).count();
        if orderly < MIN_ORDERLY_FLOWS || 100 * orderly < MIN_ORDERLY_PERCENT * flows.len() {
            if 0 < orderly && orderly < flows.len() {
                let flows = flows.len();
                debug!(rule = RULE.id, issuer, orderly, flows, "finding dropped: no usual order");
            }
            continue;
        }
        let why = format!("which came first in {orderly} of {} flows", flows.len());
        for flow in flows.iter().filter(|flow| !flow.came_first) {
            let Flow { issuer, history, used, .. } = flow;
            findings.push(skipped(issuer, history, used, earlier, Severity::Medium, &why));
        }
    }
    findings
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
