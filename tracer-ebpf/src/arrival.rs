//! How long data had been in a socket when Node read it. While the event loop is held, only the kernel
//! sees data arrive.

use crate::{
    layout::node::LISTENER_STREAM,
    streams,
    target::{build, word},
};
use aya_ebpf::helpers::generated as helper;
use skillspy_abi::NOT_MEASURED;

/// `IPPROTO_TCP`. No other kind of socket keeps the time.
const TCP: u16 = 6;

/// A failed read gives 0.
#[inline(always)]
fn kernel_word(address: u64) -> u64 {
    let mut word = 0u64;
    // SAFETY: the helper checks the source itself, and writes eight bytes.
    unsafe { helper::bpf_probe_read_kernel((&raw mut word).cast(), 8, address as _) };
    word
}

/// For the stream part of a socket, or of the TLS stream above one.
#[inline(always)]
pub fn queued_ns(stream: u64) -> u64 {
    let jiffy_ns = build!(kernel.jiffy_ns);
    if jiffy_ns == 0 {
        return NOT_MEASURED;
    }
    let mut fd = streams::traits(stream).fd;
    if fd < 0 {
        let listener = stream - build!(tls_stream_part) + build!(tls_listener_part);
        fd = streams::traits(word(listener + LISTENER_STREAM)).fd;
    }
    // SAFETY: the helpers have no preconditions.
    let (task, now) = unsafe { (helper::bpf_get_current_task(), helper::bpf_jiffies64()) };
    let files = kernel_word(task + build!(kernel.task_files));
    let table = kernel_word(files + build!(kernel.files_table));
    let array = kernel_word(table + build!(kernel.table_files));
    let file = kernel_word(array.wrapping_add(8 * fd as u32 as u64));
    let socket = kernel_word(file + build!(kernel.file_socket));
    let sock = kernel_word(socket + build!(kernel.socket_sock));
    // Only a socket points back to its file.
    if fd < 0
        || file == 0
        || kernel_word(socket + build!(kernel.socket_file)) != file
        || kernel_word(sock + build!(kernel.sock_protocol)) as u16 != TCP
    {
        return NOT_MEASURED;
    }
    let received = kernel_word(sock + build!(kernel.sock_received)) as u32;
    // One tick may fall into the shortest wait, and data may have come since `now`.
    match (now as u32).wrapping_sub(received) as i32 {
        ..=1 => 0,
        jiffies => jiffies as u64 * jiffy_ns,
    }
}

/// For an `Http2Session`.
#[inline(always)]
pub fn queued_in_session_ns(session: u64) -> u64 {
    queued_ns(word(session + build!(http2_listener_part) + LISTENER_STREAM))
}
