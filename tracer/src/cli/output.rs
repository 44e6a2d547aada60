//! Where results go. Files are private to their owner, and nothing is overwritten unasked.

use anyhow::{Result, anyhow, ensure};
use std::{
    env,
    fs::{self, File, Metadata, OpenOptions, Permissions},
    io::{self, BufWriter, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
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

/// A file keeps its owner. Under sudo a new one goes to the caller, who can then read it without privileges.
pub fn hand_over(file: &File, existing: Option<&Metadata>) {
    let id = |name| env::var(name).ok()?.parse().ok();
    let (user, group) =
        existing.map_or((id("SUDO_UID"), id("SUDO_GID")), |old| (Some(old.uid()), Some(old.gid())));
    let _ = fchown(file, user, group);
}

pub fn create(path: &Path, force: bool) -> Result<File> {
    check_free(path, force)?;
    let existing = fs::metadata(path).ok();
    let open = || {
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(PRIVATE).open(path)?;
        if file.metadata()?.is_file() {
            file.set_permissions(Permissions::from_mode(PRIVATE))?;
            hand_over(&file, existing.as_ref());
        }
        io::Result::Ok(file)
    };
    open().map_err(|error| cannot_write(path, &error))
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
    check_free(path, force)?;
    let existing = path.symlink_metadata().ok();
    let folder = path.parent().filter(|_| existing.as_ref().is_none_or(Metadata::is_file));
    let draft = folder.and_then(|folder| {
        tempfile::Builder::new().prefix(".skillspy").tempfile_in(Path::new(".").join(folder)).ok()
    });
    let Some(mut draft) = draft else { return write_to(&mut create(path, force)?, render) };
    write_to(draft.as_file_mut(), render)?;
    hand_over(draft.as_file(), existing.as_ref());
    Ok(draft.persist(path).map(drop).map_err(io::Error::from)?)
}

fn write_to(sink: &mut dyn Write, render: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let mut sink = BufWriter::with_capacity(64 << 10, sink);
    render(&mut sink)?;
    Ok(sink.flush()?)
}
