//! Published bugs, on the real packages: the affected version gives its finding, and the fix does not.

use crate::faults::alarms;
use rustix::process::Signal;
use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, bearer_jwt, tool_call},
    fixture, isolate_network, node,
    server::Server,
    skillspy::{Recorder, items},
};
use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

const PORT: u16 = 3001;

fn user(server: &Server, name: &str) -> Client {
    Client::connect(server.port, &[("Authorization", &bearer_jwt(&json!({ "sub": name })))])
}

/// The server, and the API behind it.
fn host(script: &str, package: &str) -> (Server, Server) {
    isolate_network();
    let upstream = Server::start("24", "faults/upstream.mjs", &[]);
    (
        Server::start(
            "24",
            &format!("published/{script}"),
            &[("PACKAGE", package), ("UPSTREAM", &upstream.port.to_string())],
        ),
        upstream,
    )
}

fn package(path: &str) -> Command {
    let mut command = Command::new(node("22"));
    command.arg(fixture("published/node_modules").join(path));
    command
}

/// Each alarm as its rule, its severity and the end of its state's path.
fn summary(report: &Value) -> Vec<String> {
    let describe = |finding: &Value| {
        let state = finding["state"].as_str().unwrap_or_default().rsplit('.').next().unwrap();
        format!(
            "{} {} {state}",
            finding["rule"].as_str().unwrap(),
            finding["severity"].as_str().unwrap()
        )
        .trim()
        .to_owned()
    };
    let mut all: Vec<String> = alarms(report).map(describe).collect();
    all.sort();
    all
}

fn two_slow_calls_with_one_id(package: &str) -> Vec<String> {
    let (server, _upstream) = host("shared-transport.mjs", package);
    let recorder = Recorder::start(server.pid(), &[]);
    let (mut alice, mut bob) = (user(&server, "alice"), user(&server, "bob"));
    let call = tool_call(1, "slow", json!({})).to_string();
    alice.write(alice.encode(&call).as_bytes());
    thread::sleep(Duration::from_millis(100));
    let leaked = bob.post(&call).body.contains("for alice");
    assert_eq!(leaked, package.ends_with("affected"));
    if !leaked {
        alice.response();
    }
    summary(&recorder.stop().json())
}

#[test]
fn the_sdk_sends_a_reply_to_the_wrong_user() {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    assert_eq!(
        two_slow_calls_with_one_id("sdk-affected"),
        ["SPY-ROUTE-001 critical _requestToStreamMapping"]
    );
    assert_eq!(two_slow_calls_with_one_id("sdk-fixed"), [""; 0]);
}

fn two_users_ask_who_they_are(package: &str, is_filled_before: bool) -> Value {
    let (server, _upstream) = host("cached-client.mjs", package);
    let mut users = ["alice", "bob"].map(|name| user(&server, name).initialized());
    if is_filled_before {
        users[0].call("me", json!({}));
    }
    let recorder = Recorder::start(server.pid(), &[]);
    for _ in 0..3 {
        let names = users.each_mut().map(|client| client.call("me", json!({}))["sub"].clone());
        assert_eq!(names[0] == names[1], package.ends_with("affected"));
    }
    recorder.stop().json()
}

#[test]
fn axios_cache_interceptor_ignores_vary() {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    let report = two_users_ask_who_they_are("cache-affected", false);
    assert_eq!(
        (summary(&report), &report["findings"][0]["state"]),
        (vec!["SA-SKL-MEM-003 critical data".into()], &json!("api.storage.data"))
    );
    assert_eq!(
        summary(&two_users_ask_who_they_are("cache-affected", true)),
        ["SA-SKL-MEM-003 medium data"]
    );
    assert_eq!(summary(&two_users_ask_who_they_are("cache-fixed", false)), [""; 0]);
}

/// The tracer is held up, so no poll comes between the leak and the word to stop.
fn two_users_ask_in_the_last_moment(package: &str) -> Vec<String> {
    let (server, _upstream) = host("cached-client.mjs", package);
    let mut users = ["alice", "bob"].map(|name| user(&server, name).initialized());
    let recorder = Recorder::start(server.pid(), &[]);
    recorder.process.signal(Signal::STOP);
    let names = users.each_mut().map(|client| client.call("me", json!({}))["sub"].clone());
    assert_eq!(names[0] == names[1], package.ends_with("affected"));
    recorder.process.signal(Signal::INT);
    recorder.process.signal(Signal::CONT);
    summary(&recorder.wait().json())
}

#[test]
fn a_leak_in_the_last_moment_of_a_trace_is_placed() {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    assert_eq!(
        two_users_ask_in_the_last_moment("cache-affected"),
        ["SA-SKL-MEM-003 critical data"]
    );
    assert_eq!(two_users_ask_in_the_last_moment("cache-fixed"), [""; 0]);
}

#[test]
fn form_data_draws_its_boundary() {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    let [affected, fixed] = ["form-affected", "form-fixed"].map(|name| {
        let (server, _upstream) = host("upload.cjs", name);
        let recorder = Recorder::start(server.pid(), &[]);
        assert_eq!(
            user(&server, "alice").initialized().call("upload", json!({ "text": "hello" })),
            200
        );
        recorder.stop().json()
    });
    assert_eq!(
        (summary(&affected), summary(&fixed)),
        (vec!["SA-SKL-SESS-003 high".into()], vec![])
    );
    assert!(
        affected["findings"][0]["file"].as_str().unwrap().ends_with("form_data.js")
            && affected["findings"][0]["line"] == 350
    );
}

