//! Servers on one core, and their clients, their upstream and the tracer on another.

use nix::time::ClockId;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};
use skillspy_tests::{fixture, node, server::Server};
use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};
use tempfile::TempDir;

/// As long as the governor averages over.
pub const ROUND: Duration = Duration::from_secs(10);
/// Twins on one core have half of it each.
pub const HALF_THE_DEFAULT: &[&str] = &["--budget", "2.5"];

pub struct Rig {
    server_core: usize,
    client_core: usize,
    upstream: u16,
    folder: TempDir,
    /// With the port of a Postgres, its servers are those that query it.
    pub postgres: Option<u16>,
}

fn move_to(core: usize) {
    let mut cores = CpuSet::new();
    cores.set(core);
    sched_setaffinity(None, &cores).unwrap();
}

/// The threads that `start` starts do not wait for the tracer, as they would not on another host.
pub fn ahead_of_the_tracer<T>(start: impl FnOnce() -> T) -> T {
    let set_niceness =
        |niceness| rustix::process::setpriority_process(Some(gettid()), niceness).unwrap();
    set_niceness(-20);
    let started = start();
    set_niceness(0);
    started
}

/// Answers each request head, which also makes it a collector that throws spans away.
fn answer(mut stream: TcpStream) {
    const REPLY: &[u8] =
        b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}";
    let mut bytes = vec![0; 1 << 20];
    while let Ok(length @ 1..) = stream.read(&mut bytes) {
        let is_head =
            [&b"GET /"[..], b"POST /"].iter().any(|start| bytes[..length].starts_with(start));
        if is_head && stream.write_all(REPLY).is_err() {
            return;
        }
    }
}

impl Rig {
    /// Moves the calling thread, and so all that it starts, to the clients' core.
    pub fn new() -> Self {
        let allowed = sched_getaffinity(None).unwrap();
        let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        let [server_core, .., client_core] = cores[..] else { panic!("this needs two cores") };
        move_to(client_core);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let upstream = listener.local_addr().unwrap().port();
        let serve = move || {
            listener.incoming().flatten().for_each(|stream| drop(thread::spawn(|| answer(stream))))
        };
        ahead_of_the_tracer(|| thread::spawn(serve));
        Self {
            server_core,
            client_core,
            upstream,
            folder: tempfile::tempdir().unwrap(),
            postgres: None,
        }
    }

    pub fn server(&self, node_flags: &[&str]) -> Server {
        let mut command = std::process::Command::new(node("24"));
        command
            .args(node_flags)
            .arg(fixture(self.postgres.map_or("bench/skill.cjs", |_| "bench/queries.cjs")))
            .envs(self.postgres.map(|port| ("DB_PORT", port.to_string())))
            .current_dir(self.folder.path())
            .env("NODE_PATH", fixture("bench/node_modules"))
            .env("UPSTREAM", self.upstream.to_string())
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", format!("http://127.0.0.1:{}", self.upstream))
            // The others would ask cloud metadata services.
            .env("OTEL_NODE_RESOURCE_DETECTORS", "env,process")
            .env("OTEL_METRICS_EXPORTER", "none")
            .env("OTEL_LOGS_EXPORTER", "none");
        move_to(self.server_core);
        let server = Server::run(&mut command);
        move_to(self.client_core);
        server
    }
}

/// Of all its threads, also those that have ended.
pub fn cpu_seconds(pid: u32) -> f64 {
    let clock = ClockId::pid_cpu_clock_id(nix::unistd::Pid::from_raw(pid as i32)).unwrap();
    Duration::from(clock.now().unwrap()).as_secs_f64()
}

pub fn number_after(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse().ok())
}

/// Takes a label of its `status` file.
pub fn resident_megabytes(pid: u32, label: &str) -> f64 {
    number_after(&fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), label).unwrap() as f64
        * 1024.0
        / 1e6
}

/// Its proportional set size.
pub fn proportional_megabytes(pid: u32) -> f64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    number_after(&rollup, "Pss:").unwrap() as f64 * 1024.0 / 1e6
}

pub fn timed<T>(seconds: &mut Vec<f64>, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    seconds.push(started.elapsed().as_secs_f64());
    result
}

pub fn quantile(mut figures: Vec<f64>, share: f64) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() as f64 * share) as usize]
}

pub fn median(figures: Vec<f64>) -> f64 {
    quantile(figures, 0.5)
}

pub fn mean(figures: impl Iterator<Item = f64> + Clone) -> f64 {
    figures.clone().sum::<f64>() / figures.count() as f64
}

pub fn table(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
