//! What the trace saw, missed and cost, in the JSON report.

use serde::Serialize;
use skillspy_analysis::{Analysis, gaps, waits};
use skillspy_event::{
    Delivery, Group, Nanos, Skip,
    gaps::{Dropped, GapCode},
};
use std::collections::BTreeMap;

#[derive(Serialize)]
pub struct Coverage<'a> {
    lost_events: u64,
    /// The upstream calls that are in no request's waits.
    untied_calls: Option<u64>,
    attributed_share: f64,
    /// Shares of one core: over the whole trace, over its most expensive 10 s, and what was
    /// allowed.
    overhead_share: Option<f64>,
    peak_overhead_share: Option<f64>,
    budget_share: Option<f64>,
    /// What the tracer itself used.
    tracer_share: Option<f64>,
    tracer_peak_rss_bytes: Option<u64>,
    probes_on_ns: BTreeMap<Group, Nanos>,
    probes_cost_ns: &'a BTreeMap<Group, Nanos>,
    probes_windows: BTreeMap<Group, u64>,
    skipped: &'a BTreeMap<Skip, u64>,
    user_hints: BTreeMap<&'a str, u64>,
    dropped: &'a BTreeMap<Dropped, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    export: Option<&'a Delivery>,
    blind_spots: Vec<&'a str>,
    gaps: Vec<Gap<'a>>,
}

#[derive(Serialize)]
struct Gap<'a> {
    code: GapCode,
    hides_leaks: bool,
    text: &'a str,
    fix: Option<&'static str>,
    accepted: bool,
}

pub fn coverage<'a>(analysis: &'a Analysis) -> Coverage<'a> {
    let Analysis { model, users, .. } = analysis;
    Coverage {
        lost_events: model.coverage.lost_events(),
        untied_calls: waits::are_known(model).then_some(model.calls.untied),
        attributed_share: analysis.attributed_share,
        probes_on_ns: model
            .coverage
            .groups()
            .map(|group| (group, model.best_coverage(group).on_ns(group, model.now_ns)))
            .collect(),
        overhead_share: model.cost.share(),
        peak_overhead_share: model.cost.peak_share(),
        budget_share: model.header.budget,
        tracer_share: model.cost.tracer_share(),
        tracer_peak_rss_bytes: model.cost.tracer.map(|usage| usage.peak_rss_bytes),
        probes_cost_ns: &model.cost.spent_ns,
        probes_windows: model
            .coverage
            .groups()
            .map(|group| (group, model.best_coverage(group).windows(group)))
            .collect(),
        skipped: &model.coverage.skipped,
        user_hints: gaps::user_hints(model, users).into_iter().collect(),
        dropped: &model.facts.dropped,
        export: model.coverage.export.as_ref(),
        blind_spots: analysis.gaps.iter().map(|gap| &*gap.text).collect(),
        gaps: analysis.gaps.iter().map(gap).collect(),
    }
}

fn gap(gap: &gaps::Gap) -> Gap<'_> {
    Gap {
        code: gap.code,
        hides_leaks: gap.code.hides_leaks(),
        text: &gap.text,
        fix: gap.code.hazard().map(|hazard| hazard.fix),
        accepted: gap.is_accepted,
    }
}
