//! The shadow state: a copy of the text that the target's state holds and has lately held.

use super::{leaves::words, values::contains, waits};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use skillspy_event::{Nanos, names::Name};
use skillspy_observation::{Form, PolledPlace, StateEntry};
use std::{collections::BTreeMap, hash::BuildHasher, ops::Deref, sync::Arc};

/// The limit for what was there at attach, and again for what came later.
const MAX_BYTES: usize = 12 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 160;
const MAX_WORDS: usize = 1 << 19;

/// The words by which libraries name what holds data on its way to a log, a socket or a collector.
const BUFFERS: [&str; 16] = [
    "buf",
    "bufs",
    "buffer",
    "buffers",
    "buffered",
    "chunks",
    "queue",
    "pending",
    "batch",
    "lines",
    "spans",
    "writing",
    "clients",
    "connections",
    "sockets",
    "idle",
];

/// Whether values only pass through a variable or an array, so that it is never to blame.
pub fn is_buffer(place: &PolledPlace) -> bool {
    let path = &place.reference.path;
    // An application's variable may hold a library's object, which keeps its internals under such keys.
    let is_library = !place.is_application || path.contains("[Symbol") || path.contains("._writ");
    is_library && Name::of(path.rsplit('.').next().unwrap_or_default()).has(&BUFFERS)
}

/// A state entry, and when it went.
pub struct Entry {
    polled: StateEntry,
    gone_ns: Option<Nanos>,
    /// A search of the heap found it, so when it came is not known.
    is_found: bool,
}

impl Deref for Entry {
    type Target = StateEntry;

    fn deref(&self) -> &StateEntry {
        &self.polled
    }
}

/// Refers to an entry that state has gained since attach.
pub struct Gain {
    pub number: u64,
    pub at_ns: Nanos,
}

impl Entry {
    pub fn gone_ns(&self) -> Option<Nanos> {
        self.gone_ns
    }

    /// Whether it was there at attach.
    pub fn is_initial(&self) -> bool {
        self.since_ns.is_none() && !self.is_found
    }

    pub fn is_found(&self) -> bool {
        self.is_found
    }

    /// Whether it may have been there at some time between the two.
    pub fn overlaps(&self, from_ns: Nanos, to_ns: Nanos) -> bool {
        self.since_ns.is_none_or(|since_ns| since_ns <= to_ns)
            && self.gone_ns.is_none_or(|gone_ns| gone_ns >= from_ns)
    }

    fn bytes(&self) -> usize {
        ENTRY_OVERHEAD_BYTES + self.key.len() + self.text.len()
    }
}

#[derive(Default)]
struct Generation {
    entries: BTreeMap<u64, Entry>,
    bytes: usize,
}

/// The entries of all polled places.
#[derive(Default)]
pub struct ShadowState {
    /// What was there at attach is kept apart, so that later traffic cannot evict it.
    initial: Generation,
    later: Generation,
    /// Traffic has been seen without a gap since this time.
    started_ns: Nanos,
    /// The number of each entry that is still there, by its id.
    live: FxHashMap<u64, u64>,
    last_number: u64,
    /// The latest form of each place. A list may turn out to be one value that is replaced whole.
    forms: FxHashMap<u64, Form>,
    changed_places: FxHashSet<u64>,
    /// Hashes of the lines and words that state had at attach, and of those in later keys.
    initial_words: FxHashSet<u64>,
    later_keys: FxHashSet<u64>,
    dropped: u64,
    is_incomplete: bool,
}

fn hashes(text: &str) -> impl Iterator<Item = u64> {
    text.lines().chain(words(text)).map(|part| FxBuildHasher.hash_one(part))
}

impl ShadowState {
    /// `gone_ns` is set for an entry whose end no poll will see. Returns `None` for an initial entry.
    pub fn add(&mut self, mut polled: StateEntry, gone_ns: Option<Nanos>) -> Option<Gain> {
        // Traffic that was not seen may have made it.
        polled.since_ns.take_if(|since_ns| *since_ns < self.started_ns);
        self.last_number += 1;
        let number = self.last_number;
        let entry = Entry { polled, gone_ns, is_found: false };
        if entry.is_initial() {
            let room = MAX_WORDS.saturating_sub(self.initial_words.len());
            self.initial_words.extend(hashes(&entry.key).chain(hashes(&entry.text)).take(room));
            if self.initial.bytes + entry.bytes() > MAX_BYTES {
                self.dropped += 1;
                return None;
            }
        } else {
            if self.later_keys.len() > MAX_WORDS {
                self.later_keys.clear();
            }
            self.later_keys.extend(hashes(&entry.key));
            self.changed_places.insert(entry.place.id);
        }
        if gone_ns.is_none() {
            self.forms.insert(entry.place.id, entry.form);
            self.live.insert(entry.id, number);
        }
        let gain = (!entry.is_initial()).then_some(Gain { number, at_ns: entry.at_ns });
        let generation = if entry.is_initial() { &mut self.initial } else { &mut self.later };
        generation.bytes += entry.bytes();
        generation.entries.insert(number, entry);
        gain
    }

