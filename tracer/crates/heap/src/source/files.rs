//! The target's files, as far as source maps need them.

use std::{
    io,
    path::{Component, Path, PathBuf},
};

/// Paths are the target's own, and are not trusted.
pub trait Files: Send + Sync {
    fn is_file(&self, path: &Path) -> bool;
    /// It fails for a file of more than `limit` bytes.
    fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>>;
}

/// Without `.` and `..`.
pub fn normalized(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            _ => plain.push(part),
        }
    }
    plain
}
