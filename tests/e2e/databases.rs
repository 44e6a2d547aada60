//! Real clients of real databases, on connections that are older than the trace.
//!
//! The shapes are checked in the recording. It holds no values, so those are checked by giving the
//! same reader the bytes that the fixture saw on its own sockets.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use skillspy_detect::wire::{
    Seen,
    databases::{DatabaseCall, Databases},
};
use skillspy_observation::Activity;
use skillspy_tests::{
    databases::{Database, Security},
    isolate_network, root,
    server::Server,
    skillspy::{Recorder, Recording, blind_spots, items},
};
use std::{collections::BTreeMap, env, fs, thread};

const TENANTS: [&str; 3] = ["quillon", "marrowby", "tessaly"];
const ROUNDS: usize = 10;
/// Enough for one round of each tenant.
const SEED_PIECES: usize = 72;
/// The strings of `clients/commands.mjs` that are parts of keys.
const KEY_LITERALS: &str = "order:\n:profile:\nvisits_\nnews:";

fn start(client: &str, database: &Database, security: Security) -> Server {
    let port = database.port.to_string();
    let tls = if security == Security::Tls { "1" } else { "" };
    let environment = [("CLIENT", client), ("DB_PORT", &port), ("TLS", tls)];
    Server::start("24", "databases/server.mjs", &environment)
}

fn recorded_calls(recording: &Recording) -> Vec<Value> {
    let text = recording.decompressed();
    let events = text.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    events.filter(|event| event["event"] == "call").collect()
}

fn count_shapes(calls: &[Value]) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    for shape in calls.iter().map(|call| call["shape"].as_str().unwrap()) {
        *counts.entry(shape).or_default() += 1;
    }
    counts
}

fn replay(transcript: &[Value]) -> Vec<DatabaseCall> {
    let (mut databases, mut calls) = (Databases::default(), Vec::new());
    databases.learn_literals(KEY_LITERALS);
    let mut take = |seen: Seen| match seen {
        Seen::Database(call) => calls.push(call),
        other => panic!("{:?}", other.gap()),
    };
    for entry in transcript {
        let (stream, fd) = (entry[0].as_u64().unwrap(), -1);
        let bytes = &STANDARD.decode(entry[3].as_str().unwrap()).unwrap();
        let activity = match entry[1] == true {
            true => Activity::Write { stream, fd, bytes },
            false => Activity::Read { stream, fd, bytes },
        };
        databases.observe(activity, (entry[2].as_f64().unwrap() * 1e6) as u64, None, &mut take);
    }
    databases.advance(u64::MAX, &mut take);
    calls
}

/// With `SKILLSPY_REFRESH_SEEDS` set, saves the start of a transcript for the fuzzer and the property
/// tests. Each piece is `W` or `R`, its stream, two bytes of length, and its bytes.
fn refresh_seed(client: &str, transcript: &[Value]) {
    if env::var_os("SKILLSPY_REFRESH_SEEDS").is_none() {
        return;
    }
    let mut seed = Vec::new();
    for entry in &transcript[..SEED_PIECES] {
        let bytes = STANDARD.decode(entry[3].as_str().unwrap()).unwrap();
        seed.extend([if entry[1] == true { b'W' } else { b'R' }, entry[0].as_u64().unwrap() as u8]);
        seed.extend((bytes.len() as u16).to_be_bytes().into_iter().chain(bytes));
    }
    fs::write(root().join("fuzz/seeds/databases").join(client), seed).unwrap();
}

/// A slot's name that starts with `* ` stands for any name with that position.
fn is_as_made(call: &DatabaseCall, made: &Value) -> bool {
    let has_slot = |wanted: &Value| {
        let name = wanted[1].as_str().unwrap();
        let position = name.strip_prefix('*').filter(|rest| rest.starts_with(' '));
        call.slots.iter().any(|slot| {
            wanted[0] == format!("{:?}", slot.kind)
                && position.map_or(*slot.name == *name, |position| slot.name.ends_with(position))
                && wanted[2] == slot.value
        })
    };
    let effect = if call.failed { "failed".into() } else { format!("{:?}", call.effect) };
    made["shape"] == *call.shape
        && made["effect"] == effect
        && items(made, "slots").iter().all(has_slot)
        && items(made, "reply").iter().all(|text| call.reply.iter().any(|cell| *text == cell.text))
}

fn reads_every_call(client: &str, database: impl FnOnce(Security) -> Database, security: Security) {
    isolate_network();
    let database = database(security);
    let server = start(client, &database, security);
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    thread::scope(|scope| {
        for (index, tenant) in TENANTS.into_iter().enumerate() {
            let mut user = server.client(&format!("user-{index}"));
            scope.spawn(move || {
                for n in (0..ROUNDS).map(|round| 48_201 + index * ROUNDS + round) {
                    let input = json!({ "tenant": tenant, "n": n });
                    let response =
                        user.request("tools/call", json!({ "name": "round", "arguments": input }));
                    assert_eq!(response.returned(), true, "{}", response.body);
                }
            });
        }
    });
    let recording = recorder.stop();
    let truth = server.client("user-0").call("truth", json!({}));
    let made = items(&truth, "calls");
    assert!(made.len() > 5 * TENANTS.len() * ROUNDS);

    refresh_seed(client, items(&truth, "transcript"));
    let mut calls = replay(items(&truth, "transcript"));
    for made in made {
        let found = calls.iter().position(|call| is_as_made(call, made));
        let alike = || calls.iter().find(|call| made["shape"] == *call.shape).or(calls.first());
        calls.remove(found.unwrap_or_else(|| panic!("{made} was not read, but {:#?}", alike())));
    }

    assert_eq!(count_shapes(&recorded_calls(&recording)), count_shapes(made));
    assert!(!blind_spots(&recording.json()).contains("database"));
    let text = recording.decompressed();
    for private in TENANTS.into_iter().chain(["note-482"]) {
        assert!(!text.contains(private), "the recording holds {private}");
    }
}

#[test]
fn pg() {
    reads_every_call("pg", Database::postgres, Security::Plain);
}

#[test]
fn ioredis() {
    reads_every_call("ioredis", Database::redis, Security::Plain);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn postgres_js() {
    reads_every_call("postgres", Database::postgres, Security::Plain);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn node_redis() {
    reads_every_call("redis", Database::redis, Security::Plain);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn postgres_over_tls() {
    reads_every_call("pg", Database::postgres, Security::Tls);
    reads_every_call("postgres", Database::postgres, Security::Tls);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn redis_over_tls() {
    reads_every_call("ioredis", Database::redis, Security::Tls);
    reads_every_call("redis", Database::redis, Security::Tls);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn mysql2() {
    reads_every_call("mysql2", |_| Database::mariadb(), Security::Plain);
}

#[test]
#[ignore = "run `cargo xtask test-long`"]
fn mongodb() {
    reads_every_call("mongodb", |_| Database::mongodb(), Security::Plain);
}
