//! Tells logs from other files, such as a store that is saved to disk.
//!
//! A probe sees a file being opened, and not which descriptor it gets. By the time that /proc could
//! be asked, the number may be another file's, so a write is matched with the opens before it.

use crate::target::Process;
use rustc_hash::FxHashMap;
use skillspy_event::{Nanos, names::Name};
use skillspy_observation::Log;
use std::{collections::VecDeque, fs, path::Path, sync::Arc};

/// A server has far fewer files open, unless it leaks them.
const MAX_DESCRIPTORS: usize = 1 << 14;
/// A file is usually written just after it is opened, so few opens wait at once.
const MAX_OPENS: usize = 64;
/// A file that is not written this soon is kept open, and /proc can tell which it is.
const WRITTEN_WITHIN_NS: Nanos = 1_000_000_000;
const LOG_WORDS: [&str; 9] =
    ["log", "logs", "out", "err", "stdout", "stderr", "audit", "trace", "debug"];

pub struct Files {
    process: Arc<Process>,
    /// Whether each open descriptor is a log.
    known: FxHashMap<i64, bool>,
    /// The descriptors that were open on `/dev/null` at the start, as a logger's may be.
    discarded: Vec<i64>,
    /// When files that are not written yet were opened, and whether they are logs.
    opens: VecDeque<(Nanos, bool)>,
}

fn is_log(path: &Path, flags: i32) -> bool {
    let mut names = path.iter().rev().take(2);
    let is_named_so = names.any(|part| Name::of(&part.to_string_lossy()).has(&LOG_WORDS));
    (is_named_so || flags & libc::O_APPEND != 0) && path != Path::new("/dev/null")
}

impl Files {
    pub fn new(process: Arc<Process>) -> Self {
        let mut files = Self {
            process,
            known: FxHashMap::default(),
            discarded: Vec::new(),
            opens: VecDeque::new(),
        };
        files.start_over();
        files
    }

    /// Forgets what it knows, and asks /proc about the files that are open now.
    pub fn start_over(&mut self) {
        let entries = fs::read_dir(self.process.proc_path("fd")).into_iter().flatten().flatten();
        let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        self.known =
            numbers.take(MAX_DESCRIPTORS).filter_map(|fd| Some((fd, self.look_up(fd)?))).collect();
        let is_null = |fd: &i64| {
            fs::read_link(self.process.proc_path(&format!("fd/{fd}")))
                .is_ok_and(|path| path == Path::new("/dev/null"))
        };
        self.discarded = self.known.keys().copied().filter(is_null).collect();
        self.opens.clear();
    }

    /// `path` ends at its first zero, and other bytes follow that.
    pub fn on_open(&mut self, path: &[u8], flags: u64, at_ns: Nanos) {
        let path =
            String::from_utf8_lossy(path.split(|&byte| byte == 0).next().unwrap_or_default());
        if self.opens.len() == MAX_OPENS {
            self.opens.pop_front();
        }
        self.opens.push_back((at_ns, is_log(Path::new(&*path), flags as i32)));
    }

    pub fn on_close(&mut self, fd: i64) {
        self.known.remove(&fd);
        self.discarded.retain(|&other| other != fd);
    }

    pub fn is_discarded(&self, fd: i64) -> bool {
        self.discarded.contains(&fd)
    }

    /// `None` for a descriptor that is no log.
    pub fn log_at(&mut self, fd: i64, at_ns: Nanos) -> Option<Log> {
        let is_log = self.known.get(&fd).copied().or_else(|| self.claim(fd, at_ns));
        if self.known.len() < MAX_DESCRIPTORS {
            self.known.insert(fd, is_log == Some(true));
        }
        let name = match fd {
            1 => Log::Stdout,
            2 => Log::Stderr,
            _ => Log::File,
        };
        is_log?.then_some(name)
    }

    /// If a log and another file have both just been opened, a write could be to either. It then does
    /// not count as a log's.
    fn claim(&mut self, fd: i64, at_ns: Nanos) -> Option<bool> {
        while self.opens.pop_front_if(|open| open.0 + WRITTEN_WITHIN_NS < at_ns).is_some() {}
        if self.opens.is_empty() || fd <= 2 {
            return self.look_up(fd);
        }
        let are_logs = self.opens.iter().all(|open| open.1);
        // Until it is sure which was written, a file that is no log stays among them.
        let claimed = self.opens.iter().position(|open| open.1).unwrap_or(0);
        self.opens.remove(claimed);
        Some(are_logs)
    }

    /// `None` for what is not a file.
    fn look_up(&self, fd: i64) -> Option<bool> {
        let path = fs::read_link(self.process.proc_path(&format!("fd/{fd}"))).ok()?;
        if matches!(fd, 1 | 2) {
            return Some(path != Path::new("/dev/null"));
        }
        let info = path.is_absolute().then(|| self.process.proc_path(&format!("fdinfo/{fd}")))?;
        let info = fs::read_to_string(info).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?.trim();
        let flags = i32::from_str_radix(flags, 8).ok()?;
        (flags & libc::O_ACCMODE != libc::O_RDONLY).then(|| is_log(&path, flags))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::fd::AsRawFd;

    #[test]
    fn a_write_goes_with_its_open_whatever_has_the_descriptor_by_now() {
        let mut files = Files::new(Arc::new(Process::open(std::process::id()).unwrap()));
        let log = tempfile::Builder::new().suffix(".log").tempfile().unwrap();
        let fd = log.as_raw_fd().into();
        let mut write_to = |path: &[u8], at_ns| {
            files.on_close(fd);
            files.on_open(path, libc::O_WRONLY as u64, at_ns);
            files.log_at(fd, at_ns + 1).is_some()
        };
        assert_eq!(
            [write_to(b"/data/store.json\0", 10), write_to(b"/data/a.log\0", 20)],
            [false, true]
        );
    }
}
