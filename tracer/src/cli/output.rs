//! Where results go. Files are private to their owner, and nothing is overwritten unasked.

use anyhow::{Result, anyhow, bail};
use std::{
    env,
    fs::{self, File, OpenOptions, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown},
    path::Path,
};

const PRIVATE: u32 = 0o600;

pub fn cannot_write(path: &Path, error: &dyn std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "cannot write {}: {error}. Give -o a path in a writable folder with free space",
        path.display()
    )
}

pub fn create(path: &Path, force: bool) -> Result<File> {
    let existing = fs::metadata(path).ok();
    if existing.as_ref().is_some_and(|file| file.is_file() && file.len() > 0) && !force {
        bail!(
            "{} already exists. Choose another name, or overwrite it with --force",
            path.display()
        );
    }
    let open = || {
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(PRIVATE).open(path)?;
        if file.metadata()?.is_file() {
            file.set_permissions(Permissions::from_mode(PRIVATE))?;
        }
        io::Result::Ok(file)
    };
    let file = open().map_err(|error| cannot_write(path, &error))?;
    // Under sudo a new file goes to the caller, who can then read it without privileges.
    let id = |name| env::var(name).ok()?.parse().ok();
    if existing.is_none() {
        let _ = fchown(&file, id("SUDO_UID"), id("SUDO_GID"));
    }
    Ok(file)
}

/// Writes to `path`, or else to stdout, where a reader that has left is no error.
pub fn write(
    path: Option<&Path>,
    force: bool,
    render: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let sink: Box<dyn Write> = match path {
        Some(path) => Box::new(create(path, force)?),
        None => Box::new(io::stdout().lock()),
    };
    let mut sink = BufWriter::with_capacity(64 << 10, sink);
    let Err(error) = render(&mut sink).and_then(|()| Ok(sink.flush()?)) else { return Ok(()) };
    match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        Some(error) => Err(cannot_write(path.unwrap_or(Path::new("stdout")), error)),
        None => Err(error),
    }
}
