//! System packages, the SARIF schema and the BPF toolchain, installed when they are missing.

use crate::shell::{self, cached, cargo, exists, output, run};
use anyhow::{Result, ensure};
use std::{
    path::{Path, PathBuf},
    process::Command,
};

/// The checked-in object is byte-identical only when it is built with these.
pub const RUST: &str = "1.95.0";
const BPF_LINKER: &str = "0.13.0";

/// Takes pairs of a program and the Debian package that has it.
pub fn require_programs(wanted: &[(&str, &str)]) -> Result<()> {
    let missing: Vec<&str> =
        wanted.iter().filter(|(program, _)| !exists(program)).map(|pair| pair.1).collect();
    if missing.is_empty() {
        return Ok(());
    }
    ensure!(exists("apt-get"), "install these with your package manager: {}", missing.join(" "));
    let apt = || {
        let mut command = Command::new(if shell::is_root() { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
        command
    };
    // One unreachable source fails the update, and may not be one that these packages need.
    if let Err(error) = run(apt().arg("update")) {
        eprintln!("warning: {error}");
    }
    run(apt().args(["install", "-y", "--no-install-recommends"]).args(missing))
}

/// As Microsoft publishes it. The rest of its package is not needed.
pub fn install_sarif_schema() -> Result<()> {
    const SCHEMA: &str = "package/lib/schemas/sarif-2.1.0-rtm.5.json";
    let folder = cached("sarif-schema", |folder| {
        let package = "@microsoft/jest-sarif@1.0.0-beta.0";
        let archive =
            output(Command::new("npm").args(["pack", "--silent", package]).current_dir(folder))?;
        run(Command::new("tar").args(["-xzf", &archive, SCHEMA]).current_dir(folder))
    })?;
    std::fs::create_dir_all(shell::root().join("target"))?;
    std::fs::copy(folder.join(SCHEMA), shell::root().join("target/sarif-schema.json"))?;
    Ok(())
}

/// Debian's Prometheus, conda-forge's one build of OpenTelemetry's collector, and from PyPI
/// OpenTelemetry's own messages and Kubernetes's schemas.
pub fn install_telemetry_readers() -> Result<()> {
    const PACKAGES: [&str; 2] = ["opentelemetry-proto==1.46.2", "kubernetes-validate==1.37.0"];
    require_programs(&[("pip3", "python3-pip")])?;
    let prometheus = cached("prometheus", |folder| {
        crate::debian::unpack("bookworm", "prometheus", false, folder)
    })?;
    let python = cached(&PACKAGES.join("-").replace("==", "-"), |folder| {
        run(Command::new("python3")
            .args(["-m", "pip", "install", "--quiet", "--target"])
            .arg(folder)
            .args(PACKAGES))
    })?;
    for (name, folder) in [
        ("prometheus", prometheus.join("usr/bin")),
        ("python", python),
        ("otel-tui", conda_forge("otel-tui=0.7.1")?.join("bin/otel-tui")),
    ] {
        link_in_target(name, &folder)?;
    }
    Ok(())
}

pub fn link_in_target(name: &str, original: &Path) -> Result<()> {
    let link = shell::root().join("target").join(name);
    let _ = std::fs::remove_file(&link);
    Ok(std::os::unix::fs::symlink(original, link)?)
}

pub fn install_postgres() -> Result<()> {
    match xtask::postgres_programs() {
        Some(_) => Ok(()),
        None => require_programs(&[("the server of Postgres", "postgresql")]),
    }
}

/// Debian has none.
pub fn install_mongodb() -> Result<()> {
    link_in_target("mongod", &conda_forge("mongodb=8.3.7")?.join("bin/mongod"))
}

/// Installs `name=version`, and returns its prefix.
pub fn conda_forge(package: &str) -> Result<PathBuf> {
    let folder = cached(&format!("conda-{}", package.replace('=', "-")), |folder| {
        ensure!(exists("micromamba"), "the tests need micromamba, for conda-forge's {package}");
        run(Command::new("micromamba")
            .args(["create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix"])
            .arg(folder.join("prefix"))
            .arg(package))
    })?;
    Ok(folder.join("prefix"))
}

/// Debian 12's and Debian 11's, with what it takes to boot them.
pub fn install_old_kernels() -> Result<()> {
    require_programs(&[
        ("qemu-system-x86_64", "qemu-system-x86"),
        ("busybox", "busybox-static"),
        ("cpio", "cpio"),
    ])?;
    for (version, release) in [("6.1", "bookworm"), ("5.10", "bullseye")] {
        let folder = cached(&format!("linux-{version}"), |folder| {
            crate::debian::unpack(release, "linux-image-cloud-amd64", true, folder)
        })?;
        let files = std::fs::read_dir(folder.join("boot"))?.flatten();
        for file in files.filter(|file| file.file_name().to_string_lossy().starts_with("vmlinuz")) {
            std::fs::copy(file.path(), shell::root().join(format!("target/vmlinuz-{version}")))?;
        }
    }
    Ok(())
}

pub fn bpf_linker() -> Result<PathBuf> {
    require_programs(&[("llvm-objcopy-22", "llvm-22")])?;
    let folder = cached(&format!("bpf-linker-{BPF_LINKER}"), |folder| {
        let prefix = output(Command::new("llvm-config-22").arg("--prefix"))?;
        if !Path::new(&prefix).join("include/llvm-c").exists() {
            require_programs(&[("the headers of LLVM", "llvm-22-dev")])?;
        }
        run(cargo()
            .env("LLVM_PREFIX", prefix)
            .args(["install", "bpf-linker", "--locked", "--version", BPF_LINKER])
            .args(["--no-default-features", "--features", "llvm-22", "--root"])
            .arg(folder))
    })?;
    Ok(folder.join("bin/bpf-linker"))
}

/// The source of `core`, which has no prebuilt form for the BPF target.
pub fn rust_source() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let version = output(Command::new("rustc").arg("--version"))?;
    ensure!(
        version.contains(RUST),
        "the BPF object is built with Rust {RUST}, and this is {version}: run `cargo +{RUST} xtask`"
    );
    let own = Path::new(&output(Command::new("rustc").args(["--print", "sysroot"]))?).join(LIBRARY);
    if own.exists() {
        return Ok(own);
    }
    if !exists("micromamba") {
        run(Command::new("rustup").args(["component", "add", "rust-src"]))?;
        return Ok(own);
    }
    let folder = cached(&format!("rust-src-{RUST}"), |folder| {
        run(Command::new("micromamba")
            .args([
                "create",
                "--quiet",
                "--yes",
                "--no-deps",
                "--channel",
                "conda-forge",
                "--prefix",
            ])
            .arg(folder.join("prefix"))
            .arg(format!("rust-src={RUST}")))
    })?;
    Ok(folder.join("prefix").join(LIBRARY))
}
