//! Adds to the captures in `tests/captures`, and rewrites the findings that are expected of them.

use crate::shell::{as_root, cargo, run};
use anyhow::Result;

/// `tests/captures/record.rs` lists the names. Each stands for a fixture and its traffic.
pub fn record(name: &str) -> Result<()> {
    run(cargo().args(["build", "--locked", "--package=skillspy", "--features", "capture"]))?;
    run(as_root(cargo().args([
        "run",
        "--locked",
        "--package=skillspy-tests",
        "--bin",
        "capture",
        "--features",
        "capture",
    ]))
    .arg(name))?;
    refresh_findings()
}

pub fn refresh_findings() -> Result<()> {
    let replay = ["test", "--locked", "-p", "skillspy-detect", "--test", "findings", "captures::"];
    run(cargo().args(replay).env("SKILLSPY_REFRESH_FINDINGS", "1"))
}
