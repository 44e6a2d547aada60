//! The traffic of real clients, which `tests/e2e/databases.rs` has saved.

use super::*;
use serde_json::Value;
use skillspy_testing::pieces;
use std::{collections::BTreeSet, fs, sync::LazyLock};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../..");
const CLIENTS: [&str; 6] = ["pg", "postgres", "ioredis", "redis", "mysql2", "mongodb"];
/// The strings of the fixture that are parts of keys.
const KEY_LITERALS: &str = "order:\n:profile:\nvisits_\nnews:";

/// Whether it is a write, its stream, and its bytes.
type Step = (bool, u64, Vec<u8>);

pub static SEEDS: LazyLock<[Vec<Step>; 6]> = LazyLock::new(|| {
    CLIENTS.map(|client| {
        let seed = fs::read(format!("{ROOT}/fuzz/seeds/databases/{client}")).unwrap();
        let mut bytes = cursor::Cursor(&seed);
        let step = || {
            let ([what, stream], length) = (bytes.array()?, bytes.u16_be()?);
            Some((what == b'W', stream.into(), bytes.take(length.into())?.to_vec()))
        };
        std::iter::from_fn(step).collect()
    })
});

/// A stream's first bytes stay whole: they are how it is recognised, and the probes do not cut them.
pub fn replay(steps: &[Step], cuts: &[usize]) -> Trace {
    let (mut trace, mut joined) = (Trace::idle(), BTreeSet::new());
    trace.databases.learn_literals(KEY_LITERALS);
    for (is_write, stream, bytes) in steps {
        trace.stream = *stream;
        for piece in pieces(bytes, if joined.contains(stream) { cuts } else { &[] }) {
            let is_claimed = if *is_write { trace.write(piece) } else { trace.read(piece) };
            joined.extend(is_claimed.then_some(*stream));
        }
    }
    trace.wait();
    trace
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
    let has_cell = |text: &Value| call.reply.iter().any(|cell| *text == cell.text);
    made["shape"] == *call.shape
        && made["effect"] == outcome(call)
        && made["slots"].as_array().unwrap().iter().all(has_slot)
        && made["reply"].as_array().unwrap().iter().all(has_cell)
}

#[test]
fn each_call_has_the_slots_and_the_reply_that_the_fixture_knew() {
    for (client, steps) in CLIENTS.iter().zip(SEEDS.iter()) {
        let mut calls = replay(steps, &[]).calls;
        let path = format!("{ROOT}/tests/fixtures/databases/made/{client}.jsonl");
        for made in fs::read_to_string(path).unwrap().lines() {
            let made: Value = serde_json::from_str(made).unwrap();
            let Some(index) = calls.iter().position(|call| is_as_made(call, &made)) else {
                let alike = calls.iter().filter(|call| made["shape"] == *call.shape);
                panic!("{client}: {made} is not among {:#?}", Vec::from_iter(alike.map(line)));
            };
            calls.remove(index);
        }
        assert_eq!(calls, [], "{client} did not make these");
    }
}
