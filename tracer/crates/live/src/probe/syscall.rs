//! The `bpf` calls that aya does not offer.

use aya_obj::generated::{bpf_attach_type::BPF_PERF_EVENT, bpf_attr, bpf_cmd};
use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

pub fn attributes() -> bpf_attr {
    // SAFETY: the union holds integers only.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Each pointer in `attributes` must be valid for what `command` does with it.
unsafe fn call(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    let attributes = std::ptr::from_mut(attributes);
    // SAFETY: the size is that of the attributes, and the rest is the caller's promise.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, attributes, size_of::<bpf_attr>()) }
    {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
/// As for `call`, and `command` must be one that returns a new descriptor.
pub unsafe fn create(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise. No one else has the new descriptor.
    unsafe { call(command, attributes).map(|descriptor| OwnedFd::from_raw_fd(descriptor)) }
}

/// Sets entry 0 of a perf event array.
pub fn store_descriptor(map: BorrowedFd, event: BorrowedFd) -> io::Result<()> {
    let key = 0u32;
    let value = event.as_raw_fd();
    let mut update = attributes();
    update.__bindgen_anon_2.map_fd = map.as_raw_fd() as u32;
    update.__bindgen_anon_2.key = &raw const key as u64;
    update.__bindgen_anon_2.__bindgen_anon_1.value = &raw const value as u64;
    // SAFETY: such a map has keys and values of four bytes, which the kernel only reads.
    unsafe { call(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut update) }.map(drop)
}

/// The link keeps the event alive.
pub fn link_event(program: BorrowedFd, event: BorrowedFd, cookie: u64) -> io::Result<OwnedFd> {
    let mut link = attributes();
    link.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd() as u32;
    link.link_create.__bindgen_anon_2.target_fd = event.as_raw_fd() as u32;
    link.link_create.attach_type = BPF_PERF_EVENT as u32;
    link.link_create.__bindgen_anon_3.perf_event.bpf_cookie = cookie;
    // SAFETY: these attributes hold no pointer.
    unsafe { create(bpf_cmd::BPF_LINK_CREATE, &mut link) }
}
