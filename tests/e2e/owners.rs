//! Each Math.random call goes to the request that made it, through every kind of asynchronous hop.

use serde_json::{Value, json};
use skillspy_tests::{
    client::{Client, tool_call},
    server::Server,
    skillspy::{Recorder, items},
};
use std::{collections::BTreeMap, ops::Range, thread};

const KINDS: [&str; 14] = [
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

fn load(server: &mut Server, clients: &mut [Client], ids: Range<u64>, kinds: &[&'static str]) {
    let settle = tool_call("settle", "settle", json!({})).to_string();
    if clients.is_empty() {
        for id in ids.start..ids.end + IN_FLIGHT {
            if id >= ids.start + IN_FLIGHT {
                assert!(server.read_stdout()["result"]["isError"].is_null());
            }
            if id < ids.end {
                server.write_stdin(format!("{}\n", message(id, kinds)).as_bytes());
            }
        }
        server.write_stdin(format!("{settle}\n").as_bytes());
        return drop(server.read_stdout());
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
    assert!(clients[0].post(&settle).returned().as_u64() > Some(10), "too few forced collections");
}

#[derive(Debug, Default)]
struct Score {
    right: u64,
    unknown: u64,
    wrong: u64,
}

fn trace(
    node: &str,
    transport: &str,
    als: &str,
    kinds: &[&'static str],
) -> BTreeMap<&'static str, Score> {
    let mut server = Server::start(node, "owners.mjs", &[("TRANSPORT", transport), ("ALS", als)]);
    let count = if transport == "stdio" { 0 } else { IN_FLIGHT };
    let mut clients: Vec<Client> =
        (0..count).map(|index| server.client(&plan(index, kinds).0)).collect();
    load(&mut server, &mut clients, WARM_UP, kinds);
    let user_from: &[&str] = if transport == "stdio" { &["--user-from", "meta:user"] } else { &[] };
    let recorder = Recorder::start(server.pid(), &[&["--budget", "100"], user_from].concat());
    load(&mut server, &mut clients, MEASURED, kinds);
    let report = recorder.stop().json();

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
    scores
}

fn check_all_kinds(node: &str, transport: &str) {
    for als in ["", "1"] {
        let scores = trace(node, transport, als, &KINDS);
        let share = |right: u64, all: u64| right as f64 / all as f64;
        let each = scores
            .values()
            .all(|score| share(score.right, score.right + score.unknown + score.wrong) >= 0.99);
        let overall =
            share(scores.values().map(|score| score.right).sum(), MEASURED.end - MEASURED.start);
        assert!(each && overall >= 0.995, "ALS={als}: {scores:?}");
    }
}

fn over_http(node: &str) {
    check_all_kinds(node, "http");
}
on_each_node!(over_http);

fn over_stdio(node: &str) {
    check_all_kinds(node, "stdio");
}
on_each_node!(over_stdio);

fn bare_ticks_are_never_wrong(node: &str) {
    for transport in ["http", "stdio"] {
        let scores = trace(node, transport, "", &[&KINDS[..], &["bare_ticks"]].concat());
        assert!(scores.values().all(|score| score.wrong == 0), "{transport}: {scores:?}");
    }
}
on_each_node!(bare_ticks_are_never_wrong);
