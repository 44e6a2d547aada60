//! The survey thread's quick work: polls what the state holds, and finds the suspects' addresses.

use super::context::TraceContext;
use skillspy_abi::{MAX_HITS_PER_TARGET, WATCHED_MAPS, WATCHPOINTS, WatchTarget};
use skillspy_event::Nanos;
use skillspy_heap::{
    clock::thread_cpu_ns,
    state::{
        StateReader,
        contents::{Contents, Lane},
    },
};
use skillspy_observation::{Change, PollRequest, Suspicion};
use std::{
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    thread,
    time::Duration,
};

const MILLISECOND: Nanos = 1_000_000;
const MIN_PAUSE_NS: Nanos = 2 * MILLISECOND;
const MAX_PAUSE_NS: Nanos = 10 * MILLISECOND;
const MAX_STEP_NS: Nanos = 10 * MILLISECOND;
const UNLIKELY_STEP_NS: Nanos = MILLISECOND;
/// The pause after a step is this many times as long as the step.
const REST_FACTOR: u64 = 3;
const AIM_INTERVAL_NS: Nanos = 25 * MILLISECOND;
const HURRY_INTERVAL_NS: Nanos = 100 * MILLISECOND;
/// Between windows, and between looks at everything.
const SLOW_INTERVAL_NS: Nanos = 2000 * MILLISECOND;
/// A target that has not run for this long has changed nothing. Its clock moves in ticks.
const IDLE_NS: Nanos = 100 * MILLISECOND;
const FEW_HITS: u64 = 50;
const MAX_CONSIDERED: usize = 64;
const MAX_QUEUED_BATCHES: usize = 64;

/// What one step saw, and when it ended.
pub type Batch = (Nanos, Vec<Change>);

pub struct StatePoller {
    contents: Contents,
    /// `None` with no probes, when what state holds is of no use.
    changes: Option<SyncSender<Batch>>,
    watched: Vec<(u64, Suspicion)>,

    aimed_ns: Nanos,
    hurried_ns: Nanos,
    next_sweep_ns: Nanos,
    /// The target's CPU clock, and when it was last seen to move.
    activity: (Option<u64>, Nanos),
    /// Something crossed that no known place explains.
    pub wants_survey: bool,
}

impl StatePoller {
    /// Reads what the state holds at the start.
    pub fn start(
        contents: Contents,
        state: &StateReader,
        context: &TraceContext,
    ) -> (Self, Receiver<Batch>) {
        let (changes, receiver) = sync_channel(MAX_QUEUED_BATCHES);
        let mut poller = Self { contents, changes: Some(changes), ..Self::without_probes() };
        poller.adopt(state, context);
        (poller, receiver)
    }

    /// It only notices whether the target runs.
    pub fn without_probes() -> Self {
        Self {
            contents: Contents::new(None),
            changes: None,
            watched: Vec::new(),
            aimed_ns: 0,
            hurried_ns: 0,
            next_sweep_ns: 0,
            activity: (None, 0),
            wants_survey: false,
        }
    }

    pub fn has_reader(&self) -> bool {
        self.changes.is_some()
    }

    pub fn adopt(&mut self, state: &StateReader, context: &TraceContext) {
        if self.has_reader() {
            let mut changes = Vec::new();
            self.contents.adopt(state, &|| context.now(), &mut changes);
            self.send(changes, context);
        }
    }

    /// Reads everything once more, and lets `drain` know that nothing follows.
    pub fn close(mut self, state: &StateReader, context: &TraceContext, limit: Duration) {
        let (mut changes, until_ns) = (Vec::new(), context.now() + limit.as_nanos() as Nanos);
        self.contents.poll_all(state, &|| context.now(), until_ns, &mut changes);
        self.send(changes, context);
        self.adopt(state, context);
    }

    pub fn report_move(&self, context: &TraceContext) {
        self.send(vec![Change::Moved], context);
    }

