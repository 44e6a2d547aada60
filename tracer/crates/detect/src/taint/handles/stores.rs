//! Links handles to the state behind them, by the entries that come and change.

use super::{
    Handle, Handles, Origin,
    candidates::MIN_UNNAMED_BYTES,
    issuers::{HandleKind, Making},
};
use crate::taint::{
    calls::{Call, Calls},
    new_entries::EntryValues,
    shadow_state::ShadowState,
    waits,
};
use skillspy_event::{
    Nanos,
    facts::{Carrier, Fact},
    names::Name,
};
use skillspy_observation::{Form, StateEntry};
use std::sync::Arc;

/// A shorter handle may stand among an entry's values, or in a library's keys, by chance.
const UNMISTAKABLE_BYTES: usize = 10;
/// A poll reads an entry within this long before the time that it gives.
const READING_NS: Nanos = 500_000;
const MAX_HANDLES_PER_ENTRY: usize = 16;
/// `Date.now()` has this many digits from 2001 to 2286.
const UNIX_MS_DIGITS: usize = 13;

impl Handles {
    /// Learns from an entry that state has gained. `found` are the values in it.
    pub fn link_to_state(
        &mut self,
        entry: &StateEntry,
        found: &EntryValues,
        calls: &Calls,
        state: &ShadowState,
        facts: &mut Vec<Fact>,
    ) {
        let Some(since_ns) = entry.since_ns else { return };
        self.note_remembered(entry, since_ns);
        self.note_brought(entry, since_ns, calls, facts);
        let Some(text) = self.key_of(entry, found, state) else { return };
        let Some(handle) = self.table.get(&text) else { return };
        let recent: Vec<&Call> =
            handle.recent_calls.iter().filter_map(|&request| calls.get(request)).collect();

        if let Some(origin) = &handle.origin {
            if let Some(kind) = self.issuers.get_mut(origin.issuer) {
                learn_from_entry(kind, origin, &text, entry, since_ns, &recent);
            }
        } else if entry.is_new_key
            && let Some(cause) = recent.iter().find(|call| call.overlaps(since_ns, entry.at_ns))
            && (cause.accepted || cause.end_ns.is_none())
            && let Some(issuer) = self.adopt(&text, &cause.start, Carrier::Reply, facts)
            && let Some(kind) = self.issuers.get_mut(issuer)
        {
            kind.note_adopting_store(&entry.place);
        }
    }

    /// A token that the server had at attach becomes a handle once a login keeps state under it. That
    /// state is then the user's who logged in.
    fn note_brought(
        &mut self,
        entry: &StateEntry,
        since_ns: Nanos,
        calls: &Calls,
        facts: &mut Vec<Fact>,
    ) {
        let text = entry.key.as_str();
        let is_candidate =
            |handle: &&mut Handle| handle.origin.is_none() && handle.was_known_at_attach;
        if entry.is_new_key
            && entry.place.is_application
            && text.len() >= MIN_UNNAMED_BYTES
            && let Some(handle) = self.table.get_mut(text).filter(is_candidate)
            && let Some(first) = handle.recent_calls.front().and_then(|&first| calls.get(first))
            && first.overlaps(since_ns, entry.at_ns)
            && first.arguments.iter().any(|argument| argument == text)
            && Name::of(first.tool()).is_login()
            && let Some(kind) =
                self.issuers.find_or_add(&first.start, Carrier::Reply, Making::Brought, "")
        {
            kind.count_issued();
            kind.note_adopting_store(&entry.place);
            handle.origin = Some(Origin::new(kind.id(), &first.start, first.start.at_ns));
            handle.announce(self.keep_values.then_some(text), facts);
        }
    }

    /// Notes the issuers of handles that came into an entry's content as they were issued.
    fn note_remembered(&mut self, entry: &StateEntry, since_ns: Nanos) {
        if entry.form != Form::Keyed && !(entry.form == Form::List && entry.place.is_application) {
            return;
        }
        let in_text = self.find(&entry.text).filter(|text| text.len() >= UNMISTAKABLE_BYTES);
        for text in in_text.take(MAX_HANDLES_PER_ENTRY).collect::<Vec<_>>() {
            if let Some(Handle { origin: Some(origin), .. }) = self.table.get(&text)
                && since_ns <= origin.issued.at_ns
                && entry.at_ns >= origin.began_ns
                && let Some(kind) = self.issuers.get_mut(origin.issuer)
            {
                kind.note_remembered();
            }
        }
    }

    /// The handle that an entry is stored under.
    fn key_of(
        &self,
        entry: &StateEntry,
        found: &EntryValues,
        state: &ShadowState,
    ) -> Option<Arc<str>> {
        let text = self.find(&entry.key).next()?;
        let is_short = text.len() < MIN_UNNAMED_BYTES;
        // An id out of a catalogue may pass for issued until the catalogue has been read.
        let is_from_catalogue = !is_short && state.had_at_attach(&text);
        // Under its user's name, an id means nothing to anyone else.
        let is_per_user =
            found.in_key.iter().any(|value| value.is_user_name() && !text.contains(&*value.text));
        // A small number may be a key anywhere by chance.
        let store = self.table.get(&text)?.issuer().and_then(|id| self.issuers.store_of(id));
        let is_chance = is_short
            && entry.form == Form::Keyed
            && store.is_some_and(|store| *store != entry.place.reference);
        (!is_from_catalogue && !is_per_user && !is_chance).then_some(text)
    }
}

/// Learns where a kind of handle is stored, and which tools change what is stored there. `recent` are
/// the calls that had the handle.
fn learn_from_entry(
    kind: &mut HandleKind,
    origin: &Origin,
    handle: &str,
    entry: &StateEntry,
    since_ns: Nanos,
    recent: &[&Call],
) {
    let place = &entry.place;
    let is_step = |call: &Call| call.accepted && call.seq() != origin.issued.request;
    // A time of last use changes with every call, and is no step of a workflow.
    let is_timestamp = entry.text.len() == UNIX_MS_DIGITS && entry.text.parse::<u64>().is_ok();

    let read_from_ns = entry.at_ns.saturating_sub(READING_NS);
    let is_at_rest = !recent.iter().any(|call| call.overlaps(read_from_ns, entry.at_ns));
    if is_at_rest && place.is_application && !is_timestamp && kind.carrier() == Carrier::Reply {
        let done = recent.iter().filter(|call| is_step(call) && call.start.at_ns < entry.at_ns);
        let mut steps: Vec<&Arc<str>> = done.map(|call| call.tool()).collect();
        steps.dedup();
        kind.note_stage(place.id, &steps, entry.traits);
    }

    let mut causes = recent.iter().filter(|call| call.overlaps(since_ns, entry.at_ns));
    let changer = match (causes.next(), causes.next()) {
        (Some(call), None) if is_step(call) => Some(call),
        _ => None,
    };
    if let Some(call) = changer {
        if !is_timestamp && !kind.could_be_transports_entry(place) {
            kind.on_change(call.tool());
        }
        return;
    }
    let came_when_issued = entry.is_new_key
        && entry.at_ns >= origin.began_ns
        && since_ns <= origin.issued.at_ns + waits::WRITE_AFTER_REPLY_NS;
    if came_when_issued && (place.is_application || handle.len() >= UNMISTAKABLE_BYTES) {
        kind.offer_store(place);
    }
}
