//! Ranks the places that are worth a watchpoint or a Map probe. There are few of those, so places take
//! them in rotation, for one watch period at a time.

use super::{accesses::is_number, new_entries::EntryValues, waits::SECOND};
use skillspy_abi::WATCHPOINTS;
use skillspy_event::{
    Nanos,
    bounded::{BoundedMap, BoundedQueue},
};
use skillspy_observation::{Form, PolledPlace, StateEntry, Suspicion, WatchPlan};
use std::{cmp::Reverse, sync::Arc};

const MAX_SUSPECTS: usize = 4096;
/// A place that has been seen to leak this often has its finding, and others need the watch slots more.
const ENOUGH_CATCHES: u32 = 6;
/// A word that was read this often and never written holds an object that changes inside, if anything.
const MAX_READS_WITHOUT_WRITE: u32 = 100;
/// A suspicion lapses after this long with no new evidence.
const LAPSE_NS: Nanos = 15 * SECOND;
/// A suspect that has been watched this long is no more reason to slow a busy server.
const MAX_PRIME_WATCH_NS: Nanos = 10 * SECOND;
/// The same for a variable that only returns to earlier values, as flags and gauges do too.
const MAX_RECURRING_WATCH_NS: Nanos = 3 * SECOND;
/// A variable's value is compared with this many earlier ones, which covers a few roles or tenants.
const MAX_RECENT_VALUES: usize = 8;
/// Between windows a slot keeps its watchpoint this long, so that reader inference can learn its use.
const SLOT_ROTATION_NS: Nanos = 5 * SECOND;

struct Suspect {
    place: Arc<PolledPlace>,
    suspicion: Suspicion,
    /// It is never reached for a variable that may hold a value too briefly for any poll.
    lapses_ns: Nanos,
    /// Grows in each period in which others are watched, and is spent when this one is.
    credit: u64,
    watched_ns: Nanos,
    catches: u32,
    /// It is one variable or field, and has held a user's own data.
    is_personal_slot: bool,
    /// The ids of a variable's latest entries.
    recent_values: BoundedQueue<u64, MAX_RECENT_VALUES>,
    /// It has returned to an earlier value, as it would if that went with the user.
    is_recurring: bool,
    /// The reads that a watchpoint has seen, or `None` once it has seen a write.
    reads_without_write: Option<u32>,
}

impl Suspect {
    fn suspicion(&self) -> Suspicion {
        let is_settled = self.catches >= ENOUGH_CATCHES || self.is_only_read();
        if is_settled { Suspicion::Changes } else { self.suspicion }
    }

    fn is_only_read(&self) -> bool {
        self.suspicion < Suspicion::HeldWhatCrossed
            && self.reads_without_write >= Some(MAX_READS_WITHOUT_WRITE)
    }

    fn is_prime(&self) -> bool {
        self.suspicion() >= Suspicion::IsSharedSlot
    }

    fn is_worth_whole_budget(&self) -> bool {
        (self.is_prime() && self.watched_ns < MAX_PRIME_WATCH_NS)
            || (self.is_recurring
                && !self.is_only_read()
                && self.watched_ns < MAX_RECURRING_WATCH_NS)
    }
}

/// Whether it is a counter, a queue or a socket inside a library's object. Those change with every request
/// and are read all the time, so a watchpoint on one would use up the budget.
fn is_bookkeeping(entry: &StateEntry) -> bool {
    // A string has one trait, and an object has more.
    let is_one_string =
        !entry.text.is_empty() && !is_number(&entry.text) && entry.traits.count_ones() <= 1;
    entry.place.is_library_field && !is_one_string
}

/// The places under suspicion.
#[derive(Default)]
pub struct Suspects {
    by_place: BoundedMap<u64, Suspect, MAX_SUSPECTS>,
    /// When a user's own data last crossed and no place was found.
    unplaced_crossing_ns: Option<Nanos>,
    /// For how long places have been watched since the first such crossing.
    watched_since_unplaced_ns: Nanos,
}

