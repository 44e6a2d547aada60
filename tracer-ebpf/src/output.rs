//! The ring buffer and the counters. No record is dropped without being counted.

use crate::bpf::{Global, now_ns, opaque};
use aya_ebpf::{
    bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP},
    helpers::generated as helper,
    macros::map,
    maps::{Array, RingBuf},
};
use skillspy_abi::{Header, RING_BYTES, WAKE_UP_AFTER_NS, slot};

/// Userspace polls, and is woken only after this much: a wake-up costs the target an interrupt.
const WAKE_UP_BYTES: usize = 1 << 20;

// These two decide whether a record wakes userspace. LLVM would split a struct of them into variables
// that are smaller than their BTF type, and Linux 6.1 refuses those.
// SAFETY: an integer.
static BYTES_SINCE_WAKE_UP: Global<usize> = unsafe { Global::zeroed() };
// SAFETY: an integer.
static LAST_SENT_NS: Global<u64> = unsafe { Global::zeroed() };

/// A struct that starts with a `Header`.
pub trait Record {
    fn header(&self) -> &Header;
}

impl Record for Header {
    #[inline(always)]
    fn header(&self) -> &Header {
        self
    }
}

/// Implements `Record`, given the path to the header.
macro_rules! record {
    ($type:ty, $($field:ident).+) => {
        impl $crate::output::Record for $type {
            #[inline(always)]
            fn header(&self) -> &skillspy_abi::Header {
                &self.$($field).+
            }
        }
    };
}
pub(crate) use record;

record!(skillspy_abi::GcPause, header);
record!(skillspy_abi::Switch, header);
record!(skillspy_abi::Wire, header);

#[map]
static RECORDS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);
/// One entry, which userspace reads with one system call.
#[map]
static COUNTERS: Array<[u64; slot::COUNT as usize]> = Array::with_max_entries(1, 0);

#[inline(always)]
fn counter(slot: u32) -> u64 {
    // SAFETY: array entries live as long as the map. No reference is made, since other threads count too.
    COUNTERS.get_ptr(0).map_or(0, |counters| unsafe { (*counters)[slot as usize] })
}

#[inline(always)]
pub fn count(slot: u32) {
    if let Some(counters) = COUNTERS.get_ptr_mut(0) {
        // SAFETY: array entries live as long as the map. Only the counts of other threads can race,
        // and they need not be exact.
        unsafe { (*counters)[slot as usize] += 1 };
    }
}

#[inline(always)]
pub fn note(slot: u32, value: u64) {
    if let Some(counters) = COUNTERS.get_ptr_mut(0) {
        // SAFETY: array entries live as long as the map, and a word is stored at once.
        unsafe { (*counters)[slot as usize] = value };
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
pub fn wake_with_next() {
    // SAFETY: only the traced thread sends, and this is the only use.
    *unsafe { BYTES_SINCE_WAKE_UP.get() } = WAKE_UP_BYTES;
}

/// Sends the first `length` bytes of `record`, or counts the loss in `loss_slot`.
#[inline(always)]
pub fn send<T: Record>(record: &T, length: usize, loss_slot: u32) -> bool {
    // SAFETY: only the traced thread sends, and this is the only use.
    let (bytes, last_ns) = unsafe { (BYTES_SINCE_WAKE_UP.get(), LAST_SENT_NS.get()) };
    let at_ns = record.header().at_ns;
    // Signed, because a record may get its header before another one is sent.
    let silence_ns = at_ns.wrapping_sub(*last_ns) as i64;
    // All ones after a long silence, and else 0. A branch here would add to the verifier's paths.
    let after_silence = opaque(((WAKE_UP_AFTER_NS as i64).wrapping_sub(silence_ns) >> 63) as usize);
    let total = *bytes + length + (after_silence & WAKE_UP_BYTES);
    (*bytes, *last_ns) = (total % WAKE_UP_BYTES, at_ns);
    let flags = if total < WAKE_UP_BYTES { BPF_RB_NO_WAKEUP } else { BPF_RB_FORCE_WAKEUP };
    put(record, length, flags, loss_slot)
}

/// As `send`, for any thread.
#[inline(always)]
pub fn send_quietly<T>(record: &T, length: usize, loss_slot: u32) -> bool {
    put(record, length, BPF_RB_NO_WAKEUP, loss_slot)
}

/// For any thread. `fill` gets whatever the ring held before, and says whether to send the record.
/// `T` must consist of integers.
#[inline(always)]
pub fn build_in_ring<T>(fill: impl FnOnce(&mut T) -> bool) -> bool {
    let ring = (&raw const RECORDS).cast_mut().cast();
    // SAFETY: the map is a ring buffer. What it reserves is aligned, and ours until it is handed back.
    unsafe {
        let reserved = helper::bpf_ringbuf_reserve(ring, size_of::<T>() as u64, 0);
        let Some(record) = reserved.cast::<T>().as_mut() else {
            count(slot::LOST_ELSEWHERE);
            return false;
        };
        let is_filled = fill(record);
        if is_filled {
            helper::bpf_ringbuf_submit(reserved, BPF_RB_NO_WAKEUP.into());
        } else {
            helper::bpf_ringbuf_discard(reserved, BPF_RB_NO_WAKEUP.into());
        }
        is_filled
    }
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
