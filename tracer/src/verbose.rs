//! `--verbose`: the debug log on stderr.
//!
//! The log holds ids and never values. So it takes events only from skillspy's own crates, because a
//! library may log URLs or headers.
//!
//! A thread that logs only queues its line, and one thread writes the lines. A blocked stderr then
//! cannot hold up a thread that must take the probes off.

use std::{
    io::{self, IsTerminal, Write},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    thread::{self, JoinHandle},
};
use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, layer::SubscriberExt};

/// This holds a long report's whole log in a few megabytes. Further lines are counted and dropped.
const MAX_QUEUED_LINES: usize = 1 << 15;

/// It starts with the first line, since the agent must set up its allocator before any thread starts.
static WRITER: Mutex<Option<Writer>> = Mutex::new(None);
/// The writer takes this for each line, so that `pause` can hold it back.
static STDERR: Mutex<()> = Mutex::new(());
static DROPPED: AtomicU64 = AtomicU64::new(0);

struct Writer {
    lines: SyncSender<Vec<u8>>,
    thread: JoinHandle<()>,
}

impl Writer {
    fn start() -> io::Result<Self> {
        let (lines, queued) = sync_channel(MAX_QUEUED_LINES);
        let thread = thread::Builder::new().name("log".into()).spawn(|| write_lines(queued))?;
        Ok(Self { lines, thread })
    }
}

fn write_lines(queued: Receiver<Vec<u8>>) {
    for line in queued {
        let _guard = STDERR.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = io::stderr().write_all(&line);
    }
}

/// Takes one whole line in each write, which is how the subscriber calls it.
struct Queue;

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut writer = WRITER.lock().unwrap_or_else(PoisonError::into_inner);
        if writer.is_none() {
            *writer = Writer::start().ok();
        }
        if writer.as_ref().is_none_or(|writer| writer.lines.try_send(line.into()).is_err()) {
            DROPPED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A target is matched by its start, so this takes `skillspy_detect` and the others too.
fn own_crates() -> Targets {
    Targets::new().with_target("skillspy", Level::DEBUG)
}

/// Turns the log on.
pub fn start() {
    let lines = fmt::layer().with_writer(|| Queue).with_timer(fmt::time::uptime());
    let subscriber = tracing_subscriber::registry().with(own_crates()).with(lines);
    // It fails only if the log is on already.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// Keeps the log off the terminal until the result is dropped. A log that goes to a file goes on.
pub fn pause() -> Option<MutexGuard<'static, ()>> {
    io::stderr().is_terminal().then(|| STDERR.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Waits until the queued lines are written.
pub fn finish() {
    let writer = WRITER.lock().unwrap_or_else(PoisonError::into_inner).take();
    if let Some(Writer { lines, thread }) = writer {
        drop(lines);
        let _ = thread.join();
    }
    let dropped = DROPPED.load(Ordering::Relaxed);
    if dropped > 0 {
        let _ = writeln!(
            io::stderr(),
            "warning: the log lacks {dropped} of its lines. Send stderr to a file to keep them"
        );
    }
}

#[test]
fn only_skillspys_own_crates_are_logged() {
    let filter = own_crates();
    assert!(filter.would_enable("skillspy::agent", &Level::DEBUG));
    assert!(filter.would_enable("skillspy_detect::taint", &Level::DEBUG));
    for library in ["ureq::run", "rustls::client", "hyper::proto"] {
        assert!(!filter.would_enable(library, &Level::ERROR), "{library}");
    }
}
