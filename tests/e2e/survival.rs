//! Whatever is done to the tracer, the target serves every call and gets its code back.

use rustix::process::Signal;
use serde_json::json;
use skillspy_tests::{
    Process, fixture,
    load::{Load, seen_share},
    node,
    server::Server,
    skillspy::{Recorder, binary, blind_spots, command, items, stdout_of},
    wait_for,
};
use std::{
    process::{Command, Stdio},
    thread,
    time::Duration,
};

const CALLS_A_SECOND: f64 = 200.0;

/// `ordeal` runs under load, of which each call is checked.
fn survives(mut server: Server, ordeal: impl FnOnce(&Server, &Load)) {
    let load = Load::at_rate(&server, "echo", CALLS_A_SECOND);
    ordeal(&server, &load);
    load.await_calls(20);
    load.stop();
    wait_for("the code to be restored", || server.breakpoints().is_empty().then_some(()));
    assert!(server.is_alive());
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn a_hundred_attaches_and_detaches() {
    attaches_and_detaches(100);
}

#[test]
fn ten_attaches_and_detaches() {
    attaches_and_detaches(10);
}

fn attaches_and_detaches(count: usize) {
    survives(Server::start("24", "basic.mjs", &[]), |server, load| {
        let cycles = || {
            for _ in 0..count / 2 {
                let recorder = Recorder::start(server.pid(), &[]);
                load.await_calls(10);
                assert!(!recorder.stop().messages.contains("saved 0 requests"));
            }
        };
        // Two at a time, so that one's probes also come and go under the other's.
        thread::scope(|scope| [scope.spawn(cycles), scope.spawn(cycles)].map(drop));
    });
}

#[test]
fn kill_9_at_random_moments() {
    survives(Server::start("22", "basic.mjs", &[]), |server, _| {
        let mut moments = fastrand::Rng::with_seed(9);
        for round in 0..16 {
            let pid = server.pid().to_string();
            let tracer = if round % 2 == 0 {
                let mut record = command(&["record", "-o", "/dev/null", "--pid", &pid]);
                Process(record.stderr(Stdio::null()).spawn().unwrap())
            } else {
                // A small budget has probes coming and going all the time.
                Recorder::start(server.pid(), &["--budget", "1"]).process
            };
            thread::sleep(Duration::from_millis(moments.u64(..1000)));
            tracer.signal(Signal::KILL);
        }
    });
}

#[test]
fn a_stopped_tracer() {
    survives(Server::start("26", "basic.mjs", &[]), |server, load| {
        let recorder = Recorder::start(server.pid(), &[]);
        recorder.process.signal(Signal::STOP);
        let mut client = server.client("alice");
        (0..12).for_each(|_| drop(client.call("large", json!({ "bytes": 4_000_000 }))));
        load.await_calls(200);
        recorder.process.signal(Signal::CONT);
        load.await_calls(200);
        let recording = recorder.stop();
        let report = recording.json();
        assert!(
            blind_spots(&report).contains("fell behind") && items(&report, "findings").is_empty()
        );
        assert_eq!(
            recording.report_command(&["--fail-on", "low"]).output().unwrap().status.code(),
            Some(3)
        );
    });
}

#[test]
fn two_tracers_at_once() {
    survives(Server::start("20", "basic.mjs", &[]), |server, load| {
        let [first, second] = [(); 2].map(|()| Recorder::start(server.pid(), &["--budget", "100"]));
        let mut client = server.client("alice");
        client.call("hot", json!({ "count": 7 }));
        load.await_calls(200);
        let first = first.stop().json();
        client.call("hot", json!({ "count": 7 }));
        for (report, calls) in [(first, 7), (second.stop().json(), 14)] {
            assert_eq!((seen_share(&report), &report["random"][0]["calls"]), (1.0, &json!(calls)));
        }
    });
}

fn a_heap_that_is_compacted_all_the_time(name: &str) {
    let mut stressed = Command::new(node(name));
    survives(
        Server::run(stressed.arg("--stress-compaction").arg(fixture("basic.mjs"))),
        |server, load| {
            // A heap that moves during every scan fails its invariants, and is refused.
            let recorder = wait_for("a scan between collections", || {
                let attempt = Recorder::try_start(command(&[]), server.pid(), &["--budget", "100"]);
                attempt.map_err(|refusal| assert!(refusal.contains("try again"), "{refusal}")).ok()
            });
            let mut client = server.client("alice");
            for round in 0..30 {
                client.call("note", json!({ "text": format!("note number {round}") }));
                load.await_calls(10);
            }
            let report = recorder.stop().json();
            let notes = items(&report, "state").iter().find(|row| row["path"] == "notes");
            let is_listed = notes.is_some_and(|notes| notes["size_last"].as_u64() <= Some(30));
            assert!(
                is_listed || blind_spots(&report).contains("compacted"),
                "{}",
                report["coverage"]
            );
            assert_eq!((seen_share(&report), &report["findings"]), (1.0, &json!([])));
        },
    );
}
on_each_node!(a_heap_that_is_compacted_all_the_time, long);

#[test]
fn a_full_disk() {
    survives(Server::start("24", "basic.mjs", &[]), |server, _| {
        let folder = tempfile::tempdir().unwrap();
        let script = r#"mount -t tmpfs -o size=64k none "$1"; "$0" record --pid "$2" -o "$1/full.spy" 2>&1
            echo "exit status $?"; "$0" report "$1/full.spy""#;
        let mut shell = Command::new("unshare");
        shell.args(["--mount", "sh", "-c", script]).arg(binary()).arg(folder.path());
        let output = stdout_of(shell.arg(server.pid().to_string()));
        for part in ["No space left", "exit status 2", "cut off", "load-0"] {
            assert!(output.contains(part), "no `{part}` in: {output}");
        }
    });
}
