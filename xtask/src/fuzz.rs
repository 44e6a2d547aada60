//! Runs the targets of `fuzz/` on stable Rust.

use crate::shell::{cached, cargo, root, run};
use anyhow::Result;
use std::{fs, process::Command};

const CARGO_FUZZ: &str = "0.13.2";
const TARGETS: [&str; 4] = ["wire", "databases", "recording", "heap"];
/// Five minutes each. An input that takes ten seconds is a hang, and 256 MB at once a runaway.
const LIMITS: [&str; 4] =
    ["-max_total_time=300", "-timeout=10", "-malloc_limit_mb=256", "-rss_limit_mb=1024"];

pub fn run_targets(chosen: &[&str]) -> Result<()> {
    let installed = cached(&format!("cargo-fuzz-{CARGO_FUZZ}"), |folder| {
        run(cargo()
            .args(["install", "cargo-fuzz", "--locked", "--version", CARGO_FUZZ, "--root"])
            .arg(folder))
    })?;
    for target in if chosen.is_empty() { &TARGETS } else { chosen } {
        let (corpus, seeds) =
            (root().join("target/corpus").join(target), root().join("fuzz/seeds").join(target));
        fs::create_dir_all(&corpus)?;
        // The readers have no unsafe code, and sanitizers need a nightly compiler.
        run(Command::new(installed.join("bin/cargo-fuzz"))
            .current_dir(root())
            .env("CARGO_PROFILE_RELEASE_LTO", "false")
            .args(["run", "--sanitizer", "none", "--target-dir", "target/fuzz", target])
            .arg(corpus)
            .args(seeds.exists().then_some(seeds))
            .arg("--")
            .args(LIMITS)
            .args(["-len_control=0", "-print_final_stats=1"]))?;
    }
    Ok(())
}
