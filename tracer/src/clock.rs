//! Clocks, in nanoseconds.

use rustix::time::{ClockId, clock_gettime};

fn read(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// The one that the kernel side stamps records with.
pub fn monotonic_ns() -> u64 {
    read(ClockId::Monotonic)
}

/// What a piece of work cost. Wall time would count other programs' turns too.
pub fn thread_cpu_ns() -> u64 {
    read(ClockId::ThreadCPUTime)
}
