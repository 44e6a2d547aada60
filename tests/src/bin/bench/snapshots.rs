//! `dump` and `find` beside `v8.writeHeapSnapshot`, on one heap and under one load.

use crate::rig::{Rig, ahead_of_the_tracer, median, quantile, resident_megabytes, table, timed};
use serde_json::{Value, json};
use skillspy_tests::{
    load::Load,
    skillspy::{command, dump, items, stdout_of},
};
use std::{
    io::{Seek, Write},
    thread,
    time::Duration,
};

const ROUNDS: usize = 5;
const CALLS_A_SECOND: f64 = 300.0;

fn find(pid: u32) {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(b"order-123456").and_then(|()| stdin.rewind()).unwrap();
    let found: Value = serde_json::from_str(&stdout_of(
        command(&["find", "--format", "json", "--pid", &pid.to_string()]).stdin(stdin),
    ))
    .unwrap();
    assert!(items(&found, "matches").iter().any(|held| held["path"] == "orders[*].id"), "{found}");
}

pub fn run() {
    let rig = Rig::new();
    let server = rig.server(&["--expose-gc"]);
    let (mut client, pid) = (server.client("alice"), server.pid());
    while client.call("fill", json!({ "megabytes": 200 }))["bytes"].as_f64() < Some(194e6) {}
    let load = ahead_of_the_tracer(|| Load::at_rate(&server, "echo", CALLS_A_SECOND));
    thread::sleep(Duration::from_secs(10));
    let mut measure = |name: &str, (times, p99s, growths): &mut (Vec<f64>, Vec<f64>, Vec<f64>)| {
        let (before, _) = (resident_megabytes(pid, "VmRSS:"), load.take_latencies());
        timed(times, || match name {
            "Nothing" => thread::sleep(Duration::from_secs(2)),
            "`dump`" => {
                assert_eq!(dump(pid, &[])["memory"]["answer"]["holder"]["path"], "orders[*]")
            }
            "`find`" => find(pid),
            _ => assert!(client.call("snapshot", json!({})).is_string()),
        });
        load.await_calls(16);
        p99s.push(quantile(load.take_latencies(), 0.99));
        growths.push(resident_megabytes(pid, "VmRSS:") / before);
    };
    let mut rows = ["Nothing", "`dump`", "`find`", "`v8.writeHeapSnapshot`"]
        .map(|name| (name, Default::default()));
    // The snapshot comes last and once, since the server never gets over it.
    for row in (0..3 * ROUNDS).map(|turn| turn % 3).chain([3]) {
        measure(rows[row].0, &mut rows[row].1);
    }
    table(&[
        "Meanwhile",
        "Takes",
        "Faster than the snapshot",
        "The target's p99",
        "Its RSS afterwards",
    ]);
    let snapshot = rows[3].1.0[0];
    for (name, (times, p99s, growths)) in rows {
        let range = format!(
            "{:.1} to {:.1}",
            1e3 * quantile(p99s.clone(), 0.0),
            1e3 * quantile(p99s.clone(), 0.999)
        );
        let time = median(times);
        println!(
            "| {name} | {time:.2} s | {:.1}× | {:.1} ms ({range}) | {:.3}× |",
            snapshot / time,
            1e3 * median(p99s),
            median(growths)
        );
    }
    load.stop();
}
