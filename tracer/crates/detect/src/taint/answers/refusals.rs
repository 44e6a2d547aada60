//! Whether a result that the protocol calls a success refuses the call all the same.
//!
//! Fields that give the outcome decide first. The wording counts only where they say nothing.

use crate::taint::leaves::Leaf;
use aho_corasick::AhoCorasick;
use std::sync::LazyLock;

/// Longer replies may mention a failure without being one.
const MAX_REFUSAL_BYTES: usize = 240;
/// The same limit for a reply as JSON, with its syntax and its escapes.
const MAX_REFUSAL_JSON_BYTES: usize = 4 * MAX_REFUSAL_BYTES;
/// Phrases that refuse a user, and not a call.
const DENIALS: [&str; 11] = [
    "forbidden",
    "denied",
    "unauthori",
    "permission",
    "not allowed",
    "not your",
    "not authori",
    "belongs to",
    "not permitted",
    "no access",
    "have access",
];
/// Phrases that say that a handle leads nowhere.
const MISSES: [&str; 9] = [
    "not found",
    "not_found",
    "no such",
    "invalid",
    "expired",
    "does not exist",
    "not logged in",
    "no session",
    "out of order",
];
/// Words that are also common in results, such as `2 builds failed`.
const FAILURES: [&str; 8] =
    ["error", "unknown", "refused", "rejected", "failed", "cannot", "must ", "required"];
type Phrases = LazyLock<AhoCorasick>;
static ANY_DENIAL: Phrases = LazyLock::new(|| in_any_case(&DENIALS));
static ANY_MISS: Phrases = LazyLock::new(|| in_any_case(&MISSES));
static ANY_FAILURE: Phrases = LazyLock::new(|| in_any_case(&FAILURES));
/// Each field that gives an outcome has one of these in its name or its value.
static ANY_OUTCOME: Phrases = LazyLock::new(|| in_any_case(&["true", "false", "error"]));
/// Fields that say a call has failed by being false.
const FLAGS: [&str; 7] =
    ["ok", "success", "found", "valid", "authenticated", "accepted", "allowed"];
/// Those of them that say it has succeeded by being true.
const OUTCOME_FLAGS: [&str; 2] = ["ok", "success"];
/// Fields in which a tool passes on an HTTP status.
const STATUS_FIELDS: [&str; 4] = ["status", "statusCode", "status_code", "code"];
const REFUSING_STATUSES: [&str; 5] = ["400", "401", "403", "404", "410"];
/// All that a lookup gives when it finds nothing.
const NOTHING: [&str; 3] = ["null", "undefined", "false"];

fn in_any_case(phrases: &[&str]) -> AhoCorasick {
    AhoCorasick::builder().ascii_case_insensitive(true).build(phrases).expect("a few short phrases")
}

/// Each value, with the name of its field.
fn fields(reply: &[Leaf]) -> impl Iterator<Item = (&str, &Leaf)> {
    reply.iter().filter_map(|leaf| Some((leaf.name.as_deref()?, leaf)))
}

fn is_short(reply: &[Leaf]) -> bool {
    reply.iter().map(|leaf| leaf.text.len()).sum::<usize>() <= MAX_REFUSAL_BYTES
}

/// Whether a field that is named after one of the phrases, such as `error`, has text in it.
fn has_field(reply: &[Leaf], phrases: &Phrases) -> bool {
    fields(reply).any(|(name, leaf)| {
        let has_text = !leaf.is_number && !leaf.text.trim().is_empty();
        has_text && phrases.find(name).is_some_and(|found| found.len() == name.len())
    })
}

fn has_phrase(reply: &[Leaf], phrases: &Phrases) -> bool {
    fields(reply).any(|(_, leaf)| {
        // A host or an address under the reserved domain `.invalid` says nothing of the call.
        leaf.text.split(".invalid").any(|text| phrases.is_match(text))
    })
}

/// Whether the reply refuses its user, who may have asked for nothing wrong.
pub fn is_denial(reply: &[Leaf]) -> bool {
    is_short(reply) && (has_field(reply, &ANY_DENIAL) || has_phrase(reply, &ANY_DENIAL))
}

