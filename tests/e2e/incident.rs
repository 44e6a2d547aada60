//! From a leak to the review: the exposure list, ids that match the logs, `whois` and `diff`.

use serde_json::{Value, json};
use skillspy_tests::{
    client::Client,
    root,
    server::Server,
    skillspy::{Recorder, Recording, check, command, format_1, items, stdout_of},
};
use std::{fs, os::unix::fs::PermissionsExt, path::Path, process::Command};

const TRACE_ID: &str = "4bf92f3577b34da6a3ce929d0e0e4736";

fn refusal_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success() && output.stdout.is_empty(), "{command:?}");
    String::from_utf8(output.stderr).unwrap()
}

/// The owner saves a note, and the reader gets it this many times.
fn leak(owner: &[(&str, &str)], reader: &[(&str, &str)], times: u64, flags: &[&str]) -> Recording {
    let server = Server::start("24", "faults/last-note.mjs", &[("REPLIES", "json")]);
    let [mut owner, mut reader] =
        [owner, reader].map(|headers| Client::connect(server.port, headers).initialized());
    let recorder = Recorder::start(server.pid(), flags);
    // Two tokens that are never in use together may be one person's.
    reader.request("ping", json!({}));
    owner.call("save", json!({ "text": "diagnosis-7f3a91c2" }));
    reader.set_header("traceparent", &format!("00-{TRACE_ID}-00f067aa0ba902b7-01"));
    for n in 0..times {
        reader.set_header("X-Request-Id", &format!("req-{n:05}"));
        assert_eq!(reader.call("show", json!({})), "diagnosis-7f3a91c2");
    }
    recorder.stop()
}

fn leak_between(owner: &str, reader: &str, times: u64) -> Recording {
    leak(&[("X-User-Id", owner)], &[("X-User-Id", reader)], times, &[])
}

#[test]
fn the_exposure_list_matches_the_logs_and_is_safe_to_share() {
    let recording = leak_between("=cmd|calc", "@bob", 3);
    let report = recording.json();
    let exposures = items(&report, "exposures");
    let rows = exposures
        .iter()
        .map(|row| json!([row["owner"], row["reader"], row["request_id"], row["trace_id"]]));
    let expected = (0..3).map(|n| json!(["=cmd|calc", "@bob", format!("req-{n:05}"), TRACE_ID]));
    assert_eq!(Vec::from_iter(rows), Vec::from_iter(expected));
    assert_eq!(exposures[0]["finding"], report["findings"][0]["id"]);

    let csv = recording.report("csv");
    assert_eq!(csv.matches(",'@bob,'=cmd|calc,show,").count(), 3, "{csv}");
    assert!(csv.contains("covers only the time traced"));
    let last = exposures[2]["time"].as_str().unwrap();
    assert!(recording.report_with("csv", &["--from", last]).contains("req-00002"));
    let before = recording
        .report_with("csv", &["--to", report["exposure_summary"]["from"].as_str().unwrap()]);
    assert!(!before.contains("req-"), "{before}");

    for format in ["text", "json", "html", "csv", "sarif", "perfetto"] {
        let output = recording.report_with(format, &["--pseudonymize"]);
        for private in ["cmd|calc", "@bob", "req-0000", TRACE_ID] {
            assert!(!output.contains(private), "{private} in {format}");
        }
    }
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_html_report_works_with_10_000_exposures() {
    let recording = leak_between("alice", "bob", 10_000);
    let page = recording.folder().join("report.html");
    stdout_of(recording.report_command(&["-o"]).arg(&page));
    let page: Value = serde_json::from_str(&check("browse.mjs", &[&page])).unwrap();
    assert_eq!(page["exposures"], "10000 of 10000");
    assert!(
        page["text"].as_str().unwrap().contains("alice's data reached 1 user in 10000 replies")
    );
}

#[test]
fn whois_names_the_fingerprints_of_every_trace_with_the_key() {
    let folder = tempfile::tempdir().unwrap();
    let key = folder.path().join("fingerprint.key");
    let flags = ["--fingerprint-key", key.to_str().unwrap()];
    let tokens = ["sk_live_4eC39HqLyjWDarjtT1zdp7dc", "sk_live_9aB17KmQxzVCbsluR4yen2fg"];
    let bearers = tokens.map(|token| format!("Bearer {token}"));
    let [owner, reader] = [0, 1].map(|index| [("Authorization", bearers[index].as_str())]);
    let recordings = [(); 2].map(|()| leak(&owner, &reader, 1, &flags));
    assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);

    let list = folder.path().join("tokens.txt");
    fs::write(&list, format!("\u{feff}{}\r\nAuthorization: {}\r\n", tokens[0], bearers[1]))
        .unwrap();
    let names = stdout_of(command(&["whois"]).args(flags).stdin(fs::File::open(&list).unwrap()));
    let secret = fs::read_to_string(&key).unwrap();
    for recording in &recordings {
        let row = &recording.json()["exposures"][0];
        assert_eq!(json!([row["owner"], row["reader"]]), json!(Vec::from_iter(names.lines())));
        assert!(!recording.decompressed().contains(secret.trim()));
    }

    fs::write(&key, "short").unwrap();
    assert!(refusal_of(command(&["whois"]).args(flags)).contains("too short"));
    fs::remove_file(&key).unwrap();
    assert!(refusal_of(command(&["whois"]).args(flags)).contains("cannot use the fingerprint key"));
}

#[test]
fn a_findings_id_survives_other_lines_and_another_folder() {
    let ids = |recording: Recording| {
        Vec::from_iter(items(&recording.json(), "findings").iter().map(|found| found["id"].clone()))
    };
    let events = Recording::format_1().decompressed();
    let moved = events
        .replace(r#""line":1"#, r#""line":71"#)
        .replace(r#""line":6"#, r#""line":96"#)
        .replace("/tmp/", "/srv/app/");
    assert_eq!(ids(Recording::of(moved)), ids(Recording::of(events)));
}

#[test]
fn diff_takes_old_recordings_and_refuses_what_it_cannot_compare() {
    let diff = |old: &Path| {
        let mut diff = command(&["diff", "--format", "json"]);
        diff.arg(old).arg(format_1());
        diff
    };
    let same: Value = serde_json::from_str(&stdout_of(&mut diff(&format_1()))).unwrap();
    let is_empty = |list| items(&same, list).is_empty();
    assert_eq!(
        ["new", "fixed", "not_exercised", "remaining"].map(is_empty),
        [true, true, true, false]
    );

    let damaged = Recording::of("not a recording");
    let unrelated = root().join("tests/released/desk.spy");
    for (old, cause) in [
        (damaged.folder().join("missing.spy"), "missing.spy"),
        (damaged.path(), "trace.spy"),
        (unrelated, "nothing can be compared"),
    ] {
        assert!(refusal_of(&mut diff(&old)).contains(cause));
        let mut report = command(&["report"]);
        assert!(refusal_of(report.arg(format_1()).arg("--baseline").arg(&old)).contains(cause));
    }
}
