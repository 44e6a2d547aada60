//! The messages that are neither a client's request nor its reply: notifications in both directions,
//! and the server's own requests with their answers.

use super::{
    Calls, Channel, MAX_SEARCHED, Now, Pending, Role,
    clients::{Anchor, Client, Party},
    requests::Arrival,
};
use crate::wire::{
    Seen, Unaddressed,
    rpc::Id,
    streams::{Peer, Unit},
    users::Envelope,
};
use skillspy_event::{Nanos, Outcome, Request, Seq, Skip, Transport};
use skillspy_observation::json::Json;
use std::sync::Arc;

/// Stands where the method would, for a message that has none.
pub const RESPONSE: &str = "response";
/// No unit has this number.
const NO_UNIT: Unit = 0;
/// In the key of a question that went to a gateway, whose answer names no user.
const ANY_USER: &str = "";

/// A message, as far as it matters here.
#[derive(Clone, Copy)]
pub struct Other<'a> {
    pub method: &'a str,
    /// That of the server's request, or of the request that a client answers.
    pub id: Option<&'a Id>,
    /// Its `params`, its result or its error.
    pub payload: Json<'a>,
}

impl Other<'_> {
    fn is_empty(&self) -> bool {
        self.payload.source() == "{}"
    }
}

impl Calls {
    /// A client has sent it.
    pub(super) fn read_input(
        &mut self,
        arrival: &Arrival,
        message: Other,
        out: &mut dyn FnMut(Seen),
    ) {
        if message.is_empty() {
            return;
        }
        let params = message.id.is_none().then_some(message.payload);
        let envelope = Envelope::new(arrival.head, arrival.connection(), params);
        let identity = self.users.identify(&envelope);
        let client = match arrival.peer {
            Peer::Socket { unit, .. } => self.exchanges.get(&unit).map(|socket| &socket.client),
            _ => arrival.head.is_none().then_some(&self.stdio),
        };
        let is_shared = client.is_some_and(|client| client.is_shared);
        let sender = match client.and_then(|client| client.latest.as_ref()) {
            Some(latest) if !is_shared => Party::of(latest, self.last_seq),
            _ if is_shared && identity.caller.is_channel() => Party::Unknown,
            _ => self.latest.find(&identity, self.last_seq),
        };
        let asked_of = if is_shared { Some(ANY_USER.into()) } else { sender.user().cloned() };
        let question =
            asked_of.zip(message.id.cloned()).and_then(|key| self.questions.remove(&key));
        let sender = match question.map_or(sender, Party::Known) {
            // What a client cancels was open at attach, and is counted as seen in part already.
            Party::Idle(_) | Party::Unknown if message.method == "notifications/cancelled" => {
                return;
            }
            Party::Unknown => return out(Seen::Skipped(Skip::Partial)),
            known => known,
        };
        let (payload, transport) = (message.payload, arrival.transport());
        let row = Row { method: message.method, at_ns: arrival.at_ns, transport, is_route: false };
        self.with_request(sender, row, out, |request, out| out(Seen::Input { request, payload }));
    }

    /// The server has sent it on this response or socket, or else on stdout.
    pub(super) fn read_output(
        &mut self,
        unit: Option<Unit>,
        message: Other,
        now: Now,
        out: &mut dyn FnMut(Seen),
    ) {
        if message.is_empty() {
            return;
        }
        let receiver = self.receiver_of(unit, message, now);
        // A refusal of what was no request, such as a stream for an unknown session, is not worth listing.
        let exchange = unit.and_then(|unit| self.exchanges.get(&unit));
        if exchange.is_some_and(|exchange| exchange.status >= 400)
            && !matches!(receiver, Party::Known(_))
        {
            return;
        }
        let Some(user) = receiver.user().cloned() else {
            return self.report_unaddressed(unit, message, now, out);
        };
        let payload = message.payload;
        let row = self.row(unit, message.method, now);
        let anchor = self.with_request(receiver, row, out, |request, out| {
            out(Seen::Output { request, payload })
        });
        if let Some((id, anchor)) = message.id.cloned().zip(anchor) {
            let is_shared = self.client(unit).is_some_and(|client| client.is_shared);
            self.questions.insert((if is_shared { ANY_USER.into() } else { user }, id), anchor);
        }
    }

    pub(super) fn receiver_of(&self, unit: Option<Unit>, message: Other, now: Now) -> Party {
        let Some(client) = self.client(unit) else { return Party::Unknown };
        let channel = unit.map_or(Channel::Stdio, Channel::Response);
        let open = || self.pending.get(&channel).into_iter().flat_map(|waiting| waiting.iter());
        if client.is_shared {
            return behind_gateway(open(), message, now).map_or(Party::Unknown, Pending::party);
        }
        let in_context = open().take(MAX_SEARCHED).find(|pending| Some(pending.seq) == now.context);
        let is_clients = |pending: &&Pending| {
            let latest = client.latest.as_ref().map(|latest| &latest.identity.caller.user);
            latest.is_none_or(|user| *user == pending.identity.caller.user)
        };
        match (in_context.or(open().next_back()).filter(is_clients), &client.latest, &client.opener)
        {
            (Some(pending), ..) => pending.party(),
            (None, Some(latest), _) => Party::of(latest, self.last_seq),
            (None, None, Some(opener)) => self.latest.find(opener, self.last_seq),
            (None, None, None) => Party::Unknown,
        }
    }

