//! What goes out: replies on their own response, on a session's stream, on a WebSocket or on stdout.

use super::{
    Calls, Channel, Exchange, MAX_SEARCHED, Now, Pending, Role, Waiting,
    others::{Other, RESPONSE},
};
use crate::wire::{
    Answer, Seen, Unaddressed, context,
    http::Head,
    routes,
    rpc::{self, Id, Message},
    streams::{Ending, Unit},
    text::Text,
};
use skillspy_event::{Outcome, Seq, Skip, names::Name, text::shorten};
use skillspy_observation::json::Json;
use std::sync::Arc;
use tracing::debug;

const MAX_HANDLE_HEADERS: usize = 8;
const MAX_URL_CHARACTERS: usize = 1024;
const ACCEPTED: u16 = 202;
/// A stream is taken for a session's once this many replies in a row have fitted only that session.
/// One may fit by chance, since clients number their requests alike.
const MIN_FITTING_REPLIES: u32 = 2;

fn session_in_url(url: &str) -> Option<String> {
    Head { target: shorten(url, MAX_URL_CHARACTERS).to_owned(), ..Head::default() }.session()
}

impl Exchange {
    fn id_of(&self, pending: &Pending) -> Option<Arc<str>> {
        let id = self.request_id.as_deref()?;
        let issued = self.handle_headers.iter().map(|header| header.1.as_str());
        context::response_id(id, &pending.identity.claims, issued.chain(self.session.as_deref()))
    }
}

impl Calls {
    pub(super) fn start_response(&mut self, unit: Unit, head: &Head) {
        let Some(exchange) = self.exchanges.get_mut(&unit) else { return };
        exchange.status = head.status;
        exchange.request_id = context::id_header(head).map(str::to_owned);
        let may_issue = |name: &str| name == "set-cookie" || Name::of(name).is_session();
        exchange.handle_headers = head
            .headers
            .iter()
            .filter(|(name, _)| may_issue(name))
            .take(MAX_HANDLE_HEADERS)
            .cloned()
            .collect();
        let waiting =
            self.pending.get_mut(&Channel::Response(unit)).into_iter().flat_map(Waiting::iter_mut);
        if exchange.role == Role::Route {
            exchange.is_text = head.header("content-type").is_none()
                || head.says("content-type", "text/")
                || head.says("content-type", "json");
            exchange.is_event_stream = head.says("content-type", "text/event-stream");
            for pending in waiting {
                pending.renamed = self.users.accept_cookies(head, &pending.identity);
            }
        } else if let Some(issued) = head.session()
            && exchange.session.is_none()
        {
            for pending in waiting {
                pending.renamed = Some(self.users.start_session(&issued, &pending.identity));
                let anchor = pending.anchor();
                self.latest.add(anchor.seq, &anchor.identity);
                exchange.client.latest = Some(anchor);
            }
        }
    }

    pub(super) fn read_replies(
        &mut self,
        unit: Option<Unit>,
        text: &Text,
        now: Now,
        out: &mut dyn FnMut(Seen),
    ) {
        let mut is_receipt = false;
        if let Some(unit) = unit {
            let Some(exchange) = self.exchanges.get_mut(&unit) else { return };
            match (exchange.role, text) {
                (Role::Route | Role::Answered, Err(reason)) if exchange.is_text => {
                    out(Seen::Skipped(*reason));
                    return self.answer_route(unit, None, out);
                }
                (Role::Route, _) => return self.answer_route(unit, text.as_deref().ok(), out),
                (Role::Answered, Ok(event)) => return self.read_text(unit, event, now, out),
                (Role::Answered, Err(_)) => return,
                (Role::Orphan(_), Err(_)) => return out(Seen::Skipped(Skip::Partial)),
                _ => {}
            }
            exchange.unreadable |= text.is_err();
            is_receipt = exchange.status == ACCEPTED;
        }
        let messages = match text.as_deref().map(|text| (text, rpc::parse(text))) {
            Ok((_, Ok(messages))) => messages,
            Ok((text, Err(reason))) if reason == Skip::NotMcp || !text.contains("\"jsonrpc\"") => {
                // An error page goes to the client too. Such a line on stdout is only a log.
                if let Some(unit) = unit.filter(|_| !is_receipt) {
                    self.read_text(unit, text, now, out);
                }
                return;
            }
            Ok((_, Err(reason))) | Err(&reason) => return out(Seen::Skipped(reason)),
        };
        for message in messages {
            let other = match &message {
                Message::Response { id: Some(id), outcome, payload } => {
                    self.read_reply(unit, id, *outcome, *payload, now, out);
                    continue;
                }
                Message::Response { id: None, payload, .. } => {
                    Some(Other { method: RESPONSE, id: None, payload: *payload })
                }
                Message::Request { id, method, params } => {
                    params.map(|payload| Other { method, id: Some(id), payload })
                }
                Message::Notification { method, params } => {
                    params.map(|payload| Other { method, id: None, payload })
                }
            };
            if let Some(other) = other {
                self.read_output(unit, other, now, out);
            }
        }
    }