/// Many tools refuse with an ordinary result. `source` is that result as JSON.
pub fn is_refusal(source: &str, reply: &[Leaf]) -> bool {
    // Booleans are no leaves, so they are looked for in the text, without its escapes and its layout.
    let compact = match source.len() {
        0..=MAX_REFUSAL_JSON_BYTES if ANY_OUTCOME.is_match(source) => {
            source.replace("\\n", "").replace(['\\', ' '], "")
        }
        _ => String::new(),
    };
    let has = |name: &str, value: &str| {
        !compact.is_empty() && compact.contains(&format!("\"{name}\":{value}"))
    };
    let has_false = compact.contains(":false");
    let has_error = has("error", "true") || has("error", "{\"") || has("errors", "[{");
    if has_error || (has_false && FLAGS.iter().any(|flag| has(flag, "false"))) {
        return true;
    }
    if !is_short(reply) {
        return false;
    }
    let is_status = |(name, leaf): (&str, &Leaf)| {
        STATUS_FIELDS.contains(&name) && REFUSING_STATUSES.contains(&&*leaf.text)
    };
    let has_error_field =
        [&ANY_DENIAL, &ANY_MISS, &ANY_FAILURE].iter().any(|phrases| has_field(reply, phrases));
    if has_error_field || fields(reply).any(is_status) {
        return true;
    }
    if OUTCOME_FLAGS.iter().any(|flag| has(flag, "true")) {
        return false;
    }
    let texts = || fields(reply).map(|(_, leaf)| leaf.text.as_str());
    // Some servers put `isError: false` on every result, so it overrules only the doubtful words.
    let says_failure = if has_false && has("isError", "false") {
        texts().any(|text| ANY_FAILURE.find(text).is_some_and(|found| found.start() == 0))
    } else {
        has_phrase(reply, &ANY_FAILURE)
    };
    says_failure
        || NOTHING.iter().any(|&word| texts().eq([word]))
        || has_phrase(reply, &ANY_MISS)
        || has_phrase(reply, &ANY_DENIAL)
}

/// The config's `refusal_phrases`, in lower case.
#[derive(Default)]
pub struct RefusalPhrases(Vec<String>);

impl RefusalPhrases {
    pub fn new(phrases: &[String]) -> Self {
        let phrases = phrases.iter().filter(|phrase| !phrase.trim().is_empty());
        Self(phrases.map(|phrase| phrase.to_lowercase()).collect())
    }

    /// The team knows its server's wording, so these count in a reply of any length.
    pub fn are_in(&self, reply: &[Leaf]) -> bool {
        let has_phrase = |text: String| self.0.iter().any(|phrase| text.contains(phrase));
        !self.0.is_empty() && fields(reply).any(|(_, leaf)| has_phrase(leaf.text.to_lowercase()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::taint::leaves::leaves;
    use serde_json::{Value, json};

    fn refuses(result: Value) -> bool {
        let source = result.to_string();
        is_refusal(&source, &leaves(&source))
    }

    fn text(text: &str) -> Value {
        json!({ "content": [{ "type": "text", "text": text }] })
    }

    #[test]
    fn every_phrase_refuses_in_any_letter_case() {
        for phrase in DENIALS.iter().chain(&MISSES).chain(&FAILURES) {
            assert!(refuses(text(&format!("Sorry: {}x", phrase.to_uppercase()))), "{phrase}");
        }
        assert!(!refuses(text("Saved 3 items")) && !refuses(text("Sent to odile@mail.invalid")));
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
    fn an_empty_error_does_not_refuse() {
        for error in [json!(""), json!(" "), json!(false), json!({}), json!([])] {
            let result = json!({ "rows": 3, "error": error });
            assert!(!refuses(text(&result.to_string())) && !refuses(result), "{error}");
        }
    }

    #[test]
    fn error_fields_refuse_in_any_language() {
        let results = [
            json!({ "error": { "code": 7, "message": "Zugriff verweigert" } }),
            json!({ "errors": [{ "message": "Zugriff verweigert" }] }),
            json!({ "error": true }),
            json!({ "status": 403, "detail": "Zugriff verweigert" }),
        ];
        for result in results {
            assert!(refuses(text(&format!("{result:#}"))), "{result}");
        }
    }

    #[test]
    fn fields_that_say_success_overrule_the_wording() {
        assert!(!refuses(json!({ "ok": true, "title": "Page not found on mobile" })));
        let unflagged = |wording| json!({ "isError": false, "content": [{ "text": wording }] });
        assert!(!refuses(unflagged("2 builds failed")));
        assert!(refuses(unflagged("Error: no cart")) && refuses(unflagged("Cart not found")));
    }

    #[test]
    fn configured_phrases_match_in_any_letter_case_and_an_empty_one_never() {
        let phrases = RefusalPhrases::new(&["Accès refusé".into(), String::new()]);
        assert!(phrases.are_in(&leaves(&text("ACCÈS REFUSÉ !").to_string())));
        assert!(!phrases.are_in(&leaves(&text("Panier vide").to_string())));
    }
}
