//! Divides a key into parts, and hides those that vary in its shape.

use crate::wire::databases::{
    SlotKind,
    values::Slots,
    words::{SEPARATORS, Words, is_plain},
};
use skillspy_event::redact::HIDDEN;

/// The last part of a longer key holds all the rest, which is most often a URL or a query.
const MAX_PARTS: usize = 8;
/// Of the separators between two parts, as in `}:{`.
const MAX_SEPARATOR_BYTES: usize = 3;

struct Part<'a> {
    /// The separators before it.
    before: &'a str,
    text: &'a str,
    is_fixed: bool,
}

/// A key, a channel or a field of a hash.
pub struct Key<'a> {
    parts: Vec<Part<'a>>,
    /// Such as `order:*:*`.
    pub shape: String,
}

fn starts_json(text: &str) -> bool {
    text.starts_with("{\"") || text.starts_with('[')
}

/// The parts, and the separators after the last. Parts that the source has in a key are fixed.
fn divide<'a>(mut rest: &'a str, words: &Words) -> (Vec<Part<'a>>, &'a str) {
    let mut parts = Vec::new();
    // After a prefix such as `order_`, underscores divide the rest too.
    let mut splits_at_underscore = false;
    loop {
        let is_separator =
            |letter: char| SEPARATORS.contains(&letter) || (splits_at_underscore && letter == '_');
        let separators = (0..MAX_SEPARATOR_BYTES)
            .take_while(|&at| rest[at..].starts_with(is_separator) && !starts_json(&rest[at..]));
        let (before, after) = rest.split_at(separators.count());
        if after.is_empty() {
            return (parts, before);
        }
        let is_last = parts.len() + 1 == MAX_PARTS || starts_json(after);
        let end = after.find(is_separator).filter(|&end| end > 0 && !is_last);
        let mut text = &after[..end.unwrap_or(after.len())];
        if !is_last
            && !words.uses(text).in_key
            && let Some(length) = words.joined_prefix(text)
        {
            text = &text[..length];
            splits_at_underscore |= text.ends_with('_');
        }
        parts.push(Part { before, text, is_fixed: words.uses(text).in_key });
        rest = &after[text.len()..];
    }
}

/// Whether a first word is fixed although the source has it in no key.
fn is_prefix(parts: &[Part], words: &Words) -> bool {
    let (first, second) = (parts[0].text, parts.get(1).map(|part| part.text));
    if Words::is_common_prefix(first) {
        true
    } else if words.has_source() {
        words.uses(first).alone && !second.is_some_and(|second| words.uses(second).after_value)
    } else {
        // Of two words, either may be the tenant.
        is_plain(first)
            && !first.contains(|letter: char| letter.is_ascii_digit())
            && parts[0].before.is_empty()
            && second.is_some_and(|second| !is_plain(second))
    }
}

impl<'a> Key<'a> {
    pub fn new(text: &'a str, words: &Words) -> Self {
        let (mut parts, end) = divide(text, words);
        if !parts.is_empty() && is_prefix(&parts, words) {
            parts[0].is_fixed = true;
        }
        Self::of_parts(parts, end)
    }

    /// A field is as often an id or a name as a fixed word, so its first word gets no benefit of the doubt.
    pub fn of_field(text: &'a str, words: &Words) -> Self {
        let (parts, end) = divide(text, words);
        Self::of_parts(parts, end)
    }

    fn of_parts(parts: Vec<Part<'a>>, end: &str) -> Self {
        let shown = |part: &Part<'a>| [part.before, if part.is_fixed { part.text } else { HIDDEN }];
        Self { shape: parts.iter().flat_map(shown).chain([end]).collect(), parts }
    }

    /// Each part's name is `prefix`, the shape and its position.
    pub fn add_slots(&self, prefix: &str, slots: &mut Slots) {
        for (position, part) in self.parts.iter().enumerate() {
            slots.add(SlotKind::Filter, format!("{prefix}{} {position}", self.shape), part.text);
        }
    }
}
