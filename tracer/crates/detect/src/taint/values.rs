//! Users' data in plaintext, whose it is, and where in a text any of it stands.

use super::{
    digests::{Digests, Traits},
    leaves::MIN_VALUE_BYTES,
};
use hashlink::LinkedHashMap;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use skillspy_event::facts::{Class, Privacy, RequestRef};
use std::{ops::Range, sync::Arc};

/// Of each class, so that a flood of results cannot push out what users sent. Older ones
/// are kept as digests.
const MAX_VALUES: usize = 1 << 14;
/// The table of what state has been seen to hold, which no flood of other traffic pushes out.
const HELD: usize = 4;
/// A longer value is known by this much of it.
const MAX_VALUE_BYTES: usize = 200;
/// One that more users than this have had is no one's secret.
const MAX_OTHER_USERS: usize = 64;
/// From this length on, a value is found even where letters touch it.
const UNMISTAKABLE_BYTES: usize = 16;
/// Shorter names are found only as a whole field.
const MIN_WORD_BYTES: usize = 3;

pub struct Value {
    pub id: u64,
    pub text: Arc<str>,
    pub class: Class,
    /// The first and the latest of its owner's requests that it came with.
    pub first: RequestRef,
    pub latest: RequestRef,
    pub is_public: bool,
    /// Set if it came from upstream.
    pub fetched: Option<Privacy>,
    pub is_exchanged: bool,
    /// It came back from a database or the like, where anyone's request may have fetched it.
    pub is_stored_outside: bool,
    /// An upstream reply has had it since a user sent it.
    pub came_from_upstream: bool,
    pub was_reported: bool,
    /// Others who sent or fetched it, and others whom the server sent it to.
    knowers: Vec<Arc<str>>,
    given: Vec<Arc<str>>,
}

impl Value {
    pub fn owner(&self) -> &Arc<str> {
        &self.first.user
    }

    pub fn is_foreign_to(&self, user: &Arc<str>) -> bool {
        !self.is_public && self.owner() != user && !self.knowers.contains(user)
    }

    pub fn is_own_data(&self) -> bool {
        self.class.is_own() && !self.is_public
    }

    pub fn give_to(&mut self, party: &RequestRef) {
        let user = &party.user;
        if self.class == Class::Result && self.owner() == user {
            self.latest = party.clone();
        } else if !self.given.contains(user) && self.given.len() < MAX_OTHER_USERS {
            self.given.push(user.clone());
        }
    }
}

#[derive(Default)]
pub struct Values {
    /// By class, the least recently used first.
    tables: [LinkedHashMap<Arc<str>, Value, FxBuildHasher>; HELD + 1],
    /// For the first eight bytes of values, how many there are of each length, the longest first.
    lengths: FxHashMap<u64, Vec<(u8, u32)>>,
    /// Bit `n` is set if there has been a value of `n` bytes, fewer than eight.
    short_lengths: u8,
    last_id: u64,
    pub digests: Digests,
    /// Values that were reported as crossing, and have turned out to be public.
    pub retracted: Vec<u64>,
}

fn prefix(bytes: &[u8]) -> Option<u64> {
    bytes.first_chunk().map(|first| u64::from_le_bytes(*first))
}

/// Tokens of one issuer start alike, and differ at their end.
fn trimmed(text: &str, class: Class) -> &str {
    match class {
        Class::Credential => {
            &text[text.ceil_char_boundary(text.len().saturating_sub(MAX_VALUE_BYTES))..]
        }
        _ => &text[..text.floor_char_boundary(MAX_VALUE_BYTES)],
    }
}

/// Whether a value at `range` of `text` is itself, and not a piece of a longer word or number.
pub fn stands_alone(text: &[u8], range: &Range<usize>) -> bool {
    let continues = |inside: usize, outside: Option<usize>| {
        let (inside, Some(outside)) = (text[inside], outside.and_then(|at| text.get(at))) else {
            return false;
        };
        match range.len() {
            MAX_VALUE_BYTES.. => false,
            UNMISTAKABLE_BYTES.. => inside.is_ascii_digit() && outside.is_ascii_digit(),
            _ => inside.is_ascii_alphanumeric() && outside.is_ascii_alphanumeric(),
        }
    };
    !continues(range.start, range.start.checked_sub(1))
        && !continues(range.end - 1, Some(range.end))
}

