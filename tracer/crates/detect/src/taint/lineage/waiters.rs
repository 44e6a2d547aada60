//! Says which request waited for a call. It names none unless one alone fits.

use super::{linking::Unlinked, origins::Origin};
use crate::taint::calls::Call;
use skillspy_event::{Seq, bounded::BoundedMap};

const MAX_STATEMENTS: usize = 1 << 12;
/// If more than one call in this many runs while no request is open, a timer or a queue makes them.
const CALLS_PER_STRAY: u64 = 8;

#[derive(Default)]
struct Tally {
    calls: u64,
    strays: u64,
}

#[derive(Default)]
pub struct Waiters(BoundedMap<u64, Tally, MAX_STATEMENTS>);

impl Waiters {
    /// `fits` are the open requests that the call's values, credential and arguments point to.
    pub fn of(&mut self, call: &Unlinked, origin: &Origin, fits: &[&Call]) -> Option<Seq> {
        let tally = self.0.get_or_insert_with(origin.statement, Tally::default);
        tally.calls += 1;
        tally.strays += u64::from(call.candidates.is_empty());
        let is_background = CALLS_PER_STRAY * tally.strays > tally.calls;
        match (fits, &call.candidates[..]) {
            ([only], [_, _, ..] | [(_, true)]) => Some(only.seq()),
            ([only], _) => origin.context.or((!is_background).then(|| only.seq())),
            _ => origin.context,
        }
    }
}
