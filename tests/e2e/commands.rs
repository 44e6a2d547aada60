//! How `record`, `top` and `demo` begin and end.

use rustix::process::Signal;
use serde_json::json;
use skillspy_tests::{
    node,
    server::Server,
    skillspy::{Recorder, binary, command, items, stdout_of},
    terminal::Terminal,
};
use std::{fs, os::unix::fs::PermissionsExt};

#[test]
fn a_recording_ends_on_time_on_sigterm_and_with_its_target() {
    let server = Server::start("24", "basic.mjs", &[]);
    let timed = Recorder::start(server.pid(), &["--duration", "200ms"]).wait();
    assert_eq!(fs::metadata(timed.path()).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(timed.decompressed().starts_with(r#"{"skillspy_format":1,"#));
    assert!(timed.report("text").contains("no MCP request was seen"));

    let terminated = Recorder::start(server.pid(), &[]);
    terminated.process.signal(Signal::TERM);
    assert!(!terminated.wait().report("text").contains("cut off"));

    let recorder = Recorder::start(server.pid(), &[]);
    server.client("alice").call("note", json!({}));
    drop(server);
    let recording = recorder.wait();
    assert!(
        recording.messages.contains("the target has exited")
            && !recording.report("text").contains("cut off")
    );
    assert_eq!(items(&recording.json(), "requests").len(), 2);
}

#[test]
fn top_shows_users_requests_state_and_random_calls() {
    let server = Server::start("24", "basic.mjs", &[]);
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("top.spy");
    let terminal = Terminal::run(&format!(
        "{} top --pid {} -o {}",
        binary().display(),
        server.pid(),
        file.display()
    ));
    terminal.expect(&["skillspy", "live", "Node 24."]);
    for user in ["alice", "bob", "alice"] {
        server.client(user).call("note", json!({}));
    }
    terminal.expect(&["2 users", "6 requests"]);
    let views: [&[&str]; 4] = [
        &["alice", "header", "4"],
        &["bob", "note", "ok"],
        &["notes", "array", "+3", "basic.mjs:"],
        &["pickColour", "3"],
    ];
    for words in views {
        terminal.expect(words);
        terminal.press("Tab");
    }
    drop(server);
    terminal.expect(&["target exited"]);
    terminal.press("q");
    terminal.expect(&["exit status 0"]);
    assert!(stdout_of(command(&["report"]).arg(file)).contains("6 requests from 2 users"));
}

#[test]
fn demo_traces_its_own_skill() {
    let report = stdout_of(command(&["demo", "--duration", "3s", "--node"]).arg(node("20")));
    for word in ["from 4 users", "alice", "feedback", "makeBookingId"] {
        assert!(report.contains(word), "no {word} in:\n{report}");
    }
}
