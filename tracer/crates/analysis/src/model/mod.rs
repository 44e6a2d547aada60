//! Folds events into requests, users, state and profiles. Pure, and the same live and replayed.

pub mod calls;
mod cost;
mod coverage;
pub mod exposures;
pub mod facts;
mod interleaving;
pub mod memory;
mod profile;
mod requests;
mod stalls;
mod state;
pub mod suspect_replies;

pub use coverage::Coverage;
pub use interleaving::interleavings;
pub use profile::{Measure, NO_STACK, Profile, Root};
pub use requests::{RequestRow, Requests, Run, UserRow};
pub use stalls::MIN_STALL_NS;
pub use state::{State, StateRow};

use skillspy_event::{
    EndReason, Event, Group, Header, Location, Moment, Nanos, Outcome, TargetInfo, facts::Fact,
};
use std::ops::RangeInclusive;

/// Work that could not be attributed may belong to a request that ran up to this long before it.
const DOUBT_NS: Nanos = 20_000_000;

/// The number of stacks that are kept follows the number of requests, within these bounds.
const STACKS: RangeInclusive<usize> = 1 << 17..=1 << 20;

/// Bounds what a damaged or hostile recording can make the model allocate.
const MAX_PROCESSES: usize = 4096;

/// A process that was traced beside the header's, or a Worker thread that was. Its `coverage` has only its
/// own probes and gaps.
#[derive(Clone, Default)]
pub struct Other {
    pub target: TargetInfo,
    /// For a Worker, the number of its process. That has its state, its memory and the sum of the costs.
    pub worker_of: Option<u32>,
    pub coverage: Coverage,
    pub cost: cost::Cost,
    pub rss_bytes: Option<u64>,
    pub memory: memory::Memory,
}

/// Everything that is known of a trace so far. `apply` adds one event.
#[derive(Clone)]
pub struct Model {
    pub header: Header,
    pub others: Vec<Other>,
    /// The number of the process that the next events belong to.
    current: u32,
    /// Stacks, and additions to state, count only within this time.
    pub focus: RangeInclusive<Nanos>,
    /// The time of the latest event.
    pub now_ns: Nanos,
    pub end: Option<EndReason>,
    pub requests: Requests,
    pub calls: calls::Calls,
    pub(crate) stalls: stalls::AllStalls,
    pub suspect_replies: suspect_replies::SuspectReplies,
    pub profile: Profile,
    pub state: State,
    pub coverage: Coverage,
    pub cost: cost::Cost,
    pub facts: facts::Facts,
    pub rss_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub memory: memory::Memory,
    /// What `skillspy check` has added.
    pub checked: Option<Box<skillspy_event::check::Results>>,
    /// Of the requests that are no longer kept, how many were followed.
    retired_followed: u64,
}

impl Model {
    /// Keeps the latest `retention` requests one by one, and older ones as totals.
    pub fn new(header: Header, retention: usize) -> Self {
        let profile = Profile::new(retention.clamp(*STACKS.start(), *STACKS.end()));
        let requests = Requests::new(retention);
        Self {
            header,
            others: Vec::new(),
            current: 0,
            focus: 0..=Nanos::MAX,
            now_ns: 0,
            end: None,
            requests,
            calls: calls::Calls::default(),
            stalls: stalls::AllStalls::default(),
            suspect_replies: suspect_replies::SuspectReplies::new(retention),
            profile,
            state: State::default(),
            coverage: Coverage::default(),
            cost: cost::Cost::default(),
            facts: facts::Facts::default(),
            rss_bytes: None,
            limit_bytes: None,
            memory: memory::Memory::default(),
            checked: None,
            retired_followed: 0,
        }
    }

