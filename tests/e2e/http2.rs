//! HTTP/2, as a server and as a client, on connections that are older than the trace.

use crate::{faults::alarms, gaps::codes};
use serde_json::{Value, json};
use skillspy_tests::{
    server::Server,
    skillspy::{Recorder, command, items, stdout_of},
};
use std::{collections::BTreeSet, thread, time::Duration};

const USERS: [&str; 4] = ["alice", "bob", "carol", "dave"];
/// Long enough for the polls to see a value in its variable.
const PAUSE: Duration = Duration::from_millis(400);

/// `wire/skill.mjs` and its callers.
pub struct Skill {
    pub server: Server,
    callers: Server,
}

impl Skill {
    pub fn start(node: &str, environment: &[(&str, &str)]) -> Self {
        let server = Server::start(node, "wire/skill.mjs", environment);
        Self { callers: server.with_helper("wire/callers.mjs", environment), server }
    }

    fn call_at_once(&mut self, calls: Value) -> Value {
        self.callers.write_stdin(format!("{calls}\n").as_bytes());
        self.callers.read_stdout()
    }

    pub fn call(&mut self, user: &str, tool: &str, arguments: Value) -> Value {
        self.call_at_once(json!([[user, tool, arguments]]))[0].take()
    }

    /// Each user has two calls in flight. Returns each call's user and its Math.random calls.
    pub fn draw(&mut self, rounds: usize) -> Vec<String> {
        let mut drawn = Vec::new();
        for round in 0..rounds {
            let users = USERS.iter().chain(&USERS).enumerate();
            let calls = Vec::from_iter(users.map(|(index, user)| (user, 1 + (index + round) % 7)));
            let call = |(user, count): &(_, usize)| json!([user, "draw", { "count": count }]);
            self.call_at_once(calls.iter().map(call).collect());
            drawn.extend(calls.iter().map(|(user, count)| format!("{user} {count}")));
        }
        drawn.sort();
        drawn
    }

    pub fn echo_a_large_text(&mut self) {
        let text = "x".repeat(300_000);
        assert_eq!(self.call("bob", "echo", json!({ "text": text })), text);
    }

    pub fn leak_a_note(&mut self) {
        let note = format!("note-{:016x}", fastrand::u64(..));
        self.call("alice", "save", json!({ "note": note }));
        thread::sleep(PAUSE);
        assert_eq!(self.call("bob", "show", json!({})), note);
    }
}

/// As `Skill::draw` returns them.
pub fn draws(report: &Value) -> Vec<String> {
    let calls = items(report, "requests").iter().filter(|request| request["tool"] == "draw");
    let row = |call: &Value| format!("{} {}", call["user"].as_str().unwrap(), call["random_calls"]);
    let mut rows: Vec<String> = calls.map(row).collect();
    rows.sort();
    rows
}

pub fn assert_all_read(report: &Value) {
    assert!(items(report, "requests").iter().all(|request| request["outcome"] == "ok"));
    assert_eq!((codes(report), &report["coverage"]["skipped"]), (vec![], &json!({})));
}

pub fn places(report: &Value) -> BTreeSet<&str> {
    alarms(report).map(|finding| finding["state"].as_str().unwrap_or("no place")).collect()
}

/// `via` is `h2c`, or `http2` for TLS. It holds for the server's own calls too.
fn serves_and_calls(node: &str, via: &str, more: &[(&str, &str)]) {
    let environment = [("VIA", via), ("SECURE", via), ("NODE_TLS_REJECT_UNAUTHORIZED", "0")];
    let mut skill = Skill::start(node, &[&environment, more].concat());
    let scheme = if via == "h2c" { "http" } else { "https" };
    let url = format!("{scheme}://127.0.0.1:{}/api", skill.callers.port);
    // From here on, both connections send most headers as indexes into their tables.
    skill.draw(2);
    skill.call("alice", "warm_up", json!({ "url": url }));

    let recorder = Recorder::start(skill.server.pid(), &["--budget", "100"]);
    let drawn = skill.draw(5);
    skill.echo_a_large_text();
    skill.call("alice", "load_profile", json!({ "url": url }));
    for (index, user) in ["alice", "bob", "alice", "bob"].into_iter().enumerate() {
        let search = json!({ "url": url, "words": format!("topic-{index}-7731") });
        assert_eq!(skill.call(user, "search", search)["holder"], "alice");
    }
    skill.leak_a_note();
    assert!(skill.call("bob", "show_profile", json!({})).is_string());

    let recording = recorder.stop();
    let report = recording.json();
    assert_eq!(draws(&report), drawn);
    assert_all_read(&report);
    assert_eq!(places(&report), ["firstToken", "lastNote", "lastProfile"].into());
    assert!(alarms(&report).any(|finding| finding["rule"] == "SPY-CRED-001"));
    assert!(!recording.decompressed().contains("opaque-"));
}

fn with_tls(node: &str) {
    serves_and_calls(node, "http2", &[]);
}

on_each_node!(with_tls, long);

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn without_tls() {
    serves_and_calls("24", "h2c", &[]);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn with_the_fetch_of_node_26() {
    serves_and_calls("26", "http2", &[("FETCH", "1")]);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn doctor_hears_its_requests() {
    let mut skill = Skill::start("24", &[("VIA", "h2c"), ("SECURE", "h2c")]);
    skill.draw(1);
    let pid = skill.server.pid().to_string();
    let mut doctor = command(&["doctor", "--listen", "1s", "--pid", &pid]);
    let text = thread::scope(|scope| {
        let doctor = scope.spawn(|| stdout_of(&mut doctor));
        while !doctor.is_finished() {
            skill.draw(1);
        }
        doctor.join().unwrap()
    });
    assert!(text.contains("4 users by header") && !text.contains("HTTP/2"), "{text}");
}
