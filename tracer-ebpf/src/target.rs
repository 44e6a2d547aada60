//! Reads of the target's memory. A failed read gives zeroes, which every caller tolerates.
//!
//! They are most of what a program costs, and a long one costs no more than a short one.

use aya_ebpf::helpers::generated as helper;
use core::mem::MaybeUninit;
use skillspy_abi::Build;

// SAFETY: `Build` is plain integers. The loader overwrites them.
#[unsafe(no_mangle)]
static BUILD: Build = unsafe { core::mem::zeroed() };

/// Reads one field of the build's facts.
macro_rules! build {
    ($field:ident) => {
        $crate::bpf::register(&$crate::target::facts().$field)
    };
}
pub(crate) use build;

#[inline(always)]
pub fn facts() -> &'static Build {
    &BUILD
}

/// Integers, and arrays of them.
pub trait Plain {}
impl Plain for u8 {}
impl Plain for u64 {}
impl Plain for [u64; 2] {}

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
    word(object + offset - 1)
}

#[inline(always)]
pub fn instance_type(object: u64) -> u64 {
    field(field(object, 0), 12) & 0xffff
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
