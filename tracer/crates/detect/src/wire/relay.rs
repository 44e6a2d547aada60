//! Forwarding: a server passes requests on to a child process, whose trace then needs their users.

use super::{
    rpc::{self, Message},
    text::Lines,
};
use rustc_hash::{FxBuildHasher, FxHasher};
use skillspy_event::{
    Nanos,
    bounded::{BoundedMap, BoundedQueue},
};
use skillspy_observation::{Forwarded, identity::Identity, json::Json};
use std::hash::{BuildHasher, Hasher};

const MAX_LINE_BYTES: usize = 10 << 20;
const MAX_PIPES: usize = 16;
const MAX_LINES: usize = 1 << 14;
const MAX_EQUAL_LINES: usize = 256;

/// A hash that is the same for a request as it came in and as it was passed on, with another id.
pub fn digest(method: &str, params: Option<Json>) -> u64 {
    let mut hasher = FxHasher::default();
    let members = params.map(Json::members).unwrap_or_default();
    let mut kept: Vec<_> = members.iter().filter(|(name, _)| name != "_meta").collect();
    kept.sort_by_key(|(name, _)| name);
    let text = kept.into_iter().flat_map(|(_, value)| value.source().bytes());
    for byte in method.bytes().chain(text).filter(|byte| !byte.is_ascii_whitespace()) {
        hasher.write_u8(byte);
    }
    hasher.finish()
}

fn line_hash(line: &str) -> u64 {
    FxBuildHasher.hash_one(line.trim())
}

/// Finds the requests in what a parent writes to pipes.
#[derive(Default)]
pub struct ForwardingWatcher {
    /// The pipes that are in the middle of a line.
    pipes: BoundedMap<u64, Lines, MAX_PIPES>,
}

impl ForwardingWatcher {
    /// `caller_of` gives the user of the open request with a digest.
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
                out(Forwarded { line_hash: line_hash(&line), pipe, at_ns, identity });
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
    /// By the hash of the line. Siblings may be sent the very same line for different users.
    by_line: BoundedMap<u64, BoundedQueue<Forwarded, MAX_EQUAL_LINES>, MAX_LINES>,
    /// The parent's end of this child's stdin, once a line has had only one possible source.
    pipe: Option<u64>,
}

impl ForwardedByParent {
    pub fn add(&mut self, forwarded: Forwarded) {
        self.by_line.get_or_insert_with(forwarded.line_hash, BoundedQueue::default).push(forwarded);
    }

    /// Whom a line that this process has read is for. Of equal lines it takes the first on its own pipe,
    /// or else the last that was written before the read.
    pub fn take(&mut self, line: &str, read_ns: Nanos) -> Option<Identity> {
        let equal = self.by_line.get_mut(&line_hash(line))?;
        let on_own_pipe = equal.iter().position(|write| Some(write.pipe) == self.pipe);
        let index =
            on_own_pipe.or_else(|| equal.iter().rposition(|write| write.at_ns <= read_ns))?;
        let Forwarded { pipe, identity, .. } = equal.remove(index)?;
        if equal.is_empty() {
            self.pipe = Some(pipe);
            self.by_line.remove(&line_hash(line));
        }
        Some(identity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_event::{Caller, UserSource};

    fn line(id: u32) -> String {
        format!(r#"{{"jsonrpc":"2.0","id":{id},"method":"tools/call","params":{{"name":"t"}}}}"#)
    }

    fn identity(user: &str) -> Identity {
        let caller = Caller { user: user.into(), user_source: UserSource::Header, session: None };
        Identity { caller, claims: Default::default() }
    }

    fn watch(writes: &[(u64, &str)], at_ns: Nanos, user: &str) -> Vec<Forwarded> {
        let mut watcher = ForwardingWatcher::default();
        let mut found = Vec::new();
        for (pipe, text) in writes {
            let caller_of = |_| Some(identity(user));
            watcher.on_write(*pipe, text.as_bytes(), at_ns, caller_of, |one| found.push(one));
        }
        found
    }

    fn forward(child: &mut ForwardedByParent, pipe: u64, id: u32, at_ns: Nanos, user: &str) {
        child.add(watch(&[(pipe, &(line(id) + "\n"))], at_ns, user).remove(0));
    }

    fn user_of(child: &mut ForwardedByParent, id: u32, read_ns: Nanos) -> Option<String> {
        child.take(&line(id), read_ns).map(|identity| identity.caller.user.to_string())
    }

    #[test]
    fn a_digest_ignores_what_a_gateway_may_rewrite() {
        let of = |params: &str| digest("tools/call", Json::parse(params));
        let original = of(r#"{"name":"t","arguments":{"a":1}}"#);
        assert_eq!(original, of(r#"{ "_meta": {"x":1}, "arguments": { "a": 1 }, "name": "t" }"#));
        assert_ne!(original, of(r#"{"name":"t","arguments":{"a":2}}"#));
    }

    #[test]
    fn a_line_may_be_split_around_a_write_to_another_pipe() {
        let whole = line(1) + "\n";
        let (start, end) = whole.split_at(20);
        let found = watch(&[(1, start), (2, &whole), (1, end)], 0, "ann");
        let found = Vec::from_iter(found.iter().map(|one| (one.pipe, one.line_hash)));
        assert_eq!(found, [(2, line_hash(&whole)), (1, line_hash(&whole))]);
    }

    #[test]
    fn only_requests_are_forwarded() {
        let notification = "{\"jsonrpc\":\"2.0\",\"method\":\"ping\"}\n";
        assert!(watch(&[(1, "plain text\n"), (1, notification), (1, "{}\n")], 0, "ann").is_empty());
    }

    #[test]
    fn a_line_names_its_user_once() {
        let mut child = ForwardedByParent::default();
        forward(&mut child, 1, 1, 10, "ann");
        assert_eq!(user_of(&mut child, 2, 20), None);
        assert_eq!(user_of(&mut child, 1, 20).unwrap(), "ann");
        assert_eq!(user_of(&mut child, 1, 20), None);
    }

    #[test]
    fn a_new_sibling_takes_the_last_equal_line_before_its_read() {
        let mut child = ForwardedByParent::default();
        for (pipe, user) in [(1, "ann"), (2, "bob"), (3, "cy")] {
            forward(&mut child, pipe, 1, 10 * pipe, user);
        }
        assert_eq!(user_of(&mut child, 1, 5), None);
        assert_eq!(user_of(&mut child, 1, 25).unwrap(), "bob");
    }

    #[test]
    fn a_sibling_that_knows_its_pipe_takes_its_own_equal_line() {
        let mut child = ForwardedByParent::default();
        forward(&mut child, 1, 1, 10, "ann");
        assert_eq!(user_of(&mut child, 1, 15).unwrap(), "ann");
        forward(&mut child, 1, 2, 20, "ann");
        forward(&mut child, 2, 2, 21, "bob");
        assert_eq!(user_of(&mut child, 2, 25).unwrap(), "ann");
    }
}
