//! Takes messages apart into the strings and words that are worth following.

use crate::wire::json::Json;
use std::borrow::Cow;

/// Of each message. What lies beyond is not searched.
pub const MAX_SCANNED_BYTES: usize = 256 << 10;
const MAX_LEAVES: usize = 4096;
const MAX_NESTING: usize = 3;
pub const MIN_VALUE_BYTES: usize = 8;
const MAX_PLAIN_WORD_BYTES: usize = 18;
/// Fields of the protocol, which say nothing about a user.
const PROTOCOL: [&str; 6] =
    ["type", "mimeType", "jsonrpc", "progressToken", "resultType", "cacheScope"];

/// A string or a number, and the name of the field that it is in. A field's own name has none.
pub struct Leaf {
    pub name: Option<String>,
    pub text: String,
    pub is_number: bool,
}

pub fn head(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_SCANNED_BYTES)]
}

/// Every leaf of JSON, and of JSON inside its strings. Text that is not JSON is one leaf.
pub fn leaves(text: &str) -> Vec<Leaf> {
    let mut found = Vec::new();
    add(head(text).into(), "", 0, &mut found);
    found
}

fn add(text: Cow<str>, name: &str, depth: usize, found: &mut Vec<Leaf>) {
    let is_json = text.trim_start().starts_with(['{', '"'])
        || text.trim_start().starts_with("[\"")
        || text.contains("\":");
    let before = found.len();
    if is_json && depth <= MAX_NESTING {
        scan(&text, name, depth, found);
    }
    // Prose may stand around the JSON.
    let is_all_json = found.len() > before && text.trim_start().starts_with(['{', '[', '"']);
    if !is_all_json && found.len() < MAX_LEAVES {
        found.push(Leaf { name: Some(name.to_owned()), text: text.into_owned(), is_number: false });
    }
}

/// One pass that needs no well-formed whole, so it also reads JSON that was cut off.
fn scan(text: &str, outer_name: &str, depth: usize, found: &mut Vec<Leaf>) {
    let (bytes, mut at, mut name) = (text.as_bytes(), 0, outer_name.to_owned());
    while at < bytes.len() && found.len() < MAX_LEAVES {
        let start = at;
        at += 1;
        if bytes[start].is_ascii_digit() && text[..start].trim_end().ends_with([':', ',', '[']) {
            at += bytes[at..]
                .iter()
                .take_while(|byte| byte.is_ascii_digit() || **byte == b'.')
                .count();
            found.push(Leaf {
                name: Some(name.clone()),
                text: text[start..at].to_owned(),
                is_number: true,
            });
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
                name = string.into_owned();
                found.push(Leaf { name: None, text: name.clone(), is_number: false });
            } else if !PROTOCOL.contains(&name.as_str()) {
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
pub fn counts(text: &str) -> bool {
    let is_plain_word = text.len() <= MAX_PLAIN_WORD_BYTES
        && (text.bytes().skip(1).all(|byte| byte.is_ascii_lowercase())
            || text.bytes().all(|byte| byte.is_ascii_uppercase()));
    let is_time = match text.as_bytes() {
        [b'1' | b'2', _, _, _, b'-', _, _, b'-', ..] => {
            text.bytes().all(|byte| b"0123456789-:.TZ+ ".contains(&byte))
        }
        [b'1' | b'2', ..] => {
            matches!(text.len(), 10 | 13) && text.bytes().all(|byte| byte.is_ascii_digit())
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
        let whole = Some(self.text.trim()).filter(|text| self.name.is_some() || has_digit(text));
        let has_words = self.text.contains(char::is_whitespace);
        let parts = words(if has_words { &self.text } else { "" })
            .filter(|word| has_digit(word) || word.contains('@'));
        whole.into_iter().chain(parts).filter(|value| counts(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;
    use serde_json::json;

    #[test]
    fn plain_words_and_times_do_not_count() {
        assert_eq!(
            ["Completed", "2026-01-02T03:04:05Z", "1790000000000", "ab-12", "acct-1234"]
                .map(counts),
            [false, false, false, false, true]
        );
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
