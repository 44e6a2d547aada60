//! Cuts one direction of a WebSocket into messages, however its bytes are split. RFC 6455 has the format.

use super::inflate::Inflater;
use crate::wire::{
    bodies::MAX_RESPONSE_BYTES,
    text::{Buffer, Text},
};

const MAX_MESSAGE_BYTES: usize = MAX_RESPONSE_BYTES;
const MAX_HEADER_BYTES: usize = 14;
const MAX_CONTROL_BYTES: u64 = 125;

const IS_LAST: u8 = 0x80;
const IS_COMPRESSED: u8 = 0x40;
/// No extension that is in use sets these.
const RESERVED: u8 = 0x30;
const OPCODE: u8 = 0x0f;
const IS_MASKED: u8 = 0x80;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Continuation,
    Text,
    Binary,
    Control,
}

/// What stands before a frame's payload.
#[derive(Clone, Copy)]
pub struct Header {
    pub kind: Kind,
    pub is_last: bool,
    pub is_compressed: bool,
    /// Only clients mask their frames. For a server's it is all zeroes.
    mask: [u8; 4],
    pub length: u64,
}

/// Why there is no header.
pub enum NoHeader {
    Incomplete,
    Invalid,
}

impl Header {
    /// Also returns what follows it.
    pub fn parse(bytes: &[u8], is_from_client: bool) -> Result<(Self, &[u8]), NoHeader> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], NoHeader> {
            let (taken, rest) = bytes.split_first_chunk().ok_or(NoHeader::Incomplete)?;
            *bytes = rest;
            Ok(*taken)
        }
        let mut rest = bytes;
        let [first, second] = take(&mut rest)?;
        let kind = match first & OPCODE {
            0 => Kind::Continuation,
            1 => Kind::Text,
            2 => Kind::Binary,
            8..=10 => Kind::Control,
            _ => return Err(NoHeader::Invalid),
        };
        if first & RESERVED != 0 || (second & IS_MASKED != 0) != is_from_client {
            return Err(NoHeader::Invalid);
        }
        let length = match second & !IS_MASKED {
            126 => u16::from_be_bytes(take(&mut rest)?).into(),
            127 => u64::from_be_bytes(take(&mut rest)?),
            short => short.into(),
        };
        let mask = if is_from_client { take(&mut rest)? } else { [0; 4] };
        let (is_last, is_compressed) = (first & IS_LAST != 0, first & IS_COMPRESSED != 0);
        let is_valid = match kind {
            Kind::Control => is_last && !is_compressed && length <= MAX_CONTROL_BYTES,
            Kind::Continuation => !is_compressed,
            Kind::Text | Kind::Binary => true,
        };
        let header = Self { kind, is_last, is_compressed, mask, length };
        if is_valid { Ok((header, rest)) } else { Err(NoHeader::Invalid) }
    }

    /// The part of the payload that starts at `offset`.
    pub fn unmask(&self, bytes: &[u8], offset: u64) -> Vec<u8> {
        let mask = self.mask.iter().cycle().skip((offset % 4) as usize);
        bytes.iter().zip(mask).map(|(byte, mask)| byte ^ mask).collect()
    }
}

/// A piece of a WebSocket's traffic.
pub enum Part<'a> {
    /// The first frame of a message.
    Start,
    Message(Text<'a>),
    /// The bytes are no frames. The rest of them is dropped.
    Broken,
}

/// A message that has not ended.
struct Message {
    text: Buffer,
    is_compressed: bool,
}

/// The parser for one direction.
pub struct Reader {
    is_from_client: bool,
    /// A header that is not complete.
    partial: Vec<u8>,
    /// The frame that is being read, and how much of its payload has been.
    frame: Option<(Header, u64)>,
    message: Option<Message>,
    /// Made for the first compressed message.
    inflater: Option<Inflater>,
}

impl Reader {
    pub fn new(is_from_client: bool) -> Self {
        Self { is_from_client, partial: Vec::new(), frame: None, message: None, inflater: None }
    }

    pub fn buffered(&self) -> usize {
        self.message.as_ref().map_or(0, |message| message.text.buffered())
            + self.inflater.as_ref().map_or(0, |_| Inflater::BYTES)
    }

    /// Returns false once it is broken, and must not be fed again then.
    pub fn feed(&mut self, mut bytes: &[u8], mut out: impl FnMut(Part)) -> bool {
        while !bytes.is_empty() {
            if self.frame.is_none() && !self.read_header(&mut bytes, &mut out) {
                out(Part::Broken);
                return false;
            }
            self.read_payload(&mut bytes, &mut out);
        }
        true
    }

    /// Returns whether the frame is valid as far as it goes.
    fn read_header(&mut self, bytes: &mut &[u8], out: &mut impl FnMut(Part)) -> bool {
        let taken = bytes.len().min(MAX_HEADER_BYTES - self.partial.len());
        self.partial.extend_from_slice(&bytes[..taken]);
        let header = match Header::parse(&self.partial, self.is_from_client) {
            Ok((header, rest)) => {
                *bytes = &bytes[taken - rest.len()..];
                header
            }
            Err(NoHeader::Incomplete) => {
                *bytes = &bytes[taken..];
                return true;
            }
            Err(NoHeader::Invalid) => return false,
        };
        self.partial.clear();
        self.frame = Some((header, 0));
        match (header.kind, &self.message) {
            (Kind::Control, _) | (Kind::Continuation, Some(_)) => true,
            (Kind::Text | Kind::Binary, None) => {
                let text = Buffer::new(MAX_MESSAGE_BYTES);
                self.message = Some(Message { text, is_compressed: header.is_compressed });
                out(Part::Start);
                true
            }
            _ => false,
        }
    }

    fn read_payload(&mut self, bytes: &mut &[u8], out: &mut impl FnMut(Part)) {
        let Some((header, offset)) = self.frame else { return };
        let left = usize::try_from(header.length - offset).unwrap_or(usize::MAX);
        let (piece, rest) = bytes.split_at(left.min(bytes.len()));
        *bytes = rest;
        self.frame = (piece.len() < left).then_some((header, offset + piece.len() as u64));
        let Some(message) = self.message.as_mut().filter(|_| header.kind != Kind::Control) else {
            return;
        };
        let payload = header.unmask(piece, offset);
        let is_whole = header.is_last && self.frame.is_none();
        if message.is_compressed {
            let inflater = self.inflater.get_or_insert_with(Inflater::new);
            inflater.push(&payload, &mut message.text);
            if is_whole {
                inflater.finish(&mut message.text);
            }
        } else {
            message.text.push(&payload);
        }
        if is_whole {
            out(Part::Message(message.text.text()));
            self.message = None;
        }
    }
}
