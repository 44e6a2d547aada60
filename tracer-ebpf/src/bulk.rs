//! Leaves out the bytes of files that are no logs, and of streams that carry no protocol that is read.
//!
//! Only userspace can tell which those are, and its verdict comes late. So a verdict names the time of
//! the record that it is about, and lapses once the file was closed or the stream has changed direction.

use crate::{
    bpf::Global,
    map_entry::{MapEntry, get},
};
use aya_ebpf::{macros::map, maps::Array};
use skillspy_abi::{Verdict, verdict};

#[map]
static VERDICTS: Array<Verdict> = Array::with_max_entries(verdict::SLOTS, 0);

/// Since when a slot's file has been open, or its stream's bytes have gone in one direction.
#[repr(C)]
#[derive(Clone, Copy)]
struct Run {
    /// A stream's address, with its lowest bit set for writes.
    subject: u64,
    since_ns: u64,
}

// SAFETY: integers only.
static RUNS: Global<[Run; verdict::SLOTS as usize]> = unsafe { Global::zeroed() };

/// # Safety
/// Call it in the main thread only, while no earlier result is in use.
#[inline(always)]
unsafe fn run(slot: u32) -> &'static mut Run {
    // SAFETY: the caller's promise.
    let runs = unsafe { RUNS.get() };
    &mut runs[crate::bpf::opaque(slot as usize) % verdict::SLOTS as usize]
}

#[inline(always)]
fn look_up(slot: u32, subject: u64, since_ns: u64) -> u64 {
    let Some(entry) = MapEntry::of(&VERDICTS, slot) else { return verdict::NONE };
    let holds = get!(entry.subject) == subject && get!(entry.as_of_ns) >= since_ns;
    if holds { get!(entry.verdict) } else { verdict::NONE }
}

/// Notes a read or a write, and says whether only its start is wanted.
#[inline(always)]
pub fn is_stream_dropped(stream: u64, is_write: bool, at_ns: u64) -> bool {
    let (slot, subject) = (verdict::slot_of_stream(stream), stream | u64::from(is_write));
    // SAFETY: only the main thread calls this function, and the entry does not leave it.
    let run = unsafe { run(slot) };
    if run.subject != subject {
        *run = Run { subject, since_ns: at_ns };
    }
    look_up(slot, stream, run.since_ns) == verdict::DROP
}

#[inline(always)]
pub fn of_file(fd: i64) -> u64 {
    let slot = verdict::slot_of_file(fd);
    // SAFETY: only the main thread calls this function, and the entry does not leave it.
    look_up(slot, fd as u64, unsafe { run(slot) }.since_ns)
}

/// A stream's address or a descriptor may be used for something else from now on.
#[inline(always)]
pub fn forget(slot: u32, at_ns: u64) {
    // SAFETY: only the main thread calls this function, and the entry does not leave it.
    *unsafe { run(slot) } = Run { subject: 0, since_ns: at_ns };
}
