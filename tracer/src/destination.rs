//! Where a file or a folder is written. Root never gets there through another user's link, which could
//! lead to any file of the system.

use rustix::{
    fs::{AtFlags, Mode, OFlags, PROC_SUPER_MAGIC, fstatfs, mkdirat, openat, unlinkat},
    process::geteuid,
    thread::{CapabilitySet, capabilities},
};
use skillspy_live::path_walk::{self, Entry, Follow, handle_of, path_of};
use std::{
    env,
    fs::{File, Metadata},
    io,
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
};
use tempfile::NamedTempFile;

const STICKY: u32 = 0o1000;
const WRITABLE_BY_GROUP: u32 = 0o020;
const WRITABLE_BY_ALL: u32 = 0o002;

/// A name in a folder that is held open, so that it stays the same place whatever becomes of the path.
pub struct Destination(Entry);

/// Whether this process can write files that its user does not own.
fn is_privileged() -> bool {
    let may_override = |sets: rustix::thread::CapabilitySets| {
        sets.effective.intersects(CapabilitySet::DAC_OVERRIDE | CapabilitySet::CHOWN)
    };
    geteuid().is_root() || capabilities(None).is_ok_and(may_override)
}

fn is_ours(file: &Metadata) -> bool {
    file.uid() == 0 || file.uid() == geteuid().as_raw()
}

/// Whether no other user can put a name into this folder.
fn is_closed(folder: &Metadata) -> bool {
    let group = if folder.gid() == 0 { 0 } else { WRITABLE_BY_GROUP };
    is_ours(folder) && folder.mode() & (group | WRITABLE_BY_ALL) == 0
}

fn foreign_link() -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        "the path has a link that another user made or can change, and such a link is not followed",
    )
}

fn link_rule(folder: &File, link: &File) -> io::Result<Follow> {
    let (around, own) = (folder.metadata()?, link.metadata()?);
    let is_sticky = around.mode() & STICKY != 0;
    let is_allowed = match is_privileged() {
        // In a sticky folder others cannot move our link, but they may have a hard link to it.
        true => {
            is_ours(&own)
                && (is_closed(&around) || (is_ours(&around) && is_sticky && own.nlink() == 1))
        }
        // This is the kernel's rule, `fs.protected_symlinks`.
        false => {
            let is_public = is_sticky && around.mode() & WRITABLE_BY_ALL != 0;
            !is_public || is_ours(&own) || own.uid() == around.uid()
        }
    };
    match is_allowed {
        true if fstatfs(link)?.f_type == PROC_SUPER_MAGIC => Ok(Follow::ByKernel),
        true => Ok(Follow::ByText),
        false => Err(foreign_link()),
    }
}

/// A file keeps its owner. Under sudo a new one goes to the caller, who can then read it without privileges.
pub fn hand_over(file: &File, existing: Option<&Metadata>) {
    let id = |name| env::var(name).ok()?.parse().ok();
    let (user, group) =
        existing.map_or((id("SUDO_UID"), id("SUDO_GID")), |old| (Some(old.uid()), Some(old.gid())));
    let _ = fchown(file, user, group);
}

impl Destination {
    pub fn of(path: &Path) -> io::Result<Self> {
        let (root, directory) =
            (handle_of(Path::new("/"))?, handle_of(Path::new("/proc/self/cwd")));
        let directory = directory.or_else(|_| handle_of(Path::new(".")))?;
        path_walk::resolve(&root, Some(directory), path, &link_rule).map(Self)
    }

    /// What was there when the path was resolved.
    pub fn existing(&self) -> Option<Metadata> {
        self.0.found.as_ref()?.metadata().ok()
    }

    /// Opens or makes the file for writing, and leaves its content.
    pub fn open(&self, mode: u32) -> io::Result<File> {
        let Entry { folder, name, is_link, .. } = &self.0;
        let last = if *is_link { OFlags::empty() } else { OFlags::NOFOLLOW | OFlags::CREATE };
        let flags = OFlags::WRONLY | OFlags::NOCTTY | OFlags::CLOEXEC | last;
        let file = File::from(openat(folder, name, flags, Mode::from_raw_mode(mode))?);
        let is_hard_link = file.metadata()?.nlink() > 1;
        match is_hard_link && is_privileged() && !is_closed(&folder.metadata()?) {
            true => Err(foreign_link()),
            false => Ok(file),
        }
    }

    /// A private file beside it, for `replace_with`.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().prefix(".skillspy").tempfile_in(path_of(&self.0.folder))
    }

    pub fn replace_with(&self, draft: NamedTempFile) -> io::Result<File> {
        Ok(draft.persist(path_of(&self.0.folder).join(&self.0.name))?)
    }

    pub fn remove(&self) -> io::Result<()> {
        Ok(unlinkat(&self.0.folder, &self.0.name, AtFlags::empty())?)
    }
}

/// Opens a folder. One that is missing is made private, with those above it, and handed over.
pub fn open_folder(path: &Path) -> io::Result<File> {
    let (folder, is_new) = make_folders(path)?;
    if is_new {
        hand_over(&folder, None);
    }
    Ok(folder)
}

fn make_folders(path: &Path) -> io::Result<(File, bool)> {
    let Destination(entry) = match (Destination::of(path), path.parent()) {
        (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
            make_folders(parent).and_then(|_| Destination::of(path))?
        }
        (result, _) => result?,
    };
    if let Some(found) = entry.found {
        return Ok((found, false));
    }
    mkdirat(&entry.folder, &entry.name, Mode::RWXU)?;
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok((openat(&entry.folder, &entry.name, flags, Mode::empty())?.into(), true))
}
