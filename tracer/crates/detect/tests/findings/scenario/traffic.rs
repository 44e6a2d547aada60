//! The bytes on the wire: users' requests, the server's replies, and its own calls upstream.

use super::{Scenario, json};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::Value;
use skillspy_abi::{PARSE_PREFIX_BYTES, owner};
use skillspy_observation::{Activity, Observed, Token};

/// Any descriptor but stdin, stdout and stderr.
pub(super) const SOCKET_FD: i64 = 20;
/// Node reads at most this much at a time.
const READ_BYTES: usize = 64 << 10;

/// The headers that a client sends. A plain name stands for `X-User-Id` and that user's bearer token.
#[derive(Clone, Default)]
pub struct User(String);

/// The bearer token of the user with this name.
pub fn token_of(name: &str) -> String {
    let digits: String = name.bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("sk9Qx{digits}Zr41Lm7Tw2")
}

impl User {
    /// A client that only its connection or its session tells from others.
    pub fn unnamed() -> Self {
        Self::default()
    }

    pub fn bearer(token: &str) -> Self {
        Self::unnamed().with("Authorization", &format!("Bearer {token}"))
    }

    pub fn jwt(claims: Value) -> Self {
        let payload = URL_SAFE_NO_PAD.encode(claims.to_string());
        Self::bearer(&format!("eyJhbGciOiJIUzI1NiJ9.{payload}.c2lnbmF0dXJl"))
    }

    pub fn with(&self, header: &str, value: &str) -> Self {
        Self(format!("{}{header}: {value}\r\n", self.0))
    }
}

impl From<&str> for User {
    fn from(name: &str) -> Self {
        Self::bearer(&token_of(name)).with("X-User-Id", name)
    }
}

impl From<&User> for User {
    fn from(user: &User) -> Self {
        user.clone()
    }
}

/// A request in flight, on a connection of its own.
#[derive(Clone, Copy)]
pub struct Call {
    stream: u64,
    /// The async context of its handler.
    pub(super) token: Token,
    /// Its JSON-RPC id. Change it to have `reply` write another request's id.
    pub id: u64,
}

impl Call {
    /// The same call while the owner probes are off, so that its work has no async context.
    pub fn unattributed(self) -> Self {
        Self { token: owner::UNWATCHED, ..self }
    }
}

