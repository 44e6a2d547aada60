//! JSON-RPC messages.

use skillspy_event::{Outcome, Skip, text::shorten};
use skillspy_observation::json::{Json, member};
use std::borrow::Cow;

/// The MCP SDK accepts 100 messages in a batch. Other servers may accept more.
const MAX_BATCH: usize = 1000;
/// A double holds every integer of this many digits.
const SAFE_DIGITS: usize = 15;
const MAX_ID_CHARACTERS: usize = 128;

/// A JSON-RPC id. 7 and "7" are different ids.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Id {
    pub text: String,
    is_string: bool,
}

impl Id {
    pub fn of(json: Json) -> Option<Self> {
        let is_string = json.source().starts_with('"');
        let text = json.scalar()?;
        // The server writes a number back as JavaScript has read it.
        let is_small = text.len() <= SAFE_DIGITS && text.bytes().all(|byte| byte.is_ascii_digit());
        let text =
            if is_string || is_small { text } else { text.parse::<f64>().ok()?.to_string().into() };
        Some(Self { text: shorten(&text, MAX_ID_CHARACTERS).to_owned(), is_string })
    }
}

/// One JSON-RPC message.
pub enum Message<'a> {
    Request {
        id: Id,
        method: Cow<'a, str>,
        params: Option<Json<'a>>,
    },
    Notification {
        method: Cow<'a, str>,
        params: Option<Json<'a>>,
    },
    /// With its result or its error. An error about an unreadable request has no id.
    Response {
        id: Option<Id>,
        outcome: Outcome,
        payload: Json<'a>,
    },
}

/// The message in `text`, or those of a batch.
pub fn parse(text: &str) -> Result<Vec<Message<'_>>, Skip> {
    let Some(json) = Json::parse(text) else {
        let meant_as_json = text.trim_start().starts_with(['{', '[']);
        return Err(if meant_as_json { Skip::Malformed } else { Skip::NotMcp });
    };
    let items = if json.is_array() { json.items() } else { vec![json] };
    let messages: Vec<Message> =
        items.into_iter().filter_map(message).take(MAX_BATCH + 1).collect();
    match messages.len() {
        0 => Err(Skip::NotMcp),
        1..=MAX_BATCH => Ok(messages),
        _ => Err(Skip::TooLarge),
    }
}

fn message(json: Json) -> Option<Message> {
    let members = json.members();
    member(&members, "jsonrpc")?;
    let id = member(&members, "id").and_then(Id::of);
    if let Some(method) = member(&members, "method") {
        let (method, params) = (method.string()?, member(&members, "params"));
        return Some(match id {
            Some(id) => Message::Request { id, method, params },
            None => Message::Notification { method, params },
        });
    }
    let Some(payload) = member(&members, "result") else {
        return Some(Message::Response {
            id,
            outcome: Outcome::Error,
            payload: member(&members, "error")?,
        });
    };
    let failed = payload.source().contains("true")
        && payload.get("isError").is_some_and(|flag| flag.source() == "true");
    Some(Message::Response {
        id,
        outcome: if failed { Outcome::ToolError } else { Outcome::Ok },
        payload,
    })
}
