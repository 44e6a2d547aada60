//! The requests of the last seconds, which later evidence is held against.

use super::accesses::Touch;
use hashlink::LinkedHashMap;
use skillspy_event::{Nanos, Seq, facts::RequestRef};
use std::{collections::VecDeque, sync::Arc};

const MAX_CALLS: usize = 1 << 14;
/// How many of the latest calls a search by user or by id looks at.
const MAX_SEARCHED: usize = 4096;
/// A search finds a call from this long before it was whole.
const ARRIVAL_NS: Nanos = 5_000_000;
/// Longer than a crossing waits for the polls.
const KEEP_ENDED_NS: Nanos = 5_000_000_000;

pub struct Call {
    /// At its first byte.
    pub party: RequestRef,
    pub rpc_id: String,
    /// Its shorter arguments, and a hash of all of them.
    pub arguments: Vec<String>,
    pub arguments_hash: u64,
    pub has_secret: bool,
    pub has_handle_argument: bool,
    /// Its reply is part of the protocol or of a tool's schema.
    pub is_protocol: bool,
    pub session: Option<Arc<str>>,
    pub presented: Vec<Arc<str>>,
    pub touches: Vec<Touch>,
    pub end_ns: Option<Nanos>,
    pub got_reply: bool,
    pub accepted: bool,
    pub reply_hash: u64,
    /// Its reply held the own data of this other user, and no one else's.
    pub got_data_of: Option<Arc<str>>,
    /// Something crossed to it, and is to be looked into.
    pub has_crossing: bool,
}

impl Call {
    pub fn overlaps(&self, from_ns: Nanos, to_ns: Nanos) -> bool {
        self.party.at_ns <= to_ns && self.end_ns.is_none_or(|end_ns| end_ns >= from_ns)
    }

    pub fn is_concurrent_with(&self, other: &Self) -> bool {
        self.overlaps(other.party.at_ns, other.end_ns.unwrap_or(Nanos::MAX))
    }

    pub fn is_same_call_as(&self, other: &Self) -> bool {
        self.party.tool == other.party.tool && self.arguments_hash == other.arguments_hash
    }
}

/// What a search by time needs of a call, apart so that it reads little memory.
struct Span {
    /// When it was whole. Unlike first bytes, these are in order.
    arrived_ns: Nanos,
    start_ns: Nanos,
    end_ns: Nanos,
    /// The oldest call that was open then, or itself.
    oldest_open: Seq,
}

/// Requests are numbered without gaps, so a number gives a position.
#[derive(Default)]
pub struct Calls {
    first: Seq,
    calls: VecDeque<Call>,
    spans: VecDeque<Span>,
    oldest_open: Seq,
    /// Older calls that are still needed. Only their number finds them.
    overdue: LinkedHashMap<Seq, Call>,
    /// Open calls that had no room even there, so that their replies are not read.
    pub dropped: u64,
}

impl Calls {
    pub fn add(&mut self, call: Call, arrived_ns: Nanos) {
        let request = call.party.request;
        if self.calls.is_empty() {
            self.first = request;
        } else if self.calls.len() == MAX_CALLS {
            self.retire_oldest();
        }
        self.oldest_open = self.oldest_open.max(self.first);
        while self
            .index(self.oldest_open)
            .is_some_and(|index| self.spans[index].end_ns != Nanos::MAX)
        {
            self.oldest_open += 1;
        }
        let (start_ns, oldest_open) = (call.party.at_ns, self.oldest_open);
        self.spans.push_back(Span { arrived_ns, start_ns, end_ns: Nanos::MAX, oldest_open });
        self.calls.push_back(call);
    }

    fn retire_oldest(&mut self) {
        self.first += 1;
        self.spans.pop_front();
        if let Some(call) = self.calls.pop_front()
            && (call.end_ns.is_none() || call.has_crossing)
        {
            self.overdue.insert(call.party.request, call);
        }
        if self.overdue.len() > MAX_CALLS {
            self.overdue.pop_front();
            self.dropped += 1;
        }
    }

    pub fn forget_old(&mut self, now_ns: Nanos) {
        let is_recent = |end_ns: Nanos| end_ns.saturating_add(KEEP_ENDED_NS) > now_ns;
        self.overdue.retain(|_, call| call.end_ns.is_none_or(is_recent));
    }

    pub fn end(&mut self, request: Seq, at_ns: Nanos) -> Option<&mut Call> {
        if let Some(index) = self.index(request) {
            self.spans[index].end_ns = at_ns;
        }
        let call = self.get_mut(request)?;
        call.end_ns = Some(at_ns);
        Some(call)
    }

    pub fn get(&self, request: Seq) -> Option<&Call> {
        match self.index(request) {
            Some(index) => self.calls.get(index),
            None => self.overdue.get(&request),
        }
    }

    pub fn get_mut(&mut self, request: Seq) -> Option<&mut Call> {
        match self.index(request) {
            Some(index) => self.calls.get_mut(index),
            None => self.overdue.get_mut(&request),
        }
    }

    /// Those that were in flight at some time between the two, the latest first.
    pub fn during(&self, from_ns: Nanos, to_ns: Nanos) -> impl Iterator<Item = &Call> {
        let before = self.spans.partition_point(|span| span.arrived_ns < from_ns).checked_sub(1);
        let start = before.and_then(|index| self.index(self.spans[index].oldest_open)).unwrap_or(0);
        let end =
            self.spans.partition_point(|span| span.arrived_ns <= to_ns.saturating_add(ARRIVAL_NS));
        let indexes = (start..end).rev().take(MAX_SEARCHED).filter(move |&index| {
            self.spans[index].start_ns <= to_ns && self.spans[index].end_ns >= from_ns
        });
        indexes.map(|index| &self.calls[index])
    }

    fn index(&self, request: Seq) -> Option<usize> {
        Some(request.checked_sub(self.first)? as usize).filter(|&index| index < self.calls.len())
    }

    /// Another user's request that has this one's JSON-RPC id, and is in flight at `at_ns`.
    pub fn id_collisions<'a>(
        &'a self,
        call: &'a Call,
        at_ns: Nanos,
    ) -> impl Iterator<Item = &'a Call> {
        self.during(at_ns, at_ns)
            .filter(|other| other.rpc_id == call.rpc_id && other.party.user != call.party.user)
    }
}
