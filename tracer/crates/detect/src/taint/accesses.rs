//! Reads and writes that the watchpoints and the Map probes saw, and the races among them.

use super::{
    TaintTracker,
    calls::Call,
    reader_inference::{Read, ReaderInference},
};
use rustc_hash::FxHashMap;
use skillspy_event::{
    Nanos, Seq,
    facts::{Fact, Overwrite, RequestRef},
};
use skillspy_observation::{Form, PolledPlace, StateEntry, Summary, Suspicion, Via};
use std::sync::Arc;

const MAX_TOUCHES: usize = 48;
const MAX_WRITERS: usize = 256;
/// V8 reads a variable just before it writes it, to see that it is initialized.
const CHECK_BEFORE_WRITE_NS: Nanos = 500_000;
/// After this many writes in which each user always wrote the same, the value depends on the writer.
const CONVINCING_WRITES: u32 = 8;
/// For how long an entry that only a probe has seen is taken to be there.
const UNPOLLED_LIFE_NS: Nanos = 200_000_000;

pub struct Access {
    pub site: u64,
    pub via: Via,
    pub is_write: bool,
    pub request: Option<Seq>,
    pub at_ns: Nanos,
    pub stack: u32,
    pub key: String,
    pub content: Summary,
}

/// An access, as its request remembers it.
pub struct Touch {
    pub site: Arc<PolledPlace>,
    pub via: Via,
    pub is_write: bool,
    pub party: RequestRef,
    pub key: String,
    pub text: Arc<str>,
    /// For a read of a word, the write that it saw the value of.
    pub written_by: Option<RequestRef>,
}

impl Touch {
    pub fn is_of_length(&self) -> bool {
        self.via == Via::Word && self.text.parse::<u32>().is_ok()
    }
}

#[derive(Default)]
pub struct AccessHistory {
    unconfirmed_read: Option<Access>,
    last_write: Option<(RequestRef, u64)>,
    /// What each user wrote, for as long as none has written two different things.
    habits: FxHashMap<Arc<str>, u64>,
    habitual_writes: u32,
    is_erratic: bool,
    reader_inference: ReaderInference,
}

impl AccessHistory {
    fn depends_on_writer(&self) -> bool {
        let first = self.habits.values().next();
        !self.is_erratic
            && self.habitual_writes >= CONVINCING_WRITES
            && self.habits.values().any(|hash| Some(hash) != first)
    }

    fn note_habit(&mut self, user: &Arc<str>, hash: u64) {
        if self.habits.len() < MAX_WRITERS {
            self.is_erratic |= *self.habits.entry(user.clone()).or_insert(hash) != hash;
            self.habitual_writes += 1;
        }
    }
}

impl TaintTracker {
    pub fn on_access(&mut self, access: Access) {
        if access.via == Via::MapEntry {
            return self.attributor_access(access);
        }
        let access_history = self.access_histories.entry(access.site).or_default();
        let is_check = |read: &Access| {
            access.is_write
                && read.request == access.request
                && access.at_ns.saturating_sub(read.at_ns) < CHECK_BEFORE_WRITE_NS
        };
        if let Some(read) = access_history.unconfirmed_read.take().filter(|read| !is_check(read)) {
            self.attributor_access(read);
        }
        if access.is_write {
            self.attributor_access(access);
        } else {
            let access_history = self.access_histories.entry(access.site).or_default();
            access_history.unconfirmed_read = Some(access);
        }
    }

    /// Some accesses were missed, so the last write that was seen may not have been the last.
    pub fn forget_accesses(&mut self) {
        for access_history in self.access_histories.values_mut() {
            (access_history.last_write, access_history.unconfirmed_read) = (None, None);
            access_history.reader_inference.forget();
        }
    }

    /// Books the reads that no write has followed.
    pub(super) fn confirm_reads(&mut self, before_ns: Nanos) {
        let access_histories = self.access_histories.values_mut();
        let reads: Vec<Access> = access_histories
            .filter_map(|access_history| {
                access_history.unconfirmed_read.take_if(|read| read.at_ns < before_ns)
            })
            .collect();
        reads.into_iter().for_each(|read| self.attributor_access(read));
    }

