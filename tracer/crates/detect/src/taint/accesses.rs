//! Reads and writes that the watchpoints and the Map probes saw, and the races among them.

use super::{
    calls::{Call, Calls},
    reader_inference::{Read, ReaderInference},
    shadow_state::ShadowState,
    suspects::Suspects,
    values::Values,
    waits::MILLISECOND,
};
use rustc_hash::FxHashMap;
use skillspy_event::{
    Nanos, Seq,
    bounded::BoundedMap,
    facts::{Fact, Overwrite, RequestRef},
};
use skillspy_observation::{Form, PolledPlace, StateEntry, Summary, Suspicion, Via};
use std::sync::Arc;
use tracing::debug;

const MAX_WRITERS: usize = 256;
/// V8 reads a variable just before it writes it, to check that it is initialized. A read that the same
/// request follows this soon with a write is taken for that check.
const CHECK_BEFORE_WRITE_NS: Nanos = 500_000;
/// A read this old can no longer turn out to be that check.
pub const CONFIRM_READ_AFTER_NS: Nanos = 2 * CHECK_BEFORE_WRITE_NS;
/// After this many writes in which each user always wrote the same, the value depends on the writer.
/// With only a write or two from each user, any value that changes would pass.
const MIN_CONSISTENT_WRITES: u32 = 8;
/// An entry that only a probe has seen is taken to last this long. If it lasts longer, a poll finds it.
const UNPOLLED_ENTRY_LIFE_NS: Nanos = 200 * MILLISECOND;

/// A read or a write as a probe saw it.
pub struct Access {
    pub place: u64,
    pub via: Via,
    pub is_write: bool,
    /// The request of the async context, if that is known.
    pub request: Option<Seq>,
    pub at_ns: Nanos,
    pub stack: u32,
    pub key: String,
    pub content: Summary,
}

impl Access {
    /// The Map entry that this write makes, if no poll has seen its key, and when it is taken to be gone.
    pub fn unpolled_entry(
        &self,
        place: &Arc<PolledPlace>,
        state: &ShadowState,
    ) -> Option<(StateEntry, Nanos)> {
        let stores_text = self.is_write && !self.content.text.is_empty();
        if self.via != Via::MapEntry || !stores_text || state.has_had(&self.key) {
            return None;
        }
        let entry = StateEntry {
            place: place.clone(),
            form: Form::Keyed,
            id: 0,
            key: self.key.clone(),
            text: self.content.text.clone(),
            traits: self.content.traits,
            since_ns: Some(self.at_ns),
            at_ns: self.at_ns,
            is_new_key: true,
        };
        Some((entry, self.at_ns + UNPOLLED_ENTRY_LIFE_NS))
    }
}

/// An access whose request is known.
pub struct AttributedAccess {
    pub place: Arc<PolledPlace>,
    pub via: Via,
    pub is_write: bool,
    /// The request, with the time and the stack of the access.
    pub by: RequestRef,
    pub key: String,
    pub text: Arc<str>,
    /// For a read of a variable or a field, the write whose value it saw.
    pub written_by: Option<RequestRef>,
}

impl AttributedAccess {
    /// A watchpoint on an array sees only its length.
    pub fn is_of_length(&self) -> bool {
        self.via == Via::Word && self.text.parse::<u32>().is_ok()
    }

    fn repeats(&self, other: &Self) -> bool {
        self.place.id == other.place.id
            && self.is_write == other.is_write
            && self.key == other.key
            && self.text == other.text
    }
}

/// What a watchpoint has seen of one place.
#[derive(Default)]
struct History {
    unconfirmed_read: Option<Access>,
    /// The last write, and the hash of its value.
    last_write: Option<(RequestRef, u64)>,
    /// The hash of the first value that each user wrote.
    first_values: BoundedMap<Arc<str>, u64, MAX_WRITERS>,
    writes: u32,
    /// Some user has written two different values.
    is_inconsistent: bool,
    reader_inference: ReaderInference,
}

impl History {
    fn depends_on_writer(&self) -> bool {
        let first = self.first_values.values().next();
        !self.is_inconsistent
            && self.writes >= MIN_CONSISTENT_WRITES
            && self.first_values.values().any(|hash| Some(hash) != first)
    }

    fn note_value(&mut self, user: &Arc<str>, hash: u64) {
        if !self.first_values.is_full() {
            self.is_inconsistent |=
                *self.first_values.get_or_insert_with(user.clone(), || hash) != hash;
            self.writes = self.writes.saturating_add(1);
        }
    }
}

/// The history of each watched place.
#[derive(Default)]
pub struct Accesses {
    by_place: FxHashMap<u64, History>,
}

impl Accesses {
    /// Returns the accesses that are now known to be the program's own, in order. A watchpoint's read
    /// is held back, since it may be V8's check before a write.
    pub fn confirm(&mut self, access: Access) -> impl Iterator<Item = Access> + use<> {
        if access.via == Via::MapEntry {
            return [None, Some(access)].into_iter().flatten();
        }
        let history = self.by_place.entry(access.place).or_default();
        let is_check = |read: &Access| {
            access.is_write
                && read.request == access.request
                && access.at_ns.saturating_sub(read.at_ns) < CHECK_BEFORE_WRITE_NS
        };
        let earlier_read = history.unconfirmed_read.take().filter(|read| !is_check(read));
        if access.is_write {
            return [earlier_read, Some(access)].into_iter().flatten();
        }
        history.unconfirmed_read = Some(access);
        [earlier_read, None].into_iter().flatten()
    }

