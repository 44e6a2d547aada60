//! The entries that state has gained, which are read once the traffic around them has been seen.

use super::{
    additions::supplier,
    calls::Calls,
    handles::Handles,
    shadow_state::Gain,
    values::{Value, Values},
    waits,
};
use skillspy_event::{
    Nanos,
    bounded::{BoundedMap, BoundedQueue},
    facts::Fact,
};
use skillspy_observation::{Form, StateEntry};
use std::sync::Arc;
use tracing::debug;

const MAX_WAITING: usize = 1 << 15;
const MAX_POOLS: usize = 4096;
/// Two users show that a collection is shared. A few more serve as examples.
const MAX_USERS_PER_POOL: usize = 16;

/// The entries that have not been read yet.
#[derive(Default)]
pub struct NewEntries {
    waiting: BoundedQueue<Gain, MAX_WAITING>,
}

impl NewEntries {
    pub fn add(&mut self, gain: Gain) {
        self.waiting.try_push(gain);
    }

    /// The entry's number in the shadow state.
    pub fn next_due(&mut self, now_ns: Nanos) -> Option<u64> {
        let count = self.waiting.take_dropped();
        if count > 0 {
            debug!(count, "new state entries are not read: too many are waiting");
        }
        let gain = self.waiting.pop_front_if(|gain| gain.at_ns + waits::NEW_ENTRY_NS <= now_ns)?;
        Some(gain.number)
    }
}

/// The known values in a state entry.
pub struct EntryValues<'a> {
    pub in_key: Vec<&'a Value>,
    pub in_text: Vec<&'a Value>,
}

impl<'a> EntryValues<'a> {
    pub fn of(entry: &StateEntry, values: &'a Values) -> Self {
        Self { in_key: values.find(&entry.key), in_text: values.find(&entry.text) }
    }

    pub fn all(&self) -> impl Iterator<Item = &'a Value> {
        self.in_key.iter().chain(&self.in_text).copied()
    }
}

/// Collections that hold users' own data, and are keyed by neither user nor handle.
#[derive(Default)]
pub struct Pools {
    users_by_place: BoundedMap<u64, BoundedQueue<Arc<str>, MAX_USERS_PER_POOL>, MAX_POOLS>,
}

impl Pools {
    /// Returns a fact if the entry adds one more user's data to such a collection.
    pub fn add(
        &mut self,
        entry: &StateEntry,
        found: &EntryValues,
        handles: &Handles,
        calls: &Calls,
    ) -> Option<Fact> {
        let value = found.all().find(|value| value.is_own_data())?;
        if entry.form == Form::Slot
            || found.in_key.iter().any(|value| value.identifies_owner())
            || handles.in_key(&entry.key, &entry.place.reference).is_some()
            || self.users_by_place.is_full()
        {
            return None;
        }
        let users = self.users_by_place.get_or_insert_with(entry.place.id, BoundedQueue::default);
        users.try_push_unique(value.owner().clone()).then(|| Fact::Gathers {
            place: entry.place.reference.clone(),
            example: supplier(entry, found, calls)
                .filter(|call| call.user() == value.owner())
                .map_or(&value.latest, |call| &call.start)
                .clone(),
        })
    }
}