/// A very short name, or a small number, stands in any text by chance.
fn needs_own_line(value: &str) -> bool {
    value.len() < MIN_WORD_BYTES
        || (value.len() < MIN_VALUE_BYTES && value.bytes().all(|byte| byte.is_ascii_digit()))
}

fn is_whole_line(text: &[u8], range: &Range<usize>) -> bool {
    text[..range.start].last().is_none_or(|&byte| byte == b'\n')
        && text.get(range.end).is_none_or(|byte| b"\r\n".contains(byte))
}

pub fn contains(text: &str, value: &str) -> bool {
    if needs_own_line(value) {
        return text.lines().any(|line| line == value);
    }
    text.len() >= value.len()
        && text
            .match_indices(value)
            .any(|(at, _)| stands_alone(text.as_bytes(), &(at..at + value.len())))
}

impl Values {
    pub fn get(&self, text: &str) -> Option<&Value> {
        self.tables.iter().find_map(|table| table.get(text))
    }

    /// Their ids are not used again.
    pub fn clear(&mut self) {
        let retracted = std::mem::take(&mut self.retracted);
        let digests = self.digests.emptied();
        *self = Self { last_id: self.last_id, digests, retracted, ..Self::default() };
    }

    pub fn get_mut(&mut self, text: &str) -> Option<&mut Value> {
        self.tables.iter_mut().find_map(|table| table.to_back(text))
    }

    /// Adds a value that is not known yet, and returns it only then.
    pub fn add(&mut self, text: &str, class: Class, party: &RequestRef) -> Option<&mut Value> {
        let text = trimmed(text, class);
        if text.is_empty() || self.get(text).is_some() {
            return None;
        }
        self.digests.note_time(party.at_ns);
        self.make_room(class as usize);
        Some(self.insert(text, class, party))
    }

    /// Brings back the values in `text` of which only a digest is left. They may overfill their
    /// tables until the next value is added, so that the caller finds them all.
    pub fn recall(&mut self, text: &str) {
        for (text, party, traits) in self.digests.take_from(text) {
            if self.get(text).is_none() {
                let value = self.insert(text, traits.class, &party);
                value.fetched = traits.fetched;
                value.is_stored_outside = traits.is_stored_outside;
                value.came_from_upstream = traits.came_from_upstream;
            }
        }
    }

