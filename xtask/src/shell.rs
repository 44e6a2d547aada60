//! Running other programs, and the places that they work in.

use anyhow::{Context, Result, ensure};
use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the workspace").into()
}

pub fn fixtures() -> PathBuf {
    root().join("tests/fixtures")
}

/// Downloads live outside the checkout, so that a fresh clone finds them.
pub fn cache() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache =
        base.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is not set")?;
    let cache = cache.join("skillspy-xtask");
    fs::create_dir_all(&cache)?;
    Ok(cache)
}

/// Fills `cache()/name` once. A run that is cut short leaves nothing that looks finished.
pub fn cached(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = cache()?.join(name);
    let done = folder.join(".done");
    if !done.exists() {
        eprintln!("installing {name}");
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        fs::create_dir(&folder)?;
        fill(&folder).with_context(|| format!("could not install {name}"))?;
        fs::write(done, "")?;
    }
    Ok(folder)
}

pub fn cargo() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    command.current_dir(root());
    command
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

pub fn exists(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|at| at.join(program).is_file())
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("could not start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed: {status}");
    Ok(())
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("could not start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// Has cargo build as the caller and run what it built as root, since tracing needs privileges.
pub fn as_root(cargo: &mut Command) -> &mut Command {
    if !is_root() {
        cargo.env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "sudo -E");
    }
    cargo
}
