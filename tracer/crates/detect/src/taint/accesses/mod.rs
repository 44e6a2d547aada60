//! Reads and writes that the watchpoints and the Map probes saw, and the requests that made them.

mod races;
mod writers;

use super::{
    calls::{Call, Calls},
    leaves::Leaf,
    reader_inference::{Read, ReaderInference},
    shadow_state::ShadowState,
    suspects::Suspects,
    values::Values,
    waits::MILLISECOND,
};
use races::{FollowUp, Race, Races};
use skillspy_event::{
    Nanos, Seq,
    bounded::BoundedMap,
    facts::{Fact, RequestRef},
};
use skillspy_observation::{Form, PolledPlace, StateEntry, Summary, Suspicion, Via};
use std::sync::Arc;
use writers::Write;
pub use writers::is_number;

/// Only a few places are watched at a time, so this keeps the histories of many rotations.
const MAX_HISTORIES: usize = 256;
/// Each waits only for its request's reply.
const MAX_FOLLOW_UPS: usize = 1024;
/// V8 reads a variable just before it writes it, to check that it is initialized. A read that the same
/// request follows this soon with a write is taken for that check.
const CHECK_BEFORE_WRITE_NS: Nanos = 500_000;
/// A read this old can no longer turn out to be that check.
pub const CONFIRM_READ_AFTER_NS: Nanos = 2 * CHECK_BEFORE_WRITE_NS;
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

    fn is_like(&self, other: &Self) -> bool {
        self.place.id == other.place.id && self.is_write == other.is_write
    }

    fn repeats(&self, other: &Self) -> bool {
        self.is_like(other) && self.key == other.key && self.text == other.text
    }
}

/// What a watchpoint has seen of one place.
#[derive(Default)]
struct History {
    unconfirmed_read: Option<Access>,
    /// The last write, and the hash of its value.
    last_write: Option<(RequestRef, u64)>,
    /// The read before the latest write was taken for V8's check.
    was_checked: bool,
    races: Races,
    reader_inference: ReaderInference,
}

/// The history of each watched place.
#[derive(Default)]
pub struct Accesses {
    by_place: BoundedMap<u64, History, MAX_HISTORIES>,
    /// By the request that read, which is still open.
    follow_ups: BoundedMap<Seq, Vec<(Arc<PolledPlace>, FollowUp)>, MAX_FOLLOW_UPS>,
}

impl Accesses {
    /// Returns the accesses that are now known to be the program's own, in order. A watchpoint's read
    /// is held back, since it may be V8's check before a write.
    pub fn confirm(&mut self, access: Access) -> impl Iterator<Item = Access> + use<> {
        if access.via == Via::MapEntry {
            return [None, Some(access)].into_iter().flatten();
        }
        let history = self.by_place.get_or_insert_with(access.place, History::default);
        let is_check = |read: &Access| {
            access.is_write
                && read.request == access.request
                && access.at_ns.saturating_sub(read.at_ns) < CHECK_BEFORE_WRITE_NS
        };
        history.was_checked = history.unconfirmed_read.as_ref().is_some_and(is_check);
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
            history.races.forget();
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
            suspects.note_access(place.id, is_write);
            let history = self.by_place.get_or_insert_with(place.id, History::default);
            let is_open =
                |request, at_ns| calls.get(request).is_some_and(|call| call.overlaps(at_ns, at_ns));
            if is_write {
                history.reader_inference.on_write(by.as_ref(), content.hash, &is_open);
                history.last_write = by.clone().map(|by| (by, content.hash));
                let writer = by.as_ref().zip(call);
                // `const next = pending; pending = null` may have just one read, which looks like the check.
                if let Some((by, call)) = writer
                    && history.was_checked
                    && content.text.is_empty()
                    && history.races.holds_text()
                    && !history.races.has_write_of(by)
                    && let Some(Race::AcrossCalls(taken)) = history.races.on_read(by, call, &place)
                {
                    let waiting = self.follow_ups.get_or_insert_with(by.request, Vec::new);
                    waiting.push((place.clone(), taken));
                }
                let write = writer.map(|(by, call)| Write::new(by.clone(), call, &content, values));
                if history.races.on_write(write) {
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
        &mut self,
        access: AttributedAccess,
        calls: &mut Calls,
        state: &ShadowState,
    ) -> Option<Fact> {
        let call = calls.get_mut(access.by.request)?;
        let place = access.place.clone();
        let is_length = is_number(&access.text) && state.form_of(place.id) != Form::Slot;
        let is_judged = access.written_by.is_some() && !is_length;
        let history = self.by_place.get_mut(&place.id).filter(|_| is_judged);
        let race = history.and_then(|history| history.races.on_read(&access.by, call, &place));
        keep(access, call);
        match race? {
            Race::InRequest(overwrite) => Some(Fact::Overwrite(Box::new(overwrite))),
            Race::AcrossCalls(follow_up) => {
                self.follow_ups.get_or_insert_with(call.seq(), Vec::new).push((place, follow_up));
                None
            }
        }
    }

    /// Returns the races between this call, which has been answered, and earlier calls of its session.
    pub fn on_answer(&mut self, call: &Call, reply: &[Leaf]) -> Vec<Fact> {
        let follow_ups = self.follow_ups.remove(&call.seq()).into_iter().flatten();
        let confirmed = follow_ups.filter_map(|(place, follow_up)| {
            self.by_place.get(&place.id)?.races.confirm(follow_up, call, reply, &place)
        });
        confirmed.map(|overwrite| Fact::Overwrite(Box::new(overwrite))).collect()
    }
}

/// A request that has too many accesses gives up the oldest of the kind that it has most of. So a loop
/// over one Map displaces no access to another place. Races are found without these.
fn keep(access: AttributedAccess, call: &mut Call) {
    let kept = &mut call.accesses;
    if kept.iter().any(|known| known.repeats(&access)) {
        return;
    }
    if kept.is_full() {
        let alike =
            |&index: &usize| kept.iter().filter(|other| other.is_like(&kept[index])).count();
        if let Some(oldest) = (0..kept.len()).rev().max_by_key(alike) {
            kept.remove(oldest);
        }
    }
    kept.push(access);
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