    fn insert(&mut self, text: &str, class: Class, party: &RequestRef) -> &mut Value {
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
            first: party.clone(),
            latest: party.clone(),
            is_public: false,
            fetched: None,
            is_exchanged: false,
            is_stored_outside: false,
            came_from_upstream: false,
            was_reported: false,
            knowers: Vec::new(),
            given: Vec::new(),
        };
        self.tables[class as usize].entry(text).or_insert(value)
    }

    /// A request says who it is with this: a name or a credential.
    pub fn claim(&mut self, text: &str, class: Class, party: &RequestRef) {
        let text = trimmed(text, class);
        self.recall(text);
        // A name may have been mentioned before its bearer came, and a token issued before its use.
        let tables = [Class::Result as usize, Class::Sent as usize, HELD];
        let lesser = tables.into_iter().find_map(|table| self.remove(table, text));
        if let Some(value) = self.add(text, class, party) {
            value.knowers.extend(
                lesser.filter(|lesser| lesser.class == Class::Sent).map(|lesser| lesser.first.user),
            );
        } else if let Some(value) = self.get_mut(text).filter(|value| *value.owner() == party.user)
        {
            value.latest = party.clone();
        } else {
            self.publish(text);
        }
    }

    /// A user has sent or fetched a known value.
    pub fn obtain(&mut self, text: &str, party: &RequestRef) {
        let Some(value) = self.get_mut(text).filter(|value| !value.is_public) else { return };
        let is_attribute = matches!(value.class, Class::Identity | Class::Credential);
        if *value.owner() == party.user {
            value.latest = party.clone();
        } else if (is_attribute || value.given.contains(&party.user))
            && value.knowers.len() < MAX_OTHER_USERS
        {
            value.knowers.retain(|known| *known != party.user);
            value.knowers.push(party.user.clone());
        } else {
            self.publish(text);
        }
    }

    /// Unlike sending, fetching shows that a value is anyone's even after a cache has handed it round.
    pub fn fetch(&mut self, text: &str, party: &RequestRef) {
        self.get_mut(text).into_iter().for_each(|value| value.came_from_upstream = true);
        match self.get(text) {
            Some(value)
                if value.class == Class::Result
                    && *value.owner() != party.user
                    && !value.is_exchanged =>
            {
                self.publish(text)
            }
            _ => self.obtain(text, party),
        }
    }

    pub fn publish(&mut self, text: &str) {
        if let Some(value) = self.get_mut(text).filter(|value| !value.is_public) {
            value.is_public = true;
            let retracted = value.was_reported.then_some(value.id);
            self.retracted.extend(retracted);
        }
    }

    /// The known values in a text, without those that are only part of someone else's.
    pub fn find(&self, text: &str) -> Vec<&Value> {
        let (mut found, mut found_ids) = (Vec::<&Value>::new(), FxHashSet::default());
        let bytes = text.as_bytes();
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
                let Some(value) = text
                    .get(range.clone())
                    .filter(|_| stands_alone(bytes, &range))
                    .and_then(|part| self.get(part))
                else {
                    continue;
                };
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

    /// State has been seen to hold it.
    pub fn hold(&mut self, text: &str) {
        let mut tables = [Class::Result, Class::Sent].into_iter();
        if let Some(value) = tables.find_map(|class| self.tables[class as usize].remove(text)) {
            self.make_room(HELD);
            self.tables[HELD].insert(value.text.clone(), value);
        }
    }

    fn make_room(&mut self, table: usize) {
        while self.tables[table].len() >= MAX_VALUES
            && let Some(text) = self.tables[table].front().map(|(text, _)| text.clone())
            && let Some(oldest) = self.remove(table, &text)
        {
            // A digest has room for one user, and a value that several know is no one's secret.
            if !oldest.is_public && oldest.knowers.is_empty() {
                let Value { class, fetched, is_stored_outside, came_from_upstream, .. } = oldest;
                let traits = Traits { class, fetched, is_stored_outside, came_from_upstream };
                self.digests.add(&text, &oldest.latest, traits);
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

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::{party, seeded};

    #[test]
    fn a_piece_of_a_longer_word_or_value_is_no_match() {
        let mut values = Values::default();
        values.claim("ann", Class::Identity, &party("ann"));
        values.add("order-1001", Class::Sent, &party("ann"));
        values.add("note for ann", Class::Sent, &party("bob"));
        assert_eq!(values.find_texts("annual order-10012"), []);
        assert_eq!(values.find_texts("a note for ann"), ["note for ann".into()]);
        assert_eq!(values.find_texts("user_ann:order-1001").len(), 2);
    }

    #[test]
    fn sending_back_what_was_given_does_not_make_it_public() {
        let mut values = Values::default();
        values.add("secret-1", Class::Sent, &party("ann")).unwrap().give_to(&party("bob"));
        values.obtain("secret-1", &party("bob"));
        assert!(values.get("secret-1").unwrap().is_foreign_to(&"cy".into()));
        values.obtain("secret-1", &party("cy"));
        assert!(values.get("secret-1").unwrap().is_public);
    }

    #[test]
    fn a_value_that_others_pushed_out_is_still_its_owners() {
        let mut values = Values::default();
        values.add("a private sentence", Class::Sent, &party("ann"));
        for number in 0..2 * MAX_VALUES {
            values.add(&format!("value-{number:06}"), Class::Sent, &party("bob"));
        }
        assert!(values.get("a private sentence").is_none());
        assert_eq!(values.find_texts("It was a private sentence, and value-000004.").len(), 2);
        assert_eq!(&**values.get("a private sentence").unwrap().owner(), "ann");
        assert_eq!(values.digests.evicted, 0);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_value_is_found_in_any_text(value in ".{8,260}", before in ".{0,20}", after in ".{0,20}") {
            let mut values = Values::default();
            values.add(&value, Class::Sent, &party("ann"));
            let found = values.find(&format!("{before} {value} {after}")).len();
            prop_assert!(found == 1 || value.len() > MAX_VALUE_BYTES);
        }
    }
}
