//! Compares each reading of a place with the one before.

use super::entries::{Entry, NEWEST_ENTRIES, Reading, nonzero_hash};
use rustc_hash::FxHashMap;
use skillspy_event::Nanos;
use skillspy_observation::{Change, Form, StateEntry};

/// A garbage collection ends sooner. After this long, what looks like a forwarding address is taken
/// for other data, so that entries can still go.
const MAX_MOVING_NS: Nanos = 500_000_000;

/// An entry of the last reading.
struct Known {
    /// Stands for the key and the content together.
    id: u64,
    /// When it was last read with this id.
    read_ns: Nanos,
    /// When its key was last read, with any content.
    seen_ns: Nanos,
}

/// What a place held at its last reading.
#[derive(Default)]
pub(super) struct History {
    /// The entries by their keys. An array's have none, and are identified by their content and its
    /// repetition.
    known: FxHashMap<u64, Known>,
    /// `None` before the first reading of a place that was there at attach.
    whole_ns: Option<Nanos>,
    read_ns: Option<Nanos>,
    has_order: bool,
    has_changed: bool,
    /// Since when every reading has met a garbage collection.
    moving_since_ns: Option<Nanos>,
    /// How often an array's content was replaced, and then how often it was appended to. One that
    /// is mostly replaced counts as a single value.
    replacements: u32,
    appends: u32,
}

/// The name and the id of each entry.
pub(super) fn identify(reading: &Reading) -> Vec<(u64, u64)> {
    let mut repetitions: FxHashMap<u64, u32> = FxHashMap::default();
    let identify = |entry: &Entry| {
        let is_nameless = entry.key.is_empty() && entry.field == 0;
        let name = nonzero_hash(&(
            entry.place.id,
            entry.field,
            &entry.key,
            is_nameless.then_some(entry.content.hash),
        ));
        let repetition = repetitions.entry(name).or_default();
        *repetition += 1;
        (nonzero_hash(&(name, *repetition)), nonzero_hash(&(name, *repetition, entry.content.hash)))
    };
    reading.entries.iter().map(identify).collect()
}

impl History {
    pub fn since(whole_ns: Option<Nanos>) -> Self {
        Self { whole_ns, ..Self::default() }
    }

    pub fn is_unread(&self) -> bool {
        self.read_ns.is_none()
    }

    /// Whether reading only the newest entries is possible, and saves anything.
    pub fn has_order(&self) -> bool {
        self.has_order && self.known.len() > NEWEST_ENTRIES
    }

    /// The form that the entries of a reading count as.
    pub fn form_of(&self, reading: &Reading) -> Form {
        let margin = if reading.is_replaceable { 0 } else { 3 + 2 * u64::from(self.appends) };
        let is_one_value = u64::from(self.replacements) > u64::from(self.appends) + margin;
        if is_one_value { Form::Slot } else { reading.form }
    }

    /// Returns whether anything changed.
    pub fn update(
        &mut self,
        mut read: impl FnMut() -> Option<Reading>,
        started_ns: Nanos,
        now: &impl Fn() -> Nanos,
        changes: &mut Vec<Change>,
    ) -> bool {
        let Some(reading) = read() else { return false };
        let at_ns = now();
        let names = identify(&reading);
        let kept = names
            .iter()
            .filter(|(name, id)| self.known.get(name).is_some_and(|known| known.id == *id))
            .count();
        let has_changed = kept < names.len() || (reading.is_whole && kept < self.known.len());
        // A collection that is read while it moves seems to lose entries and to gain them again.
        let needs_second = has_changed && reading.form != Form::Slot && !self.is_unread();
        let second = needs_second.then(read);
        let is_moving = reading.is_moving
            || second.as_ref().is_some_and(|second| second.as_ref().is_none_or(|it| it.is_moving));
        let second: Option<FxHashMap<u64, u64>> =
            second.map(|second| second.iter().flat_map(identify).collect());
        // Both readings agree on a half-copied object if the collector's thread is preempted.
        let is_whole = !self.may_be_moving(is_moving, started_ns) && reading.is_whole;

        if reading.form == Form::List && is_whole && kept < names.len() && !self.known.is_empty() {
            let is_append = names.len() >= self.known.len() && 2 * kept >= self.known.len();
            let tally = if is_append { &mut self.appends } else { &mut self.replacements };
            *tally = tally.saturating_add(1);
        }
        let form = self.form_of(&reading);

        if reading.is_partial && !self.is_unread() && (has_changed || self.has_changed) {
            changes.push(Change::Unread);
        }
        self.has_changed |= has_changed && !self.is_unread();

        for (entry, (name, id)) in reading.entries.into_iter().zip(names) {
            let before = self.known.get(&name).map(|known| (known.id, known.read_ns));
            if before.is_none_or(|(known, _)| known != id) {
                // A new key whose entry is still changing is there all the same.
                let is_unsure = |ids: &FxHashMap<u64, u64>| {
                    ids.get(&name).is_none_or(|again| *again != id && before.is_some())
                };
                if form != Form::Slot && second.as_ref().is_some_and(is_unsure) {
                    self.known.entry(name).and_modify(|known| known.seen_ns = started_ns);
                    continue;
                }
                changes.extend(before.map(|(id, _)| Change::Went { id, at_ns }));
                let newest_ns =
                    self.read_ns.filter(|_| reading.has_order && !reading.is_whole && kept > 0);
                let since_ns = before.map(|(_, read_ns)| read_ns).or(newest_ns).or(self.whole_ns);
                // A place that was found late may have had its keys all along.
                let is_new_key = before.is_none() && !self.is_unread();
                let Entry { place, key, content, .. } = entry;
                if content.is_partial && place.is_application && since_ns.is_some() {
                    changes.push(Change::Unread);
                }
                if since_ns.is_some() || !content.text.is_empty() || !key.is_empty() {
                    changes.push(Change::Came(StateEntry {
                        place,
                        form,
                        id,
                        key,
                        text: content.text,
                        traits: content.traits,
                        since_ns,
                        at_ns,
                        is_new_key,
                    }));
                }
            }
            self.known.insert(name, Known { id, read_ns: started_ns, seen_ns: started_ns });
        }
        if is_whole {
            let has_gone = |name: &u64, known: &mut Known| {
                known.seen_ns != started_ns
                    && second.as_ref().is_none_or(|ids| !ids.contains_key(name))
            };
            changes.extend(
                self.known
                    .extract_if(has_gone)
                    .map(|(_, known)| Change::Went { id: known.id, at_ns }),
            );
            self.whole_ns = Some(started_ns);
        }
        (self.read_ns, self.has_order) = (Some(started_ns), reading.has_order);
        has_changed
    }

