//! Follows handles: issued, presented, accepted or refused, stored, logged and ended.
//!
//! Any id in a reply may be a handle, and is told of only once it, or its like, comes back.

pub mod candidates;
mod issuers;
mod patterns;
mod stages;
mod stores;

use super::{
    TaintTracker,
    calls::Call,
    leaves::{Leaf, words},
};
use candidates::{Candidate, MAX_HANDLE_BYTES, MIN_UNNAMED_BYTES, is_handle_name};
use hashlink::LinkedHashMap;
pub use issuers::Issuers;
use skillspy_event::{
    ANONYMOUS, Nanos, Seq,
    facts::{Carrier, Class, Fact, HandleUse, PlaceRef, RequestRef},
    names::Name,
};
use std::{collections::VecDeque, sync::Arc};

const MAX_HANDLES: usize = 1 << 15;
const MAX_USERS: usize = 32;
/// Enough to reach back to the request behind an entry, for a handle that comes with every call.
const MAX_RECENT_CALLS: usize = 64;
const MAX_UNTOLD: usize = 16;
/// The same use of a handle is told of again after this long.
const REPEAT_INTERVAL_NS: Nanos = 1_000_000_000;

#[derive(Default)]
struct Handle {
    id: u64,
    /// Its issuer, and the reply that issued it. `None` for a session id that a client came with.
    origin: Option<(u32, RequestRef)>,
    /// When the issuing request began.
    made_from_ns: Nanos,
    /// For a client's id: no state had it when it first came.
    is_stranger: bool,
    session: Option<Arc<str>>,
    given: Vec<Arc<str>>,
    recent_calls: VecDeque<Seq>,
    told_uses: VecDeque<(RequestRef, bool)>,
    is_told: bool,
    untold: Vec<Fact>,
    is_logged: bool,
    has_ended: bool,
}

#[derive(Default)]
pub struct Handles {
    /// The least recently used first.
    table: LinkedHashMap<Arc<str>, Handle>,
    pub issuers: Issuers,
    last_id: u64,
    pub dropped: u64,
}

impl Handle {
    fn tell(&mut self, fact: Fact, facts: &mut Vec<Fact>) {
        if self.is_told {
            facts.push(fact);
        } else if self.untold.len() < MAX_UNTOLD {
            self.untold.push(fact);
        }
    }

    fn announce(&mut self, shown: Option<&str>, facts: &mut Vec<Fact>) {
        if let Some((issuer, party)) = self.origin.clone().filter(|_| !self.is_told) {
            self.is_told = true;
            facts.push(Fact::Handle {
                id: self.id,
                issuer,
                party,
                shown: shown.map(str::to_owned),
            });
            facts.append(&mut self.untold);
        }
    }

    fn note_call(&mut self, request: Seq) {
        if self.recent_calls.len() == MAX_RECENT_CALLS {
            self.recent_calls.pop_front();
        }
        self.recent_calls.push_back(request);
    }

    fn is_news(&mut self, party: &RequestRef, accepted: bool) -> bool {
        let is_same = |(told, was): &(RequestRef, bool)| {
            told.tool == party.tool && told.user == party.user && *was == accepted
        };
        let is_repeat = self
            .told_uses
            .iter()
            .rev()
            .find(|told| is_same(told))
            .is_some_and(|(told, _)| party.at_ns < told.at_ns + REPEAT_INTERVAL_NS);
        // Which of two tools came last matters too, until there have been many turns.
        if is_repeat
            && (self.told_uses.back().is_some_and(is_same) || self.told_uses.len() == MAX_USERS)
        {
            return false;
        }
        if self.told_uses.len() == MAX_USERS {
            self.told_uses.pop_front();
        }
        self.told_uses.push_back((party.clone(), accepted));
        true
    }
}

impl Handles {
    /// The handle that a collection's key is, or has in it. A small number is one only in its store.
    pub fn in_key(&self, key: &str, spot: &Arc<PlaceRef>) -> Option<Arc<str>> {
        self.any_in(key).find(|text| {
            match self.table.get(text).and_then(|handle| handle.origin.as_ref()) {
                Some((issuer, _)) if text.len() < MIN_UNNAMED_BYTES => {
                    self.issuers.store_of(*issuer) == Some(spot)
                }
                Some((issuer, _)) => self.issuers.is_confirmed(*issuer),
                None => true,
            }
        })
    }