    /// A body or an event that is not JSON-RPC.
    fn read_text(&mut self, unit: Unit, text: &str, now: Now, out: &mut dyn FnMut(Seen)) {
        let Some(Exchange { client, .. }) = self.exchanges.get(&unit) else { return };
        if client.latest.is_none() && client.opener.is_none() {
            return;
        }
        let json = Json::parse(text);
        let quoted = json.is_none().then(|| routes::quoted(text));
        if let Some(payload) = json.or(quoted.as_deref().and_then(Json::parse)) {
            self.read_output(Some(unit), Other { method: RESPONSE, id: None, payload }, now, out);
        }
    }

    fn read_reply(
        &mut self,
        unit: Option<Unit>,
        id: &Id,
        outcome: Outcome,
        payload: Json,
        now: Now,
        out: &mut dyn FnMut(Seen),
    ) {
        let exchange = unit.and_then(|unit| self.exchanges.get(&unit));
        let role = exchange.map(|exchange| exchange.role);
        let status = exchange.map(|exchange| exchange.status).filter(|&status| status > 0);
        let session = exchange.and_then(|exchange| exchange.session.clone()).map(Channel::Session);
        if let (Some(unit), Some(Role::Orphan(_))) = (unit, role)
            && !exchange.is_some_and(|exchange| exchange.is_session_certain)
        {
            return self.read_reply_on_orphan(unit, id, outcome, payload, now, out);
        }
        let channels = [Some(unit.map_or(Channel::Stdio, Channel::Response)), session];
        let is_it = |pending: &Pending| pending.id.as_ref() == Some(id);
        let due = (channels.into_iter().flatten())
            .find_map(|channel| Some((self.take(&channel, is_it)?, channel)));
        let Some((pending, channel)) = due else {
            return self.read_undue_reply(unit, id, payload, now, out);
        };
        if role == Some(Role::Socket) || matches!(channel, Channel::Session(_)) {
            self.ended.add(channel, &pending, Some((outcome, payload)));
        }
        let exchange = unit.and_then(|unit| self.exchanges.get(&unit));
        // A stream that carries the replies to later requests has the id of the one that opened it.
        let own_response =
            exchange.filter(|_| unit == Some(pending.unit) && role != Some(Role::Socket));
        out(Seen::Answered(Answer {
            payload: Some(payload),
            headers: exchange.map_or(&[], |exchange| &exchange.handle_headers),
            request_id: own_response.and_then(|exchange| exchange.id_of(&pending)),
            status,
            ..pending.answer(outcome, status >= Some(400))
        }));
    }

    fn read_reply_on_orphan(
        &mut self,
        unit: Unit,
        id: &Id,
        outcome: Outcome,
        payload: Json,
        now: Now,
        out: &mut dyn FnMut(Seen),
    ) {
        let claim = self.claim_on_orphan(unit, &Some(id.clone()), now.context);
        let Some(exchange) = self.exchanges.get_mut(&unit) else { return };
        let is_first = !std::mem::replace(&mut exchange.has_had_reply, true);
        match claim {
            Some((pending, true)) => {
                exchange.client.opener = Some(pending.identity.clone());
                self.ended.add(exchange.lasting_channel(unit), &pending, Some((outcome, payload)));
                out(Seen::Answered(Answer {
                    payload: Some(payload),
                    ..pending.answer(outcome, false)
                }));
            }
            // A payload would count as having reached that request's user, so a guess gets none.
            Some((pending, false)) => {
                debug!(request = pending.seq, "a reply is not searched: its session is a guess");
                exchange.client.opener = None;
                let served = vec![pending.identity.caller.user.clone()];
                out(Seen::Skipped(Skip::Partial));
                out(Seen::Unaddressed(Unaddressed { stream: Some(unit), payload, served }));
                out(Seen::Answered(pending.answer(outcome, false)));
            }
            // It is most likely the one reply to a request that was open at attach.
            None if is_first || exchange.status > 0 => out(Seen::Skipped(Skip::Partial)),
            None => self.read_undue_reply(Some(unit), id, payload, now, out),
        }
    }

