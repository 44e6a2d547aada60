//! A WebSocket that a client has opened. Only one that carries JSON-RPC gives traffic.

mod frames;
mod inflate;
pub mod joining;
#[cfg(test)]
mod tests;

use super::{
    http::Head,
    streams::{Ending, Outlet, Peer, Traffic, Unit},
    text::Text,
};
use frames::{Part, Reader};
use skillspy_event::{Nanos, Skip};

/// MCP may follow a greeting or a login, but not this many messages of some other kind.
const MAX_OTHER_MESSAGES: u32 = 16;

/// What is known of a socket's messages.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    Unknown,
    Mcp,
    /// It has had this many messages, and none was JSON-RPC.
    Other(u32),
}

/// What the two directions share.
struct Messages {
    /// Numbers the socket as a whole, as a response that has no end.
    unit: Unit,
    /// The request that opened it. It is empty if that came before the probes.
    head: Head,
    content: Content,
    /// The client's message that is arriving, and when it began to.
    arriving: Option<(Unit, Nanos)>,
}

/// Both directions of one socket.
pub struct WebSocket {
    messages: Messages,
    /// The server's and the client's. Each is `None` while the start of its next frame is not known.
    readers: [Option<Reader>; 2],
}

impl WebSocket {
    /// The server has accepted it. `request` is `None` if that came before the probes.
    pub fn open(connection: u64, request: Option<Head>, response: &Head, out: &mut Outlet) -> Self {
        let mut socket = Self::start(connection, request, out);
        socket.readers = [false, true].map(|is_from_client| Some(Reader::new(is_from_client)));
        if response.header("sec-websocket-protocol").is_some_and(|name| name.trim() == "mcp") {
            socket.messages.content = Content::Mcp;
        }
        socket
    }

    /// For one that is older than the probes.
    pub fn join(connection: u64, out: &mut Outlet) -> Self {
        Self::start(connection, None, out)
    }

    fn start(connection: u64, request: Option<Head>, out: &mut Outlet) -> Self {
        let unit = out.next_unit();
        out.peer = Peer::Socket { connection, unit };
        out.send(Traffic::SocketOpened { unit, head: request.as_ref() });
        let head = request.unwrap_or_default();
        let messages = Messages { unit, head, content: Content::Unknown, arriving: None };
        Self { messages, readers: [None, None] }
    }

    pub fn buffered(&self) -> usize {
        self.readers.iter().flatten().map(Reader::buffered).sum()
    }

    pub fn feed(&mut self, bytes: &[u8], is_from_client: bool, out: &mut Outlet) {
        // A chat server may have thousands of sockets, and each compressed one would cost two windows.
        if matches!(self.messages.content, Content::Other(MAX_OTHER_MESSAGES..)) {
            self.readers = [None, None];
            return self.messages.drop_arriving(out);
        }
        let (messages, slot) = (&mut self.messages, &mut self.readers[usize::from(is_from_client)]);
        let starts_frame = || {
            joining::starts_message(bytes, is_from_client)
                || joining::is_lone_header(bytes, is_from_client)
                || joining::are_whole_frames(bytes, is_from_client)
        };
        if slot.is_none() && !starts_frame() {
            return messages.skip(Skip::Partial, out);
        }
        let reader = slot.get_or_insert_with(|| Reader::new(is_from_client));
        if let (true, Some((unit, _))) = (is_from_client, messages.arriving) {
            out.send(Traffic::Arriving(unit));
        }
        let is_intact = reader.feed(bytes, |part| match part {
            Part::Start if is_from_client => messages.arriving = Some((out.new_unit(), out.at_ns)),
            Part::Start => {}
            Part::Message(text) => messages.take(text, is_from_client, out),
            Part::Broken => messages.skip(Skip::Malformed, out),
        });
        if !is_intact {
            *slot = None;
        }
        if is_from_client && !is_intact {
            messages.drop_arriving(out);
        }
    }

    pub fn close(mut self, ending: Ending, out: &mut Outlet) {
        if self.messages.arriving.is_some() {
            self.messages.skip(Skip::Partial, out);
        }
        self.messages.drop_arriving(out);
        out.send(Traffic::Ended { unit: self.messages.unit, ending });
    }
}

impl Messages {
    fn take(&mut self, text: Text, is_from_client: bool, out: &mut Outlet) {
        match &text {
            Ok(whole) if whole.contains(r#""jsonrpc""#) => {
                self.content = Content::Mcp;
                if !is_from_client {
                    out.send(Traffic::Sent { unit: Some(self.unit), text });
                } else if let Some((unit, at_ns)) = self.arriving.take() {
                    out.send(Traffic::Arrived { unit, at_ns, head: Some(&self.head), text });
                }
            }
            Ok(_) => {
                self.content = match self.content {
                    Content::Unknown => Content::Other(1),
                    Content::Other(count) => Content::Other(count.saturating_add(1)),
                    Content::Mcp => Content::Mcp,
                }
            }
            Err(reason) => self.skip(*reason, out),
        }
        if is_from_client {
            self.drop_arriving(out);
        }
    }

    /// A message that cannot be read may have been the first of MCP. Bytes that are no frames are
    /// more likely some other protocol.
    fn skip(&self, reason: Skip, out: &mut Outlet) {
        let is_message = matches!(reason, Skip::Compressed | Skip::TooLarge);
        if self.content == Content::Mcp || (self.content == Content::Unknown && is_message) {
            out.send(Traffic::Skipped(reason));
        }
    }

    fn drop_arriving(&mut self, out: &mut Outlet) {
        if let Some((unit, _)) = self.arriving.take() {
            out.send(Traffic::Ended { unit, ending: Ending::Unreadable });
        }
    }
}
