//! MySQL and MariaDB.
//!
//! The handshake is never read, so a connection is joined at its first command. What the two sides
//! agreed on there is told from the sizes of their packets.

mod fields;
mod reply;

use super::{
    Effect, Kind, SlotKind,
    cursor::Cursor,
    frames::{Frame, Frames, Framing},
    pairs::Weight,
    reader::{Answered, Asked, Join, Origin, Outlet, Reader, Unreadable, hash_of},
    sql::{self, Dialect, Statement},
    statements::Statements,
    values::{OVERHEAD_BYTES, Slots, text},
};
use fields::{Parameters, Type};
use reply::{Ending, Expected, Reply};
use skillspy_event::{bounded::BoundedQueue, calls::Protocol};
use std::{collections::VecDeque, sync::Arc};

pub const KIND: Kind = Kind {
    protocol: Protocol::Mysql,
    starts_request: |bytes| starts_command(bytes) || is_compressed(bytes),
    starts_push: |_| false,
    new_reader: || Box::<Mysql>::default(),
};

/// Only MariaDB's own client sends a command before the last one is answered.
const MAX_WAITING: usize = 1024;
const HEADER_BYTES: usize = 4;
/// A packet of this length goes on in the next one.
const LONGEST_PAYLOAD: usize = 0xff_ffff;
/// MariaDB's id for the statement that was prepared last.
const LAST_STATEMENT: u32 = u32::MAX;

const QUIT: u8 = 0x01;
const INIT_DB: u8 = 0x02;
const QUERY: u8 = 0x03;
const PING: u8 = 0x0e;
const CHANGE_USER: u8 = 0x11;
const PREPARE: u8 = 0x16;
const EXECUTE: u8 = 0x17;
const SEND_LONG_DATA: u8 = 0x18;
const CLOSE_STATEMENT: u8 = 0x19;
const RESET_STATEMENT: u8 = 0x1a;
const SET_OPTION: u8 = 0x1b;
const RESET_CONNECTION: u8 = 0x1f;

fn payload_length(header: &[u8]) -> Option<usize> {
    Cursor(header).little_endian(3).map(|length| length as usize)
}

const PACKETS: Framing = Framing {
    header_bytes: HEADER_BYTES,
    length: |header| Some(payload_length(header)? + HEADER_BYTES),
};

fn starts_command(bytes: &[u8]) -> bool {
    let is_text = |text: &[u8]| {
        let mut start = text.iter().take(6);
        text.len() >= 2 && start.all(|byte| byte.is_ascii_graphic() || byte.is_ascii_whitespace())
    };
    let is_command = match bytes {
        [_, _, _, 0, QUERY, rest @ ..] => is_text(fields::without_attributes(rest)),
        [_, _, _, 0, PREPARE | INIT_DB, rest @ ..] => is_text(rest),
        // After the statement and the flags, it always asks for one run.
        [_, _, _, 0, EXECUTE, _, _, _, _, _, 1, 0, 0, 0, ..] => true,
        [1, 0, 0, 0, PING | RESET_CONNECTION, ..] | [5, 0, 0, 0, CLOSE_STATEMENT, ..] => true,
        _ => false,
    };
    is_command && PACKETS.fills(bytes)
}

/// A compressed packet's header has three more bytes: its length when expanded, or 0 if it is too
/// short to be worth it.
fn is_compressed(bytes: &[u8]) -> bool {
    let is_packed = match bytes {
        [_, _, _, 0, 0, 0, 0, inner @ ..] => starts_command(inner),
        [_, _, _, 0, _, _, _, 0x78, 0x01 | 0x5e | 0x9c | 0xda, ..] => true,
        [_, _, _, 0, _, _, _, 0x28, 0xb5, 0x2f, 0xfd, ..] => true,
        _ => false,
    };
    is_packed && payload_length(bytes) == Some(bytes.len() - HEADER_BYTES - 3)
}

/// One direction of a connection. Of a payload that takes several packets it gives the first.
#[derive(Default)]
struct Packets {
    frames: Frames,
    is_continued: bool,
}

impl Packets {
    fn next<'a>(&mut self, input: &mut Cursor<'a>) -> Result<Option<Frame<'a>>, Unreadable> {
        while let Some(frame) = self.frames.next(input, PACKETS)? {
            let goes_on = payload_length(&frame.bytes) == Some(LONGEST_PAYLOAD);
            if !std::mem::replace(&mut self.is_continued, goes_on) {
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }
}

struct Command {
    kind: u8,
    body: Vec<u8>,
    origin: Origin,
    is_cut: bool,
}

