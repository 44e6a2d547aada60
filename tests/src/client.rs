//! An MCP client on one HTTP connection, which leaves each byte and its timing to the test.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde_json::{Value, json};
use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

pub struct Client {
    stream: BufReader<TcpStream>,
    pub path: String,
    pub headers: Vec<(String, String)>,
    /// Each client counts for itself, as real ones do.
    pub next_id: u64,
}

pub struct Response {
    pub status: u16,
    pub session: Option<String>,
    pub cookie: Option<String>,
    pub body: String,
}

pub fn tool_call(id: impl Into<Value>, tool: &str, arguments: Value) -> Value {
    json!({ "jsonrpc": "2.0", "id": id.into(), "method": "tools/call", "params": { "name": tool, "arguments": arguments } })
}

pub fn bearer_jwt(claims: &Value) -> String {
    let encode = |part: &str| URL_SAFE_NO_PAD.encode(part);
    let signature = encode(&format!("signed {claims}"));
    format!("Bearer {}.{}.{signature}", encode(r#"{"alg":"HS256"}"#), encode(&claims.to_string()))
}

impl Response {
    /// The last message of a JSON or event-stream body.
    pub fn message(&self) -> Value {
        let event = self.body.lines().rev().find_map(|line| line.strip_prefix("data: "));
        serde_json::from_str(event.unwrap_or(&self.body))
            .unwrap_or_else(|_| panic!("{}: {}", self.status, self.body))
    }

    /// What a fixture's tool returned, or null if it failed.
    pub fn returned(&self) -> Value {
        let result = &self.message()["result"];
        let text = result["content"][0]["text"].as_str().filter(|_| result["isError"] != true);
        text.map_or(Value::Null, |text| serde_json::from_str(text).unwrap_or_else(|_| text.into()))
    }
}

impl Client {
    pub fn connect(port: u16, headers: &[(&str, &str)]) -> Self {
        let stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(crate::PATIENCE)).unwrap();
        let headers = headers.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Self { stream: BufReader::new(stream), path: "/mcp".into(), headers, next_id: 0 }
    }

    pub fn initialized(mut self) -> Self {
        self.initialize();
        self
    }

    pub fn initialize(&mut self) {
        let client = json!({ "name": "tests", "version": "1.0.0" });
        let params =
            json!({ "protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": client });
        let response = self.request("initialize", params);
        assert_eq!(response.status, 200, "{}", response.body);
        if let Some(session) = response.session {
            self.set_header("Mcp-Session-Id", &session);
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|header| header.0 == name).map(|header| header.1.as_str())
    }

    pub fn set_header(&mut self, name: &str, value: &str) {
        self.remove_header(name);
        self.headers.push((name.into(), value.into()));
    }

    pub fn remove_header(&mut self, name: &str) {
        self.headers.retain(|header| header.0 != name);
    }

    pub fn end_session(&mut self) {
        self.write(self.head("DELETE", "Content-Length: 0").as_bytes());
        self.response();
        self.remove_header("Mcp-Session-Id");
    }

    pub fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.request("tools/call", json!({ "name": tool, "arguments": arguments })).returned()
    }

    pub fn request(&mut self, method: &str, params: Value) -> Response {
        let id = self.next_id;
        self.next_id += 1;
        self.post(
            &json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }).to_string(),
        )
    }

    pub fn post(&mut self, body: &str) -> Response {
        self.write(self.encode(body).as_bytes());
        self.response()
    }

    pub fn encode(&self, body: &str) -> String {
        self.head("POST", &format!("Content-Length: {}", body.len())) + body
    }

    pub fn head(&self, method: &str, framing: &str) -> String {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        format!(
            "{method} {} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n\
             Accept: application/json, text/event-stream\r\n{headers}{framing}\r\n\r\n",
            self.path
        )
    }

    /// A server that refuses a request may close before it is all written.
    pub fn write(&mut self, bytes: &[u8]) {
        let _ = self.stream.get_mut().write_all(bytes);
    }

    /// Returns once a response has begun, and takes none of it.
    pub fn await_response(&mut self) {
        let _ = self.stream.fill_buf();
    }

    pub fn response(&mut self) -> Response {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head += &self.line();
        }
        let mut slots = [httparse::EMPTY_HEADER; 32];
        let mut parsed = httparse::Response::new(&mut slots);
        parsed.parse(head.as_bytes()).unwrap();
        let header = |name: &str| {
            let found = parsed.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            found.map(|header| String::from_utf8_lossy(header.value).into_owned())
        };
        let mut body =
            self.bytes(header("content-length").map_or(0, |length| length.parse().unwrap()));
        while header("transfer-encoding").is_some() {
            let size = usize::from_str_radix(self.line().trim(), 16).unwrap();
            body.extend(&self.bytes(size + 2)[..size]);
            if size == 0 {
                break;
            }
        }
        Response {
            status: parsed.code.unwrap(),
            session: header("mcp-session-id"),
            cookie: header("set-cookie").map(|cookie| cookie.split(';').next().unwrap().into()),
            body: String::from_utf8(body).unwrap(),
        }
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.stream.read_line(&mut line).unwrap() > 0, "the server closed the connection");
        line
    }

    fn bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.stream.read_exact(&mut bytes).unwrap();
        bytes
    }
}
