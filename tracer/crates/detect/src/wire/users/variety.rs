//! How each field's values vary: whether they change with every request, or tell callers apart.

use rustc_hash::FxBuildHasher;
use skillspy_event::{bounded::BoundedMap, names::Name};
use skillspy_observation::identity::{Field, FieldKind};
use std::hash::BuildHasher;

const MAX_FIELDS: usize = 256;
const MAX_VALUES: usize = 1024;
/// A longer name, or one with more digits, is more likely data than the name of a field.
const MAX_NAME_BYTES: usize = 48;
const MAX_NAME_DIGITS: usize = 3;
/// A field that changed this often under one session or connection, and never repeated, is a nonce.
const CHANGES_OF_A_NONCE: u32 = 3;
/// Headers that differ between requests and say nothing of users.
const PLAIN_HEADERS: [&str; 11] = [
    "accept",
    "content-",
    "connection",
    "host",
    "mcp-",
    "last-event-id",
    "transfer-encoding",
    "user-agent",
    "date",
    "sec-",
    "expect",
];

/// The hashes of the values of one field.
#[derive(Default)]
struct Values {
    /// Whether each was seen again.
    seen: BoundedMap<u64, bool, MAX_VALUES>,
    repeating: u64,
    /// The last value on each session or connection.
    by_channel: BoundedMap<u64, u64, MAX_VALUES>,
    changes: u32,
}

/// The recent values of each field that may name callers.
#[derive(Default)]
pub struct Variety(BoundedMap<Field, Values, MAX_FIELDS>);

pub fn may_name_callers(field: &Field) -> bool {
    // A field's name is shown, and a query without `=` is all name.
    let is_name = field.name.len() <= MAX_NAME_BYTES
        && field.name.bytes().filter(u8::is_ascii_digit).count() <= MAX_NAME_DIGITS;
    is_name
        && match field.place {
            FieldKind::Header => !PLAIN_HEADERS.iter().any(|plain| field.name.starts_with(plain)),
            FieldKind::Arg => Name::of(&field.name).is_identity(),
            FieldKind::Query => field.name != "sessionId",
            _ => true,
        }
}

impl Variety {
    /// Returns how many of the field's values have recurred, if that has just gone up.
    pub fn add(&mut self, field: &Field, value: &str, channel: u64) -> Option<u64> {
        if !self.0.contains_key(field) && may_name_callers(field) {
            self.0.try_get_or_insert_with(field.clone(), Values::default);
        }
        let values = self.0.get_mut(field)?;
        let value = FxBuildHasher.hash_one(value);
        let last = values.by_channel.get_or_insert_with(channel, || value);
        if std::mem::replace(last, value) != value {
            values.changes = values.changes.saturating_add(1);
        }
        let before = values.seen.get(&value).copied();
        values.seen.insert(value, before.is_some());
        let is_news = before == Some(false) && values.repeating < MAX_VALUES as u64;
        values.repeating += u64::from(is_news);
        (is_news && !Name::of(&field.name).is_per_request()).then_some(values.repeating)
    }

    pub fn is_nonce(&self, field: &Field) -> bool {
        let never_repeats =
            |values: &Values| values.repeating == 0 && values.changes >= CHANGES_OF_A_NONCE;
        field.name != "authorization" && self.0.get(field).is_some_and(never_repeats)
    }
}
