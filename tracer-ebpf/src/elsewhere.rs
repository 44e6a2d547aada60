//! Hits in threads other than the traced one. Their random numbers and their logs may hold what the
//! traced thread hands out, as when it gives work to a pool.
//!
//! Any number of threads may be here at once, so each record is built in the ring itself.

use crate::{
    arch::{FRAME_BYTES_BELOW_POINTER, FrameWords},
    bpf::{Hit, opaque, repeat},
    bulk,
    layout::{node::HANDLE_BEFORE_STREAM, uv, v8::HEAP_OBJECT_TAG},
    output, stacks,
    target::{self, build, field, word},
    threads,
    wire::{OPEN_FOR_WRITING, PATH_BYTES},
};
use skillspy_abi::{
    BYTES_ELSEWHERE, FRAMES_ELSEWHERE, FileElsewhere, Frame, Header, Stack, kind, owner, point,
    slot, verdict,
};

/// Of one write. A logger's Worker writes 16 KiB at a time.
const MAX_PIECES: u64 = 16;

#[repr(C)]
struct Draw {
    stack: Stack,
    frames: [Frame; FRAMES_ELSEWHERE],
}

#[repr(C)]
struct Bytes {
    file: FileElsewhere,
    bytes: [u8; BYTES_ELSEWHERE],
}

/// The frames past the outermost have no `pc`.
#[inline(always)]
pub fn on_draw(hit: Hit, is_traced: bool) {
    if is_traced {
        return;
    }
    output::build_in_ring(|record: &mut Draw| {
        let top = hit.regs.top_at_js_entry();
        record.stack = stacks::describe(kind::DRAW_ELSEWHERE, owner::UNWATCHED, hit.regs, top);
        record.stack.generator = stacks::generator(hit.regs.js_context());
        let (mut pc, mut fp) = (top.pc, top.fp);
        repeat(FRAMES_ELSEWHERE as u64, |index| {
            let words: FrameWords =
                target::words(fp.wrapping_sub(FRAME_BYTES_BELOW_POINTER)).into();
            let FrameWords { bytecode_offset, bytecode_array, function, context, .. } = words;
            let is_javascript = context & function & HEAP_OBJECT_TAG != 0;
            let shared = if is_javascript { field(function, build!(function_shared)) } else { 0 };
            record.frames[opaque(index as usize).min(FRAMES_ELSEWHERE - 1)] =
                Frame { pc, shared, bytecode_array, bytecode_offset };
            (pc, fp) = (words.return_address, words.callers_fp);
            true
        });
        true
    });
}

#[inline(always)]
pub fn on_gc(hit: Hit, is_traced: bool) {
    if hit.point == point::FULL_GC && !is_traced {
        let header = output::header(kind::FULL_GC_ELSEWHERE, 0);
        output::send_quietly(&header, size_of::<Header>(), slot::LOST_ELSEWHERE);
    }
}

/// The arguments are those that `wire` describes.
#[inline(always)]
pub fn on_wire(hit: Hit, _is_traced: bool) {
    let (third, fourth) = (hit.regs.arg::<2>(), hit.regs.arg::<3>());
    let mut fd = i64::from(third as i32);
    let (kind, detail, [address, length]) = match hit.point {
        point::FILE_WRITE => (kind::WRITE_ELSEWHERE, bulk::of_file(fd), target::words(fourth)),
        // The main thread prints what a Worker gives to `console`.
        point::STREAM_WRITE if threads::traces_worker() => {
            let handle = word(hit.regs.arg::<0>() - HANDLE_BEFORE_STREAM);
            fd = i64::from(word(handle + uv::STREAM_FD) as i32);
            if fd != 1 && fd != 2 {
                return;
            }
            (kind::WRITE_ELSEWHERE, verdict::NONE, target::words(word(hit.regs.arg::<1>())))
        }
        point::FILE_OPEN if fourth & OPEN_FOR_WRITING != 0 => {
            (kind::OPEN_ELSEWHERE, fourth, [third, PATH_BYTES])
        }
        point::FILE_CLOSE => {
            let header = output::header(kind::CLOSE_ELSEWHERE, 0);
            bulk::forget(verdict::slot_of_file(fd), header.at_ns);
            let closed = FileElsewhere { header, fd, detail: 0, length: 0 };
            output::send_quietly(&closed, size_of::<FileElsewhere>(), slot::LOST_ELSEWHERE);
            return;
        }
        _ => return,
    };
    if kind == kind::WRITE_ELSEWHERE && detail == verdict::DROP {
        return;
    }
    repeat(length.div_ceil(BYTES_ELSEWHERE as u64).min(MAX_PIECES), |index| {
        output::build_in_ring(|record: &mut Bytes| {
            let sent = index * BYTES_ELSEWHERE as u64;
            let length = (length.wrapping_sub(sent) as usize).min(BYTES_ELSEWHERE);
            let header = output::header(kind, 0);
            record.file = FileElsewhere { header, fd, detail, length: length as u64 };
            let bytes = record.bytes.get_mut(..opaque(length));
            bytes.is_some_and(|bytes| target::copy(bytes, address + sent))
        })
    });
}

/// For the groups that have no use for other threads' hits.
#[inline(always)]
pub fn ignore(_hit: Hit, _is_traced: bool) {}
