//! Has the allocator give back what it would keep for each of an agent's many threads.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

const INTERVAL: Duration = Duration::from_secs(5);

/// Each attach and each census frees megabytes. Call it before any other thread has started.
pub fn give_back_at_once() {
    const PURGE_DELAY: libmimalloc_sys::mi_option_t = 15;
    // SAFETY: it sets an integer, which no other thread reads yet.
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, 0) };
}

/// A thread that seldom allocates never comes by the pages that other threads have emptied.
pub fn tidy_this_thread() {
    thread_local!(static LAST: Cell<Option<Instant>> = const { Cell::new(None) });
    if LAST.get().is_none_or(|last| last.elapsed() >= INTERVAL) {
        LAST.set(Some(Instant::now()));
        // SAFETY: it may be called from any thread at any time, and frees nothing that is in use.
        unsafe { libmimalloc_sys::mi_collect(true) };
    }
}
