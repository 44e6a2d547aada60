//! Entries of array maps that userspace and other threads use while a program runs.
//!
//! A reference to one would promise that nothing else changes it, so each field is loaded and stored
//! through a raw pointer. A race between threads at worst loses a count.

use aya_ebpf::maps::Array;

/// Points to an entry, which lives as long as its map. Use it through `get!`, `set!` and `add!`.
#[derive(Clone, Copy)]
pub struct MapEntry<T>(*mut T);

impl<T> MapEntry<T> {
    #[inline(always)]
    pub fn of(map: &'static Array<T>, index: u32) -> Option<Self> {
        map.get_ptr_mut(index).map(Self)
    }

    #[inline(always)]
    pub fn pointer(self) -> *mut T {
        self.0
    }
}

macro_rules! get {
    ($entry:ident.$field:ident) => {{
        let entry = $crate::map_entry::MapEntry::pointer($entry);
        // SAFETY: the entry is live and aligned, and any bits make a `u64`.
        unsafe { core::ptr::read_volatile::<u64>(&raw const (*entry).$field) }
    }};
}

macro_rules! set {
    ($entry:ident.$field:ident, $value:expr) => {{
        let entry = $crate::map_entry::MapEntry::pointer($entry);
        let value: u64 = $value;
        // SAFETY: the entry is live and aligned, and no reference to it exists.
        unsafe { core::ptr::write_volatile(&raw mut (*entry).$field, value) }
    }};
}

/// Gives the sum.
macro_rules! add {
    ($entry:ident.$field:ident, $amount:expr) => {{
        let sum = $amount + $crate::map_entry::get!($entry.$field);
        $crate::map_entry::set!($entry.$field, sum);
        sum
    }};
}

pub(crate) use {add, get, set};
