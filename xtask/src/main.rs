//! `cargo xtask`: everything that plain cargo cannot do for this repository.

mod arm64;
mod captures;
mod cross;
mod debian;
mod dist;
mod ebpf;
mod fuzz;
mod nodes;
mod shell;
mod suites;
mod tools;

use anyhow::{Result, bail};
use shell::{as_root, cargo, fixtures, run};
use std::process::Command;
use suites::{install_everything as setup, run_end_to_end as test};

const USAGE: &str = "usage: cargo xtask COMMAND
  build-ebpf [--check]   rebuild the checked-in BPF objects, or fail if they are stale
  setup                  install what the tests need
  lint                   rustfmt, eslint, tsc, clippy (for arm64 and macOS too), and the BPF objects
  test                   setup, lint, the unit tests and the quick end-to-end tests
  test ARGS...           only the end-to-end tests that `cargo test ARGS` selects, with what they need
  test-long              the end-to-end tests that are slow, and those on further Node builds
  test-old-kernel        the tests that boot Linux 6.1 and 5.10 under qemu
  test-arm64 [NAME]      the tests that boot arm64 kernels under qemu
  capture NAME           trace a fixture, and save its observations in tests/captures
  refresh-findings       rewrite the findings that the captures are expected to give
  dist                   static binaries and .deb files for x86-64 and arm64, in target/dist
  test-dist              the test that installs this host's .deb and runs its demo
  bench [SECTION...]     the benchmarks of docs/performance.md
  fuzz [TARGET...]       fuzz the wire, database, recording and heap readers, five minutes each";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    match arguments.as_slice() {
        ["build-ebpf"] => ebpf::build(),
        ["build-ebpf", "--check"] => ebpf::check(),
        ["setup"] => setup(),
        ["lint"] => setup().and_then(|()| lint()),
        ["test"] => setup().and_then(|()| lint()).and_then(|()| suites::run_quick()),
        ["test", filter @ ..] => test(filter),
        ["test-long"] => {
            test(&["--", "--ignored", "--skip=old_kernel", "--skip=the_deb", "--skip=arm64::"])
        }
        ["test-arm64", name @ ..] => arm64::install()
            .and_then(|()| test(&[&format!("arm64::{}", name.concat()), "--", "--ignored"])),
        ["test-old-kernel"] => {
            tools::install_old_kernels().and_then(|()| test(&["old_kernel", "--", "--ignored"]))
        }
        ["capture", name] => setup().and_then(|()| captures::record(name)),
        ["refresh-findings"] => captures::refresh_findings(),
        ["dist"] => dist::build(),
        ["test-dist"] => tools::require_programs(&[("buildah", "buildah")])
            .and_then(|()| dist::build())
            .and_then(|()| test(&["packaging::the_deb", "--", "--ignored"])),
        ["bench", sections @ ..] => bench(sections),
        ["fuzz", targets @ ..] => setup().and_then(|()| fuzz::run_targets(targets)),
        _ => bail!(USAGE),
    }
}

fn lint() -> Result<()> {
    run(cargo().args(["fmt", "--all", "--check"]))?;
    // `cargo fmt` does not find modules that a macro declares.
    let rules = std::fs::read_dir(shell::root().join("tracer/crates/analysis/src/rules"))?;
    let rules = rules.flatten().map(|entry| entry.path()).filter(|path| path.is_file());
    run(Command::new("rustfmt").args(["--check", "--edition", "2024"]).args(rules))?;
    let all_but_ebpf =
        ["--workspace", "--exclude", "tracer-ebpf", "--all-targets", "--all-features"];
    run(cargo().args(["clippy", "--locked"]).args(all_but_ebpf).args(["--", "-D", "warnings"]))?;
    cross::check()?;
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
    run(script("tsc").args(["--project", "tests/fixtures/tsconfig.json"]))?;
    nodes::install_locked(&fixtures().join("service"))?;
    run(script("tsc").args(["--project", "tests/fixtures/service"]))
}

fn bench(sections: &[&str]) -> Result<()> {
    setup()?;
    nodes::install_locked(&fixtures().join("bench"))?;
    run(cargo().args(["build", "--locked", "--release"]))?;
    run(as_root(cargo().args([
        "run",
        "--locked",
        "--release",
        "--package",
        "skillspy-tests",
        "--bin",
        "bench",
        "--",
    ]))
    .args(sections))
}
