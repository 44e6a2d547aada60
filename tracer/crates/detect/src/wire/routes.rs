//! Plain HTTP requests: their names, and their input and output in the form that MCP's have.

use super::http::Head;
use rustc_hash::FxHashSet;
use serde_json::{Map, Value};
use skillspy_event::{
    names::Name,
    redact::{HIDDEN, looks_generated},
};
use skillspy_observation::json::Json;

const MAX_SEGMENTS: usize = 6;
const MAX_SEGMENT_BYTES: usize = 32;
const METHODS: [&str; 9] =
    ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE"];
/// What follows one of these in a path may be a password, even if the source has it.
const BEFORE_A_SECRET: [&str; 9] =
    ["hook", "hooks", "webhook", "webhooks", "bot", "secret", "key", "token", "invite"];
const MAX_WORDS: usize = 1 << 14;
/// The words of the routes that libraries serve, which are not in the application's source.
const COMMON: [&str; 24] = [
    "api",
    "v1",
    "v2",
    "mcp",
    "sse",
    "message",
    "messages",
    "health",
    "healthz",
    "ready",
    "readyz",
    "livez",
    "ping",
    "metrics",
    "login",
    "logout",
    "oauth",
    "authorize",
    "token",
    "register",
    "revoke",
    ".well-known",
    "oauth-authorization-server",
    "oauth-protected-resource",
];

/// The words of the paths in the application's source. Any other part of a path may be a key or a name.
#[derive(Default)]
pub struct Vocabulary(FxHashSet<Box<str>>);

fn is_word(segment: &str) -> bool {
    let is_plain =
        segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    is_plain
        && !segment.starts_with(|first: char| first.is_ascii_uppercase())
        && !looks_generated(segment)
        && segment.len() <= MAX_SEGMENT_BYTES
        && segment.bytes().filter(u8::is_ascii_digit).count() <= 1
}

impl Vocabulary {
    /// Takes a source's strings, a line each.
    pub fn learn(&mut self, literals: &str) {
        let paths = literals.split_whitespace().filter(|literal| literal.starts_with('/'));
        let words = paths.flat_map(|path| path.split('/')).filter(|word| is_word(word));
        self.0.extend(words.take(MAX_WORDS.saturating_sub(self.0.len())).map(Box::from));
    }

    /// A route's name, such as `GET /users/*`.
    pub fn name(&self, head: &Head) -> String {
        let segments =
            head.path().split('/').filter(|segment| !segment.is_empty()).take(MAX_SEGMENTS);
        let mut is_secret = false;
        let shown = segments.map(|segment| {
            let is_known = COMMON.contains(&segment) || (self.0.contains(segment) && !is_secret);
            is_secret |= Name::of(segment).has(&BEFORE_A_SECRET);
            if is_known { segment } else { HIDDEN }
        });
        let method = METHODS.into_iter().find(|method| *method == head.method).unwrap_or("_OTHER");
        format!("{method} /{}", shown.collect::<Vec<_>>().join("/"))
    }
}

/// A route's input as JSON-RPC `params`. Their `arguments` are its JSON body, or else its form and query.
pub fn params(head: &Head, body: &str) -> String {
    if Json::parse(body).is_some() {
        return format!(r#"{{"arguments":{body}}}"#);
    }
    let form = if head.says("content-type", "x-www-form-urlencoded") { body } else { "" };
    let fields = form_urlencoded::parse(form.as_bytes()).chain(head.query());
    let arguments: Map<String, Value> =
        fields.map(|(name, value)| (name.into_owned(), value.into())).collect();
    serde_json::json!({ "arguments": arguments }).to_string()
}

/// A response that is not JSON, as a JSON string.
pub fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

#[test]
fn a_route_shows_only_the_plain_words_of_the_source() {
    let mut vocabulary = Vocabulary::default();
    vocabulary.learn("/orders/recent\n/hooks/opensesame\n/t/qXvKpZrTbNmW");
    let name = |target: &str| {
        vocabulary.name(&Head { method: "GET".into(), target: target.into(), ..Head::default() })
    };
    let names = ["/orders/recent", "/orders/ann", "/hooks/opensesame", "/t/qXvKpZrTbNmW"].map(name);
    assert_eq!(names, ["GET /orders/recent", "GET /orders/*", "GET /hooks/*", "GET /t/*"]);
}
