//! Servers with no authentication, each with a fault and with its fix.
//! Only `userId` arguments name their users, and there is no config.

use crate::no_crossing::{assert_alarms, described_alarms, trace_with_twin};
use serde_json::{Value, json};
use skillspy_tests::{client::Client, skillspy::Recording};
use std::{thread, time::Duration};

const ROUNDS: usize = 12;

/// Two clients, each with a session of its own.
struct Round {
    alice: Client,
    bob: Client,
    number: usize,
    is_fixed: bool,
}

/// `round` returns whether the fault showed.
fn trace(example: &str, environment: &[(&str, &str)], round: fn(&mut Round) -> bool) -> Recording {
    let script = format!("examples/{example}.mjs");
    trace_with_twin("24", &script, environment, |server, is_fixed| {
        let [alice, bob] = [(); 2].map(|()| Client::connect(server.port, &[]).initialized());
        let mut state = Round { alice, bob, number: 0, is_fixed };
        let faults = (0..ROUNDS).filter(|&number| {
            thread::sleep(Duration::from_millis(200));
            state.number = number;
            round(&mut state)
        });
        faults.count()
    })
}

#[track_caller]
fn assert_fails_on(severity: &str, recording: &Recording, expected: &str) {
    let status = recording.report_command(&["--fail-on", severity]).output().unwrap().status;
    let is_found = described_alarms(recording).contains(expected);
    assert!(is_found && status.code() == Some(1), "{status}\n{}", recording.report("text"));
}

fn with(mut arguments: Value, name: &str, value: &str) -> Value {
    arguments[name] = value.into();
    arguments
}

#[test]
fn a_query_that_one_call_prepares_and_the_next_runs() {
    let recording = trace("race", &[], |Round { alice, bob, .. }| {
        let own = "select * from stock";
        bob.call("prepare", json!({ "userId": "bob", "query": own }));
        alice.call("prepare", json!({ "userId": "alice", "query": "select * from payroll" }));
        let rows = bob.call("execute", json!({}))["rows"].clone();
        alice.call("execute", json!({}));
        rows != own.len()
    });
    assert_fails_on("high", &recording, "SA-SKL-SESS-001 high preparedQuery");
}

fn token_of(round: usize) -> String {
    format!("st-{:016x}", (round as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn finish_anothers_workflow(Round { alice, bob, number, .. }: &mut Round) -> bool {
    let step = |client: &mut Client, user, tool, before: &Value| {
        let arguments = json!({ "userId": user, "sessionToken": token_of(*number) });
        let state = before["stateToken"].as_str().unwrap_or_default();
        client.call(tool, with(arguments, "stateToken", state))
    };
    let authenticated = step(alice, "alice", "authenticate", &Value::Null);
    thread::sleep(Duration::from_millis(50));
    let approved = step(alice, "alice", "approve", &authenticated);
    assert_eq!(approved["stage"], "approved");
    step(bob, "bob", "transfer", &approved)["stage"] == "done"
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_workflow_that_anyone_with_its_token_can_finish() {
    let recording = trace("workflow", &[], finish_anothers_workflow);
    assert_fails_on("high", &recording, "SA-SKL-SESS-004 high stages");
    let tokens = Vec::from_iter((0..ROUNDS).map(token_of)).join(",");
    let recording = trace("workflow", &[("KNOWN_TOKENS", &tokens)], finish_anothers_workflow);
    assert_fails_on("high", &recording, "SPY-HANDLE-001 high stages");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn session_ids_from_math_random() {
    let recording = trace("random-id", &[], |Round { alice, bob, is_fixed, .. }| {
        for (user, client) in [("alice", alice), ("bob", bob)] {
            for tool in ["open_short", "open_uuid", "open_stamped"] {
                let session = client.call(tool, json!({ "userId": user }));
                assert_eq!(client.call("resume", with(session, "userId", user))["resumed"], true);
            }
        }
        !*is_fixed
    });
    let expected =
        ["digits", "template", "stamped"].map(|name| format!("SA-SKL-SESS-003 critical {name}"));
    assert_alarms(&recording, &expected.each_ref().map(String::as_str));
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_session_id_that_is_planted_on_its_victim() {
    let recording = trace("fixation", &[], |Round { alice, bob, number, .. }| {
        // Bob gives the victim's name, and she gives none.
        let planted =
            bob.call("begin_visit", json!({ "userId": "alice", "sessionId": token_of(*number) }));
        let session =
            alice.call("authenticate", with(planted.clone(), "password", "open-sesame-7"));
        assert_eq!(alice.call("account", session)["balance"], 120);
        bob.call("account", planted)["balance"] == 120
    });
    assert_fails_on("high", &recording, "SA-SKL-SESS-004 high visits");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_last_search_of_whoever_came() {
    let recording = trace("last-search", &[], |Round { alice, bob, number, .. }| {
        let [own, other] = ["ferries", "clinics"].map(|what| format!("{what} near pier {number}"));
        let first = bob.call("search", json!({ "terms": own }));
        alice.call("search", json!({ "terms": other }));
        bob.call("next_page", json!({ "cursor": first["cursor"] })).to_string().contains(&other)
    });
    assert_alarms(&recording, &["SA-SKL-MEM-001 medium lastTerms"]);
    assert_fails_on("medium", &recording, "SA-SKL-MEM-001 medium lastTerms");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_session_id_that_is_a_bare_counter() {
    let recording = trace("session-store", &[], |Round { alice, bob, .. }| {
        let id = alice.call("start_conversation", json!({ "userId": "alice" }));
        let arguments = json!({ "sessionId": id });
        assert!(alice.call("transcript", with(arguments.clone(), "userId", "alice")).is_array());
        bob.call("transcript", with(arguments, "userId", "bob")).is_array()
    });
    assert_fails_on("high", &recording, "SA-SKL-MEM-002 critical conversations");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_cache_key_without_the_user() {
    let recording = trace("cache", &[], |Round { alice, bob, number, .. }| {
        alice.call("get_wallet", json!({ "userId": "alice", "wallet": number }));
        bob.call("get_wallet", json!({ "userId": "bob", "wallet": number }))["holder"] != "bob"
    });
    assert_fails_on("high", &recording, "SA-SKL-MEM-003 critical wallets");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn one_history_for_all_users() {
    let recording = trace("history", &[], |Round { alice, bob, number, .. }| {
        let terms = format!("clinics near pier {number}");
        alice.call("search", json!({ "userId": "alice", "terms": terms }));
        bob.call("search", json!({ "userId": "bob", "terms": format!("ferries at {number}") }));
        bob.call("recent_searches", json!({ "userId": "bob" })).to_string().contains(&terms)
    });
    assert_fails_on("high", &recording, "SA-SKL-MEM-004 critical searches");
}
