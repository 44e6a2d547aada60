//! Follows the packets of the reply to one command.

use super::fields::{self, Type};
use crate::wire::databases::{
    cursor::Cursor,
    values::{Cells, OVERHEAD_BYTES, text, text_or_hex},
};
use std::sync::Arc;

/// The server allows no more in a table.
const MAX_COLUMNS: u64 = 4096;
/// The server allows no longer alias.
const MAX_NAME_BYTES: usize = 256;

/// The first bytes of packets.
const OK: u8 = 0x00;
const UPLOAD: u8 = 0xfb;
const END: u8 = 0xfe;
const ERROR: u8 = 0xff;
/// In a row of text.
const NULL: u8 = 0xfb;
/// MariaDB reports progress as an error with this number.
const PROGRESS: [u8; 3] = [ERROR, 0xff, 0xff];
/// A flag of the server's status.
const MORE_RESULTS: u64 = 0x08;
/// A flag of a column.
const UNSIGNED: u64 = 0x20;

/// What a command is answered with, unless it fails.
#[derive(Clone, Copy, PartialEq)]
pub enum Expected {
    TextRows,
    BinaryRows,
    Statement,
    /// Any number of challenges, and a status.
    Login,
    Status,
}

/// What a packet has ended.
#[derive(Clone, Copy)]
pub enum Ending {
    NotYet,
    Prepared { id: u32, parameter_count: usize },
    Result { failed: bool, has_rows: bool, has_more: bool },
}

#[derive(Clone, Copy)]
enum State {
    BeforeResult,
    /// The client sends a file, and a status follows.
    Uploading,
    /// Of a prepared statement's parameters and columns, which nothing needs.
    Definitions {
        left: u64,
        ending: Ending,
    },
    Columns {
        left: u64,
    },
    /// An end marker may stand between the columns and the rows.
    Rows {
        is_first: bool,
    },
}

struct Column {
    name: Arc<str>,
    kind: Type,
}

pub struct Reply {
    expected: Expected,
    state: State,
    columns: Vec<Column>,
    /// That of the first column that has one.
    table: Option<String>,
    pub cells: Cells,
}

/// Newer clients ask for a longer packet in its place, and for none after a list of columns.
pub fn is_end_marker(payload: &[u8]) -> bool {
    matches!(payload, [END, _, _, _, _])
}

pub fn is_error(payload: &[u8]) -> bool {
    payload.first() == Some(&ERROR)
}

impl Reply {
    pub fn new(expected: Expected) -> Self {
        let state = State::BeforeResult;
        Self { expected, state, columns: Vec::new(), table: None, cells: Cells::default() }
    }

    pub fn weight(&self) -> usize {
        self.cells.weight() + self.columns.len() * (MAX_NAME_BYTES + OVERHEAD_BYTES)
    }

    pub fn is_uploading(&self) -> bool {
        matches!(self.state, State::Uploading)
    }

