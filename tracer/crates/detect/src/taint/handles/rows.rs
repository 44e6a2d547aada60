//! Follows the numbers of rows that are kept where no poll sees them, as in a database.
//!
//! Small numbers are everywhere, and counting rows up is no fault. So a number counts as another user's
//! handle only if it brings back the very data that the row was made with.

use super::candidates::{Candidate, is_handle_name};
use crate::{
    taint::{
        calls::Call,
        leaves::{Leaf, words},
        values::{Value, Values},
        waits::SECOND,
    },
    wire::databases::{DatabaseCall, Effect, Slot, SlotKind},
};
use skillspy_event::{
    Nanos,
    bounded::{BoundedMap, BoundedQueue},
    facts::{Class, RequestRef},
    names::Name,
};
use std::sync::Arc;
use tracing::debug;

const MAX_NUMBERS: usize = 1 << 13;
/// Each table counts for itself, so one number may stand for this many rows.
const MAX_ROWS_PER_NUMBER: usize = 4;
/// A row that more users than this were shown is everyone's.
const MAX_READERS: usize = 16;
/// Each waits only briefly, and a few of them make the finding.
const MAX_WAITING: usize = 256;
/// Enough for the lookups of one number while an attempt waits.
const MAX_CHECKS: usize = 16;
/// The first calls on a connection that is older than the trace are read late, so an attempt waits for them.
const ATTEMPT_NS: Nanos = 2 * SECOND;
const MAX_CONNECTIONS: usize = 1024;
/// A request that makes a row answers with its number, and perhaps those of a few rows that it refers to.
const MAX_NUMBERS_PER_REPLY: usize = 4;
/// Room for a prefix such as `INV-`, and for any 64-bit number.
const MAX_PREFIX_BYTES: usize = 10;
const MAX_DIGITS: usize = 20;
/// A lookup that also compares these asks nothing about its caller.
const NEUTRAL_FILTERS: [&str; 8] =
    ["deleted", "archived", "active", "status", "state", "limit", "offset", "version"];
/// Fields with these words and no other may hold the number of any table's row.
const GENERIC_NAMES: [&str; 4] = ["id", "number", "text", ""];

struct Row {
    /// The request that made it, at its reply.
    made: RequestRef,
    /// The field that its number came in.
    field: Box<str>,
    /// The other users whom the server has told the number.
    shown_to: BoundedQueue<Arc<str>, MAX_READERS>,
    /// A call with its number has succeeded and not returned its data, as a deletion would.
    may_be_gone: bool,
}

#[derive(Default)]
struct Number {
    rows: BoundedQueue<Row, MAX_ROWS_PER_NUMBER>,
    /// When the server passed it to something that may decide by who asks.
    checks_ns: BoundedQueue<Nanos, MAX_CHECKS>,
}

/// A user has come with the number of another's row, and had not been told it.
pub struct Attempt {
    pub made: RequestRef,
    pub field: Box<str>,
    /// The reply had the row's data. Otherwise it was a refusal.
    pub has_opened: bool,
    /// The request that came with the number, at its reply.
    pub by: RequestRef,
    pub began_ns: Nanos,
    number: Box<str>,
}

/// The rows that were made during the trace, by number.
#[derive(Default)]
pub struct Rows {
    by_number: BoundedMap<Box<str>, Number, MAX_NUMBERS>,
    /// The connections on which a tenant, a user or a role has been set, as for row-level security.
    scoped_connections: BoundedMap<u64, (), MAX_CONNECTIONS>,
    waiting: BoundedQueue<Attempt, MAX_WAITING>,
}

/// Such as `17` or `INV-2041`.
fn is_row_number(text: &str) -> bool {
    let prefix = text.trim_end_matches(|letter: char| letter.is_ascii_digit());
    (1..=MAX_DIGITS).contains(&(text.len() - prefix.len()))
        && prefix.len() <= MAX_PREFIX_BYTES
        && prefix.bytes().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(&byte))
}

/// Whether two fields may be about one table. `draftId` and `orderId` are not.
fn may_be_alike(one: &str, other: &str) -> bool {
    let letters = |name: &str| name.replace(['_', '-'], "").to_ascii_lowercase();
    let is_specific =
        |name: &str| is_handle_name(name) && !GENERIC_NAMES.contains(&&*letters(name));
    !is_specific(one)
        || !is_specific(other)
        || letters(one).trim_end_matches('s') == letters(other).trim_end_matches('s')
}

impl Rows {
    /// Takes a call that has been answered, which `end` refers to.
    pub fn on_answer(
        &mut self,
        call: &Call,
        end: &RequestRef,
        reply: &[Leaf],
        candidates: &[Candidate],
        values: &Values,
    ) {
        if !call.is_named() || call.is_protocol {
            return;
        }
        self.judge_arguments(call, end, reply, values);
        if call.accepted {
            self.note_shown(call, reply);
            self.note_made(call, end, candidates);
        }
    }

