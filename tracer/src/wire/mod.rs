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

pub use streams::{Activity, Unit};

use crate::event::{Caller, Nanos, Outcome, Request, Seq, Skip};
use calls::Calls;
use streams::Streams;
use users::Users;

pub enum Seen<'a> {
    /// The current read holds bytes of this unit.
    Arriving(Unit),
    /// A unit is whole, or never will be. `text` is what the server will parse.
    Arrived {
        unit: Unit,
        text: &'a str,
        requests: Vec<Request>,
    },
    Answered(Answer),
    Skipped(Skip),
    UserHint {
        field: String,
        values: u64,
    },
}

pub struct Answer {
    pub request: Seq,
    pub outcome: Outcome,
    /// Turned away with an HTTP error, perhaps before its body was looked at.
    pub refused: bool,
    pub caller: Option<Caller>,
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
        self.streams.observe(activity, at_ns, &mut |connection, traffic| {
            calls.observe(connection, traffic, out)
        });
        if matches!(activity, Activity::Gap) {
            calls.give_up(out);
        }
    }
}
