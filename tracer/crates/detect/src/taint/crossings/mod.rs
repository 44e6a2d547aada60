//! Notices one user's data on its way to another, and keeps it waiting until the polls have caught up.

mod settle;
mod stale_read;

use super::{
    calls::{Call, Calls},
    heap_search::{HeapSearches, Search},
    lineage::{Lead, Lineage},
    provenance::Evidence,
    sampling::{Clue, Sampler},
    shadow_state::ShadowState,
    values::{Value, Values},
    waits::{self, SECOND},
};
use skillspy_event::{
    Nanos, Seq,
    bounded::BoundedMap,
    facts::{Class, Fact, RequestRef, Sink},
};
use skillspy_observation::{Feedback, PollRequest};
use std::{cmp::Reverse, collections::VecDeque, sync::Arc};
use tracing::debug;

/// How long into a trace a survey that finds all places is waited for, unless the trace ends first.
const WHOLE_SURVEY_NS: Nanos = 10 * SECOND;
/// Of a crossing's values, this many are searched for: one of each class, and two more.
pub const MAX_VALUES: usize = 6;
const MAX_PLACED_TOOLS: usize = 4096;
/// Clients number their requests alike, so equal ids are common. They prompt a poll only this often,
/// unless a reply has seemed misrouted within this time.
const ID_COLLISION_INTERVAL_NS: Nanos = 5 * SECOND;

/// A crossing that waits for the polls.
pub struct PendingLeak {
    pub reader: RequestRef,
    sink: Sink,
    /// All are one user's. The one that matters most comes first.
    pub values: Vec<Arc<str>>,
    is_reader_sure: bool,
    names_writer_alone: bool,
    /// The reply has own data of more than one other user.
    pub has_several_owners: bool,
    is_significant: bool,
    /// How many crossings it stands for.
    count: u64,
    /// The open request of the values' owner that had the reader's JSON-RPC id.
    id_collision: Option<Seq>,
    /// When it began to wait.
    noticed_ns: Nanos,
    search: Search,
    /// Lineage has found it, and withdraws it if it is wrong.
    pub is_exposure: bool,
}

impl PendingLeak {
    /// Calls that came after the output may explain its values.
    pub fn drop_explained(&mut self, lineage: &Lineage, evidence: Evidence) {
        let is_explained = |text: &Arc<str>| {
            evidence
                .values
                .get(text)
                .is_some_and(|value| lineage.explains(value, &self.reader, evidence))
        };
        if self.sink == Sink::Reply && !self.is_exposure && self.id_collision.is_none() {
            self.values.retain(|text| !is_explained(text));
        }
    }
}

/// Whether more crossed than a result, or than one name among several.
fn is_significant(class: Class, names_writer_alone: bool) -> bool {
    class > Class::Identity || names_writer_alone
}

/// The crossings that wait, and what their investigations have shown so far.
#[derive(Default)]
pub struct PendingLeaks {
    keep_values: bool,
    /// The sampler limits its length.
    waiting: VecDeque<PendingLeak>,
    sampler: Sampler,
    sampled_out: Vec<Fact>,
    searches: HeapSearches,
    /// The tools for whose crossings a place has been found.
    placed_tools: BoundedMap<Arc<str>, (), MAX_PLACED_TOOLS>,
    /// When a reply last seemed meant for a request with the same id.
    misrouted_ns: Option<Nanos>,
    next_id_collision_ns: Nanos,
    poll_request: Option<PollRequest>,
    /// Crossings that got no place while some state was unread.
    unplaced: u64,
    /// The same while no survey has found all places. They are forgiven once one has, since the first
    /// surveys of a busy server often meet a garbage collection. `None` from then on.
    unplaced_before_survey: Option<u64>,
}

impl PendingLeaks {
    pub fn new(keep_values: bool) -> Self {
        Self { keep_values, ..Self::default() }
    }

    pub fn start_over(&mut self) {
        if !self.waiting.is_empty() {
            debug!(count = self.waiting.len(), "crossings are not reported: traffic was missed");
        }
        *self = Self {
            poll_request: self.poll_request,
            searches: std::mem::take(&mut self.searches),
            unplaced_before_survey: self.unplaced_before_survey,
            ..Self::new(self.keep_values)
        };
    }

    /// Asks for a poll if another user has an open request with this one's id, since a table that mixes
    /// the two up holds the evidence only while they are open.
    pub fn check_id_collision(&mut self, call: &Call, at_ns: Nanos, calls: &Calls) {
        let is_due = at_ns >= self.next_id_collision_ns
            || self.misrouted_ns.is_some_and(|last_ns| at_ns < last_ns + ID_COLLISION_INTERVAL_NS);
        if is_due && calls.id_collisions(call, at_ns).next().is_some() {
            self.next_id_collision_ns = at_ns + ID_COLLISION_INTERVAL_NS;
            self.request_poll(PollRequest::Maps);
        }
    }

