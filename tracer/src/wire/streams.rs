//! Sorts the bytes of Node's streams into HTTP connections and stdio, and bounds what they buffer.

use super::{
    connection::Connection,
    http::Head,
    text::{Lines, Text},
};
use crate::event::{Nanos, Skip};
use hashlink::LinkedHashMap;

/// The SDK's own limit.
const MAX_LINE_BYTES: usize = 10 << 20;
const MAX_CONNECTIONS: usize = 1 << 15;
const MAX_BUFFERED_BYTES: usize = 256 << 20;

/// Numbers what arrives in one piece: an HTTP request, with its response, or a line of stdin.
pub type Unit = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Complete,
    Closed,
    Unreadable,
}

pub enum Traffic<'a> {
    /// The current read holds bytes of this unit.
    Arriving(Unit),
    Arrived {
        unit: Unit,
        at_ns: Nanos,
        head: Option<&'a Head>,
        text: Text<'a>,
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

/// What a probe saw of a stream.
#[derive(Clone, Copy)]
pub enum Activity<'a> {
    HttpRead {
        stream: u64,
        bytes: &'a [u8],
    },
    Read {
        stream: u64,
        fd: i64,
        bytes: &'a [u8],
    },
    Write {
        stream: u64,
        fd: i64,
        bytes: &'a [u8],
    },
    Closed {
        stream: u64,
    },
    /// Some bytes of some stream were lost.
    Gap,
}

pub struct Outlet<'a> {
    pub at_ns: Nanos,
    connection: u64,
    last_unit: &'a mut Unit,
    /// Also takes the connection's number.
    receiver: &'a mut dyn FnMut(u64, Traffic),
}

impl Outlet<'_> {
    pub fn send(&mut self, traffic: Traffic) {
        (self.receiver)(self.connection, traffic);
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

#[derive(Default)]
pub struct Streams {
    /// By address, oldest first. Addresses are reused, so each also has a number.
    connections: LinkedHashMap<u64, (u64, Connection)>,
    connections_seen: u64,
    buffered: usize,
    /// `None` until stdin is read: before that, stdout is only a log.
    stdio: Option<Stdio>,
    last_unit: Unit,
}

impl Streams {
    pub fn observe(
        &mut self,
        activity: Activity,
        at_ns: Nanos,
        receiver: &mut dyn FnMut(u64, Traffic),
    ) {
        let mut last_unit = self.last_unit;
        let out = &mut Outlet { at_ns, connection: 0, last_unit: &mut last_unit, receiver };
        match activity {
            Activity::HttpRead { stream, bytes } => {
                self.open(stream, out);
                self.feed(stream, out, |connection, out| connection.client_sent(bytes, out));
            }
            Activity::Read { fd: 0, bytes, .. } => {
                self.stdio.get_or_insert_default().read(bytes, out)
            }
            Activity::Write { fd: 1, bytes, .. } => {
                if let Some(stdio) = &mut self.stdio {
                    stdio.output.feed(bytes, |text| out.send(Traffic::Sent { unit: None, text }));
                }
            }
            Activity::Read { .. } => {}
            Activity::Write { stream, bytes, .. } => {
                self.feed(stream, out, |connection, out| connection.server_sent(bytes, out));
            }
            Activity::Closed { stream } => self.close(stream, Ending::Closed, out),
            Activity::Gap => {
                while let Some((&stream, _)) = self.connections.front() {
                    self.close(stream, Ending::Unreadable, out);
                }
                self.stdio = self.stdio.take().map(|_| Stdio::default());
            }
        }
        self.last_unit = last_unit;
    }

    fn open(&mut self, stream: u64, out: &mut Outlet) {
        if self.connections.contains_key(&stream) {
            return;
        }
        if let Some((&oldest, _)) =
            self.connections.front().filter(|_| self.connections.len() == MAX_CONNECTIONS)
        {
            self.close(oldest, Ending::Unreadable, out);
        }
        self.connections_seen += 1;
        self.connections.insert(stream, (self.connections_seen, Connection::default()));
    }

    fn feed(
        &mut self,
        stream: u64,
        out: &mut Outlet,
        feed: impl FnOnce(&mut Connection, &mut Outlet),
    ) {
        let Some((number, connection)) = self.connections.get_mut(&stream) else { return };
        out.connection = *number;
        self.buffered -= connection.buffered();
        feed(connection, out);
        self.buffered += connection.buffered();
        if self.buffered > MAX_BUFFERED_BYTES {
            self.close(stream, Ending::Unreadable, out);
        }
    }

    fn close(&mut self, stream: u64, ending: Ending, out: &mut Outlet) {
        if let Some((number, connection)) = self.connections.remove(&stream) {
            out.connection = number;
            self.buffered -= connection.buffered();
            connection.close(ending, out);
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
