//! The benchmarks of `docs/performance.md`. Each figure is a median, beside a yardstick of the same run.

use serde_json::json;
use skillspy_tests::{
    NODES,
    server::Server,
    skillspy::{Recorder, dump},
};
use std::time::Instant;

const ROUNDS: usize = 5;

fn timed<T>(seconds: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    seconds.push(started.elapsed().as_secs_f64());
    result
}

fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[seconds.len() / 2]
}

fn main() {
    println!(
        "| Node | The server's own start | `dump` | `record` is live | `record` exits |\n|---|---|---|---|---|"
    );
    let mut all_met = true;
    for node in NODES {
        let [mut starts, mut dumps, mut attaches, mut exits] = Default::default();
        for _ in 0..ROUNDS {
            let server = timed(&mut starts, || Server::start(node, "basic.mjs", &[]));
            server.client("alice").call("note", json!({}));
            timed(&mut dumps, || dump(server.pid(), &[]));
            let recorder = timed(&mut attaches, || Recorder::start(server.pid(), &[]));
            timed(&mut exits, || recorder.stop());
        }
        let [start, dump, attach, exit] = [starts, dumps, attaches, exits].map(median);
        let cell = |seconds: f64| format!("{seconds:.2} s ({:.1}×)", seconds / start);
        println!("| {node} | {start:.2} s | {} | {} | {} |", cell(dump), cell(attach), cell(exit));
        all_met &= dump < 1.0 && attach < 2.0 && exit < 2.0;
    }
    println!("\nLimits of 1 s, 2 s and 2 s: {}", if all_met { "met" } else { "NOT met" });
}
