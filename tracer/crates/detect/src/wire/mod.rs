//! From the bytes of streams to MCP requests, their users and their replies. It does no I/O.

mod bodies;
mod bulk;
mod calls;
mod coding;
mod connection;
mod context;
pub mod databases;
pub mod http;
mod http2;
mod relay;
mod routes;
mod rpc;
mod streams;
#[cfg(test)]
mod tests;
pub mod text;
#[cfg(test)]
mod transcript;
mod unaddressed;
pub mod users;
mod websocket;

pub use bulk::BulkStreams;
pub use streams::{Traffic, Unit};
pub use unaddressed::{Unaddressed, UnknownReceivers};

use calls::{Calls, Now};
use databases::{DatabaseCall, Databases};
use http::Side;
use relay::ForwardingWatcher;
use skillspy_event::{Caller, Nanos, Outcome, Request, Seq, Skip, gaps::GapCode};
use skillspy_observation::{Activity, Forwarded, identity::Claims, json::Json};
use std::sync::Arc;
use streams::{Peer, Streams};
use users::{Envelope, Users};

const UNREAD_UPSTREAM: &str = "some upstream calls were too large, damaged or made over HTTP/2 that could not be read, and what they held is not followed";
const HTTP2: &str = "some requests over HTTP/2 could not be read: they stream in both directions, or this build of Node lacks the symbols, or a library speaks HTTP/2 itself";

