//! The state thread's quick work: polls what the state holds, and finds the suspects' addresses.

use super::{
    context::TraceContext,
    heap_budget::{Allowance, HeapBudget, Work},
    inbox::LastSent,
    messages::{Cadence, ControlMessage, DrainMessage, WatchTargets},
    state_inbox::StateInbox,
};
use skillspy_abi::{MAX_HITS_PER_TARGET, WATCHED_MAPS, WATCHPOINTS, WatchTarget};
use skillspy_event::Nanos;
use skillspy_heap::{
    clock::thread_cpu_ns,
    state::{
        StateReader,
        contents::{Contents, Lane},
        graph::Holders,
    },
};
use skillspy_observation::{Change, PollRequest, PolledPlace, Suspicion};
use std::{
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    time::Duration,
};

const MILLISECOND: Nanos = 1_000_000;
/// Between steps the thread pauses for at least the first of these, and for the second if nothing is due.
const MIN_PAUSE_NS: Nanos = 2 * MILLISECOND;
const MAX_PAUSE_NS: Nanos = 10 * MILLISECOND;
/// A step spends at most this long on each lane.
const MAX_STEP_NS: Nanos = 10 * MILLISECOND;
/// The part of the polls' share that each lane may take. Busy places get all that the others leave.
const LANE_PARTS: [(Lane, f64); 4] =
    [(Lane::Busy, 1.0), (Lane::Likely, 0.35), (Lane::Records, 0.15), (Lane::Unlikely, 0.05)];
/// While something has crossed that has no place yet, the polls' share is this many times as large.
const URGENT_FACTOR: f64 = 8.0;
/// The same for busy places alone, while there is a prime suspect.
const SUSPECT_FACTOR: f64 = 2.0;
const URGENT_FOR_NS: Nanos = 1000 * MILLISECOND;
/// Any more CPU time between two steps was that of another task.
const MAX_WAKING_NS: Nanos = 100_000;
/// However far the polls are over their share, messages are read this often.
const MAX_REST_NS: Nanos = 200 * MILLISECOND;
/// The pause after a step is at least this many times as long as the step.
const REST_FACTOR: u64 = 3;
/// How often the addresses of watched places are found again.
const LOCATE_INTERVAL_NS: Nanos = 25 * MILLISECOND;
/// Poll requests are obeyed at most this often.
const REQUEST_INTERVAL_NS: Nanos = 100 * MILLISECOND;
/// Between windows, and between looks at everything.
const SLOW_INTERVAL_NS: Nanos = 2000 * MILLISECOND;
/// A target that has not run for this long has changed nothing. Its clock moves in ticks.
const IDLE_NS: Nanos = 100 * MILLISECOND;
/// How many accesses a weak suspect may report each second.
const FEW_HITS: u64 = 50;
/// Finding an address takes reads, so only this many suspects are tried for the watch slots.
const MAX_CONSIDERED: usize = 64;
const MAX_QUEUED_BATCHES: usize = 64;

/// What one step saw, and when it ended.
pub type Batch = (Nanos, Vec<Change>);

/// What the thread does after a step.
pub enum Pause {
    /// It rests for this long, whatever messages come, so that polls take a bounded share of a core.
    Rest(Duration),
    /// Nothing is to be polled until a message says that the target runs again.
    UntilMessage,
}

