//! The one step of detection: an observation goes in, and events and feedback come out.

use crate::{
    attribution::Attributor,
    queue_times::QueueTimes,
    taint::{Access, Draw, TaintTracker},
    wire::{
        BulkStreams, Seen, UnknownReceivers, Wire,
        users::{Source, Users},
    },
};
use skillspy_abi::owner;
use skillspy_event::{Event, Nanos, fingerprint::Fingerprinter, redact::looks_generated};
use skillspy_observation::{
    Activity, Change, Feedback, Form, Log, Observation, Observed, Thread, Token,
};
use std::collections::BTreeSet;

/// What detection needs to know before its first observation.
#[derive(Clone, Default)]
pub struct Settings {
    /// The wall clock at time 0, for ids that are made from it.
    pub origin_unix_ms: u64,
    pub user_from: Vec<Source>,
    pub tenant_from: Vec<Source>,
    /// Further phrases by which a reply refuses a call.
    pub refusal_phrases: Vec<String>,
    /// Fields that carry a session id, though their names do not say so.
    pub session_names: Vec<String>,
    /// Facts show users' values in plaintext.
    pub keep_values: bool,
    /// Child processes are traced too, and need the users of the requests that are passed on to them.
    pub has_children: bool,
}

/// The results of a batch of observations.
#[derive(Default)]
pub struct Output {
    pub events: Vec<Event>,
    pub feedback: Vec<Feedback>,
}

/// All the state of detection for one traced thread.
pub struct Detector {
    wire: Wire,
    attributor: Attributor,
    taint: TaintTracker,
    receivers: UnknownReceivers,
    queue_times: QueueTimes,
    bulk_streams: BulkStreams,
    /// Whether the latest bytes of a stream were in a protocol that is read.
    was_claimed: bool,
    fingerprinter: Fingerprinter,
    reported_gaps: BTreeSet<&'static str>,
    are_probes_off: bool,
    feedback: Vec<Feedback>,
}

/// Most clients number their requests or give them UUIDs, but some use a session's token as the id.
fn may_be_secret(id: &str) -> bool {
    let is_uuid = id.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    looks_generated(id) && !is_uuid && id.parse::<f64>().is_err()
}

impl Detector {
    pub fn new(settings: Settings, fingerprinter: Fingerprinter) -> Self {
        let taint = TaintTracker::new(&settings);
        let mut wire = Wire::new(Users::new(settings.user_from, fingerprinter.clone()));
        if settings.has_children {
            wire.report_forwarding();
        }
        Self {
            wire,
            attributor: Attributor::default(),
            taint,
            receivers: UnknownReceivers::default(),
            queue_times: QueueTimes::default(),
            bulk_streams: BulkStreams::default(),
            was_claimed: false,
            fingerprinter,
            reported_gaps: BTreeSet::new(),
            are_probes_off: false,
            feedback: Vec::new(),
        }
    }

    /// Output is gathered until an observation that ends a batch: a tick, or one that asks a question.
    pub fn apply(&mut self, Observation { thread, at_ns, what }: Observation) -> Output {
        let ends_batch = matches!(
            what,
            Observed::Tick
                | Observed::WatchPeriodEnded { .. }
                | Observed::ProbesOff
                | Observed::End
        );
        match what {
            Observed::Stream { token, activity, log } => {
                self.on_stream(activity, token, log, at_ns)
            }
            // The stream has turned out to matter, and the rest of this message is lost.
            Observed::RestDropped if self.was_claimed => self.on_gap(at_ns, at_ns, 1, 0),
            Observed::RestDropped => {}
            Observed::Queued(queued_ns) => self.queue_times.add(at_ns, queued_ns),
            Observed::LogWrite { log, bytes } => self.taint.on_log(log, bytes, at_ns),
            Observed::FileWrite => self.taint.on_file_write(at_ns),
            Observed::Forwarded(forwarded) => self.wire.on_forwarded(forwarded),
            Observed::WindowOpened => self.attributor.start_window(),
            Observed::ContextSwitch { token, cpu_ns, is_late } => {
                self.attributor.on_switch(token, at_ns, cpu_ns, is_late)
            }
            Observed::JsonParse { token, parent, length, start } => {
                self.attributor.on_parse(token, parent, length, &start)
            }
            Observed::Draw { token, stack, number } => {
                // Each trace of the process hears of another thread's call, which must be counted once.
                if thread == Thread::Main {
                    self.attributor.add_moment(Event::Random, token, at_ns, stack, 0);
                }
                if let Some(number) = number {
                    self.taint.on_draw(Draw { number, stack, at_ns });
                }
            }
            Observed::Sample { token, stack, skipped } => {
                let kind = if thread == Thread::Main { Event::Sample } else { Event::WorkerSample };
                self.attributor.add_moment(kind, token, at_ns, stack, skipped);
            }
            Observed::Access(skillspy_observation::Access {
                token,
                place,
                via,
                is_write,
                stack,
                key,
                content,
            }) => {
                let request = self.attributor.request_of(token);
                self.taint.on_access(Access {
                    place,
                    via,
                    is_write,
                    request,
                    at_ns,
                    stack,
                    key,
                    content,
                });
            }
            Observed::AccessesMissed => self.taint.forget_accesses(),
            Observed::StateChange(change) => self.on_state_change(change),
            Observed::Event(event) => self.attributor.push(event),
            Observed::Gap { from_ns, wire, other } => self.on_gap(from_ns, at_ns, wire, other),
            Observed::Tick => {
                self.on_wire(None, owner::NOBODY, None, at_ns);
                self.taint.advance(at_ns)
            }
            Observed::WatchPeriodEnded { watched, watched_ns } => {
                let plan = self.taint.plan_watches(&watched, watched_ns, at_ns);
                self.feedback.push(Feedback::Watch(plan));
            }
            Observed::ProbesOff => {
                // No more replies come, so nothing is held back for them.
                self.on_wire(None, owner::NOBODY, None, Nanos::MAX);
                self.are_probes_off = true;
                if self.taint.on_traffic_ended(at_ns) {
                    self.feedback.push(Feedback::LastPoll);
                }
            }
            Observed::End => self.taint.advance(Nanos::MAX),
        }
        if ends_batch { self.take_output() } else { Output::default() }
    }

