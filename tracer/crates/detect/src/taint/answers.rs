//! What a reply says: whether the server refused, and whether its answer depends on who asks.

use super::{calls::Call, leaves::Leaf};
use aho_corasick::AhoCorasick;
use hashlink::LruCache;
use std::sync::{Arc, LazyLock};

const MAX_CALLS: usize = 4096;
const MAX_ANSWERS: usize = 8;
/// Longer replies may mention a failure without being one.
const MAX_REFUSAL_BYTES: usize = 240;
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
    let is_flagged = source.len() <= 4 * MAX_REFUSAL_BYTES
        && source.contains("false")
        && FLAGS.iter().any(|flag| compact().contains(&format!("\"{flag}\":false")));
    let is_null =
        reply.iter().filter(|leaf| leaf.name.is_some()).map(|leaf| leaf.text.as_str()).eq(["null"]);
    is_flagged || is_null || says(reply, &ANY_FAILURE) || says(reply, &ANY_DENIAL)
}

#[derive(Default)]
struct Answers {
    /// Each change of answer, and who got the new one first.
    reader_inference: Vec<(u64, Arc<str>)>,
    served: Option<Arc<str>>,
    denied: Option<Arc<str>>,
}

pub struct Comparisons(LruCache<(Arc<str>, u64), Answers>);

impl Default for Comparisons {
    fn default() -> Self {
        Self(LruCache::new(MAX_CALLS))
    }
}

impl Comparisons {
    /// Whether this call, which has its reply, has now shown that it depends on who asks.
    pub fn is_personal(&mut self, call: &Call, reply: &[Leaf]) -> bool {
        let (key, user) = ((call.party.tool.clone(), call.arguments_hash), &call.party.user);
        if !self.0.contains_key(&key) {
            self.0.insert(key.clone(), Answers::default());
        }
        let Some(answers) = self.0.get_mut(&key) else { return false };
        if call.accepted {
            answers.served.get_or_insert_with(|| user.clone());
        } else if says(reply, &ANY_DENIAL) {
            answers.denied = Some(user.clone());
        }
        let is_guarded = answers.served.is_some()
            && answers.denied.is_some()
            && answers.served != answers.denied;
        if !call.accepted
            || answers.reader_inference.last().is_some_and(|(hash, _)| *hash == call.reply_hash)
        {
            return is_guarded;
        }
        // An answer that changes with time does not come back. One that goes with a user does.
        let returns = answers
            .reader_inference
            .iter()
            .any(|(hash, first)| *hash == call.reply_hash && first == user);
        let was_another_users =
            answers.reader_inference.last().is_some_and(|(_, first)| first != user);
        let is_shared = answers
            .reader_inference
            .iter()
            .any(|(hash, first)| *hash == call.reply_hash && first != user);
        if answers.reader_inference.len() == MAX_ANSWERS {
            answers.reader_inference.remove(0);
        }
        answers.reader_inference.push((call.reply_hash, user.clone()));
        is_guarded || (returns && was_another_users && !is_shared)
    }
}
