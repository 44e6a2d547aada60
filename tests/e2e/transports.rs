//! Each revision of MCP, compression, plain routes, and what was open before the probes.

use crate::faults::alarms;
use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, tool_call},
    line_of,
    server::Server,
    skillspy::{Recorder, blind_spots, items, stdout_of},
};

const SHOP: &str = "deployed/shop.mjs";

/// Through `lib/callers.mjs`.
fn call(callers: &mut Server, user: &str, tool: &str, arguments: Value) -> Value {
    callers.write_stdin(format!("{}\n", json!([user, tool, arguments])).as_bytes());
    callers.read_stdout()
}

/// The user, tool or method, outcome and Math.random calls of each request that fits.
fn rows(report: &Value, fits: impl Fn(&Value) -> bool) -> Vec<String> {
    let row = |request: &Value| {
        let operation = if request["tool"].is_null() { "method" } else { "tool" };
        ["user", operation, "outcome", "random_calls"]
            .map(|key| request[key].to_string().replace('"', ""))
            .join(" ")
    };
    items(report, "requests").iter().filter(|request| fits(request)).map(row).collect()
}

fn tool_calls(report: &Value) -> Vec<String> {
    rows(report, |request| request["method"] == "tools/call")
}

fn rules(report: &Value) -> Vec<&str> {
    alarms(report).map(|finding| finding["rule"].as_str().unwrap()).collect()
}

#[test]
fn the_older_transport_with_streams_from_before_and_after_attach() {
    let environment = [("TRANSPORT", "sse"), ("FRONT", "express")];
    let server = Server::start("22", "basic.mjs", &environment);
    let mut callers = server.with_helper("lib/callers.mjs", &environment);
    ["early", "also-early"]
        .iter()
        .for_each(|user| drop(call(&mut callers, user, "note", json!({}))));
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    // Both streams are due the same id, and the later request is answered first.
    callers.write_stdin(format!("{}\n", json!(["early", "wait", { "ms": 500 }])).as_bytes());
    std::thread::sleep(std::time::Duration::from_millis(100));
    call(&mut callers, "also-early", "fail", json!({}));
    callers.read_stdout();
    call(&mut callers, "late", "hot", json!({ "count": 3 }));

    let report = recorder.stop().json();
    let endings: Vec<String> =
        tool_calls(&report).iter().map(|row| row.split_once(' ').unwrap().1.into()).collect();
    assert_eq!(endings, ["wait ok 0", "fail tool_error 0", "hot ok 3"]);
    assert_eq!(
        rows(&report, |request| request["user"] == "late"),
        ["late GET /mcp ok 0", "late initialize ok 0", "late hot ok 3"]
    );
    assert_eq!((&report["findings"], items(&report, "users").len()), (&json!([]), 3));
}

#[test]
fn a_leak_over_the_older_transport_is_found() {
    let environment = [("TRANSPORT", "sse")];
    let server = Server::start("24", SHOP, &environment);
    let (mut callers, recorder) =
        (server.with_helper("lib/callers.mjs", &environment), Recorder::start(server.pid(), &[]));
    for (index, user) in ["alice", "bob", "alice", "bob"].into_iter().enumerate() {
        call(&mut callers, user, "remark", json!({ "text": format!("private remark {index}") }));
        call(&mut callers, user, "wait", json!({ "ms": 200 }));
    }
    let report = recorder.stop().json();
    assert_eq!(
        (rules(&report), &report["findings"][0]["state"]),
        (vec!["SA-SKL-MEM-004"], &json!("remarks"))
    );
}

fn sessionless(client: &mut Client, tool: &str, mut params: Value) -> String {
    params["name"] = tool.into();
    params["_meta"] = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientInfo": { "name": "tests", "version": "1.0.0" },
        "io.modelcontextprotocol/clientCapabilities": {},
    });
    client.next_id += 1;
    [("Mcp-Protocol-Version", "2026-07-28"), ("Mcp-Method", "tools/call"), ("Mcp-Name", tool)]
        .iter()
        .for_each(|(name, value)| client.set_header(name, value));
    json!({ "jsonrpc": "2.0", "id": client.next_id, "method": "tools/call", "params": params })
        .to_string()
}

#[test]
fn the_sessionless_revision_with_retries_and_cancellation() {
    let server = Server::start("24", SHOP, &[("TRANSPORT", "2026"), ("WEAK", "1")]);
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    let connect = |user| Client::connect(server.port, &[("X-User-Id", user)]);
    let (mut leaving, mut expected) = (connect("carol"), vec!["carol wait cancelled 0".to_owned()]);
    let waiting = sessionless(&mut leaving, "wait", json!({ "arguments": { "ms": 60_000 } }));
    leaving.write(leaving.encode(&waiting).as_bytes());
    std::thread::sleep(std::time::Duration::from_millis(300));
    drop(leaving);
    for (index, user) in ["alice", "bob", "alice", "bob"].into_iter().enumerate() {
        let (mut client, arguments) =
            (connect(user), json!({ "address": format!("{index} Planted Street") }));
        let first = sessionless(&mut client, "order", json!({ "arguments": arguments }));
        let state = client.post(&first).message()["result"]["requestState"].clone();
        let retry = sessionless(
            &mut client,
            "order",
            json!({ "arguments": arguments, "requestState": state }),
        );
        assert_eq!(client.post(&retry).returned(), arguments);
        expected.extend([format!("{user} order ok 1"), format!("{user} order ok 0")]);
    }
    let report = recorder.stop().json();
    assert_eq!((tool_calls(&report), rules(&report)), (expected, vec!["SA-SKL-SESS-003"]));
    assert!(items(&report, "requests").iter().all(|request| request["session"].is_null()));
}

