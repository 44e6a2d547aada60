//! What goes out: replies on their own response, on a session's stream or on stdout.

use super::{Calls, Channel, MAX_SEARCHED, Pending, Role, Waiting};
use crate::wire::{
    Answer, Seen,
    http::Head,
    routes,
    rpc::{self, Id, Message},
    streams::{Ending, Unit},
    text::Text,
};
use skillspy_event::{Outcome, Seq, Skip, names::Name, text::shorten};
use skillspy_observation::json::Json;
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

impl Calls {
    pub(super) fn start_response(&mut self, unit: Unit, head: &Head) {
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
            }
        }
    }

    pub(super) fn read_replies(
        &mut self,
        unit: Option<Unit>,
        text: &Text,
        context: Option<Seq>,
        out: &mut dyn FnMut(Seen),
    ) {
        let mut channels = vec![unit.map_or(Channel::Stdio, Channel::Response)];
        let mut status = None;
        let mut orphan = None;
        if let Some(unit) = unit {
            let Some(exchange) = self.exchanges.get_mut(&unit) else { return };
            match exchange.role {
                Role::Route => {
                    if let Err(reason) = *text
                        && exchange.is_text
                    {
                        out(Seen::Skipped(reason));
                    }
                    return self.answer_route(unit, text.as_deref().ok(), out);
                }
                Role::Answered => return,
                Role::Orphan(_) if text.is_err() => return out(Seen::Skipped(Skip::Partial)),
                Role::Orphan(_) => orphan = Some(unit),
                Role::Messages | Role::SessionStream => {}
            }
            exchange.unreadable |= text.is_err();
            status = Some(exchange.status);
            channels.extend(exchange.session.clone().map(Channel::Session));
        }
        let messages = match text.as_deref().map(|text| (text, rpc::parse(text))) {
            Ok((_, Ok(messages))) => messages,
            Ok((text, Err(reason))) if reason == Skip::NotMcp || !text.contains("\"jsonrpc\"") => {
                return;
            }
            Ok((_, Err(reason))) | Err(&reason) => return out(Seen::Skipped(reason)),
        };
        let refused = status >= Some(400);
        for message in messages {
            let Message::Response { id: id @ Some(_), outcome, payload } = message else {
                continue;
            };
            if let Some(unit) = orphan {
                let claim = self.claim_on_orphan(unit, &id, context);
                if !matches!(claim, Some((_, true))) {
                    out(Seen::Skipped(Skip::Partial));
                }
                if let Some((pending, is_sure)) = claim {
                    // A payload would count as having reached that request's user, so a guess gets none.
                    if !is_sure {
                        debug!(
                            request = pending.seq,
                            "a reply is not searched: its session is a guess"
                        );
                    }
                    let payload = is_sure.then_some(payload);
                    out(Seen::Answered(Answer { payload, ..pending.answer(outcome, false) }));
                }
            } else if let Some(pending) =
                channels.iter().find_map(|channel| self.take(channel, |pending| pending.id == id))
            {
                let headers = unit
                    .and_then(|unit| self.exchanges.get(&unit))
                    .map_or(&[][..], |exchange| &exchange.handle_headers);
                out(Seen::Answered(Answer {
                    payload: Some(payload),
                    headers,
                    status,
                    ..pending.answer(outcome, refused)
                }));
            } else if unit.is_some()
                && let Some(here) =
                    self.pending.get(&channels[0]).and_then(|waiting| waiting.front())
            {
                let channels = self.pending.values().rev().take(MAX_SEARCHED);
                let mut elsewhere = channels.flat_map(|waiting| waiting.iter());
                if let Some(due) = elsewhere.find(|pending| pending.id == id) {
                    out(Seen::Stray { sent_to: here.seq, meant_for: due.seq });
                }
            }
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
            body = None;
        }
        let json = body.and_then(Json::parse);
        let quoted = if json.is_none() { body.map(routes::quoted) } else { None };
        let payload = json.or(quoted.as_deref().and_then(Json::parse));
        let refused = exchange.status >= 400;
        let answer = pending.answer(if refused { Outcome::Error } else { Outcome::Ok }, refused);
        out(Seen::Answered(Answer {
            payload,
            headers: &exchange.handle_headers,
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
            return out(Seen::Arrived { unit, text: "", requests: Vec::new() });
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
            let status = Some(exchange.status).filter(|&status| status > 0);
            out(Seen::Answered(Answer {
                status,
                ..pending.answer(outcome, outcome == Outcome::Error)
            }));
        }
    }
}