    /// The next attempt that has waited long enough, unless its row was looked up under a scope.
    pub fn next_due(&mut self, now_ns: Nanos) -> Option<Attempt> {
        let is_due = |attempt: &mut Attempt| attempt.by.at_ns + ATTEMPT_NS <= now_ns;
        while let Some(attempt) = self.waiting.pop_front_if(is_due) {
            let number = self.by_number.get(&attempt.number);
            let mut checks_ns = number.into_iter().flat_map(|number| number.checks_ns.iter());
            let span = attempt.began_ns..=attempt.by.at_ns;
            if !attempt.has_opened || !checks_ns.any(|at_ns| span.contains(at_ns)) {
                return Some(attempt);
            }
            debug!(request = attempt.by.request, "a row is not reported: its lookup had a scope");
        }
        None
    }

    /// Another service gets the number, and with it the decision on who may see the row.
    pub fn on_upstream_call(&mut self, target: &str, at_ns: Nanos) {
        for word in words(target) {
            self.note_checked(word, at_ns);
        }
    }

    pub fn on_database_call(&mut self, call: &DatabaseCall) {
        let is_scope = |slot: &Slot| {
            let name = Name::of(&slot.name);
            slot.kind == SlotKind::Setting && (name.is_identity() || name.has(&["role", "claims"]))
        };
        if matches!(call.effect, Effect::Set | Effect::SetLocal) && call.slots.iter().any(is_scope)
        {
            self.scoped_connections.insert(call.connection, ());
        }
        let filters = || {
            let selects = |slot: &&Slot| slot.kind == SlotKind::Filter;
            call.slots
                .iter()
                .filter(selects)
                .filter(|slot| !Name::of(&slot.name).has(&NEUTRAL_FILTERS))
        };
        if filters().count() > 1 || self.scoped_connections.contains_key(&call.connection) {
            for slot in filters() {
                self.note_checked(&slot.value, call.start_ns);
            }
        }
    }

    fn note_checked(&mut self, text: &str, at_ns: Nanos) {
        if let Some(number) = self.by_number.get_mut(text) {
            number.checks_ns.push(at_ns);
        }
    }

    fn judge_arguments(&mut self, call: &Call, end: &RequestRef, reply: &[Leaf], values: &Values) {
        let mut in_reply: Option<Vec<&Value>> = None;
        for argument in &call.arguments {
            let Some(number) = self.by_number.get_mut(argument.as_str()) else { continue };
            let in_reply = in_reply.get_or_insert_with(|| values.find(&Leaf::joined(reply)));
            for row in number.rows.iter_mut() {
                let has_opened = in_reply.iter().any(|value| {
                    value.class == Class::Sent
                        && value.is_foreign_to(call.user()) == (row.made.user != *call.user())
                        && [&value.first, &value.latest]
                            .iter()
                            .any(|by| by.request == row.made.request)
                });
                let is_stranger = row.made.user != *call.user()
                    && !row.shown_to.contains(call.user())
                    && !row.shown_to.is_full();
                let is_refused = !call.accepted && !row.may_be_gone;
                row.may_be_gone |= call.accepted && !has_opened;
                if is_stranger && (has_opened || is_refused) {
                    self.waiting.try_push(Attempt {
                        made: row.made.clone(),
                        field: row.field.clone(),
                        has_opened,
                        by: end.clone(),
                        began_ns: call.start.at_ns,
                        number: argument.as_str().into(),
                    });
                }
            }
        }
    }

    fn note_shown(&mut self, call: &Call, reply: &[Leaf]) {
        if self.by_number.is_empty() {
            return;
        }
        for leaf in reply {
            let field = leaf.name.as_deref().unwrap_or_default();
            // Counts and amounts are numbers too.
            if leaf.is_number
                && !is_handle_name(field)
                && !Name::of(field).has(&["ids", "number", "text"])
            {
                continue;
            }
            for word in words(&leaf.text).filter(|word| is_row_number(word)) {
                // Repeating a number that the user came with tells them nothing.
                let is_echo = || call.arguments.iter().any(|argument| argument == word);
                let Some(number) = self.by_number.get_mut(word).filter(|_| !is_echo()) else {
                    continue;
                };
                for row in number.rows.iter_mut().filter(|row| may_be_alike(&row.field, field)) {
                    row.shown_to.try_push_unique(call.user().clone());
                }
            }
        }
    }

    /// Any reply with a few numbers may have made their rows. If it has not, no data will point to it.
    fn note_made(&mut self, call: &Call, end: &RequestRef, candidates: &[Candidate]) {
        let is_new_number = |candidate: &&Candidate| {
            is_row_number(candidate.text)
                && !call.arguments.iter().any(|sent| sent == candidate.text)
        };
        let numbers = || candidates.iter().filter(is_new_number);
        if numbers().count() > MAX_NUMBERS_PER_REPLY {
            return;
        }
        for candidate in numbers() {
            let number = self.by_number.get_or_insert_with(candidate.text.into(), Number::default);
            let is_same_table =
                |row: &Row| row.made.tool == end.tool && *row.field == *candidate.name;
            if !number.rows.iter().any(is_same_table) {
                number.rows.try_push(Row {
                    made: end.clone(),
                    field: candidate.name.into(),
                    shown_to: BoundedQueue::default(),
                    may_be_gone: false,
                });
            }
        }
    }
}
