//! Requests as spans, with their waits as children, under OpenTelemetry's conventions for MCP.

use super::{
    Otlp,
    attributes::{number, scope, text},
    queue::Signal,
    settings::SignalEnvNames,
};
use anyhow::Result;
use hashlink::LinkedHashMap;
use opentelemetry_proto::tonic::{
    collector::trace::v1::{ExportTraceServiceRequest, ExportTraceServiceResponse},
    common::v1::KeyValue,
    resource::v1::Resource,
    trace::v1::{ResourceSpans, ScopeSpans, Span, Status, span::SpanKind, status::StatusCode},
};
use prost::Message;
use rustc_hash::FxHashMap;
use skillspy_analysis::{
    model::Model,
    waits::{self, On, Wait},
    words::{plain, variant},
};
use skillspy_event::{
    Nanos, Outcome, Reply, Request, Seq, Transport,
    calls::{Protocol, UpstreamTiming},
    fingerprint::Fingerprinter,
};
use std::sync::Arc;

/// Shorter waits for a collection or the event loop get no span, since nearly every request of a busy
/// server has some.
const MIN_STALL_NS: Nanos = 50_000_000;
/// How many requests' parents are kept. A finding about an older request does not link to its parent's trace.
const MAX_PARENTS: usize = 1 << 14;
/// The cache of resources is emptied at this size, since subprocesses come and go.
const MAX_RESOURCES: usize = 64;
/// The bits of OTLP's `SpanFlags`.
const SAMPLED: u32 = 1;
const PARENT_IS_LOCAL: u32 = 0x100;
const PARENT_IS_REMOTE: u32 = 0x300;

/// The client's span, from a `traceparent`.
#[derive(Clone, Copy)]
struct Parent {
    trace: u128,
    span: u64,
    is_sampled: bool,
}

/// The ids of a request's span.
#[derive(Clone, Copy)]
pub struct SpanContext {
    pub trace: u128,
    pub span: u64,
    pub is_sampled: bool,
}

/// The spans and the log records of one trace.
pub struct Spans {
    pub(super) otlp: Arc<Otlp>,
    /// Ids follow from a request's number, so that none has to be kept.
    ids: Fingerprinter,
    parents: LinkedHashMap<Seq, Parent>,
    resources: FxHashMap<u32, Arc<Resource>>,
    /// Numbers the spans of waits.
    children: u64,
}

impl Signal for Span {
    const ENV_NAMES: SignalEnvNames =
        SignalEnvNames { name: "traces", batching: "BSP", delay_ms: 5000 };

    fn encode(groups: Vec<(Resource, Vec<Self>)>) -> Vec<u8> {
        let groups = groups.into_iter().map(|(resource, spans)| ResourceSpans {
            resource: Some(resource),
            scope_spans: vec![ScopeSpans { scope: scope(), spans, ..ScopeSpans::default() }],
            ..ResourceSpans::default()
        });
        ExportTraceServiceRequest { resource_spans: groups.collect() }.encode_to_vec()
    }

    fn rejected(answer: &[u8]) -> Option<i64> {
        Some(ExportTraceServiceResponse::decode(answer).ok()?.partial_success?.rejected_spans)
    }
}

fn parse_traceparent(traceparent: &str) -> Option<Parent> {
    let mut parts = traceparent.split('-').skip(1).map(|part| u128::from_str_radix(part, 16).ok());
    Some(Parent {
        trace: parts.next()??,
        span: parts.next()?? as u64,
        is_sampled: parts.next()?? & 1 == 1,
    })
}

pub(super) fn unix_ns(model: &Model, at_ns: Nanos) -> u64 {
    model.header.started_unix_ms.saturating_mul(1_000_000).saturating_add(at_ns)
}

/// `None` for a span that has not failed. On a plain route a 4xx is the client's error, not the server's.
fn error_type(request: &Request, reply: &Reply) -> Option<String> {
    match (reply.outcome, reply.error_code, reply.status) {
        (Outcome::ToolError, ..) => Some("tool_error".into()),
        (Outcome::Error, _, Some(..500)) if request.is_route => None,
        (Outcome::Error, Some(code), _) if !request.is_route => Some(code.to_string()),
        (Outcome::Error, _, Some(status @ 400..)) => Some(status.to_string()),
        (Outcome::Error, ..) => Some("_OTHER".into()),
        _ => None,
    }
}

