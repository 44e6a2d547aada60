//! The ring buffer and the counters. No record is dropped without being counted.

use crate::{
    abi::{Header, RING_BYTES, slot},
    bpf::opaque,
};
use aya_ebpf::{
    bindings::BPF_RB_NO_WAKEUP,
    helpers::generated as helper,
    macros::map,
    maps::{Array, RingBuf},
};

#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);
#[map]
static SHARED: Array<u64> = Array::with_max_entries(slot::COUNT, 0);

#[inline(always)]
pub fn shared(slot: u32) -> u64 {
    SHARED.get(slot).copied().unwrap_or(0)
}

#[inline(always)]
pub fn count(slot: u32) {
    if let Some(counter) = SHARED.get_ptr_mut(slot) {
        // SAFETY: array entries live as long as the map. Only `OTHER_THREAD_HITS` can race, and it
        // need not be exact.
        unsafe { *counter += 1 };
    }
}

#[inline(always)]
pub fn header(kind: u32, owner: u64) -> Header {
    Header {
        kind,
        lost_wire: shared(slot::LOST_WIRE) as u16,
        lost_other: shared(slot::LOST_OTHER) as u16,
        // SAFETY: the helper has no preconditions.
        at_ns: unsafe { helper::bpf_ktime_get_ns() },
        owner,
    }
}

/// Sends the first `length` bytes of `record`, or counts the loss in `loss_slot`.
///
/// Userspace polls: a wake-up would cost the target an interrupt.
#[inline(always)]
pub fn send<T>(record: &T, length: usize, loss_slot: u32) -> bool {
    // Older verifiers forget a bound when the value is spilled, so it is checked again here.
    let length = opaque(length).min(size_of::<T>());
    // SAFETY: `length` is within `record`.
    let sent = unsafe {
        helper::bpf_ringbuf_output(
            (&raw const RECORDS).cast_mut().cast(),
            core::ptr::from_ref(record).cast_mut().cast(),
            length as u64,
            BPF_RB_NO_WAKEUP.into(),
        ) == 0
    };
    if !sent {
        count(loss_slot);
    }
    sent
}
