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

fn foreign_link() -> io::Error {
    io::Error::new(
        io::ErrorKind::PermissionDenied,
        "the path has a link that another user made or can change, and such a link is not followed",
    )
}

/// What decides whether a link, or its folder, can be trusted.
#[derive(Clone, Copy)]
struct Inode {
    uid: u32,
    gid: u32,
    mode: u32,
    links: u64,
}

impl Inode {
    fn of(file: &File) -> io::Result<Self> {
        let file = file.metadata()?;
        Ok(Self { uid: file.uid(), gid: file.gid(), mode: file.mode(), links: file.nlink() })
    }
}

/// The user who writes.
#[derive(Clone, Copy)]
struct Writer {
    uid: u32,
    /// It can write files that it does not own.
    is_privileged: bool,
}

impl Writer {
    fn current() -> Self {
        let overriding = CapabilitySet::DAC_OVERRIDE | CapabilitySet::CHOWN;
        let may_override =
            capabilities(None).is_ok_and(|sets| sets.effective.intersects(overriding));
        Self { uid: geteuid().as_raw(), is_privileged: geteuid().is_root() || may_override }
    }

    fn trusts_owner(self, file: Inode) -> bool {
        file.uid == 0 || file.uid == self.uid
    }

    /// Whether no other user can put a name into this folder.
    fn controls(self, folder: Inode) -> bool {
        let group = if folder.gid == 0 { 0 } else { WRITABLE_BY_GROUP };
        self.trusts_owner(folder) && folder.mode & (group | WRITABLE_BY_ALL) == 0
    }

    fn may_follow(self, folder: Inode, link: Inode) -> bool {
        let is_sticky = folder.mode & STICKY != 0;
        if self.is_privileged {
            // In a sticky folder others cannot move our link, but they may have a hard link to it.
            let is_pinned = self.trusts_owner(folder) && is_sticky && link.links == 1;
            self.trusts_owner(link) && (self.controls(folder) || is_pinned)
        } else {
            // This is the kernel's rule, `fs.protected_symlinks`.
            let is_public = is_sticky && folder.mode & WRITABLE_BY_ALL != 0;
            !is_public || self.trusts_owner(link) || link.uid == folder.uid
        }
    }
}

fn link_rule(folder: &File, link: &File) -> io::Result<Follow> {
    if !Writer::current().may_follow(Inode::of(folder)?, Inode::of(link)?) {
        return Err(foreign_link());
    }
    Ok(if fstatfs(link)?.f_type == PROC_SUPER_MAGIC { Follow::ByKernel } else { Follow::ByText })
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
        let root = handle_of(Path::new("/"))?;
        let directory =
            handle_of(Path::new("/proc/self/cwd")).or_else(|_| handle_of(Path::new(".")))?;
        path_walk::resolve(&root, Some(directory), path, &link_rule).map(Self)
    }

    /// The file that was there when the path was resolved.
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
        let writer = Writer::current();
        if is_hard_link && writer.is_privileged && !writer.controls(Inode::of(folder)?) {
            return Err(foreign_link());
        }
        Ok(file)
    }

    /// Makes a private temporary file in the same folder, for `replace_with`.
    pub fn draft(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().prefix(".skillspy").tempfile_in(path_of(&self.0.folder))
    }

    pub fn replace_with(&self, draft: NamedTempFile) -> io::Result<File> {
        Ok(draft.persist(path_of(&self.0.folder).join(&self.0.name))?)
    }

    /// As `replace_with`, but it fails if the name is taken.
    pub fn create_from(&self, draft: NamedTempFile) -> io::Result<File> {
        Ok(draft.persist_noclobber(path_of(&self.0.folder).join(&self.0.name))?)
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

#[cfg(test)]
mod tests {
    use super::*;
    use std::{fs, io::Write, os::unix::fs::symlink};

    const ROOT: Writer = Writer { uid: 0, is_privileged: true };
    const USER: Writer = Writer { uid: 1000, is_privileged: false };
    const OTHER_UID: u32 = 1001;

    fn inode(uid: u32, mode: u32) -> Inode {
        Inode { uid, gid: uid, mode, links: 1 }
    }

    #[test]
    fn root_follows_only_a_link_that_no_user_made_or_can_replace() {
        let own = inode(0, 0o777);
        assert!(ROOT.may_follow(inode(0, 0o755), own));
        assert!(ROOT.may_follow(inode(0, 0o1777), own));
        assert!(!ROOT.may_follow(inode(0, 0o755), inode(OTHER_UID, 0o777)));
        assert!(!ROOT.may_follow(inode(OTHER_UID, 0o755), own));
        assert!(!ROOT.may_follow(inode(0, 0o777), own));
        assert!(!ROOT.may_follow(Inode { gid: 50, ..inode(0, 0o775) }, own));
        assert!(!ROOT.may_follow(inode(0, 0o1777), Inode { links: 2, ..own }));
    }

    #[test]
    fn a_user_follows_any_link_but_anothers_in_a_public_folder() {
        let foreign = inode(OTHER_UID, 0o777);
        assert!(USER.may_follow(inode(0, 0o755), foreign));
        assert!(USER.may_follow(inode(0, 0o1777), inode(USER.uid, 0o777)));
        assert!(USER.may_follow(inode(OTHER_UID, 0o1777), foreign));
        assert!(!USER.may_follow(inode(0, 0o1777), foreign));
    }

    /// With a umask of 002, a user's folder would be writable by the group.
    fn private_folder() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        rustix::fs::chmod(folder.path(), Mode::RWXU).unwrap();
        folder
    }

    #[test]
    fn a_draft_replaces_the_file_behind_ones_own_link() {
        let folder = private_folder();
        let [file, link] = ["file", "link"].map(|name| folder.path().join(name));
        fs::write(&file, "old").unwrap();
        symlink("file", &link).unwrap();
        let destination = Destination::of(&link).unwrap();
        let mut draft = destination.draft().unwrap();
        draft.write_all(b"new").unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), "old");
        destination.replace_with(draft).unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), "new");
        assert!(link.is_symlink());
    }

    #[test]
    fn a_link_that_appears_after_the_check_is_not_followed() {
        let folder = private_folder();
        let destination = Destination::of(&folder.path().join("file")).unwrap();
        symlink("elsewhere", folder.path().join("file")).unwrap();
        assert!(destination.open(0o600).is_err());
        assert!(!folder.path().join("elsewhere").exists());
    }

    #[test]
    fn missing_folders_are_made_private() {
        let folder = private_folder();
        open_folder(&folder.path().join("a/b")).unwrap();
        for name in ["a", "a/b"] {
            assert_eq!(folder.path().join(name).metadata().unwrap().mode() & 0o777, 0o700);
        }
    }
}