    fn may_be_moving(&mut self, seems_so: bool, now_ns: Nanos) -> bool {
        self.moving_since_ns = seems_so.then(|| self.moving_since_ns.unwrap_or(now_ns));
        self.moving_since_ns.is_some_and(|since_ns| now_ns < since_ns + MAX_MOVING_NS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_event::{Location, facts::PlaceRef};
    use skillspy_observation::{PolledPlace, Summary};
    use std::sync::Arc;

    fn list(hashes: &[u64], is_moving: bool) -> Option<Reading> {
        let place = Arc::new(PolledPlace {
            id: 1,
            reference: Arc::new(PlaceRef::new("notes", Location::of_file("a.js".into()))),
            is_application: true,
            is_weak: false,
            is_library_field: false,
        });
        let entries = hashes.iter().map(|&hash| Entry {
            place: place.clone(),
            field: 0,
            key: String::new(),
            content: Summary { text: "note".into(), hash, traits: 0, is_partial: false },
        });
        Some(Reading { form: Form::List, is_moving, ..Reading::of_slots(entries.collect()) })
    }

    /// Returns how many entries came, and how many went.
    fn poll(history: &mut History, at_ns: Nanos, readings: [Option<Reading>; 2]) -> [usize; 2] {
        let (mut readings, mut changes) = (readings.into_iter(), Vec::new());
        history.update(|| readings.next().unwrap(), at_ns, &|| at_ns, &mut changes);
        let came = changes.iter().filter(|change| matches!(change, Change::Came(_))).count();
        [came, changes.len() - came]
    }

    fn with_two_entries() -> History {
        let mut history = History::default();
        assert_eq!(poll(&mut history, 1, [list(&[7, 8], false), None]), [2, 0]);
        history
    }

    #[test]
    fn an_entry_goes_once_two_readings_lack_it() {
        let mut history = with_two_entries();
        assert_eq!(poll(&mut history, 2, [list(&[7], false), list(&[7, 8], false)]), [0, 0]);
        assert_eq!(poll(&mut history, 3, [list(&[7], false), None]), [0, 0]);
        assert_eq!(poll(&mut history, 4, [list(&[7], false), list(&[7], false)]), [0, 1]);
    }

    #[test]
    fn entries_that_a_garbage_collection_hides_neither_go_nor_come_again() {
        let mut history = with_two_entries();
        assert_eq!(poll(&mut history, 2, [list(&[], true), list(&[], true)]), [0, 0]);
        assert_eq!(poll(&mut history, 3, [(); 2].map(|()| list(&[7, 8, 9], false))), [1, 0]);
    }

    #[test]
    fn entries_still_go_from_a_place_that_always_seems_to_move() {
        let mut history = with_two_entries();
        let gone = [2, 2 + MAX_MOVING_NS]
            .map(|at_ns| poll(&mut history, at_ns, [(); 2].map(|()| list(&[7], true)))[1]);
        assert_eq!(gone, [0, 1]);
    }
}
