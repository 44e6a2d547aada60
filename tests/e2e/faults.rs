//! Every rule fires on the faulty fixtures, at the lines that they mark, and none on their twins.

use crate::traffic::{self, Crowd, Login, USERS, User};
use serde_json::Value;
use skillspy_tests::{
    fixture, node,
    server::Server,
    skillspy::{Recorder, Recording, items},
};
use std::{collections::BTreeSet, fs, ops::Range, sync::atomic::Ordering, thread, time::Duration};

const KEY_ON_COMMAND_LINE: &str = "planted-0123456789";
const A_FIFTH_OF_THE_TIME: &[&str] = &["--windows", "20"];

const ORDINARY: Range<u64> = 5..35;
const BACK_TO_BACK: Range<u64> = 0..1;

struct Run {
    recording: Recording,
    report: Value,
    secrets: Vec<String>,
}

fn run(
    node_name: &str,
    script: &str,
    login: Login,
    round: fn(&mut User),
    pauses_ms: Range<u64>,
    flags: &[&str],
) -> Run {
    let (upstream, folder) =
        (Server::start("24", "faults/upstream.mjs", &[]), tempfile::tempdir().unwrap());
    let mut command = Server::command(&node(node_name), &format!("faults/{script}"));
    command
        .args(["--key", KEY_ON_COMMAND_LINE])
        .env("UPSTREAM", upstream.port.to_string())
        .env("MEMBERS", USERS.join(","));
    let server = Server::run(
        command
            .env("LOG_FILE", folder.path().join("a.txt"))
            .env("STORE_FILE", folder.path().join("b.json")),
    );
    let mut crowd = Crowd::default();
    crowd.pauses_ms = pauses_ms;
    let recording = thread::scope(|scope| {
        scope.spawn(|| crowd.visit(server.port, login, round));
        let traced = scope.spawn(|| {
            // The server has been serving for a while.
            thread::sleep(Duration::from_secs(1));
            Recorder::start(server.pid(), &[&["--duration", "28s"], flags].concat()).wait()
        });
        let recording = traced.join();
        crowd.is_leaving.store(true, Ordering::Relaxed);
        recording.unwrap()
    });
    let mut secrets = crowd.secrets.into_inner().unwrap();
    secrets.push(KEY_ON_COMMAND_LINE.into());
    Run { report: recording.json(), recording, secrets }
}

pub fn alarms(report: &Value) -> impl Iterator<Item = &Value> {
    items(report, "findings")
        .iter()
        .filter(|finding| !matches!(finding["severity"].as_str(), Some("low" | "info")))
}

fn check_findings(run: &Run, script: &str) {
    let source = fs::read_to_string(fixture("faults").join(script)).unwrap();
    let marks = source
        .lines()
        .enumerate()
        .filter_map(|(index, line)| Some((index + 1, line.split_once(" // expect: ")?.1)));
    let expected: BTreeSet<String> = marks
        .flat_map(|(line, list)| list.split(", ").map(move |mark| format!("{mark} at {line}")))
        .collect();
    let line_of = |finding: &Value| {
        let of_tool = || {
            Some(
                1 + source.lines().position(|line| {
                    line.starts_with(&format!("  {}", finding["tools"][0].as_str().unwrap()))
                })? as u64,
            )
        };
        let is_here = finding["file"].as_str().is_none_or(|file| file.ends_with(script));
        finding["line"].as_u64().or_else(of_tool).filter(|_| is_here).unwrap_or(0)
    };
    let describe = |finding: &Value| {
        format!(
            "{} {} at {}",
            finding["rule"].as_str().unwrap(),
            finding["severity"].as_str().unwrap(),
            line_of(finding)
        )
    };
    let found: BTreeSet<String> = alarms(&run.report).map(describe).collect();
    let (missing, extra): (Vec<_>, Vec<_>) =
        (expected.difference(&found).collect(), found.difference(&expected).collect());
    assert!(
        missing.is_empty() && extra.is_empty(),
        "missing {missing:?}, extra {extra:?}\n{}",
        run.recording.report("text")
    );
    assert!(
        items(&run.report, "requests").len() > 1000
            && items(&run.report, "users").len() >= USERS.len()
    );
}

fn check_secrecy(run: &Run) {
    let outputs =
        ["text", "json", "folded", "flamegraph"].map(|format| run.recording.report(format));
    let everything =
        [run.recording.decompressed(), run.recording.messages.clone(), outputs.concat()].concat();
    let words: BTreeSet<&str> = everything
        .split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-')
        .filter(|word| word.len() >= 8)
        .collect();
    let words = words.into_iter().collect::<Vec<_>>().join(" ");
    run.secrets.iter().for_each(|secret| assert!(!words.contains(secret), "{secret} was recorded"));
    let fractions = run
        .recording
        .decompressed()
        .split("0.")
        .filter(|rest| rest.bytes().take_while(u8::is_ascii_digit).count() > 8)
        .count();
    assert_eq!(fractions, 0, "a drawn number was recorded");
}

fn finding<'a>(report: &'a Value, rule: &str, state: &str) -> &'a Value {
    let found = items(report, "findings")
        .iter()
        .find(|finding| finding["rule"] == rule && finding["state"] == state);
    found.unwrap_or_else(|| panic!("no {rule} at {state}"))
}

