//! Postgres, protocol 3.
//!
//! A client sends batches: one simple query, or extended messages up to a `Sync`. The server ends its
//! answer to each with `ReadyForQuery`. This file gathers and pairs the two, and `session` reads a pair.

mod binary;
mod session;

use super::{
    Kind, SlotKind,
    cursor::Cursor,
    frames::{Frame, Frames, Framing},
    pairs::{Pairs, ReplyTo, Weight},
    reader::{Join, Origin, Outlet, Reader, Unreadable},
    values::{Cells, MAX_BYTES, OVERHEAD_BYTES, Slots, text},
};
use session::Session;
use skillspy_event::calls::Protocol;

pub const KIND: Kind = Kind {
    protocol: Protocol::Postgres,
    starts_request,
    starts_push,
    new_reader: || Box::<Postgres>::default(),
};

/// The server allows 1 GiB, but text that is taken for a length gives more than this.
const MAX_MESSAGE_BYTES: usize = 1 << 29;
/// The server allows no longer startup message.
const MAX_STARTUP_BYTES: usize = 10_000;
const HEADER_BYTES: usize = 5;

/// The kinds of message from a client.
mod client {
    /// It has no kind, and this is the first byte of its length.
    pub const STARTUP: u8 = 0;
    pub const QUERY: u8 = b'Q';
    pub const PARSE: u8 = b'P';
    pub const BIND: u8 = b'B';
    pub const DESCRIBE: u8 = b'D';
    pub const EXECUTE: u8 = b'E';
    pub const CLOSE: u8 = b'C';
    pub const SYNC: u8 = b'S';
    pub const FUNCTION_CALL: u8 = b'F';
    /// With flush, password, terminate and the three of `COPY`, which are not kept.
    pub const ALL: &[u8] = b"QPBDECSFHpXdcf";
}

/// The kinds of message from a server.
mod server {
    pub const PARSED: u8 = b'1';
    pub const BOUND: u8 = b'2';
    pub const PARAMETERS: u8 = b't';
    pub const COLUMNS: u8 = b'T';
    pub const NO_COLUMNS: u8 = b'n';
    pub const ROW: u8 = b'D';
    pub const COPIED_ROW: u8 = b'd';
    pub const COMPLETE: u8 = b'C';
    pub const EMPTY: u8 = b'I';
    pub const SUSPENDED: u8 = b's';
    pub const ERROR: u8 = b'E';
    pub const NOTIFICATION: u8 = b'A';
    pub const READY: u8 = b'Z';
    /// With those of the startup, of notices and of `COPY`, which are not kept.
    pub const ALL: &[u8] = b"12tTnDdCIsEAZ3RKSNGHWcVv";
}

fn length_among(kinds: &[u8], header: &[u8]) -> Option<usize> {
    let length = Cursor(&header[1..]).u32_be()? as usize;
    (kinds.contains(&header[0]) && length < MAX_MESSAGE_BYTES).then_some(length + 1)
}

const FROM_CLIENT: Framing = Framing {
    header_bytes: HEADER_BYTES,
    length: |header| match header[0] {
        client::STARTUP => {
            Some(Cursor(header).u32_be()? as usize).filter(|&n| n < MAX_STARTUP_BYTES)
        }
        _ => length_among(client::ALL, header),
    },
};
const FROM_SERVER: Framing =
    Framing { header_bytes: HEADER_BYTES, length: |header| length_among(server::ALL, header) };

/// A request for TLS is none: the plaintext that follows it belongs to another stream.
fn starts_request(bytes: &[u8]) -> bool {
    let is_startup = matches!(bytes, [client::STARTUP, _, _, _, 0, 3, 0, _, .., 0, 0]);
    let is_statement =
        matches!(bytes, [client::QUERY | client::PARSE | client::BIND, _, _, _, _, _, ..]);
    (is_startup || is_statement) && FROM_CLIENT.fills(bytes)
}

fn starts_push(bytes: &[u8]) -> bool {
    matches!(bytes, [server::NOTIFICATION, 0, 0, .., 0]) && FROM_SERVER.fills(bytes)
}

struct Message {
    kind: u8,
    body: Vec<u8>,
    origin: Origin,
    /// Its end is missing. For a row, so may be the rows after it.
    is_cut: bool,
}

/// The messages of one side, up to the one that ends a batch.
#[derive(Default)]
struct Batch {
    messages: Vec<Message>,
    weight: usize,
    /// Of the rows of the current result.
    row_bytes: usize,
}

impl Batch {
    fn add(&mut self, frame: &Frame, origin: Origin) {
        let (kind, body) = (frame.bytes[0], frame.bytes[HEADER_BYTES..].to_vec());
        self.weight += body.len() + OVERHEAD_BYTES;
        self.messages.push(Message { kind, body, origin, is_cut: frame.is_cut });
    }

