//! The JSON report. Programs rely on its fields: add to them, and never change one.

mod coverage;
mod findings;
mod incident;
mod requests;

pub use incident::diff;

use super::{caveat, memory, tables};
use coverage::{Coverage, coverage};
use findings::{Finding, finding};
use requests::{CallShape, Request, call_shapes, request};
use serde::Serialize;
use serde_json::Value;
use skillspy_analysis::{
    Analysis,
    model::{Model, StateRow, UserRow, interleavings},
    verdict::Verdict,
};
use skillspy_event::{Frame, Kind, Nanos, Origin, TargetInfo, facts::Credential};
use std::{
    collections::BTreeSet,
    io::{Result, Write},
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
struct Upstream<'a> {
    user: Option<&'a str>,
    host: &'a str,
    credential: &'a Credential,
    calls: u64,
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
        coverage: coverage(analysis),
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
