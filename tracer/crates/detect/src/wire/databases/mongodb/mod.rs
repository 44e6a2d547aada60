//! MongoDB's `OP_MSG`. A reply names its request, so a busy connection needs no care.

mod bson;
mod commands;

use super::{
    Kind, Slot,
    cursor::Cursor,
    frames::{Frame, Frames, Framing},
    pairs::Weight,
    reader::{Answered, Join, Origin, Outlet, Reader, Unreadable},
    statements::Statements,
    values::{MAX_BYTES, OVERHEAD_BYTES},
};
use bson::{Document, MAX_DEPTH, Value};
use skillspy_event::{bounded::BoundedMap, calls::Protocol};
use std::{borrow::Cow, io::Read};

pub const KIND: Kind = Kind {
    protocol: Protocol::Mongodb,
    starts_request: |bytes| {
        Header::of(bytes).is_some_and(|header| header.answers == 0) && MESSAGES.fills(bytes)
    },
    starts_push: |_| false,
    new_reader: || Box::<Mongodb>::default(),
};

/// Drivers send one request at a time on a connection.
const MAX_WAITING: usize = 64;
/// The server allows no more.
const MAX_MESSAGE_BYTES: usize = 48_000_000;
/// Of zstd. Drivers use smaller windows, and a larger one would take that much memory.
const MAX_WINDOW_BITS: u32 = 23;
const HEADER_BYTES: usize = 16;

/// These two carry only a connection's first `hello`.
const OP_REPLY: u32 = 1;
const OP_QUERY: u32 = 2004;
const OP_COMPRESSED: u32 = 2012;
const OP_MSG: u32 = 2013;
/// The flags of `OP_MSG`. With the second a request wants no reply, and a reply has another after it.
const HAS_CHECKSUM: u64 = 1;
const MORE_TO_COME: u64 = 2;

/// The slots of the command that opened each cursor. Without them, its later rows would seem public.
pub type Cursors = Statements<i64, Vec<Slot>>;

impl Weight for Vec<Slot> {
    fn weight(&self) -> usize {
        self.iter().map(|slot| slot.name.len() + slot.value.len() + OVERHEAD_BYTES).sum()
    }
}

struct Header {
    length: usize,
    id: u32,
    answers: u32,
    operation: u32,
}

impl Header {
    fn of(bytes: &[u8]) -> Option<Self> {
        let mut bytes = Cursor(bytes);
        let mut number = || bytes.array().map(u32::from_le_bytes);
        let (length, id, answers, operation) =
            (number()? as usize, number()?, number()?, number()?);
        let is_known = matches!(operation, OP_REPLY | OP_QUERY | OP_COMPRESSED | OP_MSG);
        (is_known && length <= MAX_MESSAGE_BYTES).then_some(Self { length, id, answers, operation })
    }
}

const MESSAGES: Framing =
    Framing { header_bytes: HEADER_BYTES, length: |header| Some(Header::of(header)?.length) };

/// What follows the header of an `OP_MSG`.
struct Payload<'a> {
    bytes: Cow<'a, [u8]>,
    is_cut: bool,
}

impl<'a> Payload<'a> {
    /// Gives `None` for the older operations.
    fn of(frame: &'a Frame, operation: u32) -> Result<Option<Self>, Unreadable> {
        let mut bytes = Cursor(&frame.bytes[HEADER_BYTES..]);
        if operation != OP_COMPRESSED {
            return Ok(
                (operation == OP_MSG).then(|| Self { bytes: bytes.0.into(), is_cut: frame.is_cut })
            );
        }
        let mut number = |size| bytes.little_endian(size).ok_or(Unreadable::Malformed);
        let (operation, length, compressor) = (number(4)?, number(4)? as usize, number(1)?);
        if operation != u64::from(OP_MSG) {
            return Ok(None);
        }
        let decoder: Box<dyn Read> = match compressor {
            0 => Box::new(bytes.0),
            2 => Box::new(flate2::bufread::ZlibDecoder::new(bytes.0)),
            3 => Box::new(zstd_decoder(bytes.0).map_err(|_| Unreadable::Malformed)?),
            _ => return Err(Unreadable::Compressed),
        };
        let mut expanded = Vec::new();
        if decoder.take(MAX_BYTES as u64).read_to_end(&mut expanded).is_err() && !frame.is_cut {
            return Err(Unreadable::Malformed);
        }
        Ok(Some(Self { is_cut: expanded.len() < length, bytes: expanded.into() }))
    }

    fn message(&self) -> Result<Message<'_>, Unreadable> {
        Message::of(Cursor(&self.bytes), self.is_cut).ok_or(Unreadable::Malformed)
    }
}

fn zstd_decoder(bytes: &[u8]) -> std::io::Result<impl Read> {
    let mut decoder = zstd::stream::read::Decoder::with_buffer(bytes)?;
    decoder.window_log_max(MAX_WINDOW_BITS).map(|()| decoder)
}

