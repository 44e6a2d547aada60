//! What a request says of its trace and its protocol. Only well-formed values are taken, so that
//! nothing else of a client's gets into a span through them.

use super::users::Envelope;
use skillspy_observation::{
    identity::{Field, FieldKind},
    json::Json,
};
use std::{borrow::Cow, sync::Arc};

/// W3C Trace Context asks that this much be passed on.
const MAX_TRACESTATE_BYTES: usize = 512;
const MAX_TRACESTATE_MEMBERS: usize = 32;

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
