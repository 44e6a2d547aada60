//! What a stream is. That takes five reads, so the answer is remembered.

use crate::{
    bpf::Global,
    layout::{
        node::{HANDLE_BEFORE_STREAM, VTABLE_ON_STREAM_READ},
        uv,
    },
    target::{self, build, word},
};

const REMEMBERED: usize = 256;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Traits {
    /// Or -1 where it is not known.
    pub fd: i64,
    /// It carries the ciphertext of a TLS stream.
    pub is_under_tls: bool,
    /// It carries the frames of HTTP/2, whose content has probes of its own.
    pub is_under_http2: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    stream: u64,
    listener: u64,
    traits: Traits,
}

// SAFETY: integers and booleans only.
static ENTRIES: Global<[Entry; REMEMBERED]> = unsafe { Global::zeroed() };

/// # Safety
/// Call it in the traced thread only, while no earlier result is in use.
#[inline(always)]
unsafe fn entry(stream: u64) -> &'static mut Entry {
    // SAFETY: the caller's promise.
    let entries = unsafe { ENTRIES.get() };
    &mut entries[(stream.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % REMEMBERED]
}

#[inline(always)]
pub fn traits(stream: u64) -> Traits {
    // A `LibuvStreamWrap` keeps its handle just before its stream part, and the handle points back.
    let [handle, _vtable, listener] = target::words(stream - HANDLE_BEFORE_STREAM);
    // SAFETY: only the traced thread calls this function, and the entry does not leave it.
    let entry = unsafe { entry(stream) };
    if entry.stream != stream || entry.listener != listener {
        let is_libuv = word(handle) == stream - build!(libuv_stream_part);
        let fd = if is_libuv { i64::from(word(handle + uv::STREAM_FD) as i32) } else { -1 };
        let read = word(word(listener) + VTABLE_ON_STREAM_READ);
        let (is_under_tls, is_under_http2) = (read == build!(tls_read), read == build!(http2_read));
        *entry = Entry { stream, listener, traits: Traits { fd, is_under_tls, is_under_http2 } };
    }
    entry.traits
}

/// Addresses are reused at once.
#[inline(always)]
pub fn forget(stream: u64) {
    // SAFETY: only the traced thread calls this function, and the entry does not leave it.
    unsafe { entry(stream) }.stream = 0;
}