fn behind_proxy(name: &str, child: &str) -> Server {
    isolate_network();
    let mut proxy = package(&format!("{name}/dist/bin/mcp-proxy.mjs"));
    proxy.args(["--host", "127.0.0.1", "--port", &PORT.to_string(), "--"]);
    let child =
        fixture(&format!("published/node_modules/@modelcontextprotocol/{child}/dist/index.js"));
    Server::run_on(PORT, proxy.arg(node("22")).arg(child))
}

#[test]
fn sequential_thinking_shares_its_history_in_a_child_that_knows_no_users() {
    let _isolation = skillspy_tests::isolation::timing_sensitive();
    let server = behind_proxy("proxy-fixed", "server-sequential-thinking");
    let mut users = ["alice", "bob"].map(|name| (name, user(&server, name).initialized()));
    let recorder = Recorder::start(server.pid(), &["--subprocesses"]);
    for round in 0..8 {
        for (name, client) in &mut users {
            let thought = json!({
                "thought": format!("private thought {round} of {name}"), "branchId": format!("acquisition-{round}{}", name.len()),
                "thoughtNumber": 2, "totalThoughts": 3, "branchFromThought": 1, "nextThoughtNeeded": true,
            });
            assert_eq!(client.call("sequentialthinking", thought)["branches"][0], "acquisition-05");
            thread::sleep(Duration::from_millis(100));
        }
    }
    let recording = recorder.stop();
    let report = recording.json();
    // Both collections hold each thought, and no probe sees which of them the reply is made from.
    let found = alarms(&report).next().unwrap_or_else(|| panic!("{}", recording.report("text")));
    assert_eq!(
        json!([found["rule"], found["users"], found["severity"]]),
        json!(["SA-SKL-MEM-004", ["alice", "bob"], "critical"])
    );
    for state in ["thinkingServer.branches", "thinkingServer.thoughtHistory"] {
        assert!(
            found["state"] == state || items(found, "candidates").contains(&state.into()),
            "{found}"
        );
    }
    let mut in_child = items(&report, "requests")
        .iter()
        .filter(|request| request["pid"] != server.pid())
        .zip(["alice", "bob"].iter().cycle());
    assert!(
        in_child.clone().count() == 16 && in_child.all(|(request, name)| request["user"] == *name)
    );
    assert_eq!((alarms(&report).count(), &report["verdict"]["level"]), (1, &json!("crossing")));
}

fn list_tools_through_proxy(name: &str) -> Value {
    let server = behind_proxy(name, "server-memory");
    let mut client = user(&server, "alice").initialized();
    let recorder = Recorder::start(server.pid(), &[]);
    let started = Instant::now();
    // The fixed version keeps 1,000 for each session.
    for count in 0..CALLS {
        thread::sleep((Duration::from_secs(25) * count / CALLS).saturating_sub(started.elapsed()));
        assert_eq!(client.request("tools/list", json!({})).status, 200);
    }
    recorder.stop().json()
}

const CALLS: u32 = 1800;
const GROWING_EVENTS: &str = "SA-SKL-MEM-004 medium events";
/// Both versions' MCP client also compiles each listed schema anew, and keeps it.
const GROWING_SCHEMAS: &str = "SA-SKL-MEM-004 medium _cache";

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn mcp_proxy_keeps_every_event() {
    let report = list_tools_through_proxy("proxy-affected");
    assert_eq!(summary(&report), [GROWING_SCHEMAS, GROWING_EVENTS], "{}", report["findings"]);
    let store = items(&report, "state")
        .iter()
        .find(|row| row["path"].as_str().unwrap().ends_with(".events"))
        .unwrap();
    assert!(
        store["size_last"].as_u64() >= Some(CALLS.into())
            && store["bytes"].as_u64() > Some(10_000_000),
        "{store}"
    );
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn mcp_proxy_levels_off_once_fixed() {
    assert_eq!(summary(&list_tools_through_proxy("proxy-fixed")), [GROWING_SCHEMAS]);
}

fn echo_in_short_sessions(are_deleted: bool) -> Vec<String> {
    isolate_network();
    let mut everything = package("@modelcontextprotocol/server-everything/dist/index.js");
    let server =
        Server::run_on(PORT, everything.arg("streamableHttp").env("PORT", PORT.to_string()));
    let recorder = Recorder::start(server.pid(), &[]);
    for count in 0..200 {
        let mut client = user(&server, ["alice", "bob", "carol", "dave"][count % 4]).initialized();
        client.call("echo", json!({ "message": format!("private-{count:04}") }));
        if are_deleted {
            client.end_session();
        }
        thread::sleep(Duration::from_millis(110));
    }
    summary(&recorder.stop().json())
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_reference_server_is_clean_while_clients_delete_their_sessions() {
    assert_eq!(echo_in_short_sessions(true), [""; 0]);
}

/// It also prints each session's id, which matters once sessions stay alive.
#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_reference_server_keeps_abandoned_sessions() {
    let found = echo_in_short_sessions(false);
    assert_eq!(found, ["SA-SKL-MEM-002 medium transports", "SPY-HANDLE-002 medium transports"]);
}
