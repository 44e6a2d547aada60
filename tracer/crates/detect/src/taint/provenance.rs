//! Finds the places that held a crossing's values, and how firmly each is tied to it.

use super::{
    TaintTracker,
    accesses::Touch,
    calls::Call,
    crossings::PendingLeak,
    shadow_state::Entry,
    values::{Value, contains},
};
use skillspy_event::{
    Nanos,
    facts::{Basis, Class, Holder, Privacy, RequestRef, Shape},
};
use skillspy_observation::{Form, PolledPlace, StateEntry, Via};
use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

const MAX_HOLDERS: usize = 6;
/// Of each place, the latest this many entries with a value are looked at.
const MAX_ENTRIES: usize = 8;
/// A request may still write this long after its reply.
const AFTERMATH_NS: Nanos = 200_000_000;

pub struct Provenance {
    pub holders: Vec<(Arc<PolledPlace>, Holder)>,
    /// The values that state or source held before anyone sent them.
    pub predating: Vec<Arc<str>>,
}

/// An entry, and a bit for each of the inquiry's values that it has.
type Hit<'a> = (&'a Entry, u8);

struct Search<'a> {
    taint: &'a TaintTracker,
    pending_leak: &'a PendingLeak,
    reader: &'a Call,
    values: Vec<&'a Value>,
    owner: &'a Arc<str>,
    predating: u8,
    /// In the source or the environment.
    configured: u8,
}

impl TaintTracker {
    pub(super) fn provenance(
        &self,
        pending_leak: &PendingLeak,
        reader: &Call,
    ) -> Option<Provenance> {
        let values: Vec<&Value> =
            pending_leak.values.iter().filter_map(|text| self.values.get(text)).collect();
        let owner = values.first()?.owner();
        let mut search = Search {
            taint: self,
            pending_leak,
            reader,
            values,
            owner,
            predating: 0,
            configured: 0,
        };
        let mut by_site: BTreeMap<u64, Vec<Hit>> = BTreeMap::new();
        for entry in self.shadow_state.entries() {
            let bits =
                search.bits_in(&entry.state_entry.text) | search.bits_in(&entry.state_entry.key);
            if bits != 0 {
                by_site.entry(entry.state_entry.site.id).or_default().push((entry, bits));
            }
        }
        for (&site, hits) in &by_site {
            let bits = |is_initial| {
                hits.iter()
                    .filter(|hit| hit.0.is_initial() == is_initial)
                    .fold(0, |all, hit| all | hit.1)
            };
            // A place that takes the value up again was filled by earlier traffic, not by a catalogue.
            let is_overwritten = self.shadow_state.form_of(site) == Form::Slot
                && self.shadow_state.has_changed(site);
            search.predating |= if is_overwritten { 0 } else { bits(true) & !bits(false) };
            let state_entry = hits.first().map(|hit| &hit.0.state_entry);
            let is_setting = state_entry.is_some_and(|found| {
                found.form == Form::Source || found.site.spot.path.starts_with("process.env")
            });
            search.configured |= if is_setting && !is_overwritten { bits(true) } else { 0 };
        }

        let mut holders: Vec<_> =
            reader.touches.iter().filter_map(|touch| search.read_from_slot(touch)).collect();
        for (site, hits) in &by_site {
            if !holders.iter().any(|(known, _)| known.id == *site) {
                holders.extend(search.place(hits));
            }
        }
        holders.sort_by_key(|(site, holder)| Reverse((holder.basis, site.is_own, holder.covers)));
        holders.truncate(MAX_HOLDERS);
        Some(Provenance {
            holders,
            predating: search.chosen(search.predating).map(|value| value.text.clone()).collect(),
        })
    }
}

impl<'a> Search<'a> {
    fn bits_in(&self, text: &str) -> u8 {
        self.bits_where(|value| contains(text, &value.text))
    }

