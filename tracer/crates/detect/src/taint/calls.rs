//! The recent requests, against which later evidence is checked.

use super::{
    accesses::AttributedAccess,
    waits::{self, MILLISECOND},
};
use skillspy_event::{
    ANONYMOUS, Nanos, Seq,
    bounded::{BoundedMap, BoundedQueue},
    facts::RequestRef,
};
use std::{collections::VecDeque, sync::Arc};

const MAX_CALLS: usize = 1 << 14;
const MAX_ACCESSES_PER_CALL: usize = 48;
/// A search by time looks at no more calls than this, the latest first.
const MAX_SEARCHED: usize = 4096;
/// A request's head may be handled before its body has arrived, so a search also finds the calls that
/// were whole up to this long after its time.
const ARRIVAL_NS: Nanos = 5 * MILLISECOND;

/// One request, and what has become of it.
pub struct Call {
    /// The request at its first byte.
    pub start: RequestRef,
    pub rpc_id: String,
    /// Its shorter arguments.
    pub arguments: Vec<String>,
    /// A hash of all its arguments.
    pub arguments_hash: u64,
    /// It has an argument such as a password.
    pub has_secret: bool,
    pub has_handle_argument: bool,
    pub has_tenant_argument: bool,
    /// Its reply is part of the protocol or of a tool's schema.
    pub is_protocol: bool,
    pub session: Option<Arc<str>>,
    /// The handles that it came with.
    pub presented: Vec<Arc<str>>,
    pub accesses: BoundedQueue<AttributedAccess, MAX_ACCESSES_PER_CALL>,
    pub end_ns: Option<Nanos>,
    pub got_reply: bool,
    /// Its reply was neither an error nor a refusal.
    pub accepted: bool,
    pub reply_hash: u64,
    /// Its reply held the own data of this other user, and no one else's.
    pub got_data_of: Option<Arc<str>>,
    /// Something crossed to it, and will be investigated.
    pub has_crossing: bool,
}

impl Call {
    /// An open call with no arguments.
    pub fn new(start: RequestRef) -> Self {
        Self {
            start,
            rpc_id: String::new(),
            arguments: Vec::new(),
            arguments_hash: 0,
            has_secret: false,
            has_handle_argument: false,
            has_tenant_argument: false,
            is_protocol: false,
            session: None,
            presented: Vec::new(),
            accesses: BoundedQueue::default(),
            end_ns: None,
            got_reply: false,
            accepted: false,
            reply_hash: 0,
            got_data_of: None,
            has_crossing: false,
        }
    }

    pub fn seq(&self) -> Seq {
        self.start.request
    }

    pub fn user(&self) -> &Arc<str> {
        &self.start.user
    }

    pub fn tool(&self) -> &Arc<str> {
        &self.start.tool
    }

    pub fn is_named(&self) -> bool {
        &*self.start.user != ANONYMOUS
    }

    /// Whether it was in flight at some time between the two.
    pub fn overlaps(&self, from_ns: Nanos, to_ns: Nanos) -> bool {
        self.start.at_ns <= to_ns && self.end_ns.is_none_or(|end_ns| end_ns >= from_ns)
    }

    pub fn is_concurrent_with(&self, other: &Self) -> bool {
        self.overlaps(other.start.at_ns, other.end_ns.unwrap_or(Nanos::MAX))
    }

    pub fn is_same_call_as(&self, other: &Self) -> bool {
        self.tool() == other.tool() && self.arguments_hash == other.arguments_hash
    }

    /// Whether it has arguments, and is not the same call as `other`.
    pub fn has_other_arguments_than(&self, other: &Self) -> bool {
        !self.arguments.is_empty() && !self.is_same_call_as(other)
    }

    pub fn has_sent(&self, text: &str) -> bool {
        self.arguments.iter().any(|argument| argument.contains(text))
    }

    /// The writes that a probe saw it make to a place.
    pub fn writes_to(&self, place: u64) -> impl DoubleEndedIterator<Item = &AttributedAccess> {
        self.accesses.iter().filter(move |access| access.is_write && access.place.id == place)
    }

    pub fn has_read_application_state(&self) -> bool {
        self.accesses.iter().any(|access| !access.is_write && access.place.is_application)
    }
}

/// What a search by time needs of a call. It is kept apart so that a search reads little memory.
struct Span {
    /// When it was whole. Unlike first bytes, these are in order.
    arrived_ns: Nanos,
    start_ns: Nanos,
    end_ns: Nanos,
    /// The oldest call that was open then, or itself.
    oldest_open: Seq,
}

/// The latest calls. Requests are numbered without gaps, so a number gives a position.
#[derive(Default)]
pub struct Calls {
    first: Seq,
    calls: BoundedQueue<Call, MAX_CALLS>,
    /// One for each of `calls`.
    spans: VecDeque<Span>,
    oldest_open: Seq,
    /// Older calls that are open or have a crossing. Only their number finds them.
    overdue: BoundedMap<Seq, Call, MAX_CALLS>,
}

impl Calls {
    pub fn add(&mut self, call: Call, arrived_ns: Nanos) {
        if self.calls.is_empty() {
            self.first = call.seq();
        }
        let start_ns = call.start.at_ns;
        if let Some(oldest) = self.calls.push(call) {
            self.first += 1;
            self.spans.pop_front();
            if oldest.end_ns.is_none() || oldest.has_crossing {
                self.overdue.insert(oldest.seq(), oldest);
            }
        }
        self.oldest_open = self.oldest_open.max(self.first);
        while let Some(span) = self.spans.get((self.oldest_open - self.first) as usize)
            && span.end_ns != Nanos::MAX
        {
            self.oldest_open += 1;
        }
        let oldest_open = self.oldest_open;
        self.spans.push_back(Span { arrived_ns, start_ns, end_ns: Nanos::MAX, oldest_open });
    }

    /// How many calls that were still needed had no room, since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        self.overdue.take_dropped()
    }

    pub fn forget_old(&mut self, now_ns: Nanos) {
        let is_recent = |end_ns: Nanos| end_ns.saturating_add(waits::KEEP_ENDED_CALL_NS) > now_ns;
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

    /// The last call of the same tool that came after this one, and before `until_ns`.
    pub fn last_overtaking(&self, call: &Call, until_ns: Nanos) -> Option<&Call> {
        self.during(call.start.at_ns, until_ns)
            .find(|other| other.tool() == call.tool() && other.seq() > call.seq())
    }

    /// Other users' requests that have this one's JSON-RPC id, and are in flight at `at_ns`.
    pub fn id_collisions<'a>(
        &'a self,
        call: &'a Call,
        at_ns: Nanos,
    ) -> impl Iterator<Item = &'a Call> {
        self.during(at_ns, at_ns)
            .filter(|other| other.rpc_id == call.rpc_id && other.user() != call.user())
    }
}
