//! The tracer's own cost beside large servers from npm, which three users call at a human pace.

use crate::rig::{cpu_seconds, resident_megabytes, table};
use serde_json::json;
use skillspy_tests::{
    npm_servers::{PORT, Setup, USERS, firecrawl, gitlab, keep_calling},
    server::Server,
    skillspy::{Recorder, items},
};
use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

const WARM_UP: Duration = Duration::from_secs(4);
/// The attach and the first heap histogram are over by then.
const OPENING: Duration = Duration::from_secs(5);
const TRACED: Duration = Duration::from_secs(30);

fn trace(name: &str, server: &Server) {
    let (started, served_before) = (Instant::now(), cpu_seconds(server.pid()));
    let recorder = Recorder::start(server.pid(), &[]);
    let tracer = recorder.process.0.id();
    let attaching = cpu_seconds(tracer);
    thread::sleep(OPENING.saturating_sub(started.elapsed()));
    let opening = cpu_seconds(tracer);
    thread::sleep(TRACED.saturating_sub(started.elapsed()));
    let (own, peak) = (cpu_seconds(tracer), resident_megabytes(tracer, "VmHWM:"));
    let served = cpu_seconds(server.pid()) - served_before;
    let percent = |seconds: f64| 100.0 * seconds / TRACED.as_secs_f64();
    let report = recorder.stop().json();
    println!(
        "| {name} | {:.0} MB | {:.0} | {:.1}% | **{:.1}%** ({:.1}%) | {:.2} s | {:.1}% | **{peak:.0} MB** | {:.2}× |",
        report["memory"]["heap_bytes"].as_f64().unwrap() / 1e6,
        items(&report, "requests").len() as f64 / TRACED.as_secs_f64(),
        percent(served),
        percent(own),
        100.0 * report["coverage"]["tracer_share"].as_f64().unwrap_or(f64::NAN),
        attaching,
        100.0 * (own - opening) / (TRACED - OPENING).as_secs_f64(),
        peak / resident_megabytes(server.pid(), "VmHWM:"),
    );
}

fn measure(name: &str, mut setup: Setup) {
    let server = Server::run_on(PORT, &mut setup.command);
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for user in &USERS {
            scope.spawn(|| keep_calling(&setup.script, user, &is_over));
        }
        thread::sleep(WARM_UP);
        let traced = scope.spawn(|| trace(name, &server)).join();
        is_over.store(true, Ordering::Relaxed);
        traced.unwrap();
    });
}

fn heading() {
    table(&[
        "Server",
        "Heap",
        "Requests a second",
        "Its CPU",
        "Tracer's CPU (as reported)",
        "Of that, attaching",
        "Its CPU after 5 s",
        "Tracer's peak RSS",
        "Of the server's",
    ]);
}

pub fn run() {
    heading();
    measure("mcp-gitlab", gitlab());
    measure("firecrawl-mcp", firecrawl());
}

/// The same rate of calls, with ten times the heap and ten times the users.
pub fn ten_times() {
    heading();
    for (megabytes, users) in [(60, 3), (600, 30)] {
        let server = Server::start(
            "24",
            "bench/skill.cjs",
            &[("NODE_OPTIONS", "--max-old-space-size=4096")],
        );
        let mut clients =
            Vec::from_iter((0..users).map(|user| server.client(&format!("user-{user}"))));
        while clients[0].call("fill", json!({ "megabytes": megabytes }))["bytes"].as_f64()
            < Some(0.97e6 * f64::from(megabytes))
        {}
        thread::scope(|scope| {
            let tracing = scope.spawn(|| trace(&format!("{users} users"), &server));
            for turn in (0..).take_while(|_| !tracing.is_finished()) {
                let text = format!("message {:016x}", fastrand::u64(..));
                clients[turn % users].call("echo", json!({ "text": text }));
                thread::sleep(Duration::from_millis(40));
            }
        });
    }
}