    pub fn apply(&mut self, event: Event) {
        self.now_ns = self.now_ns.max(event.at_ns().unwrap_or(0));
        let Some(event) = self.apply_to_other(event) else { return };
        match event {
            Event::Process(target) if self.others.len() < MAX_PROCESSES => {
                let is_its_process = |process: &u32| {
                    let known = self.target_of(*process);
                    (known.pid, &known.host) == (target.pid, &target.host)
                };
                let worker_of =
                    target.worker.map(|_| self.processes().rfind(is_its_process).unwrap_or(0));
                self.others.push(Other { target, worker_of, ..Other::default() })
            }
            Event::In { process } => self.current = process,
            Event::Request(request) => {
                if let Some(retired) = self.requests.add(request, self.current) {
                    self.retired_followed += u64::from(self.is_followed(&retired));
                    self.profile.retire(&retired);
                }
            }
            Event::Reply(reply) => {
                let is_after_loss = self.coverage.has_gap(reply.at_ns, reply.at_ns);
                if reply.outcome == Outcome::Unknown && !is_after_loss {
                    self.coverage.unread_replies += 1;
                }
                self.requests.answer(reply);
            }
            Event::Slice { request, at_ns, wall_ns, cpu_ns } => {
                let (end_ns, oldest_ns) =
                    (at_ns.saturating_add(wall_ns), self.requests.oldest_ns());
                self.requests.add_run(request, Run { at_ns, end_ns, cpu_ns });
                if wall_ns >= MIN_STALL_NS {
                    self.current_stalls().requests.add(at_ns..end_ns, request, oldest_ns);
                }
            }
            Event::GcPause { at_ns, wall_ns } => {
                let (end_ns, oldest_ns) =
                    (at_ns.saturating_add(wall_ns), self.requests.oldest_ns());
                self.current_stalls().collections.add(at_ns..end_ns, (), oldest_ns);
            }
            Event::Call(call) => self.calls.add(call, &self.requests),
            Event::Frame { id, frame } => self.profile.define_frame(id, frame),
            Event::Stack { id, frames } => self.profile.define_stack(id, frames),
            Event::Random(moment) => {
                let row = moment.request.and_then(|seq| self.requests.get_mut(seq));
                self.profile
                    .add_draw(moment.stack, row.as_ref().map(|row| &row.request.caller.user));
                if let Some(row) = row {
                    row.draws += 1;
                }
                self.count(Measure::Random, &moment);
                if moment.unsure {
                    let own = self
                        .others
                        .get_mut((self.current as usize).wrapping_sub(1))
                        .map(|other| &mut other.coverage);
                    own.unwrap_or(&mut self.coverage).add_doubt(moment.at_ns);
                }
            }
            Event::Sample(moment) => self.count(Measure::Cpu, &moment),
            Event::WorkerSample(Moment { at_ns, stack, skipped, .. })
                if self.focus.contains(&at_ns) =>
            {
                self.profile.add_count(Measure::Cpu, Root::Worker, stack, 1 + u64::from(skipped))
            }
            Event::SourceLine { file, line, column, text } => {
                self.profile.define_line(Location { file, line: Some(line), column }, text)
            }
            Event::Place(place) => self.state.define(place, self.current),
            Event::Size { place, at_ns, kind, size, cap } => {
                self.state.resize(place, at_ns, kind, size, cap)
            }
            Event::Bytes { place, bytes, .. } => self.state.weigh(place, bytes),
            Event::Memory { rss_bytes, limit_bytes, .. } => {
                self.rss_bytes = Some(rss_bytes);
                self.limit_bytes = limit_bytes.or(self.limit_bytes);
            }
            Event::MemoryBreakdown(_) | Event::HeapHistogram(_) | Event::Death { .. } => {
                let other = self.current.checked_sub(1).map(|index| {
                    self.others.get_mut(index as usize).map(|other| &mut other.memory)
                });
                if let Some(memory) = other.unwrap_or(Some(&mut self.memory)) {
                    memory.apply(event);
                }
            }
            Event::Cost { at_ns, spent_ns, tracer } => {
                self.cost.add(at_ns, spent_ns);
                self.cost.tracer = tracer;
            }
            Event::Fact(Fact::Added { place, at_ns, by, count }) if self.focus.contains(&at_ns) => {
                self.state.add(place, by, count)
            }
            Event::Fact(fact) => {
                self.suspect_replies.apply(&fact, &self.requests);
                self.facts.apply(fact)
            }
            Event::Checked(results) => self.checked = Some(results),
            Event::End { reason, .. } => self.end = Some(reason),
            other => self.coverage.apply(other),
        }
    }

    fn current_stalls(&mut self) -> &mut stalls::Stalls {
        // A damaged recording may name any process.
        self.stalls.entry(self.current.min(MAX_PROCESSES as u32)).or_default()
    }

    /// Returns the event if it is also, or only, for the whole trace.
    fn apply_to_other(&mut self, event: Event) -> Option<Event> {
        let Some(index) = self.current.checked_sub(1) else { return Some(event) };
        match (event, self.others.get_mut(index as usize)) {
            (Event::Cost { spent_ns, .. }, Some(&mut Other { worker_of: Some(process), .. })) => {
                let other = self.others.get_mut((process as usize).wrapping_sub(1));
                other.map_or(&mut self.cost, |other| &mut other.cost).add_worker(index, spent_ns);
            }
            (event @ Event::Probes { at_ns, .. }, Some(other)) => {
                other.cost.since_ns.get_or_insert(at_ns);
                other.coverage.apply(event);
            }
            (Event::Cost { at_ns, spent_ns, .. }, Some(other)) => other.cost.add(at_ns, spent_ns),
            (Event::Memory { rss_bytes, .. }, Some(other)) => other.rss_bytes = Some(rss_bytes),
            (Event::Probes { .. } | Event::Cost { .. } | Event::Memory { .. }, None) => {}
            (gap @ Event::Gap { .. }, Some(other)) => {
                other.coverage.apply(gap.clone());
                return Some(gap);
            }
            (event, _) => return Some(event),
        }
        None
    }

