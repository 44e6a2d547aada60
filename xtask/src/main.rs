//! `cargo xtask`: everything that plain cargo cannot do for this repository.

mod captures;
mod debian;
mod dist;
mod ebpf;
mod fuzz;
mod nodes;
mod shell;
mod tools;

use anyhow::{Result, bail};
use shell::{cargo, fixtures, run};
use std::process::Command;

const USAGE: &str = "usage: cargo xtask COMMAND
  build-ebpf [--check]   rebuild the checked-in BPF object, or fail if it is stale
  setup                  install what the tests need
  lint                   rustfmt, clippy, eslint and tsc, and the check of the BPF object
  test [ARGS...]         setup, lint and the quick suite; with ARGS, only `cargo test ARGS`
  test-long              the slowest tests once more, on further Node builds and for more rounds
  test-old-kernel        the test that boots Linux 6.1 under qemu
  capture NAME           trace a fixture, and save its observations in tests/captures
  refresh-findings       rewrite the findings that the captures are expected to give
  dist                   a static binary and a .deb, in target/dist
  test-dist              the test that installs that .deb and runs its demo
  bench [SECTION...]     the benchmarks of docs/performance.md
  fuzz [TARGET...]       fuzz the wire, recording and heap readers, five minutes each";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match arguments.as_slice() {
        ["build-ebpf"] => ebpf::build(),
        ["build-ebpf", "--check"] => ebpf::check(),
        ["setup"] => setup(),
        ["lint"] => setup().and_then(|()| lint()),
        ["test", filter @ ..] => test(filter),
        ["test-long"] => test(&["--", "--ignored", "--skip", "old_kernel", "--skip", "the_deb"]),
        ["test-old-kernel"] => {
            tools::install_old_kernel().and_then(|()| test(&["old_kernel", "--", "--ignored"]))
        }
        ["capture", name] => setup().and_then(|()| captures::record(name)),
        ["refresh-findings"] => captures::refresh_findings(),
        ["dist"] => dist::build(),
        ["test-dist"] => {
            dist::build().and_then(|()| test(&["packaging::the_deb", "--", "--ignored"]))
        }
        ["bench", sections @ ..] => bench(sections),
        ["fuzz", targets @ ..] => setup().and_then(|()| fuzz::run_targets(targets)),
        _ => bail!(USAGE),
    }
}

fn setup() -> Result<()> {
    tools::require_programs(&[
        ("tmux", "tmux"),
        ("zstd", "zstd"),
        ("ip", "iproute2"),
        ("objdump", "binutils"),
        ("setpriv", "util-linux"),
        ("git", "git"),
        ("python3", "python3"),
        ("openssl", "openssl"),
        ("chromium", "chromium"),
        ("go", "golang-go"),
        ("man", "man-db"),
        ("systemd-analyze", "systemd"),
        ("pip3", "python3-pip"),
    ])?;
    nodes::install_packages()?;
    tools::install_sarif_schema()?;
    tools::install_telemetry_readers()?;
    nodes::install_builds()
}

fn lint() -> Result<()> {
    run(cargo().args(["fmt", "--all", "--check"]))?;
    let all_but_ebpf = ["--workspace", "--exclude", "tracer-ebpf", "--all-targets"];
    run(cargo().args(["clippy", "--locked"]).args(all_but_ebpf).args(["--", "-D", "warnings"]))?;
    ebpf::lint()?;
    ebpf::check()?;
    let programs = fixtures().join("node_modules/.bin");
    let script = |name: &str| {
        let mut command = Command::new(nodes::newest());
        command.arg(programs.join(name)).current_dir(shell::root());
        command
    };
    run(script("eslint").args([
        "--config",
        "tests/fixtures/eslint.config.js",
        "--max-warnings=0",
    ]))?;
    run(script("tsc").args(["--project", "tests/fixtures/tsconfig.json"]))
}

fn test(filter: &[&str]) -> Result<()> {
    setup()?;
    if filter.is_empty() {
        lint()?;
    }
    // The end-to-end tests run this binary.
    run(cargo().args(["build", "--locked"]))?;
    run(as_root(cargo().args(["test", "--locked", "--no-fail-fast"])).args(filter))
}

fn bench(sections: &[&str]) -> Result<()> {
    setup()?;
    nodes::install_locked(&fixtures().join("bench"))?;
    run(cargo().args(["build", "--locked", "--release"]))?;
    run(as_root(cargo().args(["run", "--locked", "--release", "--bin", "bench", "--"]))
        .args(sections))
}

/// Has cargo build as the caller and run what it built as root, since tracing needs privileges.
fn as_root(cargo: &mut Command) -> &mut Command {
    if !shell::is_root() {
        cargo.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "sudo -E");
    }
    cargo
}