/// As much of a prepared statement as has been seen.
#[derive(Clone, Default)]
struct Prepared {
    statement: Option<Arc<Statement>>,
    parameter_count: Option<usize>,
    /// A client may leave them out after the first execution.
    types: Vec<Type>,
}

impl Weight for Prepared {
    fn weight(&self) -> usize {
        self.statement.as_deref().map_or(0, Statement::weight) + size_of_val(&*self.types)
    }
}

/// The command whose reply is arriving.
struct Running {
    command: Command,
    /// Those of a query that have no result yet.
    statements: VecDeque<Statement>,
    weight: usize,
    reply: Reply,
}

#[derive(Default)]
struct Mysql {
    from_client: Packets,
    from_server: Packets,
    waiting: BoundedQueue<Command, MAX_WAITING>,
    waiting_bytes: usize,
    running: Option<Running>,
    prepared: Statements<u32, Prepared>,
    last_prepared: u32,
    /// The server's next bytes may end a reply whose command was not seen.
    may_be_busy: bool,
}

impl Running {
    fn new(command: Command) -> Self {
        let statements = match command.kind {
            QUERY => sql::parse(
                fields::without_attributes(&command.body),
                Dialect::Mysql,
                command.is_cut,
            ),
            _ => Vec::new(),
        };
        let reply = Reply::new(match command.kind {
            QUERY => Expected::TextRows,
            EXECUTE => Expected::BinaryRows,
            PREPARE => Expected::Statement,
            CHANGE_USER => Expected::Login,
            _ => Expected::Status,
        });
        let weight = command.body.len() + statements.iter().map(Statement::weight).sum::<usize>();
        Self { command, statements: statements.into(), weight, reply }
    }
}

impl Mysql {
    fn on_command(&mut self, frame: &Frame, origin: Origin) -> Result<(), Unreadable> {
        let (sequence, mut payload) = (frame.bytes[3], Cursor(&frame.bytes[HEADER_BYTES..]));
        // The rest of a login, or a file that is being loaded.
        if sequence != 0 || self.running.as_ref().is_some_and(|it| it.reply.is_uploading()) {
            return Ok(());
        }
        let kind = payload.byte().ok_or(Unreadable::Malformed)?;
        let body = match kind {
            QUERY | PREPARE | EXECUTE | INIT_DB => payload.0.to_vec(),
            PING | CHANGE_USER | RESET_STATEMENT | SET_OPTION | RESET_CONNECTION => Vec::new(),
            CLOSE_STATEMENT if self.running.is_none() && self.waiting.is_empty() => {
                self.prepared.remove(payload.little_endian(4).ok_or(Unreadable::Malformed)? as u32);
                return Ok(());
            }
            QUIT | SEND_LONG_DATA | CLOSE_STATEMENT => return Ok(()),
            _ => return Err(Unreadable::Malformed),
        };
        self.waiting_bytes += body.len() + OVERHEAD_BYTES;
        let has_room = self.waiting.try_push(Command { kind, body, origin, is_cut: frame.is_cut });
        if has_room { Ok(()) } else { Err(Unreadable::TooMuch) }
    }

    fn start_next(&mut self) -> Option<Running> {
        let command = self.waiting.remove(0)?;
        self.waiting_bytes -= command.body.len() + OVERHEAD_BYTES;
        Some(Running::new(command))
    }

    fn on_packet(&mut self, frame: &Frame, out: &mut Outlet) -> Result<(), Unreadable> {
        let (sequence, payload) = (frame.bytes[3], &frame.bytes[HEADER_BYTES..]);
        let mut running = match self.running.take() {
            Some(running) => running,
            None if sequence != 1 && reply::is_end_marker(payload) => return Ok(()),
            // A server says why before it closes an idle connection.
            None if self.waiting.is_empty() && reply::is_error(payload) => return Ok(()),
            // Each packet of a long command has a number too.
            None if sequence != 1 && self.waiting.front().is_some_and(|next| !next.is_cut) => {
                return Err(Unreadable::OutOfStep);
            }
            None => self.start_next().ok_or(Unreadable::OutOfStep)?,
        };
        let ending = running.reply.read(payload, frame.is_cut).ok_or(Unreadable::Malformed)?;
        self.may_be_busy = false;
        match ending {
            Ending::NotYet => {}
            Ending::Prepared { id, parameter_count } => {
                let Command { body, is_cut, .. } = &running.command;
                let statement = sql::parse(body, Dialect::Mysql, *is_cut).pop().map(Arc::new);
                let parameter_count = Some(parameter_count);
                self.prepared
                    .insert(id, Prepared { statement, parameter_count, types: Vec::new() });
                self.last_prepared = id;
                return Ok(());
            }
            Ending::Result { has_more: true, has_rows, .. } => {
                // A procedure gives any number of results with rows, and then one without.
                let is_in_procedure =
                    has_rows && running.statements.front().is_some_and(|it| it.is_procedure_call);
                if running.statements.len() > 1 && !is_in_procedure {
                    self.send(&mut running, false, out);
                }
            }
            Ending::Result { failed, .. } => {
                self.send(&mut running, failed, out);
                return Ok(());
            }
        }
        self.running = Some(running);
        Ok(())
    }