/// What the bytes of a stream turn out to be.
pub enum Seen<'a> {
    /// The current read holds bytes of this unit.
    Arriving(Unit),
    /// A request has been read. This comes before the `Arrived` of its unit.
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
        /// It is a WebSocket's message, whose read has no async context of its own.
        is_on_socket: bool,
    },
    Answered(Answer<'a>),
    /// A client has sent something that is no request, such as its answer to a sampling request.
    /// `request` is the one that it belongs to, or else its sender's latest.
    Input {
        request: Seq,
        payload: Json<'a>,
    },
    /// The server has sent a client something that ends no request of theirs, such as a notification.
    /// `request` is the one on whose response it went out, or else its receiver's latest.
    Output {
        request: Seq,
        payload: Json<'a>,
    },
    /// As `Output`, to a client whose user is not known.
    Unaddressed(Unaddressed<'a>),
    /// The reply to `meant_for` went out to the client of `sent_to`.
    Stray {
        sent_to: Seq,
        meant_for: Seq,
    },
    SessionDeleted(&'a str),
    /// Part of an HTTP call that the server makes itself.
    Upstream(Traffic<'a>),
    Database(DatabaseCall),
    /// Bytes for stderr, or for stdout where that is not the transport.
    Printed(&'a [u8]),
    /// Bytes from a stream that speaks some other protocol.
    Outside(&'a [u8]),
    Forwarded(Forwarded),
    Skipped(Skip),
    /// Some traffic could not be read. Each text is reported once, and must hold nothing of the traffic.
    Unread(GapCode, &'static str),
    UserHint {
        field: String,
        values: u64,
    },
}

impl Seen<'_> {
    /// The gap in the trace that this stands for.
    pub fn gap(&self) -> Option<(GapCode, &'static str)> {
        match self {
            Self::Unread(code, text) => Some((*code, text)),
            Self::Skipped(Skip::Http2) => Some((GapCode::Http2, HTTP2)),
            Self::Upstream(
                Traffic::Skipped(Skip::TooLarge | Skip::Malformed | Skip::Http2)
                | Traffic::Arrived { text: Err(_), .. }
                | Traffic::Sent { text: Err(_), .. },
            ) => Some((GapCode::UnreadUpstream, UNREAD_UPSTREAM)),
            _ => None,
        }
    }
}

/// How a request ended.
pub struct Answer<'a> {
    pub request: Seq,
    pub outcome: Outcome,
    /// It was turned away with an HTTP error, perhaps before its body was looked at.
    pub refused: bool,
    pub status: Option<u16>,
    pub is_json_rpc: bool,
    /// Its caller, if the response has given it a session or a cookie.
    pub caller: Option<Caller>,
    /// The result or the error, if a reply was seen.
    pub payload: Option<Json<'a>>,
    /// Those of its response's headers that may issue a handle.
    pub headers: &'a [(String, String)],
    /// The id that its response gives it.
    pub request_id: Option<Arc<str>>,
}

/// The protocol state of all of one process's streams.
pub struct Wire {
    streams: Streams,
    calls: Calls,
    databases: Databases,
    forwarding: Option<ForwardingWatcher>,
}

impl Wire {
    pub fn new(users: Users) -> Self {
        Self {
            streams: Streams::default(),
            calls: Calls::new(users),
            databases: Databases::default(),
            forwarding: None,
        }
    }

    /// From now on it reports the requests that the server passes on to child processes.
    pub fn report_forwarding(&mut self) {
        self.calls.reports_forwarding = true;
        self.forwarding = Some(ForwardingWatcher::default());
    }

    pub fn on_forwarded(&mut self, forwarded: Forwarded) {
        self.calls.parent.add(forwarded);
    }

    /// Takes the strings of the application's source, a line each.
    pub fn learn_routes(&mut self, literals: &str) {
        self.calls.vocabulary.learn(literals);
        self.databases.learn_literals(literals);
    }

    /// Whether calls that have ended have yet to be put out.
    pub fn holds_calls(&self) -> bool {
        self.databases.holds_calls()
    }

    /// Puts out what was held back until this time.
    pub fn advance(&mut self, at_ns: Nanos, out: &mut dyn FnMut(Seen)) {
        self.databases.advance(at_ns, out);
    }

    /// `context` is the request that the main thread works for, if that is known. Returns whether
    /// the bytes were of use.
    pub fn observe(
        &mut self,
        activity: Activity,
        at_ns: Nanos,
        context: Option<Seq>,
        out: &mut dyn FnMut(Seen),
    ) -> bool {
        let calls = &mut self.calls;
        let is_claimed = self.streams.observe(activity, at_ns, &mut |peer, traffic| match peer {
            Peer::Upstream => out(Seen::Upstream(traffic)),
            _ => calls.observe(peer, traffic, Now { at_ns, context }, out),
        });
        if let Activity::Http2 { bytes, .. } = activity {
            if !is_claimed {
                out(Seen::Outside(bytes));
            }
            return true;
        }
        let is_for_all = matches!(activity, Activity::Gap | Activity::Closed { .. });
        let is_claimed = if is_claimed && !is_for_all {
            true
        } else {
            self.databases.observe(activity, at_ns, context, out) || is_claimed
        };
        match activity {
            Activity::Gap => calls.give_up(out),
            _ if is_claimed => {}
            Activity::Write { fd: 1 | 2, bytes, .. } => out(Seen::Printed(bytes)),
            Activity::Write { stream, bytes, .. } => {
                match (http2::frames::side_of(bytes), &mut self.forwarding) {
                    (Some(Side::Response), _) => out(Seen::Skipped(Skip::Http2)),
                    (Some(Side::Request), _) => {
                        out(Seen::Unread(GapCode::UnreadUpstream, UNREAD_UPSTREAM))
                    }
                    (None, Some(forwarding)) => forwarding.on_write(
                        stream,
                        bytes,
                        at_ns,
                        |digest| calls.forward(digest, context),
                        |forwarded| out(Seen::Forwarded(forwarded)),
                    ),
                    (None, None) => {}
                }
            }
            Activity::Read { bytes, .. } => out(Seen::Outside(bytes)),
            _ => {}
        }
        // Any write may be a request for a child process.
        is_claimed || (self.forwarding.is_some() && matches!(activity, Activity::Write { .. }))
    }
}