fn http(start_line: &str, headers: &str, body: &str) -> String {
    format!("{start_line}\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
}

fn header_lines(headers: &[(&str, &str)]) -> String {
    headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect()
}

/// A tool's result. As the SDK does, it quotes JSON inside a text item.
fn tool_result(content: Value) -> Value {
    let text = content.as_str().map_or_else(|| content.to_string(), str::to_owned);
    json!({ "content": [{ "type": "text", "text": text }] })
}

impl Scenario {
    /// A user calls a tool, and has no reply yet.
    pub fn call(&mut self, user: impl Into<User>, tool: &str, arguments: Value) -> Call {
        let id = self.next_number();
        self.call_with_id(id, user, tool, arguments)
    }

    pub fn call_with_id(
        &mut self,
        id: u64,
        user: impl Into<User>,
        tool: &str,
        arguments: Value,
    ) -> Call {
        self.request(id, user.into(), "tools/call", json!({ "name": tool, "arguments": arguments }))
    }

    pub fn reply(&mut self, call: Call, content: impl Into<Value>) {
        self.reply_with(call, &[], content);
    }

    pub fn reply_with(&mut self, call: Call, headers: &[(&str, &str)], content: impl Into<Value>) {
        self.respond(call, headers, tool_result(content.into()));
    }

    /// The content goes out in a log notification, and the result after it is empty.
    pub fn notify_and_reply(&mut self, call: Call, content: impl Into<Value>) {
        let params = json!({ "level": "info", "data": content.into() });
        let notification =
            json!({ "jsonrpc": "2.0", "method": "notifications/message", "params": params });
        let reply =
            json!({ "jsonrpc": "2.0", "id": call.id, "result": tool_result("done".into()) });
        let body = format!("data: {notification}\n\ndata: {reply}\n\n");
        self.write(
            call.stream,
            call.token,
            &http("HTTP/1.1 200 OK", "Content-Type: text/event-stream\r\n", &body),
        );
    }

    /// The tool fails, with `isError`.
    pub fn refuse(&mut self, call: Call, reason: &str) {
        let mut result = tool_result(reason.into());
        result["isError"] = true.into();
        self.respond(call, &[], result);
    }

    /// A call and its reply, with nothing in between.
    pub fn ask(
        &mut self,
        user: impl Into<User>,
        tool: &str,
        arguments: Value,
        content: impl Into<Value>,
    ) {
        let call = self.call(user, tool, arguments);
        self.reply(call, content);
    }

    /// The client gives up, and closes its connection.
    pub fn disconnect(&mut self, call: Call) {
        self.stream(owner::NOBODY, Activity::Closed { stream: call.stream });
    }

    /// The server issues an MCP session. Returns the user with that session's header.
    pub fn initialize(&mut self, user: impl Into<User>, session: &str) -> User {
        let user = user.into();
        let id = self.next_number();
        let call = self.request(id, user.clone(), "initialize", json!({}));
        self.respond(call, &[("Mcp-Session-Id", session)], json!({ "capabilities": {} }));
        user.with("Mcp-Session-Id", session)
    }

    pub fn delete_session(&mut self, user: &User) {
        let (stream, token) = self.receive("DELETE /mcp HTTP/1.1", &user.0, "");
        self.write(stream, token, &http("HTTP/1.1 200 OK", "", ""));
    }

    /// While it works for `call`, the server fetches `content` with this bearer token.
    pub fn fetch(&mut self, call: Call, path: &str, token: &str, content: impl Into<Value>) {
        self.upstream(call, path, &[("Authorization", &format!("Bearer {token}"))], &[], content);
    }

    pub fn upstream(
        &mut self,
        call: Call,
        path: &str,
        request_headers: &[(&str, &str)],
        response_headers: &[(&str, &str)],
        content: impl Into<Value>,
    ) {
        self.exchange(
            call,
            &format!("GET {path}"),
            request_headers,
            200,
            response_headers,
            content,
        );
    }

    /// `request` is a method and a path. The host is `api.example`, unless the headers name another.
    pub fn exchange(
        &mut self,
        call: Call,
        request: &str,
        request_headers: &[(&str, &str)],
        status: u16,
        response_headers: &[(&str, &str)],
        content: impl Into<Value>,
    ) {
        let stream = self.next_number();
        let headers = format!("{}Host: api.example\r\n", header_lines(request_headers));
        self.write(stream, call.token, &http(&format!("{request} HTTP/1.1"), &headers, ""));
        let body = content.into().to_string();
        let response =
            http(&format!("HTTP/1.1 {status} OK"), &header_lines(response_headers), &body);
        let bytes = response.as_bytes();
        self.stream(call.token, Activity::Read { stream, fd: SOCKET_FD, bytes });
    }

    /// The server reads from a socket that does not speak HTTP.
    pub fn read_from_database(&mut self, call: Call, row: &str) {
        let stream = self.next_number();
        self.stream(call.token, Activity::Read { stream, fd: SOCKET_FD, bytes: row.as_bytes() });
    }

    /// The server writes a line to stderr.
    pub fn print(&mut self, line: &str) {
        let activity = Activity::Write { stream: 0, fd: 2, bytes: line.as_bytes() };
        let log = Some(skillspy_observation::Log::Stderr);
        self.step(Observed::Stream { token: owner::NOBODY, activity, log });
    }

    fn request(&mut self, id: u64, user: User, method: &str, params: Value) -> Call {
        let body = json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params });
        let body = body.to_string();
        let (stream, parent) = self.receive("POST /mcp HTTP/1.1", &user.0, &body);
        let token = self.next_token();
        let length = body.encode_utf16().count();
        let start = body.encode_utf16().take(PARSE_PREFIX_BYTES).collect();
        self.observe(Observed::JsonParse { token, parent, length, start });
        Call { stream, token, id }
    }

    /// Returns the new connection, and the context of its last read.
    fn receive(&mut self, start_line: &str, headers: &str, body: &str) -> (u64, Token) {
        let stream = self.next_number();
        let headers = format!("Host: mcp.example\r\nContent-Type: application/json\r\n{headers}");
        let mut token = owner::NOBODY;
        for bytes in http(start_line, &headers, body).as_bytes().chunks(READ_BYTES) {
            token = self.next_token();
            self.stream(token, Activity::HttpRead { stream, bytes });
        }
        (stream, token)
    }

    fn respond(&mut self, call: Call, headers: &[(&str, &str)], result: Value) {
        let headers = format!("Content-Type: application/json\r\n{}", header_lines(headers));
        let body = json!({ "jsonrpc": "2.0", "id": call.id, "result": result }).to_string();
        self.write(call.stream, call.token, &http("HTTP/1.1 200 OK", &headers, &body));
    }

    fn write(&mut self, stream: u64, token: Token, text: &str) {
        self.stream(token, Activity::Write { stream, fd: SOCKET_FD, bytes: text.as_bytes() });
    }

    pub(super) fn stream(&mut self, token: Token, activity: Activity) {
        self.step(Observed::Stream { token, activity, log: None });
    }

    fn next_token(&mut self) -> Token {
        (owner::FIRST_TOKEN + 2 * self.next_number()) | owner::FROM_HTTP
    }
}