    /// The open request whose progress is reported may be older than the trace. It is then counted as
    /// seen in part, and so is all on a response that had not begun at attach.
    fn report_unaddressed(
        &self,
        unit: Option<Unit>,
        message: Other,
        now: Now,
        out: &mut dyn FnMut(Seen),
    ) {
        let exchange = unit.and_then(|unit| self.exchanges.get(&unit));
        let is_late_response = exchange.is_some_and(|exchange| {
            matches!(exchange.role, Role::Orphan(_)) && exchange.status > 0
        });
        let is_shared = self.client(unit).is_some_and(|client| client.is_shared);
        if unit.is_some() {
            out(Seen::Skipped(Skip::Partial));
        }
        if !is_late_response && message.method != "notifications/progress" {
            let stream = unit.filter(|_| !is_shared);
            let served = self.users_being_served(now);
            out(Seen::Unaddressed(Unaddressed { stream, payload: message.payload, served }));
        }
    }

    /// The user of the request that the main thread works for, or else all who have one open.
    pub(super) fn users_being_served(&self, now: Now) -> Vec<Arc<str>> {
        let channels = self.pending.values().rev().take(MAX_SEARCHED);
        let open = channels.flat_map(|waiting| waiting.iter()).take(MAX_SEARCHED);
        let user = |pending: &Pending| pending.identity.caller.user.clone();
        match open.clone().find(|pending| Some(pending.seq) == now.context) {
            Some(pending) => vec![user(pending)],
            None => open.map(user).collect(),
        }
    }

    fn client(&self, unit: Option<Unit>) -> Option<&Client> {
        unit.map_or(Some(&self.stdio), |unit| Some(&self.exchanges.get(&unit)?.client))
    }

    pub(super) fn row<'a>(&self, unit: Option<Unit>, method: &'a str, now: Now) -> Row<'a> {
        let role = unit.and_then(|unit| self.exchanges.get(&unit)).map(|exchange| exchange.role);
        let transport = if unit.is_some() { Transport::Http } else { Transport::Stdio };
        Row { method, at_ns: now.at_ns, transport, is_route: role == Some(Role::Answered) }
    }

    /// Calls `report` with a request of the party's. If they have none, the message itself is listed as
    /// one, which ends at once.
    pub(super) fn with_request(
        &mut self,
        party: Party,
        row: Row,
        out: &mut dyn FnMut(Seen),
        report: impl FnOnce(Seq, &mut dyn FnMut(Seen)),
    ) -> Option<Anchor> {
        let identity = match party {
            Party::Known(anchor) => {
                report(anchor.seq, out);
                return Some(anchor);
            }
            Party::Idle(identity) => match self.latest.find(&identity, self.last_seq) {
                known @ Party::Known(_) => return self.with_request(known, row, out, report),
                _ => identity,
            },
            Party::Unknown => return None,
        };
        let envelope = Envelope::new(None, 0, None);
        let request = Request {
            is_route: row.is_route,
            ..self.number(row.at_ns, row.transport, self.name(row.method), &envelope, &identity)
        };
        let seq = request.seq;
        out(Seen::Called { request: &request, envelope: &envelope, claims: &identity.claims });
        out(Seen::Arrived {
            unit: NO_UNIT,
            text: "",
            requests: vec![request],
            is_on_socket: false,
        });
        report(seq, out);
        if !row.is_route {
            self.latest.add(seq, &identity);
        }
        out(Pending::new(seq, None, NO_UNIT, identity.clone()).end(Outcome::Ok));
        Some(Anchor { seq, identity })
    }
}

/// How a message is listed if it has to stand as a request.
pub struct Row<'a> {
    method: &'a str,
    at_ns: Nanos,
    transport: Transport,
    is_route: bool,
}

/// A gateway decides itself whom to pass a message on to. It can tell by the progress token, or when it
/// has requests of only one user open.
fn behind_gateway<'a>(
    open: impl Iterator<Item = &'a Pending>,
    message: Other,
    now: Now,
) -> Option<&'a Pending> {
    let open: Vec<&Pending> = open.take(MAX_SEARCHED).collect();
    let is_one_user = |some: &[&Pending]| {
        some.windows(2).all(|pair| pair[0].identity.caller.user == pair[1].identity.caller.user)
    };
    if let Some(token) = message.payload.get("progressToken").and_then(Json::scalar) {
        let has_token = |pending: &&Pending| pending.progress_token.as_deref() == Some(&*token);
        let holders: Vec<&Pending> = open.into_iter().filter(has_token).collect();
        return holders.first().copied().filter(|_| is_one_user(&holders));
    }
    // A notification may also come from work that an earlier request has left running.
    let in_context = open.iter().find(|pending| Some(pending.seq) == now.context);
    in_context
        .or(open.last().filter(|_| message.id.is_some()))
        .copied()
        .filter(|_| is_one_user(&open))
}
