//! Which words may be shown in a shape. Any other word may be a tenant's or a user's name, or an id.

use skillspy_event::{
    bounded::BoundedMap,
    redact::{HIDDEN, looks_generated},
};

/// They divide a key into parts. Dots, dashes and underscores do not, since ids and emails have them.
pub const SEPARATORS: [char; 6] = [':', '/', '|', '#', '{', '}'];
/// They end a fixed word only where the source says so, as in `order_${id}`.
const JOINERS: [char; 3] = ['_', '-', '.'];
const MAX_WORDS: usize = 1 << 15;
/// Postgres allows no longer name.
const MAX_WORD_BYTES: usize = 63;
/// The first words of the keys that libraries make, which are not in the application's source.
const COMMON: [&str; 8] = ["bull", "cache", "keyv", "lock", "rl", "rlflx", "sess", "session"];

/// How the source uses a word.
#[derive(Clone, Copy, Default)]
pub struct Uses {
    /// As a whole string, which a tenant's name may be too.
    pub alone: bool,
    /// Next to a separator, as in `order:${id}`.
    pub in_key: bool,
    /// At the start of a string that begins with a separator, as in `${tenant}:orders`.
    pub after_value: bool,
}

/// The words of the strings in the application's source.
#[derive(Default)]
pub struct Words {
    uses: BoundedMap<Box<str>, Uses, MAX_WORDS>,
    has_source: bool,
}

/// Whether it looks like a name that a programmer chose.
pub fn is_plain(word: &str) -> bool {
    word.len() <= MAX_WORD_BYTES
        && word.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && word.chars().all(|letter| letter.is_ascii_alphanumeric() || JOINERS.contains(&letter))
        && !looks_generated(word)
}

/// A table's, a collection's or a setting's name, with its numbered and generated parts hidden.
pub fn shown_name(name: &str) -> String {
    if name.len() > MAX_WORD_BYTES {
        return HIDDEN.into();
    }
    let mut shown = String::new();
    for part in name.split_inclusive(JOINERS) {
        let (word, joiner) = part.split_at(part.trim_end_matches(JOINERS).len());
        let has_number = word.bytes().filter(u8::is_ascii_digit).count() > 1;
        let is_shown = word.is_empty() || (is_plain(word) && !has_number);
        shown.extend([if is_shown { word } else { HIDDEN }, joiner]);
    }
    // The parts of an email or a UUID may look plain one by one.
    if name.contains('@') || looks_generated(&shown) || name.matches('-').count() >= 4 {
        return HIDDEN.into();
    }
    shown
}

impl Words {
    /// Takes a source's strings, a line each.
    pub fn learn(&mut self, literals: &str) {
        self.has_source = true;
        let may_be_key = |literal: &&str| {
            !literal.contains(char::is_whitespace)
                && !literal.contains("://")
                && !literal.starts_with(['/', '.'])
        };
        for literal in literals.lines().filter(may_be_key) {
            let is_divided = literal.contains(SEPARATORS);
            for (index, word) in literal.split(SEPARATORS).enumerate() {
                if is_plain(word)
                    && let Some(uses) = self.uses.try_get_or_insert_with(word.into(), Uses::default)
                {
                    uses.alone |= !is_divided;
                    uses.in_key |= is_divided || word.ends_with(JOINERS);
                    uses.after_value |= index == 1 && literal.starts_with(SEPARATORS);
                }
            }
        }
    }

    pub fn has_source(&self) -> bool {
        self.has_source
    }

    pub fn uses(&self, word: &str) -> Uses {
        self.uses.get(word).copied().unwrap_or_default()
    }

    pub fn is_common_prefix(word: &str) -> bool {
        COMMON.contains(&word)
    }

    /// The length of the longest start of a part that the source has with its joiner, such as `order_`.
    pub fn joined_prefix(&self, part: &str) -> Option<usize> {
        let start = &part[..part.floor_char_boundary(MAX_WORD_BYTES)];
        let mut ends = start.rmatch_indices(JOINERS).map(|(at, _)| at + 1);
        ends.find(|&end| self.uses(&part[..end]).in_key)
    }
}
