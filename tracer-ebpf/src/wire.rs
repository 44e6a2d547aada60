//! Plaintext in and out of Node's streams, named by the address of their `StreamResource`, and
//! into files, which may be logs.

use crate::{
    arrival,
    bpf::{Global, Hit, opaque, repeat},
    bulk, elsewhere, http2,
    layout::{node::LISTENER_STREAM, uv},
    meter, output, owners,
    streams::{self, Traits},
    target::{self, build, word},
};
use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use skillspy_abi::{NOT_MEASURED, PIECE_BYTES, Wire, group, kind, owner, point, slot, verdict};

/// One write of more buffers and pieces than this counts as lost: the ring could hardly take it.
const MAX_PIECES: u64 = 1 << 14;
/// Of a write to a file. Log lines are short, and an upload must not fill the ring.
const MAX_FILE_PIECES: u64 = 8;
/// Of a write to a file that may not be a log, until userspace has judged it.
const UNJUDGED_FILE_BYTES: u64 = 4096;
/// Of a read or a write on a stream that is dropped. It is enough to recognise any protocol by.
const START_BYTES: u64 = 1024;
pub const PATH_BYTES: u64 = 256;
/// `O_WRONLY | O_RDWR`.
pub const OPEN_FOR_WRITING: u64 = 3;
const O_APPEND: u64 = 0o2000;
/// Descriptions of buffers are read this many at a time.
const BUFFERS_AT_ONCE: u64 = 8;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Piece {
    wire: Wire,
    /// Only half is used. The verifier bounds an offset and a length, and not their sum.
    bytes: [u8; 2 * PIECE_BYTES],
    filled: usize,
    /// Those of the last file that was opened for writing.
    open_flags: u64,
    /// On the stack, some verifiers would follow each of its values through the loop, and give up.
    cursor: Cursor,
    buffers: [[u64; 2]; BUFFERS_AT_ONCE as usize],
}

output::record!(Piece, wire.header);

// SAFETY: integers only.
static PIECE: Global<Piece> = unsafe { Global::zeroed() };

#[uprobe]
fn wire(context: ProbeContext) -> u32 {
    meter::on_probe(group::WIRE, &context, on_hit, elsewhere::on_wire)
}

#[inline(always)]
fn on_hit(hit: Hit) {
    // SAFETY: this is the traced thread, and the only use in this run.
    let piece = unsafe { PIECE.get() };
    if hit.point >= point::HTTP2_STREAM {
        return http2::on_hit(&hit, piece);
    }
    let adjustment = if hit.point == point::HTTP_READ { build!(parser_adjustment) } else { 0 };
    let this = hit.regs.arg::<0>() + adjustment;
    let (second, third) = (hit.regs.arg::<1>(), hit.regs.arg::<2>());

    let (kind, stream, mut cursor) = match hit.point {
        // OnStreamRead(nread, const uv_buf_t&), on a listener that points to its stream.
        point::HTTP_READ | point::STREAM_READ => {
            if second as i64 <= 0 {
                return;
            }
            let kind = if hit.point == point::HTTP_READ { kind::HTTP_READ } else { kind::READ };
            (kind, word(this + LISTENER_STREAM), Cursor::over_bytes(word(third), second))
        }
        // DoTryWrite(uv_buf_t**, size_t*)
        point::STREAM_WRITE => (kind::WRITE, this, Cursor::over_buffers(word(second), word(third))),
        // DoWrite(WriteWrap*, uv_buf_t*, size_t)
        point::TLS_WRITE => {
            let buffers = Cursor::over_buffers(third, hit.regs.arg::<3>());
            (kind::WRITE, this + build!(tls_stream_part), buffers)
        }
        // uv_fs_write(loop, request, descriptor, buffers, count, ...)
        point::FILE_WRITE => {
            let header = output::header(kind::FILE_WRITE, owners::current());
            let fd = i64::from(third as i32);
            let verdict = bulk::of_file(fd);
            piece.wire = Wire { header, stream: verdict, fd, queued_ns: NOT_MEASURED };
            if verdict == verdict::DROP {
                output::send(&piece.wire, size_of::<Wire>(), slot::LOST_WIRE);
                return;
            }
            let count = u64::from(hit.regs.arg::<4>() as u32);
            let mut cursor = Cursor::over_buffers(hit.regs.arg::<3>(), count);
            // A log that is opened anew for each line is never judged in time.
            if verdict == verdict::NONE && fd > 2 && piece.open_flags & O_APPEND == 0 {
                cursor.keep_start(UNJUDGED_FILE_BYTES);
            }
            piece.send(cursor, MAX_FILE_PIECES);
            return;
        }
        // uv_fs_open(loop, request, path, flags, ...)
        point::FILE_OPEN => {
            let flags = hit.regs.arg::<3>();
            if flags & OPEN_FOR_WRITING != 0 {
                let header = output::header(kind::FILE_OPEN, 0);
                piece.open_flags = flags;
                piece.wire = Wire { header, stream: flags, fd: -1, queued_ns: NOT_MEASURED };
                piece.send(Cursor::over_bytes(third, PATH_BYTES), 1);
            }
            return;
        }
        // ~StreamResource(), or uv_fs_close(loop, request, descriptor, ...)
        _ => {
            let kind = if hit.point == point::FILE_CLOSE { kind::FILE_CLOSE } else { kind::CLOSED };
            let fd = i64::from(third as i32);
            streams::forget(this);
            let gone =
                Wire { header: output::header(kind, 0), stream: this, fd, queued_ns: NOT_MEASURED };
            let slot = if kind == kind::FILE_CLOSE {
                verdict::slot_of_file(fd)
            } else {
                verdict::slot_of_stream(this)
            };
            bulk::forget(slot, gone.header.at_ns);
            output::send(&gone, size_of::<Wire>(), slot::LOST_WIRE);
            return;
        }
    };

    let Traits { fd, is_under_tls, is_under_http2 } = if kind == kind::HTTP_READ {
        Traits { fd: -1, is_under_tls: false, is_under_http2: false }
    } else {
        streams::traits(stream)
    };
    if is_under_http2 || (is_under_tls && hit.point == point::STREAM_WRITE) {
        return;
    }
    let libuv_wrap = stream - build!(libuv_stream_part);
    let owner = if kind == kind::WRITE {
        owners::on_write(if hit.point == point::TLS_WRITE { this } else { libuv_wrap })
    } else if kind == kind::HTTP_READ || fd == 0 {
        let http = kind == kind::HTTP_READ;
        owners::on_inbound(
            if http { this - build!(parser_listener_part) } else { libuv_wrap },
            http,
        )
    } else {
        owner::NOBODY
    };
    let queued_ns = if kind == kind::WRITE { NOT_MEASURED } else { arrival::queued_ns(stream) };
    let mut header = output::header(kind, owner);
    let is_dropped = bulk::is_stream_dropped(stream, kind == kind::WRITE, header.at_ns);
    if is_dropped && kind != kind::HTTP_READ && cursor.keep_start(START_BYTES) {
        header.kind = if kind == kind::WRITE { kind::START_OF_WRITE } else { kind::START_OF_READ };
    }
    piece.send_all(Wire { header, stream, fd, queued_ns }, cursor);
}

