//! Sorts the bytes of Node's streams into HTTP, WebSockets and stdio, and bounds what they buffer.

use super::{
    connection::{Connection, Switch, is_event_chunk},
    http::{Head, Side, starts_message},
    http2::Http2,
    text::{Lines, Text},
    websocket::{WebSocket, joining},
};
use skillspy_event::{Nanos, Skip, bounded::BoundedMap};
use skillspy_observation::Activity;

/// The MCP SDK accepts no longer line.
const MAX_LINE_BYTES: usize = 10 << 20;
const MAX_CONNECTIONS: usize = 1 << 15;
/// For the bodies of all open connections. HTTP/2 has as much again.
pub const MAX_BUFFERED_BYTES: usize = 256 << 20;

/// Numbers what arrives in one piece: an HTTP request, with its response, a WebSocket's message, or
/// a line of stdin. The numbers start at 1.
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
    /// A client's WebSocket has opened, with this request unless that came before the probes. All that
    /// the server sends on it is `Sent` with this unit.
    SocketOpened {
        unit: Unit,
        head: Option<&'a Head>,
    },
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
    /// A client's WebSocket.
    Socket {
        connection: u64,
        unit: Unit,
    },
    Upstream,
}

impl Peer {
    pub fn connection(self) -> u64 {
        match self {
            Self::Client(connection) | Self::Socket { connection, .. } => connection,
            Self::Upstream => 0,
        }
    }
}

/// How many units and clients' connections have been numbered.
#[derive(Clone, Copy, Default)]
struct Counts {
    units: Unit,
    connections: u64,
}

/// Takes the traffic that one observation gives, and numbers its units and connections.
pub struct Outlet<'a> {
    pub at_ns: Nanos,
    /// Whose traffic is being sent.
    pub peer: Peer,
    counts: Counts,
    receiver: &'a mut dyn FnMut(Peer, Traffic),
}

