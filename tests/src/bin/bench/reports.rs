//! `report` on long recordings. Each is a real one, with every request followed, over and over.

use crate::rig::{median, table, timed};
use serde_json::Value;
use skillspy_tests::{
    load::Load,
    server::Server,
    skillspy::{FORMATS, Recorder, Recording, stdout_of},
};
use std::{
    io::{BufWriter, Write},
    process::{Command, Stdio},
};

const SIZES: [u64; 2] = [100_000, 1_000_000];
const ROUNDS: usize = 3;
const SAMPLE_CALLS: u64 = 10_000;
/// These are said once.
const DEFINITIONS: [&str; 6] = ["frame", "stack", "place", "source_line", "probes", "end"];

/// Moves an event to a later round.
fn shift(value: &mut Value, nanos: u64, requests: u64) {
    let fields: Vec<(&str, &mut Value)> = match value {
        Value::Object(fields) => {
            fields.iter_mut().map(|(key, value)| (key.as_str(), value)).collect()
        }
        Value::Array(items) => items.iter_mut().map(|item| ("", item)).collect(),
        _ => return,
    };
    for (key, value) in fields {
        match (key, value.as_u64()) {
            ("at_ns" | "from_ns" | "began_ns", Some(at_ns)) => *value = (at_ns + nanos).into(),
            ("seq" | "request", Some(seq)) => *value = (seq + requests).into(),
            _ => shift(value, nanos, requests),
        }
    }
}

fn repeated(sample: &str, size: u64) -> Recording {
    let (header, events) = sample.split_once('\n').unwrap();
    let mut events: Vec<Value> =
        events.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let end = events.pop().unwrap();
    events.retain(|event| event["on"] != false);
    let requests = events.iter().filter(|event| event["event"] == "request").count() as u64;
    let recording = Recording::of("");
    let mut zstd = Command::new("zstd")
        .args(["-1qfo"])
        .arg(recording.path())
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    let mut out = BufWriter::new(zstd.stdin.take().unwrap());
    writeln!(out, "{header}").unwrap();
    'rounds: loop {
        for event in &mut events {
            if event["event"] == "request" && event["seq"].as_u64() > Some(size) {
                break 'rounds;
            }
            writeln!(out, "{event}").unwrap();
            shift(event, end["at_ns"].as_u64().unwrap(), requests);
        }
        events.retain(|event| !DEFINITIONS.iter().any(|name| event["event"] == *name));
    }
    writeln!(out, "{end}").unwrap();
    drop(out);
    assert!(zstd.wait().unwrap().success());
    recording
}

pub fn run() {
    let server = Server::start("24", "bench/skill.cjs", &[]);
    let recorder = Recorder::start(server.pid(), &["--budget", "100"]);
    let load = Load::saturating(&server, "echo");
    load.await_calls(SAMPLE_CALLS);
    load.stop();
    let sample = recorder.stop().decompressed();
    let recordings = SIZES.map(|size| repeated(&sample, size));
    assert!(recordings[0].report("text").contains(&format!("{} requests", SIZES[0])));

    table(&["`--format`", "100,000 requests", "1,000,000"]);
    for format in FORMATS {
        let mut seconds = [Vec::new(), Vec::new()];
        for _ in 0..ROUNDS {
            for (recording, seconds) in recordings.iter().zip(&mut seconds) {
                timed(seconds, || {
                    stdout_of(&mut recording.report_command(&[
                        "--format",
                        format,
                        "-o",
                        "/dev/null",
                    ]))
                });
            }
        }
        let [small, large] = seconds.map(median);
        println!("| `{format}` | **{small:.2} s** | {large:.1} s (**{:.1}×**) |", large / small);
    }
}
