//! Takes on the places that a search of the heap has found, and answers that search.

use super::{
    Contents, SINCE_THE_START, Word,
    entries::{Entry, Extent, MAX_KEY_BYTES, Reader, Reading, nonzero_hash},
    history::{History, identify},
};
use crate::state::{
    StateReader,
    graph::{Holders, HoldingPlace},
};
use rustc_hash::FxHashSet;
use skillspy_event::{Nanos, Place};
use skillspy_observation::{Change, Form, StateEntry};
use std::cmp::Reverse;
use tracing::debug;

/// Of one place, the newest this many entries that have a value are given as holders.
const MAX_ENTRIES_OF_A_PLACE: usize = 16;

/// The entries that a search has found.
#[derive(Default)]
struct Answer {
    holders: Vec<StateEntry>,
    /// The ids of those that have gone since.
    gone: Vec<u64>,
}

impl Contents {
    /// Polls the holders, now and from now on, and then adds `Change::Searched`.
    pub fn adopt_holders(
        &mut self,
        state: &mut StateReader,
        id: u64,
        Holders { places, mut is_whole }: Holders,
        now: &impl Fn() -> Nanos,
        changes: &mut Vec<Change>,
    ) {
        debug!(id, places = places.len(), is_whole, "a search has ended");
        let (mut answer, mut polled) = (Answer::default(), FxHashSet::default());
        for holding in places {
            state.heap.refresh();
            let Some(index) = state.find_or_pin(holding.place.clone(), holding.route.clone())
            else {
                is_whole = false;
                continue;
            };
            for new in self.add_new_places(state, changes) {
                self.polled.entry(new).or_default().history = History::since(SINCE_THE_START);
                if new != index {
                    self.poll(state, new, now, changes);
                }
            }
            if self.unpolled.remove(&index) {
                self.add_place(state, index, changes);
                self.polled.entry(index).or_default().history = History::since(SINCE_THE_START);
            }
            if polled.insert(index) {
                self.due.iter_mut().for_each(|lane| lane.retain(|Reverse(due)| due.1 != index));
                let polled = self.polled.entry(index).or_default();
                (polled.is_close, polled.next_whole_ns) = (true, 0);
                self.poll(state, index, now, changes);
            }
            is_whole &= self.add_entries(state, index, holding, now(), &mut answer).is_some();
        }
        let Answer { mut holders, gone } = answer;
        let mut ids = FxHashSet::default();
        holders.retain(|holder| ids.insert(holder.id));
        changes.push(Change::Searched { id, holders, is_whole });
        changes.extend(gone.into_iter().map(|id| Change::Went { id, at_ns: now() }));
    }

    /// Adds the entries of a place that have the values, with the ids that polls give them.
    fn add_entries(
        &mut self,
        state: &StateReader,
        index: usize,
        holding: HoldingPlace,
        at_ns: Nanos,
        answer: &mut Answer,
    ) -> Option<()> {
        let HoldingPlace {
            place: Place { path, .. },
            route,
            form,
            field,
            mut key,
            content,
            values,
        } = holding;
        let has = |entry: &Entry, value: &str| {
            entry.content.text.contains(value) || entry.key.contains(value)
        };
        let has_any = |entry: &Entry| values.iter().any(|value| has(entry, value));
        let polled = self.polled.get(&index)?;
        let mut reader = Reader { state, index, places: &mut self.places };
        let mut reading = reader.entries(&polled.children, Extent::Whole)?;

        // A summary leaves out what is deep or far inside a value, and a reading the oldest of very
        // many entries. Then the entry is taken as the search saw it.
        let mut is_gone = false;
        if !reading.entries.iter().any(has_any) {
            key.truncate(key.floor_char_boundary(MAX_KEY_BYTES));
            let (field, word) = match (form, field) {
                (Form::Slot, Some(field)) => {
                    (nonzero_hash(&(&*path, &field)), Word::After(route.steps.len()))
                }
                (Form::Slot, None) => (nonzero_hash(&&*path), Word::After(route.steps.len())),
                _ => (0, Word::OfCollection),
            };
            let same_field = reading.entries.iter().find(|entry| entry.field == field);
            let place = same_field.map(|entry| entry.place.clone());
            let place = place.or_else(|| reader.place(&path, word))?;
            let mut entry = Entry { place, field, key, content };
            is_gone = has_any(&entry) && !reading.is_partial;
            for value in &values {
                if !has(&entry, value) {
                    entry.content.text.extend(["\n", value]);
                }
            }
            reading = Reading { form, ..Reading::of_slots(vec![entry]) };
        }

        let (ids, form) = (identify(&reading), polled.history.form_of(&reading));
        let found = reading.entries.into_iter().zip(ids).rev().filter(|(entry, _)| has_any(entry));
        for (Entry { place, key, content, .. }, (_, id)) in found.take(MAX_ENTRIES_OF_A_PLACE) {
            answer.gone.extend(is_gone.then_some(id));
            answer.holders.push(StateEntry {
                place,
                form,
                id,
                key,
                text: content.text,
                traits: content.traits,
                since_ns: SINCE_THE_START,
                at_ns,
                is_new_key: false,
            });
        }
        Some(())
    }
}
