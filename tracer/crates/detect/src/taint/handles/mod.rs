//! Follows handles: issued, presented, accepted or refused, stored, logged and ended.
//!
//! Any id in a reply may be a handle. It is reported only once it, or another of its kind, comes back.

mod candidates;
mod handle;
mod issuers;
mod patterns;
mod randomness;
mod rows;
mod stages;
mod stores;

pub use candidates::{candidates_in, is_handle_name};

use super::{
    calls::{Call, Calls},
    draws::{Draw, Draws},
    leaves::words,
    logs::LogLine,
    shadow_state::ShadowState,
    values::Values,
    waits::{MILLISECOND, SECOND, UNUSED_NS},
};
use crate::wire::{databases::DatabaseCall, http::Head};
use candidates::{Candidate, Candidates, MAX_HANDLE_BYTES, MIN_UNNAMED_BYTES};
use handle::{Handle, Origin};
use issuers::{Issuers, Making};
use randomness::Specimen;
use rows::{Attempt, Rows};
use skillspy_event::{
    ANONYMOUS, Nanos,
    bounded::BoundedMap,
    facts::{Carrier, Class, Fact, HandleUse, PlaceRef, RequestRef},
    names::Name,
};
use std::sync::Arc;
use tracing::debug;

const MAX_HANDLES: usize = 1 << 15;
const MAX_PRESENTED: usize = 16;
/// The end of a session looks for its handles among this many of the most recently used.
const MAX_SEARCHED: usize = 4096;
/// Of the arguments that may have gone into a hash, this many are tried, up to this long.
const MAX_HASHED_ARGUMENTS: usize = 2;
const MAX_HASHED_ARGUMENT_BYTES: usize = 64;
/// A multipart boundary is drawn as the body is built, which may be a while before it is sent.
const BOUNDARY_MADE_WITHIN_NS: Nanos = 2 * SECOND;

/// The handles in plaintext, and their issuers.
#[derive(Default)]
pub struct Handles {
    keep_values: bool,
    /// Fields that carry a session id, though their names do not say so.
    session_names: Vec<String>,

    /// The least recently used comes first.
    table: BoundedMap<Arc<str>, Handle, MAX_HANDLES>,
    issuers: Issuers,
    rows: Rows,
    draws: Draws,
    last_id: u64,
    /// Most evictions are of ids that never came back. This counts the others.
    dropped: u64,
}

impl Handles {
    pub fn new(origin_unix_ms: u64, keep_values: bool, session_names: Vec<String>) -> Self {
        Self { draws: Draws::new(origin_unix_ms), keep_values, session_names, ..Self::default() }
    }

    /// The handle that a collection's key is, or has in it. A small number is one only in its store.
    pub fn in_key(&self, key: &str, place: &Arc<PlaceRef>) -> Option<Arc<str>> {
        self.find(key).find(|text| match self.table.get(text).and_then(Handle::issuer) {
            Some(issuer) if text.len() < MIN_UNNAMED_BYTES => {
                self.issuers.store_of(issuer) == Some(place)
            }
            Some(issuer) => self.issuers.is_confirmed(issuer),
            None => true,
        })
    }

    /// Whether the server gave it to this user, or this user was the first to come with it.
    pub fn belongs_to(&self, text: &str, user: &Arc<str>) -> bool {
        self.table.get(text).is_some_and(|handle| handle.recipients.contains(user))
    }

    /// Some traffic or state was missed, so the server may have made any of the ids after all.
    pub fn doubt_client_chosen(&mut self) {
        for handle in self.table.values_mut() {
            handle.is_client_chosen = false;
        }
    }

    pub fn on_draw(&mut self, draw: Draw) {
        self.draws.add(draw);
    }

    pub fn on_database_call(&mut self, call: &DatabaseCall) {
        self.rows.on_database_call(call);
    }

