//! Counts the entries that each collection gains, by the user and the tool that added them.

use super::{
    calls::{Call, Calls},
    new_entries::EntryValues,
    waits::MILLISECOND,
};
use skillspy_event::{
    Nanos,
    bounded::{BoundedMap, BoundedQueue},
    facts::{Fact, PlaceRef, RequestRef},
};
use skillspy_observation::{Form, StateEntry};
use std::sync::Arc;

const MAX_TALLIES: usize = 4096;
const MAX_PLACES: usize = 4096;
const MAX_TOOLS: usize = 32;
/// If more than one entry in this many comes while no request is open, a timer or the like adds them.
const ENTRIES_PER_STRAY: u64 = 8;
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

/// What is known of how one collection gains entries.
#[derive(Default)]
struct Sources {
    /// The tools that have supplied a value in an entry, or that a probe saw write there.
    proven_tools: BoundedQueue<Arc<str>, MAX_TOOLS>,
    entries: u64,
    /// The entries that came while no request was open.
    strays: u64,
}

/// The additions since the last report.
#[derive(Default)]
pub struct Additions {
    /// By the place's id, and by who added if that is known.
    tallies: BoundedMap<(u64, Option<Adder>), Tally, MAX_TALLIES>,
    sources: BoundedMap<u64, Sources, MAX_PLACES>,
    reported_ns: Nanos,
}

impl Additions {
    pub fn add(&mut self, entry: &StateEntry, found: &EntryValues, calls: &Calls) {
        if !entry.is_new_key || !matches!(entry.form, Form::List | Form::Keyed) {
            return;
        }
        let sources = self.sources.get_or_insert_with(entry.place.id, Sources::default);
        let example = sources.adding_request(entry, found, calls);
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

impl Sources {
    /// Picks among the requests that were open as the entry came: the one that supplied a value in it,
    /// else the only user and tool that a probe saw write there, else the only ones that could have.
    fn adding_request(
        &mut self,
        entry: &StateEntry,
        found: &EntryValues,
        calls: &Calls,
    ) -> Option<RequestRef> {
        let write_in = |call: &Call| {
            let write = call.writes_to(entry.place.id).find(|write| write.key == entry.key)?;
            Some(write.by.clone())
        };
        let open: Vec<&Call> =
            calls.during(entry.since_ns?, entry.at_ns).take(MAX_CANDIDATES).collect();
        self.entries += 1;
        self.strays += u64::from(open.is_empty());
        let writers = open.iter().copied().filter(|call| write_in(call).is_some());
        let call = match supplier(entry, found, calls).or_else(|| first_if_all_alike(writers)) {
            Some(proven) => {
                self.proven_tools.try_push_unique(proven.tool().clone());
                proven
            }
            None => self.only_candidate(&open)?,
        };
        Some(write_in(call).unwrap_or_else(|| call.start.clone()))
    }

    /// A request may be open by chance, so where some tools are known to add, no other is named.
    fn only_candidate<'a>(&self, open: &[&'a Call]) -> Option<&'a Call> {
        let is_known = |call: &&Call| self.proven_tools.contains(call.tool());
        if open.len() == MAX_CANDIDATES || ENTRIES_PER_STRAY * self.strays > self.entries {
            return None;
        }
        let may_add = |call: &&Call| self.proven_tools.is_empty() || is_known(call);
        first_if_all_alike(open.iter().copied().filter(may_add))
    }
}

/// The request that brought a value in the entry, and was open as the entry came. A name or a credential
/// comes with every request of its user, so it points to none of them.
pub fn supplier<'a>(entry: &StateEntry, found: &EntryValues, calls: &'a Calls) -> Option<&'a Call> {
    let from_ns = entry.since_ns?;
    found
        .all()
        .filter(|value| !value.is_public && !value.is_name_or_credential())
        .filter_map(|value| Some((value.class, calls.get(value.first.request)?)))
        .filter(|(_, call)| call.overlaps(from_ns, entry.at_ns))
        // What a user sent says more than a result, which a request that only read may have shown first.
        .max_by_key(|(class, call)| (*class, call.seq()))
        .map(|(_, call)| call)
}

fn first_if_all_alike<'a>(mut calls: impl Iterator<Item = &'a Call>) -> Option<&'a Call> {
    let first = calls.next()?;
    calls.all(|call| call.user() == first.user() && call.tool() == first.tool()).then_some(first)
}
