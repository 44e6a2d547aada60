//! How `record`, `top` and `demo` begin and end.

use rustix::process::Signal;
use serde_json::json;
use skillspy_tests::{
    node,
    server::Server,
    skillspy::{FORMATS, Recorder, Recording, binary, command, items, stdout_of},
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
    terminal.expect(&["No leak seen between 2 users"]);
    terminal.expect(&["None in what was seen"]);
    let views: [(&str, &[&str]); 4] = [
        ("2", &["alice", "header", "4"]),
        ("3", &["bob", "note", "ok"]),
        ("5 / n o t e s Enter", &["notes (basic.mjs:", "array", "+3"]),
        ("6", &["pickColour", "3"]),
    ];
    for (key, words) in views {
        terminal.press_all(key);
        terminal.expect(words);
    }
    drop(server);
    terminal.expect(&["target exited"]);
    terminal.press("q");
    terminal.expect(&["exit status 0"]);
    assert!(stdout_of(command(&["report"]).arg(file)).contains("6 requests from 2 users"));
}

#[test]
fn demo_finds_all_eight_faults() {
    let report = stdout_of(command(&["demo", "--node"]).arg(node("20")));
    let places = [
        "traveller",
        "bookings",
        "makeBookingId",
        "sessions",
        "lastSearch",
        "carts",
        "guides",
        "feedback",
    ];
    let rules = ["SESS", "MEM"]
        .into_iter()
        .flat_map(|family| (1..=4).map(move |number| format!("SA-SKL-{family}-00{number}")));
    for (rule, place) in rules.zip(places) {
        assert!(
            report.contains(&format!("{rule} at {place} (skill.mjs:")),
            "no {rule} at {place} in:\n{report}"
        );
    }
}

/// The recording has cache entries that outlive their requests, and they make no ninth finding.
#[test]
fn the_replayed_demo_prints_what_the_readme_shows() {
    let readme = fs::read_to_string(skillspy_tests::root().join("README.md")).unwrap();
    let shown = readme.split("```").nth(1).unwrap();
    let report = stdout_of(&mut command(&["demo", "--replay"]));
    assert!(shown.contains("SA-SKL-MEM-001") && report.contains(shown), "{report}");
    assert!(report.contains("4 findings, and 4 of another kind"), "{report}");
}

#[test]
fn values_are_shown_only_when_asked_for_and_every_output_says_so() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("demo.spy");
    let mut demo = command(&["demo", "--keep-values", "--duration", "4s", "--node"]);
    assert!(stdout_of(demo.arg(node("24")).arg("-o").arg(&file)).contains("(flights to clinic "));
    let recording = Recording::of(fs::read(file).unwrap());
    for format in FORMATS {
        // The list of exposures has no values.
        let report = recording.report(format);
        assert!(
            if format == "csv" {
                !report.contains("flights to")
            } else {
                report.contains("--keep-values")
            },
            "{format}"
        );
        assert!(
            !recording.report_with(format, &["--pseudonymize"]).contains("flights to"),
            "{format}"
        );
    }
}

#[test]
fn fail_on_does_not_pass_what_it_could_not_see() {
    let server = Server::start("24", "basic.mjs", &[]);
    let status = |users: &[&str], body: &str| {
        let recorder = Recorder::start(server.pid(), &[]);
        users.iter().for_each(|user| drop(server.client(user).post(body)));
        recorder
            .stop()
            .report_command(&["--fail-on", "HIGH"])
            .output()
            .unwrap()
            .status
            .code()
            .unwrap()
    };
    let ping = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;
    assert_eq!(
        [status(&["alice", "bob"], ping), status(&["alice"], ping), status(&["alice", "bob"], "{")],
        [0, 3, 3]
    );
}
