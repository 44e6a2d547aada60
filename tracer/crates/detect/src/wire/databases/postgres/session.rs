//! Makes calls of a batch and its answer, and keeps the statements and portals that outlive it.

use super::{Message, binary, client, server};
use crate::wire::databases::{
    Effect, Slot, SlotKind,
    cursor::Cursor,
    pairs::Weight,
    reader::{Answered, Asked, Origin, Outlet, Unreadable, hash_of},
    sql::{self, Dialect, Statement},
    statements::Statements,
    values::{Cells, OVERHEAD_BYTES, text},
};
use std::{collections::BTreeMap, sync::Arc};

const NULL_LENGTH: u32 = u32::MAX;
/// The status in `ReadyForQuery` outside of a transaction.
const IDLE: &[u8] = b"I";
/// What `Describe` and `Close` start with for a statement, and not a portal.
const OF_STATEMENT: u8 = b'S';

/// The hash of a statement's or a portal's name.
type Name = u64;

struct Column {
    name: Arc<str>,
    type_id: u32,
    is_binary: bool,
}

/// As much of a prepared statement as has been seen.
#[derive(Clone, Default)]
struct Prepared {
    statement: Option<Arc<Statement>>,
    parameter_types: Arc<[u32]>,
    columns: Arc<[Column]>,
}

impl Weight for Prepared {
    fn weight(&self) -> usize {
        let columns = self.columns.iter().map(|column| column.name.len() + OVERHEAD_BYTES);
        let statement = self.statement.as_deref().map_or(0, Statement::weight);
        statement + size_of_val(&*self.parameter_types) + columns.sum::<usize>()
    }
}

/// A statement with its parameters.
#[derive(Default)]
struct Portal {
    statement_name: Name,
    prepared: Prepared,
    parameters: Vec<Option<String>>,
    is_cut: bool,
    result_formats: Vec<u16>,
    /// The call so far, while a cursor fetches it in parts.
    suspended: Option<(Origin, Answered)>,
}

impl Weight for Portal {
    fn weight(&self) -> usize {
        let texts = self.parameters.iter().flatten().map(String::len).sum::<usize>();
        let lists = size_of_val(&*self.parameters) + size_of_val(&*self.result_formats);
        self.prepared.weight() + texts + lists
    }
}

#[derive(Default)]
pub struct Session {
    statements: Statements<Name, Prepared>,
    /// Those that were bound in one batch, to be executed in a later one.
    portals: Statements<Name, Portal>,
}

/// A batch's answer, read from the front.
struct Answer<'a> {
    messages: &'a [Message],
    /// The server has skipped the rest of the batch after an error, or the connection has closed.
    has_failed: bool,
    /// When the answer ended.
    end: Origin,
}

/// How one execution ended.
enum Ending {
    /// With the first word of its tag, such as `INSERT`.
    Complete(String),
    Suspended,
    Failed,
}

/// The calls of one batch.
#[derive(Default)]
struct Calls {
    /// With no `BEGIN`, a batch is a transaction of its own, which the calls' effects do not show. So
    /// its later calls get its local settings as slots.
    is_own_transaction: bool,
    local_settings: Vec<Slot>,
}

fn name(body: &mut Cursor) -> Option<Name> {
    body.until_zero().map(hash_of)
}

/// A list that starts with its count.
fn list<'a, T>(
    body: &mut Cursor<'a>,
    mut item: impl FnMut(&mut Cursor<'a>) -> Option<T>,
) -> Option<Vec<T>> {
    (0..body.u16_be()?).map(|_| item(body)).collect()
}

/// The values of a row or of a `Bind`, as far as the message has them.
fn values<'a>(body: &mut Cursor<'a>) -> impl Iterator<Item = Option<&'a [u8]>> {
    (0..body.u16_be().unwrap_or(0)).map_while(|_| match body.u32_be()? {
        NULL_LENGTH => Some(None),
        length => Some(Some(body.take_up_to(length as usize))),
    })
}

/// One format holds for all values.
fn is_binary(formats: &[u16], index: usize) -> Option<bool> {
    formats.get(if formats.len() == 1 { 0 } else { index }).map(|&format| format == 1)
}

fn columns(message: &Message) -> Option<Arc<[Column]>> {
    let column = |body: &mut Cursor| {
        let name = text(body.until_zero()?).into();
        let (_table_and_number, type_id, _sizes) = (body.take(6)?, body.u32_be()?, body.take(6)?);
        Some(Column { name, type_id, is_binary: body.u16_be()? == 1 })
    };
    list(&mut Cursor(&message.body), column).map(Arc::from)
}

fn add_row(row: &Message, columns: &[Column], formats: &[u16], cells: &mut Cells) {
    let no_name = Arc::default();
    for (index, value) in values(&mut Cursor(&row.body)).enumerate() {
        let (Some(value), column) = (value, columns.get(index)) else { continue };
        let value = match is_binary(formats, index).or(column.map(|column| column.is_binary)) {
            Some(true) => binary::decode(column.map_or(0, |column| column.type_id), value),
            _ => text(value),
        };
        cells.add(column.map_or(&no_name, |column| &column.name), value);
    }
}