    /// The request that a reply on a stream of an unknown session is for, and whether that is sure.
    fn claim_on_orphan(
        &mut self,
        unit: Unit,
        id: &Option<Id>,
        context: Option<Seq>,
    ) -> Option<(Pending, bool)> {
        let streams =
            self.exchanges.iter().rev().take(MAX_SEARCHED).filter(|(other, _)| **other != unit);
        let has_stream = |session: &String| {
            streams.clone().any(|(_, other)| {
                other.session.as_ref() == Some(session)
                    && matches!(
                        other.role,
                        Role::SessionStream | Role::Orphan(MIN_FITTING_REPLIES..)
                    )
            })
        };
        let mut due: Vec<(&String, Seq)> = Vec::new();
        for (channel, waiting) in self.pending.iter().rev().take(MAX_SEARCHED) {
            if let (Channel::Session(session), Some(pending)) =
                (channel, waiting.iter().find(|pending| pending.id == *id))
            {
                due.push((session, pending.seq));
            }
        }
        let exchange = self.exchanges.get(&unit)?;
        let Role::Orphan(fitted) = exchange.role else { return None };
        let guessed =
            due.iter().find(|(session, _)| exchange.session.as_ref() == Some(session)).copied();
        let in_context = due.iter().find(|(_, seq)| Some(*seq) == context).copied();
        let is_certain = in_context.is_some() && due.len() == 1;
        let (session, fitted) = match (guessed, in_context) {
            (Some((session, _)), _) if fitted >= MIN_FITTING_REPLIES => (session, fitted),
            (_, Some((session, _))) => (session, MIN_FITTING_REPLIES),
            (guessed, None) => {
                due.retain(|(session, _)| !has_stream(session));
                let (session, _) = guessed.or(due.iter().min_by_key(|(_, seq)| *seq).copied())?;
                (session, u32::from(due.len() == 1) + guessed.map_or(0, |_| fitted))
            }
        };
        let session = session.clone();
        let exchange = self.exchanges.get_mut(&unit)?;
        exchange.role = Role::Orphan(fitted);
        exchange.is_session_certain = is_certain;
        exchange.session = Some(session.clone());
        Some((
            self.take(&Channel::Session(session), |pending| pending.id == *id)?,
            fitted >= MIN_FITTING_REPLIES,
        ))
    }

    fn answer_route(&mut self, unit: Unit, body: Option<&str>, out: &mut dyn FnMut(Seen)) {
        let Some(mut pending) = self.take(&Channel::Response(unit), |_| true) else { return };
        let Some(exchange) = self.exchanges.get_mut(&unit) else { return };
        let mut body = if exchange.is_text { body } else { None };
        exchange.role = Role::Answered;
        // The older transport's first event is the URL to post to.
        if exchange.is_event_stream
            && let Some(session) = body.and_then(session_in_url)
        {
            pending.renamed = Some(self.users.start_session(&session, &pending.identity));
            exchange.handle_headers.push(("mcp-session-id".into(), session.clone()));
            exchange.role = Role::SessionStream;
            exchange.session = Some(session);
            exchange.is_seen_from_start = true;
            exchange.client.opener = Some(pending.anchor().identity);
            body = None;
        } else if exchange.is_event_stream {
            exchange.client.latest = Some(pending.anchor());
        }
        let json = body.and_then(Json::parse);
        let quoted = if json.is_none() { body.map(routes::quoted) } else { None };
        let payload = json.or(quoted.as_deref().and_then(Json::parse));
        let refused = exchange.status >= 400;
        let request_id = exchange.id_of(&pending);
        let answer = pending.answer(if refused { Outcome::Error } else { Outcome::Ok }, refused);
        out(Seen::Answered(Answer {
            payload,
            headers: &exchange.handle_headers,
            request_id,
            status: Some(exchange.status),
            ..answer
        }));
    }

    pub(super) fn end(&mut self, unit: Unit, ending: Ending, out: &mut dyn FnMut(Seen)) {
        if self
            .exchanges
            .get(&unit)
            .is_some_and(|exchange| exchange.role == Role::Route && exchange.status > 0)
        {
            self.answer_route(unit, None, out);
        }
        let Some(exchange) = self.exchanges.remove(&unit) else {
            return out(Seen::Arrived {
                unit,
                text: "",
                requests: Vec::new(),
                is_on_socket: false,
            });
        };
        if let Some(session) = &exchange.session
            && exchange.is_delete
            && (200..300).contains(&exchange.status)
        {
            out(Seen::SessionDeleted(session));
        }
        let mut left =
            Vec::from_iter(self.pending.remove(&Channel::Response(unit)).unwrap_or_default());
        if let Some(channel) = exchange.session.clone().map(Channel::Session)
            && exchange.status != ACCEPTED
        {
            let is_its_stream =
                matches!(exchange.role, Role::SessionStream | Role::Orphan(MIN_FITTING_REPLIES..));
            left.extend(std::iter::from_fn(|| {
                self.take(&channel, |pending| is_its_stream || pending.unit == unit)
            }));
        }
        for pending in left {
            let outcome = match &exchange.session {
                Some(session) if exchange.status == ACCEPTED => {
                    self.expect(Channel::Session(session.clone()), pending, out);
                    continue;
                }
                _ if exchange.status >= 400 => Outcome::Error,
                _ if exchange.unreadable
                    || exchange.status == ACCEPTED
                    || ending == Ending::Unreadable =>
                {
                    Outcome::Unknown
                }
                _ if exchange.cancels_by_closing && ending == Ending::Closed => Outcome::Cancelled,
                _ => Outcome::Disconnected,
            };
            // A client may resume the stream, and get the reply then.
            if let Some(session) = &exchange.session {
                self.ended.add(Channel::Session(session.clone()), &pending, None);
            }
            let status = Some(exchange.status).filter(|&status| status > 0);
            out(Seen::Answered(Answer {
                status,
                ..pending.answer(outcome, outcome == Outcome::Error)
            }));
        }
    }
}
