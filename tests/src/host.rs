//! A PID namespace of the test's own, in which an agent sees no one else's processes.

use crate::{
    Process, client::Client, contained, fixture, node, server::Server, skillspy::binary, wait_for,
};
use rustix::process::{Pid, Signal, kill_process};
use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};
use tempfile::TempDir;

pub struct Host {
    _init: Process,
    /// Of that first process, as it is known outside.
    pid: u32,
}

pub struct Agent {
    pub process: Process,
    pub port: u16,
    folder: TempDir,
}

/// The only child of a process, such as the one that `nsenter` has started.
pub fn child_of(pid: u32) -> u32 {
    wait_for("a child", || {
        fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?.trim().parse().ok()
    })
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// The body of a GET on loopback.
pub fn get(port: u16, path: &str) -> String {
    let mut client = Client::connect(port, &[]);
    client.write(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes());
    client.response().body
}

/// The sum of the series of a metric whose lines have all of these parts.
pub fn sum(metrics: &str, name: &str, parts: &[&str]) -> f64 {
    let is_it = |line: &&str| {
        line.split(['{', ' ']).next() == Some(name) && parts.iter().all(|part| line.contains(part))
    };
    metrics
        .lines()
        .filter(is_it)
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

impl Host {
    pub fn start() -> Self {
        let init =
            Server::run(&mut contained("echo 0 >&2; while :; do sleep 1000 & wait; done")).process;
        Self { pid: child_of(init.0.id()), _init: init }
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--pid", "--mount", "--target", &self.pid.to_string()]).arg(program.as_ref());
        command
    }

    pub fn server(&self, script: &str, environment: &[(&str, &str)]) -> Server {
        Server::run(self.command(node("24")).arg(fixture(script)).envs(environment.iter().copied()))
    }

    pub fn agent(&self, flags: &[&str]) -> Agent {
        Agent::run(self.command(binary()).arg("agent").args(flags))
    }
}

impl Agent {
    /// Adds a folder and a port.
    pub fn run(command: &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        crate::skillspy::stdout_of(Command::new("chmod").arg("1777").arg(folder.path()));
        command.args(["--metrics", "0", "--dir"]).arg(folder.path().join("saved"));
        let process = Process(
            command
                .stdin(Stdio::null())
                .stderr(File::create(folder.path().join("log")).unwrap())
                .spawn()
                .unwrap(),
        );
        let mut agent = Self { process, port: 0, folder };
        agent.await_lines("/metrics", 1);
        agent.port = agent
            .log()
            .split("metrics at http://127.0.0.1:")
            .nth(1)
            .unwrap()
            .split('/')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        agent
    }

    pub fn pid(&self) -> u32 {
        child_of(self.process.0.id())
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap()
    }

    pub fn await_lines(&self, part: &str, count: usize) {
        wait_for(&format!("{count} times `{part}`"), || {
            (self.log().matches(part).count() >= count).then_some(())
        });
    }

    pub fn metrics(&self) -> String {
        get(self.port, "/metrics")
    }

    /// The oldest first.
    pub fn saved(&self) -> Vec<PathBuf> {
        let mut paths: Vec<_> = fs::read_dir(self.folder.path().join("saved"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        paths.sort();
        paths
    }

    /// Where each of its descriptors leads.
    pub fn descriptors(&self) -> Vec<(PathBuf, PathBuf)> {
        let entries = fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().flatten();
        entries
            .filter_map(|entry| Some((entry.path(), fs::read_link(entry.path()).ok()?)))
            .collect()
    }

    pub fn stop(&mut self) {
        signal(self.pid(), Signal::TERM);
        assert!(self.process.0.wait().unwrap().success());
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}
