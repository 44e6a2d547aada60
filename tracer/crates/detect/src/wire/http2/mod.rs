//! HTTP/2, as a server and as a client.
//!
//! The probes take each head where Node has decoded it, or has yet to encode it. So a connection that is
//! older than the trace is read as well as any other, and nothing here knows of HPACK.

mod fields;
pub mod frames;
mod stream;
#[cfg(test)]
mod tests;

use super::{
    bodies::starts_event,
    http::Head,
    streams::{Ending, MAX_BUFFERED_BYTES, Outlet, Peer, Traffic},
};
use fields::Fields;
use skillspy_event::{
    Skip,
    bounded::{BoundedMap, BoundedQueue},
};
use skillspy_observation::Http2Step;
use stream::Stream;

/// As many as there may be HTTP/1 connections.
const MAX_STREAMS: usize = 1 << 15;
const MAX_SESSIONS: usize = 1 << 15;
/// A stream's first field comes at once, unless a read ends just before it.
const MAX_ACCEPTED: usize = 64;

/// A client's connection.
struct Session {
    number: u64,
    /// Ids only go up, so a lower one shows that a new session has the address of an old one.
    last_id: u32,
}

/// A request that has been sent, and has no stream yet.
struct Submitted {
    session: u64,
    head: Result<Head, Skip>,
    has_body: bool,
}

/// The open streams of all sessions.
#[derive(Default)]
pub struct Http2 {
    /// By their objects.
    streams: BoundedMap<u64, Stream, MAX_STREAMS>,
    /// The object for each session and id.
    objects: BoundedMap<(u64, u32), u64, MAX_STREAMS>,
    sessions: BoundedMap<u64, Session, MAX_SESSIONS>,
    /// The object and the id of each client's stream whose session its first field has yet to give.
    accepted: BoundedQueue<(u64, u32), MAX_ACCEPTED>,
    sent_fields: Fields,
    submitted: Option<Submitted>,
    buffered: usize,
}

impl Http2 {
    /// Returns false for data that was read on a stream from before the probes.
    pub fn observe(
        &mut self,
        step: Http2Step,
        object: u64,
        id: u32,
        bytes: &[u8],
        out: &mut Outlet,
    ) -> bool {
        match step {
            // An even id is that of a push. Browsers have dropped them, and MCP never had them.
            Http2Step::Accepted | Http2Step::Opened if id.is_multiple_of(2) => {}
            Http2Step::Accepted => {
                self.open(object, Peer::Client(0), Stream::start, out);
                self.accepted.push((object, id));
            }
            Http2Step::Opened => self.open_upstream(object, id, out),
            Http2Step::FieldsSent => self.sent_fields.push_list(bytes),
            Http2Step::HeadSent | Http2Step::LastHeadSent => {
                self.on_head_sent(object, id, step == Http2Step::HeadSent, out)
            }
            Http2Step::DataSent => self.on_data_sent(object, bytes, out),
            Http2Step::EndSent => self.with_stream(object, out, |stream, out| match stream.peer {
                Peer::Upstream => stream.on_request_end(out),
                _ => stream.on_response_end(out),
            }),
            _ => {
                return self.on_read(step, (object, id), bytes, out) || step != Http2Step::DataRead;
            }
        }
        true
    }

    /// The object is gone, if it is that of a stream.
    pub fn close(&mut self, object: u64, ending: Ending, out: &mut Outlet) {
        if let Some(stream) = self.streams.remove(&object) {
            self.accepted.retain(|&(waiting, _)| waiting != object);
            self.finish(stream, ending, out);
        }
    }

    /// After a gap, any head may be incomplete. New streams are read again at once.
    pub fn start_over(&mut self, out: &mut Outlet) {
        while let Some((&object, _)) = self.streams.front() {
            self.close(object, Ending::Unreadable, out);
        }
        *self = Self { sessions: std::mem::take(&mut self.sessions), ..Self::default() };
    }

    fn open(&mut self, object: u64, peer: Peer, make: fn(&mut Outlet) -> Stream, out: &mut Outlet) {
        self.close(object, Ending::Closed, out);
        out.peer = peer;
        let stream = make(out);
        if let Some(mut oldest) = self.streams.insert(object, stream) {
            self.buffered -= oldest.buffered();
            out.peer = oldest.peer;
            oldest.give_up(Skip::Http2, out);
            self.buffered += oldest.buffered();
            self.finish(oldest, Ending::Unreadable, out);
        }
    }

    fn finish(&mut self, mut stream: Stream, ending: Ending, out: &mut Outlet) {
        if let Some(key) = &stream.key {
            self.objects.remove(key);
        }
        self.buffered -= stream.buffered();
        out.peer = stream.peer;
        stream.close(ending, out);
    }

