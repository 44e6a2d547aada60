//! What a flamegraph counts, how it is narrowed, and how two recordings compare.

use crate::refusals::refused;
use serde_json::{Value, json};
use skillspy_tests::{
    server::Server,
    skillspy::{Recorder, Recording, items},
    wait_for,
};

/// The counts at the end of the lines that have all these parts, added up.
fn total(folded: &str, parts: &[&str], column: usize) -> u64 {
    let lines = folded.lines().filter(|line| parts.iter().all(|part| line.contains(part)));
    lines.map(|line| line.rsplit(' ').nth(column).unwrap().parse::<u64>().unwrap()).sum()
}

fn notes(report: &Value) -> Option<&Value> {
    items(report, "state").iter().find(|state| state["path"] == "notes")
}

#[test]
fn draws_and_growth_go_to_their_users_tools_and_times() {
    let server = Server::start("24", "basic.mjs", &[]);
    let (mut alice, mut bob) = (server.client("alice"), server.client("bob"));
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    for (client, count, size) in [(&mut alice, 30, 30), (&mut bob, 10, 40)] {
        (0..count).for_each(|_| {
            drop(
                client.call(
                    "note",
                    json!({ "text": format!("note {:x}", fastrand::u64(1 << 60..)) }),
                ),
            )
        });
        wait_for("the new size", || {
            notes(&recorder.recording.json()).filter(|notes| notes["size_last"] == size).map(drop)
        });
    }
    bob.call("hot", json!({ "count": 7 }));
    let recording = recorder.stop();
    let report = recording.json();
    let bob_came =
        items(&report, "requests").iter().find(|request| request["user"] == "bob").unwrap();
    let bob_came = format!("{}ns", bob_came["start_ns"]);
    let folded = |flags: &[&str]| recording.report_with("folded", flags);

    let draws = |flags: &[&str]| {
        total(&folded(&[&["--of", "random"], flags].concat()), &["pickColour (basic.mjs:"], 0)
    };
    assert_eq!(
        [
            draws(&[]),
            draws(&["--user", "bob"]),
            draws(&["--tool", "note"]),
            draws(&["--user", "bob", "--tool", "hot"])
        ],
        [47, 17, 40, 7]
    );
    assert_eq!([draws(&["--to", &bob_came]), draws(&["--from", &bob_came])], [30, 17]);

    let growth = |flags: &[&str], root: &str| {
        total(&folded(&[&["--of", "growth"], flags].concat()), &[root, ";notes (basic.mjs:"], 0)
    };
    assert_eq!(
        [growth(&[], "alice;note;"), growth(&[], "bob;note;"), growth(&["--from", &bob_came], "")],
        [30, 10, 10]
    );
    assert_eq!(
        notes(&report).unwrap()["added_by"][0],
        json!({ "user": "alice", "tool": "note", "entries": 30 })
    );
    assert!(
        recording
            .report_with("flamegraph", &["--of", "growth", "--user", "bob"])
            .contains("only bob")
    );

    refused(
        &mut recording.report_command(&["-f", "folded", "--user", "bobb"]),
        &["no user `bobb`"],
    );
    refused(
        &mut recording.report_command(&["-f", "folded", "--tool", "notes"]),
        &["no call of `notes`"],
    );
    refused(&mut recording.report_command(&["--user", "bob"]), &["--format flamegraph"]);
    refused(&mut recording.report_command(&["-f", "pprof", "--from", "2", "--to", "1"]), &["Swap"]);
    refused(
        &mut recording.report_command(&["-f", "flamegraph", "--from", "1h"]),
        &["no CPU samples for", "narrow it less"],
    );
}

#[test]
fn a_differential_flamegraph_shows_what_became_more() {
    let server = Server::start("24", "basic.mjs", &[]);
    let record = |user: &str, count: u64| -> Recording {
        let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
        server.client(user).call("hot", json!({ "count": count }));
        recorder.stop()
    };
    let (before, after) = (record("alice", 3), record("bob", 900));
    let against = |recording: &Recording, base: &Recording, format: &str| {
        recording.report_with(format, &["--of", "random", "--base", base.path().to_str().unwrap()])
    };
    let folded = against(&after, &before, "folded");
    assert_eq!(
        [1, 0].map(|column| total(&folded, &["hot;", "pickColour (basic.mjs) "], column)),
        [3, 900]
    );
    let fill = |svg: String| {
        svg.split("<title>pickColour")
            .nth(1)
            .unwrap()
            .split("fill=\"rgb(")
            .nth(1)
            .unwrap()
            .split(')')
            .next()
            .unwrap()
            .to_owned()
    };
    let (more, less) = (
        fill(against(&after, &before, "flamegraph")),
        fill(against(&before, &after, "flamegraph")),
    );
    assert!(
        more.starts_with("255,")
            && !more.ends_with(",255")
            && less.ends_with(",255")
            && !less.starts_with("255,"),
        "{more} {less}"
    );
}
