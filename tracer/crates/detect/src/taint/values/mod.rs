//! Users' data in plaintext, whose it is, and where in a text any of it stands.

mod matching;
#[cfg(test)]
mod tests;

pub use matching::{contains, stands_alone};

use super::{
    digests::{Digests, Flags},
    leaves::MIN_VALUE_BYTES,
};
use hashlink::LinkedHashMap;
use matching::{MAX_VALUE_BYTES, is_whole_line, needs_own_line, trimmed};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use skillspy_event::{
    facts::{Class, Privacy, RequestRef},
    text::decode,
};
use std::sync::Arc;
use tracing::debug;

/// Each class has a table of this size, so that a flood of results cannot evict what users sent. Evicted
/// values are kept as digests.
const MAX_VALUES: usize = 1 << 14;
/// The index of one more table after those of the classes. It has the values that state was seen to hold,
/// which are the ones that can leak much later.
const IN_STATE: usize = Class::Credential as usize + 1;
/// A value that more users than this have had is no one's secret.
const MAX_OTHER_USERS: usize = 64;

/// A string that is followed. Its owner is the first user who had it.
pub struct Value {
    pub id: u64,
    pub text: Arc<str>,
    pub class: Class,
    /// The first and the latest of its owner's requests that it came with.
    pub first: RequestRef,
    pub latest: RequestRef,
    /// Several users had it independently, or it is part of the protocol.
    pub is_public: bool,
    /// Set if it came from upstream.
    pub fetched: Option<Privacy>,
    /// It is a token that upstream gave in exchange for its owner's credential.
    pub is_exchanged: bool,
    /// It came back from a database or the like, where anyone's request may have fetched it.
    pub is_stored_outside: bool,
    /// An upstream reply has had it since a user sent it.
    pub came_from_upstream: bool,
    /// The argument that its owner sent it in, if it is the whole of that.
    pub argument: Option<u64>,
    was_reported: bool,
    /// Other users who sent or fetched it.
    also_known_to: Vec<Arc<str>>,
    /// The users whom the server sent it to.
    given_to: Vec<Arc<str>>,
}

impl Value {
    pub fn owner(&self) -> &Arc<str> {
        &self.first.user
    }

    /// Whether it would cross if it reached this user.
    pub fn is_foreign_to(&self, user: &Arc<str>) -> bool {
        !self.is_public && self.owner() != user && !self.also_known_to.contains(user)
    }

    pub fn is_own_data(&self) -> bool {
        self.class.is_own() && !self.is_public
    }

    pub fn is_user_name(&self) -> bool {
        self.class == Class::Identity && !self.is_public
    }

    pub fn is_name_or_credential(&self) -> bool {
        matches!(self.class, Class::Identity | Class::Credential)
    }

    /// Whether a key with this value in it stands for the value's owner.
    pub fn identifies_owner(&self) -> bool {
        self.is_name_or_credential() && !self.is_public
    }

    fn give_to(&mut self, by: &RequestRef) {
        let user = &by.user;
        if self.class == Class::Result && self.owner() == user {
            self.latest = by.clone();
        } else if !self.given_to.contains(user) && self.given_to.len() < MAX_OTHER_USERS {
            self.given_to.push(user.clone());
        }
    }
}

/// All values that are followed, with an index for finding them in text.
#[derive(Default)]
pub struct Values {
    /// By class, the least recently used first.
    tables: [LinkedHashMap<Arc<str>, Value, FxBuildHasher>; IN_STATE + 1],
    /// For the first eight bytes of values, how many there are of each length, the longest first.
    lengths: FxHashMap<u64, Vec<(u8, u32)>>,
    /// Bit `n` is set if there has been a value of `n` bytes, fewer than eight.
    short_lengths: u8,
    last_id: u64,
    digests: Digests,
    /// Values that were reported as crossing, and have turned out to be public.
    retracted: Vec<u64>,
}

fn prefix(bytes: &[u8]) -> Option<u64> {
    bytes.first_chunk().map(|first| u64::from_le_bytes(*first))
}

impl Values {
    pub fn get(&self, text: &str) -> Option<&Value> {
        self.tables.iter().find_map(|table| table.get(text))
    }

    /// Forgets all values. Their ids are not used again.
    pub fn clear(&mut self) {
        let retracted = std::mem::take(&mut self.retracted);
        let digests = self.digests.emptied();
        *self = Self { last_id: self.last_id, digests, retracted, ..Self::default() };
    }

    /// Also makes it the most recently used.
    pub fn get_mut(&mut self, text: &str) -> Option<&mut Value> {
        self.tables.iter_mut().find_map(|table| table.to_back(text))
    }

    /// Adds a value that is not known yet, and returns it only then.
    pub fn add(&mut self, text: &str, class: Class, by: &RequestRef) -> Option<&mut Value> {
        let text = trimmed(text, class);
        if text.is_empty() || self.get(text).is_some() {
            return None;
        }
        self.digests.note_time(by.at_ns);
        self.make_room(class as usize);
        Some(self.insert(text, class, by))
    }