    /// Gives a stream the name that nghttp2 knows it by.
    fn name(&mut self, object: u64, key: (u64, u32), out: &mut Outlet) {
        if let Some(earlier) = self.objects.remove(&key) {
            self.close(earlier, Ending::Closed, out);
        }
        if let Some(stream) = self.streams.get_mut(&object) {
            stream.key = Some(key);
            self.objects.insert(key, object);
        }
    }

    fn open_upstream(&mut self, object: u64, id: u32, out: &mut Outlet) {
        self.open(object, Peer::Upstream, Stream::start, out);
        let Some(Submitted { session, head, has_body }) = self.submitted.take() else {
            return self.with_stream(object, out, |stream, out| stream.give_up(Skip::Http2, out));
        };
        self.name(object, (session, id), out);
        self.with_stream(object, out, |stream, out| {
            stream.on_request_head(head, out);
            if !has_body {
                stream.on_request_end(out);
            }
        });
    }

    fn on_head_sent(&mut self, session: u64, id: u32, has_body: bool, out: &mut Outlet) {
        let head = self.sent_fields.take_head();
        if id == 0 {
            return self.submitted = Some(Submitted { session, head, has_body });
        }
        let Some(&object) = self.objects.get(&(session, id)) else {
            out.peer = Peer::Client(0);
            return out.send(Traffic::Skipped(Skip::Partial));
        };
        self.with_stream(object, out, |stream, out| {
            stream.on_response_head(head, out);
            if !has_body {
                stream.on_response_end(out);
            }
        });
    }

    fn on_data_sent(&mut self, object: u64, bytes: &[u8], out: &mut Outlet) {
        if !self.streams.contains_key(&object) && starts_event(bytes) {
            self.open(object, Peer::Client(0), Stream::resume_events, out);
        }
        self.with_stream(object, out, |stream, out| match stream.peer {
            Peer::Upstream => stream.on_request_data(bytes, out),
            _ => stream.on_response_data(bytes, out),
        });
    }

    /// Returns whether the stream is known.
    fn on_read(
        &mut self,
        step: Http2Step,
        key: (u64, u32),
        bytes: &[u8],
        out: &mut Outlet,
    ) -> bool {
        if step == Http2Step::FieldRead {
            self.name_accepted(key, bytes, out);
        }
        let Some(&object) = self.objects.get(&key) else { return false };
        self.with_stream(object, out, |stream, out| {
            let is_upstream = stream.peer == Peer::Upstream;
            match step {
                Http2Step::FieldRead => stream.fields.push_field(bytes),
                Http2Step::HeadRead => match stream.fields.take_head() {
                    head if is_upstream => stream.on_response_head(head, out),
                    head => stream.on_request_head(head, out),
                },
                Http2Step::DataRead if is_upstream => stream.on_response_data(bytes, out),
                Http2Step::DataRead => stream.on_request_data(bytes, out),
                Http2Step::EndRead if is_upstream => stream.on_response_end(out),
                Http2Step::EndRead => stream.on_request_end(out),
                _ => stream.close(Ending::Closed, out),
            }
        });
        true
    }

    /// If this field is the first of a request, it is that of the latest stream with its id.
    fn name_accepted(&mut self, key: (u64, u32), field: &[u8], out: &mut Outlet) {
        let Some(index) = self.accepted.iter().rposition(|&(_, id)| id == key.1) else { return };
        let known = self.objects.get(&key).and_then(|object| self.streams.get(object));
        let is_first = field.starts_with(b":")
            && !field.starts_with(b":status\0")
            && known.is_none_or(|stream| stream.fields.buffered() == 0);
        if is_first && let Some((object, _)) = self.accepted.remove(index) {
            self.name(object, key, out);
            let peer = self.client_of(key, out);
            if let Some(stream) = self.streams.get_mut(&object) {
                stream.peer = peer;
            }
        }
    }

    fn client_of(&mut self, (session, id): (u64, u32), out: &mut Outlet) -> Peer {
        let known = self.sessions.get(&session).filter(|known| known.last_id < id);
        let number = known.map_or_else(|| out.new_connection(), |known| known.number);
        self.sessions.insert(session, Session { number, last_id: id });
        Peer::Client(number)
    }

    fn with_stream(
        &mut self,
        object: u64,
        out: &mut Outlet,
        work: impl FnOnce(&mut Stream, &mut Outlet),
    ) {
        let Some(stream) = self.streams.get_mut(&object) else { return };
        out.peer = stream.peer;
        self.buffered -= stream.buffered();
        work(stream, out);
        if self.buffered + stream.buffered() > MAX_BUFFERED_BYTES {
            stream.give_up(Skip::TooLarge, out);
        }
        self.buffered += stream.buffered();
    }
}
