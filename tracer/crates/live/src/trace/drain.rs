//! Moves records from the ring, and changes from the polls, through `resolver`.
//!
//! It polls the ring, and is woken only when that fills fast: a wake-up costs the target.

use super::{
    context::TraceContext,
    forwarding::{ForwardedIdentities, Subscription},
    poller::Batch,
};
use crate::{allocator, probe::Ring, resolve::Resolver};
use skillspy_detect::detector::{Detector, Output};
use skillspy_event::{Location, Nanos};
use skillspy_observation::{Activity, Change, Feedback, Forwarded, Observation, Observed};
use std::{
    sync::{Arc, mpsc::Receiver},
    time::Duration,
};

/// What an access touched must be read before it changes. Else larger batches cost less.
const QUICK_INTERVAL: Duration = Duration::from_millis(5);
const SLOW_INTERVAL: Duration = Duration::from_millis(40);
const DORMANT_AFTER_NS: Nanos = 5_000_000_000;
const RECORDS_PER_BATCH: usize = 4096;
const MAX_WANTED_LINES: usize = 1 << 14;
/// How long a suspect keeps its watchpoint.
const TURN_NS: Nanos = 400_000_000;

/// A parent's trace that is this far behind has failed, and is not waited for.
const PARENT_TIMEOUT_NS: Nanos = 1_000_000_000;

/// Gives the detector its observations, and carries out what comes back.
pub struct Detection {
    detector: Detector,
    context: TraceContext,
    children: Option<Arc<ForwardedIdentities>>,
    parent: Option<Subscription>,
    forwarded: Vec<Forwarded>,
    wants_last_poll: bool,
}

impl Detection {
    pub fn new(
        detector: Detector,
        context: TraceContext,
        children: Option<Arc<ForwardedIdentities>>,
        parent: Option<Arc<ForwardedIdentities>>,
    ) -> Self {
        let parent = parent.map(Subscription::new);
        Self { detector, context, children, parent, forwarded: Vec::new(), wants_last_poll: false }
    }

    fn observe(&mut self, observation: Observation) {
        if let Observed::Stream { activity: Activity::Read { fd: 0, .. }, .. } = observation.what {
            self.await_parent(observation.at_ns);
        }
        #[cfg(feature = "capture")]
        crate::capture::save(&observation);
        let Output { events, feedback } = self.detector.apply(observation);
        feedback.into_iter().for_each(|feedback| self.follow(feedback));
        self.context.send(events);
    }

    fn observe_at(&mut self, at_ns: Nanos, what: Observed) {
        self.observe(Observation::on_main_thread(at_ns, what));
    }

    fn observe_changes(&mut self, (at_ns, changes): (Nanos, Vec<Change>)) {
        changes
            .into_iter()
            .for_each(|change| self.observe_at(at_ns, Observed::StateChange(change)));
    }

    /// A line on stdin can be given its user only once the parent's trace has seen it being written.
    fn await_parent(&mut self, read_ns: Nanos) {
        let Some(parent) = &mut self.parent else { return };
        let timeout_ns = (read_ns + PARENT_TIMEOUT_NS).saturating_sub(self.context.now());
        for forwarded in parent.take_until(read_ns, Duration::from_nanos(timeout_ns)) {
            self.observe_at(read_ns, Observed::Forwarded(forwarded));
        }
    }

    fn publish_to_children(&mut self, complete_ns: Nanos) {
        if let Some(children) = &self.children {
            children.publish(std::mem::take(&mut self.forwarded), complete_ns);
        }
    }

    fn follow(&mut self, feedback: Feedback) {
        let notices = &self.context.notices;
        match feedback {
            Feedback::Watch(plan) => {
                notices.suspects.post(Some(plan.suspects));
                notices.personal_slots.post(plan.personal_slots);
                notices.has_suspect.post(plan.has_prime_suspect);
            }
            Feedback::Poll(poll_request) => {
                notices.poll_request.post(notices.poll_request.read().max(Some(poll_request)))
            }
            Feedback::SourceLines(lines) => self.want_lines(lines),
            Feedback::WindowSampled(at_ns) => notices.sampled_ns.post(at_ns),
            Feedback::LastPoll => self.wants_last_poll = true,
            Feedback::Forwarded(forwarded) => self.forwarded.push(forwarded),
        }
    }

