//! Takes the encodings off an id: percent escapes, base64 and hex.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

/// A cookie may hold JSON in base64, and that an id in base64.
const MAX_LAYERS: usize = 2;
/// Each is searched for every number, which is expensive.
const MAX_DECODINGS: usize = 4;
/// Shorter text has too few bits to be recognized, and may be printable by chance.
const MIN_DECODED_BYTES: usize = 6;
/// A shorter last part is no signature. This is 128 bits in base64.
const MIN_SIGNATURE_BYTES: usize = 22;
/// A prefix such as `sess_` or `tk-` ends within this many bytes.
const MAX_PREFIX_BYTES: usize = 12;

/// The texts that are wrapped in an id, each with the name of its outer encoding.
pub fn wrapped_in(id: &str) -> Vec<(&'static str, String)> {
    let mut found = Vec::new();
    unwrap(id, None, MAX_LAYERS, &mut found);
    found
}

/// The ways to read the id, or what follows its prefix, as bytes.
pub fn bytes_of(id: &str) -> impl Iterator<Item = (&'static str, Vec<u8>)> {
    let separators = id.match_indices(['_', '-']).take_while(|(at, _)| *at < MAX_PREFIX_BYTES);
    let starts = [0].into_iter().chain(separators.map(|(at, _)| at + 1));
    let decodings = starts.flat_map(|start| {
        let body = &id[start..];
        [
            from_hex(body).map(|bytes| ("hex", bytes)),
            from_base64(body).map(|bytes| ("base64", bytes)),
        ]
    });
    decodings.flatten().filter(|(_, bytes)| bytes.len() >= MIN_DECODED_BYTES)
}

fn unwrap(
    text: &str,
    outer: Option<&'static str>,
    layers: usize,
    found: &mut Vec<(&'static str, String)>,
) {
    let text = percent_encoding::percent_decode_str(text).decode_utf8_lossy();
    // Whoever predicts the payload of a signed token still cannot make one.
    let is_signed = text.rsplit_once('.').is_some_and(|(_, last)| {
        last.len() >= MIN_SIGNATURE_BYTES && from_base64(last).is_some_and(|bytes| !is_text(&bytes))
    });
    if layers == 0 || is_signed {
        return;
    }
    let parts =
        text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"+/-_".contains(letter));
    for (encoding, bytes) in parts.flat_map(bytes_of).filter(|(_, bytes)| is_text(bytes)) {
        if found.len() == MAX_DECODINGS {
            return;
        }
        let inner = String::from_utf8_lossy(&bytes).into_owned();
        let encoding = outer.unwrap_or(encoding);
        found.push((encoding, inner.clone()));
        unwrap(&inner, Some(encoding), layers - 1, found);
    }
}

fn is_text(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| !text.contains(char::is_control))
}

fn from_base64(text: &str) -> Option<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text.trim_end_matches('=').replace('+', "-").replace('/', "_")).ok()
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    let (pairs, []) = text.as_bytes().as_chunks::<2>() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    pairs.iter().map(|&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8)).collect()
}
