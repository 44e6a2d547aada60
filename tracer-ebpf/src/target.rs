//! Reads of the target's memory. A failed read gives zeroes, which every caller tolerates.
//!
//! They are most of what a program costs, and a long one costs no more than a short one.

use crate::layout::v8::{HEAP_OBJECT_TAG, INSTANCE_TYPE_MASK, MAP_INSTANCE_TYPE, OBJECT_MAP};
use aya_ebpf::helpers::generated as helper;
use core::mem::MaybeUninit;
use skillspy_abi::Build;

// SAFETY: `Build` is plain integers. The loader overwrites them.
#[unsafe(no_mangle)]
static BUILD: Build = unsafe { core::mem::zeroed() };

/// Reads one field of the build's facts.
macro_rules! build {
    ($($field:ident).+) => {
        $crate::bpf::load(&$crate::target::facts().$($field).+)
    };
}
pub(crate) use build;

#[inline(always)]
pub fn facts() -> &'static Build {
    &BUILD
}

/// A type that can be filled from the target's memory.
///
/// # Safety
/// Any bytes must make a valid value of it.
pub unsafe trait Plain {}
// SAFETY: an integer.
unsafe impl Plain for u8 {}
// SAFETY: an integer.
unsafe impl Plain for u64 {}
// SAFETY: integers, with no padding.
unsafe impl Plain for [u64; 2] {}

/// Fills `into` from `address`, and says whether that worked.
#[inline(always)]
pub fn copy<T: Plain>(into: &mut [T], address: u64) -> bool {
    let length = size_of_val(into) as u32;
    // SAFETY: the helper writes `length` bytes, of which any make a `T`, and checks the source itself.
    unsafe { helper::bpf_probe_read_user(into.as_mut_ptr().cast(), length, address as _) == 0 }
}

#[inline(always)]
pub fn words<const N: usize>(address: u64) -> [u64; N] {
    // Zeroing it here would be a loop over its bytes.
    let mut words = MaybeUninit::<[u64; N]>::uninit();
    // SAFETY: the helper checks the source itself, and fills the whole array, if need be with zeroes.
    unsafe {
        helper::bpf_probe_read_user(words.as_mut_ptr().cast(), 8 * N as u32, address as _);
        words.assume_init()
    }
}

#[inline(always)]
pub fn word(address: u64) -> u64 {
    words::<1>(address)[0]
}

/// The word at `offset` in a tagged V8 object.
#[inline(always)]
pub fn field(object: u64, offset: u64) -> u64 {
    word(object + offset - HEAP_OBJECT_TAG)
}

/// `N` words from `offset` in a tagged V8 object.
#[inline(always)]
pub fn fields<const N: usize>(object: u64, offset: u64) -> [u64; N] {
    words(object + offset - HEAP_OBJECT_TAG)
}

#[inline(always)]
pub fn instance_type(object: u64) -> u64 {
    field(field(object, OBJECT_MAP), MAP_INSTANCE_TYPE) & INSTANCE_TYPE_MASK
}

/// Node keeps async ids in doubles, and BPF has no floating point. Negative ids become 0.
#[inline(always)]
pub fn async_id(bits: u64) -> u64 {
    const MANTISSA: u64 = 52;
    let exponent = (bits >> MANTISSA).wrapping_sub(1023);
    if exponent > MANTISSA {
        return 0;
    }
    (bits & ((1 << MANTISSA) - 1) | 1 << MANTISSA) >> (MANTISSA - exponent)
}