    fn attributor_access(&mut self, access: Access) {
        let Access { via, is_write, at_ns, key, content, .. } = access;
        let Some(site) = self.suspects.site(access.site) else { return };
        let call = access.request.and_then(|request| self.calls.get(request));
        let is_slot_write = via == Via::Word && is_write;
        let call = call.or_else(|| is_slot_write.then(|| self.bringer_of(&content.text, at_ns))?);
        let mut party = call.map(|call| call.party.at(at_ns, Some(access.stack)));
        let mut written_by = None;
        if via == Via::Word {
            let access_history = self.access_histories.entry(site.id).or_default();
            let is_open = |request, at_ns| {
                self.calls.get(request).is_some_and(|call| call.overlaps(at_ns, at_ns))
            };
            if is_write {
                access_history.reader_inference.on_write(party.as_ref(), content.hash, &is_open);
                access_history.last_write = party.clone().map(|party| (party, content.hash));
                party
                    .iter()
                    .filter(|_| !content.text.is_empty())
                    .for_each(|party| access_history.note_habit(&party.user, content.hash));
                if !access_history.is_erratic && access_history.habits.len() > 1 {
                    self.suspects.raise(&site, Suspicion::IsSharedSlot, at_ns);
                }
            } else {
                let read = Read { stack: access.stack, at_ns, reader: access.request };
                let inferred =
                    access_history.reader_inference.on_read(read, content.hash, &is_open);
                party = inferred.or(party);
                // The watchpoint may have been elsewhere for a later write.
                written_by = access_history
                    .last_write
                    .clone()
                    .filter(|(_, hash)| *hash == content.hash)
                    .map(|(party, _)| party);
            }
        } else if is_write && !content.text.is_empty() && !self.shadow_state.has_had(&key) {
            let (site, key, text, since_ns) =
                (site.clone(), key.clone(), content.text.clone(), Some(at_ns));
            let state_entry = StateEntry {
                site,
                form: Form::Keyed,
                id: 0,
                key,
                text,
                traits: content.traits,
                since_ns,
                at_ns,
                is_new_key: true,
            };
            self.add_state_entry(state_entry, Some(at_ns + UNPOLLED_LIFE_NS));
        }

        let Some(party) = party else { return };
        let touch =
            Touch { site, via, is_write, party, key, text: content.text.into(), written_by };
        let overwrite = self.overwrite_seen_by(&touch);
        let Some(touches) = self.calls.get_mut(touch.party.request).map(|call| &mut call.touches)
        else {
            return;
        };
        let is_repeat = |known: &Touch| {
            known.site.id == touch.site.id
                && known.is_write == is_write
                && known.key == touch.key
                && known.text == touch.text
        };
        if touches.len() < MAX_TOUCHES && !touches.iter().any(is_repeat) {
            touches.push(touch);
            self.facts.extend(overwrite.map(|seen| Fact::Overwrite(Box::new(seen))));
        }
    }

    /// For a write with no owner: the open request of the one user whose data was written.
    fn bringer_of(&self, text: &str, at_ns: Nanos) -> Option<&Call> {
        let mut own = self.values.find(text).into_iter().filter(|value| value.is_own_data());
        let user = own.next()?.owner();
        let mut open = self.calls.during(at_ns, at_ns).filter(|call| call.party.user == *user);
        let latest = open.next().filter(|_| own.all(|value| value.owner() == user))?;
        open.all(|other| other.party.tool == latest.party.tool).then_some(latest)
    }

    fn overwrite_seen_by(&self, read: &Touch) -> Option<Overwrite> {
        let overwrite = read.written_by.as_ref().filter(|other| other.user != read.party.user)?;
        let mut touches = self
            .calls
            .get(read.party.request)?
            .touches
            .iter()
            .rev()
            .filter(|touch| touch.site.id == read.site.id);
        let write = touches
            .find(|touch| touch.is_write)
            .filter(|write| write.party.at_ns < overwrite.at_ns && write.text != read.text)?;
        // An owner alone convicts nobody: the values must belong to those who seem to have written them.
        let holds_data_of = |text: &str, user: &Arc<str>| {
            let own: Vec<_> =
                self.values.find(text).into_iter().filter(|value| value.is_own_data()).collect();
            !own.is_empty() && own.iter().all(|value| value.owner() == user)
        };
        let is_personal = holds_data_of(&read.text, &overwrite.user)
            && holds_data_of(&write.text, &write.party.user);
        let is_slot = self.shadow_state.form_of(read.site.id) == Form::Slot;
        (is_slot && (is_personal || self.access_histories.get(&read.site.id)?.depends_on_writer()))
            .then(|| Overwrite {
                spot: read.site.spot.clone(),
                write: write.party.clone(),
                overwrite: overwrite.clone(),
                read: read.party.clone(),
            })
    }
}
