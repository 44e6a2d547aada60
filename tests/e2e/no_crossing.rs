//! Faults in which no recognizable value crosses.

use crate::faults::alarms;
use serde_json::{Value, json};
use skillspy_tests::{
    isolation,
    server::Server,
    skillspy::{Recorder, Recording},
};
use std::{collections::BTreeSet, thread, time::Duration};

/// Traces a fixture while `drive` runs, and its `FIXED` form beside it. `drive` returns how often it saw
/// the fault. Returns the recording of the faulty one, and checks that the fixed one is quiet.
pub fn trace_with_twin(
    node: &str,
    script: &str,
    environment: &[(&str, &str)],
    drive: impl Fn(&Server, bool) -> usize + Sync,
) -> Recording {
    let _isolation = isolation::timing_sensitive();
    let trace = |is_fixed: bool| {
        let form = [("FIXED", if is_fixed { "1" } else { "" })];
        let server = Server::start(node, script, &[environment, &form].concat());
        let recorder = Recorder::start(server.pid(), &[]);
        let faults = drive(&server, is_fixed);
        assert_eq!(faults == 0, is_fixed, "{script} showed its fault {faults} times");
        recorder.stop()
    };
    thread::scope(|scope| {
        let faulty = scope.spawn(|| trace(false));
        let fixed = trace(true);
        assert_eq!(alarms(&fixed.json()).count(), 0, "{}", fixed.report("text"));
        faulty.join().unwrap()
    })
}

/// Each finding at medium or above, as `RULE severity place`.
pub fn described_alarms(recording: &Recording) -> BTreeSet<String> {
    let describe = |finding: &Value| {
        let place = ["function", "state"].iter().find_map(|field| finding[field].as_str());
        let [rule, severity] = ["rule", "severity"].map(|field| finding[field].as_str().unwrap());
        format!("{rule} {severity} {}", place.unwrap_or("nowhere"))
    };
    alarms(&recording.json()).map(describe).collect()
}

#[track_caller]
pub fn assert_alarms(recording: &Recording, expected: &[&str]) {
    let expected = expected.iter().map(|line| line.to_string()).collect();
    assert_eq!(described_alarms(recording), expected, "{}", recording.report("text"));
}

fn races_on_rights_are_found_whatever_the_variable_holds(node: &str) {
    const ROUNDS: usize = 60;
    let recording = trace_with_twin(node, "no-crossing/races.mjs", &[], |server, _| {
        let mut users = ["alice", "bob"].map(|user| (user, server.client(user)));
        let mut wrong = [0; 3];
        for round in 0..ROUNDS {
            for (tool, wrong) in ["refund", "purge", "unlock"].into_iter().zip(&mut wrong) {
                // Both requests are on their way before either is answered.
                for (_, client) in &mut users {
                    let call = skillspy_tests::client::tool_call(round, tool, json!({}));
                    client.write(client.encode(&call.to_string()).as_bytes());
                }
                for (user, client) in &mut users {
                    let is_done = client.response().returned() == "done";
                    *wrong += usize::from(is_done != (*user == "alice"));
                }
            }
            users.reverse();
            thread::sleep(Duration::from_millis(30));
        }
        if wrong.contains(&0) { 0 } else { wrong.iter().sum() }
    });
    let expected =
        ["rights", "isAdmin", "clearance"].map(|name| format!("SA-SKL-SESS-001 high {name}"));
    assert_alarms(&recording, &expected.each_ref().map(String::as_str));
}
on_each_node!(races_on_rights_are_found_whatever_the_variable_holds, long);

fn math_random_is_found_in_a_first_draw_an_encoding_and_a_hash(node: &str) {
    let recording = trace_with_twin(node, "no-crossing/tokens.mjs", &[], |server, is_fixed| {
        let mut client = server.client("alice");
        // Only the process's very first number goes into a plain token.
        for tool in ["plain"].into_iter().chain(["encoded", "hashed"].repeat(4)) {
            let token = client.call(tool, json!({}));
            assert_eq!(client.call("redeem", token), true);
            thread::sleep(Duration::from_millis(150));
        }
        usize::from(!is_fixed)
    });
    let expected =
        ["plain", "encoded", "hashed"].map(|name| format!("SA-SKL-SESS-003 critical {name}Token"));
    assert_alarms(&recording, &expected.each_ref().map(String::as_str));
}
on_each_node!(math_random_is_found_in_a_first_draw_an_encoding_and_a_hash, long);

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_number_of_a_row_is_a_handle() {
    let recording = trace_with_twin("24", "no-crossing/rows.mjs", &[], |server, _| {
        let [mut alice, mut bob] = ["alice", "bob"].map(|user| server.client(user));
        let opened = (0..5).filter(|round| {
            let body = format!("Offer OF-7731{round} for the warehouse");
            let draft = alice.call("save_draft", json!({ "body": body }));
            assert_eq!(alice.call("open_draft", draft.clone())["body"], body);
            bob.call("open_draft", draft)["body"] == body
        });
        opened.count()
    });
    assert_alarms(&recording, &["SPY-HANDLE-001 critical nowhere"]);
}
