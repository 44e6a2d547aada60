//! Judges one state entry that has some of a crossing's values.

use super::{Evidence, Search, value_set::ValueSet};
use crate::taint::{
    additions::supplier,
    calls::Call,
    new_entries::EntryValues,
    shadow_state::{Entry, is_buffer},
    values::{Value, contains},
    waits,
};
use skillspy_event::facts::{Basis, Class, Holder, Privacy, RequestRef, Shape};
use skillspy_observation::{Form, Via};
use std::sync::Arc;
use tracing::debug;

/// What an entry's key says about whose entry it is.
struct Key {
    /// It has a user's name or credential in it.
    is_per_user: bool,
    /// It is a handle, or has one in it.
    is_handle: bool,
    /// The reader's request came with that handle.
    is_presented: bool,
    /// It identifies the reader, or is a handle that the values' owner was never given. What is in such
    /// an entry was addressed to someone else, or is theirs too.
    is_someone_elses: bool,
}

fn is_scratch(entry: &Entry, writer: &Call, reader: &Call) -> bool {
    let ends = entry.gone_ns().zip(writer.end_ns);
    writer.is_concurrent_with(reader)
        && ends.is_some_and(|(gone_ns, end_ns)| gone_ns <= end_ns + waits::WRITE_AFTER_REPLY_NS)
}

