//! HTTP/2, where Node and nghttp2 hand its headers and bodies to each other.
//!
//! The socket's bytes would not do. Their headers refer to a table that is built up from the start of
//! the connection, and that is often long before the trace.

use crate::{
    arrival,
    bpf::Hit,
    layout::nghttp2::{
        END_STREAM, FIELD_BYTES, FRAME_ID, HEADERS, RCBUF_BASE, REQUEST_CATEGORY, RST_STREAM,
        WITH_END_STREAM,
    },
    output, owners,
    target::{build, word, words},
    wire::{Cursor, Piece},
};
use skillspy_abi::{
    HTTP2_STEP_SHIFT, NOT_MEASURED, Wire, http2_step as step, kind, owner::NOBODY, point, slot,
};

/// What a record is about.
#[derive(Clone, Copy)]
struct Subject {
    /// The `nghttp2_session`, or the stream part of the `Http2Stream`.
    object: u64,
    id: u32,
    owner: u64,
}

impl Subject {
    #[inline(always)]
    fn wire(self, step: u32) -> Wire {
        Wire {
            header: output::header(kind::HTTP2, self.owner),
            stream: self.object,
            fd: (i64::from(step) << HTTP2_STEP_SHIFT) | i64::from(self.id),
            queued_ns: NOT_MEASURED,
        }
    }

    /// Sends a step that has no bytes.
    #[inline(always)]
    fn report(self, step: u32) {
        output::send(&self.wire(step), size_of::<Wire>(), slot::LOST_WIRE);
    }

    /// The same for a step that this `Http2Session` has just read.
    #[inline(always)]
    fn report_read(self, step: u32, session: u64) {
        let wire = Wire { queued_ns: arrival::queued_in_session_ns(session), ..self.wire(step) };
        output::send(&wire, size_of::<Wire>(), slot::LOST_WIRE);
    }
}

/// The stream's id, the type and the flags of an `nghttp2_frame`.
#[inline(always)]
fn frame_header(frame: u64) -> (u32, u8, u8) {
    let header = word(frame + FRAME_ID);
    (header as u32, (header >> u32::BITS) as u8, (header >> (u32::BITS + u8::BITS)) as u8)
}

/// Whether this hit is the start of a request from a client.
#[inline(always)]
pub fn starts_request(hit: &Hit) -> bool {
    hit.point == point::HTTP2_STREAM && hit.regs.arg::<4>() as u32 == REQUEST_CATEGORY
}

#[inline(always)]
pub fn on_hit(hit: &Hit, piece: &mut Piece) {
    let (first, second) = (hit.regs.arg::<0>(), hit.regs.arg::<1>());
    let (third, fourth, fifth) = (hit.regs.arg::<2>(), hit.regs.arg::<3>(), hit.regs.arg::<4>());
    let in_session = |id: u32| Subject { object: first, id, owner: NOBODY };

    let (subject, step, cursor) = match hit.point {
        // Http2Stream(session, object, id, category, options)
        point::HTTP2_STREAM => {
            let (id, is_request) = (fourth as u32, starts_request(hit));
            let owner = owners::on_http2_stream(second, id, is_request);
            let subject = Subject { object: first + build!(http2_stream_part), id, owner };
            let step = if is_request { step::ACCEPTED } else { step::OPENED };
            return subject.report_read(step, second);
        }
        // OnFrameReceive(nghttp2_session*, frame, Http2Session*)
        point::HTTP2_FRAME => {
            let (id, frame_type, flags) = frame_header(second);
            if frame_type == RST_STREAM {
                return in_session(id).report(step::RESET);
            }
            let is_last = frame_type <= WITH_END_STREAM && flags & END_STREAM != 0;
            if frame_type == HEADERS || is_last {
                let subject =
                    Subject { object: first, id, owner: owners::on_http2_frame(third, id) };
                if frame_type == HEADERS {
                    subject.report(step::HEAD_READ);
                }
                if is_last {
                    subject.report_read(step::END_READ, third);
                }
            }
            return;
        }
        // DoShutdown(ShutdownWrap*)
        point::HTTP2_SHUTDOWN => {
            let object = first + build!(http2_shutdown_adjustment);
            let owner = owners::of_wrap(object - build!(http2_stream_part));
            return Subject { object, id: 0, owner }.report(step::END_SENT);
        }
        // OnHeaderCallback(nghttp2_session*, frame, name, value, ...)
        point::HTTP2_FIELD => {
            let (id, frame_type, _) = frame_header(second);
            if frame_type != HEADERS {
                return;
            }
            // The name is copied with its closing zero, which separates it from the value.
            let [name, length] = words(third + RCBUF_BASE);
            let cursor = Cursor::over_bytes_and_buffer(name, length + 1, fourth + RCBUF_BASE);
            (in_session(id), step::FIELD_READ, cursor)
        }
        // OnDataChunkReceived(nghttp2_session*, flags, id, data, length, ...)
        point::HTTP2_DATA => {
            (in_session(third as u32), step::DATA_READ, Cursor::over_bytes(fourth, fifth))
        }
        // DoWrite(WriteWrap*, uv_buf_t*, size_t, ...)
        point::HTTP2_WRITE => {
            let object = first + build!(http2_write_adjustment);
            let subject = Subject { object, id: 0, owner: owners::current() };
            (subject, step::DATA_SENT, Cursor::over_buffers(third, fourth))
        }
        // nghttp2_submit_request(session, priority, fields, count, body, ...), or
        // nghttp2_submit_response(session, id, fields, count, body)
        _ => {
            let id = if hit.point == point::HTTP2_RESPONSE { second as u32 } else { 0 };
            // Node keeps all the names and values in one block, in order.
            let last_field = third + fourth.wrapping_sub(1) * FIELD_BYTES;
            let (start, [_, value, _, value_length]) = (word(third), words(last_field));
            let length = if fourth == 0 { 0 } else { (value + value_length).saturating_sub(start) };
            (in_session(id), step::FIELDS_SENT, Cursor::over_bytes(start, length))
        }
    };
    piece.send_all(subject.wire(step), cursor);
    if step == step::FIELDS_SENT {
        subject.report(if fifth == 0 { step::LAST_HEAD_SENT } else { step::HEAD_SENT });
    }
}
