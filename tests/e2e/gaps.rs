//! A leak is found at each limit, or the trace has a gap and does not pass. No other trace has one.

use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, bearer_jwt},
    host::{Host, get},
    load::Load,
    server::Server,
    skillspy::{Recorder, Recording, items},
};
use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

const LIMITS: &str = "promises/limits.mjs";

/// Of the gaps that can hide a leak.
pub fn codes(report: &Value) -> Vec<&str> {
    let hiding = items(&report["coverage"], "gaps").iter().filter(|gap| gap["hides_leaks"] == true);
    hiding.map(|gap| gap["code"].as_str().unwrap()).collect()
}

fn status(recording: &Recording, flags: &[&str]) -> i32 {
    recording
        .report_command(&["--fail-on", "high"])
        .args(flags)
        .output()
        .unwrap()
        .status
        .code()
        .unwrap()
}

fn values(count: usize) -> Vec<String> {
    (0..count).map(|_| format!("note-{:016x}", fastrand::u64(..))).collect()
}

/// Traces a visit of two users, and then `work`.
fn trace(work: impl FnOnce(&Server, [&mut Client; 2])) -> Recording {
    let server = Server::start("24", LIMITS, &[]);
    let recorder = Recorder::start(server.pid(), &[]);
    work(&server, ["alice", "bob"].map(|name| server.client(name)).each_mut());
    recorder.stop()
}

fn assert_leak_at(recording: &Recording, state: &str) {
    let is_found =
        items(&recording.json(), "findings").iter().any(|finding| finding["state"] == state);
    assert!(is_found && status(recording, &[]) == 1, "{}", recording.report("text"));
}

fn assert_gaps(recording: &Recording, expected: &[&str]) {
    let report = recording.json();
    let is_quiet = report["verdict"]["text"].as_str().unwrap().contains("No leak seen");
    assert_eq!(
        (codes(&report), is_quiet, status(recording, &[])),
        (expected.to_vec(), expected.is_empty(), if expected.is_empty() { 0 } else { 3 }),
        "{}",
        report["coverage"]
    );
}

#[test]
fn a_value_at_the_end_of_large_messages_is_found() {
    let recording = trace(|_, [alice, bob]| {
        for _ in 0..4 {
            let values = values(2000);
            alice.call("save", json!({ "values": values }));
            thread::sleep(Duration::from_millis(150));
            assert_eq!(bob.call("list", json!({ "filler": 40_000 }))[40_000]["kept"], values[1999]);
        }
    });
    assert_leak_at(&recording, "kept");
}

#[test]
fn a_value_that_many_others_have_followed_is_found() {
    let recording = trace(|server, [alice, bob]| {
        let (note, mut carol) = (values(1).remove(0), server.client("carol"));
        alice.call("put", json!({ "key": "a", "value": note }));
        thread::sleep(Duration::from_millis(500));
        (0..100).for_each(|_| drop(carol.call("echo", json!({ "unused": values(500) }))));
        assert_eq!(bob.call("get", json!({ "key": "a" })), note);
    });
    assert_leak_at(&recording, "store");
}

#[test]
fn a_busy_trace_passes() {
    let recording = trace(|server, _| {
        let load = Load::saturating(server, "echo");
        thread::sleep(Duration::from_secs(4));
        load.stop();
    });
    assert_gaps(&recording, &[]);
}

#[test]
fn an_exec_ends_the_trace_with_a_gap_that_a_team_can_accept() {
    let server = Server::start("24", LIMITS, &[]);
    let recorder = Recorder::start(server.pid(), &[]);
    ["alice", "bob"].map(|name| server.client(name))[0].call("replace", json!({}));
    let recording = recorder.wait();
    assert_gaps(&recording, &["exec"]);
    let refusal = recording.report_command(&["--fail-on", "high"]).output().unwrap().stderr;
    assert!(
        ["Attach again", "accept_gaps"]
            .iter()
            .all(|part| String::from_utf8_lossy(&refusal).contains(part))
    );

    let config = recording.folder().join("skillspy.toml");
    for (codes, expected) in [("'exec'", 0), ("'http2'", 3), ("'exce'", 2)] {
        fs::write(&config, format!("accept_gaps = [{codes}]")).unwrap();
        assert_eq!(
            status(&recording, &["--config", config.to_str().unwrap()]),
            expected,
            "{codes}"
        );
    }
}

#[test]
fn the_agent_attaches_again_after_an_exec() {
    let host = Host::start();
    let (server, agent) = (host.server(LIMITS, &[]), host.agent(&["--command", "limits"]));
    agent.await_lines("tracing process", 1);
    server.client("alice").call("replace", json!({}));
    agent.await_lines("tracing process", 2);
}

#[test]
fn a_recording_that_was_cut_off_does_not_pass() {
    let whole = trace(|_, _| {});
    assert_gaps(&whole, &[]);
    let events = whole.decompressed();
    assert_gaps(
        &Recording::of(&events[..events.rfind(r#"{"event":"end""#).unwrap()]),
        &["cut-recording"],
    );
}

#[test]
fn a_plain_exit_is_no_gap() {
    let server = Server::start("24", LIMITS, &[]);
    let recorder = Recorder::start(server.pid(), &[]);
    ["alice", "bob"].map(|name| server.client(name))[0].call("quit", json!({}));
    assert_gaps(&recorder.wait(), &[]);
}

#[test]
fn a_websocket_is_no_gap_and_is_read_only_if_it_carries_mcp() {
    let ping = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;
    for (text, reply, pings) in
        [("hi", "hello", 0), (ping, r#"{"jsonrpc":"2.0","id":1,"result":{}}"#, 1)]
    {
        let recording = trace(|server, _| {
            let mut socket = TcpStream::connect(("127.0.0.1", server.port)).unwrap();
            let upgrade = format!(
                "GET /chat HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nX-Reply: {reply}\r\n\r\n"
            );
            let frame = [&[0x81, 0x80 | text.len() as u8, 0, 0, 0, 0], text.as_bytes()].concat();
            for message in [upgrade.as_bytes(), &frame, b"\x82\x82\0\0\0\0\0\0"] {
                socket.write_all(message).unwrap();
                assert!(socket.read(&mut [0; 256]).unwrap() > 0);
            }
        });
        assert_gaps(&recording, &[]);
        let is_ping = |request: &&Value| request["method"] == "ping" && request["outcome"] == "ok";
        assert_eq!(items(&recording.json(), "requests").iter().filter(is_ping).count(), pings);
    }
}

#[test]
fn requests_that_a_worker_serves_are_a_gap() {
    let recording = trace(|_, [alice, _]| {
        get(alice.call("serve_in_worker", json!({})).as_u64().unwrap() as u16, "/");
    });
    assert_gaps(&recording, &["worker-requests"]);
}

#[test]
fn one_subject_from_two_issuers_is_two_users() {
    let recording = trace(|server, _| {
        let [mut north, mut south] = ["https://north.test", "https://south.test/"].map(|issuer| {
            let token = bearer_jwt(&json!({ "iss": issuer, "sub": "1" }));
            Client::connect(server.port, &[("Authorization", &token)]).initialized()
        });
        for note in values(4) {
            north.call("save", json!({ "values": [note] }));
            thread::sleep(Duration::from_millis(150));
            assert_eq!(south.call("list", json!({ "filler": 0 }))[0]["kept"], note);
        }
    });
    assert_leak_at(&recording, "kept");
    assert_eq!(recording.json()["findings"][0]["users"], json!(["1", "1@south.test"]));
}