    fn chosen(&self, bits: u8) -> impl Iterator<Item = &'a Value> {
        self.values
            .iter()
            .enumerate()
            .filter(move |(index, _)| bits >> index & 1 != 0)
            .map(|(_, value)| *value)
    }

    fn bits_of(&self, class: Class) -> u8 {
        self.bits_where(|value| value.class == class)
    }

    fn bits_where(&self, test: impl Fn(&Value) -> bool) -> u8 {
        self.values
            .iter()
            .enumerate()
            .fold(0, |all, (index, value)| all | u8::from(test(value)) << index)
    }

    /// A list of members names everyone, whoever fetched it.
    fn without_directory_names(&self, text: &str, bits: u8) -> u8 {
        let found = self.taint.values.find(text).into_iter();
        let names = found.filter(|value| value.class == Class::Identity && !value.is_public);
        let is_directory = names.into_iter().any(|name| name.owner() != self.owner);
        if is_directory { bits & !self.bits_of(Class::Identity) } else { bits }
    }

    fn read_from_slot(&self, touch: &Touch) -> Option<(Arc<PolledPlace>, Holder)> {
        let shadow_state = &self.taint.shadow_state;
        let is_slot_read = touch.via == Via::Word
            && !touch.is_write
            && shadow_state.form_of(touch.site.id) == Form::Slot;
        let was_gained = touch.written_by.is_some() || shadow_state.has_changed(touch.site.id);
        let bits = (is_slot_read && was_gained)
            .then(|| self.without_directory_names(&touch.text, self.bits_in(&touch.text)))?;
        let lead = self.chosen(bits).max_by_key(|value| value.class)?;
        let written = touch.written_by.clone();
        if written.as_ref().is_some_and(|write| write.user != *lead.owner()) {
            return None;
        }
        let write = written.or_else(|| self.writer(lead, 0, touch.party.at_ns, &touch.site))?;
        let bits = bits & !self.bits_where(|value| self.is_from_catalogue(value, &write));
        let holder = self.holder(&touch.site, Shape::Slot, Basis::Witnessed, bits, write)?;
        Some((touch.site.clone(), Holder { read: Some(touch.party.clone()), ..holder }))
    }

    fn place(&self, hits: &[Hit]) -> Option<(Arc<PolledPlace>, Holder)> {
        let site = &hits.first()?.0.state_entry.site;
        let form = self.taint.shadow_state.form_of(site.id);
        let present = hits.iter().rev().filter(|(entry, _)| {
            entry.overlaps(self.reader.party.at_ns, self.pending_leak.reader.at_ns)
        });
        let mut present: Vec<Hit> = present.copied().collect();
        present.sort_by_key(|(_, bits)| Reverse(bits.count_ones()));
        // A result that is under several keys is one that many users' calls arrive at.
        let is_common = form == Form::Keyed
            && present.iter().any(|(entry, bits)| {
                entry.state_entry.key != present[0].0.state_entry.key
                    && bits & present[0].1 & self.bits_of(Class::Result) != 0
            });

        let (mut best, mut covered): (Option<Holder>, u8) = (None, 0);
        for &(entry, bits) in present.iter().take(MAX_ENTRIES).filter(|_| form != Form::Source) {
            let bits = self.without_directory_names(
                &entry.state_entry.text,
                if is_common { bits & !self.bits_of(Class::Result) } else { bits },
            );
            let had_it = |(earlier, had): &Hit| {
                form == Form::Keyed
                    && earlier.is_initial()
                    && earlier.state_entry.key == entry.state_entry.key
                    && bits & !had == 0
            };
            let Some((holder, bits)) = self.entry(
                entry,
                form,
                bits,
                entry.is_initial() || (hits.iter().any(had_it) && !self.was_regained(entry, bits)),
            ) else {
                continue;
            };
            covered |= bits;
            if best
                .as_ref()
                .is_none_or(|best| (holder.basis, holder.class) > (best.basis, best.class))
            {
                best = Some(holder);
            }
        }
        Some((site.clone(), Holder { covers: covered.count_ones(), ..best? }))
    }

    /// Whether it replaced an entry under its key that had none of these values.
    fn was_regained(&self, entry: &Entry, bits: u8) -> bool {
        let StateEntry { site, key, at_ns, .. } = &entry.state_entry;
        let mut replaced = self.taint.shadow_state.entries().filter(|old| {
            old.gone_ns == Some(*at_ns)
                && old.state_entry.site.id == site.id
                && old.state_entry.key == *key
        });
        replaced.any(|old| {
            !old.state_entry.text.is_empty()
                && (self.bits_in(&old.state_entry.text) | self.bits_in(key)) & bits == 0
        })
    }

    fn entry(
        &self,
        entry: &Entry,
        form: Form,
        mut bits: u8,
        is_initial: bool,
    ) -> Option<(Holder, u8)> {
        let (state_entry, taint) = (&entry.state_entry, self.taint);
        let read = self.witness(entry, form);
        let in_key = taint.values.find(&state_entry.key);
        let is_per_user = in_key.iter().any(|value| {
            matches!(value.class, Class::Identity | Class::Credential) && !value.is_public
        });
        let handle = taint
            .handles
            .in_key(&state_entry.key, &state_entry.site.spot)
            .filter(|_| form == Form::Keyed);
        let is_presented =
            handle.as_ref().is_some_and(|handle| self.reader.presented.contains(handle));
        // What is in the reader's own entry was addressed to them, or is theirs too.

        let is_readers = in_key.iter().any(|value| {
            value.is_own_data()
                && value.class != Class::Sent
                && *value.owner() == self.reader.party.user
        });
        if is_readers
            || handle.as_ref().is_some_and(|handle| !taint.handles.belongs_to(handle, self.owner))
        {
            return None;
        }
        // Each user has an entry of their own here, with their name in it and results like anyone's.
        if (is_per_user || handle.is_some()) && !is_presented && read.is_none() {
            bits &= !self.bits_of(Class::Identity) & !self.bits_of(Class::Result);
        }
        if is_initial && state_entry.site.is_own {
            bits &= !self.configured;
        }
        let lead = self.chosen(bits).max_by_key(|value| value.class)?;
        let since_ns = state_entry.since_ns.unwrap_or(0);
        let write = match is_initial {
            true => lead.latest.at(0, None),
            false => self.writer(lead, since_ns, state_entry.at_ns, &state_entry.site)?,
        };

        let writer = taint.calls.get(write.request).filter(|_| !is_initial);
        let filling = write.clone();
        let is_borrowed = |value: &Value| !is_initial && self.is_from_catalogue(value, &filling);
        bits &= !self.bits_where(is_borrowed);
        let is_repeat = writer.is_some_and(|writer| {
            writer.party.tool == self.reader.party.tool
                && (writer.is_same_call_as(self.reader)
                    || writer.reply_hash == self.reader.reply_hash)
        });
        let is_one_answer = !self.pending_leak.has_several_owners;
        let shape = match form {
            Form::Slot => Shape::Slot,
            Form::Keyed if handle.is_some() => Shape::ByHandle,
            Form::Keyed if is_per_user => Shape::Accumulated,
            Form::Keyed
                if is_one_answer
                    && (read.is_some()
                        || is_repeat
                        || self.could_look_up(&state_entry.key, is_initial)) =>
            {
                Shape::ByArgument
            }
            // Caches such as LRUs keep their values in an array.
            Form::List
                if is_one_answer
                    && is_repeat
                    && writer.is_some_and(|writer| writer.reply_hash == self.reader.reply_hash) =>
            {
                Shape::ByArgument
            }
            _ => Shape::Accumulated,
        };
        // A name alone is in too many collections to single one out.
        let telling = if shape == Shape::Slot || is_presented || bits.count_ones() > 1 {
            bits
        } else {
            bits & !self.bits_of(Class::Identity)
        };
        let (basis, decisive) =
            match telling & !self.predating & !self.bits_where(|value| value.is_stored_outside) {
                _ if is_initial => (Basis::Initial, bits),
                _ if read.is_some() => (Basis::Witnessed, bits),
                0 => (Basis::Gained, bits),
                fresh => (Basis::Fresh, fresh | (bits & self.bits_of(Class::Identity))),
            };
        let mut holder =
            Holder { read, ..self.holder(&state_entry.site, shape, basis, decisive, write)? };
        let is_beyond_key = |value: &Value| {
            value.is_own_data()
                && value.owner() == lead.owner()
                && value.is_foreign_to(&self.reader.party.user)
                && !contains(&state_entry.key, &value.text)
        };
        let own: Vec<&Value> = taint
            .values
            .find(&state_entry.text)
            .into_iter()
            .filter(|value| value.is_own_data())
            .collect();
        let names_others =
            own.iter().any(|value| value.class == Class::Identity && value.owner() != lead.owner());
        if own.iter().any(|value| is_beyond_key(value) && !is_borrowed(value)) && !names_others {
            holder.privacy = Privacy::HoldsOwnData;
        }
        Some((holder, bits))
    }

    /// An id that a user sent may also be in a list that state or upstream has for everyone. It is
    /// then theirs only in what the very request that sent it wrote.
    fn is_from_catalogue(&self, value: &Value, write: &RequestRef) -> bool {
        let predates = match self.bits_where(|crossed| crossed.id == value.id) {
            0 => self.taint.shadow_state.had_at_attach(&value.text),
            bit => self.predating & bit != 0,
        };
        let writer = self.taint.calls.get(write.request);
        let was_sent = writer.is_some_and(|call| {
            call.arguments.iter().any(|argument| argument.contains(&*value.text))
        });
        let is_theirs = if predates {
            was_sent && write.stack.is_some()
        } else {
            was_sent || !value.came_from_upstream
        };
        value.class == Class::Sent && !is_theirs
    }

    /// Whether the reader's call could have led to this key.
    fn could_look_up(&self, key: &str, is_initial: bool) -> bool {
        is_initial
            || self.taint.shadow_state.had_at_attach(key)
            || self.reader.arguments.iter().any(|argument| contains(key, argument))
    }

    fn witness(&self, entry: &Entry, form: Form) -> Option<RequestRef> {
        let mut touches =
            self.reader.touches.iter().filter(|touch| touch.site.id == entry.state_entry.site.id);
        let read = match form {
            Form::Keyed => touches.find(|touch| {
                touch.via == Via::MapEntry && !touch.is_write && touch.key == entry.state_entry.key
            }),
            // Whoever appends to a list reads its length too.
            Form::List if touches.clone().all(|touch| !touch.is_write) => {
                touches.find(|touch| touch.is_of_length())
            }
            _ => None,
        };
        read.map(|touch| touch.party.clone())
    }

    /// The request of the value's owner through which a place gained it between the two times.
    fn writer(
        &self,
        value: &Value,
        from_ns: Nanos,
        to_ns: Nanos,
        site: &PolledPlace,
    ) -> Option<RequestRef> {
        let (calls, to_ns) = (&self.taint.calls, to_ns.min(self.pending_leak.reader.at_ns));
        let earliest_ns = from_ns.saturating_sub(AFTERMATH_NS);
        let write_in = |call: &'a Call| {
            call.touches.iter().find(|touch| touch.site.id == site.id && touch.is_write)
        };
        let is_slot = self.taint.shadow_state.form_of(site.id) == Form::Slot;
        let comes_with_every_request = matches!(value.class, Class::Identity | Class::Credential);
        let bringers =
            [&value.latest, &value.first].into_iter().filter(|_| !comes_with_every_request);
        let bringer = bringers
            .filter_map(|party| calls.get(party.request))
            .find(|call| call.overlaps(earliest_ns, to_ns));
        let call = bringer.or_else(|| {
            // A result that some other request stores is that request's own.
            let own = calls
                .during(earliest_ns, to_ns)
                .filter(|call| call.party.user == *value.owner() && value.class.is_own());
            own.take(MAX_ENTRIES).min_by_key(|call| {
                let is_in_time = call.overlaps(from_ns, to_ns);
                (
                    !is_in_time,
                    write_in(call).is_none(),
                    is_slot && call.party.tool != self.reader.party.tool,
                )
            })
        });
        let party = call.map(|call| write_in(call).map_or(&call.party, |touch| &touch.party));
        // An entry may outlive the memory of its request.
        let is_forgotten =
            |first: &&RequestRef| first.at_ns <= to_ns && calls.get(first.request).is_none();
        party.or(Some(&value.first).filter(is_forgotten)).cloned()
    }

    fn holder(
        &self,
        site: &PolledPlace,
        shape: Shape,
        basis: Basis,
        bits: u8,
        write: RequestRef,
    ) -> Option<Holder> {
        let lead = self.chosen(bits).max_by_key(|value| value.class)?;
        let writer = self.taint.calls.get(write.request).filter(|_| basis != Basis::Initial);
        Some(Holder {
            spot: site.spot.clone(),
            shape,
            basis,
            class: lead.class,
            value: lead.id,
            covers: bits.count_ones(),
            write,
            read: None,
            is_concurrent: writer.is_some_and(|writer| writer.is_concurrent_with(self.reader)),
            was_writer_in_flight: writer.is_some_and(|writer| {
                writer.overlaps(self.pending_leak.reader.at_ns, self.pending_leak.reader.at_ns)
            }),
            depends_on_request: writer.is_some_and(|writer| {
                !writer.arguments.is_empty() && !writer.is_same_call_as(self.reader)
            }),
            privacy: self.chosen(bits).filter_map(|value| value.fetched).max().unwrap_or_default(),
        })
    }
}
