//! The JSON report. Programs rely on its fields: add to them, and never change one.

mod incident;

pub use incident::diff;

use super::{caveat, findings, memory, tables};
use serde::Serialize;
use serde_json::Value;
use skillspy_analysis::{
    Analysis, gaps,
    model::{
        Model, RequestRow, StateRow, UserRow, calls::ShapeRow, interleavings,
        suspect_replies::LogIds,
    },
    rules::{self, Confidence, Severity},
    verdict::Verdict,
    waits, words,
};
use skillspy_event::{
    Delivery, Frame, Group, Kind, Nanos, Origin, Seq, Skip, TargetInfo, Transport,
    calls::{Protocol, UpstreamTiming},
    facts::Credential,
    gaps::{Dropped, GapCode},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    io::{Result, Write},
    sync::Arc,
};

const SCHEMA: u32 = 1;

#[derive(Serialize)]
struct Dump<'a> {
    schema: u32,
    target: &'a TargetInfo,
    state: Vec<State<'a>>,
    memory: Value,
}

#[derive(Serialize)]
struct Report<'a> {
    /// Says what `keep_values` means, where that is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    warning: Option<&'static str>,
    keep_values: bool,
    pseudonymized: bool,
    verdict: Verdict,
    /// Only where `skillspy check` has made the traffic.
    #[serde(skip_serializing_if = "Option::is_none")]
    check: Option<Value>,
    #[serde(flatten)]
    dump: Dump<'a>,
    started_unix_ms: u64,
    duration_ns: Nanos,
    findings: Vec<Finding<'a>>,
    silenced: Vec<Finding<'a>>,
    exposures: Vec<incident::Exposure<'a>>,
    exposure_summary: incident::Summary<'a>,
    latency: Vec<incident::Tool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    subprocesses: Vec<Subprocess<'a>>,
    users: Vec<User<'a>>,
    upstream: Vec<Upstream<'a>>,
    calls: Vec<CallShape<'a>>,
    requests: Vec<Request<'a>>,
    random: Vec<RandomSite<'a>>,
    coverage: Coverage<'a>,
}

#[derive(Serialize)]
struct Subprocess<'a> {
    #[serde(flatten)]
    target: &'a TargetInfo,
    memory: Value,
}

#[derive(Serialize)]
struct State<'a> {
    path: &'a str,
    file: &'a str,
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<u32>,
    /// Only where several processes were traced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    worker: Option<u32>,
    origin: Origin,
    kind: Kind,
    size_first: u64,
    size_last: u64,
    bytes: Option<u64>,
    /// Pairs of a time and a size, for state that changed.
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    sizes: &'a [(Nanos, u64)],
    #[serde(skip_serializing_if = "Vec::is_empty")]
    added_by: Vec<Adder<'a>>,
}

#[derive(Serialize)]
struct Adder<'a> {
    user: Option<&'a str>,
    tool: Option<&'a str>,
    entries: u64,
}

#[derive(Serialize)]
struct User<'a> {
    user: &'a str,
    user_source: &'a str,
    tenant: Option<&'a str>,
    tenant_source: Option<&'a str>,
    requests: u64,
    errors: u64,
    cpu_ns: Nanos,
}

#[derive(Serialize)]
struct Request<'a> {
    seq: Seq,
    rpc_id: &'a str,
    method: &'a str,
    tool: Option<&'a str>,
    user: &'a str,
    user_source: &'a str,
    session: Option<&'a str>,
    transport: Transport,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    is_route: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    worker: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<&'a str>,
    time: String,
    request_id: Option<&'a str>,
    trace_id: Option<&'a str>,
    start_ns: Nanos,
    end_ns: Option<Nanos>,
    queued_ns: Option<Nanos>,
    blocked_by: Option<Seq>,
    waits: Option<Vec<incident::Wait>>,
    outcome: &'static str,
    cpu_ns: Nanos,
    slices: u64,
    random_calls: Option<u64>,
    interleaved_with: Vec<Seq>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    calls: Vec<Call<'a>>,
    /// Counts those that `calls` has no room for.
    #[serde(skip_serializing_if = "Option::is_none")]
    unlisted_calls: Option<u64>,
}

