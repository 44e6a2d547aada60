//! What a reply says: whether the server refused, and whether its answer depends on who asks.

use super::{calls::Call, leaves::Leaf};
use aho_corasick::AhoCorasick;
use skillspy_event::{
    bounded::{BoundedMap, BoundedQueue},
    facts::Fact,
};
use std::sync::{Arc, LazyLock};

const MAX_CALLS: usize = 4096;
const MAX_CHANGES: usize = 8;
const MAX_PERSONAL_TOOLS: usize = 1024;
/// Longer replies may mention a failure without being one.
const MAX_REFUSAL_BYTES: usize = 240;
/// The same limit for a reply as JSON, with its syntax and its escapes.
const MAX_REFUSAL_JSON_BYTES: usize = 4 * MAX_REFUSAL_BYTES;
/// Phrases that refuse a user, and not a call.
const DENIALS: [&str; 9] = [
    "forbidden",
    "denied",
    "unauthori",
    "permission",
    "not allowed",
    "not your",
    "not authori",
    "belongs to",
    "not permitted",
];
const FAILURES: [&str; 17] = [
    "error",
    "not found",
    "not_found",
    "no such",
    "unknown",
    "invalid",
    "expired",
    "refused",
    "rejected",
    "failed",
    "cannot",
    "must ",
    "does not exist",
    "required",
    "not logged in",
    "no session",
    "out of order",
];
type Phrases = LazyLock<AhoCorasick>;
static ANY_DENIAL: Phrases = LazyLock::new(|| in_any_case(&DENIALS));
static ANY_FAILURE: Phrases = LazyLock::new(|| in_any_case(&FAILURES));
/// Fields that say a call has failed by being false.
const FLAGS: [&str; 6] = ["ok", "success", "found", "valid", "authenticated", "accepted"];

fn in_any_case(phrases: &[&str]) -> AhoCorasick {
    AhoCorasick::builder().ascii_case_insensitive(true).build(phrases).expect("a few short phrases")
}

fn says(reply: &[Leaf], phrases: &Phrases) -> bool {
    let is_short = reply.iter().map(|leaf| leaf.text.len()).sum::<usize>() <= MAX_REFUSAL_BYTES;
    // A field named `error` counts by its value, which is a leaf only if it is not null.
    let mut texts = reply.iter().filter_map(|leaf| Some((leaf.name.as_deref()?, leaf)));
    is_short
        && texts.any(|(name, leaf)| {
            let is_named_so = || phrases.find(name).is_some_and(|found| found.len() == name.len());
            phrases.is_match(&leaf.text) || (!leaf.is_number && is_named_so())
        })
}

/// Many tools refuse with an ordinary result. `source` is that result as JSON.
pub fn is_refusal(source: &str, reply: &[Leaf]) -> bool {
    let compact = || source.replace(['\\', ' '], "");
    let is_flagged = source.len() <= MAX_REFUSAL_JSON_BYTES
        && source.contains("false")
        && FLAGS.iter().any(|flag| compact().contains(&format!("\"{flag}\":false")));
    let is_null =
        reply.iter().filter(|leaf| leaf.name.is_some()).map(|leaf| leaf.text.as_str()).eq(["null"]);
    is_flagged || is_null || says(reply, &ANY_FAILURE) || says(reply, &ANY_DENIAL)
}

/// The answers to one tool with one set of arguments.
#[derive(Default)]
struct Answers {
    /// Each time that the answer changed: its hash, and who got it first.
    changes: BoundedQueue<(u64, Arc<str>), MAX_CHANGES>,
    first_served: Option<Arc<str>>,
    last_denied: Option<Arc<str>>,
}

impl Answers {
    /// Returns whether the answers now show that they depend on who asks.
    fn add(&mut self, call: &Call, reply: &[Leaf]) -> bool {
        let user = call.user();
        if call.accepted {
            self.first_served.get_or_insert_with(|| user.clone());
        } else if says(reply, &ANY_DENIAL) {
            self.last_denied = Some(user.clone());
        }
        let is_guarded = self.first_served.is_some()
            && self.last_denied.is_some()
            && self.first_served != self.last_denied;
        let last = self.changes.back();
        if !call.accepted || last.is_some_and(|(hash, _)| *hash == call.reply_hash) {
            return is_guarded;
        }
        // An answer that changes with time does not come back. One that goes with a user does.
        let follows_other_user = last.is_some_and(|(_, first)| first != user);
        let mut same = self.changes.iter().filter(|(hash, _)| *hash == call.reply_hash).peekable();
        let is_theirs_alone = same.peek().is_some() && same.all(|(_, first)| first == user);
        self.changes.push((call.reply_hash, user.clone()));
        is_guarded || (follows_other_user && is_theirs_alone)
    }
}

/// Finds the tools whose answer to one and the same call depends on who asks.
#[derive(Default)]
pub struct PersonalTools {
    /// By the tool and the hash of its arguments.
    answers: BoundedMap<(Arc<str>, u64), Answers, MAX_CALLS>,
    found: BoundedMap<Arc<str>, (), MAX_PERSONAL_TOOLS>,
}

impl PersonalTools {
    /// Compares a call's reply with earlier ones. Returns a fact the first time that its tool proves personal.
    pub fn compare(&mut self, call: &Call, reply: &[Leaf]) -> Option<Fact> {
        let tool = call.tool();
        let is_comparable = call.is_named() && !call.is_protocol && call.got_reply;
        if !is_comparable || self.found.contains_key(tool) || self.found.is_full() {
            return None;
        }
        let key = (tool.clone(), call.arguments_hash);
        if !self.answers.get_or_insert_with(key, Answers::default).add(call, reply) {
            return None;
        }
        self.found.insert(tool.clone(), ());
        Some(Fact::Personal { tool: tool.clone() })
    }
}