impl<'a> Answer<'a> {
    /// Takes the next message if it is of this kind.
    fn take(&mut self, kind: u8) -> Option<&'a Message> {
        self.messages.first().filter(|next| next.kind == kind)?;
        self.messages.split_off_first()
    }

    fn take_columns(&mut self) -> Option<Arc<[Column]>> {
        self.take(server::NO_COLUMNS);
        columns(self.take(server::COLUMNS)?)
    }

    fn is_over(&self) -> bool {
        self.messages.first().is_some_and(|next| next.kind == server::READY)
    }

    /// Takes the rows of one execution, and the message that ends them.
    fn take_result(&mut self, columns: &[Column], formats: &[u16], into: &mut Answered) -> Ending {
        into.at_ns = self.end.at_ns;
        while !self.is_over()
            && let Some(message) = self.messages.split_off_first()
        {
            into.at_ns = message.origin.at_ns;
            into.cells.is_cut |= message.is_cut;
            match message.kind {
                server::ROW => add_row(message, columns, formats, &mut into.cells),
                server::COPIED_ROW => into.cells.add(&Arc::default(), text(&message.body)),
                server::COMPLETE | server::EMPTY => {
                    let verb = message.body.split(|byte| !byte.is_ascii_alphabetic()).next();
                    return Ending::Complete(text(verb.unwrap_or_default()));
                }
                server::SUSPENDED => return Ending::Suspended,
                server::ERROR => break,
                _ => {}
            }
        }
        (self.has_failed, into.failed) = (true, true);
        Ending::Failed
    }
}

impl Calls {
    fn send(&mut self, mut asked: Asked, answered: Answered, out: &mut Outlet) {
        match asked.effect {
            Effect::Begin | Effect::End => {
                self.is_own_transaction = asked.effect == Effect::End && self.is_own_transaction;
                self.local_settings.clear();
            }
            Effect::SetLocal if self.is_own_transaction => {
                for slot in asked.slots.items.iter().filter(|slot| slot.kind == SlotKind::Setting) {
                    self.local_settings.retain(|earlier| earlier.name != slot.name);
                    self.local_settings.push(slot.clone());
                }
                self.local_settings.truncate(sql::MAX_SETTINGS);
            }
            Effect::Read | Effect::Write => {
                for Slot { kind, name, value } in &self.local_settings {
                    asked.slots.add(*kind, name.clone(), value);
                }
            }
            _ => {}
        }
        out.send(asked, answered);
    }
}

impl Portal {
    fn asked(&self, verb: &str, origin: Origin) -> Asked {
        let mut asked = match &self.prepared.statement {
            Some(statement) => statement.bind(&self.parameters, origin),
            None => Statement::unknown(self.statement_name, verb, None, self.parameters.len())
                .bind(&self.parameters, origin),
        };
        asked.slots.is_cut |= self.is_cut;
        asked
    }

    /// Ends the call of a cursor that was not read to its end.
    fn finish(&mut self, calls: &mut Calls, out: &mut Outlet) {
        if let Some((origin, answered)) = self.suspended.take() {
            calls.send(self.asked("select", origin), answered, out);
        }
    }
}

/// One batch, while it is read.
struct Exchange<'a, 'b> {
    session: &'a mut Session,
    answer: Answer<'a>,
    calls: Calls,
    portals: BTreeMap<Name, Portal>,
    out: &'a mut Outlet<'b>,
}

impl Session {
    pub fn buffered(&self) -> usize {
        self.statements.buffered() + self.portals.buffered()
    }

    /// The unnamed statement and the portals may have been replaced while bytes were missed.
    pub fn forget_short_lived(&mut self) {
        self.statements.remove(hash_of(&b""[..]));
        self.portals = Statements::default();
    }

    pub fn read(
        &mut self,
        request: &[Message],
        reply: &[Message],
        out: &mut Outlet,
    ) -> Result<(), Unreadable> {
        let ready = reply.last().filter(|last| last.kind == server::READY);
        let is_idle = ready.is_none_or(|ready| ready.body == IDLE);
        let end = ready.map_or(out.now, |ready| ready.origin);
        let mut exchange = Exchange {
            session: self,
            answer: Answer { messages: reply, has_failed: false, end },
            calls: Calls { is_own_transaction: is_idle, ..Calls::default() },
            portals: BTreeMap::new(),
            out,
        };
        for message in request {
            if !exchange.answer.has_failed && exchange.step(message).is_none() && !message.is_cut {
                return Err(Unreadable::Malformed);
            }
        }
        let Exchange { portals, mut calls, .. } = exchange;
        for (name, mut portal) in portals {
            portal.finish(&mut calls, out);
            if !is_idle {
                self.portals.insert(name, portal);
            }
        }
        if is_idle {
            self.portals = Statements::default();
        }
        Ok(())
    }
}

