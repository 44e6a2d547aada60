//! One HTTP/2 stream: a request and its response.

use super::fields::Fields;
use crate::wire::{
    bodies::{Incoming, Outgoing},
    http::Head,
    streams::{Ending, Outlet, Peer, Traffic, Unit},
};
use skillspy_event::Skip;

/// Node lets the application answer before the frames with the body have been looked at. Such an
/// answer is a refusal or a receipt, which is short.
const MAX_EARLY_BYTES: usize = 64 << 10;

/// A response that waits for the end of its request.
struct Early {
    head: Head,
    body: Vec<u8>,
}

enum State {
    Requesting(Box<Incoming>, Option<Early>),
    Waiting(Unit),
    Responding(Outgoing),
    Done,
}

/// It gives the same traffic as an exchange on an HTTP/1 connection.
pub struct Stream {
    pub peer: Peer,
    /// Its session and its id, once they are known.
    pub key: Option<(u64, u32)>,
    /// The head that is being read.
    pub fields: Fields,
    state: State,
    /// Node can end a response before its request has ended, and even before it has given it a head.
    has_response_ended: bool,
    /// An upstream call was reported before all of it had gone out.
    is_request_cut: bool,
}

impl Stream {
    pub fn start(out: &mut Outlet) -> Self {
        Self::in_state(State::Requesting(Box::new(Incoming::start(out)), None), out)
    }

    /// Goes on with an event stream that was open before the probes.
    pub fn resume_events(out: &mut Outlet) -> Self {
        Self::in_state(State::Responding(Outgoing::resume_events(out)), out)
    }

    fn in_state(state: State, out: &Outlet) -> Self {
        Self {
            peer: out.peer,
            key: None,
            fields: Fields::default(),
            state,
            has_response_ended: false,
            is_request_cut: false,
        }
    }

    pub fn buffered(&self) -> usize {
        let bodies = match &self.state {
            State::Requesting(incoming, early) => {
                incoming.buffered() + early.as_ref().map_or(0, |early| early.body.len())
            }
            State::Responding(outgoing) => outgoing.buffered(),
            State::Waiting(_) | State::Done => 0,
        };
        self.fields.buffered() + bodies
    }

    /// Any head but the first is a trailer.
    pub fn on_request_head(&mut self, head: Result<Head, Skip>, out: &mut Outlet) {
        let State::Requesting(incoming, _) = &mut self.state else { return };
        match head {
            _ if incoming.has_head() => {}
            Err(reason) => self.give_up(reason, out),
            Ok(head) if head.method.is_empty() => self.give_up(Skip::Malformed, out),
            // What goes through a tunnel has no end, and is not a body.
            Ok(head) if head.method == "CONNECT" => {
                if head.says("upgrade", "websocket") && self.peer != Peer::Upstream {
                    return self.give_up(Skip::Http2, out);
                }
                incoming.set_head(head);
                self.on_request_end(out);
                self.has_response_ended = true;
            }
            Ok(head) => incoming.set_head(head),
        }
    }

    pub fn on_request_data(&mut self, bytes: &[u8], out: &mut Outlet) {
        if let State::Requesting(incoming, _) = &mut self.state {
            incoming.push(bytes);
        } else if std::mem::take(&mut self.is_request_cut) {
            out.send(Traffic::Skipped(Skip::Http2));
        }
    }

    pub fn on_request_end(&mut self, out: &mut Outlet) {
        match std::mem::replace(&mut self.state, State::Done) {
            State::Requesting(incoming, _) if !incoming.has_head() => {
                incoming.skip(Skip::Http2, out)
            }
            State::Requesting(incoming, early) => {
                self.state = State::Waiting(incoming.unit);
                incoming.finish(out);
                if let Some(Early { head, body }) = early {
                    let mut outgoing = self.start_response(&head, out);
                    outgoing.iter_mut().for_each(|outgoing| outgoing.push(&body, out));
                    self.go_on_with(outgoing, out);
                }
            }
            other => self.state = other,
        }
    }

    pub fn on_response_head(&mut self, head: Result<Head, Skip>, out: &mut Outlet) {
        if matches!(self.state, State::Requesting(_, Some(_)) | State::Responding(_) | State::Done)
        {
            return;
        }
        let head = match head {
            Err(reason) => return self.give_up(reason, out),
            Ok(head) if (100..200).contains(&head.status) => return,
            Ok(head) => head,
        };
        // A streaming call, as gRPC has them, may never end its request.
        if self.peer == Peer::Upstream && matches!(self.state, State::Requesting(..)) {
            self.on_request_end(out);
            self.is_request_cut = true;
        }
        if let State::Requesting(_, early) = &mut self.state {
            *early = Some(Early { head, body: Vec::new() });
        } else {
            let outgoing = self.start_response(&head, out);
            self.go_on_with(outgoing, out);
        }
    }

    pub fn on_response_data(&mut self, bytes: &[u8], out: &mut Outlet) {
        match &mut self.state {
            State::Responding(outgoing) => outgoing.push(bytes, out),
            State::Requesting(_, Some(Early { body, .. }))
                if body.len() + bytes.len() <= MAX_EARLY_BYTES =>
            {
                body.extend_from_slice(bytes)
            }
            State::Requesting(..) | State::Waiting(_) => self.give_up(Skip::Http2, out),
            State::Done => {}
        }
    }

    pub fn on_response_end(&mut self, out: &mut Outlet) {
        self.has_response_ended = true;
        match std::mem::replace(&mut self.state, State::Done) {
            State::Responding(outgoing) => outgoing.finish(out),
            other => self.state = other,
        }
    }

    pub fn close(&mut self, ending: Ending, out: &mut Outlet) {
        match std::mem::replace(&mut self.state, State::Done) {
            State::Requesting(incoming, early) => {
                let has_lost_output =
                    early.is_some_and(|early| early.head.status < 400 && !early.body.is_empty());
                let reason = if has_lost_output { Skip::Http2 } else { incoming.reason_if_cut() };
                incoming.skip(reason, out);
            }
            State::Waiting(unit) | State::Responding(Outgoing { unit, .. }) => {
                out.send(Traffic::Ended { unit, ending })
            }
            State::Done => {}
        }
    }

    /// Reads no more of this stream. The others of its session go on.
    pub fn give_up(&mut self, reason: Skip, out: &mut Outlet) {
        self.fields = Fields::default();
        match std::mem::replace(&mut self.state, State::Done) {
            State::Requesting(incoming, _) => incoming.skip(reason, out),
            State::Waiting(unit) | State::Responding(Outgoing { unit, .. }) => {
                out.send(Traffic::Skipped(reason));
                out.send(Traffic::Ended { unit, ending: Ending::Unreadable });
            }
            State::Done => {}
        }
    }

    fn start_response(&self, head: &Head, out: &mut Outlet) -> Option<Outgoing> {
        let State::Waiting(unit) = self.state else { return None };
        Some(Outgoing::start(unit, head, out))
    }

    fn go_on_with(&mut self, outgoing: Option<Outgoing>, out: &mut Outlet) {
        self.state = outgoing.map_or(State::Done, State::Responding);
        if self.has_response_ended {
            self.on_response_end(out);
        }
    }
}
