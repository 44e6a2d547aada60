//! Folds events into requests, users, state and profiles. Pure, and the same live and replayed.

mod cost;
mod coverage;
pub mod facts;
mod interleaving;
mod profile;
mod requests;
mod state;

pub use coverage::Coverage;
pub use interleaving::interleavings;
pub use profile::{Profile, Root};
pub use requests::{RequestRow, Requests, UserRow};
pub use state::{State, StateRow};

use crate::event::{EndReason, Event, Header, Nanos, Outcome};
use std::ops::RangeInclusive;

/// An owner that the probes cannot name may be a request that ran this shortly before.
const DOUBT_NS: Nanos = 20_000_000;

/// How many stacks are kept, which goes with how many requests are.
const STACKS: RangeInclusive<usize> = 1 << 17..=1 << 20;

pub struct Model {
    pub header: Header,
    /// Of the latest event.
    pub now_ns: Nanos,
    pub end: Option<EndReason>,
    pub requests: Requests,
    pub profile: Profile,
    pub state: State,
    pub coverage: Coverage,
    pub cost: cost::Cost,
    pub facts: facts::Facts,
    pub rss_bytes: Option<u64>,
    pub limit_bytes: Option<u64>,
    /// Of the requests that are no longer kept, how many were followed.
    retired_followed: u64,
}

impl Model {
    /// Keeps the latest `retention` requests one by one, and older ones as totals.
    pub fn new(header: Header, retention: usize) -> Self {
        let (state, coverage, cost, facts) = Default::default();
        let profile = Profile::new(retention.clamp(*STACKS.start(), *STACKS.end()));
        let requests = Requests::new(retention);
        Self {
            header,
            now_ns: 0,
            end: None,
            requests,
            profile,
            state,
            coverage,
            cost,
            facts,
            rss_bytes: None,
            limit_bytes: None,
            retired_followed: 0,
        }
    }

    pub fn apply(&mut self, event: Event) {
        self.now_ns = self.now_ns.max(event.at_ns().unwrap_or(0));
        match event {
            Event::Request(request) => {
                if let Some(retired) = self.requests.add(request) {
                    self.retired_followed += u64::from(self.is_followed(&retired));
                    self.profile.retire(&retired);
                }
            }
            Event::Reply(reply) => self.requests.answer(reply),
            Event::Slice { request, at_ns, wall_ns, cpu_ns } => {
                self.requests.ran(request, at_ns, wall_ns, cpu_ns)
            }
            Event::Frame { id, frame } => self.profile.define_frame(id, frame),
            Event::Stack { id, frames } => self.profile.define_stack(id, frames),
            Event::Random(moment) => {
                let row = moment.request.and_then(|seq| self.requests.get_mut(seq));
                self.profile
                    .add_draw(moment.stack, row.as_ref().map(|row| &row.request.caller.user));
                row.into_iter().for_each(|row| row.draws += 1);
                if moment.unsure {
                    self.coverage.add_doubt(moment.at_ns);
                }
            }
            Event::Sample(moment) => {
                let count = 1 + u64::from(moment.skipped);
                let is_unknown = moment.unsure || moment.unwatched || moment.request.is_some();
                match moment.request.and_then(|seq| self.requests.get_mut(seq)) {
                    Some(row) => row.add_samples(moment.stack, count),
                    None => self.profile.add_unowned(moment.stack, is_unknown, count),
                }
            }
            Event::Place(place) => self.state.define(place),
            Event::Size { place, at_ns, kind, size } => self.state.resize(place, at_ns, kind, size),
            Event::Bytes { place, bytes, .. } => self.state.weigh(place, bytes),
            Event::Memory { rss_bytes, limit_bytes, .. } => {
                (self.rss_bytes, self.limit_bytes) =
                    (Some(rss_bytes), limit_bytes.or(self.limit_bytes))
            }
            Event::Cost { at_ns, spent_ns } => self.cost.add(at_ns, spent_ns),
            Event::Fact(fact) => self.facts.apply(fact),
            Event::End { reason, .. } => self.end = Some(reason),
            other => self.coverage.apply(other),
        }
    }

    /// Whether the owner and Math.random probes saw all of it, from its first byte to its reply.
    pub fn is_followed(&self, row: &RequestRow) -> bool {
        let Some(reply) =
            row.reply.filter(|reply| reply.owned && reply.outcome != Outcome::Unknown)
        else {
            return false;
        };
        let start = row.request.at_ns;
        let last_seen = reply.at_ns.max(row.ran.as_ref().map_or(0, |span| span.end));
        self.coverage.saw_owners(start, reply.at_ns)
            && !self.coverage.has_doubt(start, last_seen.saturating_add(DOUBT_NS))
    }

    pub fn followed_count(&self) -> u64 {
        self.retired_followed
            + self.requests.rows().filter(|row| self.is_followed(row)).count() as u64
    }

    /// Of the requests that have ended. 0 if none has.
    pub fn attributed_share(&self) -> f64 {
        self.followed_count() as f64 / self.requests.ended().max(1) as f64
    }
}
