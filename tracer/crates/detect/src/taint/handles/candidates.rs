//! The values in a reply that may turn out to be handles.

use crate::taint::{
    calls::Call,
    leaves::{Leaf, MIN_VALUE_BYTES, has_digit, words},
    shadow_state::ShadowState,
    values::Values,
};
use skillspy_event::{
    facts::Carrier,
    names::{Name, is_opaque},
};

const MAX_CANDIDATES: usize = 48;
/// A long text is searched only this far.
const MAX_WORDS_PER_LEAF: usize = 16 * MAX_CANDIDATES;
pub const MAX_HANDLE_BYTES: usize = 1024;
/// A shorter one is a handle only where a name says so.
pub const MIN_UNNAMED_BYTES: usize = 5;
const HANDLE_WORDS: [&str; 13] = [
    "id",
    "uuid",
    "token",
    "handle",
    "cursor",
    "key",
    "ticket",
    "ref",
    "reference",
    "state",
    "task",
    "job",
    "workflow",
];

/// The fields of a plain route's whole body, and of a tool's text.
const UNNAMED: [&str; 2] = ["", "text"];
/// Each of these marks a reply as the registration of an OAuth client (RFC 7591).
const OAUTH_CLIENT_FIELDS: [&str; 5] = [
    "redirect_uris",
    "token_endpoint_auth_method",
    "client_id_issued_at",
    "grant_types",
    "client_secret",
];

/// An id in a reply or in its headers.
pub struct Candidate<'a> {
    pub text: &'a str,
    /// Its field, or the word before it.
    pub name: &'a str,
    pub carrier: Carrier,
}

/// A reply, and the ids in it and in its headers.
pub struct Candidates<'a> {
    pub ids: Vec<Candidate<'a>>,
    pub reply: &'a [Leaf],
}

impl Candidate<'_> {
    /// Whether the server made it for this call, and did not get it from a user, from upstream or from a
    /// catalogue.
    pub fn is_made_by_server(&self, call: &Call, values: &Values, state: &ShadowState) -> bool {
        let text = self.text;
        if self.carrier == Carrier::Reply && (call.is_protocol || !call.accepted) {
            return false;
        }
        let came_from_outside = call.arguments.iter().any(|argument| argument == text)
            || values
                .get(text)
                .is_some_and(|value| value.class.is_own() || value.fetched.is_some());
        let is_old = text.len() >= MIN_UNNAMED_BYTES && state.had_at_attach(text);
        !came_from_outside && !is_old
    }
}

pub fn is_handle_name(name: &str) -> bool {
    let name = Name::of(name);
    name.has(&HANDLE_WORDS) || name.is_session()
}

fn could_be_handle(text: &str, name: &str) -> bool {
    let looks_generated = (has_digit(text) && text.len() >= MIN_UNNAMED_BYTES) || is_opaque(text);
    !text.contains('@')
        && (1..=MAX_HANDLE_BYTES).contains(&text.len())
        && (looks_generated
            || ((has_digit(text) || text.len() >= MIN_VALUE_BYTES) && is_handle_name(name)))
}

/// A number that is the whole reply has no name that could call it an id.
fn bare_number(reply: &[Leaf]) -> Option<Candidate<'_>> {
    let mut values =
        reply.iter().filter_map(|leaf| Some((leaf.name.as_deref()?, leaf.text.trim())));
    let (name, text) = values.next().filter(|_| values.next().is_none())?;
    let is_number = has_digit(text) && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number && UNNAMED.contains(&name) && !could_be_handle(text, name)).then_some(Candidate {
        text,
        name,
        carrier: Carrier::Reply,
    })
}

pub fn candidates_in<'a>(headers: &'a [(String, String)], reply: &'a [Leaf]) -> Candidates<'a> {
    let mut found = Vec::from_iter(bare_number(reply));
    let has_field = |name: &str| reply.iter().any(|leaf| leaf.name.is_none() && leaf.text == name);
    for (name, value) in headers {
        let cookie = value.split(';').next().and_then(|cookie| cookie.split_once('='));
        found.extend(match name.as_str() {
            "mcp-session-id" => Some(Candidate { text: value, name, carrier: Carrier::Transport }),
            "set-cookie" => {
                cookie.map(|(name, text)| Candidate { text, name, carrier: Carrier::Cookie })
            }
            _ => Some(Candidate { text: value, name, carrier: Carrier::Header }),
        });
    }
    for (name, text) in
        reply.iter().filter_map(|leaf| Some((leaf.name.as_deref()?, leaf.text.trim())))
    {
        let mut offer = |name, text| {
            if found.len() < MAX_CANDIDATES && could_be_handle(text, name) {
                found.push(Candidate { text, name, carrier: Carrier::Reply });
            }
        };
        let is_one_word = !text.contains(char::is_whitespace);
        if is_one_word {
            offer(name, text);
        }
        if !is_one_word || text.contains(['=', ':']) {
            let previous = std::iter::once(name).chain(words(text));
            for (name, word) in previous.zip(words(text)).take(MAX_WORDS_PER_LEAF) {
                offer(if has_digit(name) { "" } else { name }, word);
            }
        }
    }
    found.retain(|candidate| (1..=MAX_HANDLE_BYTES).contains(&candidate.text.len()));
    // OAuth makes the id of a registered client public, and all of that client's users come with it.
    found.retain(|found| {
        found.name != "client_id" || !OAUTH_CLIENT_FIELDS.into_iter().any(has_field)
    });
    Candidates { ids: found, reply }
}
