//! From the bytes of database connections to calls.

mod call;

pub use call::{Cell, DatabaseCall, Effect, Slot, SlotKind};

use super::Seen;
use skillspy_event::{Nanos, Seq};
use skillspy_observation::Activity;

/// The connections to databases.
#[derive(Default)]
pub struct Databases;

impl Databases {
    /// Takes what no other protocol has claimed, and every close and gap. Returns whether the bytes are
    /// a database's.
    pub fn observe(
        &mut self,
        _activity: Activity,
        _at_ns: Nanos,
        _context: Option<Seq>,
        _out: &mut dyn FnMut(Seen),
    ) -> bool {
        false
    }

    /// Takes the strings of the application's source, a line each. They say which parts of a key are fixed.
    pub fn learn_literals(&mut self, _literals: &str) {}
}
