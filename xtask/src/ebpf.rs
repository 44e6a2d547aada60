//! Builds the kernel side into objects that are the same wherever they are built.

use crate::{
    shell::{cargo, output, root, run},
    tools,
};
use anyhow::{Context, Result, ensure};
use std::{env, fs, path::PathBuf, process::Command};

const FOLDER: &str = "tracer/crates/live/bpf";
const TARGET_DIR: &str = "target/ebpf";

/// One of the checked-in objects.
#[derive(Clone, Copy)]
struct Variant {
    processor: &'static str,
    /// Without `bpf_loop`, for Linux 5.15.
    is_fallback: bool,
}

impl Variant {
    fn all() -> impl Iterator<Item = Self> {
        let both = |processor| [false, true].map(|is_fallback| Self { processor, is_fallback });
        ["x86_64", "aarch64"].into_iter().flat_map(both)
    }

    fn object(self) -> String {
        let suffix = if self.is_fallback { "-no-loop-helper" } else { "" };
        format!("{FOLDER}/{}{suffix}.bpf.o", self.processor)
    }

    /// Each processor has other compiler flags, which would make cargo build everything again.
    fn target_dir(self) -> PathBuf {
        root().join(TARGET_DIR).join(self.processor)
    }
}

pub fn build() -> Result<()> {
    Variant::all()
        .try_for_each(|variant| Ok(fs::write(root().join(variant.object()), compile(variant)?)?))
}

pub fn check() -> Result<()> {
    for variant in Variant::all() {
        let object = variant.object();
        let fresh = compile(variant)? == fs::read(root().join(&object))?;
        ensure!(fresh, "{object} is stale: run `cargo xtask build-ebpf` and commit the result");
    }
    Ok(())
}

pub fn lint() -> Result<()> {
    Variant::all()
        .try_for_each(|variant| run(bpf_cargo("clippy", variant)?.args(["--", "-D", "warnings"])))
}

fn bpf_cargo(subcommand: &str, variant: Variant) -> Result<Command> {
    let (linker, source) = (tools::bpf_linker()?, tools::rust_source()?);
    // The registry folders must exist before they can be remapped.
    run(cargo().args(["fetch", "--quiet"]))?;
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo")));

    let mut flags = vec![
        format!("-Clinker={}", linker.display()),
        "-Clink-arg=--btf".to_owned(),
        format!("--cfg=bpf_target_arch=\"{}\"", variant.processor),
        "--check-cfg=cfg(bpf_target_arch,values(any()))".to_owned(),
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
        .args(["--target", "bpfel-unknown-none", "--target-dir"])
        .arg(variant.target_dir())
        .args(variant.is_fallback.then_some("--features=no-loop-helper"));
    Ok(command)
}

fn compile(variant: Variant) -> Result<Vec<u8>> {
    run(&mut bpf_cargo("build", variant)?)?;
    let linked = variant.target_dir().join("bpfel-unknown-none/bpf/tracer-ebpf");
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
