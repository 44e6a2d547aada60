//! What requests waited for. The fixture measures each wait itself.

use serde_json::{Value, json};
use skillspy_tests::{
    databases::{Database, Security},
    isolate_network, isolation,
    server::Server,
    skillspy::{Recorder, items},
};
use std::{
    thread,
    time::{Duration, Instant},
};

const SLOW_CALLS: [(&str, &str, &str); 3] = [
    ("report", "postgres", "SELECT ledger"),
    ("dequeue", "redis", "BLPOP"),
    ("convert", "http", "GET 127.0.0.1"),
];

fn milliseconds(wait: &Value) -> f64 {
    (wait["end_ns"].as_f64().unwrap() - wait["start_ns"].as_f64().unwrap()) / 1e6
}

#[track_caller]
fn assert_near(shown: f64, truth: f64) {
    assert!((shown / truth - 1.0).abs() < 0.2, "{shown} ms is not {truth} ms");
}

fn longest_wait(request: &Value) -> &Value {
    let waits = items(request, "waits").iter();
    waits.max_by(|one, other| milliseconds(one).total_cmp(&milliseconds(other))).expect("no wait")
}

#[test]
fn each_slow_request_is_put_down_to_its_cause() {
    let _isolation = isolation::timing_sensitive();
    isolate_network();
    let databases = [Database::postgres, Database::redis].map(|start| start(Security::Plain));
    let upstream = Server::start("24", "databases/slow.mjs", &[]);
    let ports = [databases[0].port, databases[1].port, upstream.port].map(|port| port.to_string());
    let names = ["PG_PORT", "REDIS_PORT", "UPSTREAM_PORT"].into_iter();
    let environment = Vec::from_iter(names.zip(ports.iter().map(String::as_str)));
    let server = Server::start("24", "databases/slow.mjs", &environment);
    let (mut alice, mut bob) = (server.client("alice"), server.client("bob"));
    bob.call("quick", json!({}));
    let recorder = Recorder::start(server.pid(), &[]);

    let truths = SLOW_CALLS.map(|(tool, ..)| alice.call(tool, json!({})).as_f64().unwrap());
    let held_up = thread::scope(|scope| {
        scope.spawn(|| alice.call("render", json!({})));
        thread::sleep(Duration::from_millis(100));
        let start = Instant::now();
        bob.call("quick", json!({}));
        start.elapsed().as_secs_f64() * 1e3
    });
    let recording = recorder.stop();
    let (report, text) = (recording.json(), recording.report("text"));
    let of_tool =
        |list, tool: &str| items(&report, list).iter().find(|row| row["tool"] == tool).unwrap();

    let wall = recording.report_with("folded", &["--of", "wall"]);
    let trace = recording.report("perfetto");
    for ((tool, on, target), truth) in SLOW_CALLS.into_iter().zip(truths) {
        let wait = longest_wait(of_tool("requests", tool));
        let shown = wait["target"].as_str().unwrap();
        assert!(wait["on"] == on && shown.contains(target), "{tool}: {wait}");
        assert_near(milliseconds(wait), truth);
        assert_eq!(of_tool("latency", tool)["largest_wait"]["target"], shown);
        let is_its_stack =
            |line: &str| line.starts_with(&format!("alice;{tool};")) && line.contains(shown);
        assert!(wall.lines().any(is_its_stack), "{wall}");
        assert!(trace.contains(shown) && text.contains(shown), "{text}");
    }

    let quick = of_tool("requests", "quick");
    assert_near(quick["queued_ns"].as_f64().unwrap() / 1e6, held_up);
    assert_eq!(quick["blocked_by"], of_tool("requests", "render")["seq"]);
    let wait = longest_wait(quick);
    assert_eq!(json!([wait["on"], wait["target"]]), json!(["loop", "render"]));
}
