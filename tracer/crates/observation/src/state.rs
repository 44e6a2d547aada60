//! What polls find in the target's state. All text here is plaintext.

use skillspy_event::{Nanos, facts::PlaceRef};
use std::sync::Arc;

/// How a place holds its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Form {
    /// One value that is replaced whole, as in a variable or a field.
    Slot,
    /// Items with no keys, as in an array.
    List,
    /// Entries under keys, as in a Map or an object that is used as one.
    Keyed,
    /// The strings in the application's source.
    Source,
}

/// A variable, a field or a whole collection that the heap reader polls.
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct PolledPlace {
    pub id: u64,
    /// Its path and its declaration, as findings show them.
    #[cfg_attr(feature = "capture", serde(alias = "spot"))]
    pub reference: Arc<PlaceRef>,
    /// The application declares it, and not a library or Node.
    #[cfg_attr(feature = "capture", serde(alias = "is_own"))]
    pub is_application: bool,
    /// A WeakMap, whose keys are objects that some other place keeps.
    pub is_weak: bool,
    /// A field of a library's object, such as a database client, that the application holds and never assigns to.
    #[cfg_attr(feature = "capture", serde(default))]
    pub is_library_field: bool,
}

/// One value that a place holds: a variable's value, an array's item or a Map's entry.
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct StateEntry {
    #[cfg_attr(feature = "capture", serde(alias = "site"))]
    pub place: Arc<PolledPlace>,
    pub form: Form,
    /// A hash of the key and the content together, so a changed entry has a new id.
    pub id: u64,
    pub key: String,
    /// As in `Summary`.
    pub text: String,
    /// As in `Summary`.
    pub traits: u128,
    /// The entry appeared between `since_ns` and `at_ns`. `None` means that it was there at attach.
    pub since_ns: Option<Nanos>,
    pub at_ns: Nanos,
    /// The previous poll found no entry under this key.
    pub is_new_key: bool,
}

/// What a poll has found, compared with the one before.
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Change {
    /// An entry is new, or has new content.
    Came(StateEntry),
    /// The entry with this id was removed or replaced.
    Went { id: u64, at_ns: Nanos },
    /// A variable that the source assigns to, which may hold a value too briefly for any poll.
    Assignable(Arc<PolledPlace>),
    /// Garbage collection has moved the state, so polls may have missed some of what it holds.
    Moved,
    /// State that may hold users' data is past a limit, and is not all read.
    Unread,
    /// The search of the whole heap with this id has ended. `holders` have some of its values, and are
    /// polled from now on. When each came is not known, so its `since_ns` is 0. If `is_whole`, no other
    /// state held them. A holder has the id that its `Came` has had, and a `Went` follows when it goes.
    Searched { id: u64, holders: Vec<StateEntry>, is_whole: bool },
    /// A survey has ended. Until one has met no garbage collection, places may be missing.
    Surveyed { has_found_all: bool },
}

/// A JavaScript value, flattened to the text that taint tracking searches.
#[derive(Clone, Default)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct Summary {
    /// Its strings, a line each. For a number, that number.
    pub text: String,
    pub hash: u64,
    /// A bit set of its words, flags and small numbers. Those show the stage of a workflow, such as
    /// `paid: true`, where ids and free text would differ for each entry.
    pub traits: u128,
    /// The value is too large or too deep for all of its text to be here.
    pub is_partial: bool,
}