impl Exchange<'_, '_> {
    /// Gives `None` for a message that is malformed.
    fn step(&mut self, message: &Message) -> Option<()> {
        let mut body = Cursor(&message.body);
        match message.kind {
            client::QUERY => self.query(message),
            client::PARSE => self.parse(body, message.is_cut)?,
            client::BIND => self.bind(body, message.is_cut)?,
            client::DESCRIBE if body.byte()? == OF_STATEMENT => {
                self.describe_statement(name(&mut body)?)
            }
            client::DESCRIBE => {
                if let Some(columns) = self.answer.take_columns() {
                    self.portal(name(&mut body)?).prepared.columns = columns;
                }
            }
            client::EXECUTE => self.execute(name(&mut body)?, message.origin),
            client::CLOSE if body.byte()? == OF_STATEMENT => {
                self.session.statements.remove(name(&mut body)?);
            }
            _ => {}
        }
        Some(())
    }

    fn query(&mut self, message: &Message) {
        let sql = message.body.strip_suffix(&[0]).unwrap_or(&message.body);
        for statement in sql::parse(sql, Dialect::Postgres, message.is_cut) {
            if self.answer.has_failed || self.answer.is_over() {
                break;
            }
            let columns = self.answer.take_columns().unwrap_or_default();
            let mut answered = Answered::at(0);
            self.answer.take_result(&columns, &[], &mut answered);
            if statement.resets_everything() && !answered.failed {
                self.session.statements = Statements::default();
            }
            self.calls.send(statement.bind(&[], message.origin), answered, self.out);
        }
    }

    fn parse(&mut self, mut body: Cursor, is_cut: bool) -> Option<()> {
        let name = name(&mut body)?;
        let sql = if is_cut { body.take_up_to(usize::MAX) } else { body.until_zero()? };
        let statement = sql::parse(sql, Dialect::Postgres, is_cut).into_iter().next().map(Arc::new);
        let parameter_types = list(&mut body, Cursor::u32_be).unwrap_or_default().into();
        let prepared = Prepared { statement, parameter_types, columns: Arc::default() };
        self.session.statements.insert(name, prepared);
        self.answer.take(server::PARSED);
        Some(())
    }

    fn bind(&mut self, mut body: Cursor, is_cut: bool) -> Option<()> {
        let (portal_name, statement_name) = (name(&mut body)?, name(&mut body)?);
        let prepared = self.session.statements.get(statement_name).cloned().unwrap_or_default();
        let formats = list(&mut body, Cursor::u16_be)?;
        let decode = |(index, value): (usize, Option<&[u8]>)| {
            let type_id = prepared.parameter_types.get(index).copied().unwrap_or(0);
            let is_binary = is_binary(&formats, index) == Some(true);
            value.map(|value| if is_binary { binary::decode(type_id, value) } else { text(value) })
        };
        let parameters = values(&mut body).enumerate().map(decode).collect();
        let result_formats = list(&mut body, Cursor::u16_be).or(is_cut.then(Vec::new))?;
        let portal = Portal {
            statement_name,
            prepared,
            parameters,
            is_cut,
            result_formats,
            suspended: None,
        };
        if let Some(mut replaced) = self.portals.insert(portal_name, portal) {
            replaced.finish(&mut self.calls, self.out);
        }
        self.answer.take(server::BOUND);
        Some(())
    }

    fn describe_statement(&mut self, name: Name) {
        let Some(parameters) = self.answer.take(server::PARAMETERS) else { return };
        let mut prepared = self.session.statements.remove(name).unwrap_or_default();
        let types = list(&mut Cursor(&parameters.body), Cursor::u32_be);
        prepared.parameter_types = types.unwrap_or_default().into();
        prepared.columns = self.answer.take_columns().unwrap_or_default();
        self.session.statements.insert(name, prepared);
    }

    fn portal(&mut self, name: Name) -> &mut Portal {
        let earlier = &mut self.session.portals;
        self.portals.entry(name).or_insert_with(|| earlier.remove(name).unwrap_or_default())
    }

    fn execute(&mut self, name: Name, origin: Origin) {
        let mut portal = std::mem::take(self.portal(name));
        let (origin, mut answered) = portal.suspended.take().unwrap_or((origin, Answered::at(0)));
        let Portal { prepared, result_formats, .. } = &portal;
        let verb = match self.answer.take_result(&prepared.columns, result_formats, &mut answered) {
            Ending::Complete(verb) => verb,
            Ending::Failed => String::new(),
            Ending::Suspended => {
                portal.suspended = Some((origin, answered));
                self.portals.insert(name, portal);
                return;
            }
        };
        self.portals.remove(&name);
        self.calls.send(portal.asked(&verb, origin), answered, self.out);
    }
}