    /// Brings back the values in `text` of which only a digest is left. They may overfill their
    /// tables until the next value is added, so that the caller finds them all.
    pub fn recall(&mut self, text: &str) {
        for (text, by, flags) in self.digests.take_from(text) {
            if self.get(text).is_none() {
                let value = self.insert(text, flags.class, &by);
                value.fetched = flags.fetched;
                value.is_stored_outside = flags.is_stored_outside;
                value.came_from_upstream = flags.came_from_upstream;
            }
        }
    }

    fn insert(&mut self, text: &str, class: Class, by: &RequestRef) -> &mut Value {
        match prefix(text.as_bytes()) {
            Some(prefix) => {
                let lengths = self.lengths.entry(prefix).or_insert_with(|| Vec::with_capacity(1));
                match lengths.binary_search_by(|known| (text.len() as u8).cmp(&known.0)) {
                    Ok(index) => lengths[index].1 += 1,
                    Err(index) => lengths.insert(index, (text.len() as u8, 1)),
                }
            }
            None => self.short_lengths |= 1 << text.len(),
        }
        self.last_id += 1;
        let text: Arc<str> = text.into();
        let value = Value {
            id: self.last_id,
            text: text.clone(),
            class,
            first: by.clone(),
            latest: by.clone(),
            is_public: false,
            fetched: None,
            is_exchanged: false,
            is_stored_outside: false,
            came_from_upstream: false,
            argument: None,
            was_reported: false,
            also_known_to: Vec::new(),
            given_to: Vec::new(),
        };
        self.tables[class as usize].entry(text).or_insert(value)
    }

    /// Adds a name or a credential with which a request says whose it is.
    pub fn claim(&mut self, text: &str, class: Class, by: &RequestRef) {
        let text = trimmed(text, class);
        self.recall(text);
        // A name may have been mentioned before its bearer came, and a token issued before its use.
        let tables = [Class::Result as usize, Class::Sent as usize, IN_STATE];
        let earlier = tables.into_iter().find_map(|table| self.remove(table, text));
        if let Some(value) = self.add(text, class, by) {
            value.also_known_to.extend(
                earlier
                    .filter(|earlier| earlier.class == Class::Sent)
                    .map(|earlier| earlier.first.user),
            );
        } else if let Some(value) = self.get_mut(text).filter(|value| *value.owner() == by.user) {
            value.latest = by.clone();
        } else {
            self.publish(text, "two users gave it as their name or credential");
        }
    }

    /// A user has sent or fetched a known value.
    pub fn obtain(&mut self, text: &str, by: &RequestRef) {
        let Some(value) = self.get_mut(text).filter(|value| !value.is_public) else { return };
        if *value.owner() == by.user {
            value.latest = by.clone();
        } else if (value.is_name_or_credential() || value.given_to.contains(&by.user))
            && value.also_known_to.len() < MAX_OTHER_USERS
        {
            value.also_known_to.retain(|known| *known != by.user);
            value.also_known_to.push(by.user.clone());
        } else {
            self.publish(text, "another user sent or fetched it too");
        }
    }

    /// The reply to an upstream call has a known value. Returns its class, unless it is public.
    pub fn note_fetched(&mut self, text: &str, is_from_database: bool) -> Option<Class> {
        let value = self.get_mut(text)?;
        value.came_from_upstream = true;
        value.is_stored_outside |= is_from_database && value.class == Class::Result;
        (!value.is_public).then_some(value.class)
    }

    /// Lineage has shown that a result is private to the user who fetched it, whoever had it first.
    pub fn reassign(&mut self, text: &str, fetcher: &RequestRef) {
        let text = trimmed(text, Class::Result);
        if self.get(text).is_some_and(Value::is_own_data) {
            return;
        }
        let is_as_known =
            |value: &Value| !value.is_public && value.first.request == fetcher.request;
        if !self.get(text).is_some_and(is_as_known) {
            (0..self.tables.len()).for_each(|table| _ = self.remove(table, text));
            self.add(text, Class::Result, fetcher);
        }
        if let Some(value) = self.get_mut(text) {
            value.also_known_to.clear();
            value.is_stored_outside = false;
        }
    }

    /// The server has sent a known value to a user.
    pub fn give(&mut self, text: &str, to: &RequestRef) {
        if let Some(value) = self.get_mut(text) {
            value.give_to(to);
        }
    }

    /// Makes a value public. The reason is for the debug log.
    pub fn publish(&mut self, text: &str, reason: &'static str) {
        let Some(value) = self.get_mut(text).filter(|value| !value.is_public) else { return };
        value.is_public = true;
        let &mut Value { id, was_reported, .. } = value;
        debug!(
            value = id,
            first_request = value.first.request,
            was_reported,
            reason,
            "a value is public"
        );
        if was_reported {
            self.retracted.push(id);
        }
    }

    /// A crossing of this value has been investigated. If it `predates`, state had it before attach.
    pub fn note_crossed(&mut self, text: &str, predates: bool) {
        let Some(value) = self.get_mut(text) else { return };
        // A result that was always there is a catalogue's. Only a stale read can still show it leaking.
        if value.class == Class::Result && predates && !value.was_reported {
            self.publish(text, "it is a result that state held before attach");
        } else {
            value.was_reported = true;
        }
    }