impl Outlet<'_> {
    pub fn send(&mut self, traffic: Traffic) {
        (self.receiver)(self.peer, traffic);
    }

    pub fn new_connection(&mut self) -> u64 {
        self.counts.connections += 1;
        self.counts.connections
    }

    pub fn next_unit(&mut self) -> Unit {
        self.counts.units += 1;
        self.counts.units
    }

    pub fn orphan(&mut self) -> Unit {
        let unit = self.next_unit();
        self.send(Traffic::Orphan(unit));
        unit
    }

    pub fn new_unit(&mut self) -> Unit {
        let unit = self.next_unit();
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

/// What a connection speaks.
enum Protocol {
    Http(Box<Connection>),
    WebSocket(Box<WebSocket>),
}

impl Protocol {
    fn buffered(&self) -> usize {
        match self {
            Self::Http(connection) => connection.buffered(),
            Self::WebSocket(socket) => socket.buffered(),
        }
    }
}

/// The open connections, and stdio.
#[derive(Default)]
pub struct Streams {
    /// By address, oldest first. Addresses are reused, so each also has a number.
    connections: BoundedMap<u64, (Peer, Protocol), MAX_CONNECTIONS>,
    buffered: usize,
    http2: Http2,
    /// The last write to an unknown stream, if it could be the header of a WebSocket's frame.
    lone_header: Option<(u64, Vec<u8>)>,
    /// `None` until stdin is read: before that, stdout is only a log.
    stdio: Option<Stdio>,
    counts: Counts,
}

fn is_request_line(bytes: &[u8]) -> bool {
    let line = bytes.split(|&byte| byte == b'\r').next().unwrap_or_default();
    starts_message(Side::Request, line)
        && (line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0"))
}

impl Streams {
    /// Returns false for the bytes of a stream that is not HTTP, a client's WebSocket or the stdio
    /// transport.
    pub fn observe(
        &mut self,
        activity: Activity,
        at_ns: Nanos,
        receiver: &mut dyn FnMut(Peer, Traffic),
    ) -> bool {
        let mut out = Outlet { at_ns, peer: Peer::Client(0), counts: self.counts, receiver };
        let is_claimed = self.sort(activity, &mut out);
        self.counts = out.counts;
        is_claimed
    }

    fn sort(&mut self, activity: Activity, out: &mut Outlet) -> bool {
        match activity {
            Activity::HttpRead { stream, bytes } => {
                if !self.connections.contains_key(&stream) {
                    out.peer = Peer::Client(out.new_connection());
                    self.open(stream, Protocol::Http(Box::default()), out);
                }
                return self.feed(stream, bytes, true, out);
            }
            Activity::Read { fd: 0, bytes, .. } => {
                self.stdio.get_or_insert_default().read(bytes, out)
            }
            Activity::Read { stream, bytes, .. } => {
                if !self.connections.contains_key(&stream) && joining::starts_message(bytes, true) {
                    self.join_socket(stream, out);
                }
                return self.feed(stream, bytes, true, out);
            }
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
            Activity::Http2 { step, object, id, bytes } => {
                return self.http2.observe(step, object, id, bytes, out);
            }
            Activity::Closed { stream } => {
                self.close(stream, Ending::Closed, out);
                self.http2.close(stream, Ending::Closed, out);
            }
            Activity::Gap => {
                while let Some((&stream, _)) = self.connections.front() {
                    self.close(stream, Ending::Unreadable, out);
                }
                self.http2.start_over(out);
                self.stdio = self.stdio.take().map(|_| Stdio::default());
            }
        }
        true
    }

    fn open_by_first_write(&mut self, stream: u64, bytes: &[u8], out: &mut Outlet) {
        let header = self.lone_header.take().filter(|(known, _)| *known == stream);
        if is_request_line(bytes) {
            out.peer = Peer::Upstream;
            self.open(stream, Protocol::Http(Box::default()), out);
        } else if bytes.starts_with(b"HTTP/1.") || is_event_chunk(bytes) {
            out.peer = Peer::Client(out.new_connection());
            let mut connection = Box::<Connection>::default();
            if is_event_chunk(bytes) {
                connection.resume_events(out);
            }
            self.open(stream, Protocol::Http(connection), out);
        } else if joining::starts_message(bytes, false) {
            self.join_socket(stream, out);
        } else if let Some((_, header)) = header
            && joining::starts_message(&[&header, bytes].concat(), false)
        {
            self.join_socket(stream, out);
            self.feed(stream, &header, false, out);
        } else if joining::is_lone_header(bytes, false) {
            self.lone_header = Some((stream, bytes.to_vec()));
        }
    }

    fn join_socket(&mut self, stream: u64, out: &mut Outlet) {
        let socket = WebSocket::join(out.new_connection(), out);
        self.open(stream, Protocol::WebSocket(Box::new(socket)), out);
    }

    /// Its peer is the outlet's.
    fn open(&mut self, stream: u64, protocol: Protocol, out: &mut Outlet) {
        if let Some(oldest) = self.connections.insert(stream, (out.peer, protocol)) {
            self.finish(oldest, Ending::Unreadable, out);
        }
    }

    fn feed(&mut self, stream: u64, bytes: &[u8], is_read: bool, out: &mut Outlet) -> bool {
        let Some((peer, protocol)) = self.connections.get_mut(&stream) else { return false };
        out.peer = *peer;
        let is_from_client = is_read != (*peer == Peer::Upstream);
        let mut switch = None;
        self.buffered -= protocol.buffered();
        match protocol {
            Protocol::Http(connection) if is_from_client => connection.client_sent(bytes, out),
            Protocol::Http(connection) => switch = connection.server_sent(bytes, out),
            Protocol::WebSocket(socket) => socket.feed(bytes, is_from_client, out),
        }
        self.buffered += protocol.buffered();
        if let Some(switch) = switch {
            self.switch(stream, switch, out);
        } else if self.buffered > MAX_BUFFERED_BYTES {
            out.send(Traffic::Skipped(Skip::TooLarge));
            self.close(stream, Ending::Unreadable, out);
        }
        true
    }

    /// Of all that may follow HTTP on a connection, only a client's WebSocket is read.
    fn switch(
        &mut self,
        stream: u64,
        Switch { request, response, rest }: Switch,
        out: &mut Outlet,
    ) {
        let peer = out.peer;
        self.close(stream, Ending::Closed, out);
        if let Peer::Client(connection) = peer
            && response.says("upgrade", "websocket")
        {
            let socket = WebSocket::open(connection, request.map(|head| *head), &response, out);
            self.open(stream, Protocol::WebSocket(Box::new(socket)), out);
            self.feed(stream, rest, false, out);
        }
    }

    fn close(&mut self, stream: u64, ending: Ending, out: &mut Outlet) {
        if let Some(open) = self.connections.remove(&stream) {
            self.finish(open, ending, out);
        }
    }

    fn finish(&mut self, (peer, protocol): (Peer, Protocol), ending: Ending, out: &mut Outlet) {
        out.peer = peer;
        self.buffered -= protocol.buffered();
        match protocol {
            Protocol::Http(connection) => connection.close(ending, out),
            Protocol::WebSocket(socket) => socket.close(ending, out),
        }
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
