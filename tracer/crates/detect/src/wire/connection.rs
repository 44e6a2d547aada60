//! One HTTP/1 connection: pairs each response with its request, and gathers their bodies.

use super::{
    coding::Decoder,
    http::{Framer, Head, Part, Side},
    streams::{Ending, Outlet, Traffic, Unit},
    text::{Buffer, Events, Text},
};
use skillspy_event::{Nanos, Skip, bounded::BoundedQueue};
use std::borrow::Cow;

/// The MCP SDK accepts no larger body.
const MAX_REQUEST_BYTES: usize = 4 << 20;
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// A connection on which more requests than this wait for their responses is given up on.
const MAX_PIPELINED: usize = 1024;
const SWITCHING_PROTOCOLS: u16 = 101;

/// A request that has not all arrived.
struct Incoming {
    unit: Unit,
    at_ns: Nanos,
    head: Option<Head>,
    body: Buffer,
    decoder: Option<Decoder>,
    /// A server may refuse a request on its head alone.
    early_response: Option<Head>,
}

/// A request whose response has not begun.
struct Waiting {
    unit: Unit,
    wants_body: bool,
    wants_tunnel: bool,
}

enum Body {
    Whole(Buffer),
    Events(Events),
}

/// A response that has not ended.
struct Outgoing {
    unit: Unit,
    body: Body,
    decoder: Option<Decoder>,
}

/// Both directions of one connection.
pub struct Connection {
    requests: Framer,
    responses: Framer,
    incoming: Option<Incoming>,
    waiting: BoundedQueue<Waiting, { MAX_PIPELINED + 1 }>,
    outgoing: Option<Outgoing>,
    /// The last request has asked for another protocol, whose bytes may follow at once.
    is_upgrading: bool,
    /// It no longer speaks HTTP.
    pub has_switched: bool,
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

/// Whether this is a whole chunk's start, with a server-sent event in it.
pub fn is_event_chunk(bytes: &[u8]) -> bool {
    let digits = bytes.iter().take(8).take_while(|byte| byte.is_ascii_hexdigit()).count();
    let data = bytes[digits..].strip_prefix(b"\r\n").unwrap_or_default();
    digits > 0 && [&b"event:"[..], b"data:", b"id:"].iter().any(|field| data.starts_with(field))
}

impl Default for Connection {
    fn default() -> Self {
        let (requests, responses) = (Framer::new(Side::Request), Framer::new(Side::Response));
        Self {
            requests,
            responses,
            incoming: None,
            waiting: BoundedQueue::default(),
            outgoing: None,
            is_upgrading: false,
            has_switched: false,
        }
    }
}

impl Connection {
    /// Goes on with an event stream that was open before the probes.
    pub fn resume_events(&mut self, out: &mut Outlet) {
        let body = Body::Events(Events::new(MAX_RESPONSE_BYTES));
        self.responses = Framer::between_chunks();
        self.outgoing = Some(Outgoing { unit: out.orphan(), body, decoder: None });
    }

    pub fn buffered(&self) -> usize {
        let outgoing = self.outgoing.as_ref().map_or(0, |outgoing| match &outgoing.body {
            Body::Whole(buffer) => buffer.buffered(),
            Body::Events(events) => events.buffered(),
        });
        let incoming = self.incoming.as_ref().map_or(0, |incoming| incoming.body.buffered());
        let decoders = self
            .incoming
            .iter()
            .flat_map(|incoming| &incoming.decoder)
            .chain(self.outgoing.iter().flat_map(|outgoing| &outgoing.decoder));
        self.requests.buffered()
            + self.responses.buffered()
            + incoming
            + outgoing
            + decoders.map(Decoder::buffered).sum::<usize>()
    }

    pub fn client_sent(&mut self, mut bytes: &[u8], out: &mut Outlet) {
        if let Some(incoming) = &self.incoming {
            out.send(Traffic::Arriving(incoming.unit));
        }
        while let Some(part) = self.requests.next(&mut bytes) {
            match (part, &mut self.incoming) {
                (Part::Start, _) => {
                    self.incoming = Some(Incoming {
                        unit: out.new_unit(),
                        at_ns: out.at_ns,
                        head: None,
                        body: Buffer::new(MAX_REQUEST_BYTES),
                        decoder: None,
                        early_response: None,
                    });
                }
                (Part::Head(head), Some(incoming)) => {
                    incoming.decoder = Decoder::of(&head, MAX_REQUEST_BYTES);
                    self.is_upgrading =
                        head.method == "CONNECT" || head.header("upgrade").is_some();
                    incoming.head = Some(head);
                }
                (Part::Body(more), Some(incoming)) => {
                    push(&mut incoming.body, &mut incoming.decoder, more)
                }
                (Part::End, _) => self.finish_request(out),
                (Part::Broken(_), None) if self.is_upgrading => {}
                (Part::Broken(reason), _) => self.drop_request(reason, out),
                (_, None) => {}
            }
        }
    }

