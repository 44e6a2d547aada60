//! Where crossed data was kept: the searches of the heap, and the state behind libraries.

use serde_json::json;
use skillspy_tests::{
    fixture,
    server::Server,
    skillspy::{Recorder, items},
};
use std::fs;

const DISTANT: &str = "state/distant.mjs";

/// The trace is stopped at once, so the search may well be due still.
#[test]
fn a_search_names_a_cache_that_no_survey_reaches() {
    let server = Server::start("24", DISTANT, &[]);
    let users = ["alice-4821@example.test", "bob-9035@example.test"];
    let [mut alice, mut bob] = users.map(|user| server.client(user));
    let recorder = Recorder::start(server.pid(), &[]);
    bob.call("draft", json!({ "topic": "rent" }));
    alice.call("draft", json!({ "topic": "tax" }));
    let leaked = bob.call("draft", json!({ "topic": "tax" }));
    assert!(leaked.to_string().contains(users[0]));
    let report = recorder.stop().json();

    let source = fs::read_to_string(fixture(DISTANT)).unwrap();
    let (line, field) = (1..)
        .zip(source.lines())
        .find_map(|(line, text)| Some((line, text.split_once(" // expect: ")?.1)))
        .unwrap();
    let [finding] = items(&report, "findings") else { panic!("{}", report["findings"]) };
    assert_eq!([&finding["rule"], &finding["line"]], [&json!("SA-SKL-MEM-003"), &json!(line)]);
    assert!(finding["state"].as_str().unwrap().ends_with(field), "{finding}");
}
