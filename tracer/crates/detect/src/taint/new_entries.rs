//! Takes in what the polls saw, and reads each new entry once the wire has caught up with it.

use super::TaintTracker;
use rustc_hash::FxHashMap;
use skillspy_event::{
    Nanos,
    facts::{Class, Fact},
};
use skillspy_observation::{Change, Form, StateEntry, Suspicion};
use std::{collections::VecDeque, sync::Arc};

/// A handle is stored before the reply that issues it.
const WAIT_NS: Nanos = 400_000_000;
const MAX_WAITING: usize = 1 << 15;
const MAX_SITES: usize = 4096;
const MAX_USERS: usize = 16;

#[derive(Default)]
pub struct NewEntries {
    /// When each came, and its number in the mirror.
    waiting: VecDeque<(Nanos, u64)>,
    /// The users whose own data each collection has gathered.
    gathered: FxHashMap<u64, Vec<Arc<str>>>,
}

impl TaintTracker {
    pub fn on_change(&mut self, change: Change) {
        match change {
            Change::Came(state_entry) => self.add_state_entry(state_entry, None),
            Change::Went { id, at_ns } => self.shadow_state.remove(id, at_ns),
            Change::Unread => self.shadow_state.is_incomplete = true,
            Change::Moved => self.handles.forget_strangers(),
            Change::Assignable(site) => self.suspects.raise(&site, Suspicion::Changes, Nanos::MAX),
        }
    }

    /// Traffic that was not seen may have caused it, so it only helps to place what crossed.
    pub fn on_last_change(&mut self, change: Change) {
        let waiting = self.new_entries.waiting.len();
        self.on_change(change);
        self.new_entries.waiting.truncate(waiting);
    }

    pub(super) fn add_state_entry(&mut self, mut state_entry: StateEntry, gone_ns: Option<Nanos>) {
        state_entry.since_ns.take_if(|since_ns| *since_ns < self.started_ns);
        let (at_ns, is_initial) = (state_entry.at_ns, state_entry.since_ns.is_none());
        let number = self.shadow_state.add(state_entry, gone_ns);
        if !is_initial && self.new_entries.waiting.len() < MAX_WAITING {
            self.new_entries.waiting.push_back((at_ns, number));
        }
    }

    pub(super) fn read_new_entries(&mut self, now_ns: Nanos) {
        while let Some((_, number)) =
            self.new_entries.waiting.pop_front_if(|(at_ns, _)| *at_ns + WAIT_NS <= now_ns)
        {
            self.tie_handles(number);
            self.weigh_suspicion(number);
            self.tally_addition(number);
            self.hold_values(number);
        }
    }

    fn hold_values(&mut self, number: u64) -> Option<()> {
        let StateEntry { key, text, .. } = &self.shadow_state.get(number)?.state_entry;
        let held = [key, text].map(|text| self.values.find_texts(text));
        held.iter().flatten().for_each(|text| self.values.hold(text));
        Some(())
    }

    fn weigh_suspicion(&mut self, number: u64) -> Option<()> {
        let StateEntry { site, form, key, text, at_ns, is_new_key, .. } =
            &self.shadow_state.get(number)?.state_entry;
        let (in_key, in_text) = (self.values.find(key), self.values.find(text));
        if in_key
            .iter()
            .chain(&in_text)
            .any(|value| !value.is_public && (site.is_own || value.class.is_own()))
        {
            let is_shared = *form == Form::Slot && site.is_own;
            let suspicion =
                if is_shared { Suspicion::IsSharedSlot } else { Suspicion::HoldsUserData };
            self.suspects.raise(site, suspicion, *at_ns);
            if *form == Form::Slot && in_text.iter().any(|value| value.is_own_data()) {
                self.suspects.note_personal_slot(site.id);
            }
        } else if site.is_own && (*form == Form::Slot || *is_new_key) {
            self.suspects.raise(site, Suspicion::Changes, *at_ns);
        }

        let is_per_user =
            in_key.iter().any(|value| value.is_own_data() && value.class != Class::Sent);
        let is_pooled =
            *form != Form::Slot && !is_per_user && self.handles.in_key(key, &site.spot).is_none();
        let own = in_key.iter().chain(&in_text).find(|value| is_pooled && value.is_own_data())?;
        let gathered = &mut self.new_entries.gathered;
        let users = (gathered.len() < MAX_SITES).then(|| gathered.entry(site.id).or_default())?;
        if users.len() < MAX_USERS && !users.contains(own.owner()) {
            users.push(own.owner().clone());
            self.facts.push(Fact::Gathers {
                spot: site.spot.clone(),
                example: own.latest.at(*at_ns, None),
            });
        }
        Some(())
    }
}
