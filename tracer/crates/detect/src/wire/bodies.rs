//! Gathers the bodies of a request and of its response, for any version of HTTP.

use super::{
    coding::Decoder,
    http::Head,
    streams::{Ending, Outlet, Traffic, Unit},
    text::{Buffer, Events, Text},
};
use skillspy_event::{Nanos, Skip};
use std::borrow::Cow;

/// The MCP SDK accepts no larger body.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// Nothing limits a result. This is far more than a model can take in.
pub const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// A request that has not all arrived.
pub struct Incoming {
    pub unit: Unit,
    at_ns: Nanos,
    head: Option<Head>,
    body: Buffer,
    decoder: Option<Decoder>,
}

enum Body {
    Whole(Buffer),
    Events(Events),
}

/// A response that has not ended.
pub struct Outgoing {
    pub unit: Unit,
    body: Body,
    decoder: Option<Decoder>,
}

fn decoded<'a>(decoder: &mut Option<Decoder>, piece: &'a [u8]) -> Result<Cow<'a, [u8]>, Skip> {
    decoder.as_mut().map_or(Ok(piece.into()), |decoder| decoder.decode(piece).map(Cow::from))
}

fn push(buffer: &mut Buffer, decoder: &mut Option<Decoder>, piece: &[u8]) {
    if buffer.buffered() > 0 || buffer.is_empty() {
        match decoded(decoder, piece) {
            Ok(bytes) => buffer.push(&bytes),
            Err(reason) => buffer.refuse(reason),
        }
    }
}

/// Whether a server-sent event starts here.
pub fn starts_event(bytes: &[u8]) -> bool {
    [&b"event:"[..], b"data:", b"id:"].iter().any(|field| bytes.starts_with(field))
}

impl Incoming {
    pub fn start(out: &mut Outlet) -> Self {
        let body = Buffer::new(MAX_REQUEST_BYTES);
        Self { unit: out.new_unit(), at_ns: out.at_ns, head: None, body, decoder: None }
    }

    pub fn has_head(&self) -> bool {
        self.head.is_some()
    }

    pub fn set_head(&mut self, head: Head) {
        self.decoder = Decoder::of(&head, MAX_REQUEST_BYTES);
        self.head = Some(head);
    }

    pub fn push(&mut self, piece: &[u8]) {
        push(&mut self.body, &mut self.decoder, piece);
    }

    pub fn buffered(&self) -> usize {
        self.body.buffered() + self.decoder.as_ref().map_or(0, Decoder::buffered)
    }

    /// Reports the request as whole, and returns its head.
    pub fn finish(self, out: &mut Outlet) -> Option<Head> {
        let Self { unit, at_ns, head, body, .. } = self;
        out.send(Traffic::Arrived { unit, at_ns, head: Some(head.as_ref()?), text: body.text() });
        head
    }

    /// Why it is skipped if no more of it comes. A server stops reading a body that is too large.
    pub fn reason_if_cut(&self) -> Skip {
        let length =
            self.head.as_ref().and_then(|head| head.header("content-length")?.parse().ok());
        let is_too_large =
            length > Some(MAX_REQUEST_BYTES) || self.body.text() == Err(Skip::TooLarge);
        if is_too_large { Skip::TooLarge } else { Skip::Partial }
    }

    pub fn skip(self, reason: Skip, out: &mut Outlet) {
        out.send(Traffic::Skipped(reason));
        out.send(Traffic::Ended { unit: self.unit, ending: Ending::Unreadable });
    }
}

impl Outgoing {
    pub fn start(unit: Unit, head: &Head, out: &mut Outlet) -> Self {
        out.send(Traffic::Responding { unit, head });
        let body = if head.says("content-type", "text/event-stream") {
            Body::Events(Events::new(MAX_RESPONSE_BYTES))
        } else {
            Body::Whole(Buffer::new(MAX_RESPONSE_BYTES))
        };
        Self { unit, body, decoder: Decoder::of(head, MAX_RESPONSE_BYTES) }
    }

    /// Goes on with an event stream that was open before the probes.
    pub fn resume_events(out: &mut Outlet) -> Self {
        let body = Body::Events(Events::new(MAX_RESPONSE_BYTES));
        Self { unit: out.orphan(), body, decoder: None }
    }

    pub fn push(&mut self, piece: &[u8], out: &mut Outlet) {
        let mut send = |text: Text| out.send(Traffic::Sent { unit: Some(self.unit), text });
        match &mut self.body {
            Body::Whole(buffer) => push(buffer, &mut self.decoder, piece),
            Body::Events(events) => match decoded(&mut self.decoder, piece) {
                Ok(bytes) => events.feed(&bytes, send),
                Err(reason) => send(Err(reason)),
            },
        }
    }

    pub fn buffered(&self) -> usize {
        let body = match &self.body {
            Body::Whole(buffer) => buffer.buffered(),
            Body::Events(events) => events.buffered(),
        };
        body + self.decoder.as_ref().map_or(0, Decoder::buffered)
    }

    pub fn finish(self, out: &mut Outlet) {
        if let Body::Whole(buffer) = &self.body
            && !buffer.is_empty()
        {
            out.send(Traffic::Sent { unit: Some(self.unit), text: buffer.text() });
        }
        out.send(Traffic::Ended { unit: self.unit, ending: Ending::Complete });
    }
}