fn attributes(request: &Request, reply: &Reply, error_type: Option<&str>) -> Vec<KeyValue> {
    let caller = reply.caller.as_ref().unwrap_or(&request.caller);
    let is_http = request.transport == Transport::Http;
    let outcome = variant(reply.outcome);
    let route = if request.is_route { request.method.split_once(' ') } else { None };
    let mcp = (!request.is_route).then_some(request);
    let error_code = mcp.and(reply.error_code).map(|code| code.to_string());
    let texts = [
        ("mcp.method.name", mcp.map(|request| &*request.method)),
        ("mcp.session.id", mcp.and(caller.session.as_deref())),
        ("mcp.protocol.version", request.protocol.as_deref()),
        ("jsonrpc.request.id", mcp.map(|request| &*request.rpc_id)),
        ("rpc.response.status_code", error_code.as_deref()),
        ("gen_ai.tool.name", request.tool.as_deref()),
        ("gen_ai.operation.name", request.tool.as_ref().map(|_| "execute_tool")),
        ("gen_ai.prompt.name", request.prompt.as_deref()),
        ("http.request.method", route.map(|route| route.0)),
        ("http.route", route.map(|route| route.1)),
        ("network.transport", Some(if is_http { "tcp" } else { "pipe" })),
        ("network.protocol.name", is_http.then_some("http")),
        ("error.type", error_type),
        ("enduser.id", (!caller.is_channel()).then_some(&*caller.user)),
        ("skillspy.request_id", request.request_id.as_deref().or(reply.request_id.as_deref())),
        ("skillspy.outcome", Some(&outcome)),
    ];
    let status = reply.status.map(|status| number("http.response.status_code", status.into()));
    texts.into_iter().filter_map(|(key, value)| Some(text(key, value?))).chain(status).collect()
}

impl Spans {
    pub fn new(otlp: Arc<Otlp>) -> Result<Self> {
        Ok(Self {
            otlp,
            ids: Fingerprinter::new()?,
            parents: LinkedHashMap::new(),
            resources: FxHashMap::default(),
            children: 0,
        })
    }

    pub(super) fn resource(&mut self, model: &Model, process: u32) -> Arc<Resource> {
        if self.resources.len() == MAX_RESOURCES {
            self.resources.clear();
        }
        self.resources
            .entry(process)
            .or_insert_with(|| self.otlp.resource(model.target_of(process)))
            .clone()
    }

    pub(super) fn context(&self, seq: Seq) -> SpanContext {
        let id = |part: &str| self.ids.number(&format!("{part} {seq}")).max(1);
        let parent = self.parents.get(&seq);
        let trace = parent.map_or_else(
            || u128::from(id("high")) << 64 | u128::from(id("low")),
            |parent| parent.trace,
        );
        // W3C keeps the low 56 bits of an id random.
        let is_in_share = (trace as u64 & ((1 << 56) - 1))
            < (self.otlp.sampler.share * (1u64 << 56) as f64) as u64;
        let is_sampled = match parent {
            Some(parent) if self.otlp.sampler.follows_parent => parent.is_sampled,
            _ => is_in_share,
        };
        SpanContext { trace, span: id("span"), is_sampled }
    }

    pub fn on_request(&mut self, request: &Request) {
        if let Some(parent) = request.traceparent.as_deref().and_then(parse_traceparent) {
            self.parents.insert(request.seq, parent);
        }
        if self.parents.len() > MAX_PARENTS {
            self.parents.pop_front();
        }
    }

    pub fn on_reply(&mut self, model: &Model, request: &Request, reply: &Reply) {
        let resource = self.resource(model, model.current_process());
        let context = self.context(request.seq);
        let Some(queue) = &self.otlp.spans else { return };
        if !context.is_sampled {
            return;
        }
        queue.offer(&resource, || {
            let parent = self.parents.get(&request.seq);
            let error = error_type(request, reply);
            let target = request.tool.as_ref().or(request.prompt.as_ref());
            Span {
                trace_id: context.trace.to_be_bytes().into(),
                span_id: context.span.to_be_bytes().into(),
                parent_span_id: parent
                    .map(|parent| parent.span.to_be_bytes().into())
                    .unwrap_or_default(),
                flags: SAMPLED | if parent.is_some() { PARENT_IS_REMOTE } else { PARENT_IS_LOCAL },
                trace_state: request.tracestate.as_deref().unwrap_or_default().into(),
                name: plain(&target.map_or(request.method.to_string(), |target| {
                    format!("{} {target}", request.method)
                }))
                .into_owned(),
                kind: SpanKind::Server.into(),
                start_time_unix_nano: unix_ns(model, request.at_ns),
                end_time_unix_nano: unix_ns(model, reply.at_ns.max(request.at_ns)),
                attributes: attributes(request, reply, error.as_deref()),
                status: error
                    .map(|_| Status { code: StatusCode::Error.into(), ..Status::default() }),
                ..Span::default()
            }
        });
    }

