//! Taint tracking by value matching: follows users' data and handles in plaintext, and puts out facts
//! that contain neither. `docs/flow.md` explains the method.
//!
//! Each module is a part that owns its tables, and its methods take whatever else they read or change.
//! `TaintTracker` only passes each input to the parts in the right order.
//!
//! The debug log says why a candidate was not reported. It holds ids and counts, and never a value, a
//! key or a user's name.

mod accesses;
mod additions;
mod answers;
mod calls;
mod crossings;
mod digests;
mod draws;
mod handles;
mod heap_search;
mod leaves;
mod lineage;
mod logs;
mod messages;
mod new_entries;
mod provenance;
mod reader_inference;
mod sampling;
mod shadow_state;
mod suspects;
mod upstream;
mod values;
mod waits;

pub use accesses::Access;
pub use draws::Draw;

use crate::{
    detector::Settings,
    wire::{Answer, Seen, Traffic, http::Head, users::Envelope},
};
use accesses::Accesses;
use additions::Additions;
use answers::{PersonalTools, RefusalPhrases};
use calls::Calls;
use crossings::PendingLeaks;
use handles::Handles;
use leaves::Leaf;
use lineage::Lineage;
use logs::Logs;
use messages::{Arguments, KnownCallers};
use new_entries::{EntryValues, NewEntries, Pools};
use provenance::Evidence;
use shadow_state::ShadowState;
use skillspy_event::{
    Nanos, Request, Seq,
    calls::UpstreamTiming,
    facts::{Class, Fact, RequestRef, Sink},
    fingerprint::Fingerprinter,
    gaps::Dropped,
};
use skillspy_observation::{
    Change, Feedback, Form, Log, PollRequest, Suspicion, Via, WatchPlan, identity::Claims,
    json::Json,
};
use std::sync::Arc;
use suspects::Suspects;
use tracing::debug;
use upstream::{Outgoing, Upstream};
use values::Values;
use waits::MILLISECOND;

/// Tidying reads whole tables, so it is not done on every tick.
const TIDY_INTERVAL_NS: Nanos = 250 * MILLISECOND;

/// Turns traffic, changes of state and accesses into facts.
#[derive(Default)]
pub struct TaintTracker {
    // What is known.
    calls: Calls,
    callers: KnownCallers,
    values: Values,
    state: ShadowState,
    handles: Handles,
    accesses: Accesses,
    suspects: Suspects,
    lineage: Lineage,
    refusal_phrases: RefusalPhrases,

    // What waits for more evidence.
    new_entries: NewEntries,
    pending_leaks: PendingLeaks,
    upstream: Upstream,
    logs: Logs,

    // What is tallied.
    additions: Additions,
    pools: Pools,
    personal_tools: PersonalTools,

    tidied_ns: Nanos,
    facts: Vec<Fact>,
}

pub fn reads_as_refusal(result: &str) -> bool {
    answers::is_refusal(result, &leaves::leaves(result))
}

impl TaintTracker {
    pub fn new(settings: &Settings) -> Self {
        Self {
            handles: Handles::new(
                settings.origin_unix_ms,
                settings.keep_values,
                settings.session_names.clone(),
            ),
            pending_leaks: PendingLeaks::new(settings.keep_values),
            lineage: Lineage::new(settings.tenant_from.clone()),
            refusal_phrases: RefusalPhrases::new(&settings.refusal_phrases),
            ..Self::default()
        }
    }

