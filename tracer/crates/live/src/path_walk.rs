//! Resolves a path one name at a time, so that the caller decides on each link, and no one can swap a
//! folder between the check and the use.
//!
//! `openat2` would do part of this, but systemd's `RestrictSUIDSGID` and some container runtimes
//! refuse that call.

use rustix::fs::{Mode, OFlags, openat, readlinkat};
use std::{
    ffi::OsString,
    fs::File,
    io,
    os::{
        fd::{AsFd, AsRawFd},
        unix::ffi::OsStringExt,
    },
    path::{Component, Path, PathBuf},
};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;
/// Each folder on the way holds a descriptor.
const MAX_DEPTH: usize = 256;

/// The last name of a path. Its handles only name files, and cannot be read or written.
pub struct Entry {
    pub folder: File,
    pub name: OsString,
    /// `None` if the folder has no such name.
    pub found: Option<File>,
    /// The name is a link that the kernel has followed to `found`.
    pub is_link: bool,
}

/// How to follow a link.
pub enum Follow {
    ByText,
    /// For links such as `/proc/self/fd/1`, whose text is not a path.
    ByKernel,
}

/// Takes the link's folder and the link.
pub type LinkRule<'a> = &'a dyn Fn(&File, &File) -> io::Result<Follow>;

/// Opens the same file again, for as long as `file` is open.
pub fn path_of(file: &impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

pub fn handle_of(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn handle_in(folder: &File, name: &OsString, flags: OFlags) -> io::Result<File> {
    Ok(openat(folder, name, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?.into())
}

/// With the first name last.
fn names_of(path: &Path) -> impl Iterator<Item = OsString> {
    let names = path.components().rev().filter(|part| *part != Component::RootDir);
    names.map(|part| part.as_os_str().to_owned())
}

/// A relative path starts at `directory`. Without one it starts at `root`, and then neither `..` nor
/// a link that is followed by its text leads out of `root`.
pub fn resolve(
    root: &File,
    directory: Option<File>,
    path: &Path,
    rule: LinkRule,
) -> io::Result<Entry> {
    let is_confined = directory.is_none();
    let start = directory.filter(|_| path.is_relative());
    let mut folder = start.map_or_else(|| root.try_clone(), Ok)?;
    let mut above = Vec::new();
    let mut links = 0;
    let mut names: Vec<OsString> = names_of(path).collect();
    loop {
        let name = names.pop().unwrap_or_else(|| ".".into());
        if name == ".." && is_confined {
            folder = above.pop().unwrap_or(folder);
            continue;
        }
        if name == "." && !names.is_empty() {
            continue;
        }
        let mut found = match handle_in(&folder, &name, OFlags::NOFOLLOW) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && names.is_empty() => {
                return Ok(Entry { folder, name, found: None, is_link: false });
            }
            found => found?,
        };
        let is_link = found.metadata()?.is_symlink();
        links += usize::from(is_link);
        if links > MAX_LINKS || above.len() > MAX_DEPTH {
            return Err(rustix::io::Errno::LOOP.into());
        }
        match is_link.then(|| rule(&folder, &found)).transpose()? {
            Some(Follow::ByText) => {
                let text = readlinkat(&found, "", Vec::new())?;
                let target = PathBuf::from(OsString::from_vec(text.into_bytes()));
                if target.is_absolute() {
                    (folder, above) = (root.try_clone()?, Vec::new());
                }
                names.extend(names_of(&target));
                continue;
            }
            Some(Follow::ByKernel) => found = handle_in(&folder, &name, OFlags::empty())?,
            None => {}
        }
        if names.is_empty() {
            return Ok(Entry { folder, name, found: Some(found), is_link });
        }
        above.push(std::mem::replace(&mut folder, found));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;
    use std::{fs, os::unix::fs::symlink};

    /// What the file at `path` inside `root` says.
    fn read_inside(root: &Path, path: &str) -> Option<String> {
        let (root, rule) = (handle_of(root).unwrap(), |_: &File, _: &File| Ok(Follow::ByText));
        let found = resolve(&root, None, Path::new(path), &rule).ok()?.found?;
        fs::read_to_string(path_of(&found)).ok()
    }

    /// A root with links that try to leave it, beside a file of the same name as one of its own.
    fn tree() -> (tempfile::TempDir, PathBuf) {
        let outer = tempfile::tempdir().unwrap();
        let root = outer.path().join("root");
        fs::create_dir_all(root.join("app")).unwrap();
        fs::write(outer.path().join("file"), "outside").unwrap();
        fs::write(root.join("file"), "inside").unwrap();
        for (name, target) in [("up", "../.."), ("top", "/"), ("loop", "loop")] {
            symlink(target, root.join("app").join(name)).unwrap();
        }
        symlink(outer.path(), root.join("app/out")).unwrap();
        (outer, root)
    }

    #[test]
    fn links_are_followed_as_the_target_would_follow_them() {
        let (_outer, root) = tree();
        for path in ["/file", "../file", "app/up/file", "/app/top/app/./../file"] {
            assert_eq!(read_inside(&root, path).as_deref(), Some("inside"), "{path}");
        }
        assert_eq!(read_inside(&root, "app/loop"), None);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn no_path_leaves_the_root(path in "/?((app|up|top|out|loop|root|\\.|\\.\\.)/){0,8}file") {
            let (_outer, root) = tree();
            prop_assert_ne!(read_inside(&root, &path), Some("outside".into()));
        }
    }
}
