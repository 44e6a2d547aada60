//! `record -- COMMAND`, as an MCP client would start it.

use crate::refusals::refused;
use rustix::process::Signal;
use serde_json::{Value, json};
use skillspy_tests::{
    Process,
    client::tool_call,
    fixture, node,
    skillspy::{Recording, command, items},
};
use std::{
    io::{BufRead, BufReader, Read, Write},
    os::unix::process::ExitStatusExt,
    process::{Command, Stdio},
};

fn record(recording: &Recording) -> Command {
    let mut record = command(&["record", "-o"]);
    record
        .arg(recording.path())
        .arg("--")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    record
}

#[test]
fn the_very_first_request_is_traced_behind_a_wrapper() {
    let recording = Recording::of("");
    let mut record = record(&recording);
    record
        .args(["sh", "-c", r#""$0" "$1"; exit 7"#])
        .args([node("24"), fixture("basic.mjs")])
        .env("TRANSPORT", "stdio");
    let mut child = record.spawn().unwrap();
    writeln!(child.stdin.as_ref().unwrap(), "{}", tool_call(1, "hot", json!({ "count": 3 })))
        .unwrap();
    drop(child.stdin.take());
    let output = child.wait_with_output().unwrap();
    assert_eq!(
        (&serde_json::from_slice::<Value>(&output.stdout).unwrap()["id"], output.status.code()),
        (&json!(1), Some(7))
    );
    let report = recording.json();
    assert_eq!(
        (items(&report, "requests").len(), &report["requests"][0]["random_calls"]),
        (1, &json!(3))
    );
}

#[test]
fn signals_reach_the_command_and_its_death_is_passed_back() {
    let recording = Recording::of("");
    let script = "process.on('SIGINT', () => console.log('interrupted')); process.stdin.on('data', () => console.log('ready'))";
    let mut tracer =
        Process(record(&recording).arg(node("22")).args(["-e", script]).spawn().unwrap());
    let mut lines = BufReader::new(tracer.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    writeln!(tracer.0.stdin.as_ref().unwrap()).unwrap();
    assert_eq!(lines.next().unwrap(), "ready");
    tracer.signal(Signal::INT);
    assert_eq!(lines.next().unwrap(), "interrupted");
    tracer.signal(Signal::TERM);
    assert_eq!(
        (lines.next(), tracer.0.wait().unwrap().signal()),
        (None, Some(Signal::TERM.as_raw()))
    );
    assert!(recording.decompressed().contains("target_exited"));
}

#[test]
fn under_sudo_the_command_is_the_callers_and_any_bytes_pass() {
    let recording = Recording::of("");
    let mut record = record(&recording);
    record
        .args([
            "sh",
            "-c",
            "echo $(id -u) $(id -G) $USER $SUDO_UID; grep CapEff /proc/self/status; cat",
        ])
        .current_dir("/");
    let mut tracer =
        Process(record.env("SUDO_UID", "65534").env("SUDO_GID", "65534").spawn().unwrap());
    let (bytes, mut output) = (Vec::from_iter((0..=255).cycle().take(300_000)), Vec::new());
    let (mut input, sent) = (tracer.0.stdin.take().unwrap(), bytes.clone());
    std::thread::spawn(move || input.write_all(&sent));
    tracer.0.stdout.take().unwrap().read_to_end(&mut output).unwrap();
    assert!(output == [&b"65534 65534 nobody\nCapEff:\t0000000000000000\n"[..], &bytes].concat());
    assert!(tracer.0.wait().unwrap().success() && !recording.path().exists());
}

#[test]
fn what_cannot_work_is_refused_before_the_command_starts() {
    refused(
        &mut command(&["record", "-o", "/no/such/folder/a.spy", "--", "echo", "started"]),
        &["cannot write"],
    );
    refused(
        &mut command(&["record", "-o", "/dev/null", "--", "/no/such/program"]),
        &["cannot start"],
    );
    refused(&mut command(&["record", "-o", "/dev/null"]), &["--pid"]);
}