    /// Sends the waits of a request that has ended, but for its calls, which come by themselves.
    pub fn on_ended(&mut self, model: &Model, seq: Seq) {
        let Some(row) = model.requests.get(seq).filter(|_| self.context(seq).is_sampled) else {
            return;
        };
        let is_stall =
            |wait: &&Wait| matches!(wait.on, On::Gc | On::Loop) && wait.nanos() >= MIN_STALL_NS;
        for wait in waits::of(model, row).iter().filter(is_stall) {
            self.add_child(model, seq, wait, false);
        }
    }

    pub fn on_call(&mut self, model: &Model, call: &UpstreamTiming) {
        let Some(seq) = call.request.filter(|&seq| self.context(seq).is_sampled) else { return };
        let span = call.at_ns..call.at_ns.saturating_add(call.wall_ns);
        let wait =
            Wait { on: On::Call(call.protocol), target: call.shape.clone(), span, held_by: None };
        self.add_child(model, seq, &wait, call.failed);
    }

    fn add_child(&mut self, model: &Model, seq: Seq, wait: &Wait, has_failed: bool) {
        let (resource, parent) = (self.resource(model, model.current_process()), self.context(seq));
        self.children += 1;
        let id = self.ids.number(&format!("wait {}", self.children)).max(1);
        let Some(queue) = &self.otlp.spans else { return };
        let (kind, name) = match wait.on {
            On::Call(_) => (SpanKind::Client, wait.target.to_string()),
            _ => (SpanKind::Internal, wait.describe()),
        };
        queue.offer(&resource, || Span {
            trace_id: parent.trace.to_be_bytes().into(),
            span_id: id.to_be_bytes().into(),
            parent_span_id: parent.span.to_be_bytes().into(),
            flags: SAMPLED | PARENT_IS_LOCAL,
            name: plain(&name).into_owned(),
            kind: kind.into(),
            start_time_unix_nano: unix_ns(model, wait.span.start),
            end_time_unix_nano: unix_ns(model, wait.span.end),
            attributes: wait_attributes(wait),
            status: has_failed
                .then(|| Status { code: StatusCode::Error.into(), ..Status::default() }),
            ..Span::default()
        });
    }
}

fn wait_attributes(wait: &Wait) -> Vec<KeyValue> {
    let database = match wait.on {
        On::Call(Protocol::Postgres) => Some("postgresql"),
        On::Call(protocol) if protocol != Protocol::Http => Some(protocol.name()),
        _ => None,
    };
    let texts = [
        ("skillspy.wait", Some(wait.on.name())),
        ("db.system.name", database),
        ("db.query.summary", database.map(|_| &*wait.target)),
    ];
    texts.into_iter().filter_map(|(key, value)| Some(text(key, value?))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    fn error(
        is_route: bool,
        outcome: &str,
        code: Option<i32>,
        status: Option<u16>,
    ) -> Option<String> {
        let request = json!({
            "seq": 1, "at_ns": 0, "rpc_id": "1", "method": "ping", "transport": "http",
            "user": "a", "user_source": "session", "is_route": is_route,
        });
        let reply = json!({
            "request": 1, "at_ns": 0, "owned": true,
            "outcome": outcome, "error_code": code, "status": status,
        });
        error_type(&from_value(request).unwrap(), &from_value(reply).unwrap())
    }

    #[test]
    fn an_mcp_error_is_named_by_its_code_or_else_its_status() {
        assert_eq!(error(false, "tool_error", None, Some(200)).unwrap(), "tool_error");
        assert_eq!(error(false, "error", Some(-32601), Some(400)).unwrap(), "-32601");
        assert_eq!(error(false, "error", None, Some(401)).unwrap(), "401");
        assert_eq!(error(false, "error", None, None).unwrap(), "_OTHER");
    }

    #[test]
    fn a_plain_route_fails_only_with_a_5xx() {
        assert_eq!(error(true, "error", None, Some(404)), None);
        assert_eq!(error(true, "error", Some(7), Some(503)).unwrap(), "503");
    }

    #[test]
    fn success_and_cancellation_are_no_errors() {
        assert_eq!(error(false, "ok", None, Some(200)), None);
        assert_eq!(error(false, "cancelled", None, None), None);
    }

    #[test]
    fn a_traceparent_gives_its_ids_and_its_sampled_bit() {
        let parent = parse_traceparent(&format!("00-{:032x}-{:016x}-03", 0xab, 0xcd)).unwrap();
        assert_eq!((parent.trace, parent.span, parent.is_sampled), (0xab, 0xcd, true));
        assert!(parse_traceparent("00-ab").is_none());
    }
}
