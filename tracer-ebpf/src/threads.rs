//! Which thread a hit is in. A uprobe fires in all threads of the target.

use crate::target::build;
use aya_ebpf::{
    bindings::bpf_pidns_info,
    helpers::{bpf_get_current_pid_tgid, generated as helper},
    macros::map,
    maps::HashMap,
};
use skillspy_abi::MAX_TRACED_THREADS;

/// For each thread that has a trace, a bit for each group that is on in that trace.
#[map]
static TRACED_THREADS: HashMap<u32, u32> = HashMap::with_max_entries(MAX_TRACED_THREADS, 0);

/// The id of the running thread in the target's own PID namespace, or 0 if that is not known.
#[inline(always)]
pub fn current() -> u32 {
    let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
    // SAFETY: the helper writes no more than the size that it is given.
    unsafe {
        helper::bpf_get_ns_current_pid_tgid(
            build!(thread.namespace_device),
            build!(thread.namespace_inode),
            &raw mut ids,
            size_of::<bpf_pidns_info>() as u32,
        )
    };
    ids.pid
}

#[inline(always)]
pub fn traces_worker() -> bool {
    build!(thread.id) != 0
}

#[inline(always)]
pub fn is_in_traced() -> bool {
    if traces_worker() {
        return u64::from(current()) == build!(thread.id);
    }
    // Comparing the two halves works in any PID namespace. The link filters by process.
    let ids = bpf_get_current_pid_tgid();
    ids >> 32 == ids & 0xffff_ffff
}

/// Stands for a thread that has no trace. It has no group's bit.
pub const UNTRACED: u32 = 1 << 31;

/// The groups that are on in a thread's own trace, or `UNTRACED`.
#[inline(always)]
pub fn groups_of(thread: u32) -> u32 {
    // SAFETY: the entry stays allocated while the program runs, and is read without a reference.
    TRACED_THREADS.get_ptr(thread).map_or(UNTRACED, |groups| unsafe { groups.read_volatile() })
}
