//! Finds the ids in a reply, and guesses which parameter takes which.

use serde_json::Value;
use skillspy_event::names::Name;

const MAX_IDS: usize = 12;
const MAX_ID_BYTES: usize = 512;
/// Bounds the time for a large reply.
const MAX_VALUES: usize = 2000;
/// A string under another name counts as an id from this length on, if it has a digit.
const MIN_GENERATED_BYTES: usize = 5;
const ID_WORDS: [&str; 13] = [
    "id",
    "uuid",
    "guid",
    "token",
    "handle",
    "key",
    "ref",
    "reference",
    "code",
    "number",
    "session",
    "sid",
    "ticket",
];

/// A value, and the name by which it is found again in another reply of the same tool.
pub type Id = (String, Value);

/// How likely it is that a parameter takes an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fit {
    Possible,
    /// The parameter is named like an id.
    Plausible,
    /// The names agree.
    Likely,
}

struct Finder<'a> {
    sent: &'a str,
    ids: Vec<Id>,
    values_left: usize,
}

/// `sent` is the call's arguments as JSON. What merely comes back is no id of the server's.
pub fn in_result(result: &Value, sent: &str) -> Vec<Id> {
    let mut finder = Finder { sent, ids: Vec::new(), values_left: MAX_VALUES };
    finder.visit("", &result["structuredContent"]);
    for text in
        result["content"].as_array().into_iter().flatten().filter_map(|part| part["text"].as_str())
    {
        match serde_json::from_str::<Value>(text) {
            Ok(Value::String(text)) => finder.visit_prose(&text),
            Ok(value) => finder.visit("id", &value),
            Err(_) => finder.visit_prose(text),
        }
    }
    finder.ids
}

fn is_generated(text: &str) -> bool {
    text.len() >= MIN_GENERATED_BYTES && text.contains(|letter: char| letter.is_ascii_digit())
}

impl Finder<'_> {
    fn visit(&mut self, name: &str, value: &Value) {
        let Some(left) = self.values_left.checked_sub(1) else { return };
        self.values_left = left;
        let is_named = Name::of(name).has(&ID_WORDS);
        match value {
            Value::Object(fields) => {
                fields.iter().for_each(|(name, field)| self.visit(name, field))
            }
            Value::Array(items) => items.iter().take(1).for_each(|item| self.visit(name, item)),
            Value::String(text) if text.contains(' ') => self.visit_prose(text),
            Value::String(text) if is_named || is_generated(text) => {
                self.add(name.into(), value.clone(), text)
            }
            Value::Number(number) if is_named && !number.is_f64() => {
                self.add(name.into(), value.clone(), "")
            }
            _ => {}
        }
    }

    /// In a sentence, an id goes by the word before it.
    fn visit_prose(&mut self, text: &str) {
        let words = text
            .split_whitespace()
            .map(|word| word.trim_matches(|letter: char| !letter.is_alphanumeric()));
        let mut before = "";
        for word in words.take(MAX_VALUES) {
            if is_generated(word)
                || (Name::of(before).has(&ID_WORDS) && word.parse::<u64>().is_ok())
            {
                self.add(before.into(), word.into(), word);
            } else {
                before = word;
            }
        }
    }

    fn add(&mut self, name: String, value: Value, text: &str) {
        // An address is never passed on, since the server might call it.
        let is_address = text.contains(['@', ':']) && text.contains('.')
            || text.contains("://")
            || text.parse::<std::net::IpAddr>().is_ok();
        let is_echo = text.len() >= MIN_GENERATED_BYTES && self.sent.contains(text);
        let is_known = self.ids.iter().any(|id| id.0 == name || id.1 == value);
        if !is_address
            && !is_echo
            && !is_known
            && text.len() <= MAX_ID_BYTES
            && self.ids.len() < MAX_IDS
        {
            self.ids.push((name, value));
        }
    }
}

/// `cartId`, `cart_id` and `carts` all have the word `cart`.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (letter, before) in name.chars().zip([' '].into_iter().chain(name.chars())) {
        spaced.extend((letter.is_uppercase() && before.is_lowercase()).then_some(' '));
        spaced.push(if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(|word| word.trim_end_matches('s').to_owned()).collect()
}

/// Each is a tool's name, with the name of the id in its reply or of its parameter.
pub fn fit((issuer, id): (&str, &str), (taker, parameter): (&str, &str)) -> Fit {
    let nouns = |name: &str| Vec::from_iter(words(name).into_iter().filter(|word| word != "id"));
    // A bare `id` is that of whatever its tool is about.
    let subject = |tool: &str, name: &str| {
        Some(nouns(name)).filter(|nouns| !nouns.is_empty()).unwrap_or_else(|| nouns(tool))
    };
    let (given, taken) = (subject(issuer, id), subject(taker, parameter));
    let is_named_so = Name::of(parameter).has(&ID_WORDS);
    let is_same = words(id) == words(parameter) && !nouns(id).is_empty();
    match is_named_so {
        _ if is_same => Fit::Likely,
        true if given.iter().any(|word| taken.contains(word)) => Fit::Likely,
        true => Fit::Plausible,
        false => Fit::Possible,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn ids(text: &str) -> Value {
        Value::from_iter(in_result(
            &json!({ "content": [{ "text": text }] }),
            r#"{"note":"abcde123"}"#,
        ))
    }

    #[test]
    fn ids_are_found_in_json_and_in_sentences_and_echoes_and_addresses_are_not() {
        let reply = r#"{"order":{"id":7,"total":12},"slip":"k3x9a","note":"abcde123","link":"http://a1.example/"}"#;
        assert_eq!(ids(reply), json!({ "id": 7, "slip": "k3x9a" }));
        assert_eq!(ids("Opened basket b-1001, on 10.0.0.12."), json!({ "basket": "b-1001" }));
    }

    #[test]
    fn a_parameter_fits_an_id_by_its_name_or_by_its_tool() {
        let fits =
            [("pay", "order_id"), ("get_order", "id"), ("get_user", "id"), ("search", "query")];
        assert_eq!(
            fits.map(|taker| fit(("createOrder", "id"), taker)),
            [Fit::Likely, Fit::Likely, Fit::Plausible, Fit::Possible]
        );
        assert_eq!(fit(("begin", "slip"), ("finish", "slip")), Fit::Likely);
    }
}
