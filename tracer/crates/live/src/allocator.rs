//! Has the allocator give back what it would keep for each of the tracer's threads.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// The bindings lack `mi_option_purge_delay`, which `mimalloc.h` lists just before this one. A test
/// holds the number to the name.
const PURGE_DELAY: libmimalloc_sys::mi_option_t = libmimalloc_sys::mi_option_use_numa_nodes - 1;

/// Each attach and each heap histogram frees megabytes. Call it before any other thread has started.
pub fn give_back_at_once() {
    // SAFETY: it sets an integer, which no other thread reads yet.
    unsafe { libmimalloc_sys::mi_option_set(PURGE_DELAY, 0) };
}

/// A thread that seldom allocates never collects the pages that other threads have emptied.
pub fn tidy_this_thread() {
    thread_local!(static LAST: Cell<Option<Instant>> = const { Cell::new(None) });
    if LAST.get().is_none_or(|last| last.elapsed() >= INTERVAL) {
        LAST.set(Some(Instant::now()));
        // SAFETY: it may be called from any thread at any time, and frees nothing that is in use.
        unsafe { libmimalloc_sys::mi_collect(true) };
    }
}

#[cfg(test)]
mod tests {
    use std::{env, process::Command};

    /// mimalloc reads each option from a variable of its name, once, so the test runs itself again.
    #[test]
    fn the_option_is_the_purge_delay() {
        const VARIABLE: &str = "MIMALLOC_PURGE_DELAY";
        if env::var(VARIABLE).is_ok_and(|delay| delay == "4321") {
            // SAFETY: it reads an integer, which no other test sets.
            assert_eq!(unsafe { libmimalloc_sys::mi_option_get(super::PURGE_DELAY) }, 4321);
            return;
        }
        let output = Command::new(env::current_exe().unwrap())
            .args(["--exact", "allocator::tests::the_option_is_the_purge_delay"])
            .env(VARIABLE, "4321")
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains("ok. 1 passed"), "{printed}");
    }
}
