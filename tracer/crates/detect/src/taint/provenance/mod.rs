//! Finds the places that held a crossing's values, and how firmly each is tied to it.

mod entry;
mod value_set;

use super::{
    accesses::AttributedAccess,
    calls::{Call, Calls},
    crossings::PendingLeak,
    handles::Handles,
    shadow_state::{Entry, ShadowState},
    values::{Value, Values, contains},
    waits,
};
use skillspy_event::{
    Nanos,
    facts::{Basis, Class, Holder, RequestRef, Shape},
};
use skillspy_observation::{Form, PolledPlace, Via};
use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};
use value_set::ValueSet;

/// A crossing's fact lists only this many places, the best tied first.
const MAX_HOLDERS: usize = 6;
/// Of each place, this many entries are judged: those with the most values, and then the latest.
const MAX_ENTRIES: usize = 8;
/// Of the owner's requests that could have written an entry, the latest this many are compared.
const MAX_WRITERS: usize = 8;

/// The tables that an investigation reads.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub calls: &'a Calls,
    pub values: &'a Values,
    pub state: &'a ShadowState,
    pub handles: &'a Handles,
}

/// What a search has found.
pub struct Provenance {
    pub holders: Vec<(Arc<PolledPlace>, Holder)>,
    /// The values that state or source held before anyone sent them.
    pub predating: Vec<Arc<str>>,
}

/// A state entry that has some of the values.
#[derive(Clone, Copy)]
struct Hit<'a> {
    entry: &'a Entry,
    held: ValueSet,
}

struct Search<'a> {
    evidence: Evidence<'a>,
    leak: &'a PendingLeak,
    reader: &'a Call,
    /// The values that crossed, which a `ValueSet` picks from.
    values: Vec<&'a Value>,
    owner: &'a Arc<str>,
    /// Those that state or source has held since before attach.
    predating: ValueSet,
    /// Those that are in the source or the environment.
    configured: ValueSet,
}

/// Searches the whole shadow state for the values of `owner` that reached `reader`.
pub fn search(
    leak: &PendingLeak,
    reader: &Call,
    owner: &Arc<str>,
    evidence: Evidence,
) -> Provenance {
    let mut search = Search {
        evidence,
        leak,
        reader,
        values: leak.values.iter().filter_map(|text| evidence.values.get(text)).collect(),
        owner,
        predating: ValueSet::EMPTY,
        configured: ValueSet::EMPTY,
    };
    let mut by_place: BTreeMap<u64, Vec<Hit>> = BTreeMap::new();
    for entry in evidence.state.entries() {
        let held = search.in_text(&entry.text) | search.in_text(&entry.key);
        if !held.is_empty() {
            by_place.entry(entry.place.id).or_default().push(Hit { entry, held });
        }
    }
    for (&place, hits) in &by_place {
        search.note_initial_values(place, hits);
    }

    let mut holders: Vec<_> =
        reader.accesses.iter().filter_map(|access| search.judge_slot_read(access)).collect();
    for (place, hits) in &by_place {
        if !holders.iter().any(|(known, _)| known.id == *place) {
            holders.extend(search.judge_place(hits));
        }
    }
    holders.sort_by_key(|(place, holder)| {
        Reverse((holder.basis, place.is_application, holder.covers))
    });
    holders.truncate(MAX_HOLDERS);
    let gained_ns = |place: &PolledPlace| {
        let gained =
            by_place.get(&place.id).into_iter().flatten().filter(|hit| !hit.entry.is_initial());
        gained.map(|hit| hit.entry.at_ns).min().unwrap_or(Nanos::MAX)
    };
    let times: Vec<Nanos> = holders.iter().map(|(place, _)| gained_ns(place)).collect();
    for ((_, holder), at_ns) in holders.iter_mut().zip(&times) {
        holder.order = times.iter().filter(|other_ns| *other_ns < at_ns).count() as u32;
    }
    let predating = search.members(search.predating).map(|value| value.text.clone()).collect();
    Provenance { holders, predating }
}

impl<'a> Search<'a> {
    fn select(&self, test: impl Fn(&Value) -> bool) -> ValueSet {
        ValueSet::of(self.values.iter().map(|value| test(value)))
    }

    fn in_text(&self, text: &str) -> ValueSet {
        self.select(|value| contains(text, &value.text))
    }

    fn of_class(&self, class: Class) -> ValueSet {
        self.select(|value| value.class == class)
    }

