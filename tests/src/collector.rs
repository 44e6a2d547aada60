//! Reads OTLP back with OpenTelemetry's own package for Python.

use crate::{fixture, root, server::Server};
use serde_json::Value;
use std::{fs, process::Command};
use tempfile::NamedTempFile;

pub struct Collector {
    server: Server,
    file: NamedTempFile,
}

pub fn python() -> Command {
    let mut python = Command::new("python3");
    python.env("PYTHONPATH", root().join("target/python"));
    python
}

impl Collector {
    /// Takes how to answer the first requests.
    pub fn start(script: &[&str], environment: &[(&str, &str)]) -> Self {
        let file = NamedTempFile::new().unwrap();
        Self {
            server: Server::run(
                python()
                    .arg(fixture("checks/collector.py"))
                    .arg(file.path())
                    .args(script)
                    .envs(environment.iter().copied()),
            ),
            file,
        }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.server.port)
    }

    pub fn text(&self) -> String {
        fs::read_to_string(&self.file).unwrap()
    }

    pub fn requests(&self) -> Vec<Value> {
        self.text().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Of `traces` or `logs`, those that it has answered with 200.
    pub fn taken(&self, signal: &str) -> Vec<Value> {
        let requests = self.requests().into_iter().filter(|request| {
            request["path"] == format!("/v1/{signal}") && request["answer"] == "200"
        });
        requests.flat_map(|request| request["items"].as_array().unwrap().clone()).collect()
    }
}
