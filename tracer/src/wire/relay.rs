//! A server that passes requests on to a child process lends that child their users.

use super::{
    json::Json,
    rpc::{self, Message},
    text::Lines,
    users::Identity,
};
use crate::event::Nanos;
use hashlink::{LinkedHashMap, LruCache};
use rustc_hash::{FxBuildHasher, FxHasher};
use std::{
    hash::{BuildHasher, Hasher},
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
};

const MAX_LINE_BYTES: usize = 10 << 20;
const MAX_PIPES: usize = 16;
const MAX_LOANS: usize = 1 << 14;
const MAX_TWINS: usize = 256;

struct Loan {
    pipe: u64,
    at_ns: Nanos,
    identity: Identity,
}

/// What a parent has written to its children and they have yet to read, by a hash of each line.
#[derive(Default)]
pub struct Loans {
    lines: Mutex<LinkedHashMap<u64, Vec<Loan>>>,
    /// All that the parent wrote before this is here.
    pub complete_ns: AtomicU64,
}

/// The same for a request as it came in and as it was passed on, with another id.
pub fn digest(method: &str, params: Option<Json>) -> u64 {
    let mut hasher = FxHasher::default();
    let members = params.map(Json::members).unwrap_or_default();
    let mut kept: Vec<_> = members.iter().filter(|(name, _)| name != "_meta").collect();
    kept.sort_by_key(|(name, _)| name);
    let text = kept.into_iter().flat_map(|(_, value)| value.source().bytes());
    method
        .bytes()
        .chain(text)
        .filter(|byte| !byte.is_ascii_whitespace())
        .for_each(|byte| hasher.write_u8(byte));
    hasher.finish()
}

fn key(line: &str) -> u64 {
    FxBuildHasher.hash_one(line.trim())
}

pub struct Lender {
    loans: Arc<Loans>,
    /// Those that are in the middle of a line.
    pipes: LruCache<u64, Lines>,
}

impl Lender {
    pub fn new(loans: Arc<Loans>) -> Self {
        Self { loans, pipes: LruCache::new(MAX_PIPES) }
    }

    /// `caller_of` takes a digest.
    pub fn on_write(
        &mut self,
        pipe: u64,
        bytes: &[u8],
        at_ns: Nanos,
        mut caller_of: impl FnMut(u64) -> Option<Identity>,
    ) {
        let Some(mut lines) = self
            .pipes
            .remove(&pipe)
            .or_else(|| bytes.starts_with(b"{").then(|| Lines::new(MAX_LINE_BYTES)))
        else {
            return;
        };
        lines.feed(bytes, |line| {
            let line = line.unwrap_or_default();
            if let Ok([Message::Request { method, params, .. }]) = rpc::parse(&line).as_deref()
                && let Some(identity) = caller_of(digest(method, *params))
            {
                let mut all = self.loans.lines.lock().unwrap_or_else(PoisonError::into_inner);
                let twins = all.entry(key(&line)).or_insert_with(Vec::new);
                twins.push(Loan { pipe, at_ns, identity });
                twins.drain(..twins.len().saturating_sub(MAX_TWINS));
                if all.len() > MAX_LOANS {
                    all.pop_front();
                }
            }
        });
        if !lines.is_between_lines() {
            self.pipes.insert(pipe, lines);
        }
    }
}

pub struct Borrower {
    loans: Arc<Loans>,
    /// The parent's end of this child's stdin. Siblings may be sent the very same line.
    pipe: Option<u64>,
}

impl Borrower {
    pub fn new(loans: Arc<Loans>) -> Self {
        Self { loans, pipe: None }
    }

    /// Whether the parent's writes up to this time have been seen.
    pub fn is_ready_for(&self, at_ns: Nanos) -> bool {
        self.loans.complete_ns.load(Ordering::Acquire) >= at_ns
    }

    pub fn take(&mut self, line: &str, read_ns: Nanos) -> Option<Identity> {
        let mut all = self.loans.lines.lock().unwrap_or_else(PoisonError::into_inner);
        let twins = all.get_mut(&key(line))?;
        let own = twins.iter().position(|loan| Some(loan.pipe) == self.pipe);
        let index = own.or_else(|| twins.iter().rposition(|loan| loan.at_ns <= read_ns))?;
        let Loan { pipe, identity, .. } = twins.remove(index);
        if twins.is_empty() {
            self.pipe = Some(pipe);
            all.remove(&key(line));
        }
        Some(identity)
    }
}
