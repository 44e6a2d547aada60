//! Notices one user's data on its way to another, and has it looked into once the polls have caught up.

use super::{
    TaintTracker,
    calls::Call,
    leaves::{Leaf, counts},
    values::{Value, contains},
};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{
    Nanos, Seq,
    facts::{Basis, Class, Crossing, Fact, Holder, Misrouting, Privacy, RequestRef, Shape, Sink},
};
use skillspy_observation::{PollRequest, Suspicion};
use std::{cmp::Reverse, collections::VecDeque, sync::Arc};

const MILLISECOND: Nanos = 1_000_000;
const WAIT_NS: Nanos = 1200 * MILLISECOND;
const NAMESAKE_INTERVAL_NS: Nanos = 5000 * MILLISECOND;
const MAX_VALUES: usize = 6;
/// Past this, only the first crossing of each kind is looked into.
const MAX_WAITING: usize = 256;
const MAX_PACES: usize = 4096;
/// A search reads the whole mirror, so like crossings are sampled, and more thinly as they go on.
const FIRST_INTERVAL_NS: Nanos = 40 * MILLISECOND;
const LAST_INTERVAL_NS: Nanos = 1000 * MILLISECOND;

pub struct PendingLeak {
    pub reader: RequestRef,
    pub sink: Sink,
    /// All of one user, the one that matters most first.
    pub values: Vec<Arc<str>>,
    pub is_reader_sure: bool,
    pub names_writer_alone: bool,
    /// The reply has own data of more than one other user.
    pub has_several_owners: bool,
    is_telling: bool,
    count: u64,
    id_collision: Option<Seq>,
}

/// Whether more crossed than one name among several.
fn is_telling(class: Class, names_writer_alone: bool) -> bool {
    class > Class::Identity || names_writer_alone
}

/// What else is known of a crossing. The rarer kinds are not crowded out by the plain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Clue {
    None,
    IdCollision,
    Read,
    StaleRead,
}

#[derive(Default)]
struct Pace {
    next_ns: Nanos,
    interval_ns: Nanos,
    passed_over: u64,
}

#[derive(Default)]
pub struct PendingLeaks {
    waiting: VecDeque<PendingLeak>,
    paces: FxHashMap<(Arc<str>, Sink, Class, Clue), Pace>,
    /// Tools for whose crossings a place has been found.
    explained: FxHashSet<Arc<str>>,
    /// When a reply last seemed meant for a request with the same id.
    misrouted_ns: Option<Nanos>,
    next_id_collision_ns: Nanos,
    /// Crossings with no place, while some state was not read.
    pub unplaced: u64,
    /// Crossings of a new kind that had no room to wait.
    pub dropped: u64,
}

impl PendingLeaks {
    /// Whether two open requests with one id are reason to look for the table that mixes them up.
    /// Clients count alike, so most are not.
    pub fn wants_id_collisions(&self, at_ns: Nanos) -> bool {
        at_ns >= self.next_id_collision_ns
            || self
                .misrouted_ns
                .is_some_and(|misrouted_ns| at_ns < misrouted_ns + NAMESAKE_INTERVAL_NS)
    }

    pub fn note_id_collision(&mut self, at_ns: Nanos) {
        self.next_id_collision_ns = at_ns + NAMESAKE_INTERVAL_NS;
    }

    /// How many crossings this one stands for, if it is to be looked into.
    fn admit(&mut self, reader: &RequestRef, sink: Sink, class: Class, clue: Clue) -> Option<u64> {
        if self.paces.len() == MAX_PACES {
            self.paces.clear();
        }
        let pace = self.paces.entry((reader.tool.clone(), sink, class, clue)).or_default();
        pace.passed_over += 1;
        let is_first = pace.interval_ns == 0;
        let room = if is_first { MAX_PACES } else { MAX_WAITING };
        if reader.at_ns < pace.next_ns || self.waiting.len() >= room {
            self.dropped += u64::from(is_first);
            return None;
        }
        pace.interval_ns =
            (pace.interval_ns + pace.interval_ns / 12).clamp(FIRST_INTERVAL_NS, LAST_INTERVAL_NS);
        pace.next_ns = reader.at_ns + pace.interval_ns;
        Some(std::mem::take(&mut pace.passed_over))
    }
}

