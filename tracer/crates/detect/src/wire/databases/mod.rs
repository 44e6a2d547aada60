//! From the bytes of database connections to calls. `docs/databases.md` describes what is read.
//!
//! This file recognises connections and bounds what they hold. Each protocol is a `Reader` in a
//! folder of its own.

mod call;
mod cursor;
mod frames;
mod mongodb;
mod mysql;
mod pairs;
mod postgres;
mod reader;
mod redis;
mod sql;
mod statements;
#[cfg(test)]
mod tests;
mod values;
mod words;

pub use call::{Cell, DatabaseCall, Effect, Slot, SlotKind};

use super::Seen;
use reader::{Join, Origin, Outlet, Reader, Unreadable};
use skillspy_event::{Nanos, Seq, bounded::BoundedMap, calls::Protocol};
use skillspy_observation::Activity;
use words::Words;

/// Far more than the pools of one process have.
const MAX_CONNECTIONS: usize = 4096;
/// For all connections together. The one that goes over it is given up on.
const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// A connection that was watched and silent for this long is taken to have no reply outstanding.
const IDLE_AFTER_NS: Nanos = 250_000_000;
/// A busy connection may be joined in the middle of a reply. More tries than this mean damage.
const MAX_FALSE_STARTS: u8 = 3;

/// How to recognise a protocol, and how to read it.
struct Kind {
    protocol: Protocol,
    /// Whether a write begins with a client's message.
    starts_request: fn(&[u8]) -> bool,
    /// Whether a read begins with a message that a server sends unasked.
    starts_push: fn(&[u8]) -> bool,
    new_reader: fn() -> Box<dyn Reader>,
}

static KINDS: [Kind; 4] = [redis::KIND, mongodb::KIND, postgres::KIND, mysql::KIND];

#[derive(Clone, Copy)]
enum Direction {
    ToServer,
    FromServer,
}

impl Kind {
    fn starts_message(&self, direction: Direction, bytes: &[u8]) -> bool {
        match direction {
            Direction::ToServer => (self.starts_request)(bytes),
            Direction::FromServer => (self.starts_push)(bytes),
        }
    }
}

struct Connection {
    number: u64,
    kind: &'static Kind,
    reader: Box<dyn Reader>,
    /// False while it waits for the next message boundary.
    is_joined: bool,
    false_starts: u8,
}

/// The connections to databases.
#[derive(Default)]
pub struct Databases {
    /// By the stream's address, the least recently used first.
    connections: BoundedMap<u64, Connection, MAX_CONNECTIONS>,
    connections_seen: u64,
    buffered: usize,
    /// Since when no bytes have been missed.
    watched_since_ns: Option<Nanos>,
    /// When each stream last had bytes that were not read.
    unread_at_ns: BoundedMap<u64, Nanos, MAX_CONNECTIONS>,
    /// The streams that hold calls back until it is clear which reply is whose.
    unsettled: Vec<u64>,
    words: Words,
    cursors: mongodb::Cursors,
}

impl Databases {
    /// Takes what no other protocol has claimed, and every close and gap. Returns whether the bytes are
    /// a database's.
    pub fn observe(
        &mut self,
        activity: Activity,
        at_ns: Nanos,
        context: Option<Seq>,
        out: &mut dyn FnMut(Seen),
    ) -> bool {
        self.advance(at_ns, out);
        let now = Origin { at_ns, context };
        match activity {
            Activity::Write { stream, fd, bytes } if !matches!(fd, 1 | 2) => {
                return self.feed(stream, Direction::ToServer, bytes, now, out);
            }
            Activity::Read { stream, bytes, .. } => {
                return self.feed(stream, Direction::FromServer, bytes, now, out);
            }
            Activity::Closed { stream } => self.close(stream, now, out),
            Activity::Gap => self.start_over(at_ns),
            _ => {}
        }
        false
    }

    pub fn holds_calls(&self) -> bool {
        !self.unsettled.is_empty()
    }

    /// Puts out the calls that were held back on newly joined connections, once their time has come.
    pub fn advance(&mut self, at_ns: Nanos, out: &mut dyn FnMut(Seen)) {
        self.watched_since_ns.get_or_insert(at_ns);
        for stream in std::mem::take(&mut self.unsettled) {
            let mut is_unsettled = false;
            self.read(stream, Origin { at_ns, context: None }, out, |reader, outlet| {
                is_unsettled = !reader.settle(outlet)?;
                Ok(())
            });
            self.unsettled.extend(is_unsettled.then_some(stream));
        }
    }

    /// Takes the strings of the application's source, a line each. They say which parts of a key are fixed.
    pub fn learn_literals(&mut self, literals: &str) {
        self.words.learn(literals);
    }

