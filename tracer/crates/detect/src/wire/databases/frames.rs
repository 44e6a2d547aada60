//! Cuts a stream into messages, for protocols whose headers give each message's length.

use super::{cursor::Cursor, reader::Unreadable, values::MAX_BYTES};
use skillspy_abi::PIECE_BYTES;
use std::borrow::Cow;

/// How a protocol gives lengths.
#[derive(Clone, Copy)]
pub struct Framing {
    pub header_bytes: usize,
    /// From a header to the length of its message with it, or `None` if it is no header.
    pub length: fn(&[u8]) -> Option<usize>,
}

impl Framing {
    fn measure(self, header: &[u8]) -> Option<usize> {
        (self.length)(header).filter(|&length| length >= self.header_bytes)
    }

    /// Whether the first piece of a write is a run of messages. Only a full piece may end inside one.
    pub fn fills(self, mut piece: &[u8]) -> bool {
        let may_go_on = piece.len() >= PIECE_BYTES;
        while let Some(header) = piece.get(..self.header_bytes) {
            let Some(length) = self.measure(header) else { return false };
            let Some(rest) = piece.get(length..) else { return may_go_on };
            piece = rest;
        }
        piece.is_empty() || may_go_on
    }
}

/// A message with its header.
pub struct Frame<'a> {
    pub bytes: Cow<'a, [u8]>,
    /// Only its first `MAX_BYTES` are here.
    pub is_cut: bool,
}

/// One direction of a connection.
#[derive(Default)]
pub struct Frames {
    held: Vec<u8>,
    /// The length of the message that is arriving, once its header is whole.
    length: Option<usize>,
    arrived: usize,
}

impl Frames {
    pub fn buffered(&self) -> usize {
        self.held.len()
    }

    /// Fails if the stream has ended inside a message.
    pub fn finish(&self) -> Result<(), Unreadable> {
        if self.arrived == 0 { Ok(()) } else { Err(Unreadable::Malformed) }
    }

    /// Takes bytes until a message is whole.
    pub fn next<'a>(
        &mut self,
        input: &mut Cursor<'a>,
        framing: Framing,
    ) -> Result<Option<Frame<'a>>, Unreadable> {
        if self.arrived == 0
            && let Some(header) = input.0.get(..framing.header_bytes)
            && let Some(length) = framing.measure(header).filter(|&length| length <= MAX_BYTES)
            && let Some(whole) = input.take(length)
        {
            return Ok(Some(Frame { bytes: whole.into(), is_cut: false }));
        }
        let length = match self.length {
            Some(length) => length,
            None => {
                if !self.gather(input, framing.header_bytes) {
                    return Ok(None);
                }
                *self.length.insert(framing.measure(&self.held).ok_or(Unreadable::Malformed)?)
            }
        };
        let is_whole = self.gather(input, length);
        Ok(is_whole
            .then(|| Frame { bytes: std::mem::take(self).held.into(), is_cut: length > MAX_BYTES }))
    }

    /// Returns whether `wanted` bytes of the message have arrived.
    fn gather(&mut self, input: &mut Cursor, wanted: usize) -> bool {
        let more = input.take_up_to(wanted - self.arrived);
        self.arrived += more.len();
        self.held.extend(Cursor(more).take_up_to(MAX_BYTES - self.held.len()));
        self.arrived == wanted
    }
}
