//! Servers that run in Worker threads, or that hand work to them.

use crate::{
    faults::alarms,
    gaps::codes,
    no_crossing::{assert_alarms, trace_with_twin},
};
use serde_json::{Value, json};
use skillspy_tests::{
    client::Client,
    fixture, isolation, node,
    server::Server,
    skillspy::{Recorder, items},
};
use std::{fs, process::Command, thread, time::Duration};

pub fn in_workers(node_name: &str, scripts: &[&str]) -> Command {
    let mut command = Server::command(&node(node_name), "lib/in-workers.mjs");
    command.args(scripts.iter().map(|script| fixture(script)));
    command
}

/// Both run the same script. Alice is alone on the first, and bob and carol share the second.
fn two_workers_keep_their_state_apart(node: &str) {
    let _isolation = isolation::timing_sensitive();
    let mut server = Server::run(&mut in_workers(node, &["faults/last-note.mjs"; 2]));
    let ports = server.read_stdout();
    let recorder = Recorder::start(server.pid(), &[]);
    let [mut alice, mut bob, mut carol] =
        [("alice", 0), ("bob", 1), ("carol", 1)].map(|(user, at)| {
            Client::connect(ports[at].as_u64().unwrap() as u16, &[("X-User-Id", user)])
                .initialized()
        });
    for _ in 0..12 {
        let [hers, his] = [(); 2].map(|()| format!("note-{:016x}", fastrand::u64(..)));
        alice.call("save", json!({ "text": hers }));
        bob.call("save", json!({ "text": his }));
        thread::sleep(Duration::from_millis(150));
        assert_eq!([alice.call("show", json!({})), carol.call("show", json!({}))], [hers, his]);
    }
    let recording = recorder.stop();
    let (report, text) = (recording.json(), recording.report("text"));
    let found: Vec<Value> =
        alarms(&report).map(|finding| json!([finding["state"], finding["users"]])).collect();
    assert_eq!(found, [json!(["lastNote", ["bob", "carol"]])], "{text}");
    let requests = items(&report, "requests");
    let is_right =
        |request: &Value| request["worker"] == if request["user"] == "alice" { 1 } else { 2 };
    assert!(requests.len() == 3 + 12 * 4 && requests.iter().all(is_right), "{text}");
    assert_eq!(codes(&report), [""; 0], "{text}");
}
on_each_node!(two_workers_keep_their_state_apart, long);

#[test]
fn the_draws_and_the_logs_of_a_pool_are_seen() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let environment = [("LOG_FILE", log.path().to_str().unwrap())];
    let recording = trace_with_twin("24", "deployed/pool.mjs", &environment, |server, is_fixed| {
        let mut users = ["alice", "bob"].map(|user| server.client(user));
        for round in 0..40 {
            let issued = users[round % 2].call("issue", json!({}));
            thread::sleep(Duration::from_millis(50));
            assert_eq!(users[round % 2].call("redeem", issued), true);
        }
        usize::from(!is_fixed)
    });
    assert_alarms(
        &recording,
        &["SA-SKL-SESS-003 critical makeToken", "SPY-HANDLE-002 medium holders"],
    );
    let report = recording.json();
    let random = alarms(&report).find(|finding| finding["rule"] == "SA-SKL-SESS-003").unwrap();
    assert!(random["confidence"] == "proven" && items(random, "tools").contains(&"issue".into()));
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn workers_that_come_and_go_leave_nothing_behind() {
    let server = Server::start("24", "basic.mjs", &[]);
    let mut client = server.client("alice");
    let recorder = Recorder::start(server.pid(), &[]);
    let count = |folder: &str| {
        fs::read_dir(format!("/proc/{}/{folder}", recorder.process.0.id())).unwrap().count()
    };
    let mut after = |workers: usize| {
        (0..workers).for_each(|_| assert_eq!(client.call("worker", json!({})), 0));
        // The list of threads is read again every few seconds.
        thread::sleep(Duration::from_secs(6));
        [count("fd"), count("task")]
    };
    let (early, late) = (after(20), after(400));
    assert!(late[0] <= early[0] + 2 && late[1] <= early[1], "{early:?}, then {late:?}");
    let report = recorder.stop().json();
    let of_workers = items(&report, "state").iter().filter(|row| !row["worker"].is_null());
    assert_eq!((of_workers.collect(), alarms(&report).count()), (Vec::<&Value>::new(), 0));
}
