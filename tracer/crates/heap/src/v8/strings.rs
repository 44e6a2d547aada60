//! Strings, in each of the forms that V8 keeps them in.
//!
//! The fields are in `src/objects/string.tq`, and the bits of a string's type in
//! `src/objects/instance-type.h`.

use super::{Class, Heap, Object};
use std::ops::Range;

/// `String::length`, which has 32 bits.
const LENGTH: u64 = 12;
/// The characters of a sequential string, and the first part of a cons, sliced or thin one.
pub(super) const CONTENT: u64 = 16;
/// A cons string's second part, a slice's offset, or an external string's characters.
pub(super) const EXTRA: u64 = 24;
/// `kOneByteStringTag`.
const ONE_BYTE: u16 = 8;
/// `kUncachedExternalStringTag`: the object has no pointer to its characters.
const UNCACHED_EXTERNAL: u16 = 16;
/// Ends the walk of a tree that is damaged. A string built by `+=` has two nodes for each piece.
const MAX_NODES: usize = 1 << 22;
/// Even the first few characters of such a string may lie this deep.
const MIN_NODES: usize = 1 << 20;

/// `StringRepresentationTag`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Sequential,
    Cons,
    External,
    Sliced,
    Thin,
}

pub(super) fn form(string: Object) -> Option<Form> {
    Some(match string.instance_type & 7 {
        0 => Form::Sequential,
        1 => Form::Cons,
        2 => Form::External,
        3 => Form::Sliced,
        5 => Form::Thin,
        _ => return None,
    })
}

pub(super) fn unit_bytes(string: Object) -> u64 {
    if string.instance_type & ONE_BYTE == 0 { 2 } else { 1 }
}

impl Heap {
    /// The length in UTF-16 units.
    pub fn string_length(&self, string: Object) -> Option<u64> {
        (self.class(string) == Class::String)
            .then(|| self.u32_field(string, LENGTH))?
            .map(u64::from)
    }

    /// Up to `limit` UTF-16 units from the start.
    pub fn string(&self, string: Object, limit: usize) -> Option<String> {
        if let Some(text) = self.plain_ascii(string, limit) {
            return Some(text);
        }
        let mut units = Vec::new();
        self.visit_units(string, limit, |unit| units.push(unit))?;
        Some(String::from_utf16_lossy(&units))
    }

    /// The text of a string that is ASCII and in one piece. Nearly all are, and need no conversion.
    fn plain_ascii(&self, string: Object, limit: usize) -> Option<String> {
        let length = self.string_length(string)?.min(limit as u64);
        let is_plain = form(string) == Some(Form::Sequential) && unit_bytes(string) == 1;
        let bytes =
            is_plain.then(|| self.bytes(string.address - 1 + CONTENT, length as usize))??;
        String::from_utf8(bytes).ok().filter(|text| text.is_ascii())
    }

    pub(super) fn string_at(&self, object: Object, offset: u64, limit: usize) -> Option<String> {
        self.string(self.child(object, offset)?, limit)
    }

    pub(super) fn visit_units(
        &self,
        string: Object,
        limit: usize,
        mut visit: impl FnMut(u16),
    ) -> Option<()> {
        self.visit_pieces(string, limit, |piece, is_wide| {
            let bytes = self.bytes(piece.start, (piece.end - piece.start) as usize)?;
            match is_wide {
                true => {
                    bytes.as_chunks().0.iter().for_each(|&pair| visit(u16::from_le_bytes(pair)))
                }
                false => bytes.iter().for_each(|&byte| visit(byte.into())),
            }
            Some(())
        })
    }

    /// Visits the address ranges that hold the first `limit` units, in order, and says for each
    /// whether a unit takes two bytes.
    pub fn visit_pieces(
        &self,
        string: Object,
        limit: usize,
        mut visit: impl FnMut(Range<u64>, bool) -> Option<()>,
    ) -> Option<()> {
        let wanted = self.string_length(string)?.min(limit as u64);
        // Pieces still to read, the next one last: a string, a start in it and a count.
        let mut pending = vec![(string, 0, wanted)];
        for _ in 0..MAX_NODES.min(8 * wanted as usize + MIN_NODES) {
            let Some((string, start, count)) = pending.pop() else { return Some(()) };
            if start + count > self.string_length(string)? {
                return None;
            }
            let characters = match form(string)? {
                Form::Sequential => string.address - 1 + CONTENT,
                Form::External if string.instance_type & UNCACHED_EXTERNAL != 0 => return None,
                Form::External => self.field(string, EXTRA)?,
                Form::Thin => {
                    pending.push((self.child(string, CONTENT)?, start, count));
                    continue;
                }
                Form::Sliced => {
                    let offset = self.count(string, EXTRA)?;
                    pending.push((self.child(string, CONTENT)?, start + offset, count));
                    continue;
                }
                Form::Cons => {
                    let first = self.child(string, CONTENT)?;
                    let split = self.string_length(first)?;
                    let in_first = split.saturating_sub(start).min(count);
                    if in_first < count {
                        let second = self.child(string, EXTRA)?;
                        pending.push((second, start.saturating_sub(split), count - in_first));
                    }
                    if in_first > 0 {
                        pending.push((first, start, in_first));
                    }
                    continue;
                }
            };
            let width = unit_bytes(string);
            let first = characters.wrapping_add(start * width);
            visit(first..first.checked_add(count * width)?, width == 2)?;
        }
        None
    }
}
