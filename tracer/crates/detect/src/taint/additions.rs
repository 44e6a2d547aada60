//! Whose requests each collection gains its entries through.

use super::{TaintTracker, calls::Call};
use rustc_hash::FxHashMap;
use skillspy_event::{
    Nanos,
    facts::{Fact, PlaceRef, RequestRef},
};
use skillspy_observation::{Form, StateEntry};
use std::sync::Arc;

const MAX_TALLIES: usize = 4096;
const MAX_CANDIDATES: usize = 64;
const REPORT_INTERVAL_NS: Nanos = 500_000_000;

/// A site, and the user, tool and stack that added to it.
type Adder = (u64, Option<(Arc<str>, Arc<str>, Option<u32>)>);

#[derive(Default)]
pub struct Additions {
    tallies: FxHashMap<Adder, (Arc<PlaceRef>, Nanos, Option<RequestRef>, u64)>,
    reported_ns: Nanos,
}

impl Additions {
    pub fn report(&mut self, now_ns: Nanos, facts: &mut Vec<Fact>) {
        if now_ns.saturating_sub(self.reported_ns) >= REPORT_INTERVAL_NS {
            self.reported_ns = now_ns;
            let tallies = self.tallies.drain().map(|(_, tally)| tally);
            facts.extend(tallies.map(|(spot, at_ns, party, count)| Fact::Added {
                spot,
                at_ns,
                party,
                count,
            }));
        }
    }
}

impl TaintTracker {
    /// Takes the number of an entry in the mirror.
    pub(super) fn tally_addition(&mut self, number: u64) -> Option<()> {
        let state_entry = &self.shadow_state.get(number)?.state_entry;
        (state_entry.is_new_key && matches!(state_entry.form, Form::List | Form::Keyed))
            .then_some(())?;
        let party = self.adder(state_entry);
        let adder =
            party.as_ref().map(|party| (party.user.clone(), party.tool.clone(), party.stack));
        let (tallies, key) = (&mut self.additions.tallies, (state_entry.site.id, adder));
        (tallies.len() < MAX_TALLIES || tallies.contains_key(&key)).then_some(())?;
        tallies
            .entry(key)
            .or_insert_with(|| (state_entry.site.spot.clone(), state_entry.at_ns, party, 0))
            .3 += 1;
        Some(())
    }

    /// Of the requests that were open as the entry came: the one that brought what is in it, else the
    /// only user and tool that a probe saw write there, else the only user and tool at all.
    fn adder(&self, state_entry: &StateEntry) -> Option<RequestRef> {
        let (from_ns, to_ns) = (state_entry.since_ns?, state_entry.at_ns);
        let write_in = |call: &Call| {
            let mut writes = call
                .touches
                .iter()
                .filter(|touch| touch.is_write && touch.site.id == state_entry.site.id);
            writes.find(|touch| touch.key == state_entry.key).map(|touch| touch.party.clone())
        };
        let values = [&state_entry.key, &state_entry.text]
            .into_iter()
            .flat_map(|text| self.values.find(text));
        let bringers = values
            .filter(|value| !value.is_public)
            .filter_map(|value| self.calls.get(value.first.request));
        let bringer = bringers
            .filter(|call| call.overlaps(from_ns, to_ns))
            .max_by_key(|call| call.party.request);
        let call = bringer.or_else(|| {
            let open: Vec<&Call> = self.calls.during(from_ns, to_ns).take(MAX_CANDIDATES).collect();
            let writers = open.iter().copied().filter(|call| write_in(call).is_some());
            sole(writers)
                .or_else(|| sole(open.iter().copied()).filter(|_| open.len() < MAX_CANDIDATES))
        })?;
        Some(write_in(call).unwrap_or_else(|| call.party.clone()))
    }
}

fn sole<'a>(mut calls: impl Iterator<Item = &'a Call>) -> Option<&'a Call> {
    let first = calls.next()?;
    calls
        .all(|call| call.party.user == first.party.user && call.party.tool == first.party.tool)
        .then_some(first)
}
