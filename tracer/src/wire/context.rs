//! What a request says of its trace and its protocol. Only well-formed values are taken, so that
//! nothing else of a client's gets into a span through them.

use super::{
    json::Json,
    users::{Envelope, Field, Place},
};
use std::{borrow::Cow, sync::Arc};

fn said<'a>(
    envelope: &'a Envelope,
    meta: &str,
    header: &str,
) -> impl Iterator<Item = Cow<'a, str>> {
    let find = |place, name: &str| {
        let is_it = |(field, _): &&(Field, Cow<str>)| field.place == place && field.name == name;
        envelope.fields.iter().find(is_it).map(|(_, value)| Cow::from(&**value))
    };
    [find(Place::Meta, meta), find(Place::Header, header)].into_iter().flatten()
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

pub fn traceparent(envelope: &Envelope) -> Option<Arc<str>> {
    said(envelope, "traceparent", "traceparent").find_map(|text| parse_traceparent(&text))
}

pub fn protocol(envelope: &Envelope) -> Option<Arc<str>> {
    let is_date = |text: &Cow<str>| {
        text.len() == 10
            && text.starts_with("20")
            && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
    };
    let named = said(envelope, "io.modelcontextprotocol/protocolVersion", "mcp-protocol-version");
    named
        .chain(envelope.param("protocolVersion").and_then(Json::string))
        .find(is_date)
        .map(Arc::from)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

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
