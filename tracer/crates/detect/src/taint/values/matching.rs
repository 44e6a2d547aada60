//! When a piece of text counts as an occurrence of a value.

use crate::taint::leaves::MIN_VALUE_BYTES;
use skillspy_event::facts::Class;
use std::ops::Range;

/// A longer value is known by this much of it. A length must fit in a byte.
pub const MAX_VALUE_BYTES: usize = 200;
const _: () = assert!(MAX_VALUE_BYTES <= u8::MAX as usize);
/// From this length on a value does not occur by chance, so it is found even inside a longer word.
const UNMISTAKABLE_BYTES: usize = 16;
/// Shorter names are found only as a whole field.
const MIN_WORD_BYTES: usize = 3;

/// The part of a value by which it is known. Tokens of one issuer start alike, so of those it is the end.
pub fn trimmed(text: &str, class: Class) -> &str {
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
pub fn needs_own_line(value: &str) -> bool {
    value.len() < MIN_WORD_BYTES
        || (value.len() < MIN_VALUE_BYTES && value.bytes().all(|byte| byte.is_ascii_digit()))
}

pub fn is_whole_line(text: &[u8], range: &Range<usize>) -> bool {
    text[..range.start].last().is_none_or(|&byte| byte == b'\n')
        && text.get(range.end).is_none_or(|byte| b"\r\n".contains(byte))
}

/// Whether `text` has `value` in it, by the same rules as `Values::find`.
pub fn contains(text: &str, value: &str) -> bool {
    if needs_own_line(value) {
        return text.lines().any(|line| line == value);
    }
    text.len() >= value.len()
        && text
            .match_indices(value)
            .any(|(at, _)| stands_alone(text.as_bytes(), &(at..at + value.len())))
}
