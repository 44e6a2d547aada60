//! Wrappers around the BPF helpers.

use crate::arch::Registers;
use aya_ebpf::{cty::c_void, helpers::generated as helper};
use core::cell::UnsafeCell;

/// Zero-initialized memory that belongs to the traced thread.
#[repr(transparent)]
pub struct Global<T>(UnsafeCell<T>);

// SAFETY: programs return at once in other threads, and never nest in the traced one.
unsafe impl<T> Sync for Global<T> {}

impl<T: Copy> Global<T> {
    /// # Safety
    /// All zeroes must be a valid `T`.
    pub const unsafe fn zeroed() -> Self {
        // SAFETY: the caller's promise.
        Self(UnsafeCell::new(unsafe { core::mem::zeroed() }))
    }

    /// # Safety
    /// Call it in the traced thread only, while no earlier result is in use.
    #[allow(clippy::mut_from_ref, reason = "see the contract")]
    #[inline(always)]
    pub unsafe fn get(&self) -> &mut T {
        // SAFETY: the caller's promise.
        unsafe { &mut *self.0.get() }
    }
}

/// A probe hit in the traced thread.
pub struct Hit<'a> {
    pub point: u64,
    pub regs: &'a Registers,
}

#[inline(always)]
pub fn now_ns() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { helper::bpf_ktime_get_ns() }
}

/// Loads a word by itself. The verifier refuses the computed offsets into a context that the
/// compiler would make of `if a { regs.x } else { regs.y }`.
#[inline(always)]
pub fn load(word: &u64) -> u64 {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(word) }
}

/// Hides a value from the optimizer, so that a bounds check on it stays where the verifier sees it.
#[inline(always)]
pub fn opaque(value: usize) -> usize {
    core::hint::black_box(value)
}

/// Runs `step(0..times)` until it returns false. The verifier checks the body once, not each turn.
#[cfg(not(feature = "no-loop-helper"))]
#[inline(always)]
pub fn repeat<F: FnMut(u64) -> bool>(times: u64, mut step: F) {
    extern "C" fn turn<F: FnMut(u64) -> bool>(index: u64, step: *mut F) -> i64 {
        // SAFETY: `step` is the closure below, which outlives the loop.
        i64::from(!unsafe { (*step)(index & 0xffff_ffff) })
    }
    // SAFETY: the callback has the signature that `bpf_loop` expects.
    unsafe {
        helper::bpf_loop(times as u32, turn::<F> as *mut c_void, (&raw mut step).cast(), 0);
    }
}

/// It has an entry for each turn of the longest loop, and their values are never used.
#[cfg(feature = "no-loop-helper")]
#[aya_ebpf::macros::map]
static TURNS: aya_ebpf::maps::Array<u8> = aya_ebpf::maps::Array::with_max_entries(1 << 14, 0);

/// The same without `bpf_loop`. It walks an array, whose keys are the numbers of the turns.
#[cfg(feature = "no-loop-helper")]
#[inline(always)]
pub fn repeat<F: FnMut(u64) -> bool>(times: u64, step: F) {
    extern "C" fn turn<F: FnMut(u64) -> bool>(
        _map: *mut c_void,
        index: *const u32,
        _value: *const u8,
        state: *mut (u64, F),
    ) -> i64 {
        // SAFETY: the kernel passes a live key, and the pair below, which outlives the loop.
        let (index, (times, step)) = unsafe { (u64::from(*index), &mut *state) };
        i64::from(index >= *times || !step(index))
    }
    let mut state = (times, step);
    // SAFETY: the map is an array, and the callback has the expected signature.
    unsafe {
        helper::bpf_for_each_map_elem(
            (&raw const TURNS).cast_mut().cast(),
            turn::<F> as *mut c_void,
            (&raw mut state).cast(),
            0,
        );
    }
}

/// Calls `visit` with each key and value of a hash map.
///
/// # Safety
/// `map` must be a hash map from `K` to `V`.
#[inline(always)]
pub unsafe fn for_each<M, K, V, F: FnMut(&K, &V)>(map: &M, mut visit: F) {
    extern "C" fn entry<K, V, F: FnMut(&K, &V)>(
        _map: *mut c_void,
        key: *const K,
        value: *const V,
        visit: *mut F,
    ) -> i64 {
        // SAFETY: the kernel passes a live entry, and the closure below.
        unsafe { (*visit)(&*key, &*value) };
        0
    }
    // SAFETY: the caller's promise, and the callback has the expected signature.
    unsafe {
        helper::bpf_for_each_map_elem(
            core::ptr::from_ref(map).cast_mut().cast(),
            entry::<K, V, F> as *mut c_void,
            (&raw mut visit).cast(),
            0,
        );
    }
}
