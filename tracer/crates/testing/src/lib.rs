//! Helpers for the unit tests.

use proptest::test_runner::{Config, RngSeed};
use std::{
    io::{BufRead, BufReader, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(0x5c11), failure_persistence: None, ..Config::default() }
}

/// Splits `bytes` at each cut, taken modulo their length.
pub fn pieces<'a>(bytes: &'a [u8], cuts: &[usize]) -> Vec<&'a [u8]> {
    let inner = cuts.iter().map(|cut| cut % (bytes.len() + 1));
    let mut ends: Vec<usize> = inner.chain([0, bytes.len()]).collect();
    ends.sort_unstable();
    ends.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect()
}

pub use xtask::{NODES, OFFICIAL_NODES, majors_in_words};

/// JavaScript running on one of the Node builds that `cargo xtask test` installs.
pub struct Script {
    child: Child,
    stdout: BufReader<ChildStdout>,
}

impl Script {
    pub fn start(node: &str, source: &str) -> Self {
        let mut command =
            Command::new(format!("{}/../../../target/nodes/{node}", env!("CARGO_MANIFEST_DIR")));
        let started =
            command.args(["-e", source]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child = started.expect("Node is not installed: run `cargo xtask test`");
        Self { stdout: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Writes an empty line to its stdin.
    pub fn poke(&mut self) {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    /// Waits for the next line of its stdout.
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line
    }
}

impl Drop for Script {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// A request of this user, for tests in which its other fields do not matter.
pub fn request_by(user: &str) -> skillspy_event::facts::RequestRef {
    skillspy_event::facts::RequestRef {
        request: 1,
        user: user.into(),
        tool: "tool".into(),
        at_ns: 1,
        stack: None,
    }
}
