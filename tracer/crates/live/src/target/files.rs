//! The target's files. Its paths are untrusted, so they are resolved inside its root, where no link
//! or `..` leads out, and only regular files are opened.

use super::{Mapping, Process};
use crate::path_walk::{self, Follow, handle_of, path_of};
use skillspy_heap::source::files::Files;
use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

/// Opening a device or a pipe could block or have effects, so the file's type is checked first.
fn if_regular(handle: File) -> io::Result<File> {
    match handle.metadata()?.is_file() {
        true => Ok(handle),
        false => Err(io::Error::other("it is not a regular file")),
    }
}

impl Process {
    /// A path that /proc has shown us, as the target knows it. They differ in a chroot.
    pub fn own_path(&self, shown: &Path) -> PathBuf {
        let root = fs::read_link(self.proc_path("root")).unwrap_or_default();
        Path::new("/").join(shown.strip_prefix(root).unwrap_or(shown))
    }

    pub fn directory(&self) -> Option<PathBuf> {
        Some(self.own_path(&fs::read_link(self.proc_path("cwd")).ok()?))
    }

    /// A handle that cannot be read from, on a file of any kind.
    pub fn find(&self, path: &Path) -> io::Result<File> {
        let directory = path.is_relative().then(|| self.directory()).flatten();
        let root = handle_of(&self.proc_path("root"))?;
        let path = directory.unwrap_or_default().join(path);
        let entry = path_walk::resolve(&root, None, &path, &|_, _| Ok(Follow::ByText))?;
        Ok(entry.found.ok_or(rustix::io::Errno::NOENT)?)
    }

    pub fn find_file(&self, path: &Path) -> io::Result<File> {
        if_regular(self.find(path)?)
    }

    pub fn has_file(&self, path: &str) -> bool {
        self.find_file(Path::new(path)).is_ok()
    }

    /// The path with all its links followed.
    pub fn real_path(&self, path: &str) -> Option<PathBuf> {
        let handle = self.find_file(Path::new(path)).ok()?;
        Some(self.own_path(&fs::read_link(path_of(&handle)).ok()?))
    }

    pub fn read_file(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let handle = self.find_file(path)?;
        let length = handle.metadata()?.len();
        if length > limit {
            return Err(io::Error::other(format!("it is larger than {} MiB", limit >> 20)));
        }
        // Files such as /proc/kmsg say that they are empty, and block or never end.
        let mut bytes = Vec::new();
        File::open(path_of(&handle))?.take(length).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub fn open_mapped(&self, mapping: &Mapping) -> io::Result<File> {
        // Exact, also for a deleted file, but it takes CAP_SYS_ADMIN.
        let exact = self.proc_path(&format!("map_files/{:x}-{:x}", mapping.start, mapping.end));
        let handle = handle_of(&exact).and_then(if_regular).or_else(|error| {
            self.find_file(&self.own_path(mapping.path.as_deref().ok_or(error)?))
        })?;
        File::open(path_of(&handle))
    }
}

impl Files for Process {
    fn is_file(&self, path: &Path) -> bool {
        self.find_file(path).is_ok()
    }

    fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        self.read_file(path, limit)
    }
}
