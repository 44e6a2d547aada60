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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::taint::leaves::leaves;
    use serde_json::{Value, json};
    use skillspy_testing::request_by;

    fn refuses(result: Value) -> bool {
        let source = result.to_string();
        is_refusal(&source, &leaves(&source))
    }

    fn text(text: &str) -> Value {
        json!({ "content": [{ "type": "text", "text": text }] })
    }

    /// Which of these replies to one and the same call first shows that its tool is personal.
    fn first_personal(replies: &[(&str, &str)]) -> Option<usize> {
        let mut tools = PersonalTools::default();
        replies.iter().position(|&(user, reply)| {
            let call = Call {
                got_reply: true,
                accepted: !refuses(text(reply)),
                reply_hash: reply.bytes().map(u64::from).sum(),
                ..Call::new(request_by(user))
            };
            tools.compare(&call, &leaves(reply)).is_some()
        })
    }

    #[test]
    fn every_phrase_refuses_in_any_letter_case() {
        for phrase in DENIALS.iter().chain(&FAILURES) {
            assert!(refuses(text(&format!("Sorry: {}x", phrase.to_uppercase()))), "{phrase}");
        }
        assert!(!refuses(text("Saved 3 items")));
    }

    #[test]
    fn a_long_reply_may_mention_a_failure() {
        assert!(!refuses(text(&format!("An error in the ledger. {}", "More text. ".repeat(30)))));
    }

    #[test]
    fn a_false_flag_refuses_also_inside_a_string() {
        assert!(refuses(json!({ "ok": false })));
        assert!(refuses(text(r#"{ "success": false }"#)));
        assert!(!refuses(text(r#"{ "success": true, "archived": false }"#)));
    }

    #[test]
    fn a_field_named_error_refuses_only_with_text_in_it() {
        assert!(refuses(json!({ "error": "E42" })));
        for harmless in [json!({ "error": null }), json!({ "error": 0 }), json!({ "errors": "0" })]
        {
            assert!(!refuses(harmless.clone()), "{harmless}");
        }
    }

    #[test]
    fn a_lookup_that_gives_null_refuses() {
        assert!(refuses(text("null")));
        assert!(!refuses(text("null and void")));
    }

    #[test]
    fn a_tool_that_serves_one_user_and_denies_another_is_personal() {
        assert_eq!(first_personal(&[("ann", "a"), ("bob", "Forbidden")]), Some(1));
        assert_eq!(first_personal(&[("ann", "a"), ("bob", "Not found")]), None);
        assert_eq!(first_personal(&[("ann", "a"), ("ann", "Forbidden")]), None);
    }

    #[test]
    fn an_answer_is_personal_if_it_comes_back_with_its_user() {
        assert_eq!(first_personal(&[("ann", "a"), ("bob", "b"), ("ann", "a")]), Some(2));
        assert_eq!(first_personal(&[("ann", "a"), ("bob", "b"), ("ann", "c")]), None);
        assert_eq!(first_personal(&[("ann", "a"), ("bob", "b"), ("cy", "a")]), None);
    }
}
