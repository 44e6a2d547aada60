//! Pairs each JSON-RPC reply with its request. Ids repeat between clients, so the channel decides.

use super::{
    Answer, Seen,
    http::Head,
    json::Json,
    rpc::{self, Id, Message},
    streams::{Ending, Traffic, Unit},
    text::{Text, shorten},
    users::{Envelope, Identity, Users, names::Name},
};
use crate::event::{Caller, Nanos, Outcome, Request, Seq, Transport};
use hashlink::LinkedHashMap;
use std::{collections::VecDeque, sync::Arc};

const MAX_NAME_CHARACTERS: usize = 128;
const MAX_CHANNELS: usize = 1 << 16;
const MAX_PENDING_PER_CHANNEL: usize = 1 << 14;
const MAX_SEARCHED: usize = 1024;
const MAX_HANDLE_HEADERS: usize = 8;
const ACCEPTED: u16 = 202;

/// Where a reply is due.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Channel {
    Stdio,
    Response(Unit),
    /// On a session's event stream, as in the older HTTP+SSE transport.
    Session(String),
}

struct Pending {
    seq: Seq,
    id: Id,
    identity: Identity,
    /// Its caller, once the response has given it a session.
    renamed: Option<Caller>,
}

#[derive(Default)]
struct Exchange {
    session: Option<String>,
    is_delete: bool,
    status: u16,
    handle_headers: Vec<(String, String)>,
    unreadable: bool,
}

pub struct Calls {
    users: Users,
    last_seq: Seq,
    pending: LinkedHashMap<Channel, VecDeque<Pending>>,
    /// Those that are MCP traffic, or may be an event stream.
    exchanges: LinkedHashMap<Unit, Exchange>,
}

fn name(text: &str) -> Arc<str> {
    shorten(text, MAX_NAME_CHARACTERS).into()
}

impl Pending {
    fn answer<'a>(self, outcome: Outcome, refused: bool) -> Answer<'a> {
        Answer {
            request: self.seq,
            outcome,
            refused,
            caller: self.renamed,
            payload: None,
            headers: &[],
        }
    }

    /// It ends with no reply seen.
    fn end(self, outcome: Outcome) -> Seen<'static> {
        Seen::Answered(self.answer(outcome, outcome == Outcome::Error))
    }
}

impl Calls {
    pub fn new(users: Users) -> Self {
        Self { users, last_seq: 0, pending: LinkedHashMap::new(), exchanges: LinkedHashMap::new() }
    }

    pub fn observe(&mut self, connection: u64, traffic: Traffic, out: &mut dyn FnMut(Seen)) {
        match traffic {
            Traffic::Arriving(unit) => out(Seen::Arriving(unit)),
            Traffic::Arrived { unit, at_ns, head, text } => {
                let requests = self.read_requests(unit, at_ns, connection, head, &text, out);
                out(Seen::Arrived { unit, text: text.as_deref().unwrap_or_default(), requests });
            }
            Traffic::Responding { unit, head } => self.start_response(unit, head),
            Traffic::Sent { unit, text } => self.read_replies(unit, &text, out),
            Traffic::Ended { unit, ending } => self.end(unit, ending, out),
            Traffic::Skipped(reason) => out(Seen::Skipped(reason)),
        }
    }

    /// After a gap, any reply may have been lost.
    pub fn give_up(&mut self, out: &mut dyn FnMut(Seen)) {
        for pending in self.pending.drain().flat_map(|(_, pending)| pending) {
            out(pending.end(Outcome::Unknown));
        }
    }

    fn read_requests(
        &mut self,
        unit: Unit,
        at_ns: Nanos,
        connection: u64,
        head: Option<&Head>,
        text: &Text,
        out: &mut dyn FnMut(Seen),
    ) -> Vec<Request> {
        let session = head.and_then(Head::session);
        let is_blank = text.as_ref().is_ok_and(|text| text.trim().is_empty());
        // Opening an event stream and ending a session are MCP, though they hold no message.
        let is_control =
            head.is_none_or(|head| session.is_some() || head.says("accept", "text/event-stream"));
        let messages = match text.as_deref().map_err(|reason| *reason).and_then(rpc::parse) {
            _ if is_blank && is_control => Vec::new(),
            Ok(messages) => messages,
            Err(reason) => {
                out(Seen::Skipped(reason));
                return Vec::new();
            }
        };
        if let Some(head) = head {
            self.exchanges.insert(
                unit,
                Exchange { session, is_delete: head.method == "DELETE", ..Exchange::default() },
            );
        }

        let (channel, transport) = match head {
            Some(_) => (Channel::Response(unit), Transport::Http),
            None => (Channel::Stdio, Transport::Stdio),
        };
        let mut requests = Vec::new();
        for message in messages {
            match message {
                Message::Request { id, method, params } => {
                    let envelope = Envelope::new(head, connection, params);
                    let identity = self.users.identify(&envelope);
                    self.users.hints(&envelope, &mut |field, values| {
                        out(Seen::UserHint { field, values })
                    });
                    self.last_seq += 1;
                    let tool = envelope
                        .param("name")
                        .filter(|_| method == "tools/call")
                        .and_then(Json::string);
                    let request = Request {
                        seq: self.last_seq,
                        at_ns,
                        rpc_id: id.text.clone(),
                        method: name(&method),
                        tool: tool.as_deref().map(name),
                        caller: identity.caller.clone(),
                        transport,
                    };
                    out(Seen::Called {
                        request: &request,
                        envelope: &envelope,
                        claims: &identity.claims,
                    });
                    requests.push(request);
                    self.expect(
                        channel.clone(),
                        Pending { seq: self.last_seq, id, identity, renamed: None },
                        out,
                    );
                }
                Message::Notification { method, params } if method == "notifications/cancelled" => {
                    self.cancel(&Envelope::new(head, connection, params), out);
                }
                _ => {}
            }
        }
        requests
    }

