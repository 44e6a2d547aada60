//! Adds to the captures in `tests/captures`, and rewrites the findings that are expected of them.

use crate::{
    as_root,
    shell::{cargo, run},
};
use anyhow::Result;

const FEATURES: [&str; 2] = ["--features", "skillspy/capture,skillspy-tests/capture"];

/// `tests/captures/record.rs` lists the names. Each stands for a fixture and its traffic.
pub fn record(name: &str) -> Result<()> {
    run(cargo().args(["build", "--locked", "--bin", "skillspy"]).args(FEATURES))?;
    run(as_root(cargo().args(["run", "--locked", "--bin", "capture"])).args(FEATURES).arg(name))?;
    refresh_findings()
}

pub fn refresh_findings() -> Result<()> {
    let replay = ["test", "--locked", "-p", "skillspy-detect", "--test", "findings", "captures::"];
    run(cargo().args(replay).env("SKILLSPY_REFRESH_FINDINGS", "1"))
}