#[derive(Serialize)]
struct Call<'a> {
    protocol: Protocol,
    shape: &'a str,
    start_ns: Nanos,
    end_ns: Nanos,
    failed: bool,
}

#[derive(Serialize)]
struct CallShape<'a> {
    /// Both are null in the row for the shapes that found no room.
    protocol: Option<Protocol>,
    shape: Option<&'a str>,
    calls: u64,
    failed: u64,
    wall_ns: Nanos,
    slowest_ns: Nanos,
}

#[derive(Serialize)]
struct RandomSite<'a> {
    function: &'a str,
    file: &'a str,
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    column: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    excerpt: Option<&'a str>,
    calls: u64,
    users: Vec<&'a str>,
    /// The tools that issue something with its numbers in it.
    in_handles_of: BTreeSet<&'a str>,
    /// Of its first call, innermost first.
    stack: Vec<&'a Frame>,
}

#[derive(Serialize)]
struct Finding<'a> {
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

#[derive(Serialize)]
struct Upstream<'a> {
    user: Option<&'a str>,
    host: &'a str,
    credential: &'a Credential,
    calls: u64,
}

#[derive(Serialize)]
struct Coverage<'a> {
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

pub fn dump(model: &Model, out: &mut dyn Write) -> Result<()> {
    write(&dump_of(model), out)
}

pub fn report(analysis: &Analysis, out: &mut dyn Write) -> Result<()> {
    let Analysis { model, users, findings, silenced, .. } = analysis;
    let upstream = tables::upstream_calls(model).into_iter();
    let requests = model.requests.rows().zip(interleavings(model.requests.rows()));
    let report = Report {
        warning: caveat(&model.header).filter(|_| model.header.keep_values),
        pseudonymized: model.header.pseudonymized,
        verdict: Verdict::of(analysis),
        check: model.header.check.zip(model.checked.as_ref()).map(|(check, results)| {
            serde_json::json!({ "seed": check.seed, "is_client_view": check.is_client_view, "tested": results.tested, "untested": results.untested })
        }),
        keep_values: model.header.keep_values,
        dump: dump_of(model),
        findings: findings.iter().map(|found| finding(model, found)).collect(),
        silenced: silenced.iter().map(|found| finding(model, found)).collect(),
        exposures: incident::exposures(analysis),
        exposure_summary: incident::summary(analysis),
        latency: incident::latency(model),
        upstream: upstream
            .map(|((user, host, credential), calls)| Upstream { user, host, credential, calls })
            .collect(),
        calls: call_shapes(model),
        started_unix_ms: model.header.started_unix_ms,
        duration_ns: model.now_ns,
        subprocesses: model
            .other_processes()
            .map(|other| Subprocess {
                target: &other.target,
                memory: memory::json::of(
                    &other.memory,
                    memory::Answer::of(&other.memory),
                    other.rss_bytes,
                    None,
                    model.header.started_unix_ms,
                ),
            })
            .collect(),
        users: users.iter().map(user).collect(),
        requests: requests.map(|(row, others)| request(model, row, others)).collect(),
        random: random_sites(model),
        coverage: Coverage {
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
        },
    };
    write(&report, out)
}

fn write(document: &impl Serialize, out: &mut dyn Write) -> Result<()> {
    serde_json::to_writer(&mut *out, document)?;
    writeln!(out)
}

fn dump_of(model: &Model) -> Dump<'_> {
    let state = model.state.rows().into_iter().map(|row| state(model, row)).collect();
    Dump {
        schema: SCHEMA,
        target: &model.header.target,
        state,
        memory: memory::json::of(
            &model.memory,
            memory::Answer::of_trace(model),
            model.rss_bytes,
            model.limit_bytes,
            model.header.started_unix_ms,
        ),
    }
}

