//! Ranks the places that are worth a watchpoint or a Map probe. There are few of those, so places take
//! them in rotation, for one watch period at a time.

use super::{new_entries::EntryValues, waits::SECOND};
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
}

impl Suspect {
    fn suspicion(&self) -> Suspicion {
        if self.catches < ENOUGH_CATCHES { self.suspicion } else { Suspicion::Changes }
    }

    fn is_prime(&self) -> bool {
        self.suspicion() >= Suspicion::IsSharedSlot
    }

    fn is_worth_whole_budget(&self) -> bool {
        (self.is_prime() && self.watched_ns < MAX_PRIME_WATCH_NS)
            || (self.is_recurring && self.watched_ns < MAX_RECURRING_WATCH_NS)
    }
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
        // Libraries pass results around all the time, so there only own data counts.
        if found
            .all()
            .any(|value| !value.is_public && (place.is_application || value.class.is_own()))
        {
            let is_shared = is_slot && place.is_application;
            let suspicion =
                if is_shared { Suspicion::IsSharedSlot } else { Suspicion::HoldsUserData };
            self.raise(place, suspicion, entry.at_ns);
            if is_slot
                && found.in_text.iter().any(|value| value.is_own_data())
                && let Some(suspect) = self.by_place.get_mut(&place.id)
            {
                suspect.is_personal_slot = true;
            }
        } else if place.is_application && (is_slot || entry.is_new_key) {
            self.raise(place, Suspicion::Changes, entry.at_ns);
            if is_slot {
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
            has_prime_suspect: self.has_prime(now_ns),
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

    /// Whether there is something to catch that is worth the whole budget.
    fn has_prime(&self, now_ns: Nanos) -> bool {
        let has_unplaced = self.unplaced_crossing_ns.is_some_and(|at_ns| now_ns < at_ns + LAPSE_NS);
        (has_unplaced && self.watched_since_unplaced_ns < MAX_PRIME_WATCH_NS)
            || self.current(now_ns).any(Suspect::is_worth_whole_budget)
    }

    fn current(&self, now_ns: Nanos) -> impl Iterator<Item = &Suspect> {
        self.by_place.values().filter(move |suspect| now_ns < suspect.lapses_ns)
    }
}
