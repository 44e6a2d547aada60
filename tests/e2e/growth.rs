//! Growth that matters, and growth that has a cap.

use serde_json::{Value, json};
use skillspy_tests::{
    fixture,
    server::Server,
    skillspy::{Recorder, items},
};
use std::{collections::BTreeSet, fs, thread, time::Duration};

const GROWING: &str = "state/growing.mjs";

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn only_what_has_no_cap_is_a_finding_and_its_rate_gives_the_severity() {
    let server = Server::start("24", GROWING, &[]);
    let mut clients = ["alice", "bob"].map(|user| server.client(user));
    let recorder = Recorder::start(server.pid(), &[]);
    for turn in 0..130 {
        clients[turn % 2].call("work", json!({ "text": format!("private-note-{turn:04}") }));
        thread::sleep(Duration::from_millis(200));
    }
    let report = recorder.stop().json();

    let source = fs::read_to_string(fixture(GROWING)).unwrap();
    let marks = source.lines().zip(1..).filter_map(|(text, line)| {
        Some(format!("{} at {line}", text.split_once(" // expect: ")?.1))
    });
    let describe = |finding: &Value| {
        let text = |key: &str| finding[key].as_str().unwrap();
        format!("{} {} at {}", text("rule"), text("severity"), finding["line"])
    };
    let found: Vec<String> = items(&report, "findings").iter().map(describe).collect();
    assert_eq!(found.len(), 3, "{found:?}");
    assert_eq!(BTreeSet::from_iter(found), marks.collect());
}
