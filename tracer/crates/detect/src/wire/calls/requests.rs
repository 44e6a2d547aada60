//! What arrives: MCP requests, cancellations, and plain routes.

use super::{Calls, Channel, Exchange, Pending, Role};
use crate::wire::{
    Seen, context,
    http::Head,
    relay, routes,
    rpc::{self, Id, Message},
    streams::Unit,
    text::Text,
    users::Envelope,
};
use skillspy_event::{
    Nanos, Outcome, Request, Skip, Transport, redact::looks_generated, text::shorten,
};
use skillspy_observation::{identity::Identity, json::Json};
use std::sync::Arc;

const MAX_NAME_CHARACTERS: usize = 128;

/// Where and when a unit arrived.
pub struct Arrival<'a> {
    pub unit: Unit,
    pub at_ns: Nanos,
    pub connection: u64,
    pub head: Option<&'a Head>,
}

/// Whether a body that cannot be read as a message was meant as one.
fn is_meant_as_mcp(head: &Head, text: &Text, reason: Skip) -> bool {
    let is_mcp_client = head.session().is_some() || head.says("accept", "text/event-stream");
    match text {
        Ok(text) => reason != Skip::NotMcp && (is_mcp_client || text.contains("\"jsonrpc\"")),
        Err(_) => is_mcp_client || head.says("content-type", "json"),
    }
}

impl Calls {
    /// A client can send any text where a name belongs.
    fn name(&self, text: &str) -> Arc<str> {
        let text = shorten(text, MAX_NAME_CHARACTERS);
        if looks_generated(text) {
            self.users.fingerprinter.label("name", text)
        } else {
            text.into()
        }
    }

    pub(super) fn read_requests(
        &mut self,
        arrival: &Arrival,
        text: &Text,
        out: &mut dyn FnMut(Seen),
    ) -> Vec<Request> {
        let head = arrival.head;
        let body = text.as_deref().unwrap_or_default();
        let session = head.and_then(Head::session);
        // Opening a session's event stream and ending it are MCP, though they hold no message.
        let is_control = text.is_ok()
            && body.trim().is_empty()
            && head.is_none_or(|head| session.is_some() && is_session_control(head));
        let messages = match (text.as_deref().map_err(|reason| *reason).and_then(rpc::parse), head)
        {
            _ if is_control => Vec::new(),
            (Ok(messages), _) => messages,
            (Err(reason), Some(head)) if !is_meant_as_mcp(head, text, reason) => {
                return vec![self.read_route(arrival, head, body, out)];
            }
            (Err(reason), _) => {
                out(Seen::Skipped(reason));
                return Vec::new();
            }
        };
        if let Some(head) = head {
            let is_delete = head.method == "DELETE";
            let cancels_by_closing = head.is_sessionless();
            self.exchanges.insert(
                arrival.unit,
                Exchange {
                    session: session.clone(),
                    is_delete,
                    cancels_by_closing,
                    ..Exchange::default()
                },
            );
        }
        let channel = match (head, session) {
            (None, _) => Channel::Stdio,
            // The older transport may reply before it has accepted the POST.
            (Some(head), Some(session)) if head.header("mcp-session-id").is_none() => {
                Channel::Session(session)
            }
            (Some(_), _) => Channel::Response(arrival.unit),
        };
        let mut requests = Vec::new();
        for message in messages {
            match message {
                Message::Request { id, method, params } => {
                    let envelope = Envelope::new(head, arrival.connection, params);
                    let identity = self.identify(&envelope, body, arrival.at_ns);
                    self.users.hints(&envelope, &mut |field, values| {
                        out(Seen::UserHint { field, values })
                    });
                    let name_for = |wanted: &str| {
                        let name = if method == wanted { envelope.param("name") } else { None };
                        name.and_then(Json::string).map(|name| self.name(&name))
                    };
                    let request = Request {
                        rpc_id: id.text.clone(),
                        tool: name_for("tools/call"),
                        prompt: name_for("prompts/get"),
                        protocol: context::protocol(&envelope),
                        ..self.number(arrival, self.name(&method), &envelope, &identity)
                    };
                    out(Seen::Called {
                        request: &request,
                        envelope: &envelope,
                        claims: &identity.claims,
                    });
                    let digest = self.reports_forwarding.then(|| relay::digest(&method, params));
                    let pending = Pending {
                        seq: request.seq,
                        id: Some(id),
                        unit: arrival.unit,
                        identity,
                        renamed: None,
                        digest,
                    };
                    self.expect(channel.clone(), pending, out);
                    requests.push(request);
                }
                Message::Notification { method, params } if method == "notifications/cancelled" => {
                    let envelope = Envelope::new(head, arrival.connection, params);
                    if let Some(pending) = self.take_cancelled(&envelope) {
                        out(pending.end(Outcome::Cancelled));
                    }
                }
                _ => {}
            }
        }
        requests
    }

    /// A line from a parent has the parent's user, unless that is only a channel and the line names one.
    fn identify(&mut self, envelope: &Envelope, line: &str, at_ns: Nanos) -> Identity {
        let direct = self.users.identify(envelope);
        let forwarded = envelope.head.is_none().then(|| self.parent.take(line, at_ns)).flatten();
        forwarded
            .filter(|forwarded| direct.caller.is_channel() || !forwarded.caller.is_channel())
            .unwrap_or(direct)
    }

    fn number(
        &mut self,
        arrival: &Arrival,
        method: Arc<str>,
        envelope: &Envelope,
        identity: &Identity,
    ) -> Request {
        let (traceparent, tracestate) = context::trace(envelope).unzip();
        self.last_seq += 1;
        Request {
            seq: self.last_seq,
            at_ns: arrival.at_ns,
            rpc_id: String::new(),
            method,
            tool: None,
            prompt: None,
            caller: identity.caller.clone(),
            transport: if arrival.head.is_some() { Transport::Http } else { Transport::Stdio },
            is_route: false,
            protocol: None,
            traceparent,
            tracestate: tracestate.flatten(),
        }
    }

    fn read_route(
        &mut self,
        arrival: &Arrival,
        head: &Head,
        body: &str,
        out: &mut dyn FnMut(Seen),
    ) -> Request {
        let unit = arrival.unit;
        let params = routes::params(head, body);
        let envelope = Envelope::new(Some(head), arrival.connection, Json::parse(&params));
        let identity = self.users.identify_route(&envelope);
        let request = Request {
            is_route: true,
            ..self.number(arrival, self.vocabulary.name(head).into(), &envelope, &identity)
        };
        out(Seen::Called { request: &request, envelope: &envelope, claims: &identity.claims });
        self.exchanges.insert(unit, Exchange { role: Role::Route, ..Exchange::default() });
        self.expect(
            Channel::Response(unit),
            Pending { seq: request.seq, id: None, unit, identity, renamed: None, digest: None },
            out,
        );
        request
    }

    fn take_cancelled(&mut self, envelope: &Envelope) -> Option<Pending> {
        let id = Some(Id::of(envelope.param("requestId")?)?);
        let caller = self.users.identify(envelope).caller;
        let is_it = |pending: &Pending| {
            let sender = &pending.identity.caller;
            let is_sender =
                envelope.head.is_none() || caller.session.is_some() || sender.user == caller.user;
            pending.id == id && sender.session == caller.session && is_sender
        };
        let channel = self.pending.iter().find(|(_, waiting)| waiting.iter().any(is_it))?.0.clone();
        self.take(&channel, is_it)
    }
}

fn is_session_control(head: &Head) -> bool {
    head.header("mcp-session-id").is_some()
        || head.method == "DELETE"
        || head.says("accept", "text/event-stream")
}
