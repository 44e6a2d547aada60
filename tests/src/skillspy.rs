//! Runs the skillspy binary as a user would.

use crate::Process;
use rustix::process::Signal;
use serde_json::Value;
use std::{
    io::{BufRead, BufReader, Read},
    path::{Path, PathBuf},
    process::{ChildStderr, Command, Stdio},
};
use tempfile::TempDir;

/// The one that was built with the running test or benchmark.
pub fn binary() -> PathBuf {
    let own = std::env::current_exe().unwrap();
    let found = own.ancestors().map(|folder| folder.join("skillspy")).find(|path| path.is_file());
    found.expect("skillspy is not built: run `cargo xtask test`")
}

pub fn command(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments).stdin(Stdio::null());
    command
}

/// The standard output of a command that must succeed.
pub fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn dump(pid: u32, flags: &[&str]) -> Value {
    serde_json::from_str(&stdout_of(
        command(&["dump", "--format", "json", "--pid", &pid.to_string()]).args(flags),
    ))
    .unwrap()
}

pub fn items<'a>(document: &'a Value, key: &str) -> &'a [Value] {
    document[key].as_array().unwrap_or_else(|| panic!("no array {key}"))
}

pub const FORMATS: [&str; 9] =
    ["csv", "text", "json", "html", "flamegraph", "folded", "sarif", "perfetto", "pprof"];

/// The demo, as the first format recorded it. It never changes.
pub fn format_1() -> PathBuf {
    crate::root().join("tests/recordings/format-1.spy")
}

/// Runs one of the scripts in `fixtures/checks`.
pub fn check(script: &str, files: &[&Path]) -> String {
    stdout_of(
        Command::new(crate::node("24")).arg(crate::fixture("checks").join(script)).args(files),
    )
}

pub fn blind_spots(report: &Value) -> String {
    report["coverage"]["blind_spots"].to_string()
}

pub struct Recorder {
    pub process: Process,
    stderr: BufReader<ChildStderr>,
    pub recording: Recording,
}

pub struct Recording {
    folder: TempDir,
    /// What `record` said.
    pub messages: String,
}

impl Recorder {
    /// Returns once the probes are live.
    pub fn start(pid: u32, flags: &[&str]) -> Self {
        Self::start_with(command(&[]), pid, flags)
    }

    pub fn start_with(skillspy: Command, pid: u32, flags: &[&str]) -> Self {
        Self::try_start(skillspy, pid, flags).unwrap_or_else(|refusal| panic!("{refusal}"))
    }

    pub fn try_start(mut skillspy: Command, pid: u32, flags: &[&str]) -> Result<Self, String> {
        let mut recording =
            Recording { folder: tempfile::tempdir().unwrap(), messages: String::new() };
        skillspy
            .args(["record", "--pid", &pid.to_string(), "-o"])
            .arg(recording.path())
            .args(flags);
        let mut process = Process(skillspy.stderr(Stdio::piped()).spawn().unwrap());
        let mut stderr = BufReader::new(process.0.stderr.take().unwrap());
        stderr.read_line(&mut recording.messages).unwrap();
        match recording.messages.starts_with("recording") {
            true => Ok(Self { process, stderr, recording }),
            false => Err(recording.messages),
        }
    }

    pub fn await_message(&mut self, part: &str) {
        let messages = &mut self.recording.messages;
        while !messages.contains(part) {
            assert!(self.stderr.read_line(messages).unwrap() > 0, "no `{part}` in: {messages}");
        }
    }

    pub fn stop(self) -> Recording {
        self.process.signal(Signal::INT);
        self.wait()
    }

    pub fn wait(mut self) -> Recording {
        self.stderr.read_to_string(&mut self.recording.messages).unwrap();
        assert!(self.process.0.wait().unwrap().success(), "{}", self.recording.messages);
        self.recording
    }
}

impl Recording {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        let recording = Self { folder: tempfile::tempdir().unwrap(), messages: String::new() };
        std::fs::write(recording.path(), bytes).unwrap();
        recording
    }

    pub fn format_1() -> Self {
        Self::of(std::fs::read(format_1()).unwrap())
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn path(&self) -> PathBuf {
        self.folder().join("trace.spy")
    }

    pub fn report_command(&self, flags: &[&str]) -> Command {
        let mut report = command(&["report"]);
        report.arg(self.path()).args(flags);
        report
    }

    pub fn report(&self, format: &str) -> String {
        self.report_with(format, &[])
    }

    /// For `pprof`, what `go tool pprof` reads in it.
    pub fn report_with(&self, format: &str, flags: &[&str]) -> String {
        let mut report = self.report_command(&[&["--format", format], flags].concat());
        if format != "pprof" {
            return stdout_of(&mut report);
        }
        let profile = self.folder().join("profile.pb.gz");
        stdout_of(report.arg("--force").arg("-o").arg(&profile));
        stdout_of(Command::new("go").args(["tool", "pprof", "-raw"]).arg(profile))
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.report("json")).unwrap()
    }

    pub fn decompressed(&self) -> String {
        stdout_of(Command::new("zstd").arg("-dc").arg(self.path()))
    }
}