    /// Adds an entry that a search of the heap has found.
    pub fn add_found(&mut self, polled: StateEntry) {
        if self.live.contains_key(&polled.id) {
            return;
        }
        self.last_number += 1;
        self.forms.insert(polled.place.id, polled.form);
        self.live.insert(polled.id, self.last_number);
        let entry = Entry {
            polled: StateEntry { since_ns: None, ..polled },
            gone_ns: None,
            is_found: true,
        };
        self.later.bytes += entry.bytes();
        self.later.entries.insert(self.last_number, entry);
    }

    /// Whether some place held one of these values at this time, or just before.
    pub fn has_held(&self, values: &[Arc<str>], at_ns: Nanos) -> bool {
        let from_ns = at_ns.saturating_sub(waits::WRITE_AFTER_REPLY_NS);
        self.entries()
            .filter(|entry| {
                entry.overlaps(from_ns, at_ns)
                    && (entry.place.is_application || entry.form == Form::Keyed)
            })
            .any(|entry| {
                values
                    .iter()
                    .any(|value| contains(&entry.text, value) || contains(&entry.key, value))
            })
    }

    pub fn remove(&mut self, id: u64, at_ns: Nanos) {
        let Some(number) = self.live.remove(&id) else { return };
        if let Some(entry) =
            self.later.entries.get_mut(&number).or(self.initial.entries.get_mut(&number))
        {
            entry.gone_ns = Some(at_ns);
        }
    }

    /// Takes all that the state holds to have been there at attach, and attach to have been at `at_ns`.
    pub fn start_over(&mut self, at_ns: Nanos) {
        self.started_ns = at_ns;
        let later = std::mem::take(&mut self.later).entries.into_values();
        for Entry { polled, .. } in later.filter(|entry| entry.gone_ns.is_none()) {
            self.live.remove(&polled.id);
            self.add(StateEntry { since_ns: None, ..polled }, None);
        }
    }

    /// The heap reader has left some state unread.
    pub fn note_unread(&mut self) {
        self.is_incomplete = true;
    }

    /// Whether some of what state has gained since attach is missing here.
    pub fn is_incomplete(&self) -> bool {
        self.is_incomplete
    }

    /// How many entries that were still in the state had no room, since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    pub fn forget_old(&mut self, now_ns: Nanos) {
        let Generation { entries, bytes } = &mut self.later;
        entries.retain(|_, entry| {
            let is_old =
                entry.gone_ns.is_some_and(|gone_ns| gone_ns + waits::KEEP_GONE_ENTRY_NS < now_ns);
            let keep = !is_old && *bytes <= MAX_BYTES;
            if !keep {
                *bytes -= entry.bytes();
            }
            if !keep && entry.gone_ns.is_none() {
                self.live.remove(&entry.id);
                self.dropped += 1;
                self.is_incomplete = true;
            }
            keep
        });
    }

    pub fn gained(&self, number: u64) -> Option<&StateEntry> {
        self.later.entries.get(&number).map(|entry| &entry.polled)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.initial.entries.values().chain(self.later.entries.values())
    }

    pub fn form_of(&self, place: u64) -> Form {
        self.forms.get(&place).copied().unwrap_or(Form::Slot)
    }

    pub fn has_changed(&self, place: u64) -> bool {
        self.changed_places.contains(&place)
    }

    /// Whether the state or the source had this word at attach.
    pub fn had_at_attach(&self, word: &str) -> bool {
        self.initial_words.contains(&FxBuildHasher.hash_one(word))
    }

    /// Whether state had this word at attach, or has had it in a key since.
    pub fn has_had(&self, word: &str) -> bool {
        self.had_at_attach(word) || self.later_keys.contains(&FxBuildHasher.hash_one(word))
    }
}
