//! Sorts the bytes of Node's streams into HTTP connections and stdio, and bounds what they buffer.

use super::{
    connection::{Connection, is_event_chunk},
    http::{Head, Side, starts_message},
    text::{Lines, Text},
};
use skillspy_event::{Nanos, Skip, bounded::BoundedMap};
use skillspy_observation::Activity;

/// The MCP SDK accepts no longer line.
const MAX_LINE_BYTES: usize = 10 << 20;
const MAX_CONNECTIONS: usize = 1 << 15;
const MAX_BUFFERED_BYTES: usize = 256 << 20;

/// Numbers what arrives in one piece: an HTTP request, with its response, or a line of stdin.
pub type Unit = u64;

/// Why a unit has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Complete,
    Closed,
    Unreadable,
}

/// A step in the life of a unit.
pub enum Traffic<'a> {
    /// The current read holds bytes of this unit.
    Arriving(Unit),
    Arrived {
        unit: Unit,
        at_ns: Nanos,
        head: Option<&'a Head>,
        text: Text<'a>,
    },
    /// A response begins or goes on whose request came before the probes.
    Orphan(Unit),
    Responding {
        unit: Unit,
        head: &'a Head,
    },
    /// A response's body or one of its events. With no unit, a line of stdout.
    Sent {
        unit: Option<Unit>,
        text: Text<'a>,
    },
    /// Every HTTP unit ends, also one that never all arrived.
    Ended {
        unit: Unit,
        ending: Ending,
    },
    Skipped(Skip),
}

/// Who is at the other end of a stream.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    /// With the connection's number. Stdio has 0.
    Client(u64),
    Upstream,
}

/// Takes the traffic that one observation gives, and numbers its units.
pub struct Outlet<'a> {
    pub at_ns: Nanos,
    peer: Peer,
    last_unit: &'a mut Unit,
    receiver: &'a mut dyn FnMut(Peer, Traffic),
}

impl Outlet<'_> {
    pub fn send(&mut self, traffic: Traffic) {
        (self.receiver)(self.peer, traffic);
    }

    pub fn orphan(&mut self) -> Unit {
        *self.last_unit += 1;
        let unit = *self.last_unit;
        self.send(Traffic::Orphan(unit));
        unit
    }

    pub fn new_unit(&mut self) -> Unit {
        *self.last_unit += 1;
        let unit = *self.last_unit;
        self.send(Traffic::Arriving(unit));
        unit
    }
}

struct Stdio {
    input: Lines,
    output: Lines,
    /// The line that is arriving, and when it began to.
    line: (Unit, Nanos),
}

impl Default for Stdio {
    fn default() -> Self {
        Self { input: Lines::new(MAX_LINE_BYTES), output: Lines::new(MAX_LINE_BYTES), line: (0, 0) }
    }
}

/// The open connections, and stdio.
#[derive(Default)]
pub struct Streams {
    /// By address, oldest first. Addresses are reused, so each also has a number.
    connections: BoundedMap<u64, (Peer, Connection), MAX_CONNECTIONS>,
    connections_seen: u64,
    buffered: usize,
    /// `None` until stdin is read: before that, stdout is only a log.
    stdio: Option<Stdio>,
    last_unit: Unit,
}

