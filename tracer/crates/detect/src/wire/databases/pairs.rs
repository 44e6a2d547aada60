//! Matches replies with requests, for protocols in which only their order ties them.
//!
//! A busy connection may still owe replies to requests that were not seen. Giving those to later
//! requests would put one user's rows under another's query. So the first pairs are held back, and
//! replies are dropped from the front until each of the rest comes after its request and fits it. One
//! moment with nothing outstanding is enough to make that exact.

use super::reader::{Join, Unreadable};
use skillspy_event::{Nanos, bounded::BoundedQueue};

/// Pipelines of some ten thousand commands are common in bulk loads.
const MAX_WAITING: usize = 1 << 16;
/// With every request answered, a silence this long shows that no further reply is on its way.
const SILENCE_NS: Nanos = 50_000_000;
/// On a connection that is never silent, pairs are held for this long, or until there are this many.
const MAX_HOLD_NS: Nanos = 500_000_000;
const MAX_HELD: usize = 1024;

/// About how many bytes something holds.
pub trait Weight {
    fn weight(&self) -> usize;
}

pub trait ReplyTo<Request>: Weight {
    /// False only if this cannot be its reply.
    fn fits(&self, request: &Request) -> bool;
}

struct Held<Reply> {
    reply: Reply,
    at_ns: Nanos,
    /// How many requests were waiting when it came.
    requests_before: usize,
}

pub struct Pairs<Request, Reply> {
    requests: BoundedQueue<Request, MAX_WAITING>,
    replies: BoundedQueue<Held<Reply>, MAX_HELD>,
    is_settled: bool,
    has_read_reply: bool,
    weight: usize,
}

impl<Request, Reply> Default for Pairs<Request, Reply> {
    fn default() -> Self {
        Self {
            requests: BoundedQueue::default(),
            replies: BoundedQueue::default(),
            is_settled: true,
            has_read_reply: false,
            weight: 0,
        }
    }
}

impl<Request: Weight, Reply: ReplyTo<Request>> Pairs<Request, Reply> {
    pub fn new(join: Join) -> Self {
        Self { is_settled: join == Join::Idle, ..Self::default() }
    }

    pub fn buffered(&self) -> usize {
        self.weight
    }

    pub fn is_waiting(&self) -> bool {
        self.requests.len() > self.replies.len()
    }

    /// What it means that the server's bytes cannot be parsed.
    pub fn explain(&self, reason: Unreadable) -> Unreadable {
        if self.is_settled || self.has_read_reply { reason } else { Unreadable::FalseStart }
    }

    pub fn add_request(&mut self, request: Request) -> Result<(), Unreadable> {
        self.weight += request.weight();
        if self.requests.try_push(request) { Ok(()) } else { Err(Unreadable::TooMuch) }
    }

    /// Take all pairs with `next` after each reply.
    pub fn add_reply(&mut self, reply: Reply, at_ns: Nanos) -> Result<(), Unreadable> {
        self.has_read_reply = true;
        self.weight += reply.weight();
        self.replies.push(Held { reply, at_ns, requests_before: self.requests.len() });
        if !self.fits_at(self.replies.len() - 1) {
            if self.is_settled {
                return Err(Unreadable::OutOfStep);
            }
            while let Some(dropped) = self.replies.remove(0) {
                self.weight -= dropped.reply.weight();
                if (0..self.replies.len()).all(|index| self.fits_at(index)) {
                    break;
                }
            }
        }
        self.is_settled |= self.replies.is_full();
        Ok(())
    }

    /// Stops holding pairs back if it is time. Returns whether it has stopped.
    pub fn settle(&mut self, now_ns: Nanos) -> bool {
        let age = |held: Option<&Held<Reply>>| held.map(|held| now_ns.saturating_sub(held.at_ns));
        self.is_settled |= age(self.replies.front()) >= Some(MAX_HOLD_NS)
            || (!self.is_waiting() && age(self.replies.back()) >= Some(SILENCE_NS));
        self.is_settled
    }

    /// No more replies can come, or the connection turns out to be new.
    pub fn settle_now(&mut self) {
        self.is_settled = true;
    }

    pub fn next(&mut self) -> Option<(Request, Reply)> {
        let Held { reply, .. } = self.replies.pop_front_if(|_| self.is_settled)?;
        self.weight -= reply.weight();
        Some((self.next_unanswered()?, reply))
    }

    pub fn next_unanswered(&mut self) -> Option<Request> {
        self.requests.remove(0).inspect(|request| self.weight -= request.weight())
    }

    fn fits_at(&self, index: usize) -> bool {
        let held = &self.replies[index];
        index < held.requests_before
            && self.requests.get(index).is_some_and(|request| held.reply.fits(request))
    }
}
