//! Counts the entries that each collection gains, by the user and the tool that added them.

use super::{
    calls::{Call, Calls},
    new_entries::EntryValues,
    waits::MILLISECOND,
};
use skillspy_event::{
    Nanos,
    bounded::BoundedMap,
    facts::{Fact, PlaceRef, RequestRef},
};
use skillspy_observation::{Form, StateEntry};
use std::sync::Arc;

const MAX_TALLIES: usize = 4096;
/// Of the requests that were open as an entry came, only this many are looked at.
const MAX_CANDIDATES: usize = 64;
/// Each report is a fact for each tally, so this bounds what a busy collection adds to a recording.
const REPORT_INTERVAL_NS: Nanos = 500 * MILLISECOND;

#[derive(PartialEq, Eq, Hash)]
struct Adder {
    user: Arc<str>,
    tool: Arc<str>,
    stack: Option<u32>,
}

struct Tally {
    place: Arc<PlaceRef>,
    first_ns: Nanos,
    example: Option<RequestRef>,
    count: u64,
}

/// The additions since the last report.
#[derive(Default)]
pub struct Additions {
    /// By the place's id, and by who added if that is known.
    tallies: BoundedMap<(u64, Option<Adder>), Tally, MAX_TALLIES>,
    reported_ns: Nanos,
}

impl Additions {
    pub fn add(&mut self, entry: &StateEntry, found: &EntryValues, calls: &Calls) {
        if !entry.is_new_key || !matches!(entry.form, Form::List | Form::Keyed) {
            return;
        }
        let example = adding_request(entry, found, calls);
        let adder =
            example.clone().map(|RequestRef { user, tool, stack, .. }| Adder { user, tool, stack });
        let new = || Tally {
            place: entry.place.reference.clone(),
            first_ns: entry.at_ns,
            example,
            count: 0,
        };
        if let Some(tally) = self.tallies.try_get_or_insert_with((entry.place.id, adder), new) {
            tally.count += 1;
        }
    }

    pub fn report(&mut self, now_ns: Nanos, facts: &mut Vec<Fact>) {
        if now_ns.saturating_sub(self.reported_ns) < REPORT_INTERVAL_NS {
            return;
        }
        self.reported_ns = now_ns;
        for (_, Tally { place, first_ns, example, count }) in self.tallies.drain() {
            facts.push(Fact::Added { place, at_ns: first_ns, by: example, count });
        }
    }
}

/// Picks among the requests that were open as the entry came: the one that supplied a value in it, else
/// the only user and tool that a probe saw write there, else the only user and tool at all.
fn adding_request(entry: &StateEntry, found: &EntryValues, calls: &Calls) -> Option<RequestRef> {
    let from_ns = entry.since_ns?;
    let write_in = |call: &Call| {
        let write = call.writes_to(entry.place.id).find(|write| write.key == entry.key)?;
        Some(write.by.clone())
    };
    let supplier = found
        .all()
        .filter(|value| !value.is_public)
        .filter_map(|value| calls.get(value.first.request))
        .filter(|call| call.overlaps(from_ns, entry.at_ns))
        .max_by_key(|call| call.seq());
    let call = supplier.or_else(|| {
        let open: Vec<&Call> = calls.during(from_ns, entry.at_ns).take(MAX_CANDIDATES).collect();
        let writer =
            first_if_all_alike(open.iter().copied().filter(|call| write_in(call).is_some()));
        if writer.is_some() || open.len() == MAX_CANDIDATES {
            return writer;
        }
        first_if_all_alike(open.into_iter())
    })?;
    Some(write_in(call).unwrap_or_else(|| call.start.clone()))
}

fn first_if_all_alike<'a>(mut calls: impl Iterator<Item = &'a Call>) -> Option<&'a Call> {
    let first = calls.next()?;
    calls.all(|call| call.user() == first.user() && call.tool() == first.tool()).then_some(first)
}
