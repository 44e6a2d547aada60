//! Gives the detector its observations, and passes its feedback on to the other threads.

use super::{
    context::TraceContext,
    forwarding::{ForwardedIdentities, Subscription},
    inbox::LastSent,
    messages::{ControlMessage, Search, StateMessage},
    poller::Batch,
};
use skillspy_detect::detector::{Detector, Output};
use skillspy_event::{Location, Nanos};
use skillspy_observation::{
    Activity, Change, Feedback, Forwarded, Observation, Observed, PollRequest, WatchPlan,
};
use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, mpsc::Receiver},
    time::Duration,
};

/// Further ones are dropped. It is several times what a recording keeps.
const MAX_WANTED_LINES: usize = 1 << 14;
/// A further search is answered at once, as one that found nothing and was not whole.
const MAX_OPEN_SEARCHES: usize = 16;
/// A parent's trace that is this far behind has failed, and is not waited for.
const PARENT_TIMEOUT_NS: Nanos = 1_000_000_000;

/// The detector, as a part of a live trace.
pub struct Detection {
    detector: Detector,
    context: TraceContext,
    children: Option<Arc<ForwardedIdentities>>,
    parent: Option<Subscription>,
    forwarded: Vec<Forwarded>,
    stream_verdicts: Vec<(u64, bool, Nanos)>,
    unsent: Unsent,
    /// The first poll request of a round is sent at once. The rest are merged, and sent at its end.
    has_sent_poll: bool,
    wants_last_poll: bool,
    /// How many searches have been taken on and not answered.
    open_searches: usize,
    /// The ids of those that were not taken on.
    refused_searches: Vec<u64>,
    has_prime_suspect: bool,
    sent_has_prime_suspect: LastSent<bool>,
    sampled_ns: Nanos,
    sent_sampled_ns: LastSent<Nanos>,
}

/// Feedback for the state thread. That thread may be in a long task, and is never waited for.
#[derive(Default)]
struct Unsent {
    plan: Option<WatchPlan>,
    poll: Option<PollRequest>,
    searches: VecDeque<Search>,
    lines: Vec<Location>,
}

impl Detection {
    pub fn new(
        detector: Detector,
        context: TraceContext,
        children: Option<Arc<ForwardedIdentities>>,
        parent: Option<Arc<ForwardedIdentities>>,
    ) -> Self {
        Self {
            detector,
            context,
            children,
            parent: parent.map(Subscription::new),
            forwarded: Vec::new(),
            stream_verdicts: Vec::new(),
            unsent: Unsent::default(),
            has_sent_poll: false,
            wants_last_poll: false,
            open_searches: 0,
            refused_searches: Vec::new(),
            has_prime_suspect: false,
            sent_has_prime_suspect: LastSent::default(),
            sampled_ns: 0,
            sent_sampled_ns: LastSent::default(),
        }
    }

    pub fn observe(&mut self, observation: Observation) {
        if let Observed::Stream { activity: Activity::Read { fd: 0, .. }, .. } = observation.what {
            self.await_parent(observation.at_ns);
        }
        #[cfg(feature = "capture")]
        crate::capture::save(&observation);
        let Output { events, feedback } = self.detector.apply(observation);
        for feedback in feedback {
            self.follow(feedback);
        }
        self.context.send(events);
    }

    pub fn observe_at(&mut self, at_ns: Nanos, what: Observed) {
        self.observe(Observation::on_main_thread(at_ns, what));
    }

    pub fn observe_changes(&mut self, (at_ns, changes): Batch) {
        for change in changes {
            self.open_searches -= usize::from(matches!(change, Change::Searched { .. }));
            self.observe_at(at_ns, Observed::StateChange(change));
        }
    }

    /// The fields of each `Feedback::Stream` since the last call.
    pub fn take_stream_verdicts(&mut self) -> Vec<(u64, bool, Nanos)> {
        mem::take(&mut self.stream_verdicts)
    }

    pub fn has_prime_suspect(&self) -> bool {
        self.has_prime_suspect
    }

    /// Whether the trace of a child process may be waiting for this one's progress.
    pub fn has_traced_children(&self) -> bool {
        self.children.as_ref().is_some_and(|children| children.has_subscribers())
    }

    /// A line on stdin can be given its user only once the parent's trace has seen it being written.
    fn await_parent(&mut self, read_ns: Nanos) {
        let Some(parent) = &mut self.parent else { return };
        let timeout_ns = (read_ns + PARENT_TIMEOUT_NS).saturating_sub(self.context.now());
        for forwarded in parent.take_until(read_ns, Duration::from_nanos(timeout_ns)) {
            self.observe_at(read_ns, Observed::Forwarded(forwarded));
        }
    }

