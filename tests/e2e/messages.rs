//! Every kind of MCP message is a user's input or output.

use crate::{faults::alarms, gaps::codes};
use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, tool_call},
    server::Server,
    skillspy::{Recorder, items},
};
use std::{
    collections::BTreeSet,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

/// Long enough for the polls to see each note in its variable.
const PAUSE: Duration = Duration::from_millis(500);

/// Returns the report, and what the clients say of Bob's reading.
fn save_and_read(environment: &[(&str, &str)]) -> (Value, Value) {
    let server = Server::start("24", "wire/messages.mjs", environment);
    let mut callers = server.with_helper("wire/messages-callers.mjs", &[]);
    let recorder = Recorder::start(server.pid(), &[]);
    let [.., truth] = [["bob", "save"], ["alice", "save"], ["bob", "read"]].map(|step| {
        thread::sleep(PAUSE);
        callers.write_stdin(format!("{}\n", json!(step)).as_bytes());
        callers.read_stdout()
    });
    (recorder.stop().json(), truth)
}

#[test]
fn a_leak_through_each_kind_of_message_is_found_at_its_variable() {
    let (report, truth) = save_and_read(&[]);
    assert_eq!(truth["leaked"], truth["ways"]);
    let planted: BTreeSet<_> = items(&truth, "leaked").iter().map(Value::as_str).collect();
    let found: BTreeSet<_> = alarms(&report).map(|finding| finding["state"].as_str()).collect();
    assert_eq!((found, planted.len()), (planted, 20));
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn users_who_get_their_own_notes_in_each_kind_of_message_raise_nothing() {
    let (report, truth) = save_and_read(&[("CORRECT", "1")]);
    assert_eq!((&truth["leaked"], &report["findings"]), (&json!([]), &json!([])));
    assert_eq!(codes(&report), [""; 0]);
}

/// A stream of the older transport, which gives the data of its events.
fn listen(port: u16, user: &str) -> impl Iterator<Item = String> + use<> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    let head = format!("GET /mcp HTTP/1.1\r\nHost: localhost\r\nX-User-Id: {user}\r\n\r\n");
    stream.write_all(head.as_bytes()).unwrap();
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    lines.filter_map(|line| Some(line.strip_prefix("data: ")?.to_owned()))
}

fn one_transport(is_attached_first: bool) {
    let server = Server::start("24", "wire/one-transport.mjs", &[]);
    let attach = || Recorder::start(server.pid(), &["--budget", "100"]);
    let early = is_attached_first.then(attach);
    let mut users = ["alice", "bob"].map(|user| {
        let mut events = listen(server.port, user);
        let mut client = Client::connect(server.port, &[("X-User-Id", user)]);
        client.path = events.next().unwrap();
        (client, events)
    });
    let recorder = early.unwrap_or_else(attach);
    for (id, caller) in [(1, 1), (1, 0), (2, 1), (2, 0)] {
        users[caller].0.post(&tool_call(id, "any", json!({})).to_string());
        let to_bob: Value = serde_json::from_str(&users[1].1.next().unwrap()).unwrap();
        assert_eq!(to_bob["id"], id);
    }
    let report = recorder.stop().json();
    let found: Vec<_> = alarms(&report).map(|finding| &finding["rule"]).collect();
    assert_eq!(found, ["SPY-ROUTE-001"], "{report}");
}

#[test]
fn one_transport_for_all_clients_is_a_wrong_connection() {
    one_transport(true);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn one_transport_is_also_found_on_streams_from_before_attach() {
    one_transport(false);
}
