//! Real clients of real databases, on connections that are older than the trace.
//!
//! The shapes are checked here, in the recording. That holds no values, so the unit tests of the
//! readers check those, on traffic that these tests save when `SKILLSPY_REFRESH_SEEDS` is set.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use skillspy_tests::{
    databases::{Database, Security},
    fixture, isolate_network, root,
    server::Server,
    skillspy::{Recorder, Recording, blind_spots, items},
    wait_for,
};
use std::{collections::BTreeMap, env, fs, process::Command, thread};

const TENANTS: [&str; 3] = ["quillon", "marrowby", "tessaly"];
const ROUNDS: usize = 10;
/// The second finds its statements prepared.
const ROUNDS_IN_SEED: usize = 2;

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

/// Saves the traffic, and what the fixture says that it was. Each piece of the traffic is `W` or `R`,
/// its stream, two bytes of length, and its bytes.
fn save_seed(client: &str, truth: &Value) {
    let mut seed = Vec::new();
    for entry in items(truth, "transcript") {
        let bytes = STANDARD.decode(entry[2].as_str().unwrap()).unwrap();
        seed.extend([if entry[1] == true { b'W' } else { b'R' }, entry[0].as_u64().unwrap() as u8]);
        seed.extend(u16::try_from(bytes.len()).unwrap().to_be_bytes().into_iter().chain(bytes));
    }
    fs::write(root().join("fuzz/seeds/databases").join(client), seed).unwrap();
    let calls: String = items(truth, "calls").iter().map(|call| format!("{call}\n")).collect();
    fs::write(fixture(&format!("databases/made/{client}.jsonl")), calls).unwrap();
}

/// Shapes need the words of the source, which are known by the time of the first measured place.
fn await_source(recorder: &Recorder) {
    wait_for("the first look at the heap", || {
        // The file is unfinished, so zstd fails after it has given what there is.
        let output = Command::new("zstd").arg("-dc").arg(recorder.recording.path()).output();
        String::from_utf8_lossy(&output.unwrap().stdout).contains(r#""event":"size""#).then_some(())
    });
}

fn reads_every_call(client: &str, database: impl FnOnce(Security) -> Database, security: Security) {
    let is_for_seed =
        env::var_os("SKILLSPY_REFRESH_SEEDS").is_some() && security == Security::Plain;
    let rounds = if is_for_seed { ROUNDS_IN_SEED } else { ROUNDS };
    isolate_network();
    let database = database(security);
    let server = start(client, &database, security);
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    await_source(&recorder);
    thread::scope(|scope| {
        for (index, tenant) in TENANTS.into_iter().enumerate() {
            let mut user = server.client(&format!("user-{index}"));
            scope.spawn(move || {
                for n in (0..rounds).map(|round| 48_201 + index * rounds + round) {
                    let params =
                        json!({ "name": "round", "arguments": { "tenant": tenant, "n": n } });
                    let response = user.request("tools/call", params);
                    assert_eq!(response.returned(), true, "{}", response.body);
                }
            });
        }
    });
    let recording = recorder.stop();
    let truth = server.client("user-0").call("truth", json!({}));
    if is_for_seed {
        save_seed(client, &truth);
    }

    let made = items(&truth, "calls");
    assert!(made.len() > 5 * TENANTS.len() * rounds);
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