    /// The bytes that all connections hold.
    pub fn buffered(&self) -> usize {
        self.buffered
    }

    fn feed(
        &mut self,
        stream: u64,
        direction: Direction,
        bytes: &[u8],
        now: Origin,
        out: &mut dyn FnMut(Seen),
    ) -> bool {
        let is_joined = self.connections.refresh(&stream).is_some_and(|known| known.is_joined);
        if !is_joined && !self.join(stream, direction, bytes, now.at_ns, out) {
            self.unread_at_ns.insert(stream, now.at_ns);
            return false;
        }
        self.read(stream, now, out, |reader, outlet| match direction {
            Direction::ToServer => reader.client_sent(bytes, outlet),
            Direction::FromServer => reader.server_sent(bytes, outlet),
        });
        true
    }

    /// Starts to read a stream, if these bytes begin a message.
    fn join(
        &mut self,
        stream: u64,
        direction: Direction,
        bytes: &[u8],
        at_ns: Nanos,
        out: &mut dyn FnMut(Seen),
    ) -> bool {
        let Some(kind) = KINDS.iter().find(|kind| kind.starts_message(direction, bytes)) else {
            return false;
        };
        // The address has a new owner if a gap has hidden the close of the old one.
        if self.connections.get(&stream).is_none_or(|known| known.kind.protocol != kind.protocol) {
            self.open(stream, kind, out);
        }
        let silent_since_ns = self.unread_at_ns.remove(&stream).max(self.watched_since_ns);
        let is_idle = at_ns.saturating_sub(silent_since_ns.unwrap_or(at_ns)) >= IDLE_AFTER_NS;
        let Some(connection) = self.connections.get_mut(&stream) else { return false };
        connection.is_joined = true;
        connection.reader.restart(if is_idle { Join::Idle } else { Join::MaybeBusy });
        if !is_idle && !self.unsettled.contains(&stream) {
            self.unsettled.push(stream);
        }
        true
    }

    fn open(&mut self, stream: u64, kind: &'static Kind, out: &mut dyn FnMut(Seen)) {
        self.forget(stream);
        self.connections_seen += 1;
        let connection = Connection {
            number: self.connections_seen,
            kind,
            reader: (kind.new_reader)(),
            is_joined: false,
            false_starts: 0,
        };
        if let Some(oldest) = self.connections.insert(stream, connection) {
            self.buffered -= oldest.reader.buffered();
            out(Unreadable::TooMuch.gap());
        }
    }

    /// Runs one step of a joined connection's reader, and gives up on the connection if that fails.
    fn read(
        &mut self,
        stream: u64,
        now: Origin,
        out: &mut dyn FnMut(Seen),
        step: impl FnOnce(&mut dyn Reader, &mut Outlet) -> Result<(), Unreadable>,
    ) {
        let Some(connection) = self.connections.get_mut(&stream).filter(|known| known.is_joined)
        else {
            return;
        };
        let Connection { number, kind, reader, .. } = connection;
        self.buffered -= reader.buffered();
        let mut outlet =
            Outlet::new(kind.protocol, *number, now, &self.words, &mut self.cursors, out);
        let mut result = step(reader.as_mut(), &mut outlet);
        if self.buffered + reader.buffered() > MAX_BUFFERED_BYTES {
            *reader = (kind.new_reader)();
            result = Err(Unreadable::TooMuch);
        }
        if let Err(reason) = result {
            reader.restart(Join::MaybeBusy);
            connection.is_joined = false;
            self.unread_at_ns.insert(stream, now.at_ns);
            if reason == Unreadable::FalseStart && connection.false_starts < MAX_FALSE_STARTS {
                connection.false_starts += 1;
            } else {
                out(reason.gap());
            }
        }
        self.buffered += connection.reader.buffered();
    }

    fn close(&mut self, stream: u64, now: Origin, out: &mut dyn FnMut(Seen)) {
        self.read(stream, now, out, |reader, outlet| reader.close(outlet));
        self.forget(stream);
        self.unread_at_ns.remove(&stream);
    }

    fn forget(&mut self, stream: u64) {
        if let Some(connection) = self.connections.remove(&stream) {
            self.buffered -= connection.reader.buffered();
        }
    }

    /// Any stream may have lost bytes. Whoever saw the loss reports it.
    fn start_over(&mut self, at_ns: Nanos) {
        self.watched_since_ns = Some(at_ns);
        self.buffered = 0;
        for connection in self.connections.values_mut() {
            connection.reader.restart(Join::MaybeBusy);
            (connection.is_joined, connection.false_starts) = (false, 0);
            self.buffered += connection.reader.buffered();
        }
    }
}
