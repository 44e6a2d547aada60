//! From the bytes of streams to MCP requests, their users and their replies. It does no I/O.

mod calls;
mod connection;
pub mod http;
pub mod json;
mod rpc;
mod streams;
#[cfg(test)]
mod tests;
pub mod text;
pub mod users;

pub use streams::{Activity, Traffic, Unit};

use crate::event::{Caller, Nanos, Outcome, Request, Seq, Skip};
use calls::Calls;
use json::Json;
use streams::{Peer, Streams};
use users::{Claims, Envelope, Users};

pub enum Seen<'a> {
    /// The current read holds bytes of this unit.
    Arriving(Unit),
    /// Comes before the `Arrived` of its unit.
    Called {
        request: &'a Request,
        envelope: &'a Envelope<'a>,
        claims: &'a Claims,
    },
    /// A unit is whole, or never will be. `text` is what the server will parse.
    Arrived {
        unit: Unit,
        text: &'a str,
        requests: Vec<Request>,
    },
    Answered(Answer<'a>),
    /// A reply went out where another request's was due.
    Stray {
        sent_to: Seq,
        meant_for: Seq,
    },
    SessionDeleted(&'a str),
    /// Of an HTTP call that the server makes itself.
    Upstream(Traffic<'a>),
    /// Bytes for stderr, or for stdout where that is not the transport.
    Printed {
        fd: i64,
        bytes: &'a [u8],
    },
    /// Bytes from a stream that speaks some other protocol.
    Outside(&'a [u8]),
    Skipped(Skip),
    UserHint {
        field: String,
        values: u64,
    },
}

pub struct Answer<'a> {
    pub request: Seq,
    pub outcome: Outcome,
    /// Turned away with an HTTP error, perhaps before its body was looked at.
    pub refused: bool,
    pub caller: Option<Caller>,
    /// The result or the error, if a reply was seen.
    pub payload: Option<Json<'a>>,
    /// Those of its response's headers that may issue a handle.
    pub headers: &'a [(String, String)],
}

pub struct Wire {
    streams: Streams,
    calls: Calls,
}

impl Wire {
    pub fn new(users: Users) -> Self {
        Self { streams: Streams::default(), calls: Calls::new(users) }
    }

    pub fn observe(&mut self, activity: Activity, at_ns: Nanos, out: &mut dyn FnMut(Seen)) {
        let calls = &mut self.calls;
        let is_claimed = self.streams.observe(activity, at_ns, &mut |peer, traffic| match peer {
            Peer::Client(connection) => calls.observe(connection, traffic, out),
            Peer::Upstream => out(Seen::Upstream(traffic)),
        });
        match activity {
            Activity::Gap => calls.give_up(out),
            Activity::Write { fd: fd @ (1 | 2), bytes, .. } if !is_claimed => {
                out(Seen::Printed { fd, bytes })
            }
            Activity::Read { bytes, .. } if !is_claimed => out(Seen::Outside(bytes)),
            _ => {}
        }
    }
}
