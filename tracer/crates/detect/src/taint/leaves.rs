//! Takes messages apart into the strings and words that are worth following.

use skillspy_observation::json::Json;
use std::{borrow::Cow, sync::Arc};

/// Further leaves are packed into two, so that a message takes little more memory than its text.
const MAX_NAMED_LEAVES: usize = 4096;
/// The digits of a Unix time in seconds, and in milliseconds.
const UNIX_TIME_DIGITS: [usize; 2] = [10, 13];
/// JSON that is quoted more often than this is searched as plain text.
const MAX_NESTING: usize = 3;
/// Shorter strings are the same for two users too often by chance.
pub const MIN_VALUE_BYTES: usize = 8;
/// A longer run of letters is more likely a token than a word.
const MAX_PLAIN_WORD_BYTES: usize = 18;
/// Fields of the protocol, which say nothing about a user.
const PROTOCOL: [&str; 6] =
    ["type", "mimeType", "jsonrpc", "progressToken", "resultType", "cacheScope"];

/// A string or a number, and the name of the field that it is in. A field's name is a leaf with no name.
#[derive(Clone)]
pub struct Leaf {
    pub name: Option<Arc<str>>,
    pub text: String,
    pub is_number: bool,
    /// It stands for many leaves, a line each.
    pub is_packed: bool,
}

#[derive(Default)]
struct Leaves {
    named: Vec<Leaf>,
    packed_values: String,
    packed_names: String,
    count: usize,
}

impl Leaves {
    fn push(&mut self, name: Option<&Arc<str>>, text: Cow<str>, is_number: bool) {
        self.count += 1;
        if self.named.len() < MAX_NAMED_LEAVES {
            return self.named.push(Leaf {
                name: name.cloned(),
                text: text.into_owned(),
                is_number,
                is_packed: false,
            });
        }
        let packed = if name.is_some() { &mut self.packed_values } else { &mut self.packed_names };
        packed.extend([&*text, "\n"]);
    }
}

/// Every leaf of JSON, and of JSON inside its strings. Text that is not JSON is one leaf.
pub fn leaves(text: &str) -> Vec<Leaf> {
    let mut found = Leaves::default();
    let no_name = Arc::from("");
    add(text.into(), &no_name, 0, &mut found);
    let Leaves { mut named, packed_values, packed_names, .. } = found;
    for (name, text) in [(Some(no_name), packed_values), (None, packed_names)] {
        if !text.is_empty() {
            named.push(Leaf { name, text, is_number: false, is_packed: true });
        }
    }
    named
}

fn add(text: Cow<str>, name: &Arc<str>, depth: usize, found: &mut Leaves) {
    let is_json = text.trim_start().starts_with(['{', '"'])
        || text.trim_start().starts_with("[\"")
        || text.contains("\":");
    let before = found.count;
    if is_json && depth <= MAX_NESTING {
        scan(&text, name, depth, found);
    }
    // Prose may stand around the JSON.
    let is_all_json = found.count > before && text.trim_start().starts_with(['{', '[', '"']);
    if !is_all_json {
        found.push(Some(name), text, false);
    }
}

/// One pass that needs no well-formed whole, so it also reads JSON that was cut off.
fn scan(text: &str, outer_name: &Arc<str>, depth: usize, found: &mut Leaves) {
    let bytes = text.as_bytes();
    let mut name = outer_name.clone();
    let mut at = 0;
    while at < bytes.len() {
        let start = at;
        at += 1;
        if bytes[start].is_ascii_digit() && text[..start].trim_end().ends_with([':', ',', '[']) {
            at += bytes[at..]
                .iter()
                .take_while(|byte| byte.is_ascii_digit() || **byte == b'.')
                .count();
            found.push(Some(&name), text[start..at].into(), true);
        } else if bytes[start] == b'"' {
            while let Some(next) =
                bytes.get(at..).and_then(|rest| memchr::memchr2(b'"', b'\\', rest))
            {
                at += next + 1;
                if bytes[at - 1] == b'"' {
                    break;
                }
                at += 1;
            }
            let token = text.get(start..at).and_then(Json::parse).and_then(Json::string);
            let Some(string) = token else {
                let rest = text[start + 1..].replace("\\\"", "\"");
                return add(rest.into(), &name, depth + 1, found);
            };
            if text[at..].trim_start().starts_with(':') {
                name = Arc::from(&*string);
                found.push(None, string, false);
            } else if !PROTOCOL.contains(&&*name) {
                add(string, &name, depth + 1, found);
            }
        }
    }
}

