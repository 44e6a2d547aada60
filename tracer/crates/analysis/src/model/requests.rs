//! Requests, and their totals for each user.

use super::Measure;
use rustc_hash::FxHashMap;
use skillspy_event::{Nanos, Outcome, Reply, Request, Seq, Tenant, UserSource};
use std::{collections::VecDeque, ops::Range, sync::Arc};

const MAX_RETIRED_USERS: usize = 1 << 14;
const MAX_STACKS_PER_REQUEST: usize = 1 << 14;
/// Past either of these, a slice is merged into its request's last.
const MAX_RUNS_PER_REQUEST: usize = 1024;
const RUNS_PER_KEPT_REQUEST: usize = 16;
/// Start times are sampled for the growth rules. When there are this many, every other one is dropped.
const MAX_STARTS: usize = 1 << 13;
/// Fewer start times cannot be cut into quarters, so those of all processes are used.
const MIN_STARTS: usize = 8;
const OTHER_USERS: &str = "(other users)";

/// How and when a request ended.
#[derive(Clone, Copy)]
pub struct Ending {
    pub at_ns: Nanos,
    pub outcome: Outcome,
    /// All of its work could be attributed to it.
    pub owned: bool,
}

/// A stretch in which the main thread worked for a request.
#[derive(Clone, Copy)]
pub struct Run {
    pub at_ns: Nanos,
    pub end_ns: Nanos,
    pub cpu_ns: Nanos,
}

/// A request, with its reply and the work that was attributed to it.
#[derive(Clone)]
pub struct RequestRow {
    pub request: Request,
    pub process: u32,
    pub reply: Option<Ending>,
    pub cpu_ns: Nanos,
    pub slices: u64,
    pub runs: Vec<Run>,
    pub draws: u64,
    /// By stack.
    pub counts: FxHashMap<(Measure, u32), u64>,
}

/// The totals of one user's requests.
#[derive(Clone, Default)]
pub struct UserRow {
    pub user: Arc<str>,
    pub source: UserSource,
    pub tenant: Option<Tenant>,
    /// It is false for a user who has only asked for plain routes, as a health check does.
    pub calls_mcp: bool,
    /// For a session, the user whom its first `userId` argument named. The two are one person.
    pub named_as: Option<Arc<str>>,
    pub requests: u64,
    pub in_flight: u64,
    pub errors: u64,
    pub cpu_ns: Nanos,
    pub draws: u64,
    /// The starts of their first and last requests.
    pub first_ns: Nanos,
    pub last_ns: Nanos,
}

impl UserRow {
    pub fn is_channel(&self) -> bool {
        self.source.is_channel()
    }
}

/// The latest requests one by one, and totals for the older ones.
#[derive(Clone)]
pub struct Requests {
    retention: usize,
    kept_runs: usize,
    /// Sorted by `seq`.
    rows: VecDeque<RequestRow>,
    retired_users: FxHashMap<Arc<str>, UserRow>,
    /// The start and the process of every `stride`th request.
    starts: Vec<(Nanos, u32)>,
    stride: u64,
    total: u64,
    ended: u64,
}

impl RequestRow {
    /// The tool, or else the method.
    pub fn operation(&self) -> &Arc<str> {
        self.request.tool.as_ref().unwrap_or(&self.request.method)
    }

    /// From the start of its first slice to the end of its last.
    pub fn ran(&self) -> Option<Range<Nanos>> {
        Some(self.runs.first()?.at_ns..self.runs.last()?.end_ns)
    }

    /// From its first byte to its reply, or to `now_ns` while it has none.
    pub fn span(&self, now_ns: Nanos) -> Range<Nanos> {
        self.request.at_ns..self.reply.map_or(now_ns, |reply| reply.at_ns).max(self.request.at_ns)
    }

    /// From its arrival in the socket until Node read it. It is empty where that is not known.
    pub fn queued(&self) -> Range<Nanos> {
        self.request.at_ns.saturating_sub(self.request.queued_ns.unwrap_or(0))..self.request.at_ns
    }

    /// As `span`, with the time for which it was queued.
    pub fn whole(&self, now_ns: Nanos) -> Range<Nanos> {
        self.queued().start..self.span(now_ns).end
    }

    pub fn add_count(&mut self, measure: Measure, stack: u32, count: u64) {
        if self.counts.len() < MAX_STACKS_PER_REQUEST || self.counts.contains_key(&(measure, stack))
        {
            *self.counts.entry((measure, stack)).or_default() += count;
        }
    }

    fn add_to(&self, users: &mut FxHashMap<Arc<str>, UserRow>, user: Arc<str>) {
        let source = self.request.caller.user_source.clone();
        if source == UserSource::Argument
            && let Some(session) = &self.request.caller.session
            && let Some(unnamed) = users.get_mut(session)
        {
            unnamed.named_as.get_or_insert_with(|| user.clone());
        }
        let totals = users.entry(user.clone()).or_insert_with(|| UserRow {
            user,
            source,
            first_ns: self.request.at_ns,
            ..UserRow::default()
        });
        totals.requests += 1;
        totals.calls_mcp |= !self.request.is_route;
        totals.last_ns = self.request.at_ns;
        totals.errors += u64::from(
            self.reply
                .is_some_and(|reply| matches!(reply.outcome, Outcome::Error | Outcome::ToolError)),
        );
        totals.cpu_ns = totals.cpu_ns.saturating_add(self.cpu_ns);
        totals.draws += self.draws;
    }
}