    pub fn publish_to_children(&mut self, complete_ns: Nanos) {
        if let Some(children) = &self.children {
            children.publish(mem::take(&mut self.forwarded), complete_ns);
        }
    }

    fn follow(&mut self, feedback: Feedback) {
        match feedback {
            Feedback::Watch(plan) => {
                self.has_prime_suspect = plan.has_prime_suspect;
                self.unsent.plan = Some(plan);
            }
            Feedback::Poll(request) => {
                self.unsent.poll = self.unsent.poll.max(Some(request));
                if !mem::replace(&mut self.has_sent_poll, true) {
                    self.offer_poll();
                }
            }
            Feedback::SourceLines(lines) => self.want_lines(lines),
            Feedback::WindowSampled(at_ns) => {
                self.sampled_ns = at_ns;
                self.update_control();
            }
            Feedback::Search { id, .. } if self.open_searches == MAX_OPEN_SEARCHES => {
                self.refused_searches.push(id)
            }
            Feedback::Search { id, values } => {
                self.open_searches += 1;
                self.unsent.searches.push_back(Search { id, values });
                self.offer_searches();
            }
            Feedback::Stream { stream, is_wanted, at_ns } => {
                self.stream_verdicts.push((stream, is_wanted, at_ns))
            }
            Feedback::LastPoll => self.wants_last_poll = true,
            Feedback::Forwarded(forwarded) => self.forwarded.push(forwarded),
        }
    }

    pub fn want_lines(&mut self, lines: Vec<Location>) {
        let room = MAX_WANTED_LINES.saturating_sub(self.unsent.lines.len());
        self.unsent.lines.extend(lines.into_iter().take(room));
    }

    /// Sends the feedback of this round. What finds an inbox full is kept for the next.
    pub fn end_round(&mut self) {
        for id in mem::take(&mut self.refused_searches) {
            let refusal = Change::Searched { id, holders: Vec::new(), is_whole: false };
            self.observe_at(self.context.now(), Observed::StateChange(refusal));
        }
        self.update_control();
        self.offer_searches();
        self.offer_poll();
        self.has_sent_poll = false;
        let state = &self.context.mail.state;
        if let Some(plan) = self.unsent.plan.take()
            && let Err(StateMessage::Watch(plan)) = state.offer(StateMessage::Watch(plan))
        {
            self.unsent.plan = Some(plan);
        }
        if !self.unsent.lines.is_empty()
            && let Err(StateMessage::SourceLines(lines)) =
                state.offer(StateMessage::SourceLines(mem::take(&mut self.unsent.lines)))
        {
            self.unsent.lines = lines;
        }
    }

    fn offer_poll(&mut self) {
        if let Some(request) = self.unsent.poll
            && self.context.mail.state.offer(StateMessage::Poll(request)).is_ok()
        {
            self.unsent.poll = None;
        }
    }

    fn offer_searches(&mut self) {
        while let Some(search) = self.unsent.searches.pop_front() {
            if let Err(StateMessage::Search(search)) =
                self.context.mail.state.offer(StateMessage::Search(search))
            {
                return self.unsent.searches.push_front(search);
            }
        }
    }

    fn update_control(&mut self) {
        let control = &self.context.mail.control;
        self.sent_sampled_ns.update(&self.sampled_ns, control, ControlMessage::WindowSampled);
        self.sent_has_prime_suspect.update(
            &self.has_prime_suspect,
            control,
            ControlMessage::HasPrimeSuspect,
        );
    }

    /// Call it once the probes are off and the ring is empty. `held_back` comes before `changes`.
    pub fn finish(mut self, held_back: Option<Batch>, changes: Receiver<Batch>) {
        self.observe_at(self.context.now(), Observed::ProbesOff);
        self.publish_to_children(Nanos::MAX);
        self.end_round();
        if self.wants_last_poll || self.open_searches > 0 {
            // The state thread may be blocked on this queue, and must get out to read its inbox.
            let queued: Vec<Batch> = held_back.into_iter().chain(changes.try_iter()).collect();
            for search in self.unsent.searches.drain(..) {
                self.context.mail.state.send(StateMessage::Search(search));
            }
            self.context.mail.state.send(StateMessage::LastPoll);
            for batch in queued.into_iter().chain(&changes) {
                self.observe_changes(batch);
            }
        }
        drop(changes);
        self.observe_at(self.context.now(), Observed::End);
        self.context.mail.state.send(StateMessage::Drained(self.unsent.lines));
    }
}
