//! What a reply says: whether the server refused, and whether its answer depends on who asks.

mod refusals;

pub use refusals::{RefusalPhrases, is_refusal};

use super::{calls::Call, leaves::Leaf};
use skillspy_event::{
    bounded::{BoundedMap, BoundedQueue},
    facts::Fact,
};
use std::sync::Arc;

const MAX_CALLS: usize = 4096;
const MAX_CHANGES: usize = 8;
const MAX_PERSONAL_TOOLS: usize = 1024;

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
        } else if refusals::is_denial(reply) {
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