impl Search<'_> {
    /// Returns the entry as a holder, with those of the values in it that count.
    pub(super) fn judge_entry(
        &self,
        entry: &Entry,
        form: Form,
        mut held: ValueSet,
        is_initial: bool,
    ) -> Option<(Holder, ValueSet)> {
        let rule_out = |reason: &'static str| {
            let place = entry.place.id;
            debug!(request = self.reader.seq(), place, reason, "an entry is no holder");
            None
        };
        let key = self.read_key(entry, form);
        if key.is_someone_elses {
            return rule_out("its key is the reader's or a third user's");
        }
        if form != Form::Keyed && is_buffer(&entry.place) {
            return rule_out("it is a library's buffer or queue, which values only pass through");
        }
        let read = self.read_by_reader(entry, form);
        held -= self.expected_in(entry, &key, read.is_some(), is_initial);
        let Some(lead) = self.lead(held) else {
            return rule_out("it has only values that such an entry would have anyway");
        };
        let Some(write) = self.write_of(entry, lead, is_initial) else {
            return rule_out("no request of the value's owner could have written it");
        };

        // Nothing is known of the request behind an entry from before attach.
        let writer = if is_initial { None } else { self.evidence.calls.get(write.request) };
        let is_from_catalogue =
            |value: &Value| !is_initial && self.is_from_catalogue(value, &write);
        held -= self.select(is_from_catalogue);

        let shape = self.shape(entry, form, &key, writer, read.is_some(), is_initial);
        let (basis, decisive) = match read {
            _ if is_initial => (Basis::Initial, held),
            // Reading an array's length is no read of this entry.
            Some(_) if form != Form::List => (Basis::Witnessed, held),
            _ if entry.is_found() => (Basis::Found, held),
            _ => self.basis_without_read(held, shape, &key),
        };
        let Some(mut holder) = self.holder(&entry.place, shape, basis, decisive, write.clone())
        else {
            return rule_out("its values came from a catalogue");
        };
        holder.read = read;
        if self.holds_private_data(entry, lead.owner(), is_from_catalogue) {
            holder.privacy = Privacy::HoldsOwnData;
        }
        Some((holder, held))
    }

    fn read_key(&self, entry: &Entry, form: Form) -> Key {
        let handles = self.evidence.handles;
        let found = self.evidence.values.find(&entry.key);
        let handle = if form == Form::Keyed {
            handles.in_key(&entry.key, &entry.place.reference)
        } else {
            None
        };
        let is_readers = found
            .iter()
            .any(|value| value.identifies_owner() && value.owner() == self.reader.user());
        Key {
            is_per_user: found.iter().any(|value| value.identifies_owner()),
            is_handle: handle.is_some(),
            is_presented: handle.as_ref().is_some_and(|text| self.reader.presented.contains(text)),
            is_someone_elses: is_readers
                || handle.is_some_and(|text| !handles.belongs_to(&text, self.owner)),
        }
    }

    /// The reader's read of this entry, if a probe saw one.
    fn read_by_reader(&self, entry: &Entry, form: Form) -> Option<RequestRef> {
        let place = entry.place.id;
        let mut accesses = self.reader.accesses.iter().filter(|access| access.place.id == place);
        let read = match form {
            Form::Keyed => accesses.find(|access| {
                access.via == Via::MapEntry && !access.is_write && access.key == entry.key
            }),
            // Appending to a list reads its length too, so a request that wrote does not count.
            Form::List if self.reader.writes_to(place).next().is_none() => {
                accesses.find(|access| access.is_of_length())
            }
            _ => None,
        };
        read.map(|access| access.by.clone())
    }

    /// The values that a correct server would also have in this entry.
    fn expected_in(&self, entry: &Entry, key: &Key, was_read: bool, is_initial: bool) -> ValueSet {
        let mut expected = ValueSet::EMPTY;
        // Where each user has an entry, it has their name in it, and results like anyone's.
        if (key.is_per_user || key.is_handle) && !key.is_presented && !was_read {
            expected |= self.of_class(Class::Identity) | self.of_class(Class::Result);
        }
        if is_initial && entry.place.is_application {
            expected |= self.configured;
        }
        expected
    }

    /// For an entry from before attach, this only names the value's owner, at time 0.
    fn write_of(&self, entry: &Entry, lead: &Value, is_initial: bool) -> Option<RequestRef> {
        if is_initial {
            return Some(lead.latest.at(0, None));
        }
        // A name comes with every request of its user, so the rest of the entry says which one wrote.
        let Evidence { calls, values, .. } = self.evidence;
        if lead.is_name_or_credential()
            && let Some(call) = supplier(entry, &EntryValues::of(entry, values), calls)
            && call.user() == lead.owner()
        {
            let write = call.writes_to(entry.place.id).next();
            return Some(write.map_or(&call.start, |write| &write.by).clone());
        }
        self.writer(lead, entry.since_ns.unwrap_or(0), entry.at_ns, &entry.place)
    }

    /// How the reader got at the entry, which decides the rule that reports it.
    fn shape(
        &self,
        entry: &Entry,
        form: Form,
        key: &Key,
        writer: Option<&Call>,
        was_read: bool,
        is_initial: bool,
    ) -> Shape {
        let reader = self.reader;
        let is_same_call = writer.is_some_and(|writer| writer.is_same_call_as(reader));
        let is_same_reply = writer.is_some_and(|writer| {
            writer.tool() == reader.tool() && writer.reply_hash == reader.reply_hash
        });
        let is_fetched_result = self.values.iter().all(|value| value.class == Class::Result);
        let could_look_up = || {
            is_initial
                || self.evidence.state.had_at_attach(&entry.key)
                || reader.arguments.iter().any(|argument| contains(&entry.key, argument))
        };
        match form {
            Form::Slot => Shape::Slot,
            // An item that lasts only as long as its request is the top of a stack.
            Form::List if writer.is_some_and(|writer| is_scratch(entry, writer, reader)) => {
                Shape::Slot
            }
            Form::Keyed if key.is_handle => Shape::ByHandle,
            Form::Keyed if key.is_per_user => Shape::Accumulated,
            // A cache gives one user's answer, and not the data of several.
            _ if self.leak.has_several_owners => Shape::Accumulated,
            Form::Keyed if was_read || is_same_call || is_same_reply || could_look_up() => {
                Shape::ByArgument
            }
            // The key may have come in a header, or in an earlier request of the session.
            Form::Keyed if self.leak.is_exposure => Shape::ByArgument,
            // Caches such as LRUs keep their values in an array.
            Form::List if is_same_reply || (is_same_call && is_fetched_result) => Shape::ByArgument,
            _ => Shape::Accumulated,
        }
    }

    /// The basis of an entry that was gained and not seen being read, and the values that it rests on.
    fn basis_without_read(&self, held: ValueSet, shape: Shape, key: &Key) -> (Basis, ValueSet) {
        let names = held & self.of_class(Class::Identity);
        // Many collections have a user's name in them, so a name alone does not single one out.
        let names_count = shape == Shape::Slot || key.is_presented || held.len() > 1;
        let specific = if names_count { held } else { held - names };
        let fresh = specific - self.predating - self.select(|value| value.is_stored_outside);
        if fresh.is_empty() { (Basis::Gained, held) } else { (Basis::Fresh, fresh | names) }
    }

    /// Whether the entry has own data of the owner's that is neither in its key nor known to the reader,
    /// and names no other user.
    fn holds_private_data(
        &self,
        entry: &Entry,
        owner: &Arc<str>,
        is_from_catalogue: impl Fn(&Value) -> bool,
    ) -> bool {
        let found = self.evidence.values.find(&entry.text);
        let is_private = |value: &Value| {
            value.is_own_data()
                && value.owner() == owner
                && value.is_foreign_to(self.reader.user())
                && !contains(&entry.key, &value.text)
                && !is_from_catalogue(value)
        };
        found.iter().any(|value| is_private(value))
            && !found.iter().any(|value| value.is_user_name() && value.owner() != owner)
    }
}