    /// State may have had their ids after all.
    pub fn forget_strangers(&mut self) {
        self.table.values_mut().for_each(|handle| handle.is_stranger = false);
    }

    /// Whether the server gave it to this user, or this user was the first to come with it.
    pub fn belongs_to(&self, text: &str, user: &Arc<str>) -> bool {
        self.table.get(text).is_some_and(|handle| handle.given.contains(user))
    }

    fn any_in(&self, text: &str) -> impl Iterator<Item = Arc<str>> {
        let parts = text.lines().chain(words(text).filter(|word| word.len() >= MIN_UNNAMED_BYTES));
        parts.filter_map(|part| self.table.get_key_value(part)).map(|(text, _)| text.clone())
    }

    fn add(&mut self, text: &str, handle: Handle) -> &mut Handle {
        if self.table.len() == MAX_HANDLES
            && let Some((_, oldest)) = self.table.pop_front()
        {
            self.dropped += u64::from(
                oldest.origin.is_some_and(|(issuer, _)| self.issuers.is_confirmed(issuer))
                    && !oldest.has_ended,
            );
        }
        self.last_id += 1;
        self.table.entry(text.into()).or_insert(Handle { id: self.last_id, ..handle })
    }
}

impl TaintTracker {
    fn is_session_name(&self, name: &str) -> bool {
        Name::of(name).is_session()
            || self.session_names.iter().any(|known| known.eq_ignore_ascii_case(name))
    }

    /// Returns the handle, if `text` is one.
    pub(super) fn present(
        &mut self,
        name: &str,
        text: &str,
        party: &RequestRef,
    ) -> Option<Arc<str>> {
        if !self.handles.table.contains_key(text) {
            if text.len() > MAX_HANDLE_BYTES || !self.is_session_name(name) {
                return None;
            }
            let was_issued =
                self.values.get(text).is_some_and(|value| value.class == Class::Result);
            self.handles.add(
                text,
                Handle {
                    is_stranger: !was_issued && !self.shadow_state.has_had(text),
                    given: vec![party.user.clone()],
                    ..Handle::default()
                },
            );
        } else if text.len() < MIN_UNNAMED_BYTES && !is_handle_name(name) {
            return None;
        }
        let is_session = self.is_session_name(name);
        let handle = self.handles.table.to_back(text)?;
        handle.note_call(party.request);
        // What a login has issued belongs to the first user who comes with it.
        if let [holder] = &mut handle.given[..]
            && &**holder == ANONYMOUS
        {
            *holder = party.user.clone();
        }
        if let Some(kind) =
            handle.origin.as_ref().and_then(|(issuer, _)| self.handles.issuers.get(*issuer))
        {
            kind.issuer.is_session |= is_session;
        }
        self.handles.table.get_key_value(text).map(|(text, _)| text.clone())
    }

    /// `party` is the call at its reply.
    pub(super) fn follow_handles(
        &mut self,
        party: &RequestRef,
        headers: &[(String, String)],
        reply: &[Leaf],
    ) -> Option<()> {
        let mut renews = false;
        for candidate in candidates::in_reply(headers, reply) {
            let is_credential =
                self.is_session_name(candidate.name) || Name::of(candidate.name).is_secret();
            renews |= self.issue(&candidate, party).is_some()
                && (is_credential || candidate.carrier != Carrier::Reply);
        }
        let Call { party: start, presented, accepted, has_secret, has_handle_argument, .. } =
            self.calls.get(party.request)?;
        for text in presented {
            let Some(handle) = self.handles.table.get_mut(text) else { continue };
            if handle.is_news(party, *accepted) {
                let (was_given, has_other_handle) =
                    (handle.given.contains(&party.user), *has_handle_argument);
                let used = HandleUse {
                    handle: handle.id,
                    party: party.clone(),
                    began_ns: start.at_ns,
                    accepted: *accepted,
                    was_given,
                    has_secret: *has_secret,
                    renews,
                    has_other_handle,
                };
                handle.tell(Fact::Use(used), &mut self.facts);
            }
            let Some((issuer, issued)) = handle.origin.as_ref().filter(|_| *accepted) else {
                continue;
            };
            let kind = self.handles.issuers.get(*issuer)?;
            kind.on_accepted(party);
            if !handle.is_told {
                kind.test_draws(text, issued, handle.made_from_ns, &self.draws);
                handle.announce(self.keep_values.then_some(text), &mut self.facts);
            }
        }
        Some(())
    }

