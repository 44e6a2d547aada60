//! Builds and checks skillspy for other hosts. Their standard library is built from its source, so no
//! further toolchain is needed.

use crate::{
    shell::{cargo, root, run},
    tools::{require_programs, rust_source},
};
use anyhow::{Context, Result};
use std::{fs, path::PathBuf, process::Command};

pub const ARM64: &str = "aarch64-unknown-linux-gnu";
const MACOS: &str = "aarch64-apple-darwin";
/// It is apart, because the flags here would make cargo build the host's packages again.
const TARGET_DIR: &str = "target/cross";

fn cargo_with_std(subcommand: &str) -> Result<Command> {
    let mut command = cargo();
    command
        // `-Zbuild-std` on stable, with the library's source from wherever it was installed.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_source()?)
        .args([subcommand, "--locked", "--package", "skillspy", "-Zbuild-std"])
        .args(["--target-dir", TARGET_DIR]);
    Ok(command)
}

/// Runs clippy for arm64 Linux and for macOS. Nothing is linked, and no C is compiled.
pub fn check() -> Result<()> {
    let lock = fs::read_to_string(root().join("Cargo.lock"))?;
    let version = lock.split("name = \"ring\"\nversion = \"").nth(1).context("ring is gone")?;
    let version = version.split('"').next().unwrap_or_default().replace('.', "_");
    let mut command = cargo_with_std("clippy")?;
    for target in [ARM64, MACOS] {
        command.args(["--target", target]);
        // A setting for a C library makes cargo skip the build script that would compile it.
        for library in ["zstd", "mimalloc", &format!("ring_core_{version}_")] {
            command.arg(format!("--config=target.{target}.{library}.rustc-link-lib=[]"));
        }
    }
    // This keeps blake3's build script from compiling C.
    run(command.env("CARGO_FEATURE_PURE", "1").args(["--", "-D", "warnings"]))
}

/// Returns the path of the binary.
pub fn build_arm64(flags: &[String]) -> Result<PathBuf> {
    const COMPILER: &str = "aarch64-linux-gnu-gcc";
    require_programs(&[(COMPILER, "gcc-aarch64-linux-gnu")])?;
    if !PathBuf::from("/usr/aarch64-linux-gnu/lib/libc.a").exists() {
        require_programs(&[("the C library for arm64", "libc6-dev-arm64-cross")])?;
    }
    run(cargo_with_std("build")?
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", COMPILER)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .args(["--release", "--target", ARM64]))?;
    Ok(root().join(TARGET_DIR).join(ARM64).join("release/skillspy"))
}
