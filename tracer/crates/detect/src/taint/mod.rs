//! Follows users' data and handles in plaintext, and puts out facts that have none of it. No I/O.
//!
//! `docs/flow.md` explains the method. Each file adds its part to `TaintTracker`.

pub mod accesses;
mod additions;
mod answers;
mod calls;
mod crossings;
mod digests;
pub mod draws;
mod endpoints;
mod handles;
mod leaves;
mod logs;
mod messages;
mod new_entries;
mod provenance;
mod reader_inference;
mod shadow_state;
pub mod suspects;
mod upstream;
mod values;

use crate::wire::{Seen, Traffic};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{
    ANONYMOUS, Nanos, Seq, facts::Fact, fingerprint::Fingerprinter, gaps::Dropped,
};
use skillspy_observation::PollRequest;
use std::{mem::take, sync::Arc};

const TIDY_INTERVAL_NS: Nanos = 250_000_000;

#[derive(Default)]
pub struct TaintTracker {
    origin_unix_ms: u64,
    keep_values: bool,
    /// Fields that carry a session id, though their names do not say so.
    session_names: Vec<String>,

    calls: calls::Calls,
    callers: messages::Callers,
    values: values::Values,
    shadow_state: shadow_state::ShadowState,
    new_entries: new_entries::NewEntries,
    additions: additions::Additions,
    handles: handles::Handles,
    pending_leaks: crossings::PendingLeaks,
    upstream: upstream::Upstream,
    logs: logs::Logs,
    comparisons: answers::Comparisons,
    personal_tools: FxHashSet<Arc<str>>,
    access_histories: FxHashMap<u64, accesses::AccessHistory>,
    pub draws: draws::Draws,
    pub suspects: suspects::Suspects,

    /// Something has happened that the next polls may still see the cause of.
    pub poll_request: Option<PollRequest>,
    /// Traffic has been seen whole since then.
    started_ns: Nanos,
    tidied_ns: Nanos,
    facts: Vec<Fact>,
}

impl TaintTracker {
    pub fn new(origin_unix_ms: u64, keep_values: bool, session_names: Vec<String>) -> Self {
        Self { origin_unix_ms, keep_values, session_names, ..Self::default() }
    }

    /// `owner` gives the request that the main thread works for.
    pub fn on_seen(
        &mut self,
        seen: &Seen,
        owner: impl FnOnce() -> Option<Seq>,
        at_ns: Nanos,
        fingerprinter: &Fingerprinter,
    ) {
        match seen {
            Seen::Called { request, envelope, claims } => {
                self.on_request(request, envelope, claims, at_ns)
            }
            Seen::Answered(answer) => _ = self.on_answer(answer, at_ns),
            Seen::Stray { sent_to, meant_for } => _ = self.on_stray(*sent_to, *meant_for, at_ns),
            Seen::SessionDeleted(session) => self.on_session_end(session, at_ns),
            Seen::Outside(bytes) => self.on_outside_read(bytes),
            Seen::Upstream(Traffic::Arrived { unit, head: Some(head), text, .. }) => {
                let body = text.as_deref().unwrap_or_default();
                // What a login fetches is not yet anyone's.
                let is_named = |seq: &Seq| {
                    self.calls.get(*seq).is_none_or(|call| &*call.party.user != ANONYMOUS)
                };
                let owner = owner().filter(is_named);
                self.on_upstream_call(*unit, head, body, owner, at_ns, fingerprinter);
            }
            Seen::Upstream(Traffic::Responding { unit, head }) => {
                self.on_upstream_head(*unit, head)
            }
            Seen::Upstream(Traffic::Sent { unit: Some(unit), text: Ok(text) }) => {
                self.on_upstream_body(*unit, text)
            }
            Seen::Upstream(Traffic::Ended { unit, .. }) => self.on_upstream_end(*unit),
            _ => {}
        }
    }

    /// Everything up to `now_ns` has been seen. At `Nanos::MAX`, nothing is kept waiting.
    pub fn advance(&mut self, now_ns: Nanos) {
        self.confirm_reads(now_ns.saturating_sub(1_000_000));
        self.read_new_entries(now_ns);
        self.read_logs(now_ns);
        self.judge_upstream(now_ns);
        self.settle_pending_leaks(now_ns);
        if now_ns.saturating_sub(self.tidied_ns) < TIDY_INTERVAL_NS {
            return;
        }
        self.tidied_ns = now_ns;
        self.shadow_state.forget_old(now_ns);
        self.calls.forget_old(now_ns);
        self.additions.report(now_ns, &mut self.facts);
        self.handles.issuers.report(now_ns, &mut self.facts);
        self.facts.extend(self.values.retracted.drain(..).map(|value| Fact::Public { value }));
        let dropped = [
            (Dropped::Values, take(&mut self.values.digests.evicted)),
            (Dropped::ExpiredValues, take(&mut self.values.digests.expired)),
            (Dropped::Handles, take(&mut self.handles.dropped)),
            (Dropped::StateEntries, take(&mut self.shadow_state.dropped)),
            (Dropped::UnplacedCrossings, take(&mut self.pending_leaks.unplaced)),
            (Dropped::Facts, take(&mut self.pending_leaks.dropped)),
            (Dropped::OpenRequests, take(&mut self.calls.dropped)),
            (Dropped::OpenUpstreamCalls, take(&mut self.upstream.dropped)),
        ];
        let dropped = dropped.into_iter().filter(|(_, count)| *count > 0);
        self.facts.extend(dropped.map(|(table, count)| Fact::Dropped { table, count }));
    }

    /// Some traffic between the two times was not seen. In it, anyone may have sent, fetched or been
    /// issued anything, so what follows is judged as after a fresh attach.
    pub fn start_over(&mut self, from_ns: Nanos, to_ns: Nanos) {
        self.advance(from_ns);
        self.read_logs(Nanos::MAX);
        self.values.clear();
        self.handles.forget_strangers();
        self.shadow_state.take_as_initial();
        (self.calls, self.pending_leaks, self.upstream) = Default::default();
        self.started_ns = to_ns;
    }

    pub fn take_facts(&mut self) -> Vec<Fact> {
        take(&mut self.facts)
    }
}
