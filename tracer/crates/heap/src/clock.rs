//! The clock by which the heap's readers pace themselves.

use rustix::time::{ClockId, clock_gettime};

/// The CPU time of this thread. Wall time would also count the time that other programs ran.
pub fn thread_cpu_ns() -> u64 {
    let now = clock_gettime(ClockId::ThreadCPUTime);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
