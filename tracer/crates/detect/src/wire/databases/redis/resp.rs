//! Parses RESP2 and RESP3 as their bytes arrive, and keeps only the start of a large value.

use crate::wire::databases::{
    cursor::Cursor,
    pairs::Weight,
    reader::Unreadable,
    values::{MAX_BYTES, MAX_VALUES, OVERHEAD_BYTES},
};

/// The deepest replies, of streams and of searches, have about six levels.
const MAX_DEPTH: usize = 32;
/// Of a line, which is a length, a number, a status or an error.
const MAX_LINE_BYTES: usize = 64 << 10;
/// The server allows no longer string, and no list could be longer.
const MAX_LENGTH: usize = 512 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    /// Such as `OK`.
    Status,
    Error,
    /// Or a boolean.
    Number,
    String,
    Null,
    /// Or a set.
    List,
    Map,
    Push,
}

pub struct Node {
    pub kind: Type,
    /// How many lists or maps it is in.
    pub depth: usize,
    /// For a list or a map, how many nodes are directly in it.
    pub length: usize,
    pub text: Vec<u8>,
}

/// A whole command or reply: its nodes, each before those inside it. It has at least one.
#[derive(Default)]
pub struct Value {
    pub nodes: Vec<Node>,
    bytes: usize,
    pub is_cut: bool,
}

impl Value {
    pub fn kind(&self) -> Type {
        self.nodes[0].kind
    }

    /// The text of a node, or nothing. In a flat list, the first item has index 1.
    pub fn text(&self, index: usize) -> &[u8] {
        self.nodes.get(index).map_or(&[], |node| &node.text)
    }
}

impl Weight for Value {
    fn weight(&self) -> usize {
        self.bytes + self.nodes.len() * OVERHEAD_BYTES
    }
}

/// A list or a map that has not ended.
struct Open {
    items_left: usize,
    /// Attributes stand before a value, and are no part of it.
    is_attribute: bool,
}

/// A string that has not ended.
struct Bulk {
    /// A verbatim string starts with its format.
    prefix_left: usize,
    text_left: usize,
    ending_left: &'static [u8],
    is_kept: bool,
}

/// One direction of a connection.
#[derive(Default)]
pub struct Parser {
    value: Value,
    line: Vec<u8>,
    bulk: Option<Bulk>,
    open: Vec<Open>,
}

impl Parser {
    pub fn buffered(&self) -> usize {
        self.value.weight() + self.line.len()
    }

    /// Fails if the stream has ended inside a value.
    pub fn finish(&self) -> Result<(), Unreadable> {
        if self.buffered() == 0 { Ok(()) } else { Err(Unreadable::Malformed) }
    }

    /// Takes bytes until a value is whole.
    pub fn next(&mut self, input: &mut Cursor) -> Result<Option<Value>, Unreadable> {
        while !input.is_empty() {
            let has_ended =
                if self.bulk.is_some() { self.read_bulk(input) } else { self.read_line(input) };
            if has_ended.ok_or(Unreadable::Malformed)? && self.end_item() {
                return Ok(Some(std::mem::take(&mut self.value)));
            }
        }
        Ok(None)
    }

    /// Returns whether an item has ended, as the next two do.
    fn read_bulk(&mut self, input: &mut Cursor) -> Option<bool> {
        let bulk = self.bulk.as_mut()?;
        bulk.prefix_left -= input.take_up_to(bulk.prefix_left).len();
        let text = input.take_up_to(bulk.text_left);
        bulk.text_left -= text.len();
        if let Some(node) = self.value.nodes.last_mut().filter(|_| bulk.is_kept) {
            let kept = Cursor(text).take_up_to(MAX_BYTES.saturating_sub(self.value.bytes));
            node.text.extend(kept);
            self.value.bytes += kept.len();
            self.value.is_cut |= kept.len() < text.len();
        }
        bulk.ending_left =
            bulk.ending_left.strip_prefix(input.take_up_to(bulk.ending_left.len()))?;
        Some(self.bulk.take_if(|bulk| bulk.ending_left.is_empty()).is_some())
    }

    fn read_line(&mut self, input: &mut Cursor) -> Option<bool> {
        let end = memchr::memchr(b'\n', input.0);
        self.line.extend(input.take_up_to(end.map_or(usize::MAX, |end| end + 1)));
        if self.line.len() > MAX_LINE_BYTES || !b"+-:,(#_$=!*~>%|".contains(&self.line[0]) {
            return None;
        }
        if end.is_none() {
            return Some(false);
        }
        let mut line = std::mem::take(&mut self.line);
        let has_ended = self.start_item(line[0], line[1..].strip_suffix(b"\r\n")?);
        line.clear();
        self.line = line;
        has_ended
    }

    fn start_item(&mut self, marker: u8, rest: &[u8]) -> Option<bool> {
        let kind = match (marker, rest) {
            (b'_', b"") | (b'$' | b'*', b"-1") => Type::Null,
            (b'+', _) => Type::Status,
            (b'-' | b'!', _) => Type::Error,
            (b':' | b',' | b'(' | b'#', _) => Type::Number,
            (b'$' | b'=', _) => Type::String,
            (b'*' | b'~', _) => Type::List,
            (b'%' | b'|', _) => Type::Map,
            (b'>', _) => Type::Push,
            _ => return None,
        };
        if matches!(kind, Type::Null | Type::Status | Type::Number) || marker == b'-' {
            self.add(kind, 0, if kind == Type::Null { &[] } else { rest });
            return Some(true);
        }
        let length =
            str::from_utf8(rest).ok()?.parse().ok().filter(|&n: &usize| n <= MAX_LENGTH)?;
        if matches!(kind, Type::String | Type::Error) {
            let prefix_left = if marker == b'=' { "txt:".len() } else { 0 };
            let (text_left, is_kept) = (length.checked_sub(prefix_left)?, self.add(kind, 0, &[]));
            self.bulk = Some(Bulk { prefix_left, text_left, ending_left: b"\r\n", is_kept });
            return Some(false);
        }
        let (items_left, is_attribute) =
            (if kind == Type::Map { 2 * length } else { length }, marker == b'|');
        if !is_attribute {
            self.add(kind, items_left, &[]);
        }
        if items_left > 0 {
            self.open.push(Open { items_left, is_attribute });
        }
        (self.open.len() <= MAX_DEPTH).then_some(items_left == 0 && !is_attribute)
    }

    /// Returns whether the node is kept.
    fn add(&mut self, kind: Type, length: usize, text: &[u8]) -> bool {
        if self.open.iter().any(|open| open.is_attribute) {
            return false;
        }
        self.value.is_cut |= self.value.nodes.len() >= MAX_VALUES || self.value.bytes >= MAX_BYTES;
        if !self.value.is_cut {
            self.value.bytes += text.len();
            self.value.nodes.push(Node { kind, depth: self.open.len(), length, text: text.into() });
        }
        !self.value.is_cut
    }

    /// Returns whether that has ended the whole value.
    fn end_item(&mut self) -> bool {
        while let Some(open) = self.open.last_mut() {
            open.items_left -= 1;
            if open.items_left > 0 || self.open.pop().is_some_and(|ended| ended.is_attribute) {
                return false;
            }
        }
        true
    }
}
