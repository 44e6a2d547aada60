//! One HTTP/1 connection: pairs each response with its request.

use super::{
    bodies::{Incoming, Outgoing, starts_event},
    http::{Framer, Head, Part, Side},
    streams::{Ending, Outlet, Traffic, Unit},
};
use skillspy_event::{Skip, bounded::BoundedQueue};

/// A connection on which more requests than this wait for their responses is given up on.
const MAX_PIPELINED: usize = 1024;
const SWITCHING_PROTOCOLS: u16 = 101;

/// A request whose response has not begun.
struct Waiting {
    unit: Unit,
    wants_body: bool,
    wants_tunnel: bool,
}

/// The end of HTTP on a connection.
pub struct Switch<'a> {
    /// `None` if it came before the probes.
    pub request: Option<Box<Head>>,
    pub response: Head,
    /// What the server has sent after its response.
    pub rest: &'a [u8],
}

/// Both directions of one connection.
pub struct Connection {
    requests: Framer,
    responses: Framer,
    incoming: Option<Incoming>,
    /// A server may refuse the incoming request on its head alone.
    early_response: Option<Head>,
    waiting: BoundedQueue<Waiting, { MAX_PIPELINED + 1 }>,
    outgoing: Option<Outgoing>,
    /// The last request, if it has asked for another protocol. Its bytes may follow at once.
    upgrade: Option<Box<Head>>,
}

/// Whether this is a whole chunk's start, with a server-sent event in it.
pub fn is_event_chunk(bytes: &[u8]) -> bool {
    let digits = bytes.iter().take(8).take_while(|byte| byte.is_ascii_hexdigit()).count();
    digits > 0 && starts_event(bytes[digits..].strip_prefix(b"\r\n").unwrap_or_default())
}

impl Default for Connection {
    fn default() -> Self {
        Self {
            requests: Framer::new(Side::Request),
            responses: Framer::new(Side::Response),
            incoming: None,
            early_response: None,
            waiting: BoundedQueue::default(),
            outgoing: None,
            upgrade: None,
        }
    }
}

impl Connection {
    /// Goes on with an event stream that was open before the probes.
    pub fn resume_events(&mut self, out: &mut Outlet) {
        self.responses = Framer::between_chunks();
        self.outgoing = Some(Outgoing::resume_events(out));
    }

    pub fn buffered(&self) -> usize {
        self.requests.buffered()
            + self.responses.buffered()
            + self.incoming.as_ref().map_or(0, Incoming::buffered)
            + self.outgoing.as_ref().map_or(0, Outgoing::buffered)
    }

    pub fn client_sent(&mut self, mut bytes: &[u8], out: &mut Outlet) {
        if let Some(incoming) = &self.incoming {
            out.send(Traffic::Arriving(incoming.unit));
        }
        while let Some(part) = self.requests.next(&mut bytes) {
            match (part, &mut self.incoming) {
                (Part::Start, _) => {
                    self.incoming = Some(Incoming::start(out));
                    self.early_response = None;
                }
                (Part::Head(head), Some(incoming)) => incoming.set_head(head),
                (Part::Body(more), Some(incoming)) => incoming.push(more),
                (Part::End, _) => self.finish_request(out),
                (Part::Broken(_), None) if self.upgrade.is_some() => {}
                (Part::Broken(reason), _) => match self.incoming.take() {
                    Some(incoming) => incoming.skip(reason, out),
                    None => out.send(Traffic::Skipped(reason)),
                },
                (_, None) => {}
            }
        }
    }

    pub fn server_sent<'a>(&mut self, mut bytes: &'a [u8], out: &mut Outlet) -> Option<Switch<'a>> {
        while let Some(part) = self.responses.next(&mut bytes) {
            match (part, &mut self.outgoing) {
                (Part::Head(head), _)
                    if head.status >= 200 || head.status == SWITCHING_PROTOCOLS =>
                {
                    let wants_tunnel =
                        self.waiting.front().is_some_and(|waiting| waiting.wants_tunnel);
                    self.start_response(&head, out);
                    if head.status == SWITCHING_PROTOCOLS || (wants_tunnel && head.status < 300) {
                        self.finish_response(out);
                        let request = self.upgrade.take();
                        return Some(Switch { request, response: head, rest: bytes });
                    }
                }
                (Part::Body(more), Some(outgoing)) => outgoing.push(more, out),
                (Part::End, _) => self.finish_response(out),
                // Which of the waiting requests the next response is for can no longer be told.
                (Part::Broken(_), Some(_)) | (Part::Broken(Skip::TooLarge), None) => {
                    self.end_responses(Ending::Unreadable, out)
                }
                _ => {}
            }
        }
        None
    }

    pub fn close(mut self, ending: Ending, out: &mut Outlet) {
        if ending == Ending::Closed && self.responses.reads_until_close() {
            self.finish_response(out);
        }
        self.end_responses(ending, out);
        if let Some(incoming) = self.incoming {
            let reason = incoming.reason_if_cut();
            incoming.skip(reason, out);
        }
    }

    fn finish_request(&mut self, out: &mut Outlet) {
        let Some(incoming) = self.incoming.take() else { return };
        let unit = incoming.unit;
        let Some(head) = incoming.finish(out) else { return };
        let waiting = Waiting {
            unit,
            wants_body: head.method != "HEAD",
            wants_tunnel: head.method == "CONNECT",
        };
        let is_upgrade = waiting.wants_tunnel || head.header("upgrade").is_some();
        self.upgrade = is_upgrade.then(|| Box::new(head));
        if let Some(head) = &self.early_response.take() {
            out.send(Traffic::Responding { unit, head });
            out.send(Traffic::Ended { unit, ending: Ending::Complete });
            return;
        }
        self.waiting.push(waiting);
        if self.waiting.is_full() {
            self.end_responses(Ending::Unreadable, out);
        }
    }

    fn start_response(&mut self, head: &Head, out: &mut Outlet) {
        let Waiting { unit, wants_body, .. } = match (self.waiting.remove(0), &self.incoming) {
            (Some(waiting), _) => waiting,
            (None, Some(_)) => return self.early_response = Some(head.clone()),
            (None, None) => Waiting { unit: out.orphan(), wants_body: true, wants_tunnel: false },
        };
        if !wants_body {
            self.responses.skip_body();
        }
        self.outgoing = Some(Outgoing::start(unit, head, out));
    }

    fn finish_response(&mut self, out: &mut Outlet) {
        if let Some(outgoing) = self.outgoing.take() {
            outgoing.finish(out);
        }
    }

    fn end_responses(&mut self, ending: Ending, out: &mut Outlet) {
        let current = self.outgoing.take().map(|outgoing| outgoing.unit);
        let waiting = std::mem::take(&mut self.waiting).into_iter().map(|waiting| waiting.unit);
        for unit in current.into_iter().chain(waiting) {
            out.send(Traffic::Ended { unit, ending });
        }
    }
}
