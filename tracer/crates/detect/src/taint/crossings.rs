//! Notices one user's data on its way to another, and has it looked into once the polls have caught up.

use super::{
    Flow,
    calls::Call,
    leaves::{Leaf, counts},
    values::{Value, contains},
};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{
    Nanos, Seq,
    facts::{Basis, Class, Crossing, Fact, Holder, Misrouting, Party, Privacy, Shape, Sink},
};
use skillspy_observation::{Hurry, Suspicion};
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

pub struct Inquiry {
    pub reader: Party,
    pub sink: Sink,
    /// All of one user, the one that matters most first.
    pub values: Vec<Arc<str>>,
    pub is_reader_sure: bool,
    pub names_writer_alone: bool,
    /// The reply has own data of more than one other user.
    pub has_several_owners: bool,
    is_telling: bool,
    count: u64,
    namesake: Option<Seq>,
}

/// Whether more crossed than one name among several.
fn is_telling(class: Class, names_writer_alone: bool) -> bool {
    class > Class::Identity || names_writer_alone
}

/// What else is known of a crossing. The rarer kinds are not crowded out by the plain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Clue {
    None,
    Namesake,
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
pub struct Inquiries {
    waiting: VecDeque<Inquiry>,
    paces: FxHashMap<(Arc<str>, Sink, Class, Clue), Pace>,
    /// Tools for whose crossings a place has been found.
    explained: FxHashSet<Arc<str>>,
    /// When a reply last seemed meant for a request with the same id.
    misrouted_ns: Option<Nanos>,
    next_namesake_ns: Nanos,
    /// Crossings with no place, while some state was not read.
    pub unplaced: u64,
    /// Crossings of a new kind that had no room to wait.
    pub dropped: u64,
}

impl Inquiries {
    /// Whether two open requests with one id are reason to look for the table that mixes them up.
    /// Clients count alike, so most are not.
    pub fn wants_namesakes(&self, at_ns: Nanos) -> bool {
        at_ns >= self.next_namesake_ns
            || self
                .misrouted_ns
                .is_some_and(|misrouted_ns| at_ns < misrouted_ns + NAMESAKE_INTERVAL_NS)
    }

    pub fn note_namesake(&mut self, at_ns: Nanos) {
        self.next_namesake_ns = at_ns + NAMESAKE_INTERVAL_NS;
    }

    /// How many crossings this one stands for, if it is to be looked into.
    fn admit(&mut self, reader: &Party, sink: Sink, class: Class, clue: Clue) -> Option<u64> {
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

impl Flow {
    /// `found` are the known values in what went out. `None` if none of them crossed.
    pub(super) fn notice_crossing(
        &mut self,
        reader: &Party,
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
        let namesake = call.and_then(|call| {
            self.calls.namesakes(call, reader.at_ns).find(|other| other.party.user == owner)
        });
        let namesake = namesake.map(|other| other.party.request);
        let mut touches = self.calls.get(reader.request).into_iter().flat_map(|call| &call.touches);
        let clue = match namesake {
            Some(_) => Clue::Namesake,
            None if touches.any(|touch| !touch.is_write && touch.site.is_own) => Clue::Read,
            None => Clue::None,
        };
        let admitted = self.inquiries.admit(reader, sink, class, clue);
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
            self.inquiries.waiting.push_back(Inquiry {
                reader: reader.clone(),
                sink,
                values: chosen.into_iter().map(|value| value.text.clone()).collect(),
                is_reader_sure,
                names_writer_alone,
                has_several_owners: others.iter().any(|value| value.class.is_own()),
                is_telling,
                count,
                namesake,
            });
            let is_new = !self.inquiries.explained.contains(&reader.tool);
            let hurry = if is_telling && is_new { Hurry::Everything } else { Hurry::Maps };
            self.hurry = self.hurry.max(Some(hurry).filter(|_| is_telling));
            self.inquiries.misrouted_ns =
                namesake.map(|_| reader.at_ns).or(self.inquiries.misrouted_ns);
        }
        let call = self.calls.get_mut(reader.request)?;
        call.got_data_of = Some(owner).filter(|_| is_wholly_theirs && is_own_data);
        call.has_crossing |= admitted.is_some();
        Some(())
    }

    /// Results out of a shared catalogue are no one's own, so only a watchpoint shows them left behind.
    pub(super) fn notice_stale_read(&mut self, reader: &Party, reply: &[Leaf]) -> Option<()> {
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
        let count = self.inquiries.admit(reader, Sink::Reply, Class::Result, Clue::StaleRead)?;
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
        let Inquiries { waiting, explained, .. } = &self.inquiries;
        waiting
            .iter()
            .any(|inquiry| inquiry.is_telling && !explained.contains(&inquiry.reader.tool))
    }

    pub(super) fn settle_inquiries(&mut self, now_ns: Nanos) {
        while let Some(inquiry) = self
            .inquiries
            .waiting
            .pop_front_if(|inquiry| inquiry.reader.at_ns.saturating_add(WAIT_NS) <= now_ns)
        {
            self.settle(inquiry, now_ns == Nanos::MAX);
        }
    }

    fn settle(&mut self, mut inquiry: Inquiry, is_cut_short: bool) -> Option<()> {
        inquiry.values.iter().for_each(|text| self.values.recall(text));
        inquiry.values.retain(|text| self.values.get(text).is_some_and(|value| !value.is_public));
        let reader = self.calls.get(inquiry.reader.request)?;
        let found = self.provenance(&inquiry, reader)?;
        let lead = self.values.get(inquiry.values.first()?)?;
        let crossing = Crossing {
            misrouted: self
                .misrouting(&inquiry, reader)
                .filter(|_| lead.class.is_own() || !is_cut_short),
            reader: inquiry.reader,
            writer: lead.latest.clone(),
            sink: inquiry.sink,
            class: lead.class,
            value: lead.id,
            shown: self.keep_values.then(|| lead.text.to_string()),
            count: inquiry.count,
            is_reader_sure: inquiry.is_reader_sure,
            names_writer_alone: inquiry.names_writer_alone,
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
            self.inquiries.unplaced += u64::from(self.mirror.is_incomplete);
        }
        if !crossing.holders.is_empty() && self.inquiries.explained.len() < MAX_PACES {
            self.inquiries.explained.insert(crossing.reader.tool.clone());
        }
        for text in &inquiry.values {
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

    fn misrouting(&self, inquiry: &Inquiry, reader: &Call) -> Option<Misrouting> {
        let namesake = self.calls.get(inquiry.namesake?)?;
        let is_swapped = reader.got_data_of.is_some()
            && namesake.got_data_of.as_ref() == Some(&reader.party.user);
        // A namesake that is merely slow gets its reply in the end, and had no part in this one.
        let brought_it = |text: &Arc<str>| {
            self.values.get(text).is_some_and(|value| {
                value.latest.request == namesake.party.request
                    || (value.class == Class::Identity
                        && value.latest.request > namesake.party.request)
            })
        };
        let is_robbed = !namesake.got_reply && inquiry.values.iter().any(brought_it);
        let tables = self.mirror.entries().filter(|entry| {
            let sighting = &entry.sighting;
            sighting.key == reader.rpc_id
                && !sighting.text.is_empty()
                && !entry.is_initial()
                && entry.overlaps(reader.party.at_ns, inquiry.reader.at_ns)
        });
        let through =
            tables.min_by_key(|entry| (entry.sighting.is_new_key, entry.sighting.text.len()));
        (is_robbed || is_swapped)
            .then(|| Misrouting { through: through.map(|entry| entry.sighting.site.spot.clone()) })
    }
}
