//! The ring buffer and the counters. No record is dropped without being counted.

use crate::bpf::{Global, now_ns, opaque};
use aya_ebpf::{
    bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::generated as helper,
    macros::map,
    maps::{Array, RingBuf},
};
use skillspy_abi::{Header, RING_BYTES, slot};

/// Userspace polls, and is woken only after this much: a wake-up costs the target an interrupt.
const WAKE_UP_BYTES: usize = 1 << 20;

// SAFETY: an integer.
static BYTES_SINCE_WAKE_UP: Global<usize> = unsafe { Global::zeroed() };

#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);
#[map]
static COUNTERS: Array<u64> = Array::with_max_entries(slot::COUNT, 0);

#[inline(always)]
fn counter(slot: u32) -> u64 {
    COUNTERS.get(slot).copied().unwrap_or(0)
}

#[inline(always)]
pub fn count(slot: u32) {
    if let Some(counter) = COUNTERS.get_ptr_mut(slot) {
        // SAFETY: array entries live as long as the map. Only the counts of other threads can race,
        // and they need not be exact.
        unsafe { *counter += 1 };
    }
}

#[inline(always)]
pub fn header(kind: u32, owner: u64) -> Header {
    Header {
        kind,
        lost_wire: counter(slot::LOST_WIRE) as u16,
        lost_other: counter(slot::LOST_OTHER) as u16,
        at_ns: now_ns(),
        owner,
    }
}

/// Makes the next record wake userspace.
#[inline(always)]
pub fn hurry() {
    // SAFETY: only the main thread sends, and this is the only use.
    *unsafe { BYTES_SINCE_WAKE_UP.get() } = WAKE_UP_BYTES;
}

/// Sends the first `length` bytes of `record`, or counts the loss in `loss_slot`.
#[inline(always)]
pub fn send<T>(record: &T, length: usize, loss_slot: u32) -> bool {
    // SAFETY: only the main thread sends, and this is the only use.
    let unannounced = unsafe { BYTES_SINCE_WAKE_UP.get() };
    let total = *unannounced + length;
    *unannounced = total % WAKE_UP_BYTES;
    let flags = if total < WAKE_UP_BYTES { BPF_RB_NO_WAKEUP } else { BPF_RB_FORCE_WAKEUP };
    put(record, length, flags, loss_slot)
}

/// As `send`, for any thread.
#[inline(always)]
pub fn send_quietly<T>(record: &T, length: usize, loss_slot: u32) -> bool {
    put(record, length, BPF_RB_NO_WAKEUP, loss_slot)
}

#[inline(always)]
fn put<T>(record: &T, length: usize, flags: u32, loss_slot: u32) -> bool {
    // Older verifiers forget a bound when the value is spilled, so it is checked again here.
    let length = opaque(length).min(size_of::<T>());
    // SAFETY: `length` is within `record`.
    let sent = unsafe {
        helper::bpf_ringbuf_output(
            (&raw const RECORDS).cast_mut().cast(),
            core::ptr::from_ref(record).cast_mut().cast(),
            length as u64,
            flags.into(),
        ) == 0
    };
    if !sent {
        count(loss_slot);
    }
    sent
}