    /// `context` gives the request that the main thread works for.
    pub fn on_seen(
        &mut self,
        seen: &Seen,
        context: impl FnOnce() -> Option<Seq>,
        at_ns: Nanos,
        fingerprinter: &Fingerprinter,
    ) {
        match seen {
            Seen::Called { request, envelope, claims } => {
                self.on_request(request, envelope, claims, at_ns, fingerprinter)
            }
            Seen::Answered(answer) => self.on_answer(answer, at_ns),
            Seen::Input { request, payload } => self.on_input(*request, *payload, at_ns),
            Seen::Output { request, payload } => self.on_output(*request, *payload, at_ns),
            Seen::Stray { sent_to, meant_for } => {
                self.facts.extend(messages::stray_reply(*sent_to, *meant_for, at_ns, &self.calls))
            }
            Seen::SessionDeleted(session) => {
                self.handles.end_session(session, at_ns, &mut self.facts)
            }
            Seen::Outside(bytes) => self.values.note_stored_outside(bytes),
            Seen::Upstream(traffic) => {
                let context = context();
                if let Traffic::Arrived { head: Some(head), text, .. } = traffic {
                    let body = text.as_deref().unwrap_or_default();
                    self.on_upstream_call(head, body, context, at_ns, fingerprinter);
                }
                self.lineage.on_http(traffic, context, at_ns, &mut self.values, &self.calls);
            }
            Seen::Database(call) => {
                self.handles.on_database_call(call);
                self.lineage.on_database_call(call, &mut self.values, &self.calls)
            }
            _ => {}
        }
    }

    /// The users whose own data, other than their name, is in this message.
    pub fn owners_in(&mut self, payload: Json) -> Vec<Arc<str>> {
        let found = self.values.find_texts(&Leaf::joined(&leaves::leaves(payload.source())));
        let values = found.iter().filter_map(|text| self.values.get(text));
        let own = values.filter(|value| value.is_own_data() && !value.is_user_name());
        own.map(|value| value.owner().clone()).collect()
    }

    pub fn on_log(&mut self, log: Log, bytes: &[u8], at_ns: Nanos) {
        self.logs.add(log, bytes, at_ns);
        // No line is due at time 0, so this reads only those that have no room to wait.
        self.read_logs(0);
    }

    /// The server has written to a file that is no log.
    pub fn on_file_write(&mut self, at_ns: Nanos) {
        self.lineage.on_file_write(at_ns);
    }

    /// Says whether a database connection holds back calls that have ended.
    pub fn note_held_calls(&mut self, are_calls_held: bool, now_ns: Nanos) {
        let Self { lineage, calls, values, state, handles, .. } = self;
        lineage.wait_for_calls(are_calls_held, now_ns, Evidence { calls, values, state, handles });
    }

    pub fn on_draw(&mut self, draw: Draw) {
        self.handles.on_draw(draw);
    }

    pub fn on_access(&mut self, access: Access) {
        for access in self.accesses.confirm(access) {
            self.record_access(access);
        }
    }

    /// Some accesses were missed, so the last write that was seen may not have been the last.
    pub fn forget_accesses(&mut self) {
        self.accesses.forget();
    }

    pub fn on_change(&mut self, change: Change) {
        if let Some(gain) = self.apply_change(change) {
            self.new_entries.add(gain);
        }
    }

    /// Traffic that was not seen may have caused this change, so it only helps to place what crossed.
    pub fn on_change_after_traffic(&mut self, change: Change) {
        self.apply_change(change);
    }

    /// Everything up to `now_ns` has been seen. At `Nanos::MAX`, nothing is kept waiting.
    pub fn advance(&mut self, now_ns: Nanos) {
        self.confirm_reads(now_ns.saturating_sub(accesses::CONFIRM_READ_AFTER_NS));
        self.read_new_entries(now_ns);
        self.read_logs(now_ns);
        self.judge_upstream_calls(now_ns);
        self.follow_lineage(now_ns, now_ns == Nanos::MAX);
        self.settle_pending_leaks(now_ns);
        if now_ns.saturating_sub(self.tidied_ns) >= TIDY_INTERVAL_NS {
            self.tidy(now_ns);
        }
    }

    /// Some traffic between the two times was not seen. In it, anyone may have sent, fetched or been
    /// issued anything, so what follows is judged as after a fresh attach.
    pub fn start_over(&mut self, from_ns: Nanos, to_ns: Nanos) {
        debug!(from_ns, to_ns, "traffic was missed, so all values and requests are forgotten");
        self.advance(from_ns);
        self.read_logs(Nanos::MAX);
        self.lineage.start_over(&mut self.values, &self.calls);
        self.values.clear();
        self.handles.doubt_client_chosen();
        self.state.start_over(to_ns);
        self.pending_leaks.start_over();
        self.calls = Calls::default();
        self.upstream = Upstream::default();
    }