    /// Takes the names and texts of a request's fields, and returns the handles among them.
    pub fn present<'a>(
        &mut self,
        fields: impl Iterator<Item = (&'a str, &'a str)>,
        by: &RequestRef,
        values: &Values,
        state: &ShadowState,
    ) -> Vec<Arc<str>> {
        let mut presented: Vec<_> = fields
            .filter_map(|(name, text)| self.present_field(name, text, by, values, state))
            .take(MAX_PRESENTED)
            .collect();
        presented.sort_unstable();
        presented.dedup();
        presented
    }

    /// Takes the candidates in the reply to `call`, which `end` refers to. Returns whether the reply has
    /// issued a new session or token.
    pub fn issue(
        &mut self,
        candidates: &Candidates,
        call: &Call,
        end: &RequestRef,
        values: &Values,
        state: &ShadowState,
        facts: &mut Vec<Fact>,
    ) -> bool {
        self.rows.on_answer(call, end, candidates.reply, &candidates.ids, values);
        let mut renews = false;
        for candidate in &candidates.ids {
            if self.table.contains_key(candidate.text) {
                self.reissue(candidate, call, end, facts);
            } else if candidate.is_made_by_server(call, values, state)
                && self.issue_new(candidate, call, end, facts)
            {
                renews |= candidate.carrier != Carrier::Reply
                    || self.is_session_name(candidate.name)
                    || Name::of(candidate.name).is_secret();
            }
        }
        renews
    }

    /// Reports what became of the handles that `call` came with.
    pub fn note_uses(
        &mut self,
        call: &Call,
        end: &RequestRef,
        renews: bool,
        facts: &mut Vec<Fact>,
    ) {
        for text in &call.presented {
            let Some(handle) = self.table.get_mut(text) else {
                debug!(request = call.seq(), "a use is not reported: its handle is forgotten");
                continue;
            };
            if handle.note_use(end, call.accepted) {
                let used = HandleUse {
                    handle: handle.id,
                    by: end.clone(),
                    began_ns: call.start.at_ns,
                    accepted: call.accepted,
                    was_given: handle.recipients.contains(&end.user),
                    has_secret: call.has_secret,
                    renews,
                    has_other_handle: call.has_handle_argument,
                };
                handle.report(Fact::Use(used), facts);
            }
            if call.accepted
                && let Some(origin) = &handle.origin
                && let Some(kind) = self.issuers.get_mut(origin.issuer)
            {
                kind.on_accepted(end);
                if !handle.is_announced() {
                    kind.test_draws(&origin.specimen(text), &mut self.draws);
                    handle.announce(self.keep_values.then_some(text), facts);
                }
            }
        }
    }

    /// Ends the session's id, and the handles that were issued in it.
    pub fn end_session(&mut self, session: &str, at_ns: Nanos, facts: &mut Vec<Fact>) {
        for (text, handle) in self.table.iter_mut().rev().take(MAX_SEARCHED) {
            let is_of_session = **text == *session || handle.session.as_deref() == Some(session);
            if is_of_session && !handle.has_ended() {
                handle.end(at_ns, facts);
            }
        }
    }

    pub fn find_in_log(&mut self, line: &LogLine, facts: &mut Vec<Fact>) {
        let found: Vec<_> =
            self.find(&line.text).filter(|text| text.len() >= MIN_UNNAMED_BYTES).collect();
        for text in found {
            if let Some(handle) = self.table.get_mut(&text)
                && !handle.is_logged
                && let Some(origin) = &handle.origin
            {
                let logged = Fact::Logged {
                    handle: Some(handle.id),
                    by: origin.issued.at(line.at_ns.max(origin.began_ns), None),
                    log: line.log.name().into(),
                };
                handle.is_logged = true;
                handle.report(logged, facts);
            }
        }
    }

    /// Notes the rows that an upstream call is about, and tests whether `Math.random` made its multipart
    /// boundary.
    pub fn test_boundary(
        &mut self,
        head: &Head,
        caller: Option<&RequestRef>,
        at_ns: Nanos,
        calls: &Calls,
    ) {
        self.rows.on_upstream_call(&head.target, at_ns);
        let content_type = head.header("content-type").unwrap_or_default();
        let Some((_, boundary)) = content_type.split_once("boundary=") else { return };
        let latest_open = || calls.during(at_ns, at_ns).next().map(|call| &call.start);
        let Some(caller) = caller.or_else(latest_open) else { return };
        let caller = caller.at(at_ns, None);
        if let Some(kind) = self.issuers.find_or_add(&caller, Carrier::Boundary, Making::Issued, "")
        {
            kind.count_issued();
            let from_ns = at_ns.saturating_sub(BOUNDARY_MADE_WITHIN_NS);
            let text = boundary.trim_matches(['"', '-']);
            let boundary = Specimen { text, issued: &caller, from_ns, arguments: &[] };
            kind.test_draws(&boundary, &mut self.draws);
        }
    }

    pub fn report_issuers(&mut self, now_ns: Nanos, facts: &mut Vec<Fact>) {
        while let Some(attempt) = self.rows.next_due(now_ns) {
            self.report_attempt(attempt, facts);
        }
        self.issuers.report(now_ns, facts);
    }

    /// How many handles that were still in use had no room, since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    fn is_session_name(&self, name: &str) -> bool {
        Name::of(name).is_session()
            || self.session_names.iter().any(|known| known.eq_ignore_ascii_case(name))
    }

    /// The handles that are a line or a word of `text`.
    fn find(&self, text: &str) -> impl Iterator<Item = Arc<str>> {
        let parts = text.lines().chain(words(text).filter(|word| word.len() >= MIN_UNNAMED_BYTES));
        parts.filter_map(|part| self.table.get_key_value(part)).map(|(text, _)| text.clone())
    }

    fn new_handle(&mut self, user: &Arc<str>) -> Handle {
        self.last_id += 1;
        Handle::new(self.last_id, user)
    }

    fn add(&mut self, text: &str, handle: Handle) {
        let issued_ns = |handle: &Handle| handle.origin.as_ref().map(|origin| origin.issued.at_ns);
        let now_ns = issued_ns(&handle).unwrap_or(0);
        let evicted = self.table.insert(text.into(), handle).or_else(|| {
            let (text, oldest) = self.table.front()?;
            let is_old = issued_ns(oldest).unwrap_or(0) + UNUSED_NS < now_ns;
            let text = (is_old && self.table.len() > MAX_HANDLES / 2).then(|| text.clone())?;
            self.table.remove(&text)
        });
        if let Some(evicted) = evicted
            && evicted.issuer().is_some_and(|issuer| self.issuers.is_confirmed(issuer))
            && !evicted.has_ended()
        {
            self.dropped += 1;
        }
    }

    /// Returns the handle, if `text` is one.
    fn present_field(
        &mut self,
        name: &str,
        text: &str,
        by: &RequestRef,
        values: &Values,
        state: &ShadowState,
    ) -> Option<Arc<str>> {
        if !self.table.contains_key(text) {
            if text.len() > MAX_HANDLE_BYTES || !self.is_session_name(name) {
                return None;
            }
            let was_issued = values.get(text).is_some_and(|value| value.class == Class::Result);
            let mut handle = self.new_handle(&by.user);
            handle.is_client_chosen = !was_issued && !state.has_had(text);
            handle.was_known_at_attach = state.had_at_attach(text);
            self.add(text, handle);
        } else if text.len() < MIN_UNNAMED_BYTES && !is_handle_name(name) {
            return None;
        }
        let is_session = self.is_session_name(name);
        let handle = self.table.refresh(text)?;
        handle.note_presented(by);
        if is_session && let Some(kind) = handle.issuer().and_then(|id| self.issuers.get_mut(id)) {
            kind.note_session();
        }
        self.table.get_key_value(text).map(|(text, _)| text.clone())
    }

    /// A reply has a handle that is known already.
    fn reissue(
        &mut self,
        candidate: &Candidate,
        call: &Call,
        end: &RequestRef,
        facts: &mut Vec<Fact>,
    ) {
        let Some(handle) = self.table.refresh(candidate.text) else { return };
        let is_echo = call.presented.iter().any(|presented| **presented == *candidate.text);
        let starts_session = call.session.is_none() || &*end.tool == "initialize";
        if !is_echo {
            let is_news = handle.recipients.try_push_unique(end.user.clone());
            // A short number may be another thing's id by chance.
            if is_news
                && candidate.text.len() >= MIN_UNNAMED_BYTES
                && !handle.recipients.iter().any(|user| &**user == ANONYMOUS)
                && let Some(kind) = handle.issuer().and_then(|id| self.issuers.get_mut(id))
            {
                kind.note_listed();
            }
        } else if candidate.carrier == Carrier::Transport && starts_session && call.accepted {
            self.adopt(candidate.text, end, Carrier::Transport, facts);
        }
    }

    /// Returns false if there is no room for its issuer.
    fn issue_new(
        &mut self,
        candidate: &Candidate,
        call: &Call,
        end: &RequestRef,
        facts: &mut Vec<Fact>,
    ) -> bool {
        let &Candidate { text, name, carrier } = candidate;
        let Some(kind) = self.issuers.find_or_add(end, carrier, Making::Issued, name) else {
            return false;
        };
        kind.on_issue(text, &end.user, self.draws.origin_unix_ms() + end.at_ns / MILLISECOND);
        // A session header or a cookie is a handle even if it never comes back.
        let is_sure = carrier != Carrier::Reply;
        let mut origin = Origin::new(kind.id(), end, call.start.at_ns);
        if self.draws.has_any_since(call.start.at_ns) {
            let short =
                call.arguments.iter().filter(|text| text.len() <= MAX_HASHED_ARGUMENT_BYTES);
            origin.arguments = short.take(MAX_HASHED_ARGUMENTS).cloned().collect();
        }
        if is_sure {
            kind.test_draws(&origin.specimen(text), &mut self.draws);
        }
        let mut handle = self.new_handle(&end.user);
        handle.origin = Some(origin);
        handle.session = call.session.clone();
        handle.recent_calls.push(end.request);
        if is_sure {
            handle.announce(self.keep_values.then_some(text), facts);
        }
        self.add(text, handle);
        true
    }

    /// A row has no history of its own, so each attempt on one is put out as a handle with one use.
    fn report_attempt(&mut self, attempt: Attempt, facts: &mut Vec<Fact>) {
        let Attempt { made, field, has_opened, by, began_ns, .. } = attempt;
        let Some(kind) = self.issuers.find_or_add(&made, Carrier::Reply, Making::Row, &field)
        else {
            return;
        };
        kind.count_issued();
        self.last_id += 1;
        facts.push(Fact::Handle { id: self.last_id, issuer: kind.id(), by: made, shown: None });
        facts.push(Fact::Use(HandleUse {
            handle: self.last_id,
            by,
            began_ns,
            accepted: has_opened,
            was_given: false,
            has_secret: false,
            renews: false,
            has_other_handle: false,
        }));
    }

    /// The server has taken on an id. If a client chose it, returns the issuer that stands for such ids.
    fn adopt(
        &mut self,
        text: &str,
        by: &RequestRef,
        carrier: Carrier,
        facts: &mut Vec<Fact>,
    ) -> Option<u32> {
        let handle = self.table.get_mut(text).filter(|handle| handle.origin.is_none())?;
        if !handle.is_client_chosen {
            debug!(
                request = by.request,
                handle = handle.id,
                "an id is not reported as adopted: the server may have made it"
            );
            return None;
        }
        let kind = self.issuers.find_or_add(by, carrier, Making::Adopted, "")?;
        kind.count_issued();
        handle.origin = Some(Origin::new(kind.id(), by, by.at_ns));
        handle.announce(self.keep_values.then_some(text), facts);
        Some(kind.id())
    }
}