#[test]
fn es_module_faults_are_found_with_both_sides() {
    let run = run("24", "travel.mjs", Login::Jwt, traffic::travel, ORDINARY, &[]);
    check_findings(&run, "travel.mjs");
    check_secrecy(&run);
    let sides = [
        ("SA-SKL-SESS-001", "currentUser", "whoami", "whoami"),
        ("SA-SKL-MEM-004", "history", "chat", "chat"),
        ("SA-SKL-MEM-001", "lastResults", "search", "first_result"),
        ("SA-SKL-MEM-002", "carts", "open_cart", "view_cart"),
    ];
    for (rule, state, writer, reader) in sides {
        let evidence = items(finding(&run.report, rule, state), "evidence");
        let has_stack = |tool: &str| {
            evidence.iter().any(|seen| {
                seen["tool"] == tool
                    && seen["stack"].to_string().contains(&format!(r#""function":"{tool}""#))
            })
        };
        assert!(has_stack(writer) && has_stack(reader), "{rule}: {evidence:?}");
        assert!(evidence.iter().any(|seen| seen["user"] != evidence[0]["user"]));
    }
    let random = finding(&run.report, "SA-SKL-SESS-003", "bookings");
    assert!(
        random["function"] == "makeBookingId"
            && random["confidence"] == "proven"
            && items(random, "tools").contains(&"pay".into())
    );
    let wrong = |call: &&Value| {
        call["credential"]["user"].is_string()
            && call["user"].is_string()
            && call["credential"]["user"] != call["user"]
    };
    assert!(items(&run.report, "upstream").iter().any(|call| wrong(&call)));
    check_config(&run.recording);
}

/// The config applies to a recording that was made without it.
fn check_config(recording: &Recording) {
    let config = recording.folder().join("skillspy.toml");
    let text = "shared_state = ['history']\nprivate_tools = ['weather']\n[handle_ages]\nstart_booking = '1ms'\n\
        [[workflow]]\nsteps = ['start_booking', 'pay', 'issue_ticket']\n[[silence]]\nrule = 'sa-skl-sess-003'\nreason = 'being fixed'\n";
    fs::write(&config, text).unwrap();
    let output = recording
        .report_command(&[
            "--format",
            "json",
            "--fail-on",
            "Critical",
            "--config",
            config.to_str().unwrap(),
        ])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(finding(&report, "SA-SKL-SESS-002", "bookings")["severity"], "critical");
    finding(&report, "SPY-HANDLE-003", "bookings");
    assert_eq!(
        items(&report, "silenced")
            .iter()
            .map(|finding| finding["reason"].as_str().unwrap())
            .collect::<BTreeSet<_>>(),
        ["being fixed", "shared on purpose"].into()
    );
}

#[test]
fn commonjs_faults_are_found() {
    let run = run(
        "20",
        "desk.cjs",
        Login::Tenant,
        traffic::desk,
        ORDINARY,
        &["--user-from", "header:x-tenant"],
    );
    check_findings(&run, "desk.cjs");
    check_secrecy(&run);
    ["context.caller", "process.env.ACTING_USER"]
        .iter()
        .for_each(|state| _ = finding(&run.report, "SA-SKL-SESS-001", state));
}

#[test]
fn es_module_faults_are_found_in_windows() {
    let run = run("26", "travel.mjs", Login::Jwt, traffic::travel, ORDINARY, A_FIFTH_OF_THE_TIME);
    check_findings(&run, "travel.mjs");
    let on_ns = |group: &str| run.report["coverage"]["probes_on_ns"][group].as_f64().unwrap();
    assert!(
        ["owners", "maps", "watchpoints"]
            .iter()
            .all(|group| (0.1..0.24).contains(&(on_ns(group) / on_ns("wire"))))
    );
}

#[test]
fn commonjs_faults_are_found_in_windows() {
    check_findings(
        &run("musl", "desk.cjs", Login::Tenant, traffic::desk, ORDINARY, A_FIFTH_OF_THE_TIME),
        "desk.cjs",
    );
}

fn check_twin(node_name: &str, script: &str, login: Login, round: fn(&mut User), flags: &[&str]) {
    let run = run(node_name, script, login, round, ORDINARY, flags);
    check_findings(&run, script);
    assert!(
        run.recording.report_command(&["--fail-on", "medium"]).output().unwrap().status.success()
    );
}

#[test]
fn the_es_module_twin_is_quiet() {
    check_twin("22", "travel-twin.mjs", Login::Jwt, traffic::travel, &[]);
}

#[test]
fn the_es_module_twin_is_quiet_in_windows_and_with_opaque_tokens() {
    check_twin("24", "travel-twin.mjs", Login::Opaque, traffic::travel, A_FIFTH_OF_THE_TIME);
}

#[test]
fn the_commonjs_twin_is_quiet() {
    check_twin("26", "desk-twin.cjs", Login::Tenant, traffic::desk, &[]);
}

#[test]
fn with_no_pause_between_calls_the_faults_are_found_and_the_twin_is_quiet() {
    for script in ["travel.mjs", "travel-twin.mjs"] {
        check_findings(&run("22", script, Login::Jwt, traffic::travel, BACK_TO_BACK, &[]), script);
    }
}
