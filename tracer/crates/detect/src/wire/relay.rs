//! A server that passes requests on to a child process lends that child their users.

use super::{
    rpc::{self, Message},
    text::Lines,
};
use hashlink::{LinkedHashMap, LruCache};
use rustc_hash::{FxBuildHasher, FxHasher};
use skillspy_event::Nanos;
use skillspy_observation::{Forwarded, identity::Identity, json::Json};
use std::hash::{BuildHasher, Hasher};

const MAX_LINE_BYTES: usize = 10 << 20;
const MAX_PIPES: usize = 16;
const MAX_LINES: usize = 1 << 14;
const MAX_TWINS: usize = 256;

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

pub struct ForwardingWatcher {
    /// Those that are in the middle of a line.
    pipes: LruCache<u64, Lines>,
}

impl ForwardingWatcher {
    pub fn new() -> Self {
        Self { pipes: LruCache::new(MAX_PIPES) }
    }

    /// `caller_of` takes a digest.
    pub fn on_write(
        &mut self,
        pipe: u64,
        bytes: &[u8],
        at_ns: Nanos,
        mut caller_of: impl FnMut(u64) -> Option<Identity>,
        mut out: impl FnMut(Forwarded),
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
                out(Forwarded { line_hash: key(&line), pipe, at_ns, identity });
            }
        });
        if !lines.is_between_lines() {
            self.pipes.insert(pipe, lines);
        }
    }
}

/// What the parent has written to its children, of which this process is one.
#[derive(Default)]
pub struct ForwardedByParent {
    by_line: LinkedHashMap<u64, Vec<Forwarded>>,
    /// The parent's end of this child's stdin. Siblings may be sent the very same line.
    pipe: Option<u64>,
}

impl ForwardedByParent {
    pub fn add(&mut self, forwarded: Forwarded) {
        let twins = self.by_line.entry(forwarded.line_hash).or_insert_with(Vec::new);
        twins.push(forwarded);
        twins.drain(..twins.len().saturating_sub(MAX_TWINS));
        if self.by_line.len() > MAX_LINES {
            self.by_line.pop_front();
        }
    }

    pub fn take(&mut self, line: &str, read_ns: Nanos) -> Option<Identity> {
        let twins = self.by_line.get_mut(&key(line))?;
        let own = twins.iter().position(|twin| Some(twin.pipe) == self.pipe);
        let index = own.or_else(|| twins.iter().rposition(|twin| twin.at_ns <= read_ns))?;
        let Forwarded { pipe, identity, .. } = twins.remove(index);
        if twins.is_empty() {
            self.pipe = Some(pipe);
            self.by_line.remove(&key(line));
        }
        Some(identity)
    }
}
