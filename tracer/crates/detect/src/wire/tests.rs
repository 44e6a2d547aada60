//! The whole of `wire`, from bytes to requests with users and outcomes.

use super::{Seen, Wire, users::Users};
use proptest::prelude::*;
use skillspy_event::{Outcome, Request, fingerprint::Fingerprinter};
use skillspy_observation::Activity;
use skillspy_testing::{pieces, seeded};

struct Harness {
    wire: Wire,
    requests: Vec<Request>,
    outcomes: Vec<(u64, Outcome)>,
}

fn post(target: &str, headers: &[&str], arguments: &str) -> String {
    let body = format!(
        r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"t","arguments":{arguments}}}}}"#
    );
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    format!("POST {target} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len())
}

const REPLY: &str = r#"{"jsonrpc":"2.0","id":1,"result":{}}"#;

impl Harness {
    fn new(sources: &[&str]) -> Self {
        let sources = sources.iter().map(|source| source.parse().unwrap()).collect();
        let wire = Wire::new(Users::new(sources, Fingerprinter::new().unwrap()));
        Self { wire, requests: Vec::new(), outcomes: Vec::new() }
    }

    fn observe(&mut self, activity: Activity) {
        self.wire.observe(activity, 0, None, &mut |seen| match seen {
            Seen::Arrived { requests, .. } => self.requests.extend(requests),
            Seen::Answered(answer) => self.outcomes.push((answer.request, answer.outcome)),
            _ => {}
        });
    }

    fn read(&mut self, stream: u64, text: &str) {
        self.observe(Activity::HttpRead { stream, bytes: text.as_bytes() });
    }

    fn write(&mut self, stream: u64, text: &str) {
        self.observe(Activity::Write { stream, fd: 9, bytes: text.as_bytes() });
    }

    fn user_at(&mut self, target: &str, headers: &[&str], arguments: &str) -> String {
        self.read(1, &post(target, headers, arguments));
        self.requests.last().unwrap().caller.user.to_string()
    }

    fn user(&mut self, headers: &[&str]) -> String {
        self.user_at("/", headers, "{}")
    }
}

