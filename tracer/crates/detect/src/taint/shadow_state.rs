//! A copy of the text that the state holds and has lately held.

use super::leaves::words;
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use skillspy_event::Nanos;
use skillspy_observation::{Form, StateEntry};
use std::{collections::BTreeMap, hash::BuildHasher};

/// For what was there at attach, and again for what came later.
const MAX_BYTES: usize = 12 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 160;
const MAX_WORDS: usize = 1 << 19;
const KEEP_GONE_NS: Nanos = 8_000_000_000;

pub struct Entry {
    pub state_entry: StateEntry,
    pub gone_ns: Option<Nanos>,
}

impl Entry {
    pub fn is_initial(&self) -> bool {
        self.state_entry.since_ns.is_none()
    }

    /// Whether it may have been there at some time between the two.
    pub fn overlaps(&self, from_ns: Nanos, to_ns: Nanos) -> bool {
        self.state_entry.since_ns.is_none_or(|since_ns| since_ns <= to_ns)
            && self.gone_ns.is_none_or(|gone_ns| gone_ns >= from_ns)
    }

    fn bytes(&self) -> usize {
        ENTRY_OVERHEAD_BYTES + self.state_entry.key.len() + self.state_entry.text.len()
    }
}

#[derive(Default)]
struct Generation {
    entries: BTreeMap<u64, Entry>,
    bytes: usize,
}

#[derive(Default)]
pub struct ShadowState {
    initial: Generation,
    later: Generation,
    /// From a sighting's id to its number on a shelf.
    live: FxHashMap<u64, u64>,
    last_number: u64,
    /// A list may turn out to be one value that is replaced whole.
    forms: FxHashMap<u64, Form>,
    changed_sites: FxHashSet<u64>,
    initial_words: FxHashSet<u64>,
    later_keys: FxHashSet<u64>,
    pub dropped: u64,
    /// Some of what state has gained since attach is not here.
    pub is_incomplete: bool,
}

fn hashes(text: &str) -> impl Iterator<Item = u64> {
    text.lines().chain(words(text)).map(|part| FxBuildHasher.hash_one(part))
}

impl ShadowState {
    /// Returns the entry's number.
    pub fn add(&mut self, state_entry: StateEntry, gone_ns: Option<Nanos>) -> u64 {
        self.last_number += 1;
        let entry = Entry { state_entry, gone_ns };
        let state_entry = &entry.state_entry;
        if entry.is_initial() {
            let room = MAX_WORDS.saturating_sub(self.initial_words.len());
            self.initial_words
                .extend(hashes(&state_entry.key).chain(hashes(&state_entry.text)).take(room));
            if self.initial.bytes + entry.bytes() > MAX_BYTES {
                self.dropped += 1;
                return self.last_number;
            }
        } else {
            if self.later_keys.len() > MAX_WORDS {
                self.later_keys.clear();
            }
            self.later_keys.extend(hashes(&state_entry.key));
            self.changed_sites.insert(state_entry.site.id);
        }
        if gone_ns.is_none() {
            self.forms.insert(state_entry.site.id, state_entry.form);
            self.live.insert(state_entry.id, self.last_number);
        }
        let generation = if entry.is_initial() { &mut self.initial } else { &mut self.later };
        generation.bytes += entry.bytes();
        generation.entries.insert(self.last_number, entry);
        self.last_number
    }

    pub fn remove(&mut self, id: u64, at_ns: Nanos) {
        let Some(number) = self.live.remove(&id) else { return };
        if let Some(entry) =
            self.later.entries.get_mut(&number).or(self.initial.entries.get_mut(&number))
        {
            entry.gone_ns = Some(at_ns);
        }
    }

    /// Takes all that the state holds to have been there at attach.
    pub fn take_as_initial(&mut self) {
        let later = std::mem::take(&mut self.later).entries.into_values();
        for Entry { state_entry, .. } in later.filter(|entry| entry.gone_ns.is_none()) {
            self.live.remove(&state_entry.id);
            self.add(StateEntry { since_ns: None, ..state_entry }, None);
        }
    }

    pub fn forget_old(&mut self, now_ns: Nanos) {
        let Generation { entries, bytes } = &mut self.later;
        entries.retain(|_, entry| {
            let is_old = entry.gone_ns.is_some_and(|gone_ns| gone_ns + KEEP_GONE_NS < now_ns);
            let keep = !is_old && *bytes <= MAX_BYTES;
            if !keep {
                *bytes -= entry.bytes();
            }
            if !keep && entry.gone_ns.is_none() {
                self.live.remove(&entry.state_entry.id);
                self.dropped += 1;
                self.is_incomplete = true;
            }
            keep
        });
    }

    pub fn get(&self, number: u64) -> Option<&Entry> {
        self.later.entries.get(&number)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.initial.entries.values().chain(self.later.entries.values())
    }

    pub fn form_of(&self, site: u64) -> Form {
        self.forms.get(&site).copied().unwrap_or(Form::Slot)
    }

    pub fn has_changed(&self, site: u64) -> bool {
        self.changed_sites.contains(&site)
    }

    /// Whether the state or the source had this word at attach.
    pub fn had_at_attach(&self, word: &str) -> bool {
        self.initial_words.contains(&FxBuildHasher.hash_one(word))
    }

    pub fn has_had(&self, word: &str) -> bool {
        self.had_at_attach(word) || self.later_keys.contains(&FxBuildHasher.hash_one(word))
    }
}
