//! One handle, and the facts about it that are held back until it is known to be one.

use super::randomness::Specimen;
use crate::taint::waits::SECOND;
use skillspy_event::{
    ANONYMOUS, Nanos, Seq,
    bounded::BoundedQueue,
    facts::{Fact, RequestRef},
};
use std::sync::Arc;

const MAX_RECIPIENTS: usize = 32;
const MAX_REPORTED_USES: usize = 32;
/// Enough to reach back to the request behind an entry, for a handle that comes with every call.
const MAX_RECENT_CALLS: usize = 64;
const MAX_HELD_FACTS: usize = 16;
/// A session's id comes with every call, so the same use is reported again only after this long.
const REPEAT_INTERVAL_NS: Nanos = SECOND;

/// Where a handle came from.
#[derive(Clone)]
pub struct Origin {
    pub issuer: u32,
    /// The request that issued it, at its reply.
    pub issued: RequestRef,
    /// When that request began.
    pub began_ns: Nanos,
    /// Its first arguments, if numbers were drawn during it. They may have gone into a hash with those.
    pub arguments: Vec<String>,
}

impl Origin {
    pub fn new(issuer: u32, issued: &RequestRef, began_ns: Nanos) -> Self {
        Self { issuer, issued: issued.clone(), began_ns, arguments: Vec::new() }
    }

    pub fn specimen<'a>(&'a self, text: &'a str) -> Specimen<'a> {
        Specimen { text, issued: &self.issued, from_ns: self.began_ns, arguments: &self.arguments }
    }
}

#[derive(Default)]
pub struct Handle {
    pub id: u64,
    /// `None` for a session id that a client came with, until the server adopts it.
    pub origin: Option<Origin>,
    /// A client came with it, and no reply and no state had had it before.
    pub is_client_chosen: bool,
    /// A client came with it, and the state or the source had it at attach.
    pub was_known_at_attach: bool,
    /// The MCP session in which it was issued.
    pub session: Option<Arc<str>>,
    /// The users whom the server gave it to, or the first to come with it.
    pub recipients: BoundedQueue<Arc<str>, MAX_RECIPIENTS>,
    pub recent_calls: BoundedQueue<Seq, MAX_RECENT_CALLS>,
    pub is_logged: bool,
    has_ended: bool,
    /// Each with whether it was accepted.
    reported_uses: BoundedQueue<(RequestRef, bool), MAX_REPORTED_USES>,
    is_announced: bool,
    held_facts: BoundedQueue<Fact, MAX_HELD_FACTS>,
}

impl Handle {
    pub fn new(id: u64, user: &Arc<str>) -> Self {
        let mut handle = Self { id, ..Self::default() };
        handle.recipients.push(user.clone());
        handle
    }

    pub fn issuer(&self) -> Option<u32> {
        self.origin.as_ref().map(|origin| origin.issuer)
    }

    pub fn is_announced(&self) -> bool {
        self.is_announced
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Puts out a fact about the handle, or holds it until the handle is announced.
    pub fn report(&mut self, fact: Fact, facts: &mut Vec<Fact>) {
        if self.is_announced {
            facts.push(fact);
        } else {
            self.held_facts.try_push(fact);
        }
    }

    /// Puts out the handle and the facts that were held. `shown` is its text, with `--keep-values`.
    pub fn announce(&mut self, shown: Option<&str>, facts: &mut Vec<Fact>) {
        if let Some(origin) = &self.origin
            && !self.is_announced
        {
            self.is_announced = true;
            facts.push(Fact::Handle {
                id: self.id,
                issuer: origin.issuer,
                by: origin.issued.clone(),
                shown: shown.map(str::to_owned),
            });
            facts.extend(std::mem::take(&mut self.held_facts));
        }
    }

    pub fn note_presented(&mut self, by: &RequestRef) {
        self.recent_calls.push(by.request);
        // What a login has issued belongs to the first user who comes with it.
        if let [recipient] = self.recipients.make_contiguous()
            && &**recipient == ANONYMOUS
        {
            *recipient = by.user.clone();
        }
    }

    /// Returns whether this use is worth a fact.
    pub fn note_use(&mut self, by: &RequestRef, accepted: bool) -> bool {
        let is_same = |(known, was_accepted): &&(RequestRef, bool)| {
            known.tool == by.tool && known.user == by.user && *was_accepted == accepted
        };
        let uses = &mut self.reported_uses;
        let last_alike = uses.iter().rev().find(is_same);
        let is_repeat =
            last_alike.is_some_and(|(last, _)| by.at_ns < last.at_ns + REPEAT_INTERVAL_NS);
        // The order of tools matters to the rules, so a repeat after another use counts while there is room.
        if is_repeat && (uses.back().is_some_and(|last| is_same(&last)) || uses.is_full()) {
            return false;
        }
        uses.push((by.clone(), accepted));
        true
    }

    pub fn end(&mut self, at_ns: Nanos, facts: &mut Vec<Fact>) {
        self.has_ended = true;
        self.reported_uses.clear();
        self.report(Fact::Ended { handle: self.id, at_ns }, facts);
    }
}