fn is_request_line(bytes: &[u8]) -> bool {
    let line = bytes.split(|&byte| byte == b'\r').next().unwrap_or_default();
    starts_message(Side::Request, line)
        && (line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0"))
}

impl Streams {
    /// Returns false for the bytes of a stream that is neither HTTP nor the stdio transport.
    pub fn observe(
        &mut self,
        activity: Activity,
        at_ns: Nanos,
        receiver: &mut dyn FnMut(Peer, Traffic),
    ) -> bool {
        let mut last_unit = self.last_unit;
        let is_claimed = self.sort(
            activity,
            &mut Outlet { at_ns, peer: Peer::Client(0), last_unit: &mut last_unit, receiver },
        );
        self.last_unit = last_unit;
        is_claimed
    }

    fn sort(&mut self, activity: Activity, out: &mut Outlet) -> bool {
        match activity {
            Activity::HttpRead { stream, bytes } => {
                self.open(stream, Peer::Client(self.connections_seen + 1), out);
                return self.feed(stream, bytes, true, out);
            }
            Activity::Read { fd: 0, bytes, .. } => {
                self.stdio.get_or_insert_default().read(bytes, out)
            }
            Activity::Read { stream, bytes, .. } => return self.feed(stream, bytes, true, out),
            Activity::Write { fd: fd @ (1 | 2), bytes, .. } => {
                let (1, Some(stdio)) = (fd, &mut self.stdio) else { return false };
                stdio.output.feed(bytes, |text| out.send(Traffic::Sent { unit: None, text }));
            }
            Activity::Write { stream, bytes, .. } => {
                if !self.connections.contains_key(&stream) {
                    self.open_by_first_write(stream, bytes, out);
                }
                return self.feed(stream, bytes, false, out);
            }
            Activity::Closed { stream } => self.close(stream, Ending::Closed, out),
            Activity::Gap => {
                while let Some((&stream, _)) = self.connections.front() {
                    self.close(stream, Ending::Unreadable, out);
                }
                self.stdio = self.stdio.take().map(|_| Stdio::default());
            }
        }
        true
    }

    fn open_by_first_write(&mut self, stream: u64, bytes: &[u8], out: &mut Outlet) {
        let client = Peer::Client(self.connections_seen + 1);
        if is_request_line(bytes) {
            self.open(stream, Peer::Upstream, out);
        } else if bytes.starts_with(b"HTTP/1.") {
            self.open(stream, client, out);
        } else if is_event_chunk(bytes) {
            self.open(stream, client, out);
            out.peer = client;
            if let Some((_, connection)) = self.connections.get_mut(&stream) {
                connection.resume_events(out);
            }
        }
    }

    fn open(&mut self, stream: u64, peer: Peer, out: &mut Outlet) {
        if self.connections.contains_key(&stream) {
            return;
        }
        self.connections_seen += u64::from(peer != Peer::Upstream);
        if let Some(oldest) = self.connections.insert(stream, (peer, Connection::default())) {
            self.finish(oldest, Ending::Unreadable, out);
        }
    }

    fn feed(&mut self, stream: u64, bytes: &[u8], is_read: bool, out: &mut Outlet) -> bool {
        let Some((peer, connection)) = self.connections.get_mut(&stream) else { return false };
        out.peer = *peer;
        self.buffered -= connection.buffered();
        if is_read == (*peer == Peer::Upstream) {
            connection.server_sent(bytes, out);
        } else {
            connection.client_sent(bytes, out);
        }
        self.buffered += connection.buffered();
        if connection.has_switched {
            self.close(stream, Ending::Closed, out);
        } else if self.buffered > MAX_BUFFERED_BYTES {
            out.send(Traffic::Skipped(Skip::TooLarge));
            self.close(stream, Ending::Unreadable, out);
        }
        true
    }

    fn close(&mut self, stream: u64, ending: Ending, out: &mut Outlet) {
        if let Some(open) = self.connections.remove(&stream) {
            self.finish(open, ending, out);
        }
    }

    fn finish(&mut self, (peer, connection): (Peer, Connection), ending: Ending, out: &mut Outlet) {
        out.peer = peer;
        self.buffered -= connection.buffered();
        connection.close(ending, out);
    }
}

impl Stdio {
    fn read(&mut self, bytes: &[u8], out: &mut Outlet) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            if self.input.is_between_lines() {
                self.line = (out.new_unit(), out.at_ns);
            } else {
                out.send(Traffic::Arriving(self.line.0));
            }
            let (unit, at_ns) = self.line;
            self.input
                .feed(piece, |text| out.send(Traffic::Arrived { unit, at_ns, head: None, text }));
        }
    }
}
