//! What the end-to-end tests and the benchmarks share: real servers, their clients, and skillspy.

pub mod check;
pub mod client;
pub mod collector;
pub mod databases;
pub mod guest;
pub mod host;
pub mod isolation;
pub mod load;
pub mod npm_servers;
pub mod server;
pub mod skillspy;
pub mod terminal;

use rustix::process::{Pid, Signal, kill_process};
use std::{
    path::{Path, PathBuf},
    process::Child,
    thread,
    time::{Duration, Instant},
};

pub use xtask::{NEWEST_NODE, NODES, OLDEST_NODE, majors_in_words};

/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(90);

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub fn fixture(name: &str) -> PathBuf {
    root().join("tests/fixtures").join(name)
}

pub fn node(name: &str) -> PathBuf {
    let path = root().join("target/nodes").join(name);
    assert!(path.exists(), "Node {name} is not installed: run `cargo xtask test`");
    path
}

/// Runs esbuild on a fixture, as a server's own build would.
pub fn bundle(script: &str, output: &Path, flags: &[&str]) {
    let mut esbuild =
        std::process::Command::new(fixture("node_modules/@esbuild/linux-x64/bin/esbuild"));
    esbuild.arg(fixture(script)).arg(format!("--outfile={}", output.display())).args(flags);
    if output.extension().is_some_and(|extension| extension == "mjs") {
        esbuild.args(["--format=esm", "--banner:js=const require = process.getBuiltinModule('module').createRequire(import.meta.url);"]);
    }
    skillspy::stdout_of(esbuild.args([
        "--bundle",
        "--minify",
        "--platform=node",
        "--external:./fronts.cjs",
        "--external:./revisions.cjs",
    ]));
}

/// The first line of a fixture that has this text.
pub fn line_of(script: &str, text: &str) -> usize {
    1 + std::fs::read_to_string(fixture(script))
        .unwrap()
        .lines()
        .position(|line| line.contains(text))
        .unwrap()
}

/// A shell script that is the first process of a PID namespace, with mounts of its own. `$0` is skillspy.
pub fn contained(script: &str) -> std::process::Command {
    let mut command = std::process::Command::new("unshare");
    command
        .args(["--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-ec", script])
        .arg(skillspy::binary());
    command
}

/// Polls until `check` gives a value.
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(20));
    }
}

/// Gives this thread, and the threads and processes that it starts, a network with only loopback.
pub fn isolate_network() {
    // SAFETY: only the network namespace is unshared, and no descriptor table.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }
        .expect("the tests need root");
    skillspy::stdout_of(std::process::Command::new("ip").args(["link", "set", "lo", "up"]));
}

/// A child that does not outlive its test.
pub struct Process(pub Child);

impl Process {
    pub fn is_stopped(&self) -> bool {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.0.id())).unwrap();
        status.contains("(stopped)")
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
