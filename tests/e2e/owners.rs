//! Each Math.random call goes to the request that made it, through every kind of asynchronous hop.

use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, tool_call},
    contained, fixture, node,
    server::Server,
    skillspy::{Recorder, Recording, blind_spots, items},
};
use std::{collections::BTreeMap, ops::Range, thread};

pub const KINDS: [&str; 14] = [
    "timer",
    "sleep",
    "resolved",
    "immediate",
    "tick",
    "fs_promise",
    "fs_callback",
    "crypto",
    "all",
    "rejection",
    "mutex",
    "forget",
    "await_in_callback",
    "chains",
];
const IN_FLIGHT: u64 = 48;
const WARM_UP: Range<u64> = 1000..1960;
const MEASURED: Range<u64> = 10_000..12_800;

/// What request `id` asks for. Concurrent requests differ in all three.
fn plan(id: u64, kinds: &[&'static str]) -> (String, &'static str, u64) {
    (
        format!("user-{}", id % IN_FLIGHT),
        kinds[(id + id / IN_FLIGHT) as usize % kinds.len()],
        1 + id % 7,
    )
}

fn message(id: u64, kinds: &[&'static str]) -> Value {
    let (user, kind, draws) = plan(id, kinds);
    let mut call = tool_call(id, kind, json!({ "draws": draws }));
    call["params"]["_meta"] = json!({ "user": user });
    call
}

/// Returns how many garbage collections the server has forced since it started.
fn load(
    server: &mut Server,
    clients: &mut [Client],
    ids: Range<u64>,
    kinds: &[&'static str],
) -> u64 {
    let settle = tool_call("settle", "settle", json!({})).to_string();
    if clients.is_empty() {
        // The first chunk has all that may be in flight, and each later one a quarter of that.
        let (mut unsent, mut open) = (ids.clone(), 0);
        while open > 0 || !unsent.is_empty() {
            if open <= IN_FLIGHT * 3 / 4 {
                let lines: Vec<String> = unsent
                    .by_ref()
                    .take((IN_FLIGHT - open) as usize)
                    .map(|id| format!("{}\n", message(id, kinds)))
                    .collect();
                server.write_stdin(lines.concat().as_bytes());
                open += lines.len() as u64;
            }
            assert!(server.read_stdout()["result"]["isError"].is_null());
            open -= 1;
        }
        server.write_stdin(format!("{settle}\n").as_bytes());
        let reply = server.read_stdout();
        return reply["result"]["content"][0]["text"].as_str().unwrap().parse().unwrap();
    }
    thread::scope(|scope| {
        for (index, client) in clients.iter_mut().enumerate() {
            let own = ids.clone().filter(move |id| id % IN_FLIGHT == index as u64);
            scope.spawn(move || {
                own.for_each(|id| {
                    assert_eq!(
                        client.post(&message(id, kinds).to_string()).returned(),
                        plan(id, kinds).2
                    )
                });
            });
        }
    });
    clients[0].post(&settle).returned().as_u64().unwrap()
}

#[derive(Debug, Default)]
struct Score {
    right: u64,
    unknown: u64,
    wrong: u64,
}

fn start(node: &str, transport: &str, als: &str) -> Server {
    Server::start(node, "owners.mjs", &[("TRANSPORT", transport), ("ALS", als)])
}

/// Calls go to `door`, which is the server or a tunnel to it.
fn trace(
    door: &mut Server,
    pid: u32,
    kinds: &[&'static str],
) -> (BTreeMap<&'static str, Score>, Recording) {
    let count = if door.port == 0 { 0 } else { IN_FLIGHT };
    let mut clients: Vec<Client> =
        (0..count).map(|index| door.client(&plan(index, kinds).0)).collect();
    let before = load(door, &mut clients, WARM_UP, kinds);
    let user_from: &[&str] = if door.port == 0 { &["--user-from", "meta:user"] } else { &[] };
    let recorder = Recorder::start(pid, &[&["--budget", "100"], user_from].concat());
    let collections = load(door, &mut clients, MEASURED, kinds) - before;
    assert!(collections > 10, "only {collections} forced collections fell into the trace");
    let recording = recorder.stop();
    let report = recording.json();

    let traced: BTreeMap<&str, &Value> = items(&report, "requests")
        .iter()
        .map(|request| (request["rpc_id"].as_str().unwrap(), request))
        .collect();
    let mut scores: BTreeMap<&str, Score> = BTreeMap::new();
    for id in MEASURED {
        let (user, kind, draws) = plan(id, kinds);
        let (request, score) = (traced[&*id.to_string()], scores.entry(kind).or_default());
        assert_eq!((&request["user"], &request["tool"]), (&json!(user), &json!(kind)));
        match request["random_calls"].as_u64() {
            None => score.unknown += 1,
            Some(counted) if counted == draws => score.right += 1,
            Some(_) => score.wrong += 1,
        }
    }
    (scores, recording)
}

fn check_through(door: &mut Server, pid: u32) -> Recording {
    let (scores, recording) = trace(door, pid, &KINDS);
    let share = |right: u64, all: u64| right as f64 / all as f64;
    let each = scores
        .values()
        .all(|score| share(score.right, score.right + score.unknown + score.wrong) >= 0.99);
    let overall =
        share(scores.values().map(|score| score.right).sum(), MEASURED.end - MEASURED.start);
    assert!(each && overall >= 0.995, "{scores:?}");
    recording
}

fn check(mut server: Server) -> Recording {
    let pid = server.pid();
    check_through(&mut server, pid)
}

fn check_all_kinds(node: &str, transport: &str) {
    ["", "1"].into_iter().for_each(|als| drop(check(start(node, transport, als))));
}

fn over_http(node: &str) {
    check_all_kinds(node, "http");
}
on_each_node!(over_http, long);

fn over_stdio(node: &str) {
    check_all_kinds(node, "stdio");
}
on_each_node!(over_stdio, long);

fn bare_ticks_are_never_wrong(node: &str) {
    for transport in ["http", "stdio"] {
        let mut server = start(node, transport, "");
        let pid = server.pid();
        let (scores, _) = trace(&mut server, pid, &[&KINDS[..], &["bare_ticks"]].concat());
        assert!(scores.values().all(|score| score.wrong == 0), "{transport}: {scores:?}");
    }
}
on_each_node!(bare_ticks_are_never_wrong, long);

#[test]
fn over_https() {
    let server = Server::start("22", "owners.mjs", &[("SECURE", "https")]);
    check_through(&mut server.with_helper("lib/tunnel.mjs", &[]), server.pid());
}

fn in_a_worker(node: &str) {
    check(Server::run(&mut crate::workers::in_workers(node, &["owners.mjs"])));
}
on_each_node!(in_a_worker, long);

#[test]
fn behind_express() {
    check(Server::start("24", "owners.mjs", &[("FRONT", "express")]));
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn behind_hono() {
    check(Server::start("22", "owners.mjs", &[("FRONT", "hono")]));
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn behind_fastify() {
    check(Server::start("26", "owners.mjs", &[("FRONT", "fastify")]));
}

#[test]
fn in_a_pid_namespace_behind_wrappers() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"npx --offline --call "$1 --expose-gc $2"; exit"#;
    check(Server::run(
        contained(script).args([node("24"), fixture("owners.mjs")]).current_dir(&folder),
    ));
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn on_a_shared_libnode() {
    let report = check(start("shared", "http", "")).json();
    assert!(
        report["random"][0]["function"] == "draw" && !blind_spots(&report).contains("stripped")
    );
}

#[test]
fn on_debians_stripped_libnode() {
    let recording =
        check(Server::run(Server::command(&node("debian"), "owners.mjs").env("TRANSPORT", "http")));
    assert!(
        recording.json()["random"][0]["function"] == "draw"
            && recording.report("folded").contains(";Builtins_")
    );
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn beside_a_worker_that_is_sampled_and_listed() {
    for name in [skillspy_tests::OLDEST_NODE, skillspy_tests::NEWEST_NODE] {
        let recording = check(Server::start(name, "deployed/threads.mjs", &[]));
        let (report, folded) = (recording.json(), recording.report("folded"));
        let rows = items(&report, "state").iter().filter(|row| row["path"] == "results");
        let mut sizes: Vec<_> =
            rows.map(|row| (row["worker"].as_u64(), row["size_last"].as_u64().unwrap())).collect();
        sizes.sort_unstable();
        assert_eq!(sizes, [(None, 1), (Some(1), 3)], "{name}");
        let crunching: Vec<&str> =
            folded.lines().filter(|line| line.contains("crunch (threads.mjs:")).collect();
        assert!(
            !crunching.is_empty()
                && crunching.iter().all(|line| line.starts_with("(Worker threads);")),
            "{folded}"
        );
    }
}