impl TaintTracker {
    /// `found` are the known values in what went out. `None` if none of them crossed.
    pub(super) fn notice_crossing(
        &mut self,
        reader: &RequestRef,
        sink: Sink,
        found: &[Arc<str>],
        is_reader_sure: bool,
    ) -> Option<()> {
        let values = found.iter().filter_map(|text| self.values.get(text));
        let names =
            values.clone().filter(|value| value.class == Class::Identity && !value.is_public);
        let owners: Vec<_> =
            values.clone().filter(|value| value.is_own_data()).map(Value::owner).collect();
        let mut foreign: Vec<&Value> =
            values.filter(|value| value.is_foreign_to(&reader.user)).collect();
        foreign.sort_by_key(|value| Reverse((value.class, value.latest.at_ns)));
        let (class, owner) = foreign.first().map(|lead| (lead.class, lead.owner().clone()))?;

        // A reply that was meant for another has that user's data, and no one else's.
        let is_wholly_theirs = sink == Sink::Reply && owners.iter().all(|known| **known == owner);
        let is_own_data = !owners.is_empty();
        let call = self.calls.get(reader.request).filter(|_| is_wholly_theirs);
        let id_collision = call.and_then(|call| {
            self.calls.id_collisions(call, reader.at_ns).find(|other| other.party.user == owner)
        });
        let id_collision = id_collision.map(|other| other.party.request);
        let mut touches = self.calls.get(reader.request).into_iter().flat_map(|call| &call.touches);
        let clue = match id_collision {
            Some(_) => Clue::IdCollision,
            None if touches.any(|touch| !touch.is_write && touch.site.is_own) => Clue::Read,
            None => Clue::None,
        };
        let admitted = self.pending_leaks.admit(reader, sink, class, clue);
        if let Some(count) = admitted {
            let (own, others): (Vec<&Value>, Vec<&Value>) =
                foreign.into_iter().partition(|value| *value.owner() == owner);
            // The best of each class first, so that no class crowds another out.
            let firsts =
                own.chunk_by(|left, right| left.class == right.class).map(|class| class[0]);
            let mut chosen: Vec<&Value> = firsts.collect();
            chosen.extend(
                own.iter()
                    .filter(|value| !chosen.iter().any(|known| known.id == value.id))
                    .take(MAX_VALUES - chosen.len())
                    .collect::<Vec<_>>(),
            );
            let names_writer_alone =
                names.clone().count() > 0 && names.into_iter().all(|name| *name.owner() == owner);
            let is_telling = is_telling(class, names_writer_alone);
            self.pending_leaks.waiting.push_back(PendingLeak {
                reader: reader.clone(),
                sink,
                values: chosen.into_iter().map(|value| value.text.clone()).collect(),
                is_reader_sure,
                names_writer_alone,
                has_several_owners: others.iter().any(|value| value.class.is_own()),
                is_telling,
                count,
                id_collision,
            });
            let is_new = !self.pending_leaks.explained.contains(&reader.tool);
            let poll_request =
                if is_telling && is_new { PollRequest::Everything } else { PollRequest::Maps };
            self.poll_request = self.poll_request.max(Some(poll_request).filter(|_| is_telling));
            self.pending_leaks.misrouted_ns =
                id_collision.map(|_| reader.at_ns).or(self.pending_leaks.misrouted_ns);
        }
        let call = self.calls.get_mut(reader.request)?;
        call.got_data_of = Some(owner).filter(|_| is_wholly_theirs && is_own_data);
        call.has_crossing |= admitted.is_some();
        Some(())
    }

    /// Results out of a shared catalogue are no one's own, so only a watchpoint shows them left behind.
    pub(super) fn notice_stale_read(&mut self, reader: &RequestRef, reply: &[Leaf]) -> Option<()> {
        let call = self.calls.get(reader.request)?;
        let (touch, write) = call.touches.iter().find_map(|touch| {
            let write = touch.written_by.as_ref().filter(|write| write.user != reader.user)?;
            let is_in_reply = |line: &str| reply.iter().any(|leaf| contains(&leaf.text, line));
            let was_sent =
                |line: &str| call.arguments.iter().any(|argument| argument.contains(line));
            touch
                .text
                .lines()
                .filter(|line| counts(line) && !was_sent(line))
                .take(MAX_VALUES)
                .any(is_in_reply)
                .then_some((touch, write))
        })?;
        let writer = self.calls.get(write.request)?;
        let holder = Holder {
            spot: touch.site.spot.clone(),
            shape: Shape::Slot,
            basis: Basis::Witnessed,
            class: Class::Result,
            value: 0,
            covers: 1,
            write: write.clone(),
            read: Some(touch.party.clone()),
            is_concurrent: writer.is_concurrent_with(call),
            was_writer_in_flight: writer.end_ns.is_none(),
            depends_on_request: !writer.arguments.is_empty() && !writer.is_same_call_as(call),
            privacy: Privacy::Unknown,
        };
        let count =
            self.pending_leaks.admit(reader, Sink::Reply, Class::Result, Clue::StaleRead)?;
        self.facts.push(Fact::Crossing(Box::new(Crossing {
            reader: reader.clone(),
            writer: write.clone(),
            sink: Sink::Reply,
            class: Class::Result,
            value: 0,
            shown: None,
            count,
            is_reader_sure: true,
            names_writer_alone: false,
            predates: false,
            misrouted: None,
            holders: vec![holder],
        })));
        Some(())
    }