/// Words as ids, tokens and addresses are written: with their inner dashes and dots.
pub fn words(text: &str) -> impl Iterator<Item = &str> {
    let pieces = text.split(|letter: char| !letter.is_alphanumeric() && !"-_.@+~".contains(letter));
    pieces.map(|word| word.trim_matches('.')).filter(|word| !word.is_empty())
}

pub fn has_digit(text: &str) -> bool {
    text.bytes().any(|byte| byte.is_ascii_digit())
}

/// Whether a string is distinctive enough that meeting it again means something.
pub fn is_distinctive(text: &str) -> bool {
    let is_plain_word = text.len() <= MAX_PLAIN_WORD_BYTES
        && (text.bytes().skip(1).all(|byte| byte.is_ascii_lowercase())
            || text.bytes().all(|byte| byte.is_ascii_uppercase()));
    let is_time = match text.as_bytes() {
        [b'1' | b'2', _, _, _, b'-', _, _, b'-', ..] => {
            text.bytes().all(|byte| b"0123456789-:.TZ+ ".contains(&byte))
        }
        [b'1' | b'2', ..] => {
            UNIX_TIME_DIGITS.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit())
        }
        _ => false,
    };
    text.len() >= MIN_VALUE_BYTES && !is_plain_word && !is_time
}

impl Leaf {
    pub fn joined(leaves: &[Self]) -> String {
        leaves.iter().flat_map(|leaf| [leaf.text.as_str(), "\n"]).collect()
    }

    /// The leaf, and each word of it that looks generated, since one may leak without the rest.
    pub fn values(&self) -> impl Iterator<Item = &str> {
        let texts = self.text.split(|letter| self.is_packed && letter == '\n');
        let values = texts.flat_map(|text| {
            let whole = (self.name.is_some() || has_digit(text)).then(|| text.trim());
            let has_words = text.contains(char::is_whitespace);
            let parts = words(if has_words { text } else { "" })
                .filter(|word| has_digit(word) || word.contains('@'));
            whole.into_iter().chain(parts)
        });
        values.filter(|value| is_distinctive(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use serde_json::json;
    use skillspy_testing::seeded;

    #[test]
    fn plain_words_and_times_do_not_count() {
        assert_eq!(
            ["Completed", "2026-01-02T03:04:05Z", "1790000000000", "ab-12", "acct-1234"]
                .map(is_distinctive),
            [false, false, false, false, true]
        );
    }

    #[test]
    fn a_large_message_gives_all_its_values_and_few_leaves() {
        let rows = (0..50_000).map(|number| json!({ "row_name": format!("value-{number:06}") }));
        let found = leaves(&json!(Vec::from_iter(rows)).to_string());
        assert_eq!(found.len(), MAX_NAMED_LEAVES + 2);
        let values: Vec<&str> = found.iter().flat_map(Leaf::values).collect();
        assert_eq!((values.len(), values.last()), (50_000, Some(&"value-049999")));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn finds_a_value_in_nested_json(value in "[a-z][^\"]{0,20}", number in 0..u32::MAX) {
            let inner = json!({ "secret": [value], "id": number }).to_string();
            let found = leaves(&json!({ "content": [{ "text": inner }] }).to_string());
            let has = |name: &str, text: &str| found.iter().any(|leaf| leaf.name.as_deref() == Some(name) && leaf.text == text);
            prop_assert!(has("secret", &value) && has("id", &number.to_string()));
        }

        #[test]
        fn any_text_gives_boundedly_many_leaves(text in "[\"\\\\:{é0-9, ]{0,60}") {
            prop_assert!(leaves(&text).len() <= 4 * text.len() + 1);
        }
    }
}
