//! HTTP/2, from the probes' steps to requests and upstream calls.

use crate::wire::transcript::{Transcript, notification, reply, request};
use proptest::prelude::*;
use skillspy_observation::{
    Activity,
    Http2Step::{self, *},
};
use skillspy_testing::{pieces, seeded};

const SESSION: u64 = 1000;
const OK: &str = ":status\x00200\0\0content-type\0application/json";
const SEARCH: &str = ":method\0POST\0\0:authority\0api.test\0\x01:path\0/find?q=1";

impl Transcript {
    fn step(&mut self, step: Http2Step, object: u64, id: u32, bytes: impl AsRef<[u8]>) {
        self.observe(Activity::Http2 { step, object, id, bytes: bytes.as_ref() });
    }

    /// A stream's object is its id.
    fn accept(&mut self, id: u32, fields: &[&str]) {
        self.step(Accepted, id.into(), id, "");
        self.read_head(id, &[&[":method\0POST", ":path\0/mcp"], fields].concat());
    }

    fn read_head(&mut self, id: u32, fields: &[&str]) {
        fields.iter().for_each(|field| self.step(FieldRead, SESSION, id, field));
        self.step(HeadRead, SESSION, id, "");
    }

    fn read_body(&mut self, id: u32, body: &str) {
        self.step(DataRead, SESSION, id, body);
        self.step(EndRead, SESSION, id, "");
    }

    fn respond(&mut self, id: u32, body: &str) {
        self.step(FieldsSent, SESSION, 0, OK);
        self.step(HeadSent, SESSION, id, "");
        self.step(DataSent, id.into(), 0, body);
        self.step(EndSent, id.into(), 0, "");
    }

    fn call_upstream(&mut self, id: u32, last: Http2Step) {
        self.step(FieldsSent, SESSION, 0, SEARCH);
        self.step(last, SESSION, 0, "");
        self.step(Opened, id.into(), id, "");
    }
}

#[test]
fn streams_of_one_session_keep_their_users_and_their_replies() {
    let mut wire = Transcript::new();
    wire.accept(101, &["x-user-id\0alice"]);
    wire.accept(103, &["x-user-id\0b", "ob"]);
    wire.read_body(103, &request(7));
    wire.read_body(101, &request(7));
    wire.respond(101, &reply(7, "hers"));
    wire.step(Reset, SESSION, 103, "");
    assert_eq!(
        wire.take(),
        ["1 is work of bob", "2 is work of alice", "2 ends Ok hers", "1 ends Disconnected"]
    );
}

#[test]
fn a_response_may_come_before_the_body_is_read() {
    let mut wire = Transcript::new();
    wire.accept(1, &["x-user-id\0alice"]);
    wire.respond(1, &reply(7, "early"));
    wire.read_body(1, &request(7));
    assert_eq!(wire.take(), ["1 is work of alice", "1 ends Ok early"]);
}

#[test]
fn a_new_session_at_an_old_address_is_another_connection() {
    let mut wire = Transcript::new();
    for id in [1, 3, 1] {
        wire.accept(id, &[]);
        wire.read_body(id, &request(7));
    }
    let users = ["1 is work of conn-1", "2 is work of conn-1", "1 ends Disconnected"];
    assert_eq!(wire.take(), [&users[..], &["3 is work of conn-2"]].concat());
}

#[test]
fn a_head_that_is_slow_to_start_takes_no_field_of_another_session() {
    let mut wire = Transcript::new();
    wire.step(Accepted, 5, 1, "");
    wire.step(Accepted, 6, 1, "");
    for (session, user) in [(2000, "x-user-id\0bob"), (SESSION, "x-user-id\0alice")] {
        for field in [":method\0POST", ":path\0/mcp", user] {
            wire.step(FieldRead, session, 1, field);
        }
        wire.step(HeadRead, session, 1, "");
        wire.step(DataRead, session, 1, request(7));
        wire.step(EndRead, session, 1, "");
    }
    wire.observe(Activity::Closed { stream: 6 });
    assert_eq!(wire.take(), ["1 is work of bob", "2 is work of alice", "1 ends Disconnected"]);
}

#[test]
fn a_head_that_is_not_whole_names_no_user() {
    let mut wire = Transcript::new();
    wire.accept(1, &["x-user-id\0alice", &format!("x-tenant\0{}", "x".repeat(200_000))]);
    wire.read_body(1, &request(7));
    assert_eq!(wire.take(), ["skipped TooLarge"]);

    wire.step(Accepted, 3, 3, "");
    wire.step(FieldRead, SESSION, 3, ":method\0POST");
    wire.observe(Activity::Gap);
    wire.read_head(3, &["x-user-id\0alice"]);
    wire.step(EndRead, SESSION, 3, "");
    wire.accept(5, &["x-user-id\0bob"]);
    wire.read_body(5, &request(7));
    assert_eq!(wire.take(), ["skipped Partial", "1 is work of bob"]);
}