    fn expect(&mut self, channel: Channel, pending: Pending, out: &mut dyn FnMut(Seen)) {
        let waiting = self.pending.entry(channel).or_insert_with(VecDeque::new);
        waiting.push_back(pending);
        let excess = waiting.len().saturating_sub(MAX_PENDING_PER_CHANNEL);
        waiting.drain(..excess).for_each(|oldest| out(oldest.end(Outcome::Unknown)));
        if self.pending.len() > MAX_CHANNELS {
            let oldest = self.pending.pop_front().into_iter().flat_map(|(_, oldest)| oldest);
            oldest.for_each(|oldest| out(oldest.end(Outcome::Unknown)));
        }
    }

    fn take(&mut self, channel: &Channel, is_it: impl Fn(&Pending) -> bool) -> Option<Pending> {
        let waiting = self.pending.get_mut(channel)?;
        let pending = waiting.remove(waiting.iter().position(is_it)?);
        if waiting.is_empty() {
            self.pending.remove(channel);
        }
        pending
    }

    fn cancel(&mut self, envelope: &Envelope, out: &mut dyn FnMut(Seen)) -> Option<()> {
        let id = Id::of(envelope.param("requestId")?)?;
        let caller = self.users.identify(envelope).caller;
        let is_it = |pending: &Pending| {
            let sender = &pending.identity.caller;
            let is_sender =
                envelope.head.is_none() || caller.session.is_some() || sender.user == caller.user;
            pending.id == id && sender.session == caller.session && is_sender
        };
        let channel = self.pending.iter().find(|(_, waiting)| waiting.iter().any(is_it))?.0.clone();
        out(self.take(&channel, is_it)?.end(Outcome::Cancelled));
        Some(())
    }

    fn start_response(&mut self, unit: Unit, head: &Head) {
        let Some(exchange) = self.exchanges.get_mut(&unit) else { return };
        exchange.status = head.status;
        let may_issue = |name: &str| name == "set-cookie" || Name::of(name).is_session();
        exchange.handle_headers = head
            .headers
            .iter()
            .filter(|(name, _)| may_issue(name))
            .take(MAX_HANDLE_HEADERS)
            .cloned()
            .collect();
        let Some(issued) = head.session().filter(|_| exchange.session.is_none()) else { return };
        for pending in self.pending.get_mut(&Channel::Response(unit)).into_iter().flatten() {
            pending.renamed = Some(self.users.start_session(&issued, &pending.identity));
        }
    }

    fn read_replies(&mut self, unit: Option<Unit>, text: &Text, out: &mut dyn FnMut(Seen)) {
        let mut channels = vec![unit.map_or(Channel::Stdio, Channel::Response)];
        let mut refused = false;
        if let Some(unit) = unit {
            let Some(exchange) = self.exchanges.get_mut(&unit) else { return };
            exchange.unreadable |= text.is_err();
            refused = exchange.status >= 400;
            // The older transport's first event is the URL to post to.
            if let Some(url) = text
                .as_deref()
                .ok()
                .filter(|text| exchange.session.is_none() && !text.starts_with(['{', '[']))
            {
                exchange.session =
                    Head { target: shorten(url, 1024).to_owned(), ..Head::default() }.session();
            }
            channels.extend(exchange.session.clone().map(Channel::Session));
        }
        let messages = match text {
            Ok(text) => rpc::parse(text).unwrap_or_default(),
            Err(reason) => return out(Seen::Skipped(*reason)),
        };
        for message in messages {
            let Message::Response { id: Some(id), outcome, payload } = message else { continue };
            if let Some(pending) =
                channels.iter().find_map(|channel| self.take(channel, |pending| pending.id == id))
            {
                let headers = unit
                    .and_then(|unit| self.exchanges.get(&unit))
                    .map_or(&[][..], |exchange| &exchange.handle_headers);
                out(Seen::Answered(Answer {
                    payload: Some(payload),
                    headers,
                    ..pending.answer(outcome, refused)
                }));
            } else if let Some(here) =
                self.pending.get(&channels[0]).and_then(VecDeque::front).filter(|_| unit.is_some())
            {
                let mut elsewhere = self.pending.values().rev().take(MAX_SEARCHED).flatten();
                elsewhere
                    .find(|pending| pending.id == id)
                    .into_iter()
                    .for_each(|due| out(Seen::Stray { sent_to: here.seq, meant_for: due.seq }));
            }
        }
    }

    fn end(&mut self, unit: Unit, ending: Ending, out: &mut dyn FnMut(Seen)) {
        let Some(exchange) = self.exchanges.remove(&unit) else {
            return out(Seen::Arrived { unit, text: "", requests: Vec::new() });
        };
        if let Some(session) = exchange
            .session
            .as_ref()
            .filter(|_| exchange.is_delete && (200..300).contains(&exchange.status))
        {
            out(Seen::SessionDeleted(session));
        }
        for pending in self.pending.remove(&Channel::Response(unit)).into_iter().flatten() {
            match &exchange.session {
                Some(session) if exchange.status == ACCEPTED => {
                    self.expect(Channel::Session(session.clone()), pending, out);
                }
                _ if exchange.status >= 400 => out(pending.end(Outcome::Error)),
                _ if exchange.unreadable || ending == Ending::Unreadable => {
                    out(pending.end(Outcome::Unknown))
                }
                _ => out(pending.end(Outcome::Disconnected)),
            }
        }
    }
}