impl Requests {
    pub fn new(retention: usize) -> Self {
        Self {
            retention,
            kept_runs: 0,
            rows: VecDeque::new(),
            retired_users: FxHashMap::default(),
            starts: Vec::new(),
            stride: 1,
            total: 0,
            ended: 0,
        }
    }

    pub fn rows(&self) -> std::collections::vec_deque::Iter<'_, RequestRow> {
        self.rows.iter()
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn ended(&self) -> u64 {
        self.ended
    }

    /// The starts of an even sample of a process's requests, or of all if it has too few.
    pub fn starts(&self, process: u32) -> Vec<Nanos> {
        let is_own = |start: &&(Nanos, u32)| start.1 == process;
        let has_enough = self.starts.iter().filter(is_own).count() >= MIN_STARTS;
        self.starts
            .iter()
            .filter(|start| !has_enough || is_own(start))
            .map(|start| start.0)
            .collect()
    }

    pub fn get(&self, seq: Seq) -> Option<&RequestRow> {
        self.rows.get(self.index_of(seq)?)
    }

    /// Those that were read before this time, the latest first.
    pub fn before(&self, at_ns: Nanos) -> impl Iterator<Item = &RequestRow> + Clone {
        self.rows.range(..self.rows.partition_point(|row| row.request.at_ns < at_ns)).rev()
    }

    /// When the oldest that is kept was read.
    pub fn oldest_ns(&self) -> Nanos {
        self.rows.front().map_or(0, |row| row.queued().start)
    }

    /// Those that were in flight or ran at some time in `span`.
    pub fn during(&self, span: Range<Nanos>) -> impl Iterator<Item = &RequestRow> {
        self.rows().filter(move |row| {
            let ran_until_ns = || row.runs.last().map_or(0, |run| run.end_ns);
            row.request.at_ns <= span.end
                && row
                    .reply
                    .is_none_or(|reply| reply.at_ns >= span.start || ran_until_ns() >= span.start)
        })
    }

    pub fn get_mut(&mut self, seq: Seq) -> Option<&mut RequestRow> {
        self.index_of(seq).and_then(|index| self.rows.get_mut(index))
    }

    /// Returns the request that had to make room.
    pub fn add(&mut self, request: Request, process: u32) -> Option<RequestRow> {
        if self.rows.back().is_some_and(|last| last.request.seq >= request.seq) {
            return None;
        }
        if self.total.is_multiple_of(self.stride) {
            self.starts.push((request.at_ns, process));
        }
        if self.starts.len() == MAX_STARTS {
            (self.starts, self.stride) =
                (self.starts.iter().copied().step_by(2).collect(), 2 * self.stride);
        }
        self.total += 1;

        self.rows.push_back(RequestRow {
            request,
            process,
            reply: None,
            cpu_ns: 0,
            slices: 0,
            runs: Vec::new(),
            draws: 0,
            counts: FxHashMap::default(),
        });
        let retired = (self.rows.len() > self.retention).then(|| self.rows.pop_front())??;
        self.kept_runs -= retired.runs.len();
        let user = &retired.request.caller.user;
        let has_room =
            self.retired_users.len() < MAX_RETIRED_USERS || self.retired_users.contains_key(user);
        retired.add_to(
            &mut self.retired_users,
            if has_room { user.clone() } else { OTHER_USERS.into() },
        );
        Some(retired)
    }

    pub fn answer(&mut self, reply: Reply) {
        self.ended += 1;
        if let Some(row) = self.get_mut(reply.request) {
            row.reply =
                Some(Ending { at_ns: reply.at_ns, outcome: reply.outcome, owned: reply.owned });
            row.request.request_id = row.request.request_id.take().or(reply.request_id);
            if let Some(caller) = reply.caller {
                row.request.caller = caller;
            }
        }
    }

    pub fn add_run(&mut self, seq: Seq, run: Run) {
        let is_full = self.kept_runs >= self.retention.saturating_mul(RUNS_PER_KEPT_REQUEST);
        let Some(row) = self.get_mut(seq) else { return };
        row.cpu_ns = row.cpu_ns.saturating_add(run.cpu_ns);
        row.slices += 1;
        let is_full = is_full || row.runs.len() == MAX_RUNS_PER_REQUEST;
        match row.runs.last_mut() {
            Some(last) if is_full => {
                (last.end_ns, last.cpu_ns) =
                    (last.end_ns.max(run.end_ns), last.cpu_ns.saturating_add(run.cpu_ns));
            }
            _ => {
                row.runs.push(run);
                self.kept_runs += 1;
            }
        }
    }

    /// The busiest first.
    pub fn users(&self) -> Vec<UserRow> {
        let mut users = self.retired_users.clone();
        for row in &self.rows {
            let user = &row.request.caller.user;
            row.add_to(&mut users, user.clone());
            if let Some(totals) = users.get_mut(user).filter(|_| row.reply.is_none()) {
                totals.in_flight += 1;
            }
        }
        let mut users: Vec<UserRow> = users.into_values().collect();
        users.sort_by(|left, right| {
            right.requests.cmp(&left.requests).then_with(|| left.user.cmp(&right.user))
        });
        users
    }

    fn index_of(&self, seq: Seq) -> Option<usize> {
        let guess = seq.checked_sub(self.rows.front()?.request.seq)? as usize;
        if self.rows.get(guess).is_some_and(|row| row.request.seq == seq) {
            return Some(guess);
        }
        self.rows.binary_search_by_key(&seq, |row| row.request.seq).ok()
    }
}