    pub fn has_columns(&self) -> bool {
        !self.columns.is_empty()
    }

    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| &*column.name)
    }

    pub fn table(&self) -> Option<&str> {
        self.table.as_deref()
    }

    /// Gives `None` for a packet that is malformed.
    pub fn read(&mut self, payload: &[u8], is_cut: bool) -> Option<Ending> {
        let first = *payload.first()?;
        match (self.state, first) {
            _ if payload.starts_with(&PROGRESS) => {}
            (_, ERROR) => {
                return Some(Ending::Result { failed: true, has_rows: false, has_more: false });
            }
            (State::BeforeResult | State::Uploading, _) => return self.start_result(payload),
            (State::Definitions { .. }, END) => {}
            (State::Definitions { left: 1, ending }, _) => return Some(ending),
            (State::Definitions { left, ending }, _) => {
                self.state = State::Definitions { left: left - 1, ending }
            }
            (State::Columns { left }, _) => {
                self.add_column(Cursor(payload))?;
                self.state = match left {
                    1 => State::Rows { is_first: true },
                    _ => State::Columns { left: left - 1 },
                };
            }
            (State::Rows { is_first: true }, _) if is_end_marker(payload) => {
                self.state = State::Rows { is_first: false }
            }
            // A row that starts with this byte has a value of over 16 MiB.
            (State::Rows { .. }, END) if !is_cut => return self.end_result(payload, true),
            (State::Rows { .. }, _) => {
                self.state = State::Rows { is_first: false };
                self.cells.is_cut |= is_cut || self.cells.is_full();
                if !self.cells.is_full() && self.add_row(Cursor(payload)).is_none() && !is_cut {
                    return None;
                }
            }
        }
        Some(Ending::NotYet)
    }

    fn start_result(&mut self, payload: &[u8]) -> Option<Ending> {
        let mut fields = Cursor(payload);
        match (self.expected, payload[0]) {
            (Expected::Statement, OK) => {
                let (_, id) = (fields.byte()?, fields.little_endian(4)? as u32);
                let (columns, parameters) = (fields.little_endian(2)?, fields.little_endian(2)?);
                let ending = Ending::Prepared { id, parameter_count: parameters as usize };
                if columns + parameters == 0 {
                    return Some(ending);
                }
                self.state = State::Definitions { left: columns + parameters, ending };
            }
            (_, OK) | (Expected::Status, END) => return self.end_result(payload, false),
            (Expected::Login, _) => {}
            (Expected::TextRows, UPLOAD) => self.state = State::Uploading,
            (Expected::TextRows | Expected::BinaryRows, _) => {
                let left = fields::length(&mut fields).filter(|n| (1..=MAX_COLUMNS).contains(n))?;
                // MariaDB can say here that it leaves the columns out.
                if !matches!(fields.0, [] | [1]) {
                    return None;
                }
                self.columns.clear();
                self.state = State::Columns { left };
            }
            _ => return None,
        }
        Some(Ending::NotYet)
    }

    fn end_result(&mut self, payload: &[u8], has_rows: bool) -> Option<Ending> {
        let mut fields = Cursor(&payload[1..]);
        if is_end_marker(payload) {
            let _warnings = fields.take(2)?;
        } else {
            let (_changed_rows, inserted_id) =
                (fields::length(&mut fields)?, fields::length(&mut fields)?);
            if inserted_id != 0 {
                self.cells.add(&"insertId".into(), inserted_id.to_string());
            }
        }
        self.state = State::BeforeResult;
        let has_more = fields.little_endian(2)? & MORE_RESULTS != 0;
        Some(Ending::Result { failed: false, has_rows, has_more })
    }

    fn add_column(&mut self, mut definition: Cursor) -> Option<()> {
        let mut string =
            || Some(Cursor(fields::string(&mut definition)?).take_up_to(MAX_NAME_BYTES));
        let [_catalog, _schema, _table_alias, table, name] =
            [string()?, string()?, string()?, string()?, string()?];
        // MariaDB may put more before the fixed fields, so those are counted from the end.
        let mut fixed = Cursor(definition.0.last_chunk::<6>()?);
        let (code, flags) = (fixed.byte()?, fixed.little_endian(2)?);
        let kind = Type { code, is_unsigned: flags & UNSIGNED != 0 };
        self.columns.push(Column { name: text(name).into(), kind });
        if self.table.is_none() && !table.is_empty() {
            self.table = Some(text(table));
        }
        Some(())
    }

    fn add_row(&mut self, mut row: Cursor) -> Option<()> {
        if self.expected == Expected::TextRows {
            for column in &self.columns {
                match row.0.strip_prefix(&[NULL]) {
                    Some(rest) => row = Cursor(rest),
                    None => self.cells.add(&column.name, text_or_hex(fields::string(&mut row)?)),
                }
            }
            return Some(());
        }
        // A row's flags for nulls start at their third bit.
        let (_, nulls) = (row.byte()?, row.take((self.columns.len() + 2).div_ceil(8))?);
        for (index, column) in self.columns.iter().enumerate() {
            if !fields::is_set(nulls, index + 2) {
                self.cells.add(&column.name, column.kind.read(&mut row)?);
            }
        }
        Some(())
    }
}