fn state<'a>(model: &'a Model, row: &'a StateRow) -> State<'a> {
    let adders =
        tables::adders(model, row).into_iter().map(|(adder, entries)| (adder.unzip(), entries));
    State {
        added_by: adders.map(|((user, tool), entries)| Adder { user, tool, entries }).collect(),
        path: &row.place.path,
        file: &row.place.file,
        line: row.place.line,
        column: row.place.column,
        pid: model.pid_among_several(row.process),
        host: model.host_among_several(row.process),
        worker: row.place.worker,
        origin: row.place.origin,
        kind: row.kind,
        size_first: row.size_first(),
        size_last: row.size_last(),
        bytes: row.bytes,
        sizes: if row.history.len() > 1 { &row.history } else { &[] },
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

fn user(row: &UserRow) -> User<'_> {
    User {
        user: &row.user,
        user_source: row.source.as_str(),
        tenant: row.tenant.as_ref().map(|tenant| &*tenant.name),
        tenant_source: row.tenant.as_ref().map(|tenant| &*tenant.source),
        requests: row.requests,
        errors: row.errors,
        cpu_ns: row.cpu_ns,
    }
}

fn request<'a>(model: &'a Model, row: &'a RequestRow, interleaved_with: Vec<Seq>) -> Request<'a> {
    let request = &row.request;
    Request {
        seq: request.seq,
        rpc_id: &request.rpc_id,
        method: &request.method,
        tool: request.tool.as_deref(),
        user: &request.caller.user,
        user_source: request.caller.user_source.as_str(),
        session: request.caller.session.as_deref(),
        transport: request.transport,
        is_route: request.is_route,
        worker: model.target_of(row.process).worker,
        pid: model.pid_among_several(row.process),
        host: model.host_among_several(row.process),
        time: words::utc(&model.header, request.at_ns),
        request_id: request.request_id.as_deref(),
        trace_id: request.trace_id(),
        queued_ns: request.queued_ns,
        blocked_by: waits::blocked_by(model, row),
        waits: waits::are_known(model).then(|| incident::waits(model, row)),
        start_ns: request.at_ns,
        end_ns: row.reply.map(|reply| reply.at_ns),
        outcome: tables::outcome(row),
        cpu_ns: row.cpu_ns,
        slices: row.slices,
        random_calls: model.is_followed(row).then_some(row.draws),
        interleaved_with,
        calls: model.calls.listed(request.seq).into_iter().map(call).collect(),
        unlisted_calls: Some(model.calls.unlisted(request.seq)).filter(|&count| count > 0),
    }
}

fn call(call: &UpstreamTiming) -> Call<'_> {
    Call {
        protocol: call.protocol,
        shape: &call.shape,
        start_ns: call.at_ns,
        end_ns: call.at_ns.saturating_add(call.wall_ns),
        failed: call.failed,
    }
}

fn call_shapes(model: &Model) -> Vec<CallShape<'_>> {
    let rows = model.calls.shapes().into_iter().map(|ShapeRow { shape, totals }| CallShape {
        protocol: shape.map(|shape| shape.protocol),
        shape: shape.map(|shape| &*shape.text),
        calls: totals.calls,
        failed: totals.failed,
        wall_ns: totals.wall_ns,
        slowest_ns: totals.slowest_ns,
    });
    rows.collect()
}

fn random_sites(model: &Model) -> Vec<RandomSite<'_>> {
    let sites = model.profile.sites().into_iter().map(|(frame, site)| {
        let mut users: Vec<&str> = site.users.iter().map(|user| &**user).collect();
        users.sort_unstable();
        RandomSite {
            function: frame.map_or("(unknown)", |frame| &frame.function),
            file: frame.map_or("", |frame| &frame.file),
            line: frame.and_then(|frame| frame.line),
            column: frame.and_then(|frame| frame.column),
            excerpt: frame.and_then(|frame| model.profile.source_line(&frame.location())),
            calls: site.calls,
            in_handles_of: tables::handles_reached(model, frame),
            users,
            stack: model.profile.frames(site.stack).rev().collect(),
        }
    });
    sites.collect()
}

fn finding<'a>(model: &'a Model, finding: &'a rules::Finding) -> Finding<'a> {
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
        reproduction: super::check::reproduction_of(model, finding),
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
