//! Notices MCP over WebSocket, which is not read. Any other WebSocket is no concern of ours.

use super::http::Head;

const WHOLE_TEXT: u8 = 0x81;
const FIRST_OF_TEXT: u8 = 0x01;
/// The member `jsonrpc` stands at the start of a message or at its end.
const SEARCHED_BYTES: usize = 256;

/// Whether this response opens a WebSocket with MCP's subprotocol.
pub fn opens_for_mcp(response: &Head) -> bool {
    response.status == 101
        && response.header("sec-websocket-protocol").is_some_and(|name| name.trim() == "mcp")
}

/// What follows the header of a server's text frame. Only clients mask theirs.
fn payload(bytes: &[u8]) -> Option<&[u8]> {
    match bytes {
        [WHOLE_TEXT | FIRST_OF_TEXT, 0..126, rest @ ..] => Some(rest),
        [WHOLE_TEXT | FIRST_OF_TEXT, 126, rest @ ..] => rest.get(2..),
        [WHOLE_TEXT | FIRST_OF_TEXT, 127, rest @ ..] => rest.get(8..),
        _ => None,
    }
}

/// Looks at writes, since the handshake may have been before the probes.
#[derive(Default)]
pub struct Frames {
    /// The stream whose last write was a header alone.
    begun: Option<u64>,
}

impl Frames {
    pub fn is_json_rpc(&mut self, stream: u64, bytes: &[u8]) -> bool {
        let text = if self.begun.take() == Some(stream) { Some(bytes) } else { payload(bytes) };
        let Some(text) = text else { return false };
        self.begun = text.is_empty().then_some(stream);
        let ends = [text.chunks(SEARCHED_BYTES).next(), text.rchunks(SEARCHED_BYTES).next()];
        let has_member = |part: &[u8]| memchr::memmem::find(part, br#""jsonrpc""#).is_some();
        matches!(text.first(), Some(b'{' | b'[')) && ends.into_iter().flatten().any(has_member)
    }
}
