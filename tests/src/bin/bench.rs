//! The benchmarks of `docs/performance.md`. Each figure is a median, beside a yardstick of the same run.

use serde_json::json;
use skillspy_tests::{
    NODES,
    server::Server,
    skillspy::{Recorder, dump},
};
use std::{
    fs, thread,
    time::{Duration, Instant},
};

const ROUNDS: usize = 5;
const CLIENTS: usize = 16;
const CALLS_EACH: usize = 1000;

fn timed<T>(seconds: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    seconds.push(started.elapsed().as_secs_f64());
    result
}

fn median(mut figures: Vec<f64>) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

fn attaching() {
    println!("| Node | The server's own start | `dump` | `record` is live | `record` exits |");
    println!("|---|---|---|---|---|");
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
    println!("\nLimits of 1 s, 2 s and 2 s: {}\n", if all_met { "met" } else { "NOT met" });
}

/// Of all its threads.
fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    let times =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("schedstat")).ok());
    Duration::from_nanos(
        times.map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()).sum(),
    )
}

/// The server's CPU seconds for a fixed number of echoes.
fn saturate(server: &Server) -> f64 {
    let before = cpu_time(server.pid());
    thread::scope(|scope| {
        for user in 0..CLIENTS {
            let mut client = server.client(&format!("user-{user}"));
            let text = move |call| json!({ "text": format!("message {call} of {user}") });
            scope.spawn(move || {
                (0..CALLS_EACH).for_each(|call| drop(client.call("echo", text(call))))
            });
        }
    });
    (cpu_time(server.pid()) - before).as_secs_f64()
}

fn overhead() {
    let server = Server::start("24", "basic.mjs", &[]);
    saturate(&server);
    let [mut untraced, mut ratios, mut shares, mut lost] = <[Vec<f64>; 4]>::default();
    for _ in 0..ROUNDS {
        let alone = saturate(&server);
        let recorder = Recorder::start(server.pid(), &[]);
        let tracer_before = cpu_time(recorder.process.0.id());
        let traced = saturate(&server);
        shares.push((cpu_time(recorder.process.0.id()) - tracer_before).as_secs_f64() / traced);
        lost.push(recorder.stop().json()["coverage"]["lost_events"].as_f64().unwrap());
        untraced.push(alone * 1e6 / (CLIENTS * CALLS_EACH) as f64);
        ratios.push(traced / alone);
    }
    println!(
        "| Untraced, a request | Traced | The tracer's own CPU | Lost events |\n|---|---|---|---|"
    );
    let (untraced, ratio, share) = (median(untraced), median(ratios), median(shares));
    println!(
        "| {untraced:.0} µs | {ratio:.1}× | {:.0}% of the server's | {} |",
        100.0 * share,
        lost.iter().sum::<f64>()
    );
}

fn main() {
    attaching();
    overhead();
}
