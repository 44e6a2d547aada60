//! Finds the start of a frame on a WebSocket whose earlier bytes were not seen.
//!
//! Most reads and writes start with a frame. The tests are strict, since the bytes of any stream that is
//! not HTTP come by here.

use super::{
    frames::{Header, Kind},
    inflate::Inflater,
};
use crate::wire::text::Buffer;
use skillspy_event::Skip;

/// Binary data almost always has a control character within this many bytes.
const SNIFFED_BYTES: usize = 64;
/// Enough to tell whether the start of a message is valid.
const INFLATED_BYTES: usize = 4096;
/// No message of JSON-RPC compresses to less, and so few bytes are often valid by chance.
const MIN_COMPRESSED_BYTES: usize = 8;

/// Whether these bytes start with a message that is JSON, or that is compressed.
pub fn starts_message(bytes: &[u8], is_from_client: bool) -> bool {
    let Ok((header, rest)) = Header::parse(bytes, is_from_client) else { return false };
    let payload = &rest[..rest.len().min(header.length.try_into().unwrap_or(usize::MAX))];
    match header.kind {
        Kind::Text if header.is_compressed => {
            payload.len() >= MIN_COMPRESSED_BYTES
                && are_whole_frames(bytes, is_from_client)
                && inflates(&header.unmask(payload, 0))
        }
        Kind::Text | Kind::Binary if !header.is_compressed => {
            is_json(&header.unmask(&payload[..payload.len().min(SNIFFED_BYTES)], 0))
        }
        _ => false,
    }
}

/// Whether these bytes are the header of a message and no more. Some servers write the payload apart.
pub fn is_lone_header(bytes: &[u8], is_from_client: bool) -> bool {
    Header::parse(bytes, is_from_client).is_ok_and(|(header, rest)| {
        header.kind == Kind::Text && header.length > 0 && rest.is_empty()
    })
}

pub fn are_whole_frames(mut bytes: &[u8], is_from_client: bool) -> bool {
    while let Ok((header, rest)) = Header::parse(bytes, is_from_client) {
        let Some(after) = header.length.try_into().ok().and_then(|length| rest.get(length..))
        else {
            return false;
        };
        bytes = after;
    }
    bytes.is_empty()
}

fn is_json(start: &[u8]) -> bool {
    let mut marks = start.iter().filter(|byte| !byte.is_ascii_whitespace());
    matches!((marks.next(), marks.next()), (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{')))
        && start.iter().all(|&byte| byte >= b' ' || byte.is_ascii_whitespace())
}

fn inflates(payload: &[u8]) -> bool {
    let mut text = Buffer::new(INFLATED_BYTES);
    Inflater::new().push(payload, &mut text);
    !text.is_empty() && text.bytes() != Err(Skip::Compressed)
}