    /// Does what is due, and pauses.
    pub fn step(&mut self, state: &StateReader, context: &TraceContext) {
        if !self.has_reader() {
            self.is_idle(context);
            return thread::sleep(Duration::from_nanos(IDLE_NS / 2));
        }
        let (started_ns, cpu_before_ns) = (context.now(), thread_cpu_ns());
        if started_ns >= self.hurried_ns + HURRY_INTERVAL_NS
            && let Some(poll_request) = context.notices.poll_request.take()
        {
            self.hurried_ns = started_ns;
            let sweeps =
                poll_request == PollRequest::Everything && started_ns >= self.next_sweep_ns;
            if sweeps {
                self.next_sweep_ns =
                    started_ns + SLOW_INTERVAL_NS.max(started_ns / 8).min(10 * SLOW_INTERVAL_NS);
                self.wants_survey = true;
            }
            self.contents.poll_request(
                state,
                if sweeps { PollRequest::Everything } else { PollRequest::Maps },
            );
        }
        if self.is_idle(context) && self.contents.next_due_ns() > Some(self.activity.1 + IDLE_NS) {
            let pause_ns =
                if context.notices.is_dormant.read() { 3 * MAX_PAUSE_NS } else { MAX_PAUSE_NS / 2 };
            return thread::sleep(Duration::from_nanos(pause_ns));
        }
        let mut changes = Vec::new();
        self.contents.poll_due(
            state,
            Lane::Likely,
            &|| context.now(),
            started_ns + MAX_STEP_NS,
            &mut changes,
        );
        self.contents.poll_due(
            state,
            Lane::Unlikely,
            &|| context.now(),
            context.now() + UNLIKELY_STEP_NS,
            &mut changes,
        );
        self.send(changes, context);

        if let Some(suspects) = context.notices.suspects.take() {
            self.contents.set_suspects(suspects.iter().map(|(site, _)| *site));
            let (watchable, is_watching) =
                (suspects.into_iter().take(MAX_CONSIDERED), context.notices.is_watching.read());
            if is_watching
                || context.notices.has_suspect.read()
                || started_ns >= self.aimed_ns + SLOW_INTERVAL_NS
            {
                let watch_targets = watchable.filter_map(|suspect| {
                    Some((suspect, self.watch_target(state, suspect, context)?))
                });
                let (maps, words): (Vec<_>, Vec<_>) =
                    watch_targets.partition(|(_, watch_target)| watch_target.word == 0);
                let seated = words
                    .iter()
                    .take(WATCHPOINTS as usize)
                    .chain(maps.iter().take(WATCHED_MAPS as usize));
                (self.watched, self.aimed_ns) = (seated.map(|(suspect, _)| *suspect).collect(), 0);
            }
        }
        // A collection may have moved them.
        let interval_ns =
            if context.notices.is_watching.read() { AIM_INTERVAL_NS } else { SLOW_INTERVAL_NS };
        if self.aimed_ns == 0 || started_ns >= self.aimed_ns + interval_ns {
            self.aimed_ns = started_ns;
            let watch_target = |&suspect| self.watch_target(state, suspect, context);
            context
                .notices
                .watch_targets
                .post(self.watched.iter().filter_map(watch_target).collect());
            let slots = context.notices.personal_slots.read().into_iter();
            context
                .notices
                .slot_watch_targets
                .post(slots.filter_map(|site| self.contents.watch_target(state, site)).collect());
        }
        let pause_ns = ((thread_cpu_ns() - cpu_before_ns) * REST_FACTOR)
            .clamp(MIN_PAUSE_NS, REST_FACTOR * MAX_STEP_NS);
        let until_due_ns =
            self.contents.next_due_ns().unwrap_or(Nanos::MAX).saturating_sub(context.now());
        thread::sleep(Duration::from_nanos(pause_ns.max(until_due_ns.min(MAX_PAUSE_NS))));
    }

    /// What merely changes is often busy, and so is a library's state: a few accesses show whether
    /// there is more to it. The Map probes cost as much for one Map as for all, so until something is
    /// amiss they are only for the application's own that gain keys.
    fn watch_target(
        &self,
        state: &StateReader,
        (site, suspicion): (u64, Suspicion),
        context: &TraceContext,
    ) -> Option<WatchTarget> {
        let (watch_target, is_own) =
            (self.contents.watch_target(state, site)?, self.contents.is_own(site));
        let is_amiss = suspicion >= Suspicion::IsSharedSlot || context.notices.has_suspect.read();
        let gets_few = suspicion == Suspicion::Changes || !(is_own || is_amiss);
        let hits = if gets_few { MAX_HITS_PER_TARGET - FEW_HITS } else { 0 };
        let is_worth_it = watch_target.word != 0
            || is_amiss
            || (is_own && self.contents.gains_keys(site, context.now()));
        is_worth_it.then_some(WatchTarget { hits, ..watch_target })
    }

    /// Whether the target has not run for a while.
    fn is_idle(&mut self, context: &TraceContext) -> bool {
        let (cpu_ns, now_ns) = (context.process.cpu_ns(), context.now());
        if cpu_ns.is_none() || cpu_ns != self.activity.0 {
            self.activity = (cpu_ns, now_ns);
        }
        now_ns > self.activity.1 + IDLE_NS
    }

    /// When the target was last seen to run.
    pub fn active_ns(&self) -> Nanos {
        self.activity.1
    }

    fn send(&self, changes: Vec<Change>, context: &TraceContext) {
        // With no one left to read them, the trace is ending.
        if !changes.is_empty()
            && self
                .changes
                .as_ref()
                .is_some_and(|sender| sender.send((context.now(), changes)).is_err())
        {
            context.stop();
        }
    }
}
