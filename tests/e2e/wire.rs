//! Requests and replies, however their bytes travel.

use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, tool_call},
    server::Server,
    skillspy::{Recorder, items},
};
use std::thread;

fn request<'a>(report: &'a Value, id: &str) -> &'a Value {
    let found = items(report, "requests").iter().find(|request| request["rpc_id"] == id);
    found.unwrap_or_else(|| panic!("request {id} is missing"))
}

fn echo(id: &str, text: &str) -> String {
    tool_call(id, "echo", json!({ "text": text })).to_string()
}

fn took_ms(request: &Value) -> u64 {
    (request["end_ns"].as_u64().unwrap() - request["start_ns"].as_u64().unwrap()) / 1_000_000
}

fn send_every_framing(client: &mut Client) {
    client.post(&echo("plain", "é😀"));
    client.post(&echo("largest", &"x".repeat((4 << 20) - 200)));

    client.encode(&echo("split", "é😀")).as_bytes().chunks(7).for_each(|piece| client.write(piece));
    client.response();

    let chunks = echo("chunked", "text").into_bytes();
    client.write(client.head("POST", "Transfer-Encoding: chunked").as_bytes());
    for chunk in chunks.chunks(16).chain([&[][..]]) {
        client.write(&[format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    client.response();

    client.write(
        (client.encode(&echo("first", "a")) + &client.encode(&echo("second", "b"))).as_bytes(),
    );
    client.response();
    client.response();
}

fn every_framing_over_http(node: &str) {
    for replies in ["json", "events"] {
        let server = Server::start(node, "basic.mjs", &[("REPLIES", replies)]);
        let (mut alice, mut slow) = (server.client("alice"), server.client("slow"));
        let recorder = Recorder::start(server.pid(), &[]);
        slow.write(
            slow.encode(&tool_call("slow", "large", json!({ "bytes": 12 << 20 })).to_string())
                .as_bytes(),
        );
        slow.await_response();
        send_every_framing(&mut alice);
        alice.post(
            &json!([tool_call("note", "note", json!({})), tool_call("fail", "fail", json!({}))])
                .to_string(),
        );
        alice.post(r#"{"jsonrpc":"2.0","id":"unknown","method":"no/such"}"#);
        slow.response();
        let report = recorder.stop().json();

        for id in ["plain", "largest", "split", "chunked", "first", "second"] {
            let found = request(&report, id);
            let seen = json!([
                found["user"],
                found["method"],
                found["tool"],
                found["outcome"],
                found["random_calls"]
            ]);
            assert_eq!(seen, json!(["alice", "tools/call", "echo", "ok", 0]), "{replies} {id}");
        }
        let outcomes =
            ["slow", "note", "fail", "unknown"].map(|id| request(&report, id)["outcome"].clone());
        assert_eq!(outcomes, ["ok", "ok", "tool_error", "error"]);
        assert!(
            request(&report, "note")["random_calls"].is_null(),
            "a batch's members share one parse"
        );
        assert_eq!(
            (items(&report, "requests").len(), &report["coverage"]["lost_events"]),
            (10, &json!(0))
        );
    }
}
on_each_node!(every_framing_over_http, long);

#[test]
fn clients_with_the_same_ids_get_their_own_replies() {
    let server = Server::start("24", "basic.mjs", &[("TRANSPORT", "stateless")]);
    let recorder = Recorder::start(server.pid(), &[]);
    let (mut slow, mut quick) = (server.client("slow"), server.client("quick"));
    let waiting = slow.encode(&tool_call(7, "wait", json!({ "ms": 1500 })).to_string());
    slow.write(waiting.as_bytes());
    slow.await_response();
    quick.post(&tool_call(7, "fail", json!({})).to_string());
    slow.response();
    let report = recorder.stop().json();

    let [.., slow, quick] = items(&report, "requests") else { panic!("too few requests") };
    assert_eq!(
        json!([slow["user"], slow["outcome"], quick["user"], quick["outcome"]]),
        json!(["slow", "ok", "quick", "tool_error"])
    );
    assert!(took_ms(slow) >= 1499 && quick["end_ns"].as_u64() < slow["end_ns"].as_u64());
    assert_eq!(
        (&slow["interleaved_with"], &quick["interleaved_with"]),
        (&json!([quick["seq"]]), &json!([slow["seq"]]))
    );
    assert_eq!(items(&report, "requests")[0]["interleaved_with"], json!([]));
}

#[test]
fn identical_concurrent_requests_keep_their_own_calls() {
    let server = Server::start("22", "basic.mjs", &[("TRANSPORT", "stateless")]);
    // The default budget follows only a sample of a burst that saturates the server for half a second.
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    thread::scope(|scope| {
        for user in ["a", "b", "c", "d", "e", "f"] {
            let mut client = Client::connect(server.port, &[("X-User-Id", user)]);
            scope.spawn(move || {
                (0..30)
                    .for_each(|_| drop(client.post(&tool_call(1, "note", json!({})).to_string())))
            });
        }
    });
    let report = recorder.stop().json();
    assert_eq!(
        items(&report, "requests").iter().filter(|request| request["random_calls"] == 1).count(),
        180,
        "{}",
        report["coverage"]
    );
}

fn every_framing_over_stdio(node: &str) {
    let mut server = Server::start(node, "basic.mjs", &[("TRANSPORT", "stdio")]);
    let recorder = Recorder::start(server.pid(), &[]);
    let cancel = json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": "given-up" } });
    let lines = [
        tool_call("given-up", "wait", json!({ "ms": 60_000 })).to_string(),
        echo("crlf", "é😀") + "\r",
        "not JSON".into(),
        echo("large", &"x".repeat(4 << 20)),
        cancel.to_string(),
    ];
    server.write_stdin((lines.join("\n") + "\n").as_bytes());
    (echo("split", "é😀") + "\n").as_bytes().chunks(5).for_each(|piece| server.write_stdin(piece));
    (0..3).for_each(|_| drop(server.read_stdout()));
    let report = recorder.stop().json();

    for id in ["crlf", "large", "split"] {
        let found = request(&report, id);
        assert_eq!(
            json!([found["transport"], found["outcome"], found["random_calls"]]),
            json!(["stdio", "ok", 0]),
            "{id}"
        );
    }
    assert_eq!(request(&report, "given-up")["outcome"], "cancelled");
    assert_eq!(report["coverage"]["skipped"], json!({ "not_mcp": 1 }));
}
on_each_node!(every_framing_over_stdio);

#[test]
fn bad_traffic_is_counted_and_stops_nothing() {
    let server = Server::start("20", "basic.mjs", &[]);
    let recorder = Recorder::start(server.pid(), &[]);
    let mut health = Client::connect(server.port, &[]);
    health.write(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n");
    health.response();
    assert_eq!(server.client("broken").post(r#"{"jsonrpc":"2.0","id":"#).status, 400);
    let mut binary = Client::connect(server.port, &[]);
    binary.write(&[0x16, 3, 1, 0, 0xff, 0]);
    binary.await_response();
    let mut greedy = server.client("greedy");
    greedy.write(greedy.encode(&echo("huge", &"x".repeat(5 << 20))).as_bytes());
    greedy.await_response();
    drop(greedy);
    let mut leaving = server.client("leaving");
    leaving.write(
        leaving.encode(&tool_call("left", "wait", json!({ "ms": 60_000 })).to_string()).as_bytes(),
    );
    leaving.await_response();
    drop(leaving);
    let mut alice = server.client("alice");
    alice.call("wait", json!({ "ms": 700 }));
    alice.post(&echo("after", "text"));
    alice.set_header("Mcp-Session-Id", "never-issued");
    alice.post(&echo("refused", "text"));
    let report = recorder.stop().json();

    assert_eq!(report["coverage"]["skipped"], json!({ "malformed": 2, "too_large": 1 }));
    assert_eq!(report["requests"][0]["method"], "GET /health");
    assert!(
        report["coverage"]["blind_spots"].to_string().contains("2 messages skipped: malformed")
    );
    assert_eq!(
        ["left", "after", "refused"].map(|id| request(&report, id)["outcome"].clone()),
        ["disconnected", "ok", "error"]
    );
}