/// What is left to send of an array of `uv_buf_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Cursor {
    address: u64,
    bytes_left: u64,
    next_buffer: u64,
    buffers_left: u64,
    buffers_taken: u64,
}

impl Cursor {
    #[inline(always)]
    pub fn over_bytes(address: u64, bytes_left: u64) -> Self {
        Self { address, bytes_left, next_buffer: 0, buffers_left: 0, buffers_taken: 0 }
    }

    #[inline(always)]
    pub fn over_bytes_and_buffer(address: u64, bytes_left: u64, next_buffer: u64) -> Self {
        Self { address, bytes_left, next_buffer, buffers_left: 1, buffers_taken: 0 }
    }

    #[inline(always)]
    pub fn over_buffers(next_buffer: u64, buffers_left: u64) -> Self {
        Self { address: 0, bytes_left: 0, next_buffer, buffers_left, buffers_taken: 0 }
    }

    /// Leaves only this much of the first buffer. Returns whether anything was cut off.
    #[inline(always)]
    fn keep_start(&mut self, limit: u64) -> bool {
        let ([address, length], others) = if self.bytes_left == 0 && self.buffers_left > 0 {
            (target::words(self.next_buffer), self.buffers_left - 1)
        } else {
            ([self.address, self.bytes_left], self.buffers_left)
        };
        *self = Self::over_bytes(address, length.min(limit));
        length > limit || others > 0
    }

    #[inline(always)]
    fn is_done(&self) -> bool {
        self.bytes_left == 0 && self.buffers_left == 0
    }
}

impl Piece {
    /// What cannot be sent counts as lost.
    #[inline(always)]
    pub fn send_all(&mut self, wire: Wire, cursor: Cursor) {
        self.wire = wire;
        self.send(cursor, MAX_PIECES);
        if !self.cursor.is_done() {
            output::count(slot::LOST_WIRE);
        }
    }

    /// Small buffers, such as a head and the chunks after it, share a record.
    #[inline(always)]
    fn send(&mut self, cursor: Cursor, max_steps: u64) {
        (self.cursor, self.filled) = (cursor, 0);
        repeat(max_steps, |_| self.copy_next() && !self.cursor.is_done());
        self.flush();
    }

    /// Returns whether to go on.
    #[inline(always)]
    fn copy_next(&mut self) -> bool {
        let cursor = &mut self.cursor;
        if cursor.bytes_left == 0 {
            if cursor.buffers_left == 0 {
                return false;
            }
            if cursor.buffers_taken.is_multiple_of(BUFFERS_AT_ONCE) {
                let count = opaque(cursor.buffers_left as usize).min(BUFFERS_AT_ONCE as usize);
                target::copy(&mut self.buffers[..count], cursor.next_buffer);
            }
            let index = opaque(cursor.buffers_taken as usize) % BUFFERS_AT_ONCE as usize;
            [cursor.address, cursor.bytes_left] = self.buffers[index];
            cursor.buffers_taken += 1;
            cursor.next_buffer += uv::BUF_BYTES;
            cursor.buffers_left -= 1;
        }
        let wanted = (cursor.bytes_left as usize).min(PIECE_BYTES - self.filled % PIECE_BYTES);
        let (start, length) = (opaque(self.filled) % PIECE_BYTES, opaque(wanted).min(PIECE_BYTES));
        if !target::copy(&mut self.bytes[start..start + length], cursor.address) {
            return false;
        }
        self.filled += length;
        cursor.address += length as u64;
        cursor.bytes_left -= length as u64;
        if self.filled == PIECE_BYTES && !self.flush() {
            // Counted already, and the rest is of no use without this piece.
            self.cursor = Cursor::over_bytes(0, 0);
        }
        true
    }

    #[inline(always)]
    fn flush(&mut self) -> bool {
        let filled = core::mem::take(&mut self.filled);
        filled == 0 || output::send(self, size_of::<Wire>() + filled, slot::LOST_WIRE)
    }
}