    /// Returns the reads from before this time that no write has followed.
    pub fn confirm_reads(&mut self, before_ns: Nanos) -> Vec<Access> {
        self.by_place
            .values_mut()
            .filter_map(|history| history.unconfirmed_read.take_if(|read| read.at_ns < before_ns))
            .collect()
    }

    pub fn forget(&mut self) {
        for history in self.by_place.values_mut() {
            history.last_write = None;
            history.unconfirmed_read = None;
            history.reader_inference.forget();
        }
    }

    /// Finds the request that made an access, and adds the access to its place's history.
    pub fn attribute(
        &mut self,
        access: Access,
        place: Arc<PolledPlace>,
        calls: &Calls,
        values: &Values,
        suspects: &mut Suspects,
    ) -> Option<AttributedAccess> {
        let Access { via, is_write, request, at_ns, stack, key, content, .. } = access;
        let mut call = request.and_then(|request| calls.get(request));
        if call.is_none() && via == Via::Word && is_write {
            call = writer_by_data(&content.text, at_ns, calls, values);
        }
        let mut by = call.map(|call| call.start.at(at_ns, Some(stack)));
        let mut written_by = None;
        if via == Via::Word {
            let history = self.by_place.entry(place.id).or_default();
            let is_open =
                |request, at_ns| calls.get(request).is_some_and(|call| call.overlaps(at_ns, at_ns));
            if is_write {
                history.reader_inference.on_write(by.as_ref(), content.hash, &is_open);
                history.last_write = by.clone().map(|by| (by, content.hash));
                if let Some(by) = &by
                    && !content.text.is_empty()
                {
                    history.note_value(&by.user, content.hash);
                }
                if !history.is_inconsistent && history.first_values.len() > 1 {
                    suspects.raise(&place, Suspicion::IsSharedSlot, at_ns);
                }
            } else {
                let read = Read { stack, at_ns, reader: request };
                by = history.reader_inference.on_read(read, content.hash, &is_open).or(by);
                // The hashes differ if the watchpoint was elsewhere during a later write.
                if let Some((write, hash)) = &history.last_write
                    && *hash == content.hash
                {
                    written_by = Some(write.clone());
                }
            }
        }
        let by = by?;
        let text = content.text.into();
        Some(AttributedAccess { place, via, is_write, by, key, text, written_by })
    }

    /// Gives an access to its request. Returns the race that it completes, if any.
    pub fn record(
        &self,
        access: AttributedAccess,
        calls: &mut Calls,
        values: &Values,
        state: &ShadowState,
    ) -> Option<Fact> {
        let call = calls.get_mut(access.by.request)?;
        if call.accesses.iter().any(|known| known.repeats(&access)) {
            return None;
        }
        let overwrite = self.overwrite_seen_by(&access, call, values, state);
        let place = access.place.id;
        if !call.accesses.try_push(access) {
            debug!(request = call.seq(), place, "an access is dropped: its request has too many");
            return None;
        }
        Some(Fact::Overwrite(Box::new(overwrite?)))
    }

    /// Whether `call` wrote this place, and now reads what another user's request wrote after that.
    fn overwrite_seen_by(
        &self,
        read: &AttributedAccess,
        call: &Call,
        values: &Values,
        state: &ShadowState,
    ) -> Option<Overwrite> {
        let place = read.place.id;
        let overwrite = read.written_by.as_ref().filter(|other| other.user != read.by.user)?;
        let write = call.writes_to(place).next_back()?;
        if write.by.at_ns >= overwrite.at_ns
            || write.text == read.text
            || state.form_of(place) != Form::Slot
        {
            return None;
        }
        // Attribution can be wrong, so the values must also belong to those who seem to have written them.
        let is_personal = values.sole_owner_in(&read.text) == Some(&overwrite.user)
            && values.sole_owner_in(&write.text) == Some(&write.by.user);
        if !is_personal && !self.by_place.get(&place).is_some_and(History::depends_on_writer) {
            debug!(
                request = call.seq(),
                overwriter = overwrite.request,
                place,
                "an overwrite is not reported: its values do not depend on the user"
            );
            return None;
        }
        Some(Overwrite {
            place: read.place.reference.clone(),
            write: write.by.clone(),
            overwrite: overwrite.clone(),
            read: read.by.clone(),
        })
    }
}

/// For a write with no async context: the latest open request of the one user whose data was written,
/// provided that all of that user's open requests are for one tool.
fn writer_by_data<'a>(
    text: &str,
    at_ns: Nanos,
    calls: &'a Calls,
    values: &Values,
) -> Option<&'a Call> {
    let user = values.sole_owner_in(text)?;
    let mut open = calls.during(at_ns, at_ns).filter(|call| call.user() == user);
    let latest = open.next()?;
    open.all(|other| other.tool() == latest.tool()).then_some(latest)
}