    /// `None` unless the candidate is new, and the server's own.
    fn issue(&mut self, candidate: &Candidate, party: &RequestRef) -> Option<()> {
        let (call, text) = (self.calls.get(party.request)?, candidate.text);
        let is_echo = call.presented.iter().any(|presented| **presented == *text);
        if let Some(handle) = self.handles.table.to_back(text) {
            if !is_echo && !handle.given.contains(&party.user) && handle.given.len() < MAX_USERS {
                handle.given.push(party.user.clone());
            }
            let starts_session = call.session.is_none() || &*party.tool == "initialize";
            if is_echo && candidate.carrier == Carrier::Transport && starts_session && call.accepted
            {
                self.adopt(text, party, Carrier::Transport);
            }
            return None;
        }
        let is_borrowed = self
            .values
            .get(text)
            .is_some_and(|value| value.class.is_own() || value.fetched.is_some());
        let was_sent = call.arguments.iter().any(|argument| argument == text);
        let is_old = text.len() >= MIN_UNNAMED_BYTES && self.shadow_state.had_at_attach(text);
        if is_borrowed
            || was_sent
            || is_old
            || (candidate.carrier == Carrier::Reply && (call.is_protocol || !call.accepted))
        {
            return None;
        }
        let kind = self.handles.issuers.find(party, candidate.carrier, false, candidate.name)?;
        kind.on_issue(text, &party.user, self.origin_unix_ms + party.at_ns / 1_000_000);
        // A session header or a cookie is a handle even if it never comes back.
        let is_sure = candidate.carrier != Carrier::Reply;
        if is_sure {
            kind.test_draws(text, party, call.party.at_ns, &self.draws);
        }
        let origin = Some((kind.issuer.id, party.clone()));
        let (made_from_ns, session, given) =
            (call.party.at_ns, call.session.clone(), vec![party.user.clone()]);
        let handle = self
            .handles
            .add(text, Handle { origin, made_from_ns, session, given, ..Handle::default() });
        handle.note_call(party.request);
        if is_sure {
            handle.announce(self.keep_values.then_some(text), &mut self.facts);
        }
        Some(())
    }

    /// Returns the issuer that stands for such adoptions.
    fn adopt(&mut self, text: &str, party: &RequestRef, carrier: Carrier) -> Option<u32> {
        let handle = self
            .handles
            .table
            .get_mut(text)
            .filter(|handle| handle.origin.is_none() && handle.is_stranger)?;
        let kind = self.handles.issuers.find(party, carrier, true, "")?;
        kind.issuer.issued += 1;
        (handle.origin, handle.made_from_ns) = (Some((kind.issuer.id, party.clone())), party.at_ns);
        handle.announce(self.keep_values.then_some(text), &mut self.facts);
        Some(kind.issuer.id)
    }

    /// Ends the session's id, and the handles that were issued in it.
    pub fn on_session_end(&mut self, session: &str, at_ns: Nanos) {
        const SEARCHED: usize = 4096;
        for (text, handle) in self.handles.table.iter_mut().rev().take(SEARCHED) {
            if !handle.has_ended
                && (**text == *session || handle.session.as_deref() == Some(session))
            {
                handle.has_ended = true;
                handle.told_uses.clear();
                handle.tell(Fact::Ended { handle: handle.id, at_ns }, &mut self.facts);
            }
        }
    }

    pub(super) fn find_logged_handles(&mut self, line: &str, log: &Arc<str>, at_ns: Nanos) {
        for text in self.handles.any_in(line).collect::<Vec<_>>() {
            if let Some(handle) = self
                .handles
                .table
                .get_mut(&text)
                .filter(|handle| !handle.is_logged && text.len() >= MIN_UNNAMED_BYTES)
                && let Some((_, party)) = &handle.origin
            {
                handle.is_logged = true;
                let logged = Fact::Logged {
                    handle: Some(handle.id),
                    party: party.at(at_ns, None),
                    log: log.clone(),
                };
                handle.tell(logged, &mut self.facts);
            }
        }
    }
}
