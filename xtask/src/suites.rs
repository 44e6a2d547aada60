//! The tiers of tests that need more than `cargo test`, and what each test needs installed.

use crate::{
    nodes,
    shell::{as_root, cargo, fixtures, output, run},
    tools::{self, require_programs},
};
use anyhow::Result;
use std::{collections::BTreeSet, process::Command};

/// What only some of the end-to-end tests use.
#[derive(Clone, Copy)]
enum Need {
    /// A program, and the Debian package that has it.
    Program(&'static str, &'static str),
    /// One of those that only the slow tests use.
    ForSlowTests(&'static Need),
    /// A folder in `tests/fixtures` that has npm packages of its own.
    Packages(&'static str),
    Postgres,
    Mongodb,
    TelemetryReaders,
    SarifSchema,
    /// Node builds from distributions, and runtimes that skillspy refuses.
    OtherRuntimes,
}

/// Each need, with the modules of `tests/e2e` that have it.
const NEEDS: &[(Need, &[&str])] = &[
    (
        Need::Program("tmux", "tmux"),
        &["budget", "commands", "helpers", "memory", "merging", "search", "telemetry", "tui"],
    ),
    (
        Need::Program("ip", "iproute2"),
        &[
            "agent",
            "check",
            "databases",
            "lineage",
            "published",
            "service",
            "telemetry",
            "third_party",
        ],
    ),
    (Need::Program("objdump", "binutils"), &["refusals"]),
    (Need::Program("git", "git"), &["install"]),
    (
        Need::Program("python3", "python3"),
        &["agent", "packaging", "refusals", "secrets", "telemetry"],
    ),
    (
        Need::Program("openssl", "openssl"),
        &["databases", "http2", "owners", "telemetry", "third_party", "transports"],
    ),
    (Need::Program("chromium", "chromium"), &["exports", "tui"]),
    (
        Need::Program("go", "golang-go"),
        &["commands", "exports", "faults", "flamegraphs", "merging", "secrets"],
    ),
    (Need::Program("man", "man-db"), &["helpers"]),
    (Need::Program("systemd-analyze", "systemd"), &["packaging"]),
    (Need::Postgres, &["databases", "lineage", "service", "third_party"]),
    (Need::Program("redis-server", "redis-server"), &["databases", "lineage", "service"]),
    (
        Need::ForSlowTests(&Need::Program("mariadb-install-db", "mariadb-server-core")),
        &["databases"],
    ),
    (
        Need::ForSlowTests(&Need::Program("my_print_defaults", "mariadb-client-core")),
        &["databases"],
    ),
    (Need::ForSlowTests(&Need::Mongodb), &["databases"]),
    (Need::Packages("databases"), &["databases", "lineage"]),
    (Need::Packages("service"), &["service"]),
    (Need::Packages("third-party"), &["third_party"]),
    (Need::Packages("published"), &["published"]),
    (Need::Packages("tools"), &["deploy_tools"]),
    (Need::TelemetryReaders, &["agent", "packaging", "secrets", "telemetry"]),
    (Need::SarifSchema, &["exports"]),
    (Need::OtherRuntimes, &["agent", "helpers", "memory", "owners", "refusals"]),
];

impl Need {
    fn install(self) -> Result<()> {
        match self {
            Self::Program(program, package) => require_programs(&[(program, package)]),
            Self::Packages(folder) => nodes::install_locked(&fixtures().join(folder)),
            Self::ForSlowTests(need) => need.install(),
            Self::Postgres => tools::install_postgres(),
            Self::Mongodb => tools::install_mongodb(),
            Self::TelemetryReaders => tools::install_telemetry_readers(),
            Self::SarifSchema => tools::install_sarif_schema(),
            Self::OtherRuntimes => nodes::install_other_runtimes(),
        }
    }
}

/// Installs what every test uses, and what the modules that `is_run` takes use besides.
fn install(is_run: impl Fn(&str) -> bool, has_slow_tests: bool) -> Result<()> {
    require_programs(&[("zstd", "zstd"), ("setpriv", "util-linux"), ("npm", "npm")])?;
    nodes::install_locked(&fixtures())?;
    nodes::install_builds()?;
    for (need, modules) in NEEDS {
        let is_wanted = has_slow_tests || !matches!(need, Need::ForSlowTests(_));
        if is_wanted && modules.iter().any(|module| is_run(module)) {
            need.install()?;
        }
    }
    Ok(())
}

pub fn install_everything() -> Result<()> {
    install(|_| true, true)
}

fn end_to_end() -> Command {
    let mut command = cargo();
    command.args(["test", "--locked", "--package", "skillspy-tests", "--test", "e2e"]);
    command
}

/// Runs the end-to-end tests that these arguments of `cargo test` select.
pub fn run_end_to_end(arguments: &[&str]) -> Result<()> {
    let separator = (!arguments.contains(&"--")).then_some("--");
    let listed = output(end_to_end().args(arguments).args(separator).arg("--list"))?;
    let modules: BTreeSet<&str> =
        listed.lines().filter_map(|line| Some(line.split_once("::")?.0)).collect();
    let has_slow_tests = arguments.iter().any(|argument| argument.ends_with("-ignored"));
    install(|module| modules.contains(module), has_slow_tests)?;
    // The end-to-end tests run this binary.
    run(cargo().args(["build", "--locked"]))?;
    run(as_root(&mut end_to_end()).args(arguments))
}

/// The tests of plain `cargo test`, with those among them that need Node or root, and the quick end-to-end tests.
pub fn run_quick() -> Result<()> {
    let units = run(as_root(cargo().args([
        "test",
        "--locked",
        "--no-fail-fast",
        "--",
        "--include-ignored",
    ])));
    run_end_to_end(&[]).and(units)
}
