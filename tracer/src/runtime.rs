//! The one tokio runtime, which runs what waits. This page says what runs where.
//!
//! | Where | What |
//! |---|---|
//! | The runtime's thread | OTLP's batching and backoff, `/metrics` connections, repeated signals, and the signals and exit of `record -- COMMAND` |
//! | `spawn_blocking` | OTLP's encoding and POST, rendering `/metrics`, and copying stdin to the command |
//! | `Handle::block_on`, on the caller's thread | The agent's supervisor, and the wait for OTLP's last batches |
//! | Threads of their own | The ring's reader, the control thread, the heap readers, each trace's consumer, and the writer of the debug log |
//!
//! The last group stays off the runtime. The control thread must never wait behind other work, the
//! ring's reader is bound by CPU, the heap readers block in system calls and pace themselves by their
//! thread's CPU time, and a consumer runs the rules and writes files.
//!
//! Three rules hold:
//!
//! 1. **No write stands between a signal and the probes.** The signal handlers themselves set the flags
//!    that the control thread reads, so the probes come off whatever any thread is blocked on.
//! 2. **A task on the runtime's thread never blocks**, so it neither prints nor touches a file. That is
//!    why a repeated signal still ends a tracer whose output is blocked.
//! 3. **The runtime is never shut down**, so a POST to a stuck collector does not delay the exit.
//!
//! It starts at its first use, since the agent must set up its allocator before any thread starts.

use anyhow::{Result, anyhow};
use std::{future, io, sync::LazyLock, thread};
use tokio::runtime::{Builder, Handle};

/// Starts the runtime if it is not running yet.
pub fn handle() -> Result<&'static Handle> {
    static HANDLE: LazyLock<io::Result<Handle>> = LazyLock::new(start);
    HANDLE.as_ref().map_err(|error| anyhow!("cannot start a thread: {error}"))
}

fn start() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().thread_name("blocking").build()?;
    let handle = runtime.handle().clone();
    thread::Builder::new()
        .name("runtime".into())
        .spawn(move || runtime.block_on(future::pending::<()>()))?;
    Ok(handle)
}