    /// The places in `watched` have been watched for `watched_ns`. Says what to watch next.
    pub fn plan_watches(&mut self, watched: &[u64], watched_ns: Nanos, now_ns: Nanos) -> WatchPlan {
        self.suspects.end_watch_period(watched, watched_ns);
        self.suspects.plan(now_ns)
    }

    /// No more traffic follows. Returns whether something has crossed that has no place yet.
    pub fn on_traffic_ended(&mut self, at_ns: Nanos) -> bool {
        self.follow_lineage(at_ns, true);
        self.pending_leaks.has_unplaced()
    }

    pub fn take_poll_request(&mut self) -> Option<PollRequest> {
        self.pending_leaks.take_poll_request()
    }

    pub fn take_facts(&mut self) -> Vec<Fact> {
        let mut facts = self.lineage.take_facts();
        facts.append(&mut self.facts);
        facts.extend(self.pending_leaks.take_sampled_out());
        facts
    }

    pub fn take_search_requests(&mut self) -> Vec<Feedback> {
        self.pending_leaks.take_search_requests()
    }

    pub fn take_timings(&mut self) -> Vec<UpstreamTiming> {
        self.lineage.take_timings()
    }

    fn on_request(
        &mut self,
        request: &Request,
        envelope: &Envelope,
        claims: &Claims,
        at_ns: Nanos,
        fingerprinter: &Fingerprinter,
    ) {
        let is_named = self.callers.is_named(request);
        let start = messages::start_of(request, is_named);
        if is_named {
            messages::learn_claims(request, claims, &start, &mut self.values);
            self.lineage.on_request(&start, envelope, fingerprinter);
        }
        let arguments = Arguments::of(envelope);
        let fields = arguments.with_other_fields(envelope);
        let presented = self.handles.present(fields, &start, &self.values, &self.state);
        if is_named {
            arguments.learn_values(&presented, &start, &mut self.values, &mut self.lineage);
        }
        let call = arguments.to_call(request, envelope, start, presented);
        self.pending_leaks.check_id_collision(&call, at_ns, &self.calls);
        self.calls.add(call, at_ns);
    }

    fn on_answer(&mut self, answer: &Answer, at_ns: Nanos) {
        self.confirm_reads(at_ns);
        let Some(call) = self.calls.end(answer.request, at_ns) else {
            debug!(request = answer.request, "a reply is not read: its request is forgotten");
            return;
        };
        let source = answer.payload.map(Json::source).unwrap_or_default();
        let reply = leaves::leaves(source);
        messages::note_answer(call, answer, source, &reply);
        call.accepted &= call.is_protocol || !self.refusal_phrases.are_in(&reply);
        self.facts.extend(self.accesses.on_answer(call, &reply));
        self.facts.extend(self.personal_tools.compare(call, &reply));

        let reader = call.start.at(at_ns, None);
        let candidates = handles::candidates_in(answer.headers, &reply);
        for candidate in candidates.ids.iter().filter(|_| call.is_named()) {
            // An id from upstream is no handle of this server's.
            if let Some(privacy) = self.lineage.privacy_of(candidate.text)
                && let Some(value) = self.values.add(candidate.text, Class::Result, &reader)
            {
                value.fetched = Some(privacy);
            }
        }
        if call.accepted {
            self.lineage.on_accepted(call);
        }
        let renews = self.handles.issue(
            &candidates,
            call,
            &reader,
            &self.values,
            &self.state,
            &mut self.facts,
        );
        self.handles.note_uses(call, &reader, renews, &mut self.facts);
        if !call.is_named() {
            debug!(request = answer.request, "a reply is not searched: its request names no user");
            return;
        }

        let is_protocol = call.is_protocol;
        self.search_output(&reader, &reply, is_protocol);
    }

