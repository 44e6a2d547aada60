//! Packages of any Debian release, unpacked into a folder without touching the system.

use crate::shell::{exists, output, run};
use anyhow::{Context, Result, ensure};
use std::{fs, path::Path, process::Command};

/// With `dependencies`, all that the package needs is unpacked beside it.
pub fn unpack(release: &str, package: &str, dependencies: bool, folder: &Path) -> Result<()> {
    unpack_for("amd64", release, &[package], dependencies, folder)
}

/// The same for any of Debian's architectures.
pub fn unpack_for(
    architecture: &str,
    release: &str,
    packages: &[&str],
    dependencies: bool,
    folder: &Path,
) -> Result<()> {
    ensure!(exists("apt-get"), "the tests need a Debian system, for its {}", packages.join(", "));
    let mirrors = output(Command::new("apt-get").args([
        "indextargets",
        "--no-release-info",
        "--format",
        "$(REPO_URI)",
    ]))?;
    let mirror = mirrors.lines().find(|uri| uri.trim_end_matches('/').ends_with("/debian"));
    let mirror = mirror.context("the tests need a Debian mirror among apt's sources")?;

    let work = folder.join("apt");
    let archives = work.join("archives");
    [work.join("lists/partial"), archives.join("partial")]
        .iter()
        .try_for_each(fs::create_dir_all)?;
    let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
    fs::write(
        work.join("sources.list"),
        format!("deb [signed-by={keyring}] {mirror} {release} main\n"),
    )?;
    let apt = |arguments: &[&str]| {
        let at = work.display();
        let options = [
            format!("Dir::Etc::sourcelist={at}/sources.list"),
            "Dir::Etc::sourceparts=-".to_owned(),
            format!("Dir::State::lists={at}/lists"),
            "Dir::State::status=/dev/null".to_owned(),
            format!("Dir::Cache={at}"),
            format!("APT::Architecture={architecture}"),
            format!("APT::Architectures={architecture}"),
            "Debug::NoLocking=true".to_owned(),
            "APT::Sandbox::User=root".to_owned(),
        ];
        let options = options.iter().flat_map(|option| ["-o", option]);
        run(Command::new("apt-get").arg("-qq").args(options).args(arguments).current_dir(&archives))
    };
    apt(&["update"])?;
    let command: &[&str] = match dependencies {
        true => &["install", "-y", "--download-only", "--no-install-recommends"],
        false => &["download"],
    };
    apt(&[command, packages].concat())?;
    for entry in fs::read_dir(&archives)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "deb") {
            run(Command::new("dpkg").arg("-x").arg(path).arg(folder))?;
        }
    }
    Ok(fs::remove_dir_all(work)?)
}