    /// Whether a crossing still waits for the polls, in a tool for which no place is known.
    pub fn has_unplaced_crossing(&self) -> bool {
        let PendingLeaks { waiting, explained, .. } = &self.pending_leaks;
        waiting.iter().any(|pending_leak| {
            pending_leak.is_telling && !explained.contains(&pending_leak.reader.tool)
        })
    }

    pub(super) fn settle_pending_leaks(&mut self, now_ns: Nanos) {
        while let Some(pending_leak) = self.pending_leaks.waiting.pop_front_if(|pending_leak| {
            pending_leak.reader.at_ns.saturating_add(WAIT_NS) <= now_ns
        }) {
            self.settle(pending_leak, now_ns == Nanos::MAX);
        }
    }

    fn settle(&mut self, mut pending_leak: PendingLeak, is_cut_short: bool) -> Option<()> {
        pending_leak.values.iter().for_each(|text| self.values.recall(text));
        pending_leak
            .values
            .retain(|text| self.values.get(text).is_some_and(|value| !value.is_public));
        let reader = self.calls.get(pending_leak.reader.request)?;
        let found = self.provenance(&pending_leak, reader)?;
        let lead = self.values.get(pending_leak.values.first()?)?;
        let crossing = Crossing {
            misrouted: self
                .misrouting(&pending_leak, reader)
                .filter(|_| lead.class.is_own() || !is_cut_short),
            reader: pending_leak.reader,
            writer: lead.latest.clone(),
            sink: pending_leak.sink,
            class: lead.class,
            value: lead.id,
            shown: self.keep_values.then(|| lead.text.to_string()),
            count: pending_leak.count,
            is_reader_sure: pending_leak.is_reader_sure,
            names_writer_alone: pending_leak.names_writer_alone,
            predates: found.predating.contains(&lead.text),
            holders: found.holders.iter().map(|(_, holder)| holder.clone()).collect(),
        };

        for (site, holder) in
            found.holders.iter().filter(|(_, holder)| holder.basis > Basis::Initial)
        {
            self.suspects.raise(site, Suspicion::HeldWhatCrossed, crossing.reader.at_ns);
            if holder.read.is_some() && holder.class.is_own() {
                self.suspects.note_catch(site.id);
            }
        }
        if is_telling(crossing.class, crossing.names_writer_alone)
            && crossing.class.is_own()
            && crossing.holders.is_empty()
            && !crossing.predates
        {
            self.suspects.note_unexplained(crossing.reader.at_ns);
        }
        let could_be_leak = crossing.class != Class::Identity || crossing.names_writer_alone;
        if could_be_leak && crossing.holders.is_empty() && !crossing.predates {
            self.pending_leaks.unplaced += u64::from(self.shadow_state.is_incomplete);
        }
        if !crossing.holders.is_empty() && self.pending_leaks.explained.len() < MAX_PACES {
            self.pending_leaks.explained.insert(crossing.reader.tool.clone());
        }
        for text in &pending_leak.values {
            let value = self.values.get_mut(text)?;
            // A result that was always there is a catalogue's, and stays the user's only in a slot.
            if value.class == Class::Result && found.predating.contains(text) && !value.was_reported
            {
                self.values.publish(text);
            } else {
                value.was_reported = true;
            }
        }
        if crossing.class.is_own() || !crossing.holders.is_empty() || crossing.misrouted.is_some() {
            self.facts.push(Fact::Crossing(Box::new(crossing)));
        }
        Some(())
    }

    fn misrouting(&self, pending_leak: &PendingLeak, reader: &Call) -> Option<Misrouting> {
        let id_collision = self.calls.get(pending_leak.id_collision?)?;
        let is_swapped = reader.got_data_of.is_some()
            && id_collision.got_data_of.as_ref() == Some(&reader.party.user);
        // A namesake that is merely slow gets its reply in the end, and had no part in this one.
        let brought_it = |text: &Arc<str>| {
            self.values.get(text).is_some_and(|value| {
                value.latest.request == id_collision.party.request
                    || (value.class == Class::Identity
                        && value.latest.request > id_collision.party.request)
            })
        };
        let is_reply_lost = !id_collision.got_reply && pending_leak.values.iter().any(brought_it);
        let tables = self.shadow_state.entries().filter(|entry| {
            let state_entry = &entry.state_entry;
            state_entry.key == reader.rpc_id
                && !state_entry.text.is_empty()
                && !entry.is_initial()
                && entry.overlaps(reader.party.at_ns, pending_leak.reader.at_ns)
        });
        let through =
            tables.min_by_key(|entry| (entry.state_entry.is_new_key, entry.state_entry.text.len()));
        (is_reply_lost || is_swapped).then(|| Misrouting {
            through: through.map(|entry| entry.state_entry.site.spot.clone()),
        })
    }
}
