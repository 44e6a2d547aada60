//! The target's files, as far as source maps need them.

use std::{
    io,
    path::{Component, Path, PathBuf},
};

/// Reads files as the target sees them. The paths come from the target, and are not trusted.
pub trait Files: Send + Sync {
    fn is_file(&self, path: &Path) -> bool;
    /// It fails for a file of more than `limit` bytes.
    fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>>;
}

/// Resolves `.` and `..` by the text of the path alone.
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