#[test]
fn an_upstream_call_is_the_same_traffic_as_over_http_1() {
    let (mut new, mut old) = (Transcript::new(), Transcript::new());
    new.call_upstream(1, HeadSent);
    new.step(DataSent, 1, 0, "words");
    new.step(EndSent, 1, 0, "");
    new.read_head(1, &[":status\x00103"]);
    new.read_head(1, &[":status\x00200"]);
    new.step(DataRead, SESSION, 1, "rows");
    new.read_head(1, &["trailer\0yes"]);
    new.step(EndRead, SESSION, 1, "");
    old.write(9, "POST /find?q=1 HTTP/1.1\r\nHost: api.test\r\nContent-Length: 5\r\n\r\nwords");
    old.read(9, "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nrows");
    let expected =
        ["calls POST api.test/find?q=1 words", "status 200", "fetches rows", "call ends Complete"];
    assert_eq!([new.take(), old.take()], [expected, expected]);
}

#[test]
fn a_call_that_goes_on_after_its_response_has_begun_is_a_gap() {
    let mut wire = Transcript::new();
    wire.call_upstream(1, HeadSent);
    wire.read_head(1, &[":status\x00200"]);
    wire.step(DataSent, 1, 0, "more");
    assert_eq!(wire.take(), ["calls POST api.test/find?q=1", "status 200", "gap unread-upstream"]);
}

#[test]
fn streams_from_before_the_trace_are_read_as_far_as_they_can_be() {
    let mut wire = Transcript::new();
    wire.step(DataRead, SESSION, 1, "rows");
    wire.step(DataSent, 3, 0, format!("data: {}\n\n", notification("news")));
    assert_eq!(wire.take(), ["outside 4 bytes", "skipped Partial", "someone gets news"]);
}

#[test]
fn frames_on_a_socket_are_a_gap() {
    let mut wire = Transcript::new();
    wire.write(9, [0, 0, 1, 1, 4, 0, 0, 0, 1, 0x88]);
    wire.write(8, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    assert_eq!(wire.take(), ["gap http2", "gap unread-upstream"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_split_gives_the_same(cuts in prop::collection::vec(any::<usize>(), 0..12)) {
        let mut wire = Transcript::new();
        wire.accept(1, &["x-user-id\0alice"]);
        let mut in_pieces = |step, object, id, text: &str| {
            pieces(text.as_bytes(), &cuts).into_iter().for_each(|piece| wire.step(step, object, id, piece));
        };
        in_pieces(DataRead, SESSION, 1, &request(7));
        in_pieces(EndRead, SESSION, 1, "");
        in_pieces(FieldsSent, SESSION, 0, ":status\x00200\0\0content-type\0text/event-stream");
        wire.step(HeadSent, SESSION, 1, "");
        let events = format!("data: {}\n\ndata: {}\n\n", notification("é"), reply(7, "done"));
        pieces(events.as_bytes(), &cuts).into_iter().for_each(|piece| wire.step(DataSent, 1, 0, piece));
        prop_assert_eq!(wire.take(), ["1 is work of alice", "1 gets é", "1 ends Ok done"]);
    }

    #[test]
    fn every_request_ends_once_in_any_order_of_steps(
        steps in prop::collection::vec((0..Http2Step::ALL.len() + 2, 0..4u32, 0..5usize), 0..80),
    ) {
        let mut wire = Transcript::new();
        let texts = [":method\0POST", OK, &request(7), &reply(7, ""), "\0\0\u{ff}"];
        for (step, id, text) in steps {
            match Http2Step::ALL.get(step) {
                Some(&step @ (Accepted | Opened | DataSent | EndSent)) => wire.step(step, id.into(), id, texts[text]),
                Some(&step) => wire.step(step, SESSION, id, texts[text]),
                None => wire.accept(id, &[]),
            }
        }
        (0..4).for_each(|stream| wire.observe(Activity::Closed { stream }));
        let lines = wire.take();
        let count = |word| lines.iter().filter(|line| line.starts_with(char::is_numeric) && line.split(' ').nth(1) == Some(word)).count();
        prop_assert_eq!(count("is"), count("ends"));
    }
}