    /// `found` are the known values in what went out for `reader`. Returns whether any of them crossed.
    pub fn notice(
        &mut self,
        reader: &RequestRef,
        sink: Sink,
        found: &[Arc<str>],
        is_reader_sure: bool,
        values: &Values,
        calls: &mut Calls,
    ) -> bool {
        let found: Vec<&Value> = found.iter().filter_map(|text| values.get(text)).collect();
        let mut foreign: Vec<&Value> =
            found.iter().copied().filter(|value| value.is_foreign_to(&reader.user)).collect();
        foreign.sort_by_key(|value| Reverse((value.class, value.latest.at_ns)));
        let Some(lead) = foreign.first() else {
            for value in found.iter().filter(|value| value.class.is_own()) {
                if *value.owner() != reader.user {
                    debug!(
                        request = reader.request,
                        value = value.id,
                        is_public = value.is_public,
                        "another user's value is no crossing: it is public, or the reader knew it"
                    );
                }
            }
            return false;
        };
        let owner = lead.owner();

        // A reply that was meant for another user has that user's data, and no one else's.
        let mut own_data = found.iter().filter(|value| value.is_own_data()).peekable();
        let has_own_data = own_data.peek().is_some();
        let is_wholly_theirs = sink == Sink::Reply && own_data.all(|value| value.owner() == owner);
        let call = calls.get(reader.request);
        let id_collision = match call {
            Some(call) if is_wholly_theirs => calls
                .id_collisions(call, reader.at_ns)
                .find(|other| other.user() == owner)
                .map(Call::seq),
            _ => None,
        };
        let clue = match id_collision {
            Some(_) => Clue::IdCollision,
            None if call.is_some_and(Call::has_read_application_state) => Clue::Read,
            None => Clue::None,
        };

        let admitted = self.sampler.admit(reader, sink, lead.class, clue, self.waiting.len());
        if let Some(count) = admitted {
            let mut names = found.iter().filter(|value| value.is_user_name()).peekable();
            let names_writer_alone =
                names.peek().is_some() && names.all(|name| name.owner() == owner);
            let (theirs, others): (Vec<&Value>, Vec<&Value>) =
                foreign.iter().partition(|value| value.owner() == owner);
            self.enqueue(PendingLeak {
                reader: reader.clone(),
                sink,
                values: values_to_search_for(&theirs),
                is_reader_sure,
                names_writer_alone,
                has_several_owners: others.iter().any(|value| value.class.is_own()),
                is_significant: is_significant(lead.class, names_writer_alone),
                count,
                id_collision,
                noticed_ns: reader.at_ns,
                search: Search::NotAsked,
                is_exposure: false,
            });
        }
        // Lineage lists each reply with own or fetched data, and only this lists those with the rest.
        if admitted.is_none()
            && sink == Sink::Reply
            && !lead.class.is_own()
            && lead.fetched.is_none()
        {
            let (reader, owner) = (reader.clone(), owner.clone());
            self.sampled_out.push(Fact::SampledOut { reader, owner, value: lead.id });
        }
        if let Some(call) = calls.get_mut(reader.request) {
            call.got_data_of = (is_wholly_theirs && has_own_data).then(|| owner.clone());
            call.has_crossing |= admitted.is_some();
        }
        true
    }

    /// Lineage is about to give a lead. A variable may have been overwritten by then, so it is polled now.
    pub fn expect_lead(&mut self, reader: &RequestRef) {
        if !self.placed_tools.contains_key(&reader.tool)
            && self
                .sampler
                .admit(reader, Sink::Reply, Class::Result, Clue::LikelyExposure, 0)
                .is_some()
        {
            self.request_poll(PollRequest::Everything);
        }
    }

    /// Lineage has found that fetched values crossed, which the process must have kept somewhere.
    pub fn follow_lead(
        &mut self,
        Lead { reader, writer, values: mut texts }: Lead,
        now_ns: Nanos,
        values: &mut Values,
        calls: &mut Calls,
    ) {
        // It comes late, so the same crossing as a plain result would only be a weaker copy.
        self.waiting.retain(|leak| {
            leak.reader.request != reader.request
                || leak.is_significant
                || leak.id_collision.is_some()
        });
        let Some(count) = self.sampler.admit(
            &reader,
            Sink::Reply,
            Class::Result,
            Clue::Exposure,
            self.waiting.len(),
        ) else {
            return;
        };
        texts.truncate(MAX_VALUES);
        texts.iter().for_each(|text| values.reassign(text, &writer));
        if let Some(call) = calls.get_mut(reader.request) {
            call.has_crossing = true;
        }
        self.enqueue(PendingLeak {
            reader,
            sink: Sink::Reply,
            values: texts,
            is_reader_sure: true,
            names_writer_alone: false,
            has_several_owners: false,
            is_significant: true,
            count,
            id_collision: None,
            noticed_ns: now_ns,
            is_exposure: true,
            search: Search::NotAsked,
        });
    }

