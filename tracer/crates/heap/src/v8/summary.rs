//! The text that a value holds, and a hash that changes when the value does and not when it moves.

use super::{Class, Heap, Object, heap::as_smi, objects::PROPERTIES};
use rustc_hash::{FxBuildHasher, FxHashSet, FxHasher};
use skillspy_observation::Summary;
use std::{
    collections::VecDeque,
    hash::{BuildHasher, Hash, Hasher},
};

/// A summary is made at every poll, so the words and the text that it reads are limited.
const MAX_WORDS: u64 = 2048;
const MAX_TEXT_BYTES: usize = 16 << 10;
/// Further repetitions of one trait add nothing.
const MAX_REPETITIONS: u32 = 4;
/// A string up to this long and with no digit is taken for a word such as a status, and is a trait.
const MAX_WORD_BYTES: usize = 24;
/// These are likely to be flags or states, and are traits.
const SMALL_NUMBERS: std::ops::Range<i64> = 0..8;
/// How many levels of objects are followed. Tables and property arrays are levels too.
const MAX_DEPTH: u32 = 10;
/// An object with more fields is not followed. Sockets and servers have more, and lead to
/// everything.
const MAX_FIELDS: u64 = 24;
/// Of a large table, the start and the end are read.
const MAX_WORDS_AT_AN_END: u64 = 192;

/// Gathers `Summary::traits`, a bit for each small constant in a value. A constant that occurs
/// twice sets two bits.
#[derive(Default)]
struct Traits(u128);

impl Traits {
    fn add(&mut self, constant: impl Hash) {
        let bit = |repetition: u32| 1 << (FxBuildHasher.hash_one((&constant, repetition)) % 127);
        self.0 |= (0..MAX_REPETITIONS).map(bit).find(|bit| self.0 & bit == 0).unwrap_or(0);
    }
}

impl Heap {
    pub fn summarize(&self, value: u64) -> Summary {
        let mut text = self.number(value).map(|number| number.to_string()).unwrap_or_default();
        let mut hasher = FxHasher::default();
        let mut pending = VecDeque::from([(value, 0)]);
        let mut seen = FxHashSet::default();
        let mut words_left = MAX_WORDS;
        let mut traits = Traits::default();
        let mut is_partial = false;
        let node_map = self.list_node(value).map(|node| node.map);
        while let Some((value, depth)) = pending.pop_front() {
            let Some(object) = self.object(value) else {
                hasher.write_i64(as_smi(value).unwrap_or(0));
                if let Some(number) = as_smi(value)
                    && SMALL_NUMBERS.contains(&number)
                {
                    traits.add(number);
                }
                continue;
            };
            let room = MAX_TEXT_BYTES.saturating_sub(text.len());
            let found = match self.class(object) {
                // Oddballs never move, so their address stands for their value.
                Class::Oddball => {
                    hasher.write_u64(object.address);
                    traits.add(object.address);
                    continue;
                }
                Class::String => self.string(object, room),
                Class::View => self.view_text(object, room),
                Class::Ordinary if depth > 0 && Some(object.map) == node_map => continue,
                Class::Ordinary if depth > 0 && self.has_too_many_fields(object) => continue,
                _ => {
                    is_partial |= depth >= MAX_DEPTH;
                    let footprint = self
                        .footprint(object)
                        .filter(|_| depth < MAX_DEPTH && seen.insert(object.address));
                    let words = footprint.map_or(0..0, |footprint| footprint.references);
                    let head_end = words.end.min(words.start + 8 * MAX_WORDS_AT_AN_END);
                    let tail_start =
                        head_end.max(words.end.saturating_sub(8 * MAX_WORDS_AT_AN_END));
                    is_partial |= head_end < tail_start;
                    for address in (words.start..head_end)
                        .chain(tail_start..words.end)
                        .step_by(8)
                        .take(words_left as usize)
                    {
                        words_left -= 1;
                        // An object that is used as a key gets a hash where its properties would be.
                        let is_hash = |word: &u64| {
                            address == object.address - 1 + PROPERTIES && as_smi(*word).is_some()
                        };
                        pending.extend(
                            self.word(address)
                                .filter(|word| !is_hash(word))
                                .map(|word| (word, depth + 1)),
                        );
                    }
                    continue;
                }
            };
            if let Some(found) = found.filter(|found| !found.is_empty()) {
                let is_word = found.len() <= MAX_WORD_BYTES
                    && !found.contains(|letter: char| letter.is_ascii_digit());
                traits.add(if is_word { found.as_str() } else { "" });
                text.extend([if text.is_empty() { "" } else { "\n" }, &found]);
            }
        }
        hasher.write(text.as_bytes());
        is_partial |= words_left == 0 || text.len() >= MAX_TEXT_BYTES;
        Summary { text, hash: hasher.finish(), traits: traits.0, is_partial }
    }

    /// The value, if it is a node of a doubly linked list. Many caches keep their entries so, and
    /// what the other nodes hold is no part of this one.
    fn list_node(&self, value: u64) -> Option<Object> {
        let node = self.object(value).filter(|&node| self.class(node) == Class::Ordinary)?;
        let fields = |object: Object| {
            let words = self.footprint(object).map_or(0..0, |footprint| footprint.references);
            words.step_by(8).take(MAX_FIELDS as usize).filter_map(|address| self.word(address))
        };
        let mut alike = fields(node)
            .filter_map(|field| self.object(field))
            .filter(|other| other.map == node.map && *other != node);
        alike.any(|other| fields(other).any(|field| field == node.address)).then_some(node)
    }

    fn has_too_many_fields(&self, object: Object) -> bool {
        !self.is_dictionary(object) && self.named_count(object) > Some(MAX_FIELDS)
    }

    /// A Buffer's bytes, if they are text.
    fn view_text(&self, view: Object, limit: usize) -> Option<String> {
        let contents =
            self.contents(view).filter(|_| view.instance_type == self.layout.types.typed_array)?;
        let (address, length) = (contents.start, (contents.end - contents.start).min(limit as u64));
        String::from_utf8(self.bytes(address, length as usize)?)
            .ok()
            .filter(|text| !text.contains('\0'))
    }
}