    fn members(&self, set: ValueSet) -> impl Iterator<Item = &'a Value> {
        let values = self.values.iter().enumerate();
        values.filter(move |(index, _)| set.contains(*index)).map(|(_, value)| *value)
    }

    /// The member that matters most.
    fn lead(&self, set: ValueSet) -> Option<&'a Value> {
        self.members(set).max_by_key(|value| value.class)
    }

    /// Notes the values that one place had at attach.
    fn note_initial_values(&mut self, place: u64, hits: &[Hit]) {
        // A slot that changes, or a place that gains a value again, was filled by earlier traffic. Only
        // the others are catalogues.
        let state = self.evidence.state;
        if state.form_of(place) == Form::Slot && state.has_changed(place) {
            return;
        }
        let mut initial = ValueSet::EMPTY;
        let mut gained = ValueSet::EMPTY;
        for hit in hits {
            if hit.entry.is_initial() {
                initial |= hit.held;
            } else {
                gained |= hit.held;
            }
        }
        self.predating |= initial - gained;
        let is_setting = hits.first().is_some_and(|Hit { entry, .. }| {
            entry.form == Form::Source || entry.place.reference.path.starts_with("process.env")
        });
        if is_setting {
            self.configured |= initial;
        }
    }

    /// Text that also names other users is a list of members, which names the owner whoever fetched it.
    fn without_listed_names(&self, text: &str, held: ValueSet) -> ValueSet {
        let found = self.evidence.values.find(text);
        let is_list = found.iter().any(|value| value.is_user_name() && value.owner() != self.owner);
        if is_list { held - self.of_class(Class::Identity) } else { held }
    }

    /// The holder for an access of the reader's, if it read some of the values from a slot.
    fn judge_slot_read(&self, read: &AttributedAccess) -> Option<(Arc<PolledPlace>, Holder)> {
        let state = self.evidence.state;
        let place = &read.place;
        let is_slot_read =
            read.via == Via::Word && !read.is_write && state.form_of(place.id) == Form::Slot;
        let was_gained = read.written_by.is_some() || state.has_changed(place.id);
        if !is_slot_read || !was_gained || read.by.at_ns > self.leak.reader.at_ns {
            return None;
        }
        let held = self.without_listed_names(&read.text, self.in_text(&read.text));
        let lead = self.lead(held)?;
        let write = match &read.written_by {
            Some(write) if write.user != *lead.owner() => return None,
            Some(write) => write.clone(),
            None => self.writer(lead, 0, read.by.at_ns, place)?,
        };
        let held = held - self.select(|value| self.is_from_catalogue(value, &write));
        let own_writes = self.reader.writes_to(place.id).map(|own| &own.by);
        let overwritten =
            own_writes.filter(|own| own.at_ns < write.at_ns).max_by_key(|own| own.at_ns).cloned();
        let holder = self.holder(place, Shape::Slot, Basis::Witnessed, held, write)?;
        Some((place.clone(), Holder { read: Some(read.by.clone()), overwritten, ..holder }))
    }

    /// The best holder among one place's entries that were there during the reader's request.
    fn judge_place(&self, hits: &[Hit]) -> Option<(Arc<PolledPlace>, Holder)> {
        let place = &hits.first()?.entry.place;
        let form = self.evidence.state.form_of(place.id);
        if form == Form::Source {
            return None;
        }
        let mut present: Vec<Hit> = hits.iter().rev().copied().collect();
        present.retain(|hit| hit.entry.overlaps(self.reader.start.at_ns, self.leak.reader.at_ns));
        present.sort_by_key(|hit| Reverse(hit.held.len()));
        let fullest = present.first()?;

        // A result that is under several keys is one that many users' calls arrive at.
        let results = self.of_class(Class::Result);
        let has_common_result = form == Form::Keyed
            && present.iter().any(|hit| {
                hit.entry.key != fullest.entry.key
                    && !(hit.held & fullest.held & results).is_empty()
            });
        let ignored = if has_common_result { results } else { ValueSet::EMPTY };

        let mut best: Option<Holder> = None;
        let mut covered = ValueSet::EMPTY;
        for &Hit { entry, held } in present.iter().take(MAX_ENTRIES) {
            let held = self.without_listed_names(&entry.text, held - ignored);
            let is_initial = entry.is_initial()
                || (form == Form::Keyed && self.key_held_them_all_along(entry, held, hits));
            let Some((holder, held)) = self.judge_entry(entry, form, held, is_initial) else {
                continue;
            };
            covered |= held;
            let strength = |holder: &Holder| (holder.basis, holder.class);
            if best.as_ref().is_none_or(|best| strength(&holder) > strength(best)) {
                best = Some(holder);
            }
        }
        Some((place.clone(), Holder { covers: covered.len(), ..best? }))
    }

    /// Whether the entry's key had these values at attach, and had not lost them just before this entry.
    fn key_held_them_all_along(&self, entry: &Entry, held: ValueSet, hits: &[Hit]) -> bool {
        let had_them = |earlier: &Hit| {
            earlier.entry.is_initial()
                && earlier.entry.key == entry.key
                && (held - earlier.held).is_empty()
        };
        let is_replaced_without_them = |old: &Entry| {
            old.gone_ns() == Some(entry.at_ns)
                && old.place.id == entry.place.id
                && old.key == entry.key
                && !old.text.is_empty()
                && ((self.in_text(&old.text) | self.in_text(&old.key)) & held).is_empty()
        };
        hits.iter().any(had_them) && !self.evidence.state.entries().any(is_replaced_without_them)
    }

    /// An id that a user sent may also be in a list that state or upstream has for everyone. It is
    /// then theirs only in what the very request that sent it wrote.
    fn is_from_catalogue(&self, value: &Value, write: &RequestRef) -> bool {
        if value.class != Class::Sent {
            return false;
        }
        let predates = match self.values.iter().position(|crossed| crossed.id == value.id) {
            Some(index) => self.predating.contains(index),
            None => self.evidence.state.had_at_attach(&value.text),
        };
        let writer = self.evidence.calls.get(write.request);
        let was_sent = writer.is_some_and(|call| call.has_sent(&value.text));
        let is_theirs = if predates {
            was_sent && write.stack.is_some()
        } else {
            was_sent || !value.came_from_upstream
        };
        !is_theirs
    }

    /// The request of the value's owner through which a place gained it between the two times.
    fn writer(
        &self,
        value: &Value,
        from_ns: Nanos,
        to_ns: Nanos,
        place: &PolledPlace,
    ) -> Option<RequestRef> {
        let calls = self.evidence.calls;
        let to_ns = to_ns.min(self.leak.reader.at_ns);
        let earliest_ns = from_ns.saturating_sub(waits::WRITE_AFTER_REPLY_NS);
        let mut writer = None;
        // A name or a credential comes with every request, so it points to none of them.
        if !value.is_name_or_credential() {
            writer = [&value.latest, &value.first]
                .into_iter()
                .filter_map(|supplier| calls.get(supplier.request))
                .find(|call| call.overlaps(earliest_ns, to_ns));
        }
        // A result is left out here, since any other request that stores it has made it anew.
        if writer.is_none() && value.class.is_own() {
            let is_slot = self.evidence.state.form_of(place.id) == Form::Slot;
            let owners =
                calls.during(earliest_ns, to_ns).filter(|call| call.user() == value.owner());
            writer = owners.take(MAX_WRITERS).min_by_key(|call| {
                let ended_before = !call.overlaps(from_ns, to_ns);
                let was_not_seen_writing = call.writes_to(place.id).next().is_none();
                let is_other_tool = is_slot && call.tool() != self.reader.tool();
                (ended_before, was_not_seen_writing, is_other_tool)
            });
        }
        if let Some(call) = writer {
            let write = call.writes_to(place.id).next();
            return Some(write.map_or(&call.start, |write| &write.by).clone());
        }
        // An entry may outlive the record of its request.
        let is_forgotten = value.first.at_ns <= to_ns && calls.get(value.first.request).is_none();
        is_forgotten.then(|| value.first.clone())
    }

    /// `None` if `held` is empty.
    fn holder(
        &self,
        place: &PolledPlace,
        shape: Shape,
        basis: Basis,
        held: ValueSet,
        write: RequestRef,
    ) -> Option<Holder> {
        let lead = self.lead(held)?;
        let writer =
            if basis == Basis::Initial { None } else { self.evidence.calls.get(write.request) };
        let crossed_ns = self.leak.reader.at_ns;
        Some(Holder {
            place: place.reference.clone(),
            shape,
            basis,
            class: lead.class,
            value: lead.id,
            covers: held.len(),
            order: 0,
            write,
            read: None,
            overwritten: None,
            is_concurrent: writer.is_some_and(|call| call.is_concurrent_with(self.reader)),
            was_writer_in_flight: writer.is_some_and(|call| call.overlaps(crossed_ns, crossed_ns)),
            depends_on_request: writer
                .is_some_and(|call| call.has_other_arguments_than(self.reader)),
            privacy: self.members(held).filter_map(|value| value.fetched).max().unwrap_or_default(),
        })
    }
}