    fn search_output(&mut self, reader: &RequestRef, reply: &[Leaf], is_protocol: bool) {
        let found = self.values.find_texts(&Leaf::joined(reply));
        let Self { pending_leaks, lineage, values, calls, state, handles, facts, .. } = self;
        let evidence = Evidence { calls, values, state, handles };
        if lineage.on_output(reader, reply, &found, evidence) {
            pending_leaks.expect_lead(reader);
        }
        let is_explained = |text: &Arc<str>| {
            let value = values.get(text).filter(|value| value.is_foreign_to(&reader.user));
            value.is_some_and(|value| lineage.explains(value, reader, evidence))
        };
        let (explained, others): (Vec<_>, Vec<_>) = found.iter().cloned().partition(is_explained);
        if !pending_leaks.notice(reader, Sink::Reply, &others, true, values, calls)
            && explained.is_empty()
        {
            facts.extend(pending_leaks.notice_stale_read(reader, reply, calls, lineage));
        }
        messages::learn_results(reply, &found, reader, is_protocol, values, lineage);
    }

    fn follow_lineage(&mut self, now_ns: Nanos, is_last: bool) {
        let Self { pending_leaks, lineage, values, calls, state, .. } = self;
        lineage.advance(now_ns, is_last, values, calls);
        for lead in lineage.take_leads() {
            pending_leaks.follow_lead(lead, now_ns, values, calls);
        }
        if now_ns != Nanos::MAX {
            let wait_ns = if is_last { 0 } else { waits::BEFORE_SEARCH_NS };
            pending_leaks.search_heap(now_ns.saturating_sub(wait_ns), state);
        }
    }

    fn on_input(&mut self, request: Seq, payload: Json, at_ns: Nanos) {
        if let Some(call) = self.calls.get(request).filter(|call| call.is_named()) {
            Arguments::in_message(payload).learn_values(
                &[],
                &call.start.at(at_ns, None),
                &mut self.values,
                &mut self.lineage,
            );
        }
    }

    fn on_output(&mut self, request: Seq, payload: Json, at_ns: Nanos) {
        if let Some(call) = self.calls.get(request).filter(|call| call.is_named()) {
            let reader = call.start.at(at_ns, None);
            self.search_output(&reader, &leaves::leaves(payload.source()), false);
        }
    }

    fn on_upstream_call(
        &mut self,
        head: &Head,
        body: &str,
        context: Option<Seq>,
        at_ns: Nanos,
        fingerprinter: &Fingerprinter,
    ) {
        let Self { pending_leaks, values, calls, .. } = self;
        let outgoing = Outgoing::read(head, body, context, at_ns, values, calls, fingerprinter);
        if let Some((reader, sent)) = outgoing.sent_to_own_account() {
            pending_leaks.notice(reader, Sink::Upstream, sent, true, values, calls);
        }
        self.handles.test_boundary(head, outgoing.caller(), at_ns, &self.calls);
        if self.upstream.is_backlog_full() {
            self.judge_upstream_calls(Nanos::MAX);
        }
        self.upstream.judge_later(outgoing);
    }

    fn judge_upstream_calls(&mut self, now_ns: Nanos) {
        let Self { upstream, pending_leaks, values, calls, facts, .. } = self;
        while let Some((call, secret)) = upstream.judge_next(now_ns, calls, values) {
            if let (Some(reader), Some(secret)) = (&call.by, secret) {
                let is_sure = call.data_agrees;
                pending_leaks.notice(reader, Sink::Upstream, &[secret], is_sure, values, calls);
            }
            facts.push(Fact::Upstream(Box::new(call)));
        }
    }

    fn confirm_reads(&mut self, before_ns: Nanos) {
        for read in self.accesses.confirm_reads(before_ns) {
            self.record_access(read);
        }
    }