impl Suspects {
    pub fn raise(&mut self, place: &Arc<PolledPlace>, suspicion: Suspicion, at_ns: Nanos) {
        let new = || Suspect {
            place: place.clone(),
            suspicion,
            lapses_ns: 0,
            credit: 0,
            watched_ns: 0,
            catches: 0,
            is_personal_slot: false,
            recent_values: BoundedQueue::default(),
            is_recurring: false,
            reads_without_write: Some(0),
        };
        if let Some(suspect) = self.by_place.try_get_or_insert_with(place.id, new) {
            suspect.suspicion = suspect.suspicion.max(suspicion);
            suspect.lapses_ns = suspect.lapses_ns.max(at_ns.saturating_add(LAPSE_NS));
        }
    }

    /// Raises the suspicion that a new entry warrants. `found` are the values in it.
    pub fn weigh(&mut self, entry: &StateEntry, found: &EntryValues) {
        let place = &entry.place;
        let is_slot = entry.form == Form::Slot;
        let is_application = place.is_application && !is_bookkeeping(entry);
        // Libraries pass results around all the time, so there only own data counts.
        if found.all().any(|value| !value.is_public && (is_application || value.class.is_own())) {
            let is_shared = is_slot && is_application;
            let suspicion =
                if is_shared { Suspicion::IsSharedSlot } else { Suspicion::HoldsUserData };
            self.raise(place, suspicion, entry.at_ns);
            if is_slot
                && found.in_text.iter().any(|value| value.is_own_data())
                && let Some(suspect) = self.by_place.get_mut(&place.id)
            {
                suspect.is_personal_slot = true;
            }
        } else if is_application && (is_slot || entry.is_new_key) {
            self.raise(place, Suspicion::Changes, entry.at_ns);
            // A list that is replaced by a longer one looks as if it had been added to.
            if entry.form != Form::Keyed {
                self.note_value(entry);
            }
        }
    }

    /// A role or a list of rights is no one's own data. On a busy server only a window shows whose it is.
    fn note_value(&mut self, entry: &StateEntry) {
        let Some(suspect) = self.by_place.get_mut(&entry.place.id) else { return };
        if !suspect.recent_values.contains(&entry.id) {
            suspect.recent_values.push(entry.id);
        } else if entry.place.reference.variable() == &*entry.place.reference.path {
            suspect.is_recurring = true;
            suspect.suspicion = suspect.suspicion.max(Suspicion::HoldsUserData);
        }
    }

    pub fn note_unplaced_crossing(&mut self, at_ns: Nanos) {
        self.unplaced_crossing_ns = Some(at_ns);
    }

    /// A watchpoint has seen an access.
    pub fn note_access(&mut self, place: u64, is_write: bool) {
        if let Some(Suspect { reads_without_write: reads, .. }) = self.by_place.get_mut(&place) {
            *reads = reads.filter(|_| !is_write).map(|count| count.saturating_add(1));
        }
    }

    /// A probe saw the place hand one user's value to another.
    pub fn note_catch(&mut self, place: u64) {
        if let Some(suspect) = self.by_place.get_mut(&place) {
            suspect.catches = suspect.catches.saturating_add(1);
        }
    }

    pub fn place(&self, id: u64) -> Option<Arc<PolledPlace>> {
        self.by_place.get(&id).map(|suspect| suspect.place.clone())
    }

    /// `watched_ns` is 0 for a period between windows, which does not count.
    pub fn end_watch_period(&mut self, watched: &[u64], watched_ns: Nanos) {
        if watched_ns == 0 {
            return;
        }
        if self.unplaced_crossing_ns.is_some() {
            self.watched_since_unplaced_ns += watched_ns;
        }
        for (id, suspect) in self.by_place.iter_mut() {
            suspect.credit += suspect.suspicion() as u64;
            if watched.contains(id) {
                suspect.credit = 0;
                suspect.watched_ns += watched_ns;
            }
        }
    }

    pub fn plan(&self, now_ns: Nanos) -> WatchPlan {
        WatchPlan {
            suspects: self.ranked(now_ns),
            personal_slots: self.personal_slots(now_ns),
            has_prime_suspect: self.has_unplaced(now_ns)
                || self.current(now_ns).any(Suspect::is_worth_whole_budget),
            is_searching: self.has_unplaced(now_ns)
                || self
                    .current(now_ns)
                    .any(|suspect| suspect.suspicion() == Suspicion::HeldWhatCrossed),
        }
    }

