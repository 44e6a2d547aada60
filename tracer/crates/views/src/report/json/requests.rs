//! Requests and their upstream calls, in the JSON report.

use super::incident;
use crate::report::tables;
use serde::Serialize;
use skillspy_analysis::{
    model::{Model, RequestRow, calls::ShapeRow},
    waits, words,
};
use skillspy_event::{
    Nanos, Seq, Transport,
    calls::{Protocol, UpstreamTiming},
};

#[derive(Serialize)]
pub struct Request<'a> {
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
pub struct CallShape<'a> {
    /// Both are null in the row for the shapes that found no room.
    protocol: Option<Protocol>,
    shape: Option<&'a str>,
    calls: u64,
    failed: u64,
    wall_ns: Nanos,
    slowest_ns: Nanos,
}

pub fn request<'a>(
    model: &'a Model,
    row: &'a RequestRow,
    interleaved_with: Vec<Seq>,
) -> Request<'a> {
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

pub fn call_shapes(model: &Model) -> Vec<CallShape<'_>> {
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