#[derive(Default)]
struct Message<'a> {
    body: Document<'a>,
    /// Lists of documents that stand for arrays of the body, each with its field's name.
    lists: Vec<(&'a [u8], Cursor<'a>)>,
    has_more: bool,
    is_cut: bool,
}

impl<'a> Message<'a> {
    /// No command has more than two.
    const MAX_LISTS: usize = 8;

    fn of(mut bytes: Cursor<'a>, is_cut: bool) -> Option<Self> {
        let flags = bytes.little_endian(4)?;
        if flags & HAS_CHECKSUM != 0 && !is_cut {
            bytes = Cursor(bytes.0.split_last_chunk::<4>()?.0);
        }
        let mut message = Self { has_more: flags & MORE_TO_COME != 0, is_cut, ..Self::default() };
        while !bytes.is_empty() && message.add_section(&mut bytes).is_some() {}
        let is_sound =
            |(_, value): (_, Value)| value.inside().is_none_or(|it| it.is_sound(MAX_DEPTH));
        let is_sound =
            bytes.is_empty() && message.body.is_sound(MAX_DEPTH) && message.listed().all(is_sound);
        (is_cut || is_sound).then_some(message)
    }

    fn add_section(&mut self, bytes: &mut Cursor<'a>) -> Option<()> {
        match bytes.byte()? {
            0 => self.body = Document::take(bytes)?,
            1 if self.lists.len() < Self::MAX_LISTS => {
                let length = (bytes.little_endian(4)? as usize).checked_sub(4)?;
                let mut list = Cursor(bytes.take_up_to(length));
                self.lists.push((list.until_zero()?, list));
            }
            _ => return None,
        }
        Some(())
    }

    fn listed(&self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> {
        self.lists.iter().flat_map(|&(name, mut list)| {
            std::iter::from_fn(move || Some((name, Value::Document(Document::take(&mut list)?))))
        })
    }

    /// The body's fields, and each listed document under its list's name.
    fn fields(&self) -> impl Iterator<Item = (&'a [u8], Value<'a>)> {
        self.body.fields().chain(self.listed())
    }
}

struct Request {
    payload: Payload<'static>,
    origin: Origin,
}

impl Request {
    /// With no reply it has failed, unless it wanted none.
    fn send(&self, reply: Option<&Message>, out: &mut Outlet) -> Result<(), Unreadable> {
        let request = self.payload.message()?;
        let Some(mut asked) = commands::asked(&request, self.origin) else { return Ok(()) };
        if let Some(slots) =
            commands::continued_cursor(&request).and_then(|id| out.cursors.remove(id))
        {
            asked.slots.items = slots;
        }
        if let Some(id) = reply.and_then(commands::open_cursor) {
            out.cursors.insert(id, asked.slots.items.clone());
        }
        let answered = match reply {
            Some(reply) => commands::answered(reply, &asked.effect, out.now.at_ns),
            None => Answered { failed: !request.has_more, ..Answered::at(out.now.at_ns) },
        };
        out.send(asked, answered);
        Ok(())
    }
}

#[derive(Default)]
struct Mongodb {
    from_client: Frames,
    from_server: Frames,
    waiting: BoundedMap<u32, Request, MAX_WAITING>,
}

impl Reader for Mongodb {
    fn client_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable> {
        let mut input = Cursor(bytes);
        while let Some(frame) = self.from_client.next(&mut input, MESSAGES)? {
            let header = Header::of(&frame.bytes).ok_or(Unreadable::Malformed)?;
            let Some(Payload { bytes, is_cut }) = Payload::of(&frame, header.operation)? else {
                continue;
            };
            let payload = Payload { bytes: bytes.into_owned().into(), is_cut };
            let request = Request { payload, origin: out.now };
            if request.payload.message()?.has_more {
                request.send(None, out)?;
            } else if self.waiting.insert(header.id, request).is_some() {
                return Err(Unreadable::TooMuch);
            }
        }
        Ok(())
    }

    fn server_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable> {
        let mut input = Cursor(bytes);
        while let Some(frame) = self.from_server.next(&mut input, MESSAGES)? {
            let header = Header::of(&frame.bytes).ok_or(Unreadable::Malformed)?;
            let Some(request) = self.waiting.remove(&header.answers) else { continue };
            let payload = Payload::of(&frame, header.operation)?.ok_or(Unreadable::Malformed)?;
            let reply = payload.message()?;
            request.send(Some(&reply), out)?;
            if reply.has_more {
                self.waiting.insert(header.id, request);
            }
        }
        Ok(())
    }

    fn restart(&mut self, _: Join) {
        *self = Self::default();
    }

    fn close(&mut self, out: &mut Outlet) -> Result<(), Unreadable> {
        self.waiting.drain().try_for_each(|(_, request)| request.send(None, out))?;
        self.from_server.finish()
    }

    fn buffered(&self) -> usize {
        let waiting = self.waiting.values().map(|request| request.payload.bytes.len());
        self.from_client.buffered() + self.from_server.buffered() + waiting.sum::<usize>()
    }
}
