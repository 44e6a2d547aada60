//! What each protocol implements, and where it puts its calls.

use super::{
    DatabaseCall, Effect,
    mongodb::Cursors,
    values::{Cells, Slots},
    words::Words,
};
use crate::wire::Seen;
use rustc_hash::FxBuildHasher;
use skillspy_event::{Nanos, Seq, calls::Protocol, gaps::GapCode};
use std::{
    hash::{BuildHasher, Hash},
    sync::Arc,
};

/// Reads both directions of one connection.
pub trait Reader: Send {
    fn client_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable>;

    fn server_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable>;

    /// Forgets all that is under way. Prepared statements stay, since they are not sent again.
    fn restart(&mut self, join: Join);

    /// Puts out the calls that were held back, if it is time. Returns whether it has stopped holding.
    fn settle(&mut self, _out: &mut Outlet) -> Result<bool, Unreadable> {
        Ok(true)
    }

    /// Puts out the calls that have no reply yet, as failed.
    fn close(&mut self, out: &mut Outlet) -> Result<(), Unreadable>;

    /// About how many bytes it holds.
    fn buffered(&self) -> usize;
}

/// What is known of a connection at the boundary where it is joined.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Join {
    Idle,
    /// Replies to requests that were not seen may still come.
    MaybeBusy,
}

/// Why some of a connection's traffic is not read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Malformed,
    /// The first bytes from the server of a busy connection begin no message.
    FalseStart,
    /// A reply does not belong to the request whose turn it is.
    OutOfStep,
    Compressed,
    /// Too many connections, waiting requests or bytes.
    TooMuch,
    /// A call has more values than are kept. Its connection is still read.
    Cut,
}

impl Unreadable {
    pub fn gap(self) -> Seen<'static> {
        let text = match self {
            Self::Malformed | Self::FalseStart => {
                "some database traffic was damaged, cut short or of an unknown kind, and what it held is not followed"
            }
            Self::OutOfStep => {
                "some database replies could not be matched with their requests, and what they held is not followed"
            }
            Self::Compressed => {
                "a database connection is compressed in a way that is not read: turn off compression in its client"
            }
            Self::TooMuch => {
                "too many database calls were under way at once, and what some of them held is not followed"
            }
            Self::Cut => {
                "some database calls were too large, and only their first values are followed"
            }
        };
        Seen::Unread(GapCode::UnreadUpstream, text)
    }
}

/// When bytes were seen, and for which request.
#[derive(Clone, Copy)]
pub struct Origin {
    pub at_ns: Nanos,
    pub context: Option<Seq>,
}

/// What a request says of its call.
pub struct Asked {
    pub origin: Origin,
    pub shape: Arc<str>,
    pub statement: u64,
    pub effect: Effect,
    pub slots: Slots,
}

/// What a reply says of its call.
pub struct Answered {
    pub at_ns: Nanos,
    pub cells: Cells,
    pub failed: bool,
}

impl Answered {
    pub fn at(at_ns: Nanos) -> Self {
        Self { at_ns, cells: Cells::default(), failed: false }
    }

    pub fn failed_at(at_ns: Nanos) -> Self {
        Self { failed: true, ..Self::at(at_ns) }
    }
}

/// The same in every run, so that it can number statements.
pub fn hash_of(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

/// Takes the calls that one observation ends.
pub struct Outlet<'a> {
    protocol: Protocol,
    connection: u64,
    pub now: Origin,
    pub words: &'a Words,
    /// A cursor may be read on any connection of its pool.
    pub cursors: &'a mut Cursors,
    receiver: &'a mut dyn FnMut(Seen),
}

impl<'a> Outlet<'a> {
    pub fn new(
        protocol: Protocol,
        connection: u64,
        now: Origin,
        words: &'a Words,
        cursors: &'a mut Cursors,
        receiver: &'a mut dyn FnMut(Seen),
    ) -> Self {
        Self { protocol, connection, now, words, cursors, receiver }
    }

    pub fn send(&mut self, asked: Asked, answered: Answered) {
        if asked.slots.is_cut || answered.cells.is_cut {
            self.report(Unreadable::Cut);
        }
        (self.receiver)(Seen::Database(DatabaseCall {
            protocol: self.protocol,
            connection: self.connection,
            start_ns: asked.origin.at_ns,
            end_ns: answered.at_ns.max(asked.origin.at_ns),
            context: asked.origin.context,
            shape: asked.shape,
            statement: asked.statement,
            effect: asked.effect,
            slots: asked.slots.items,
            is_reply_cut: answered.cells.is_cut,
            reply: answered.cells.items,
            failed: answered.failed,
        }));
    }

    /// Puts out a message that the server has sent unasked.
    pub fn send_pushed(&mut self, shape: Arc<str>, slots: Slots, cells: Cells) {
        let origin = Origin { context: None, ..self.now };
        let statement = hash_of(&shape);
        self.send(
            Asked { origin, shape, statement, effect: Effect::Pushed, slots },
            Answered { at_ns: origin.at_ns, cells, failed: false },
        );
    }

    /// Reports a gap, on a connection that is still read.
    pub fn report(&mut self, reason: Unreadable) {
        (self.receiver)(reason.gap());
    }
}
