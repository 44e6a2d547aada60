//! Sizes that are easy to get wrong, and leaks that no total shows.

use serde_json::{Value, json};
use skillspy_tests::{
    client::Client,
    fixture, line_of,
    load::Load,
    node,
    server::Server,
    skillspy::{Recorder, dump, items},
    wait_for,
};
use std::{process::Command, thread, time::Duration};

const SCRIPT: &str = "memory/subtle.mjs";

fn closures_count_and_a_shared_object_counts_once(node: &str) {
    let server = Server::start(node, SCRIPT, &[]);
    let mut client = server.client("alice");
    (0..200).for_each(|id| _ = client.call("edit", json!({ "id": id })));
    (0..10).for_each(|id| _ = client.call("visit", json!({ "id": id })));
    let found = dump(server.pid(), &[]);
    let row = |end: &str| {
        items(&found, "state")
            .iter()
            .find(|row| row["path"].as_str().unwrap().ends_with(end))
            .unwrap()
    };
    assert!(
        (20e6..21e6).contains(&row("pending")["bytes"].as_f64().unwrap()),
        "{}",
        row("pending")
    );
    assert_eq!(row("visits")["size_last"], 10);
}
on_each_node!(closures_count_and_a_shared_object_counts_once, long);

/// Calls the tools in turn, 20 times a second, and returns the report's `memory`.
fn memory_after(calls: usize, tools: &[&str], environment: &[(&str, &str)]) -> Value {
    let server = Server::start("24", SCRIPT, environment);
    let (client, recorder) = (server.client("alice"), Recorder::start(server.pid(), &[]));
    call_and_stop(client, recorder, calls, tools)
}

fn call_and_stop(mut client: Client, recorder: Recorder, calls: usize, tools: &[&str]) -> Value {
    for (id, tool) in (0..calls).zip(tools.iter().cycle()) {
        client.call(tool, json!({ "id": id }));
        thread::sleep(Duration::from_millis(50));
    }
    recorder.stop().json()["memory"].take()
}

fn text(memory: &Value) -> &str {
    memory["answer"]["text"].as_str().unwrap()
}

#[test]
fn a_chain_of_closures_is_named_and_one_that_is_undone_is_not() {
    let tools = ["subscribe", "subscribe", "ping"];
    let (faulty, correct) = thread::scope(|scope| {
        let faulty = scope.spawn(|| memory_after(150, &tools, &[("FAULT", "1")]));
        let correct = memory_after(150, &tools, &[]);
        (faulty.join().unwrap(), correct)
    });
    let closures = &faulty["answer"]["closures"];
    assert_eq!(
        json!([closures["function"]["line"], closures["tool"], faulty["answer"]["holder"]["line"]]),
        json!([
            line_of(SCRIPT, "function notifyAndPassOn"),
            "subscribe",
            line_of(SCRIPT, "const channel")
        ]),
        "{}",
        faulty["answer"]
    );
    assert!(["notifyAndPassOn", "channel.onclose"].iter().all(|part| text(&faulty).contains(part)));
    assert!(
        correct["answer"]["closures"].is_null() && text(&correct).contains("No steady growth"),
        "{}",
        correct["answer"]
    );
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_chain_of_closures_is_named_though_compactions_spoil_the_first_histogram() {
    let mut command = Command::new(node("24"));
    command.args(["--expose-gc", "--compact-on-every-full-gc"]).arg(fixture(SCRIPT));
    let server = Server::run(command.env("FAULT", "1"));
    let (client, recorder) = (server.client("alice"), Recorder::start(server.pid(), &[]));
    let load = Load::saturating(&server, "collect");
    let first = wait_for("the first histogram", || {
        Some(recorder.recording.json()["memory"]["census"].take()).filter(Value::is_object)
    });
    load.stop();
    assert_eq!(first["is_partial"], true);
    let answer =
        &call_and_stop(client, recorder, 250, &["subscribe", "subscribe", "ping"])["answer"];
    assert_eq!(answer["closures"]["function"]["function"], "notifyAndPassOn", "{answer}");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_chain_whose_head_keeps_changing_is_in_every_histogram() {
    let server = Server::start("24", SCRIPT, &[("FAULT", "1")]);
    let load = Load::at_rate(&server, "subscribe", 500.0);
    load.await_calls(500);
    for round in 0..80 {
        let (links, census) = (load.served(), dump(server.pid(), &[])["memory"]["census"].take());
        let kind = items(&census, "kinds").iter().find(|kind| kind["name"] == "notifyAndPassOn");
        let counted = kind.map_or(0, |kind| kind["count"].as_u64().unwrap());
        assert!(
            counted * 100 >= links * 99 || census["is_partial"] == true,
            "round {round}: {counted} of {links}"
        );
    }
    load.stop();
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn beside_millions_of_objects_the_answer_names_what_grew_from_a_fresh_histogram() {
    for (tool, name) in [("buy", "receipts"), ("open", "sessions")] {
        let memory = memory_after(300, &[tool], &[("PARTS", "900000")]);
        let first = text(&memory).split_inclusive(". ").take(2).collect::<String>();
        assert!(
            first.contains(name)
                && !first.contains("catalogue")
                && !text(&memory).contains("garbage"),
            "{}",
            text(&memory)
        );
        assert!(
            memory["census"]["at_ns"].as_u64() > Some(14_000_000_000)
                && memory["census"]["objects"].as_u64() > Some(2_700_000)
        );
    }
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn native_memory_gets_a_forecast_only_once_a_leak_can_be_told_from_a_warm_up() {
    let [short_warm_up, short_leak, warm_up, leak] = thread::scope(|scope| {
        let runs = [(560, ""), (560, "1"), (2500, ""), (2500, "1")];
        runs.map(|(calls, fault)| {
            scope.spawn(move || memory_after(calls, &["sign"], &[("FAULT", fault)]))
        })
        .map(|run| run.join().unwrap())
    });
    for short in [short_warm_up, short_leak] {
        assert!(
            short["time_to_limit"].is_null() && text(&short).contains("too early to tell"),
            "{}",
            text(&short)
        );
    }
    assert!(
        warm_up["time_to_limit"].is_null() && text(&warm_up).contains("No steady growth"),
        "{}",
        text(&warm_up)
    );
    assert!(
        leak["time_to_limit"].is_object() && leak["answer"]["part"] == "native",
        "{}",
        text(&leak)
    );
}
