//! A fixture, running on one of the Node builds.

use crate::{Process, client::Client, fixture, node, wait_for};
use serde_json::Value;
use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    os::unix::fs::FileExt,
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

    /// One of the scripts that talk to this server.
    pub fn with_helper(&self, script: &str, environment: &[(&str, &str)]) -> Self {
        Self::start("24", script, &[environment, &[("TARGET", &self.port.to_string())]].concat())
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn is_alive(&mut self) -> bool {
        self.process.0.try_wait().unwrap().is_none()
    }

    pub fn memory(&self) -> File {
        File::open(format!("/proc/{}/mem", self.pid())).unwrap()
    }

    /// The addresses at which the code in memory differs from its file.
    pub fn breakpoints(&self) -> Vec<u64> {
        Self::breakpoints_in(self.pid())
    }

    pub fn breakpoints_in(pid: u32) -> Vec<u64> {
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        let executable = format!("/proc/{pid}/exe");
        let (binary, path) = (File::open(&executable).unwrap(), fs::read_link(executable).unwrap());
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let is_code =
            |line: &&str| line.contains(" r-xp ") && line.ends_with(path.to_str().unwrap());
        let mut addresses = Vec::new();
        for line in maps.lines().filter(is_code) {
            let fields: Vec<&str> = line.split([' ', '-']).collect();
            let [start, end, offset] =
                [0, 1, 4].map(|index| u64::from_str_radix(fields[index], 16).unwrap());
            let [mut loaded, mut stored] = [(); 2].map(|()| vec![0; (end - start) as usize]);
            memory.read_exact_at(&mut loaded, start).unwrap();
            binary.read_exact_at(&mut stored, offset).unwrap();
            let differences = (0..loaded.len()).filter(|&index| loaded[index] != stored[index]);
            addresses.extend(differences.map(|index| start + index as u64));
        }
        addresses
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