    /// Takes bytes from a socket whose protocol is not read, such as a child process's.
    pub fn note_stored_outside(&mut self, bytes: &[u8]) {
        for text in self.find_texts(&decode(bytes)) {
            if let Some(value) = self.get_mut(&text) {
                value.is_stored_outside = true;
            }
        }
    }

    /// The ids of the reported values that have become public since the last call.
    pub fn take_retracted(&mut self) -> impl Iterator<Item = u64> {
        self.retracted.drain(..)
    }

    pub fn take_evicted(&mut self) -> u64 {
        self.digests.take_evicted()
    }

    pub fn take_expired(&mut self) -> u64 {
        self.digests.take_expired()
    }

    /// The user whose own data is in a text, if there is exactly one.
    pub fn sole_owner_in(&self, text: &str) -> Option<&Arc<str>> {
        let mut own_data = self.find(text).into_iter().filter(|value| value.is_own_data());
        let owner = own_data.next()?.owner();
        own_data.all(|value| value.owner() == owner).then_some(owner)
    }

    /// The known values in a text, without those that are only part of someone else's.
    pub fn find(&self, text: &str) -> Vec<&Value> {
        let mut found: Vec<&Value> = Vec::new();
        let mut found_ids = FxHashSet::default();
        let bytes = text.as_bytes();
        // The own data that reaches furthest, and where it ends.
        let mut cover: Option<(usize, &Value)> = None;
        let mut skipped_until = 0;
        for start in 0..bytes.len() {
            if start < skipped_until {
                continue;
            }
            let long = prefix(&bytes[start..]).and_then(|prefix| self.lengths.get(&prefix));
            let starts_word = start == 0 || !bytes[start - 1].is_ascii_alphanumeric();
            if long.is_none() && !starts_word {
                continue;
            }
            let short = (1..MIN_VALUE_BYTES)
                .rev()
                .filter(|length| starts_word && self.short_lengths >> length & 1 != 0);
            for length in long.into_iter().flatten().map(|&(length, _)| length.into()).chain(short)
            {
                let range = start..start + length;
                let Some(part) = text.get(range.clone()) else { continue };
                if !stands_alone(bytes, &range) {
                    continue;
                }
                let Some(value) = self.get(part) else { continue };
                let is_covered = cover.is_some_and(|(end, longer)| {
                    range.end <= end && (longer.is_public || longer.owner() != value.owner())
                });
                if is_covered || (needs_own_line(&value.text) && !is_whole_line(bytes, &range)) {
                    continue;
                }
                if value.class.is_own() && cover.is_none_or(|(end, _)| end < range.end) {
                    cover = Some((range.end, value));
                }
                if found_ids.insert(value.id) {
                    found.push(value);
                } else if length == MAX_VALUE_BYTES {
                    // Padding would match itself at each of its bytes.
                    skipped_until = range.end;
                }
            }
        }
        found
    }

    /// As `find`, and with the values that have to be recalled.
    pub fn find_texts(&mut self, text: &str) -> Vec<Arc<str>> {
        self.recall(text);
        self.find(text).into_iter().map(|value| value.text.clone()).collect()
    }

    /// Protects the values in a state entry from eviction by other traffic.
    pub fn note_in_state(&mut self, key: &str, text: &str) {
        for value in [key, text].map(|text| self.find_texts(text)).iter().flatten() {
            self.hold(value);
        }
    }

    fn hold(&mut self, text: &str) {
        let mut tables = [Class::Result, Class::Sent].into_iter();
        if let Some(value) = tables.find_map(|class| self.tables[class as usize].remove(text)) {
            self.make_room(IN_STATE);
            self.tables[IN_STATE].insert(value.text.clone(), value);
        }
    }

    fn make_room(&mut self, table: usize) {
        while self.tables[table].len() >= MAX_VALUES
            && let Some(text) = self.tables[table].front().map(|(text, _)| text.clone())
            && let Some(oldest) = self.remove(table, &text)
        {
            // A digest has room for one user, and a value that several know is no one's secret.
            if !oldest.is_public && oldest.also_known_to.is_empty() {
                let Value { class, fetched, is_stored_outside, came_from_upstream, .. } = oldest;
                let flags = Flags { class, fetched, is_stored_outside, came_from_upstream };
                self.digests.add(&text, &oldest.latest, flags);
            }
        }
    }

    fn remove(&mut self, table: usize, text: &str) -> Option<Value> {
        let value = self.tables[table].remove(text)?;
        if let Some(prefix) = prefix(text.as_bytes())
            && let Some(lengths) = self.lengths.get_mut(&prefix)
        {
            lengths.retain_mut(|(length, count)| {
                *count -= u32::from(usize::from(*length) == text.len());
                *count > 0
            });
            if lengths.is_empty() {
                self.lengths.remove(&prefix);
            }
        }
        Some(value)
    }
}
