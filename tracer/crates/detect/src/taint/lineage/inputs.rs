//! What each user has sent, and which arguments only name a thing that others can name too.

use super::terms::{Term, pieces_of};
use crate::taint::handles::is_handle_name;
use rustc_hash::FxBuildHasher;
use skillspy_event::{bounded::BoundedMap, names::Name};
use std::hash::BuildHasher;

const MAX_TERMS: usize = 1 << 16;
/// Only this much of a text is indexed, so that one upload does not displace all other input.
const MAX_TEXT_BYTES: usize = 2048;
const MAX_ARGUMENTS: usize = 4096;
const REFERENCES: [&str; 12] = [
    "ids", "name", "slug", "sku", "code", "path", "file", "uri", "url", "model", "type", "category",
];
/// One known value may be chance.
const MIN_KNOWN_VALUES: u32 = 2;

#[derive(Default)]
struct Argument {
    /// It is named like an id or a name.
    is_reference: bool,
    values: u32,
    /// Its values that had been shown before they were sent, or that another user had sent.
    known_values: u32,
}

#[derive(Default)]
pub struct Inputs {
    /// Each is the hash of a user and a term.
    sent: BoundedMap<u64, (), MAX_TERMS>,
    arguments: BoundedMap<u64, Argument, MAX_ARGUMENTS>,
}

impl Inputs {
    pub fn add(&mut self, user: &str, text: &str) {
        pieces_of(&text[..text.floor_char_boundary(MAX_TEXT_BYTES)], &mut |piece| {
            self.sent.insert(FxBuildHasher.hash_one((user, piece.term)), ());
        });
    }

    pub fn has_sent(&self, user: &str, term: Term) -> bool {
        self.sent.contains_key(&FxBuildHasher.hash_one((user, term)))
    }

    /// Counts a value of a tool's argument, and returns the argument's id.
    pub fn count(&mut self, tool: &str, name: &str, is_known: bool) -> u64 {
        let id = FxBuildHasher.hash_one((tool, name));
        let argument = self.arguments.get_or_insert_with(id, || Argument {
            is_reference: is_handle_name(name) || Name::of(name).has(&REFERENCES),
            ..Argument::default()
        });
        argument.values = argument.values.saturating_add(1);
        argument.known_values = argument.known_values.saturating_add(is_known.into());
        id
    }

    /// Whether users choose the argument's values from a list that they all know.
    pub fn is_menu(&self, argument: u64) -> bool {
        self.arguments.get(&argument).is_some_and(|Argument { values, known_values, .. }| {
            *known_values >= MIN_KNOWN_VALUES && *known_values >= values / 2
        })
    }

    pub fn is_reference(&self, argument: u64) -> bool {
        self.arguments.get(&argument).is_some_and(|argument| argument.is_reference)
    }
}
