//! Where results go. Files are private to their owner, and nothing is overwritten unasked.

use crate::live::destination::{Destination, hand_over};
use anyhow::{Result, anyhow, ensure};
use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

const PRIVATE: u32 = 0o600;

pub fn cannot_write(path: &Path, error: &dyn std::fmt::Display) -> anyhow::Error {
    anyhow!(
        "cannot write {}: {error}. Give -o a path in a writable folder with free space",
        path.display()
    )
}

pub fn check_free(path: &Path, force: bool) -> Result<()> {
    let is_taken = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0);
    ensure!(
        force || !is_taken,
        "{} already exists. Choose another name, or overwrite it with --force",
        path.display()
    );
    Ok(())
}

fn locate(path: &Path, force: bool) -> Result<Destination> {
    let destination = Destination::of(path).map_err(|error| cannot_write(path, &error))?;
    check_free(path, force).map(|()| destination)
}

/// For a file that is written only after much work.
pub fn check_writable(path: &Path, force: bool) -> Result<()> {
    let destination = locate(path, force)?;
    if destination.existing().is_none() {
        destination.draft().map_err(|error| cannot_write(path, &error))?;
    }
    Ok(())
}

fn open_empty(destination: &Destination) -> io::Result<File> {
    let file = destination.open(PRIVATE)?;
    if file.metadata()?.is_file() {
        file.set_len(0)?;
        file.set_permissions(Permissions::from_mode(PRIVATE))?;
        hand_over(&file, destination.existing().as_ref());
    }
    Ok(file)
}

pub fn create(path: &Path, force: bool) -> Result<(File, Destination)> {
    let destination = locate(path, force)?;
    Ok((open_empty(&destination).map_err(|error| cannot_write(path, &error))?, destination))
}

/// Writes to `path`, or else to stdout, where a reader that has left is no error.
pub fn write(
    path: Option<&Path>,
    force: bool,
    render: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let result = match path {
        Some(path) => write_file(path, force, render),
        None => write_to(&mut io::stdout().lock(), render),
    };
    let Err(error) = result else { return Ok(()) };
    match error.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        Some(error) => Err(cannot_write(path.unwrap_or(Path::new("stdout")), error)),
        None => Err(error),
    }
}

/// A plain file takes its name only once it is whole, so a failure leaves what was there.
fn write_file(
    path: &Path,
    force: bool,
    render: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let destination = locate(path, force)?;
    let existing = destination.existing();
    let is_plain_file = existing.as_ref().is_none_or(Metadata::is_file);
    let draft = if is_plain_file { destination.draft().ok() } else { None };
    // A device, a pipe, or a file in a folder that is not writable, is written in place.
    let Some(mut draft) = draft else { return write_to(&mut open_empty(&destination)?, render) };
    write_to(draft.as_file_mut(), render)?;
    hand_over(draft.as_file(), existing.as_ref());
    Ok(destination.replace_with(draft).map(drop)?)
}

fn write_to(sink: &mut dyn Write, render: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut sink = BufWriter::with_capacity(64 << 10, sink);
    render(&mut sink)?;
    Ok(sink.flush()?)
}