    fn on_stream(&mut self, activity: Activity, token: Token, log: Option<Log>, at_ns: Nanos) {
        self.on_wire(Some(activity), token, log, at_ns);
    }

    /// With no activity, only time has passed.
    fn on_wire(
        &mut self,
        activity: Option<Activity>,
        token: Token,
        log: Option<Log>,
        at_ns: Nanos,
    ) {
        let Self { wire, attributor, taint, fingerprinter, reported_gaps, feedback, .. } = self;
        let context = attributor.request_of(token);
        let out = &mut |seen: Seen| {
            taint.on_seen(&seen, || attributor.request_of(token), at_ns, fingerprinter);
            let gap = match &seen {
                Seen::Unaddressed(sent) => self.receivers.gap(sent, &taint.owners_in(sent.payload)),
                _ => seen.gap(),
            };
            if let Some((code, text)) = gap
                && reported_gaps.insert(text)
            {
                attributor.push(Event::blind_spot(code, text));
            }
            match (seen, log) {
                (Seen::Printed(bytes), Some(log)) => taint.on_log(log, bytes, at_ns),
                (Seen::Forwarded(forwarded), _) => feedback.push(Feedback::Forwarded(forwarded)),
                (seen, _) => attributor.on_seen(seen, token, at_ns),
            }
        };
        match activity {
            Some(activity) => {
                self.was_claimed = wire.observe(activity, at_ns, context, out);
                feedback.extend(self.bulk_streams.observe(activity, self.was_claimed, at_ns));
            }
            None => wire.advance(at_ns, out),
        }
        self.taint.note_held_calls(self.wire.holds_calls(), at_ns);
    }

    fn on_state_change(&mut self, change: Change) {
        if self.are_probes_off {
            return self.taint.on_change_after_traffic(change);
        }
        if let Change::Came(state_entry) = &change
            && state_entry.form == Form::Source
        {
            self.wire.learn_routes(&state_entry.text);
        }
        self.taint.on_change(change);
    }

    fn on_gap(&mut self, from_ns: Nanos, at_ns: Nanos, wire: u64, other: u64) {
        self.attributor.push(Event::Gap { from_ns, at_ns, wire, other });
        self.attributor.on_gap();
        self.taint.forget_accesses();
        // With no dropped records at all, the trace was paused.
        let has_missed_traffic = wire > 0 || other == 0;
        if has_missed_traffic {
            self.taint.start_over(from_ns, at_ns);
            self.on_stream(Activity::Gap, owner::NOBODY, None, at_ns);
        }
    }

    fn take_output(&mut self) -> Output {
        let mut lines = Vec::new();
        for mut fact in self.taint.take_facts() {
            let in_source = fact.places_mut().into_iter().filter(|place| !place.file.is_empty());
            lines.extend(in_source.map(|place| place.location()));
            self.attributor.push(Event::Fact(fact));
        }
        for timing in self.taint.take_timings() {
            self.attributor.push(Event::Call(timing));
        }
        let mut events = self.attributor.take_events();
        for event in &mut events {
            self.queue_times.fill_in(event);
            if let Event::Request(request) = event
                && may_be_secret(&request.rpc_id)
            {
                request.rpc_id = self.fingerprinter.label("id", &request.rpc_id).to_string();
            }
        }
        let mut feedback = self.taint.take_search_requests();
        feedback.append(&mut self.feedback);
        if !lines.is_empty() {
            feedback.push(Feedback::SourceLines(lines));
        }
        feedback.extend(self.taint.take_poll_request().map(Feedback::Poll));
        feedback.push(Feedback::WindowSampled(self.attributor.window_sampled_ns()));
        Output { events, feedback }
    }
}
