//! Whatever happens to the tracer or to the binary, the target lives and blindness is said.

use rustix::process::Signal;
use serde_json::{Value, json};
use skillspy_tests::{
    node,
    server::Server,
    skillspy::{Recorder, blind_spots, command, items},
    wait_for,
};
use std::{fs, path::PathBuf, process::Command};
use tempfile::TempDir;

fn copy_of(name: &str) -> (TempDir, PathBuf) {
    // Beside its own folder, from where it finds its libraries.
    let folder =
        tempfile::tempdir_in(node(name).canonicalize().unwrap().ancestors().nth(2).unwrap())
            .unwrap();
    let copy = folder.path().join("node");
    // A child copies it: a descriptor open for writing here would leak into other tests' forks.
    assert!(Command::new("cp").arg(node(name)).arg(&copy).status().unwrap().success());
    (folder, copy)
}

fn a_worker_survives_an_upgrade_of_node(name: &str) {
    let (_folder, binary) = copy_of(name);
    let mut server = Server::run(&mut Server::command(&binary, "basic.mjs"));
    let mut client = server.client("alice");
    let mut recorder = Recorder::start(server.pid(), &[]);
    assert_eq!(client.call("worker", json!({})), 0);
    fs::remove_file(&binary).unwrap();
    recorder.await_message("deleted or replaced");
    assert_eq!(client.call("worker", json!({})), 0);
    let report = recorder.stop().json();
    assert!(
        blind_spots(&report).contains("deleted or replaced")
            && blind_spots(&report).contains("Worker thread is at work")
    );
    let calls: Vec<&Value> =
        items(&report, "requests").iter().map(|request| &request["random_calls"]).collect();
    assert_eq!(calls, [&json!(0), &Value::Null]);

    let recorder = Recorder::start(server.pid(), &[]);
    assert_eq!(client.call("worker", json!({})), 0);
    let report = recorder.stop().json();
    assert!(
        report["requests"][0]["user"] == "alice" && report["requests"][0]["random_calls"].is_null()
    );
    assert!(blind_spots(&report).contains("Math.random are not seen") && server.is_alive());
}
on_each_node!(a_worker_survives_an_upgrade_of_node, long);

#[test]
fn a_binary_that_was_deleted_before_it_started_is_a_blind_spot() {
    let (_folder, binary) = copy_of("24");
    let script = r#"exec 3<"$0"; rm "$0"; exec /proc/self/fd/3 "$1""#;
    let server = Server::run(
        Command::new("sh")
            .args(["-c", script])
            .args([binary, skillspy_tests::fixture("basic.mjs")]),
    );
    let recorder = Recorder::start(server.pid(), &[]);
    server.client("alice").call("note", json!({}));
    let report = recorder.stop().json();
    assert!(blind_spots(&report).contains("Math.random are not seen"), "{}", blind_spots(&report));
    assert!(
        report["requests"][1]["user"] == "alice" && report["requests"][1]["random_calls"].is_null()
    );
}

#[test]
fn large_pages_either_work_or_are_a_blind_spot() {
    let server = Server::start("22", "basic.mjs", &[("NODE_OPTIONS", "--use-largepages=on")]);
    let recorder = Recorder::start(server.pid(), &[]);
    server.client("alice").call("note", json!({}));
    let report = recorder.stop().json();
    // Node ignores the flag on a kernel without transparent huge pages.
    assert!(
        report["requests"][1]["random_calls"] == 1
            || blind_spots(&report).contains("--use-largepages")
    );
}

#[test]
fn a_killed_tracer_leaves_no_probe_and_a_neighbour_never_has_one() {
    let (server, neighbour) =
        (Server::start("24", "basic.mjs", &[]), Server::start("24", "basic.mjs", &[]));
    let mut recorder = Recorder::start(server.pid(), &[]);
    neighbour.client("neighbour").call("note", json!({}));
    server.client("alice").call("note", json!({}));
    assert!(server.breakpoints().len() > 10 && neighbour.breakpoints().is_empty());
    wait_for("a flush", || {
        (items(&recorder.recording.json(), "requests").len() == 2).then_some(())
    });

    recorder.process.signal(Signal::KILL);
    recorder.process.0.wait().unwrap();
    wait_for("the probes to go", || server.breakpoints().is_empty().then_some(()));
    assert_eq!(server.client("alice").call("echo", json!({ "text": "alive" })), "alive");
    let report = recorder.recording.json();
    assert!(
        blind_spots(&report).contains("cut off") && report["users"].as_array().unwrap().len() == 1
    );
}

#[test]
fn events_that_a_stopped_tracer_loses_are_counted() {
    let server = Server::start("24", "basic.mjs", &[]);
    let mut client = server.client("alice");
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    recorder.process.signal(Signal::STOP);
    client.call("hot", json!({ "count": 400_000 }));
    recorder.process.signal(Signal::CONT);
    wait_for("the ring to drain", || {
        (recorder.recording.json()["coverage"]["lost_events"] != 0).then_some(())
    });
    client.call("hot", json!({ "count": 3 }));
    let report = recorder.stop().json();
    assert!(
        report["requests"][0]["random_calls"].is_null()
            && blind_spots(&report).contains("fell behind")
    );
    assert_eq!(report["requests"][1]["random_calls"], 3);
}

#[test]
fn kernels_without_uprobe_multi_get_the_same_trace() {
    let server = Server::start("24", "basic.mjs", &[]);
    let mut skillspy = command(&[]);
    skillspy.env("SKILLSPY_NO_UPROBE_MULTI", "1");
    let recorder = Recorder::start_with(skillspy, server.pid(), &[]);
    server.client("alice").call("hot", json!({ "count": 5 }));
    assert_eq!(recorder.stop().json()["requests"][1]["random_calls"], 5);
    assert!(server.breakpoints().is_empty());
}