/// Polls the places that are due, and sends their changes to the drain thread.
pub struct StatePoller {
    contents: Contents,
    pub budget: HeapBudget,
    /// For all steps, and within that for each of `LANE_PARTS`.
    allowance: Allowance,
    lane_allowances: [Allowance; LANE_PARTS.len()],
    /// The thread's CPU clock as it began its last pause. Waking up is a good part of a step's cost.
    paused_cpu_ns: Option<Nanos>,
    /// `None` with no probes, when what state holds is of no use.
    changes: Option<SyncSender<Batch>>,
    watched: Vec<(u64, Suspicion)>,
    targets: WatchTargets,
    sent_targets: LastSent<WatchTargets>,
    sent_places: LastSent<Vec<u64>>,
    located_ns: Nanos,
    requested_ns: Nanos,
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
        budget: HeapBudget,
        state: &StateReader,
        context: &TraceContext,
    ) -> (Self, Receiver<Batch>) {
        let (changes, receiver) = sync_channel(MAX_QUEUED_BATCHES);
        let mut poller = Self { contents, changes: Some(changes), ..Self::without_probes(budget) };
        poller.adopt(state, context);
        (poller, receiver)
    }

    /// It only notices whether the target runs.
    pub fn without_probes(budget: HeapBudget) -> Self {
        Self {
            contents: Contents::new(None),
            budget,
            allowance: Allowance::default(),
            lane_allowances: Default::default(),
            paused_cpu_ns: None,
            changes: None,
            watched: Vec::new(),
            targets: WatchTargets::default(),
            sent_targets: LastSent::default(),
            sent_places: LastSent::default(),
            located_ns: 0,
            requested_ns: 0,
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

    /// Polls from now on the libraries' collections whose size has changed.
    pub fn adopt_changed(&mut self, state: &StateReader, context: &TraceContext) {
        if self.has_reader() {
            let mut changes = Vec::new();
            self.contents.adopt_changed(state, &|| context.now(), &mut changes);
            self.send(changes, context);
        }
    }

    /// The main thread's trace measures a traced Worker's state, and leaves its contents to that trace.
    pub fn leave_out_traced_workers(&mut self, state: &mut StateReader, context: &TraceContext) {
        if context.is_main() && context.roster.has_workers() {
            let workers = context.roster.members().workers();
            self.wants_survey |= !workers.is_subset(&self.contents.traced_apart);
            state.expect_workers(&workers);
            self.contents.traced_apart = workers;
        }
    }

    /// Answers a search, and polls its holders from now on.
    pub fn adopt_holders(
        &mut self,
        state: &mut StateReader,
        (id, holders): (u64, Holders),
        context: &TraceContext,
    ) {
        let mut changes = Vec::new();
        self.contents.adopt_holders(state, id, holders, &|| context.now(), &mut changes);
        self.send(changes, context);
    }

    /// Reads everything once more.
    pub fn poll_all(&mut self, state: &StateReader, context: &TraceContext, limit: Duration) {
        let mut changes = Vec::new();
        let until_ns = context.now() + limit.as_nanos() as Nanos;
        self.contents.poll_all(state, &|| context.now(), until_ns, &mut changes);
        self.send(changes, context);
        self.adopt(state, context);
    }

    pub fn report_move(&self, context: &TraceContext) {
        self.send(vec![Change::Moved], context);
    }

    /// Does what is due, and says how to pause afterwards.
    pub fn step(
        &mut self,
        state: &StateReader,
        inbox: &mut StateInbox,
        context: &TraceContext,
    ) -> Pause {
        inbox.read();
        if !self.has_reader() {
            self.is_idle(context);
            return Pause::Rest(Duration::from_nanos(IDLE_NS / 2));
        }
        let started_ns = context.now();
        let cpu_before_ns = thread_cpu_ns();
        if started_ns >= self.requested_ns + REQUEST_INTERVAL_NS
            && let Some(poll_request) = inbox.poll_request.take()
        {
            self.requested_ns = started_ns;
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
            return match inbox.cadence {
                Cadence::Quiet if inbox.poll_request.is_none() => Pause::UntilMessage,
                Cadence::Dormant => Pause::Rest(Duration::from_nanos(3 * MAX_PAUSE_NS)),
                Cadence::Quiet | Cadence::Full => {
                    Pause::Rest(Duration::from_nanos(MAX_PAUSE_NS / 2))
                }
            };
        }
        let changes = self.poll_lanes(state, inbox, context);
        let has_changes = !changes.is_empty();
        self.send(changes, context);
        if has_changes && inbox.cadence == Cadence::Quiet {
            context.mail.drain_waker.wake();
        }

        self.choose_watched(state, inbox, started_ns, context);
        self.locate_watched(state, inbox, started_ns, context);
        self.send_targets(context);

        let cpu_ns = thread_cpu_ns();
        let waking_ns =
            self.paused_cpu_ns.replace(cpu_ns).map_or(0, |paused_ns| cpu_before_ns - paused_ns);
        self.allowance.spend(cpu_ns - cpu_before_ns + waking_ns.min(MAX_WAKING_NS));
        let pause_ns =
            ((cpu_ns - cpu_before_ns) * REST_FACTOR).clamp(MIN_PAUSE_NS, REST_FACTOR * MAX_STEP_NS);
        let until_due_ns =
            self.contents.next_due_ns().unwrap_or(Nanos::MAX).saturating_sub(context.now());
        let until_earned_ns = self.allowance.wait_ns().min(MAX_REST_NS);
        Pause::Rest(Duration::from_nanos(
            pause_ns.max(until_due_ns.min(MAX_PAUSE_NS)).max(until_earned_ns),
        ))
    }

    /// Polls what is due in each lane, as far as its allowance goes.
    fn poll_lanes(
        &mut self,
        state: &StateReader,
        inbox: &StateInbox,
        context: &TraceContext,
    ) -> Vec<Change> {
        let now_ns = context.now();
        let is_asked = self.requested_ns > 0 && now_ns < self.requested_ns + URGENT_FOR_NS;
        let factor = if is_asked { URGENT_FACTOR } else { 1.0 };
        let share = factor * self.budget.share(Work::Polls, now_ns);
        let whole_share =
            if inbox.has_prime_suspect && !is_asked { SUSPECT_FACTOR * share } else { share };
        self.allowance.earn(whole_share, now_ns);
        let mut changes = Vec::new();
        for ((lane, part), allowance) in LANE_PARTS.into_iter().zip(&mut self.lane_allowances) {
            allowance.earn(if lane == Lane::Busy { whole_share } else { part * share }, now_ns);
            let until_ns = context.now() + allowance.left_ns().min(MAX_STEP_NS);
            allowance.spend(self.contents.poll_due(
                state,
                lane,
                &|| context.now(),
                until_ns,
                &mut changes,
            ));
        }
        changes
    }

    /// Gives the watch slots to the first of the latest suspects that can be watched.
    fn choose_watched(
        &mut self,
        state: &StateReader,
        inbox: &mut StateInbox,
        now_ns: Nanos,
        context: &TraceContext,
    ) {
        let Some(suspects) = inbox.suspects.take() else { return };
        self.contents.set_suspects(suspects.iter().map(|(place, _)| *place));
        if inbox.is_watching
            || inbox.has_prime_suspect
            || now_ns >= self.located_ns + SLOW_INTERVAL_NS
        {
            let watch_targets = suspects.into_iter().take(MAX_CONSIDERED).filter_map(|suspect| {
                Some((suspect, self.watch_target(state, suspect, inbox, context)?))
            });
            let (maps, words): (Vec<_>, Vec<_>) =
                watch_targets.partition(|(_, watch_target)| watch_target.word == 0);
            let chosen = words
                .iter()
                .take(WATCHPOINTS as usize)
                .chain(maps.iter().take(WATCHED_MAPS as usize));
            self.watched = chosen.map(|(suspect, _)| *suspect).collect();
            self.located_ns = 0;
        }
    }

    /// Finds the addresses of the watched places again, since a collection may have moved them.
    fn locate_watched(
        &mut self,
        state: &StateReader,
        inbox: &StateInbox,
        now_ns: Nanos,
        context: &TraceContext,
    ) {
        let interval_ns = if inbox.is_watching { LOCATE_INTERVAL_NS } else { SLOW_INTERVAL_NS };
        if self.located_ns == 0 || now_ns >= self.located_ns + interval_ns {
            self.located_ns = now_ns;
            let of_suspect = |&suspect| self.watch_target(state, suspect, inbox, context);
            let of_slot = |&place| self.contents.watch_target(state, place);
            self.targets = WatchTargets {
                with_attribution: self.watched.iter().filter_map(of_suspect).collect(),
                between_windows: inbox.personal_slots.iter().filter_map(of_slot).collect(),
            };
        }
    }

    fn send_targets(&mut self, context: &TraceContext) {
        let mail = &context.mail;
        let places = self.targets.with_attribution.iter().map(|target| target.place).collect();
        self.sent_targets.update(&self.targets, &mail.control, ControlMessage::WatchTargets);
        self.sent_places.update(&places, &mail.drain, DrainMessage::Watched);
    }

    /// What merely changes is often busy, and so is a library's state: a few accesses show whether
    /// there is more to it. The Map probes cost as much for one Map as for all, so until something has
    /// crossed they are only for the application's own that gain keys.
    fn watch_target(
        &self,
        state: &StateReader,
        (place, suspicion): (u64, Suspicion),
        inbox: &StateInbox,
        context: &TraceContext,
    ) -> Option<WatchTarget> {
        let watch_target = self.contents.watch_target(state, place)?;
        let &PolledPlace { is_application, is_library_field, .. } = self.contents.place(place)?;
        let is_suspicious = suspicion >= Suspicion::IsSharedSlot || inbox.is_searching;
        let gets_few = suspicion == Suspicion::Changes
            || !(is_application || is_suspicious)
            || (is_library_field && suspicion < Suspicion::IsSharedSlot);
        let hits = if gets_few { MAX_HITS_PER_TARGET - FEW_HITS } else { 0 };
        let is_worth_it = watch_target.word != 0
            || is_suspicious
            || (is_application && self.contents.gains_keys(place, context.now()));
        is_worth_it.then_some(WatchTarget { hits, ..watch_target })
    }

    /// Whether the target has not run for a while.
    fn is_idle(&mut self, context: &TraceContext) -> bool {
        let cpu_ns = context.process.cpu_ns();
        let now_ns = context.now();
        if cpu_ns.is_none() || cpu_ns != self.activity.0 {
            self.activity = (cpu_ns, now_ns);
        }
        now_ns > self.activity.1 + IDLE_NS
    }

    /// The target's CPU clock at the last step.
    pub fn target_cpu_ns(&self) -> Option<Nanos> {
        self.activity.0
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
