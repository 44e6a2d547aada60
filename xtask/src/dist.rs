//! The static binaries and the Debian packages for x86-64 and arm64, in `target/dist`.

use crate::{
    cross,
    shell::{cargo, output, root, run},
    tools::require_programs,
};
use anyhow::Result;
use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

/// Named, so that build scripts and macros are not linked statically too.
const TARGET: &str = "x86_64-unknown-linux-gnu";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const DEFAULTS: &str = "/etc/default/skillspy-agent";
/// It is never enabled or started, since it has no selector yet.
const AFTER_INSTALL: &str = "#!/bin/sh\nif [ -d /run/systemd/system ]; then\n  systemctl daemon-reload || true\n  systemctl try-restart skillspy-agent.service || true\nfi\n";
const BEFORE_REMOVAL: &str = "#!/bin/sh\nif [ \"$1\" = remove ] && [ -d /run/systemd/system ]; then\n  systemctl disable --now skillspy-agent.service || true\nfi\n";

fn static_flags() -> [String; 2] {
    let home = std::env::home_dir().unwrap_or_default();
    ["-Ctarget-feature=+crt-static".into(), format!("--remap-path-prefix={}=~", home.display())]
}

pub fn arm64_binary() -> Result<PathBuf> {
    cross::build_arm64(&static_flags())
}

pub fn build() -> Result<()> {
    let flags = static_flags();
    // It keeps its symbols, for a panic's backtrace.
    run(cargo().env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).args([
        "build",
        "--locked",
        "--release",
        "--package",
        "skillspy",
        "--target",
        TARGET,
    ]))?;
    let (dist, own) =
        (root().join("target/dist"), root().join("target").join(TARGET).join("release/skillspy"));
    empty(&dist)?;
    fs::copy(&own, dist.join("skillspy"))?;
    for (architecture, binary) in [("amd64", own.clone()), ("arm64", arm64_binary()?)] {
        fs::copy(&binary, dist.join(format!("skillspy-{architecture}")))?;
        package(architecture, &binary, &own, &dist)?;
    }
    Ok(())
}

fn empty(folder: &Path) -> Result<()> {
    let _ = fs::remove_dir_all(folder);
    Ok(fs::create_dir_all(folder)?)
}

/// `own` is a binary that runs here, and writes the manual and the completions.
fn package(architecture: &str, binary: &Path, own: &Path, dist: &Path) -> Result<()> {
    require_programs(&[("dpkg-deb", "dpkg")])?;
    let tree = root().join("target/deb");
    empty(&tree)?;
    let install = |path: &str, contents: &[u8], mode: u32| {
        let path = tree.join(path.trim_start_matches('/'));
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(&path, contents)
            .and_then(|()| fs::set_permissions(&path, fs::Permissions::from_mode(mode)))
    };
    let program = fs::read(binary)?;
    install("usr/bin/skillspy", &program, 0o755)?;
    for (source, path, mode) in [
        (
            "packaging/skillspy-agent.service",
            "usr/lib/systemd/system/skillspy-agent.service",
            0o644,
        ),
        // It may come to hold a collector's key.
        ("packaging/skillspy-agent.default", DEFAULTS, 0o600),
        ("packaging/alerts.yml", "usr/share/skillspy/alerts.yml", 0o644),
        ("packaging/daemonset.yaml", "usr/share/skillspy/daemonset.yaml", 0o644),
        ("README.md", "usr/share/doc/skillspy/README.md", 0o644),
        ("LICENSE-MIT", "usr/share/doc/skillspy/copyright", 0o644),
    ] {
        install(path, &fs::read(root().join(source))?, mode)?;
    }
    for (arguments, path) in [
        (&["man"][..], "usr/share/man/man1/skillspy.1"),
        (&["completions", "bash"], "usr/share/bash-completion/completions/skillspy"),
        (&["completions", "zsh"], "usr/share/zsh/vendor-completions/_skillspy"),
        (&["completions", "fish"], "usr/share/fish/vendor_completions.d/skillspy.fish"),
    ] {
        install(path, (output(Command::new(own).args(arguments))? + "\n").as_bytes(), 0o644)?;
    }
    let control = format!(
        "Package: skillspy\nVersion: {VERSION}\nArchitecture: {architecture}\nMaintainer: The skillspy project\nInstalled-Size: {}\nSection: devel\nPriority: optional\nSuggests: nodejs\n\
         Description: eBPF tracer for running Node.js MCP servers\n It shows whose data is where, which state grows, and each moment at which\n one user's state reaches another, with no restart and no code change.\n",
        program.len() / 1024
    );
    install("DEBIAN/control", control.as_bytes(), 0o644)?;
    install("DEBIAN/conffiles", format!("{DEFAULTS}\n").as_bytes(), 0o644)?;
    install("DEBIAN/postinst", AFTER_INSTALL.as_bytes(), 0o755)?;
    install("DEBIAN/prerm", BEFORE_REMOVAL.as_bytes(), 0o755)?;
    run(Command::new("find").arg(&tree).args(["-type", "d", "-exec", "chmod", "755", "{}", "+"]))?;
    run(Command::new("dpkg-deb")
        .args(["--root-owner-group", "-Zgzip", "--build"])
        .args([&tree, dist]))
}
