//! Runs `skillspy check`.

use crate::skillspy::command;
use serde_json::Value;
use std::{fs, path::PathBuf, process::Command};
use tempfile::TempDir;

/// A users file, in a folder for whatever else a check writes.
pub struct Users(pub TempDir);

pub struct Checked {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// One `[[user]]`.
pub fn user(name: &str, headers: &[(&str, String)]) -> String {
    let headers = Vec::from_iter(headers.iter().map(|(name, value)| format!("{name} = {value:?}")));
    format!("[[user]]\nname = {name:?}\nheaders = {{ {} }}\n", headers.join(", "))
}

impl Users {
    pub fn of(text: &str) -> Self {
        let users = Self(TempDir::new().unwrap());
        fs::write(users.file("users.toml"), text).unwrap();
        users
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, url: &str, flags: &[&str]) -> Command {
        let mut check = command(&["check", "--url", url, "--users", "users.toml"]);
        check.args(flags).current_dir(self.0.path());
        check
    }

    pub fn check(&self, url: &str, flags: &[&str]) -> Checked {
        let output = self.command(url, flags).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
        Checked { status: output.status.code().unwrap(), stdout, stderr }
    }
}

impl Checked {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("no report: {}", self.stderr))
    }
}