    /// The places in the order in which they should be watched next.
    fn ranked(&self, now_ns: Nanos) -> Vec<(u64, Suspicion)> {
        let mut order: Vec<&Suspect> = self.current(now_ns).collect();
        order.sort_unstable_by_key(|suspect| {
            Reverse((suspect.credit + suspect.suspicion() as u64, suspect.place.id))
        });
        order.into_iter().map(|suspect| (suspect.place.id, suspect.suspicion())).collect()
    }

    /// The prime suspects whose accesses say something without attribution, one for each watchpoint.
    fn personal_slots(&self, now_ns: Nanos) -> Vec<u64> {
        let mut slots: Vec<u64> = self
            .current(now_ns)
            .filter(|suspect| suspect.is_prime() && suspect.is_personal_slot)
            .map(|suspect| suspect.place.id)
            .collect();
        slots.sort_unstable();
        let watchpoints = WATCHPOINTS as usize;
        let rotations = (now_ns / SLOT_ROTATION_NS) as usize;
        let first = (watchpoints * rotations).checked_rem(slots.len()).unwrap_or(0);
        slots.rotate_left(first);
        slots.truncate(watchpoints);
        slots
    }

    fn has_unplaced(&self, now_ns: Nanos) -> bool {
        self.unplaced_crossing_ns.is_some_and(|at_ns| now_ns < at_ns + LAPSE_NS)
            && self.watched_since_unplaced_ns < MAX_PRIME_WATCH_NS
    }

    fn current(&self, now_ns: Nanos) -> impl Iterator<Item = &Suspect> {
        self.by_place.values().filter(move |suspect| now_ns < suspect.lapses_ns)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_event::{Location, facts::PlaceRef};

    fn place(id: u64, path: &str, is_library_field: bool) -> Arc<PolledPlace> {
        let reference = Arc::new(PlaceRef::new(path, Location::of_file("main.js".into())));
        Arc::new(PolledPlace {
            id,
            reference,
            is_application: true,
            is_weak: false,
            is_library_field,
        })
    }

    /// The polls see these contents in turn. Each has an id, a text and traits.
    fn poll(place: &Arc<PolledPlace>, form: Form, contents: &[(u64, &str, u128)]) -> WatchPlan {
        let mut suspects = Suspects::default();
        for &(id, text, traits) in contents {
            let (place, key, text) = (place.clone(), String::new(), text.into());
            let (since_ns, at_ns, is_new_key) = (Some(0), 0, true);
            let entry =
                StateEntry { place, form, id, key, text, traits, since_ns, at_ns, is_new_key };
            suspects.weigh(&entry, &EntryValues::of(&entry, &Default::default()));
        }
        suspects.plan(0)
    }

    #[test]
    fn a_list_of_rights_that_keeps_coming_back_is_worth_the_budget() {
        let rights = place(1, "rights", false);
        assert!(poll(&rights, Form::List, &[(1, "refund", 1), (1, "refund", 1)]).has_prime_suspect);
        assert!(!poll(&rights, Form::List, &[(1, "one", 1), (2, "two", 1)]).has_prime_suspect);
    }

    #[test]
    fn of_a_librarys_fields_only_a_string_is_suspected() {
        let field = place(1, "client.field", true);
        let suspects = |text, traits| poll(&field, Form::Slot, &[(1, text, traits)]).suspects.len();
        assert_eq!([suspects("north", 1), suspects("ready", 0b111), suspects("12", 1)], [1, 0, 0]);
    }

    #[test]
    fn a_word_that_is_only_read_gives_way_until_it_is_written() {
        let mut suspects = Suspects::default();
        suspects.raise(&place(1, "queue", false), Suspicion::IsSharedSlot, 0);
        (0..MAX_READS_WITHOUT_WRITE).for_each(|_| suspects.note_access(1, false));
        assert!(!suspects.plan(0).has_prime_suspect);
        suspects.note_access(1, true);
        assert!(suspects.plan(0).has_prime_suspect);
    }
}
