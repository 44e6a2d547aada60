//! Leaves out the bytes of files that are no logs, and of streams that carry no protocol that is read.
//!
//! Only userspace can tell which those are, and its verdict comes late. So a verdict names the time of
//! the record that it is about, and lapses once the file was closed or the stream has changed direction.

use crate::map_entry::{MapEntry, get, set};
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

/// It is a map, because all threads share the descriptors.
#[map]
static RUNS: Array<Run> = Array::with_max_entries(verdict::SLOTS, 0);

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
    let Some(run) = MapEntry::of(&RUNS, slot) else { return false };
    if get!(run.subject) != subject {
        set!(run.subject, subject);
        set!(run.since_ns, at_ns);
    }
    look_up(slot, stream, get!(run.since_ns)) == verdict::DROP
}

#[inline(always)]
pub fn of_file(fd: i64) -> u64 {
    let slot = verdict::slot_of_file(fd);
    let Some(run) = MapEntry::of(&RUNS, slot) else { return verdict::NONE };
    look_up(slot, fd as u64, get!(run.since_ns))
}

/// A stream's address or a descriptor may be used for something else from now on.
#[inline(always)]
pub fn forget(slot: u32, at_ns: u64) {
    if let Some(run) = MapEntry::of(&RUNS, slot) {
        set!(run.subject, 0);
        set!(run.since_ns, at_ns);
    }
}