    pub fn server_sent(&mut self, mut bytes: &[u8], out: &mut Outlet) {
        while let Some(part) = self.responses.next(&mut bytes) {
            match (part, &mut self.outgoing) {
                (Part::Head(head), _)
                    if head.status >= 200 || head.status == SWITCHING_PROTOCOLS =>
                {
                    let wants_tunnel =
                        self.waiting.front().is_some_and(|waiting| waiting.wants_tunnel);
                    self.has_switched =
                        head.status == SWITCHING_PROTOCOLS || (wants_tunnel && head.status < 300);
                    self.start_response(head, out);
                    if self.has_switched {
                        return self.finish_response(out);
                    }
                }
                (Part::Body(more), Some(Outgoing { body: Body::Whole(buffer), decoder, .. })) => {
                    push(buffer, decoder, more)
                }
                (
                    Part::Body(more),
                    Some(Outgoing { unit, body: Body::Events(events), decoder }),
                ) => {
                    let mut send = |text: Text| out.send(Traffic::Sent { unit: Some(*unit), text });
                    match decoded(decoder, more) {
                        Ok(bytes) => events.feed(&bytes, send),
                        Err(reason) => send(Err(reason)),
                    }
                }
                (Part::End, _) => self.finish_response(out),
                // Which of the waiting requests the next response is for can no longer be told.
                (Part::Broken(_), Some(_)) | (Part::Broken(Skip::TooLarge), None) => {
                    self.end_responses(Ending::Unreadable, out)
                }
                _ => {}
            }
        }
    }

    pub fn close(mut self, ending: Ending, out: &mut Outlet) {
        if ending == Ending::Closed && self.responses.reads_until_close() {
            self.finish_response(out);
        }
        self.end_responses(ending, out);
        if let Some(incoming) = &self.incoming {
            let length =
                incoming.head.as_ref().and_then(|head| head.header("content-length")?.parse().ok());
            let too_large =
                length > Some(MAX_REQUEST_BYTES) || incoming.body.text() == Err(Skip::TooLarge);
            self.drop_request(if too_large { Skip::TooLarge } else { Skip::Partial }, out);
        }
    }

    fn finish_request(&mut self, out: &mut Outlet) {
        let Some(Incoming { unit, at_ns, head: Some(head), body, early_response, .. }) =
            self.incoming.take()
        else {
            return;
        };
        out.send(Traffic::Arrived { unit, at_ns, head: Some(&head), text: body.text() });
        if let Some(head) = &early_response {
            out.send(Traffic::Responding { unit, head });
            out.send(Traffic::Ended { unit, ending: Ending::Complete });
            return;
        }
        self.waiting.push(Waiting {
            unit,
            wants_body: head.method != "HEAD",
            wants_tunnel: head.method == "CONNECT",
        });
        if self.waiting.is_full() {
            self.end_responses(Ending::Unreadable, out);
        }
    }

    fn drop_request(&mut self, reason: Skip, out: &mut Outlet) {
        out.send(Traffic::Skipped(reason));
        if let Some(Incoming { unit, .. }) = self.incoming.take() {
            out.send(Traffic::Ended { unit, ending: Ending::Unreadable });
        }
    }

    fn start_response(&mut self, head: Head, out: &mut Outlet) {
        let Waiting { unit, wants_body, .. } = match (self.waiting.remove(0), &mut self.incoming) {
            (Some(waiting), _) => waiting,
            (None, Some(incoming)) => return incoming.early_response = Some(head),
            (None, None) => Waiting { unit: out.orphan(), wants_body: true, wants_tunnel: false },
        };
        if !wants_body {
            self.responses.skip_body();
        }
        out.send(Traffic::Responding { unit, head: &head });
        let body = if head.says("content-type", "text/event-stream") {
            Body::Events(Events::new(MAX_RESPONSE_BYTES))
        } else {
            Body::Whole(Buffer::new(MAX_RESPONSE_BYTES))
        };
        self.outgoing =
            Some(Outgoing { unit, body, decoder: Decoder::of(&head, MAX_RESPONSE_BYTES) });
    }

    fn finish_response(&mut self, out: &mut Outlet) {
        let Some(Outgoing { unit, body, .. }) = self.outgoing.take() else { return };
        if let Body::Whole(buffer) = &body
            && !buffer.is_empty()
        {
            out.send(Traffic::Sent { unit: Some(unit), text: buffer.text() });
        }
        out.send(Traffic::Ended { unit, ending: Ending::Complete });
    }

    fn end_responses(&mut self, ending: Ending, out: &mut Outlet) {
        let current = self.outgoing.take().map(|outgoing| outgoing.unit);
        let waiting = std::mem::take(&mut self.waiting).into_iter().map(|waiting| waiting.unit);
        for unit in current.into_iter().chain(waiting) {
            out.send(Traffic::Ended { unit, ending });
        }
    }
}