    fn add_row(&mut self, frame: &Frame, origin: Origin) {
        if self.row_bytes < MAX_BYTES {
            self.row_bytes += frame.bytes.len() + OVERHEAD_BYTES;
            self.add(frame, origin);
        } else if let Some(last) = self.messages.last_mut() {
            last.is_cut = true;
        }
    }

    fn count(&self, kind: u8) -> usize {
        self.messages.iter().filter(|message| message.kind == kind).count()
    }
}

impl Weight for Batch {
    fn weight(&self) -> usize {
        self.weight + OVERHEAD_BYTES
    }
}

impl ReplyTo<Batch> for Batch {
    fn fits(&self, request: &Batch) -> bool {
        let has_failed = self.count(server::ERROR) > 0;
        [(client::PARSE, server::PARSED), (client::BIND, server::BOUND)].iter().all(
            |&(ask, done)| {
                let (asked, done) = (request.count(ask), self.count(done));
                done == asked || (has_failed && done < asked)
            },
        )
    }
}

#[derive(Default)]
struct Postgres {
    from_client: Frames,
    from_server: Frames,
    request: Batch,
    reply: Batch,
    pairs: Pairs<Batch, Batch>,
    session: Session,
}

impl Postgres {
    fn read_pairs(&mut self, out: &mut Outlet) -> Result<(), Unreadable> {
        while let Some((request, reply)) = self.pairs.next() {
            self.session.read(&request.messages, &reply.messages, out)?;
        }
        Ok(())
    }
}

fn read_notification(mut body: Cursor, out: &mut Outlet) -> Option<()> {
    let (_sender, channel, payload) = (body.u32_be()?, body.until_zero()?, body.until_zero()?);
    let (mut slots, mut cells) = (Slots::default(), Cells::default());
    slots.add(SlotKind::Filter, "channel", text(channel));
    cells.add(&"payload".into(), text(payload));
    out.send_pushed("NOTIFICATION".into(), slots, cells);
    Some(())
}

impl Reader for Postgres {
    fn client_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable> {
        use client::*;
        let mut input = Cursor(bytes);
        while let Some(frame) = self.from_client.next(&mut input, FROM_CLIENT)? {
            let kind = frame.bytes[0];
            if kind == STARTUP {
                *self = Self::default();
            }
            if matches!(kind, QUERY | PARSE | BIND | DESCRIBE | EXECUTE | CLOSE) {
                self.request.add(&frame, out.now);
            }
            if matches!(kind, STARTUP | QUERY | SYNC | FUNCTION_CALL) {
                self.pairs.add_request(std::mem::take(&mut self.request))?;
            }
        }
        Ok(())
    }

    fn server_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable> {
        use server::*;
        let mut input = Cursor(bytes);
        while let Some(frame) =
            self.from_server.next(&mut input, FROM_SERVER).map_err(|why| self.pairs.explain(why))?
        {
            match frame.bytes[0] {
                ROW | COPIED_ROW => self.reply.add_row(&frame, out.now),
                COMPLETE | EMPTY | ERROR => {
                    self.reply.add(&frame, out.now);
                    self.reply.row_bytes = 0;
                }
                PARSED | BOUND | PARAMETERS | COLUMNS | NO_COLUMNS | SUSPENDED => {
                    self.reply.add(&frame, out.now)
                }
                NOTIFICATION => read_notification(Cursor(&frame.bytes[HEADER_BYTES..]), out)
                    .ok_or(Unreadable::Malformed)?,
                READY => {
                    self.reply.add(&frame, out.now);
                    self.pairs.add_reply(std::mem::take(&mut self.reply), out.now.at_ns)?;
                    self.read_pairs(out)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn restart(&mut self, join: Join) {
        let mut session = std::mem::take(&mut self.session);
        session.forget_short_lived();
        *self = Self { session, pairs: Pairs::new(join), ..Self::default() };
    }

    fn settle(&mut self, out: &mut Outlet) -> Result<bool, Unreadable> {
        let is_settled = self.pairs.settle(out.now.at_ns);
        self.read_pairs(out).map(|()| is_settled)
    }

    fn close(&mut self, out: &mut Outlet) -> Result<(), Unreadable> {
        self.pairs.settle_now();
        self.read_pairs(out)?;
        self.pairs.add_request(std::mem::take(&mut self.request))?;
        while let Some(request) = self.pairs.next_unanswered() {
            self.session.read(&request.messages, &std::mem::take(&mut self.reply).messages, out)?;
        }
        self.from_server.finish()
    }

    fn buffered(&self) -> usize {
        let frames = self.from_client.buffered() + self.from_server.buffered();
        let batches = self.request.weight + self.reply.weight + self.pairs.buffered();
        frames + batches + self.session.buffered()
    }
}
