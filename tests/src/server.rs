//! A fixture, running on one of the Node builds.

use crate::{Process, client::Client, fixture, node, wait_for};
use serde_json::Value;
use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    path::Path,
    process::{ChildStdout, Command, Stdio},
    thread,
};

pub struct Server {
    pub process: Process,
    pub port: u16,
    stdout: BufReader<ChildStdout>,
}

impl Server {
    pub fn start(node_name: &str, script: &str, environment: &[(&str, &str)]) -> Self {
        Self::run(Self::command(&node(node_name), script).envs(environment.iter().copied()))
    }

    pub fn command(node: &Path, script: &str) -> Command {
        let mut command = Command::new(node);
        command.arg("--expose-gc").arg(fixture(script));
        command
    }

    /// Waits for the port, which is the first line of stderr that is a number.
    pub fn run(command: &mut Command) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut process = Process(piped.spawn().unwrap());
        let mut lines =
            BufReader::new(process.0.stderr.take().unwrap()).lines().map_while(Result::ok);
        let mut before = Vec::new();
        let port = lines.by_ref().find_map(|line| line.parse().map_err(|_| before.push(line)).ok());
        let port =
            port.unwrap_or_else(|| panic!("{command:?} did not start: {}", before.join("\n")));
        thread::spawn(move || lines.for_each(drop));
        let stdout = BufReader::new(process.0.stdout.take().unwrap());
        Self { process, port, stdout }
    }

    /// For a server that is told its port, and prints what it likes.
    pub fn run_on(port: u16, command: &mut Command) -> Self {
        let mut process = Process(
            command
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        );
        wait_for("the server to listen", || TcpStream::connect(("127.0.0.1", port)).ok());
        let stdout = BufReader::new(process.0.stdout.take().unwrap());
        Self { process, port, stdout }
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn is_alive(&mut self) -> bool {
        self.process.0.try_wait().unwrap().is_none()
    }

    /// With a session, and the user in `X-User-Id`.
    pub fn client(&self, user: &str) -> Client {
        Client::connect(self.port, &[("X-User-Id", user)]).initialized()
    }

    pub fn write_stdin(&mut self, bytes: &[u8]) {
        self.process.0.stdin.as_ref().unwrap().write_all(bytes).unwrap();
    }

    pub fn read_stdout(&mut self) -> Value {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        serde_json::from_str(&line).unwrap()
    }
}