    fn record_access(&mut self, access: Access) {
        let Self { accesses, suspects, new_entries, calls, values, state, facts, .. } = self;
        let Some(place) = suspects.place(access.place) else {
            debug!(place = access.place, "an access is ignored: its place is no suspect");
            return;
        };
        if access.via == Via::Word && shadow_state::is_buffer(&place) {
            return;
        }
        if let Some((entry, gone_ns)) = access.unpolled_entry(&place, state)
            && let Some(gain) = state.add(entry, Some(gone_ns))
        {
            new_entries.add(gain);
        }
        if let Some(access) = accesses.attribute(access, place, calls, values, suspects) {
            facts.extend(accesses.record(access, calls, state));
        }
    }

    fn apply_change(&mut self, change: Change) -> Option<shadow_state::Gain> {
        match change {
            Change::Came(entry) => {
                if entry.form == Form::Source {
                    self.lineage.learn_literals(&entry.text);
                }
                return self.state.add(entry, None);
            }
            Change::Went { id, at_ns } => self.state.remove(id, at_ns),
            Change::Unread => self.state.note_unread(),
            Change::Surveyed { has_found_all } => self.pending_leaks.on_survey(has_found_all),
            Change::Searched { id, holders, is_whole } => {
                self.pending_leaks.on_searched(id, is_whole && holders.is_empty());
                holders.into_iter().for_each(|entry| self.state.add_found(entry));
            }
            Change::Moved => self.handles.doubt_client_chosen(),
            Change::Assignable(place) => {
                self.suspects.raise(&place, Suspicion::Changes, Nanos::MAX)
            }
        }
        None
    }

    fn read_new_entries(&mut self, now_ns: Nanos) {
        let Self { state, values, calls, handles, facts, .. } = self;
        while let Some(number) = self.new_entries.next_due(now_ns) {
            let Some(entry) = state.gained(number) else { continue };
            let found = EntryValues::of(entry, values);
            handles.link_to_state(entry, &found, calls, state, facts);
            if entry.form == Form::Keyed || !shadow_state::is_buffer(&entry.place) {
                self.suspects.weigh(entry, &found);
            }
            facts.extend(self.pools.add(entry, &found, handles, calls));
            self.additions.add(entry, &found, calls);
            values.note_in_state(&entry.key, &entry.text);
        }
    }

    fn read_logs(&mut self, now_ns: Nanos) {
        while let Some(line) = self.logs.next_due(now_ns) {
            self.handles.find_in_log(&line, &mut self.facts);
            self.logs.find_credentials(&line, &self.values, &self.calls, &mut self.facts);
        }
    }

    fn settle_pending_leaks(&mut self, now_ns: Nanos) {
        let Self { pending_leaks, calls, values, state, handles, suspects, lineage, facts, .. } =
            self;
        while let Some(mut leak) = pending_leaks.next_due(now_ns, values) {
            let evidence = Evidence { calls, values, state, handles };
            leak.drop_explained(lineage, evidence);
            let is_cut_short = now_ns == Nanos::MAX;
            if let Some(settled) =
                pending_leaks.settle(leak, is_cut_short, evidence, lineage, suspects)
            {
                facts.extend(settled.report(values));
            }
        }
    }

    fn tidy(&mut self, now_ns: Nanos) {
        self.tidied_ns = now_ns;
        self.state.forget_old(now_ns);
        self.calls.forget_old(now_ns);
        self.additions.report(now_ns, &mut self.facts);
        self.handles.report_issuers(now_ns, &mut self.facts);
        self.facts.extend(self.values.take_retracted().map(|value| Fact::Public { value }));
        let dropped = [
            (Dropped::Values, self.values.take_evicted()),
            (Dropped::ExpiredValues, self.values.take_expired()),
            (Dropped::Handles, self.handles.take_dropped()),
            (Dropped::StateEntries, self.state.take_dropped()),
            (Dropped::UnplacedCrossings, self.pending_leaks.take_unplaced(now_ns)),
            (Dropped::Facts, self.pending_leaks.take_dropped()),
            (Dropped::OpenRequests, self.calls.take_dropped()),
        ];
        for (table, count) in dropped.into_iter().chain(self.lineage.take_dropped()) {
            if count > 0 {
                debug!(?table, count, "a table has dropped entries");
                self.facts.push(Fact::Dropped { table, count });
            }
        }
    }
}
