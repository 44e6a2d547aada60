//! Whom each message is put down to.

use crate::wire::transcript::{Transcript, notification, reply, request};
use skillspy_observation::Activity;

const EVENTS: &str = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n";
const QUESTION: &str = r#"{"jsonrpc":"2.0","id":0,"method":"ask","params":"why"}"#;
const STDIN: u64 = 0;
const STDOUT: u64 = 1;
const ALICE: u64 = 11;
const BOB: u64 = 12;

fn headers_of(user: &str) -> String {
    format!("X-User-Id: {user}\r\nMcp-Session-Id: of-{user}\r\n")
}

impl Transcript {
    fn post(&mut self, stream: u64, target: &str, headers: &str, body: &str) {
        let length = body.len();
        self.http_read(
            stream,
            &format!("POST {target} HTTP/1.1\r\n{headers}Content-Length: {length}\r\n\r\n{body}"),
        );
    }

    fn post_and_accept(&mut self, target: &str, headers: &str, body: &str) {
        self.post(9, target, headers, body);
        self.write(9, "HTTP/1.1 202 Accepted\r\nContent-Length: 8\r\n\r\nAccepted");
    }

    fn listen(&mut self, stream: u64, headers: &str) {
        self.http_read(
            stream,
            &format!("GET /mcp HTTP/1.1\r\nAccept: text/event-stream\r\n{headers}\r\n"),
        );
        self.write(stream, EVENTS);
    }

    fn event(&mut self, stream: u64, data: &str) {
        self.write(stream, format!("data: {data}\n\n"));
    }

    /// On a stream from before the trace.
    fn chunk(&mut self, stream: u64, data: &str) {
        self.write(stream, format!("{:x}\r\ndata: {data}\n\n\r\n", data.len() + 8));
    }

    fn post_in_session(&mut self, user: &str, body: &str) {
        self.post_and_accept(
            &format!("/post?sessionId={user}"),
            &format!("X-User-Id: {user}\r\n"),
            body,
        );
    }

    fn line(&mut self, stream: u64, text: &str) {
        match stream {
            STDIN => self.read(stream, format!("{text}\n")),
            _ => self.write(stream, format!("{text}\n")),
        }
    }
}

/// Alice and Bob have streams of the older transport. Their requests are 1 and 2.
fn with_session_streams() -> Transcript {
    let mut wire = Transcript::new();
    for (stream, user) in [(ALICE, "alice"), (BOB, "bob")] {
        wire.listen(stream, &format!("X-User-Id: {user}\r\n"));
        wire.event(stream, &format!("/post?sessionId={user}"));
    }
    wire.take();
    wire
}

#[test]
fn a_question_and_its_answer_belong_to_the_request_that_asked() {
    let mut wire = Transcript::new();
    wire.post(ALICE, "/mcp", &headers_of("alice"), &request(1));
    wire.post(8, "/mcp", &headers_of("alice"), &request(2));
    wire.post(BOB, "/mcp", &headers_of("bob"), &request(1));
    wire.take();
    wire.write(ALICE, EVENTS);
    wire.event(ALICE, QUESTION);
    wire.post_and_accept("/mcp", &headers_of("bob"), &reply(0, "his"));
    wire.post_and_accept("/mcp", &headers_of("alice"), &reply(0, "hers"));
    assert_eq!(wire.take(), ["1 gets why", "3 sends his", "1 sends hers"]);
}

