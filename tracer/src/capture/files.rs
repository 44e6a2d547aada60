//! Tells logs from other files, such as a store that is saved to disk.

use crate::{event::Nanos, target::Process, wire::users::names::Name};
use rustc_hash::FxHashMap;
use std::{fs, path::Path, sync::Arc};

const MAX_DESCRIPTORS: usize = 1024;
/// A descriptor is looked up again after this long, and a write this soon after an open is to that file.
const FRESH_NS: Nanos = 200_000_000;
const LOG_WORDS: [&str; 9] =
    ["log", "logs", "out", "err", "stdout", "stderr", "audit", "trace", "debug"];

pub struct Files {
    process: Arc<Process>,
    known: FxHashMap<i64, (Nanos, Option<Arc<str>>)>,
    /// When a file was last opened for writing, and whether it is a log.
    last_open: Option<(Nanos, bool)>,
}

fn is_named_like_log(path: &Path) -> bool {
    path.iter().rev().take(2).any(|part| Name::of(&part.to_string_lossy()).has(&LOG_WORDS))
}

impl Files {
    pub fn new(process: Arc<Process>) -> Self {
        Self { process, known: FxHashMap::default(), last_open: None }
    }

    /// `path` goes on past its end.
    pub fn on_open(&mut self, path: &[u8], flags: u64, at_ns: Nanos) {
        let path =
            String::from_utf8_lossy(path.split(|&byte| byte == 0).next().unwrap_or_default());
        self.last_open = Some((
            at_ns,
            flags & libc::O_APPEND as u64 != 0 || is_named_like_log(Path::new(&*path)),
        ));
        self.known.retain(|&fd, _| fd <= 2);
    }

    /// What to call the descriptor, if it is a log. A path may hold a secret, so it is not given.
    pub fn log_at(&mut self, fd: i64, at_ns: Nanos) -> Option<Arc<str>> {
        if self.known.get(&fd).is_none_or(|(known_ns, _)| known_ns + FRESH_NS < at_ns) {
            if self.known.len() == MAX_DESCRIPTORS {
                self.known.clear();
            }
            self.known.insert(fd, (at_ns, self.look_up(fd, at_ns).map(Arc::from)));
        }
        self.known.get(&fd)?.1.clone()
    }

    fn look_up(&self, fd: i64, at_ns: Nanos) -> Option<&'static str> {
        // By now the file may be closed, and its number in use for a socket.
        let path = fs::read_link(self.process.proc_path(&format!("fd/{fd}"))).unwrap_or_default();
        let is_appended_to = || {
            let info = fs::read_to_string(self.process.proc_path(&format!("fdinfo/{fd}"))).ok()?;
            let flags = i32::from_str_radix(
                info.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(),
                8,
            )
            .ok()?;
            Some(flags & libc::O_APPEND != 0)
        };
        let was_log =
            self.last_open.is_some_and(|(open_ns, is_log)| is_log && at_ns <= open_ns + FRESH_NS);
        match fd {
            _ if path == Path::new("/dev/null") => None,
            1 => Some("stdout"),
            2 => Some("stderr"),
            _ if path.is_absolute() => (is_named_like_log(&path)
                || is_appended_to().unwrap_or(was_log))
            .then_some("a log file"),
            _ => was_log.then_some("a log file"),
        }
    }
}
