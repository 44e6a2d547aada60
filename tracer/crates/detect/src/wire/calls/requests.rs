//! What arrives: MCP messages, and plain routes.

use super::{
    Calls, Channel, Exchange, Pending, Role,
    others::{Other, RESPONSE},
};
use crate::wire::{
    Seen, context,
    http::Head,
    relay, routes,
    rpc::{self, Id, Message},
    streams::{Peer, Unit},
    text::Text,
    users::Envelope,
};
use skillspy_event::{
    Nanos, Outcome, Request, Skip, Transport, redact::looks_generated, text::shorten,
};
use skillspy_observation::{
    identity::{Field, FieldKind, Identity},
    json::Json,
};
use std::sync::Arc;

const MAX_NAME_CHARACTERS: usize = 128;

/// Where and when a unit arrived.
pub struct Arrival<'a> {
    pub unit: Unit,
    pub at_ns: Nanos,
    pub peer: Peer,
    /// On a WebSocket, that of the request which opened it.
    pub head: Option<&'a Head>,
}

impl Arrival<'_> {
    pub fn connection(&self) -> u64 {
        self.peer.connection()
    }

    pub fn transport(&self) -> Transport {
        if self.head.is_some() { Transport::Http } else { Transport::Stdio }
    }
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
    pub(super) fn name(&self, text: &str) -> Arc<str> {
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
        // A WebSocket's head is that of an earlier request.
        let head = arrival.head.filter(|_| !matches!(arrival.peer, Peer::Socket { .. }));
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
                self.has_skipped_request |= reason != Skip::NotMcp;
                out(Seen::Skipped(reason));
                return Vec::new();
            }
        };
        if let Some(head) = head {
            self.open_exchange(arrival, head, session.clone());
        }
        let channel = match (arrival.peer, head, session) {
            (Peer::Socket { unit, .. }, ..) => Channel::Response(unit),
            (_, None, _) => Channel::Stdio,
            // The older transport may reply before it has accepted the POST.
            (_, Some(head), Some(session)) if head.header("mcp-session-id").is_none() => {
                Channel::Session(session)
            }
            (_, Some(_), _) => Channel::Response(arrival.unit),
        };
        // These come first, since one may be listed as a request, and requests are listed in order.
        for message in &messages {
            let other = match *message {
                Message::Notification { ref method, params: Some(payload) } => {
                    Other { method, id: None, payload }
                }
                Message::Response { ref id, payload, .. } => {
                    Other { method: RESPONSE, id: id.as_ref(), payload }
                }
                _ => continue,
            };
            self.read_input(arrival, other, out);
        }
        let mut requests = Vec::new();
        for message in messages {
            match message {
                Message::Request { id, method, params } => {
                    let (request, pending) =
                        self.read_request(arrival, body, id, &method, params, out);
                    self.expect(channel.clone(), pending, out);
                    requests.push(request);
                }
                Message::Notification { method, params: Some(params) }
                    if method == "notifications/cancelled" =>
                {
                    self.cancel(arrival, params, out)
                }
                _ => {}
            }
        }
        requests
    }

    fn open_exchange(&mut self, arrival: &Arrival, head: &Head, session: Option<String>) {
        let mut exchange = Exchange {
            session,
            is_delete: head.method == "DELETE",
            cancels_by_closing: head.is_sessionless(),
            ..Exchange::default()
        };
        if head.method == "GET" {
            let envelope = Envelope::new(Some(head), arrival.connection(), None);
            exchange.client.opener = Some(self.users.identify(&envelope));
        }
        self.exchanges.insert(arrival.unit, exchange);
    }

    fn read_request(
        &mut self,
        arrival: &Arrival,
        body: &str,
        id: Id,
        method: &str,
        params: Option<Json>,
        out: &mut dyn FnMut(Seen),
    ) -> (Request, Pending) {
        let envelope = Envelope::new(arrival.head, arrival.connection(), params);
        let identity = self.identify(&envelope, body, arrival.at_ns);
        self.users.hints(&envelope, &mut |field, values| out(Seen::UserHint { field, values }));
        let name_for = |wanted: &str| {
            let name = if method == wanted { envelope.param("name") } else { None };
            name.and_then(Json::string).map(|name| self.name(&name))
        };
        let request = Request {
            rpc_id: id.text.clone(),
            tool: name_for("tools/call"),
            prompt: name_for("prompts/get"),
            protocol: context::protocol(&envelope),
            ..self.number(
                arrival.at_ns,
                arrival.transport(),
                self.name(method),
                &envelope,
                &identity,
            )
        };
        out(Seen::Called { request: &request, envelope: &envelope, claims: &identity.claims });

        self.latest.add(request.seq, &identity);
        let unit = if let Peer::Socket { unit, .. } = arrival.peer { unit } else { arrival.unit };
        let client = self.exchanges.get_mut(&unit).map(|exchange| &mut exchange.client);
        if let Some(client) = client.or(arrival.head.is_none().then_some(&mut self.stdio)) {
            client.add(request.seq, &identity);
        }
        let token = envelope.fields.iter().find(|(field, _)| is_progress_token(field));
        let pending = Pending {
            digest: self.reports_forwarding.then(|| relay::digest(method, params)),
            progress_token: token.map(|(_, token)| shorten(token, MAX_NAME_CHARACTERS).to_owned()),
            ..Pending::new(request.seq, Some(id), unit, identity)
        };
        (request, pending)
    }

    /// A line from a parent has the parent's user, unless that is only a channel and the line names one.
    fn identify(&mut self, envelope: &Envelope, line: &str, at_ns: Nanos) -> Identity {
        let direct = self.users.identify(envelope);
        let forwarded = envelope.head.is_none().then(|| self.parent.take(line, at_ns)).flatten();
        forwarded
            .filter(|forwarded| direct.caller.is_channel() || !forwarded.caller.is_channel())
            .unwrap_or(direct)
    }

    pub(super) fn number(
        &mut self,
        at_ns: Nanos,
        transport: Transport,
        method: Arc<str>,
        envelope: &Envelope,
        identity: &Identity,
    ) -> Request {
        let (traceparent, tracestate) = context::trace(envelope).unzip();
        self.last_seq += 1;
        Request {
            seq: self.last_seq,
            at_ns,
            rpc_id: String::new(),
            method,
            tool: None,
            prompt: None,
            caller: identity.caller.clone(),
            transport,
            is_route: false,
            protocol: None,
            traceparent,
            request_id: context::request_id(envelope),
            queued_ns: None,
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
        let envelope = Envelope::new(Some(head), arrival.connection(), Json::parse(&params));
        let identity = self.users.identify_route(&envelope);
        let request = Request {
            is_route: true,
            ..self.number(
                arrival.at_ns,
                Transport::Http,
                self.vocabulary.name(head).into(),
                &envelope,
                &identity,
            )
        };
        out(Seen::Called { request: &request, envelope: &envelope, claims: &identity.claims });
        self.exchanges.insert(unit, Exchange { role: Role::Route, ..Exchange::default() });
        self.expect(Channel::Response(unit), Pending::new(request.seq, None, unit, identity), out);
        request
    }

    fn cancel(&mut self, arrival: &Arrival, params: Json, out: &mut dyn FnMut(Seen)) {
        let envelope = Envelope::new(arrival.head, arrival.connection(), Some(params));
        let id @ Some(_) = envelope.param("requestId").and_then(Id::of) else { return };
        let caller = self.users.identify(&envelope).caller;
        let is_it = |pending: &Pending| {
            let sender = &pending.identity.caller;
            let is_sender = match arrival.peer {
                Peer::Socket { unit, .. } => pending.unit == unit,
                _ => {
                    envelope.head.is_none()
                        || caller.session.is_some()
                        || sender.user == caller.user
                }
            };
            pending.id == id && sender.session == caller.session && is_sender
        };
        let found = self.pending.iter().find(|(_, waiting)| waiting.iter().any(is_it));
        if let Some(channel) = found.map(|(channel, _)| channel.clone())
            && let Some(pending) = self.take(&channel, is_it)
        {
            self.ended.add(channel, &pending, None);
            out(pending.end(Outcome::Cancelled));
        }
    }
}

fn is_progress_token(field: &Field) -> bool {
    field.place == FieldKind::Meta && field.name == "progressToken"
}

fn is_session_control(head: &Head) -> bool {
    head.header("mcp-session-id").is_some()
        || head.method == "DELETE"
        || head.says("accept", "text/event-stream")
}
