//! What the heap reader tells of the state's contents. All text here is plaintext.

use skillspy_event::{Nanos, facts::PlaceRef};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Form {
    Slot,
    List,
    Keyed,
    /// The strings in the application's source.
    Source,
}

/// A variable, a field, or a whole collection.
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct PolledPlace {
    pub id: u64,
    pub spot: Arc<PlaceRef>,
    pub is_own: bool,
    /// A WeakMap, whose keys are objects that some other place keeps.
    pub is_weak: bool,
}

#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct StateEntry {
    pub site: Arc<PolledPlace>,
    pub form: Form,
    /// Stands for the key and the content together.
    pub id: u64,
    pub key: String,
    pub text: String,
    pub traits: u128,
    /// It came to be so between these times. There is no first if it was so at attach.
    pub since_ns: Option<Nanos>,
    pub at_ns: Nanos,
    pub is_new_key: bool,
}

#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum Change {
    Came(StateEntry),
    Went {
        id: u64,
        at_ns: Nanos,
    },
    /// A variable that the source assigns to, which may hold a value too briefly for any poll.
    Assignable(Arc<PolledPlace>),
    /// Collections have moved the state about, so polls may have missed some of what it holds.
    Moved,
    /// State that may hold users' data is past a limit, and is not all read.
    Unread,
}

#[derive(Clone, Default)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct Summary {
    /// Its strings, a line each. For a number, that number.
    pub text: String,
    pub hash: u64,
    /// A bit for each thing that marks a stage and not an instance: words, flags and small numbers.
    pub traits: u128,
    /// The value is too large or too deep for all of its text to be here.
    pub is_partial: bool,
}
