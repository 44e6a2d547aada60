//! Every rule fires on the faulty fixtures, at the lines that they mark, and none on their twins.

use crate::traffic::{self, Crowd, Login, USERS, User};
use rustix::process::Signal;
use serde_json::{Value, json};
use skillspy_tests::{
    bundle, fixture,
    load::Load,
    node,
    server::Server,
    skillspy::{FORMATS, Recorder, Recording, blind_spots, items},
};
use std::{
    collections::BTreeSet, fs, process::Command, sync::atomic::Ordering, thread, time::Duration,
};

const KEY_ON_COMMAND_LINE: &str = "planted-0123456789";
/// The least that the governed groups ever get, which is a part of what these servers would cost.
const IN_WINDOWS: &[&str] = &["--budget", "1"];

/// What goes on while the four users are traced.
#[derive(Clone, Copy, PartialEq)]
enum Scene {
    Ordinary,
    BackToBack,
    /// Other clients call `echo` as fast as they can.
    Saturated,
    /// The tracer is stopped until it loses events, and suspended, in turns.
    Gaps,
    /// The server is a minified bundle with a source map.
    Bundled,
    /// The server runs in a Worker thread.
    InWorker,
    /// The probes are those for a kernel without `bpf_loop`.
    OldLoops,
}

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
    scene: Scene,
    flags: &[&str],
) -> Run {
    let _isolation = (scene != Scene::Saturated).then(skillspy_tests::isolation::timing_sensitive);
    let (upstream, folder) =
        (Server::start("24", "faults/upstream.mjs", &[]), tempfile::tempdir().unwrap());
    let mut path = fixture("faults").join(script);
    if scene == Scene::Bundled {
        path = folder.path().join("server").with_extension(path.extension().unwrap());
        bundle(&format!("faults/{script}"), &path, &["--sourcemap"]);
    }
    let mut command = Command::new(node(node_name));
    command.args((scene == Scene::InWorker).then(|| fixture("lib/in-workers.mjs"))).arg(path);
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
    crowd.pauses_ms = if scene == Scene::BackToBack { 0..1 } else { 5..35 };
    let load = (scene == Scene::Saturated).then(|| Load::saturating(&server, "echo"));
    let recording = thread::scope(|scope| {
        scope.spawn(|| crowd.visit(server.port, login, round));
        let traced = scope.spawn(|| {
            // The server has been serving for a while.
            thread::sleep(Duration::from_secs(1));
            let mut skillspy = skillspy_tests::skillspy::command(&[]);
            skillspy.envs((scene == Scene::OldLoops).then_some(("SKILLSPY_NO_BPF_LOOP", "1")));
            let flags = [&["--duration", "28s"], flags].concat();
            let recorder = Recorder::start_with(skillspy, server.pid(), &flags);
            if scene == Scene::Gaps {
                make_gaps(&recorder, &server);
            }
            recorder.wait()
        });
        let recording = traced.join();
        crowd.is_leaving.store(true, Ordering::Relaxed);
        recording.unwrap()
    });
    load.into_iter().for_each(Load::stop);
    let mut secrets = crowd.secrets.into_inner().unwrap();
    secrets.push(KEY_ON_COMMAND_LINE.into());
    Run { report: recording.json(), recording, secrets }
}