    fn want_lines(&self, lines: Vec<Location>) {
        let mut wanted = self.context.notices.wanted_lines.take();
        wanted.extend(lines.into_iter().take(MAX_WANTED_LINES.saturating_sub(wanted.len())));
        self.context.notices.wanted_lines.post(wanted);
    }

    /// The probes are off, and the ring is empty.
    fn finish(mut self, last_changes: impl Iterator<Item = Batch>) {
        self.observe_at(self.context.now(), Observed::ProbesOff);
        self.publish_to_children(Nanos::MAX);
        if self.wants_last_poll {
            self.context.notices.wants_last_poll.post(true);
            last_changes.for_each(|batch| self.observe_changes(batch));
        }
        self.observe_at(self.context.now(), Observed::End);
        self.context.notices.is_drained.post(true);
    }
}

pub fn run(
    mut ring: Ring,
    mut resolver: Resolver,
    mut detection: Detection,
    changes: &Receiver<Batch>,
    may_doze: bool,
) {
    let context = detection.context.clone();
    let (mut early, mut turn_ends_ns): (Option<Batch>, Nanos) = (None, 0);
    let (mut last_round_ns, mut watched_ns): (Nanos, Nanos) = (0, 0);
    // A timer or a collection wakes any idle Node now and then, and is no reason to stop dozing.
    let mut traffic_ns: Nanos = 0;
    // What state held at attach must be known before any traffic is judged against it.
    if let Ok(first) = changes.try_recv() {
        detection.observe_changes(first);
    }
    loop {
        let (is_last_round, started_ns) = (context.probes_are_off(), context.now());
        let out = &mut |observation: Observation| detection.observe(observation);
        let idle = ring.drain(RECORDS_PER_BATCH, |header, record| {
            resolver.on_resumption(
                context.resumed_ns(),
                header.at_ns.saturating_sub(context.origin_ns()),
                out,
            );
            if record.activity().is_some() {
                traffic_ns = started_ns;
            }
            resolver.on_record(header, record, out);
        });
        if let Some(counters) = idle {
            resolver.on_resumption(context.resumed_ns(), started_ns, out);
            resolver.on_idle(context.now(), counters, out);
        }
        // A change counts only after the traffic that caused it.
        let seen_ns = if idle.is_some() { started_ns } else { resolver.last_ns() };
        early = early.or_else(|| changes.try_recv().ok());
        while let Some(batch) = early.take_if(|(at_ns, _)| *at_ns <= seen_ns) {
            detection.observe_changes(batch);
            early = changes.try_recv().ok();
        }
        detection.want_lines(resolver.take_wanted_lines());
        if is_last_round && idle.is_some() {
            return detection.finish(early.into_iter().chain(changes));
        }
        detection.observe_at(seen_ns, Observed::Tick);
        detection.publish_to_children(seen_ns);

        if resolver.has_seen_workers() {
            context.notices.has_workers.post(true);
        }
        if context.notices.is_watching.read() && context.notices.is_following.read() {
            watched_ns += started_ns - last_round_ns;
        }
        last_round_ns = started_ns;
        if started_ns >= turn_ends_ns {
            turn_ends_ns = started_ns + TURN_NS;
            let watched = context
                .notices
                .watch_targets
                .read()
                .iter()
                .map(|watch_target| watch_target.spot)
                .collect();
            detection.observe_at(
                seen_ns,
                Observed::WatchPeriodEnded { watched, watched_ns: std::mem::take(&mut watched_ns) },
            );
        }
        if idle.is_some() {
            let is_dormant = may_doze && started_ns > traffic_ns + DORMANT_AFTER_NS;
            let is_urgent = !is_dormant
                && (context.notices.is_following.read() || context.notices.has_suspect.read());
            context.notices.is_dormant.post(is_dormant);
            allocator::tidy_this_thread();
            ring.wait(if is_urgent { QUICK_INTERVAL } else { SLOW_INTERVAL });
        }
    }
}