    /// Asks for a search of the heap for each crossing from before `until_ns` that the polls cannot place.
    pub fn search_heap(&mut self, until_ns: Nanos, state: &ShadowState) {
        let due = self
            .waiting
            .iter_mut()
            .filter(|leak| leak.search == Search::NotAsked && leak.noticed_ns <= until_ns);
        for leak in due {
            let tool = &leak.reader.tool;
            let is_needed = leak.is_significant
                && leak.sink == Sink::Reply
                && leak.id_collision.is_none()
                && self.searches.is_due(tool, leak.noticed_ns)
                && !state.has_held(&leak.values, leak.reader.at_ns);
            leak.search = if is_needed {
                self.searches.start(tool, leak.values.clone(), leak.noticed_ns)
            } else {
                Search::Done
            };
        }
    }

    pub fn on_searched(&mut self, id: u64, has_found_nothing: bool) {
        if let Some(leak) = self.waiting.iter_mut().find(|leak| leak.search == Search::Running(id))
        {
            leak.search = if has_found_nothing { Search::FoundNothing } else { Search::Done };
        }
    }

    pub fn take_search_requests(&mut self) -> Vec<Feedback> {
        self.searches.take_requests()
    }

    /// The next crossing that has waited long enough, without the values that have become public.
    pub fn next_due(&mut self, now_ns: Nanos, values: &mut Values) -> Option<PendingLeak> {
        let is_due = |leak: &PendingLeak| {
            let search_ns =
                if matches!(leak.search, Search::Running(_)) { waits::SEARCH_NS } else { 0 };
            leak.noticed_ns.saturating_add(waits::CROSSING_NS + search_ns) <= now_ns
        };
        let mut leak = self.waiting.remove(self.waiting.iter().position(is_due)?)?;
        for text in &leak.values {
            values.recall(text);
        }
        leak.values.retain(|text| values.get(text).is_some_and(|value| !value.is_public));
        Some(leak)
    }

    /// Whether a crossing still waits for the polls, in a tool for which no place is known.
    pub fn has_unplaced(&self) -> bool {
        self.waiting.iter().any(|leak| leak.is_significant && !self.is_placed(leak))
    }

    pub fn take_poll_request(&mut self) -> Option<PollRequest> {
        self.poll_request.take()
    }

    /// How many crossings got no place while some state was unread, since the last call.
    pub fn take_unplaced(&mut self, now_ns: Nanos) -> u64 {
        let overdue = self.unplaced_before_survey.as_mut().filter(|_| now_ns >= WHOLE_SURVEY_NS);
        std::mem::take(&mut self.unplaced) + overdue.map_or(0, std::mem::take)
    }

    pub fn on_survey(&mut self, has_found_all: bool) {
        self.unplaced_before_survey =
            (!has_found_all).then(|| self.unplaced_before_survey.unwrap_or(0));
    }

    pub fn take_sampled_out(&mut self) -> Vec<Fact> {
        std::mem::take(&mut self.sampled_out)
    }

    pub fn take_dropped(&mut self) -> u64 {
        self.sampler.take_dropped()
    }

    fn enqueue(&mut self, leak: PendingLeak) {
        if leak.is_significant {
            let is_placed = self.is_placed(&leak);
            self.request_poll(if is_placed { PollRequest::Maps } else { PollRequest::Everything });
        }
        if leak.id_collision.is_some() {
            self.misrouted_ns = Some(leak.reader.at_ns);
        }
        self.waiting.push_back(leak);
    }

    fn is_placed(&self, leak: &PendingLeak) -> bool {
        self.placed_tools.contains_key(&leak.reader.tool)
    }

    fn request_poll(&mut self, request: PollRequest) {
        self.poll_request = self.poll_request.max(Some(request));
    }
}

/// Takes the first of each class before any others, so that no class displaces another. `sorted` has
/// the highest class first.
fn values_to_search_for(sorted: &[&Value]) -> Vec<Arc<str>> {
    let classes = || sorted.chunk_by(|left, right| left.class == right.class);
    let firsts = classes().map(|class| &class[0]);
    let others = classes().flat_map(|class| &class[1..]);
    firsts.chain(others).take(MAX_VALUES).map(|value| value.text.clone()).collect()
}
