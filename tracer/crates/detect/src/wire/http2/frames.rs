//! Recognizes the frames of HTTP/2 among a socket's writes, so that they are not taken for silence.
//!
//! They get there only if the probes on Node's HTTP/2 could not be set, or if a library speaks it itself.

use crate::wire::http::Side;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 1;
const LAST_TYPE: u8 = 9;
const MAX_FRAME_BYTES: usize = 1 << 14;
const END_HEADERS: u8 = 4;

/// Which kind of message these written bytes start, if they are frames and one has headers. That
/// also works on a connection that is older than the probes.
pub fn side_of(mut bytes: &[u8]) -> Option<Side> {
    if bytes.starts_with(PREFACE) {
        return Some(Side::Request);
    }
    while let Some((&[a, b, c, kind, flags, stream @ ..], rest)) =
        bytes.split_first_chunk::<FRAME_HEADER_BYTES>()
    {
        let (length, stream) =
            (u32::from_be_bytes([0, a, b, c]) as usize, u32::from_be_bytes(stream));
        if kind > LAST_TYPE || length > MAX_FRAME_BYTES || stream >> 31 != 0 {
            return None;
        }
        let payload = rest.get(..length)?;
        if kind == HEADERS && stream % 2 == 1 && flags & END_HEADERS != 0 {
            // The first field is one of HPACK's static table: a status, or else part of a request.
            return match payload.first()? {
                0x88..=0x8e | 0x48..=0x4e => Some(Side::Response),
                0x82..=0x87 | 0x41..=0x45 | 0x04 => Some(Side::Request),
                _ => None,
            };
        }
        bytes = &rest[length..];
    }
    None
}