#[test]
fn compressed_bodies_are_read_in_both_directions() {
    let server = Server::start(
        "24",
        "basic.mjs",
        &[("FRONT", "express"), ("COMPRESS", "1"), ("REPLIES", "json")],
    );
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    for coding in ["gzip", "deflate", "br"] {
        let mut callers = server.with_helper("lib/callers.mjs", &[("CODING", coding)]);
        assert_eq!(
            call(&mut callers, coding, "note", json!({ "text": "x".repeat(300_000) }))["coding"],
            coding
        );
    }
    let report = recorder.stop().json();
    assert_eq!(tool_calls(&report), ["gzip note ok 1", "deflate note ok 1", "br note ok 1"]);
    assert_eq!(report["coverage"]["skipped"], json!({}));
}

fn log_in_and_shop(is_weak: bool) -> Value {
    let server = Server::start(
        "24",
        SHOP,
        &[("FRONT", "express"), ("WEAK", if is_weak { "1" } else { "" })],
    );
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    let get = |path: &str, headers: &str| {
        let mut browser = Client::connect(server.port, &[]);
        browser
            .write(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n").as_bytes());
        browser.response()
    };
    for user in ["alice", "bob", "carol", "dave"] {
        let (mut browser, form) = (
            Client::connect(server.port, &[]),
            format!("email={user}%40planted.test&password=planted-{user}"),
        );
        let head = format!(
            "Content-Type: application/x-www-form-urlencoded\r\nContent-Length: {}",
            form.len()
        );
        browser.write(
            format!("POST /login HTTP/1.1\r\nHost: localhost\r\n{head}\r\n\r\n{form}").as_bytes(),
        );
        let cookie = browser.response().cookie.unwrap();
        // One of them is also named by a proxy in front.
        let headers =
            [("Cookie", &*cookie), (if user == "dave" { "X-User-Id" } else { "Dnt" }, "dave")];
        let account =
            Client::connect(server.port, &headers).initialized().call("account", json!({}));
        assert_eq!(account["email"], format!("{user}@planted.test"));
        assert!(
            user == "dave"
                || get(
                    &format!("/accounts/planted-{user}?ref=planted"),
                    &format!("Cookie: {cookie}\r\n")
                )
                .body
                .contains(user)
        );
        get("/health", "");
    }
    std::thread::sleep(std::time::Duration::from_millis(500));
    let recording = recorder.stop();
    assert!(!recording.decompressed().contains("planted"));
    recording.json()
}

#[test]
fn plain_routes_are_requests_and_a_login_issues_its_cookie() {
    let report = log_in_and_shop(true);
    let user = report["requests"][0]["user"].as_str().unwrap();
    assert_eq!(
        rows(&report, |request| request["seq"].as_u64() <= Some(5)),
        [
            format!("{user} POST /login ok 1"),
            format!("{user} initialize ok 0"),
            format!("{user} account ok 0"),
            format!("{user} GET /accounts/* ok 0"),
            "(anonymous) GET /health ok 0".into()
        ]
    );
    assert_eq!(
        (rules(&report), &report["findings"][0]["line"]),
        (vec!["SA-SKL-SESS-003"], &json!(line_of(SHOP, "Math.random()")))
    );
    let twin = log_in_and_shop(false);
    assert_eq!(
        (&twin["findings"], &twin["verdict"]["text"]),
        (&json!([]), &json!("No leak seen between 4 users"))
    );
}

#[test]
fn requests_that_were_open_at_attach_are_counted_and_mispair_nothing() {
    let server = Server::start("24", "basic.mjs", &[]);
    let (mut waiting, mut halfway) = (server.client("waiting"), server.client("halfway"));
    waiting
        .write(waiting.encode(&tool_call(1, "wait", json!({ "ms": 4000 })).to_string()).as_bytes());
    waiting.await_response();
    let request = halfway.encode(&tool_call(1, "fail", json!({})).to_string());
    let (start, rest) = request.as_bytes().split_at(request.len() - 20);
    halfway.write(start);
    let recorder = Recorder::start(server.pid(), &[]);
    halfway.write(rest);
    for client in [&mut halfway, &mut waiting] {
        client.response();
        client.call("note", json!({}));
    }
    let recording = recorder.stop();
    assert_eq!(tool_calls(&recording.json()), ["halfway note ok 1", "waiting note ok 1"]);
    assert!(blind_spots(&recording.json()).contains("seen only in part"));
    stdout_of(&mut recording.report_command(&["--fail-on", "low"]));
}
