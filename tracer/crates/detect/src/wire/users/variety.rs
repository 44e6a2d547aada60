//! How each field's values vary: whether they change with every request, or tell callers apart.

use hashlink::LruCache;
use rustc_hash::{FxBuildHasher, FxHashMap};
use skillspy_event::names::Name;
use skillspy_observation::identity::{Field, FieldKind};
use std::hash::BuildHasher;

const MAX_FIELDS: usize = 256;
const MAX_VALUES: usize = 1024;
const MAX_NAME_BYTES: usize = 48;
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

struct Values {
    /// Whether each was seen again.
    seen: LruCache<u64, bool>,
    repeating: u64,
    by_channel: LruCache<u64, u64>,
    changes: u32,
}

#[derive(Default)]
pub struct Variety(FxHashMap<Field, Values>);

pub fn may_name_callers(field: &Field) -> bool {
    // A field's name is shown, and a query without `=` is all name.
    let is_name = field.name.len() <= MAX_NAME_BYTES
        && field.name.bytes().filter(u8::is_ascii_digit).count() < 4;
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
        if !self.0.contains_key(field) {
            if self.0.len() == MAX_FIELDS || !may_name_callers(field) {
                return None;
            }
            let (seen, by_channel) = (LruCache::new(MAX_VALUES), LruCache::new(MAX_VALUES));
            self.0.insert(field.clone(), Values { seen, repeating: 0, by_channel, changes: 0 });
        }
        let values = self.0.get_mut(field)?;
        let value = FxBuildHasher.hash_one(value);
        if values.by_channel.insert(channel, value).is_some_and(|last| last != value) {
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