fn make_gaps(recorder: &Recorder, server: &Server) {
    let (mut client, text) = (server.client("bulk"), "x".repeat(3_000_000));
    for signal in [Signal::STOP, Signal::TSTP, Signal::STOP, Signal::TSTP] {
        thread::sleep(Duration::from_secs(3));
        recorder.process.signal(signal);
        (0..7).for_each(|_| drop(client.call("echo", json!({ "text": text }))));
        thread::sleep(Duration::from_secs(1));
        recorder.process.signal(Signal::CONT);
    }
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
    let outputs = FORMATS.map(|format| run.recording.report(format));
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

/// These mostly wait, so the bundle runs beside its original.
fn as_written_and_bundled(check: fn(Scene)) {
    thread::scope(|scope| {
        [Scene::Ordinary, Scene::Bundled].map(|scene| _ = scope.spawn(move || check(scene)))
    });
}

#[test]
fn es_module_faults_are_found_with_both_sides() {
    as_written_and_bundled(check_es_module);
}

fn check_es_module(scene: Scene) {
    let run = run("24", "travel.mjs", Login::Jwt, traffic::travel, scene, &[]);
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
fn es_module_faults_are_found_in_a_worker_and_without_bpf_loop() {
    thread::scope(|scope| {
        scope.spawn(|| check_es_module(Scene::OldLoops));
        check_es_module(Scene::InWorker);
    });
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn commonjs_faults_are_found_in_a_worker() {
    check_commonjs(Scene::InWorker);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_twins_are_quiet_in_a_worker() {
    let scene = Scene::InWorker;
    thread::scope(|scope| {
        scope
            .spawn(|| check_twin("22", "travel-twin.mjs", Login::Jwt, traffic::travel, scene, &[]));
        check_twin("26", "desk-twin.cjs", Login::Tenant, traffic::desk, scene, &[]);
    });
}

#[test]
fn commonjs_faults_are_found() {
    as_written_and_bundled(check_commonjs);
}

fn check_commonjs(scene: Scene) {
    let run = run(
        "20",
        "desk.cjs",
        Login::Tenant,
        traffic::desk,
        scene,
        &["--user-from", "header:x-tenant"],
    );
    check_findings(&run, "desk.cjs");
    check_secrecy(&run);
    ["context.caller", "process.env.ACTING_USER"]
        .iter()
        .for_each(|state| _ = finding(&run.report, "SA-SKL-SESS-001", state));
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn es_module_faults_are_found_beside_saturating_traffic() {
    let run = run("26", "travel.mjs", Login::Jwt, traffic::travel, Scene::Saturated, &[]);
    check_findings(&run, "travel.mjs");
    assert!(blind_spots(&run.report).contains("the owner probes were on for"));
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn commonjs_faults_are_found_beside_saturating_traffic() {
    check_findings(
        &run("musl", "desk.cjs", Login::Tenant, traffic::desk, Scene::Saturated, &[]),
        "desk.cjs",
    );
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_twin_is_quiet_beside_saturating_traffic() {
    let run = run("24", "travel-twin.mjs", Login::Jwt, traffic::travel, Scene::Saturated, &[]);
    check_findings(&run, "travel-twin.mjs");
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn gaps_make_up_no_finding() {
    let check = |script, login, round| {
        let run = run("24", script, login, round, Scene::Gaps, &[]);
        check_findings(&run, script);
        assert!(
            ["fell behind", "paused 2 times"]
                .iter()
                .all(|spot| blind_spots(&run.report).contains(spot))
        );
    };
    thread::scope(|scope| {
        scope.spawn(|| check("travel-twin.mjs", Login::Jwt, traffic::travel as fn(&mut User)));
        check("desk-twin.cjs", Login::Tenant, traffic::desk);
    });
}

fn check_twin(
    node_name: &str,
    script: &str,
    login: Login,
    round: fn(&mut User),
    scene: Scene,
    flags: &[&str],
) {
    let run = run(node_name, script, login, round, scene, flags);
    check_findings(&run, script);
    let status = run.recording.report_command(&["--fail-on", "medium"]).output().unwrap().status;
    assert!(status.success(), "{status}: {}", run.report["coverage"]["gaps"]);
}

#[test]
fn the_es_module_twin_is_quiet() {
    as_written_and_bundled(|scene| {
        check_twin("22", "travel-twin.mjs", Login::Jwt, traffic::travel, scene, &[])
    });
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_es_module_twin_is_quiet_in_windows_and_with_opaque_tokens() {
    check_twin(
        "24",
        "travel-twin.mjs",
        Login::Opaque,
        traffic::travel,
        Scene::Ordinary,
        IN_WINDOWS,
    );
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn the_commonjs_twin_is_quiet() {
    as_written_and_bundled(|scene| {
        check_twin("26", "desk-twin.cjs", Login::Tenant, traffic::desk, scene, &[])
    });
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn with_no_pause_between_calls_the_faults_are_found_and_the_twin_is_quiet() {
    for script in ["travel.mjs", "travel-twin.mjs"] {
        check_findings(
            &run("22", script, Login::Jwt, traffic::travel, Scene::BackToBack, &[]),
            script,
        );
    }
}
