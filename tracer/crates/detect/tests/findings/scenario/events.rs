//! Event streams that outlive a request: the older transport's, and those from before the trace.

use super::{Scenario, json};
use serde_json::Value;
use skillspy_abi::owner;
use skillspy_observation::{Activity, Observed};

/// The connection that an event stream is on.
#[derive(Clone, Copy)]
pub struct EventStream(u64);

impl Scenario {
    /// The user opens a stream of the older transport. Their session has their name in it.
    pub fn listen(&mut self, user: &str) -> EventStream {
        let stream = self.stream_from_before();
        self.read_from(stream.0, &format!("GET /sse HTTP/1.1\r\nX-User-Id: {user}\r\n\r\n"));
        let headers = "Content-Type: text/event-stream\r\nTransfer-Encoding: chunked";
        self.write_to(stream.0, &format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n"));
        self.send_data(stream, &format!("/post?sessionId={}", session_of(user)));
        stream
    }

    pub fn stream_from_before(&mut self) -> EventStream {
        EventStream(self.next_number())
    }

    /// The user calls a tool in the session that `listen` has opened.
    pub fn post(&mut self, user: &str, id: u64, arguments: Value) {
        let params = json!({ "name": "work", "arguments": arguments });
        let body = json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params });
        let (stream, body) = (self.next_number(), body.to_string());
        let head = format!("POST /post?sessionId={} HTTP/1.1", session_of(user));
        self.read_from(stream, &format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()));
        self.write_to(stream, "HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n");
    }

    pub fn reply_on(&mut self, stream: EventStream, id: u64, text: &str) {
        let reply = json!({ "jsonrpc": "2.0", "id": id, "result": { "text": text } });
        self.send_data(stream, &reply.to_string());
    }

    pub fn notify_on(&mut self, stream: EventStream, text: &str) {
        let (method, params) = ("notifications/message", json!({ "data": text }));
        let message = json!({ "jsonrpc": "2.0", "method": method, "params": params });
        self.send_data(stream, &message.to_string());
    }

    fn send_data(&mut self, stream: EventStream, data: &str) {
        let event = format!("data: {data}\n\n");
        self.write_to(stream.0, &format!("{:x}\r\n{event}\r\n", event.len()));
    }

    fn read_from(&mut self, stream: u64, text: &str) {
        let activity = Activity::HttpRead { stream, bytes: text.as_bytes() };
        self.step(Observed::Stream { token: owner::NOBODY, activity, log: None });
    }

    fn write_to(&mut self, stream: u64, text: &str) {
        let activity = Activity::Write { stream, fd: -1, bytes: text.as_bytes() };
        self.step(Observed::Stream { token: owner::NOBODY, activity, log: None });
    }
}

fn session_of(user: &str) -> String {
    super::random_id(user.bytes().map(u64::from).sum())
}