    /// Puts out the call of the statement that has just ended.
    fn send(&mut self, running: &mut Running, failed: bool, out: &mut Outlet) {
        let Running { command, statements, reply, .. } = running;
        let plain = |shape: &str, effect, slots| {
            let (origin, statement) = (command.origin, hash_of(shape));
            Some(Asked { origin, shape: shape.into(), statement, effect, slots })
        };
        let asked = match command.kind {
            QUERY => statements.pop_front().map(|statement| statement.bind(&[], command.origin)),
            EXECUTE => self.execution(command, reply),
            INIT_DB => {
                let mut slots = Slots::default();
                slots.add(SlotKind::Setting, "database", text(&command.body));
                plain("USE", Effect::Set, slots)
            }
            CHANGE_USER | RESET_CONNECTION => {
                self.prepared = Statements::default();
                plain("RESET CONNECTION", Effect::Reset(None), Slots::default())
            }
            _ => None,
        };
        let cells = std::mem::take(&mut reply.cells);
        if let Some(asked) = asked {
            out.send(asked, Answered { at_ns: out.now.at_ns, cells, failed });
        }
    }

    fn execution(&mut self, command: &Command, reply: &Reply) -> Option<Asked> {
        let mut body = Cursor(&command.body);
        let id = body.little_endian(4)? as u32;
        let id = if id == LAST_STATEMENT { self.last_prepared } else { id };
        let _flags_and_runs = body.take(5)?;
        let mut prepared = self.prepared.remove(id).unwrap_or_default();
        let found = Parameters::of(body, prepared.parameter_count, &prepared.types, command.is_cut);
        let is_cut = command.is_cut || found.is_none();
        let Parameters { types, values } = found.unwrap_or_default();
        let mut asked = match &prepared.statement {
            Some(statement) => statement.bind(&values, command.origin),
            None => {
                // Each connection numbers its own statements, so the id alone would mix them up.
                let id = hash_of((id, values.len(), reply.column_names().collect::<Vec<_>>()));
                let verb = if reply.has_columns() { "select" } else { "execute" };
                let statement = Statement::unknown(id, verb, reply.table(), values.len());
                let effect = if reply.has_columns() { Effect::Read } else { Effect::Write };
                Asked { effect, ..statement.bind(&values, command.origin) }
            }
        };
        asked.slots.is_cut |= is_cut;
        if !is_cut {
            (prepared.parameter_count, prepared.types) = (Some(values.len()), types);
        }
        self.prepared.insert(id, prepared);
        Some(asked)
    }
}

impl Reader for Mysql {
    fn client_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable> {
        if self.from_client.frames.buffered() == 0 && is_compressed(bytes) {
            return Err(Unreadable::Compressed);
        }
        let mut input = Cursor(bytes);
        while let Some(frame) = self.from_client.next(&mut input)? {
            self.on_command(&frame, out.now)?;
        }
        Ok(())
    }

    fn server_sent(&mut self, bytes: &[u8], out: &mut Outlet) -> Result<(), Unreadable> {
        let mut input = Cursor(bytes);
        while let Some(frame) = self.from_server.next(&mut input)? {
            let result = self.on_packet(&frame, out);
            result.map_err(|why| if self.may_be_busy { Unreadable::FalseStart } else { why })?;
        }
        Ok(())
    }

    fn restart(&mut self, join: Join) {
        let prepared = std::mem::take(&mut self.prepared);
        *self = Self { prepared, may_be_busy: join == Join::MaybeBusy, ..Self::default() };
    }

    fn close(&mut self, out: &mut Outlet) -> Result<(), Unreadable> {
        while let Some(mut running) = self.running.take().or_else(|| self.start_next()) {
            self.send(&mut running, true, out);
        }
        self.from_server.frames.finish()
    }

    fn buffered(&self) -> usize {
        let frames = self.from_client.frames.buffered() + self.from_server.frames.buffered();
        let running = self.running.as_ref().map_or(0, |it| it.weight + it.reply.weight());
        frames + self.waiting_bytes + running + self.prepared.buffered()
    }
}
