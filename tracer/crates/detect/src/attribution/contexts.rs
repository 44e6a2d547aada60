//! Ties the kernel's owner tokens to requests.
//!
//! A token stands for a read or for a `JSON.parse`. A read's token belongs to the unit whose bytes
//! it holds. A parse's belongs to the unit whose text it has, or else to whoever called it.

use crate::wire::Unit;
use hashlink::LinkedHashMap;
use skillspy_abi::{PARSE_PREFIX_BYTES, owner};
use skillspy_event::Seq;
use std::collections::VecDeque;

const TOKENS: usize = 1 << 17;
const UNITS: usize = 1 << 16;
const MAX_UNPARSED: usize = 1 << 12;
const MAX_OPEN: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Context {
    Nobody,
    Unsure,
    Request(Seq),
    /// Not all of it is here, so it is not known yet whether it is a request.
    Arriving(Unit),
}

/// The most recent entries of a table whose keys count up.
struct Recent<T>(Vec<Option<(u64, T)>>);

impl<T: Copy> Recent<T> {
    fn get(&self, key: u64, capacity: usize) -> Option<T> {
        let (found, value) = (*self.0.get(key as usize % capacity)?)?;
        (found == key).then_some(value)
    }

    /// Returns what had to make room.
    fn set(&mut self, key: u64, value: T, capacity: usize) -> Option<T> {
        let index = key as usize % capacity;
        if index >= self.0.len() {
            self.0.resize(index + 1, None);
        }
        self.0[index].replace((key, value)).filter(|old| old.0 != key).map(|old| old.1)
    }
}

/// A message that the server has yet to parse.
struct Unparsed {
    unit: Unit,
    is_http: bool,
    /// In UTF-16 units, without and with the white space at its end.
    lengths: std::ops::RangeInclusive<usize>,
    start: Vec<u16>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Hold {
    /// The owner probes saw it arrive.
    Read,
    Parsed,
    /// A plain route, which may never parse anything. Its read holds no other request.
    Route,
}

pub struct Contexts {
    /// `Arriving` here only names the unit. `units` says what became of it.
    tokens: Recent<Context>,
    units: Recent<Context>,
    unparsed: VecDeque<Unparsed>,
    /// Requests without a reply whose work can be told from all other work.
    open: LinkedHashMap<Seq, Hold>,
}

impl Default for Contexts {
    fn default() -> Self {
        let (tokens, units) = (Recent(Vec::new()), Recent(Vec::new()));
        Self { tokens, units, unparsed: VecDeque::new(), open: LinkedHashMap::new() }
    }
}

impl Contexts {
    pub fn of(&self, token: u64) -> Context {
        self.by_now(self.subject(token))
    }

    /// What has become of an owner that was still arriving.
    pub fn by_now(&self, owner: Context) -> Context {
        match owner {
            Context::Arriving(unit) => self.units.get(unit, UNITS).unwrap_or(Context::Nobody),
            other => other,
        }
    }

    pub fn on_bytes(&mut self, token: u64, unit: Unit) {
        if self.units.get(unit, UNITS).is_none() {
            let evicted = self.units.set(unit, Context::Arriving(unit), UNITS);
            self.disown(evicted);
        }
        let shares_read = self
            .tokens
            .get(token / 2, TOKENS)
            .is_some_and(|known| known != Context::Arriving(unit));
        self.bind(token, if shares_read { Context::Unsure } else { Context::Arriving(unit) });
    }

    /// Comes after `on_arrived`.
    pub fn on_route(&mut self, token: u64, request: Seq) {
        if self.of(token) == Context::Request(request) && self.open.len() < MAX_OPEN {
            self.open.insert(request, Hold::Route);
        }
    }

    /// `request` is `None` unless the unit holds exactly one: a batch's members share one parse.
    pub fn on_arrived(&mut self, token: u64, unit: Unit, text: &str, request: Option<Seq>) {
        self.units.set(unit, request.map_or(Context::Nobody, Context::Request), UNITS);
        if token < owner::FIRST_TOKEN || text.is_empty() {
            return;
        }
        if self.unparsed.len() == MAX_UNPARSED {
            self.unparsed.pop_front();
        }
        let length = if text.is_ascii() { text.len() } else { text.encode_utf16().count() };
        self.unparsed.push_back(Unparsed {
            unit,
            is_http: token & owner::FROM_HTTP != 0,
            lengths: length - (text.len() - text.trim_ascii_end().len())..=length,
            start: text.encode_utf16().take(PARSE_PREFIX_BYTES).collect(),
        });
        if self.open.len() == MAX_OPEN {
            self.open.pop_front();
        }
        self.open.extend(request.map(|seq| (seq, Hold::Read)));
    }

    /// `length` and `start` are those of the argument of `JSON.parse`.
    pub fn on_parse(&mut self, token: u64, parent_token: u64, length: usize, start: &[u16]) {
        let parent = self.subject(parent_token);
        let fits = |(_, message): &(usize, &Unparsed)| {
            message.lengths.contains(&length) && message.start.starts_with(start)
        };
        let mut candidates = self.unparsed.iter().enumerate().filter(fits);
        let own = candidates
            .clone()
            .find(|(_, message)| message.is_http && parent == Context::Arriving(message.unit));
        // A request that parses its own body again must not take a twin's.
        let has_parsed = matches!(self.of(parent_token), Context::Request(seq) if self.open.get(&seq) == Some(&Hold::Parsed));
        let index = match (own, candidates.next(), candidates.next()) {
            (Some((index, _)), ..) => index,
            // Lines are parsed in the order in which they came.
            (_, Some((index, message)), _) if !message.is_http => index,
            (_, Some((index, _)), None) if !has_parsed && !start.is_empty() => index,
            (_, Some(_), _) if !has_parsed => return self.bind(token, Context::Unsure),
            _ => return self.bind(token, parent),
        };
        let Some(Unparsed { unit, .. }) = self.unparsed.remove(index) else { return };
        self.bind(token, Context::Arriving(unit));
        if let Some(Context::Request(seq)) = self.units.get(unit, UNITS)
            && let Some(hold) = self.open.get_mut(&seq)
        {
            *hold = Hold::Parsed;
        }
    }

    /// Says whether all of the request's work could be told from other work.
    pub fn on_answered(&mut self, request: Seq, refused: bool) -> bool {
        let hold = self.open.remove(&request);
        if matches!(hold, Some(Hold::Read | Hold::Route)) {
            let units = &self.units;
            self.unparsed.retain(|message| {
                units.get(message.unit, UNITS) != Some(Context::Request(request))
            });
        }
        matches!(hold, Some(Hold::Parsed | Hold::Route)) || (refused && hold.is_some())
    }

    /// Some of this owner's work may go unseen.
    fn disown(&mut self, owner: Option<Context>) {
        if let Some(Context::Request(seq)) = owner {
            self.open.remove(&seq);
        }
    }

    /// Parses may have been missed, so a message that still waits for one could take another's.
    pub fn forget_unparsed(&mut self) {
        self.unparsed.clear();
    }

    fn subject(&self, token: u64) -> Context {
        match token {
            owner::UNSURE => Context::Unsure,
            _ if token < owner::FIRST_TOKEN => Context::Nobody,
            _ => self.tokens.get(token / 2, TOKENS).unwrap_or(Context::Nobody),
        }
    }

    fn bind(&mut self, token: u64, subject: Context) {
        if token >= owner::FIRST_TOKEN
            && let Some(Context::Arriving(unit)) = self.tokens.set(token / 2, subject, TOKENS)
        {
            self.disown(self.units.get(unit, UNITS));
        }
    }
}
