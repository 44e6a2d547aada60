//! Findings and their evidence, in the JSON report.

use crate::report::{check, findings};
use serde::Serialize;
use skillspy_analysis::{
    model::{Model, suspect_replies::LogIds},
    rules::{self, Confidence, Severity},
    words,
};
use skillspy_event::{Frame, Nanos, Seq, TargetInfo};
use std::{collections::BTreeSet, sync::Arc};

#[derive(Serialize)]
pub struct Finding<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    reproduction: Option<&'a skillspy_event::check::Reproduction>,
    id: &'a str,
    rule: &'a str,
    name: &'a str,
    severity: Severity,
    confidence: Confidence,
    summary: &'a str,
    state: Option<&'a str>,
    place: Option<&'a str>,
    /// Whole paths, as `state` is.
    candidates: Vec<&'a str>,
    function: Option<&'a str>,
    /// Of the function if there is one, and else of the state.
    file: Option<Arc<str>>,
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    excerpt: Option<&'a str>,
    tools: &'a BTreeSet<Arc<str>>,
    users: &'a BTreeSet<Arc<str>>,
    /// Only where several were traced.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    processes: Vec<&'a TargetInfo>,
    count: u64,
    count_is_exact: bool,
    fix: &'a str,
    /// The fix, with this finding's names in it.
    advice: String,
    evidence: Vec<Evidence<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
}

impl<'a> Finding<'a> {
    pub fn with_reason(self, reason: &'a str) -> Self {
        Self { reason: Some(reason), ..self }
    }
}

#[derive(Serialize)]
struct Evidence<'a> {
    /// Which occurrence it is part of.
    example: usize,
    at_ns: Nanos,
    time: String,
    request: Option<Seq>,
    request_id: Option<Arc<str>>,
    trace_id: Option<Arc<str>>,
    user: Option<&'a str>,
    tool: Option<&'a str>,
    what: &'a str,
    /// Innermost first. Empty where no probe saw it happen.
    stack: Vec<&'a Frame>,
}

pub fn finding<'a>(model: &'a Model, finding: &'a rules::Finding) -> Finding<'a> {
    let evidence = |(example, seen): (usize, &'a rules::Evidence)| {
        let by = seen.by.as_ref();
        let at_ns = by.map_or(model.now_ns, |by| by.at_ns);
        let LogIds { request_id, trace_id } =
            by.map(|by| LogIds::of(by.request, &model.requests)).unwrap_or_default();
        Evidence {
            example,
            at_ns,
            time: words::utc(&model.header, at_ns),
            request_id,
            trace_id,
            request: by.map(|by| by.request),
            user: by.map(|by| &*by.user),
            tool: by.map(|by| &*by.tool),
            what: &seen.what,
            stack: by
                .and_then(|by| by.stack)
                .into_iter()
                .flat_map(|stack| model.profile.frames(stack).rev())
                .collect(),
        }
    };
    let examples = finding.examples.iter().enumerate();
    let location = findings::location(finding);
    Finding {
        reproduction: check::reproduction_of(model, finding),
        id: &finding.id,
        rule: finding.rule.id,
        name: finding.rule.name,
        severity: finding.severity,
        confidence: finding.confidence,
        summary: &finding.summary,
        state: finding.state.as_ref().map(|place| &*place.path),
        place: finding.place(),
        candidates: finding.candidates.iter().map(|place| &*place.path).collect(),
        function: finding.function.as_ref().map(|frame| &*frame.function),
        line: location.as_ref().and_then(|location| location.line),
        column: location.as_ref().and_then(|location| location.column),
        excerpt: location.as_ref().and_then(|location| model.profile.source_line(location)),
        file: location.map(|location| location.file),
        tools: &finding.tools,
        users: &finding.users,
        processes: finding
            .processes
            .iter()
            .filter(|_| model.other_processes().next().is_some())
            .map(|&process| model.target_of(process))
            .collect(),
        count: finding.count,
        count_is_exact: finding.count_is_exact,
        fix: finding.rule.fix,
        advice: finding.advice(),
        evidence: examples
            .flat_map(|(index, example)| example.iter().map(move |seen| (index, seen)))
            .map(evidence)
            .collect(),
        reason: finding.silenced.as_deref(),
    }
}
