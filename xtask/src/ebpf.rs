//! Builds the kernel side into an object that is the same wherever it is built.

use crate::{
    shell::{cargo, output, root, run},
    tools,
};
use anyhow::{Context, Result, ensure};
use std::{env, fs, path::PathBuf, process::Command};

const OBJECT: &str = "tracer/crates/live/bpf/tracer.bpf.o";
const TARGET_DIR: &str = "target/ebpf";

pub fn build() -> Result<()> {
    Ok(fs::write(root().join(OBJECT), compile()?)?)
}

pub fn check() -> Result<()> {
    let fresh = compile()? == fs::read(root().join(OBJECT))?;
    ensure!(fresh, "{OBJECT} is stale: run `cargo xtask build-ebpf` and commit the result");
    Ok(())
}

pub fn lint() -> Result<()> {
    run(bpf_cargo("clippy")?.args(["--", "-D", "warnings"]))
}

fn bpf_cargo(subcommand: &str) -> Result<Command> {
    let (linker, source) = (tools::bpf_linker()?, tools::rust_source()?);
    // The registry folders must exist before they can be remapped.
    run(cargo().args(["fetch", "--quiet"]))?;
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));

    let mut flags = vec![
        format!("-Clinker={}", linker.display()),
        "-Clink-arg=--btf".to_owned(),
        "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
        format!("--remap-path-prefix={}=.", root().display()),
        format!("--remap-path-prefix={}=rust", source.display()),
    ];
    for registry in fs::read_dir(cargo_home.context("HOME is not set")?.join("registry/src"))? {
        flags.push(format!("--remap-path-prefix={}=crates", registry?.path().display()));
    }

    let mut command = cargo();
    command
        // `-Zbuild-std` on stable, with the library's source from wherever it was installed.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", source)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .args([subcommand, "--package", "tracer-ebpf", "--profile", "bpf", "-Zbuild-std=core"])
        .args(["--target", "bpfel-unknown-none", "--target-dir", TARGET_DIR]);
    Ok(command)
}

fn compile() -> Result<Vec<u8>> {
    run(&mut bpf_cargo("build")?)?;
    let linked = root().join(TARGET_DIR).join("bpfel-unknown-none/bpf/tracer-ebpf");
    let normalized = linked.with_extension("o");

    // DWARF and mangled names hold hashes of build paths.
    let symbols = output(Command::new("llvm-nm-22").args(["--no-sort", "-j"]).arg(&linked))?;
    let renames = symbols
        .lines()
        .filter(|name| name.starts_with("_ZN") || name.starts_with("_R"))
        .enumerate()
        .map(|(index, name)| format!("--redefine-sym={name}=local_{index}"));
    run(Command::new("llvm-objcopy-22")
        .arg("--strip-debug")
        .args(renames)
        .args([&linked, &normalized]))?;
    Ok(fs::read(normalized)?)
}
