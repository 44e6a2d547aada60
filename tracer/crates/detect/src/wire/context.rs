//! What a request says of its id, its trace and its protocol. Only well-formed values are taken, so that
//! nothing else of a client's gets into a span through them.

use super::{http::Head, users::Envelope};
use skillspy_event::names::Name;
use skillspy_observation::{
    identity::{Claims, Field, FieldKind},
    json::Json,
};
use std::{borrow::Cow, sync::Arc};

/// W3C Trace Context asks that this much be passed on.
const MAX_TRACESTATE_BYTES: usize = 512;
const MAX_TRACESTATE_MEMBERS: usize = 32;

/// The headers by which gateways, load balancers and frameworks name a request in their logs, the best first.
const REQUEST_ID_HEADERS: [&str; 13] = [
    "x-request-id",
    "request-id",
    "x-correlation-id",
    "correlation-id",
    "x-amzn-requestid",
    "x-ms-request-id",
    "x-ms-client-request-id",
    "x-amzn-trace-id",
    "x-amz-cf-id",
    "cf-ray",
    "fly-request-id",
    "x-vercel-id",
    "x-cloud-trace-context",
];
const REQUEST_ID_KEYS: [&str; 2] = ["requestId", "request_id"];
const MAX_REQUEST_ID_BYTES: usize = 200;
/// A shorter word of a credential, such as `Bearer`, is no secret.
const MIN_SECRET_BYTES: usize = 8;

/// Some clients build a request's id from their token or their session's id.
fn is_plain_id<'a>(id: &str, secrets: impl Iterator<Item = &'a str>) -> bool {
    let mut words = secrets.flat_map(str::split_whitespace);
    (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())
        && !words.any(|word| word.len() >= MIN_SECRET_BYTES && id.contains(word))
}

pub fn request_id(envelope: &Envelope) -> Option<Arc<str>> {
    let in_header = envelope.head.and_then(id_header).map(Cow::from);
    let in_meta =
        || REQUEST_ID_KEYS.iter().find_map(|key| field_value(envelope, FieldKind::Meta, key));
    let id = in_header.or_else(in_meta)?;
    let secrets = envelope.fields.iter().filter(|(field, value)| {
        value.split_whitespace().any(|word| id.contains(word))
            && (field.is_credential()
                || Name::of(&field.name).is_secret()
                || Name::of(&field.name).is_session())
    });
    is_plain_id(&id, secrets.map(|(_, value)| &**value)).then(|| id.into())
}

/// The id in a response. `sessions` are the session ids of the request and of the response.
pub fn response_id<'a>(
    id: &str,
    claims: &'a Claims,
    sessions: impl Iterator<Item = &'a str>,
) -> Option<Arc<str>> {
    let credentials = claims.iter().filter(|(field, _)| field.is_credential());
    is_plain_id(id, credentials.map(|(_, value)| value.as_str()).chain(sessions)).then(|| id.into())
}

pub fn id_header(head: &Head) -> Option<&str> {
    REQUEST_ID_HEADERS.iter().find_map(|name| head.header(name)).map(str::trim)
}

fn field_value<'a>(envelope: &'a Envelope, kind: FieldKind, name: &str) -> Option<Cow<'a, str>> {
    let is_it = |(field, _): &&(Field, Cow<str>)| field.place == kind && field.name == name;
    envelope.fields.iter().find(is_it).map(|(_, value)| Cow::from(&**value))
}

fn parse_tracestate(text: &str) -> Option<Arc<str>> {
    let is_member = |member: &&str| {
        member.split_once('=').is_some_and(|(key, value)| {
            let is_key = key.starts_with(|first: char| first.is_ascii_alphanumeric())
                && key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'*' | b'/' | b'@'));
            is_key && !value.is_empty() && value.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=')
        })
    };
    let mut members: Vec<&str> = text
        .split(',')
        .map(str::trim)
        .filter(|member| !member.is_empty())
        .take(MAX_TRACESTATE_MEMBERS)
        .collect();
    if !members.iter().all(is_member) {
        return None;
    }
    while members.join(",").len() > MAX_TRACESTATE_BYTES {
        members.pop();
    }
    (!members.is_empty()).then(|| members.join(",").into())
}

fn parse_traceparent(text: &str) -> Option<Arc<str>> {
    let mut parts = text.trim().split('-');
    let [version, trace, span, flags] = [2, 32, 16, 2].map(|length| {
        parts.next().filter(|part| {
            part.len() == length
                && part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        })
    });
    let (version, trace, span, flags) = (version?, trace?, span?, flags?);
    let is_set = |id: &str| id.bytes().any(|byte| byte != b'0');
    // A later version may have more parts.
    let is_valid = version != "ff"
        && (version != "00" || parts.next().is_none())
        && is_set(trace)
        && is_set(span);
    is_valid.then(|| format!("00-{trace}-{span}-{flags}").into())
}

/// The `traceparent`, and the `tracestate` that stands beside it.
pub fn trace(envelope: &Envelope) -> Option<(Arc<str>, Option<Arc<str>>)> {
    [FieldKind::Meta, FieldKind::Header].into_iter().find_map(|kind| {
        let parent = parse_traceparent(&field_value(envelope, kind, "traceparent")?)?;
        Some((
            parent,
            field_value(envelope, kind, "tracestate").and_then(|text| parse_tracestate(&text)),
        ))
    })
}

pub fn protocol(envelope: &Envelope) -> Option<Arc<str>> {
    let is_date = |text: &Cow<str>| {
        text.len() == 10
            && text.starts_with("20")
            && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
    };
    let named = [
        field_value(envelope, FieldKind::Meta, "io.modelcontextprotocol/protocolVersion"),
        field_value(envelope, FieldKind::Header, "mcp-protocol-version"),
        envelope.param("protocolVersion").and_then(Json::string),
    ];
    named.into_iter().flatten().find(is_date).map(Arc::from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn only_a_whole_traceparent_is_taken(trace in 1..u128::MAX, span in 1..u64::MAX, cut in 0..55usize, rest in "\\PC{1,9}") {
            let text = format!("00-{trace:032x}-{span:016x}-01");
            prop_assert_eq!(parse_traceparent(&text), Some(text.as_str().into()));
            prop_assert_eq!(parse_traceparent(&format!("01{}-{rest}", &text[2..])), Some(text.as_str().into()));
            for bad in [text[..cut].into(), format!("{text}-{rest}"), format!("00-{:032x}{}", 0, &text[35..])] {
                prop_assert_eq!(parse_traceparent(&bad), None);
            }
        }
    }
}