#[test]
fn all_credentials_count_together_and_per_request_ones_do_not() {
    let mut wire = Harness::new(&[]);
    let first = wire.user(&["Authorization: Bearer shared", "X-Tenant: a", "Idempotency-Key: 1"]);
    assert_eq!(
        first,
        wire.user(&["x-tenant: a", "Authorization: Bearer shared", "Idempotency-Key: 2"])
    );
    assert_ne!(first, wire.user(&["Authorization: Bearer shared", "X-Tenant: b"]));
    assert_ne!(wire.user_at("/?apiKey=1", &[], "{}"), wire.user_at("/?apiKey=2", &[], "{}"));
    assert_eq!(
        first,
        wire.user_at(
            "/",
            &["Authorization: Bearer shared", "X-Tenant: a"],
            r#"{"userId":"target"}"#
        )
    );
    assert_eq!(wire.user_at("/", &[], r#"{"user_id":42}"#), "42");
    assert_eq!(wire.user(&[]), "conn-1");
}

#[test]
fn a_credential_that_never_repeats_stops_naming_users() {
    let mut wire = Harness::new(&[]);
    let users: Vec<String> =
        (0..8).map(|n| wire.user(&["X-Api-Key: a", &format!("X-Request-Token: {n}")])).collect();
    assert_eq!(users[6], users[7]);
}

#[test]
fn a_session_supplies_the_fields_that_a_request_lacks() {
    let mut wire = Harness::new(&[]);
    let founder = wire.user(&["Authorization: Bearer shared", "X-Tenant: a"]);
    wire.write(1, "HTTP/1.1 200 OK\r\nMcp-Session-Id: s\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(founder, wire.user(&["Mcp-Session-Id: s", "Authorization: Bearer shared"]));
    assert_ne!(founder, wire.user(&["Mcp-Session-Id: s", "X-Tenant: b"]));
}

#[test]
fn a_new_token_is_a_refresh_until_the_old_one_returns() {
    let mut wire = Harness::new(&[]);
    let other = wire.user(&["Authorization: Bearer other"]);
    let mut on_session =
        |token: &str| wire.user(&["Mcp-Session-Id: s", &format!("Authorization: Bearer {token}")]);
    let holder = on_session("old");
    assert_eq!(
        [on_session("new"), on_session("other"), on_session("old")],
        [&*holder, &other, &holder]
    );
    assert_ne!(on_session("new"), holder);
}

#[test]
fn a_chosen_field_is_shown_unless_it_may_be_secret() {
    let mut wire = Harness::new(&["arg:who.name", "path:1", "HEADER:X-Api-Key"]);
    assert_eq!(wire.user_at("/", &[], r#"{"who":{"name":"ann"}}"#), "ann");
    assert_eq!(wire.user_at("/t/acme/mcp", &[], "{}"), "acme");
    assert!(wire.user_at("/t/fc-81f3a9c07d2b44e1/mcp", &[], "{}").starts_with("cred-"));
    assert!(wire.user(&["X-Api-Key: short"]).starts_with("cred-"));
}

#[test]
fn a_reply_on_a_session_stream_finds_its_post() {
    let mut wire = Harness::new(&[]);
    wire.read(1, "GET /sse HTTP/1.1\r\nAccept: text/event-stream\r\n\r\n");
    wire.write(
        1,
        "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: /post?sessionId=s\n\n",
    );
    wire.read(2, &post("/post?sessionId=s", &[], "{}"));
    wire.write(2, "HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n");
    wire.write(1, &format!("data: {REPLY}\n\n"));
    assert_eq!(wire.outcomes, [(1, Outcome::Ok), (2, Outcome::Ok)]);
}

#[test]
fn streams_from_before_the_probes_are_told_apart_by_their_replies() {
    let mut wire = Harness::new(&[]);
    let mut call = |session: &str, stream: u64, outcome: &str| {
        wire.read(9, &post(&format!("/post?sessionId={session}"), &[], "{}"));
        wire.write(9, "HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n");
        let event = format!("data: {}\n\n", REPLY.replace("result", outcome));
        (stream > 0).then(|| wire.write(stream, &format!("{:x}\r\n{event}\r\n", event.len())));
    };
    call("a", 1, "result");
    call("a", 1, "result");
    call("a", 0, "");
    call("b", 2, "error");
    assert_eq!(wire.outcomes, [(1, Outcome::Ok), (2, Outcome::Ok), (4, Outcome::Error)]);
}

#[test]
fn a_route_shows_only_the_words_of_the_source() {
    let mut wire = Harness::new(&[]);
    wire.wire.learn_routes("/users/:name/orders\nalice\n/hook/a1b2c3");
    wire.read(1, "GET /users/alice/orders?key=k HTTP/1.1\r\n\r\nGET /hook/a1b2c3 HTTP/1.1\r\n\r\n");
    assert_eq!(
        [0, 1].map(|index| &*wire.requests[index].method),
        ["GET /users/*/orders", "GET /hook/*"]
    );
}

#[test]
fn after_a_gap_outcomes_are_unknown_and_no_reply_is_mispaired() {
    let mut wire = Harness::new(&[]);
    wire.read(1, &post("/", &[], "{}"));
    wire.observe(Activity::Gap);
    wire.write(1, &format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{REPLY}", REPLY.len()));
    assert_eq!(wire.outcomes, [(1, Outcome::Unknown)]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn every_request_ends_once_whatever_is_damaged(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
        cuts in prop::collection::vec(any::<usize>(), 0..8),
    ) {
        let mut request = post("/?a=%ff", &["Authorization: Bearer a.e30.c", "Cookie: sid=1"], "{}").into_bytes();
        let mut response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{REPLY}", REPLY.len()).into_bytes();
        for (index, (at, byte)) in damage.iter().enumerate() {
            *at.get_mut(if index % 2 == 0 { &mut response } else { &mut request }) = *byte;
        }
        let mut wire = Harness::new(&["jwt:sub+path:0"]);
        pieces(&request, &cuts).into_iter().for_each(|bytes| wire.observe(Activity::HttpRead { stream: 1, bytes }));
        pieces(&response, &cuts).into_iter().for_each(|bytes| wire.observe(Activity::Write { stream: 1, fd: 9, bytes }));
        wire.observe(Activity::Closed { stream: 1 });
        prop_assert_eq!(wire.outcomes.len(), wire.requests.len());
        prop_assert!(!damage.is_empty() || wire.outcomes == [(1, Outcome::Ok)]);
    }
}
