//! Several recordings in one report.

use crate::telemetry::{NOTES, leak};
use serde_json::{Value, json};
use skillspy_tests::{
    fixture, node,
    server::Server,
    skillspy::{FORMATS, Recorder, Recording, binary, command, format_1, items, stdout_of},
    terminal::Terminal,
};
use std::{fs, os::unix::fs::symlink, process::Command};

/// On a host of this name, and deployed in a folder of its own.
fn record_on(host: &str, traffic: impl Fn(&Server)) -> Recording {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("deployed")).unwrap();
    fs::copy(fixture(NOTES), folder.path().join(NOTES)).unwrap();
    symlink(fixture("lib"), folder.path().join("lib")).unwrap();
    let server = Server::run(Command::new(node("24")).arg(NOTES).current_dir(&folder));
    let mut renamed = Command::new("unshare");
    renamed
        .args(["--uts", "sh", "-ec", r#"echo "$0" >/proc/sys/kernel/hostname; exec "$@""#, host])
        .arg(binary());
    let recorder = Recorder::start_with(renamed, server.pid(), &[]);
    traffic(&server);
    recorder.stop()
}

#[test]
fn one_place_is_one_finding_across_hosts() {
    let [east, west] = ["east", "west"].map(|host| record_on(host, |server| drop(leak(server))));
    let (own, other) = (east.path().display().to_string(), west.path().display().to_string());
    let merged: Value = serde_json::from_str(&west.report_with("json", &[&own, &other])).unwrap();
    let ([finding], singles) = (items(&merged, "findings"), [east.json(), west.json()]) else {
        panic!("{}", merged["findings"])
    };
    let hosts = |rows: &[Value]| {
        rows.iter().map(|row| row["host"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    assert_eq!(hosts(items(finding, "processes")), ["east", "west"]);
    assert_eq!(
        finding["count"],
        singles.iter().map(|single| single["findings"][0]["count"].as_u64().unwrap()).sum::<u64>()
    );
    let requests = items(&merged, "requests");
    assert!(
        hosts(requests) == [["east"; 14], ["west"; 14]].concat()
            && requests.is_sorted_by_key(|request| request["start_ns"].as_u64())
    );
    for step in items(finding, "evidence") {
        assert_eq!(requests[step["request"].as_u64().unwrap() as usize - 1]["user"], step["user"]);
    }
    assert!(east.report_with("text", &[&other]).contains("Seen in 2 of 2 processes"));
    for format in FORMATS {
        let with_old =
            east.report_with(format, &[&other, format_1().to_str().unwrap(), "--pseudonymize"]);
        assert!(
            !with_old.contains("alice")
                && !with_old.contains("on west")
                && !with_old.contains("\"west\""),
            "{format}"
        );
    }
    let terminal = Terminal::run(&format!("{} view {own} {other}", binary().display()));
    terminal.expect(&["28 requests"]);
    terminal.expect(&["Seen in 2 of 2 processes"]);
}

#[test]
fn a_released_recording_merges_whole_and_lone_users_do_not_pass() {
    let [alice, bob] =
        ["alice", "bob"].map(|user| record_on("east", |server| drop(server.client(user))));
    let output = alice.report_command(&["--fail-on", "high"]).arg(bob.path()).output().unwrap();
    assert!(
        output.status.code() == Some(3)
            && String::from_utf8_lossy(&output.stderr).contains("no one process")
    );
    let (old, merged) = (
        Recording::format_1().json(),
        stdout_of(command(&["report", "--format", "json"]).args([alice.path(), format_1()])),
    );
    let summary = |report: &Value| {
        json!(
            items(report, "findings")
                .iter()
                .map(|finding| json!([finding["rule"], finding["line"], finding["count"]]))
                .collect::<Vec<_>>()
        )
    };
    assert_eq!(summary(&serde_json::from_str(&merged).unwrap()), summary(&old));
    crate::refusals::refused(
        &mut alice.report_command(&["missing.spy"]),
        &["missing.spy", "Check the path"],
    );
}