    /// The busiest first.
    pub fn users(&self) -> Vec<UserRow> {
        let mut users = self.requests.users();
        for row in &mut users {
            row.tenant = self.facts.tenants.get(&row.user).cloned();
        }
        users
    }

    pub fn other(&self, process: u32) -> Option<&Other> {
        self.others.get(process.checked_sub(1)? as usize)
    }

    pub fn current_process(&self) -> u32 {
        self.current
    }

    pub fn target_of(&self, process: u32) -> &TargetInfo {
        self.other(process).map_or(&self.header.target, |other| &other.target)
    }

    /// The numbers of all traced processes. Workers have numbers too, which are left out.
    pub fn processes(&self) -> impl DoubleEndedIterator<Item = u32> {
        (0..=self.others.len() as u32).filter(|&number| self.process_of(number) == number)
    }

    pub fn other_processes(&self) -> impl Iterator<Item = &Other> {
        self.others.iter().filter(|other| other.worker_of.is_none())
    }

    /// For a Worker's number, that of its process. Any other stays as it is.
    pub fn process_of(&self, number: u32) -> u32 {
        self.other(number).and_then(|other| other.worker_of).unwrap_or(number)
    }

    /// The coverage of the thread that stands for the first process: of its main thread and its Workers,
    /// the one on which this group was on for longest.
    pub fn best_coverage(&self, group: Group) -> &Coverage {
        let workers = self.others.iter().filter(|other| other.worker_of == Some(0));
        let all = workers.map(|worker| &worker.coverage).chain([&self.coverage]);
        all.max_by_key(|coverage| coverage.on_ns(group, self.now_ns)).unwrap_or(&self.coverage)
    }

    /// A process's host, if the model was merged from several recordings.
    pub fn host_among_several(&self, process: u32) -> Option<&str> {
        self.target_of(process).host.as_deref().filter(|_| self.header.is_merged)
    }

    pub fn memory_of(&self, process: u32) -> &memory::Memory {
        self.other(process).map_or(&self.memory, |other| &other.memory)
    }

    pub fn coverage_of(&self, process: u32) -> &Coverage {
        self.other(process).map_or(&self.coverage, |other| &other.coverage)
    }

    /// `None` where only one process was traced.
    pub fn pid_among_several(&self, process: u32) -> Option<u32> {
        self.other_processes().next().map(|_| self.target_of(process).pid)
    }

    fn count(&mut self, measure: Measure, moment: &Moment) {
        if !self.focus.contains(&moment.at_ns) {
            return;
        }
        let count = 1 + u64::from(moment.skipped);
        let is_unknown = moment.unsure || moment.unwatched || moment.request.is_some();
        let root = if is_unknown { Root::Unknown } else { Root::Nobody };
        match moment.request.and_then(|seq| self.requests.get_mut(seq)) {
            Some(row) => row.add_count(measure, moment.stack, count),
            None => self.profile.add_count(measure, root, moment.stack, count),
        }
    }

    /// Whether the attribution and Math.random probes saw all of a request, from its first byte to its reply.
    pub fn is_followed(&self, row: &RequestRow) -> bool {
        let Some(reply) =
            row.reply.filter(|reply| reply.owned && reply.outcome != Outcome::Unknown)
        else {
            return false;
        };
        let start = row.request.at_ns;
        let last_seen = reply.at_ns.max(row.ran().map_or(0, |span| span.end));
        let coverage = self.coverage_of(row.process);
        coverage.saw_owners(start, reply.at_ns)
            && !coverage.has_doubt(start, last_seen.saturating_add(DOUBT_NS))
    }

    pub fn followed_count(&self) -> u64 {
        self.retired_followed
            + self.requests.rows().filter(|row| self.is_followed(row)).count() as u64
    }

    /// The share of ended requests that were followed throughout. It is 0 if none has ended.
    pub fn attributed_share(&self) -> f64 {
        self.followed_count() as f64 / self.requests.ended().max(1) as f64
    }
}