#[test]
fn a_message_stands_as_a_request_if_its_user_has_none() {
    let mut wire = Transcript::new();
    wire.listen(BOB, &headers_of("bob"));
    wire.event(BOB, r#"{"jsonrpc":"2.0","method":"changed"}"#);
    wire.event(BOB, &notification("first"));
    wire.event(BOB, &notification("second"));
    assert_eq!(wire.take(), ["1 is note of bob", "1 gets first", "1 ends Ok", "1 gets second"]);
}

#[test]
fn a_stream_is_of_the_user_whom_its_sessions_arguments_name() {
    let mut wire = Transcript::new();
    let call = request(1).replace("{}", r#"{"arguments":{"userId":"alice"}}"#);
    wire.post(9, "/mcp", "Mcp-Session-Id: one\r\n", &call);
    for (stream, session) in [(ALICE, "one"), (BOB, "other")] {
        wire.listen(stream, &format!("Mcp-Session-Id: {session}\r\n"));
        wire.event(stream, &notification(session));
    }
    assert_eq!(wire.take()[1..], ["1 gets one", "skipped Partial", "someone gets other"]);
}

#[test]
fn a_resumed_stream_is_of_whoever_resumes_it() {
    let mut wire = Transcript::new();
    wire.post(9, "/mcp", &headers_of("alice"), &request(7));
    wire.observe(Activity::Closed { stream: 9 });
    wire.post(8, "/mcp", &headers_of("alice"), &request(8));
    wire.post(7, "/mcp", &headers_of("bob"), &request(7));
    wire.take();
    for (stream, user) in [(ALICE, "alice"), (BOB, "bob")] {
        wire.listen(
            stream,
            &format!("X-User-Id: {user}\r\nMcp-Session-Id: of-alice\r\nLast-Event-Id: 1\r\n"),
        );
        wire.event(stream, &reply(7, "hers"));
    }
    assert_eq!(wire.take(), ["1 gets hers", "3 gets hers"]);
}

#[test]
fn an_error_page_and_each_event_of_a_route_are_output() {
    let mut wire = Transcript::new();
    wire.post(9, "/mcp", &headers_of("alice"), &request(1));
    wire.write(9, "HTTP/1.1 500 Oops\r\nContent-Length: 5\r\n\r\nstack");
    wire.listen(BOB, "X-User-Id: bob\r\n");
    for text in ["first", "second"] {
        wire.event(BOB, text);
    }
    assert_eq!(
        wire.take()[1..],
        [
            "1 gets stack",
            "1 ends Error",
            "2 is GET /mcp of bob",
            "2 ends Ok first",
            "2 gets second"
        ]
    );
}

#[test]
fn a_reply_on_another_sessions_stream_is_a_stray_before_and_after_its_own_copy() {
    for order in [[ALICE, BOB], [BOB, ALICE]] {
        let mut wire = with_session_streams();
        wire.post_in_session("bob", &request(1));
        wire.event(BOB, &reply(1, "his"));
        wire.post_in_session("alice", &request(1));
        for stream in order {
            wire.event(stream, &reply(1, "hers"));
        }
        assert!(wire.take().contains(&"3 gets the reply of 4".into()));
    }
}

#[test]
fn replies_to_all_are_strays_when_all_wait_under_one_id() {
    let mut wire = with_session_streams();
    for user in ["alice", "bob"] {
        wire.post_in_session(user, &request(1));
    }
    for result in ["hers", "his"] {
        for stream in [ALICE, BOB] {
            wire.event(stream, &reply(1, result));
        }
    }
    assert_eq!(wire.take()[4..], ["3 gets the reply of 4", "4 gets the reply of 3"]);
}

#[test]
fn a_late_or_repeated_reply_is_no_stray_though_another_user_waits_under_its_id() {
    let mut wire = with_session_streams();
    let cancel = r#"{"jsonrpc":"2.0","method":"notifications/cancelled","params":{"requestId":1}}"#;
    for body in [&request(1), cancel, &request(2)] {
        wire.post_in_session("alice", body);
    }
    for id in [1, 2] {
        wire.post_in_session("bob", &request(id));
    }
    wire.take();
    for text in [reply(1, "late"), reply(2, "twice"), reply(2, "twice")] {
        wire.event(ALICE, &text);
    }
    assert_eq!(wire.take(), ["3 gets late", "4 ends Ok twice", "4 gets twice"]);
}

#[test]
fn an_equal_reply_is_a_stray_if_it_is_written_for_another_users_request() {
    let mut wire = with_session_streams();
    for (seq, user) in [(3, "bob"), (4, "alice")] {
        wire.post_in_session(user, &request(1));
        wire.context = Some(seq);
        wire.event(BOB, &reply(1, "done"));
    }
    assert_eq!(wire.take()[3..], ["3 gets the reply of 4"]);
}

#[test]
fn one_stream_from_before_the_trace_with_the_replies_of_two_sessions_has_a_stray() {
    let mut wire = Transcript::new();
    for (seq, user) in [(1, "alice"), (2, "bob")] {
        wire.post_in_session(user, &request(1));
        wire.context = Some(seq);
        wire.chunk(ALICE, &reply(1, user));
    }
    assert_eq!(wire.take()[1..], ["1 ends Ok alice", "2 is work of bob", "1 gets the reply of 2"]);
}

#[test]
fn behind_a_gateway_only_a_sure_receiver_counts() {
    let mut wire = Transcript::new();
    let call = |id, user: &str| {
        let params =
            format!(r#"{{"arguments":{{"userId":"{user}"}},"_meta":{{"progressToken":{id}}}}}"#);
        request(id).replace("{}", &params)
    };
    wire.line(STDIN, &call(1, "alice"));
    wire.line(STDOUT, &notification("alone"));
    wire.line(STDIN, &call(2, "bob"));
    wire.line(STDOUT, r#"{"jsonrpc":"2.0","method":"progress","params":{"progressToken":1}}"#);
    wire.line(STDOUT, &notification("either"));
    wire.line(STDOUT, &reply(1, "done"));
    wire.line(STDOUT, QUESTION);
    wire.line(STDIN, &reply(0, "because"));
    let mut lines = wire.take();
    lines.retain(|line| line.contains("gets") || line.contains("sends"));
    assert_eq!(
        lines,
        [
            "1 gets alone",
            "1 gets {progressToken:1}",
            "someone gets either",
            "2 gets why",
            "2 sends because"
        ]
    );
}
