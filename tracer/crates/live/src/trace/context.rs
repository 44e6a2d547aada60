//! What the threads of a trace share: a clock, the word to stop, where to aim, and the way out for events.

use super::Interrupts;
use crate::{clock::monotonic_ns, target::Process};
use skillspy_abi::WatchTarget;
use skillspy_event::{Event, Location, Nanos};
use skillspy_observation::{PollRequest, Suspicion};
use std::{
    ops::Deref,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
        mpsc::{Receiver, SyncSender, TrySendError, sync_channel},
    },
};

/// Past this the ring fills, and what it drops is counted.
const MAX_QUEUED_BATCHES: usize = 64;

/// A value that one thread puts up for others.
#[derive(Default)]
pub struct Notice<T>(Mutex<T>);

impl<T: Clone + Default> Notice<T> {
    pub fn post(&self, value: T) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = value;
    }

    pub fn read(&self) -> T {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn take(&self) -> T {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[derive(Default)]
pub struct Notices {
    /// From `drain`, once a turn: the sites to watch, the most deserving first.
    pub suspects: Notice<Option<Vec<(u64, Suspicion)>>>,
    /// And those to watch between windows.
    pub personal_slots: Notice<Vec<u64>>,
    /// From `survey`: where the first of those are now.
    pub watch_targets: Notice<Vec<WatchTarget>>,
    pub slot_watch_targets: Notice<Vec<WatchTarget>>,
    pub poll_request: Notice<Option<PollRequest>>,
    /// From `drain`, for `survey`: lines of source to record, and whether more may follow.
    pub wanted_lines: Notice<Vec<Location>>,
    pub is_drained: Notice<bool>,
    /// From `drain`, at the end: something crossed so late that the polls may not have seen where.
    pub wants_last_poll: Notice<bool>,
    /// From either, for `control`.
    pub has_workers: Notice<bool>,
    /// From `drain`, for the governor.
    pub has_suspect: Notice<bool>,
    pub sampled_ns: Notice<Nanos>,
    /// From `control`: whether the owner probes are on, and whether aims are of any use now.
    pub is_following: Notice<bool>,
    pub is_watching: Notice<bool>,
    /// Nothing could end a window yet, and the target is too busy for a long one.
    pub is_too_early: Notice<bool>,
    /// From `drain`: it is one of many traces, and its target has long had no traffic. All threads then
    /// wake less often, or a host of idle skills would keep a core busy.
    pub is_dormant: Notice<bool>,
    /// Asks `control` to take all probes off, and its answer.
    pub pause: Notice<bool>,
    pub is_paused: Notice<bool>,
}

pub struct Shared {
    pub notices: Notices,
    pub process: Arc<Process>,
    interrupts: Interrupts,
    origin_ns: u64,
    stopping: AtomicBool,
    probes_are_off: AtomicBool,
    resumed_ns: AtomicU64,
}

pub type Handle = Arc<Shared>;

#[derive(Clone)]
pub struct TraceContext {
    shared: Handle,
    events: SyncSender<Vec<Event>>,
}

/// Ends the trace when one of its threads does, for whatever reason.
pub struct StopOnDrop(pub Handle);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}

impl Shared {
    pub fn origin_ns(&self) -> u64 {
        self.origin_ns
    }

    pub fn now(&self) -> Nanos {
        monotonic_ns() - self.origin_ns
    }

    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
    }

    pub fn target_has_exited(&self) -> bool {
        self.process.has_exited()
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
            || self.interrupts.should_stop()
            || self.target_has_exited()
    }

    /// Stops the trace if the target now runs another program, and says whether it does.
    pub fn stop_if_replaced(&self) -> bool {
        let is_replaced = self.process.has_replaced_itself();
        self.stopping.fetch_or(is_replaced, Ordering::AcqRel);
        is_replaced
    }

    pub fn should_pause(&self) -> bool {
        self.notices.pause.read() || self.interrupts.should_suspend()
    }

    pub fn report_probes_off(&self) {
        self.probes_are_off.store(true, Ordering::Release);
    }

    /// The probes are about to come back after a pause.
    pub fn report_resumption(&self) {
        self.resumed_ns.store(self.now(), Ordering::Release);
    }

    pub fn resumed_ns(&self) -> Nanos {
        self.resumed_ns.load(Ordering::Acquire)
    }

    pub fn probes_are_off(&self) -> bool {
        self.probes_are_off.load(Ordering::Acquire)
    }
}

impl TraceContext {
    /// Times count from `origin_ns` of the monotonic clock.
    pub fn new(
        process: Arc<Process>,
        origin_ns: u64,
        interrupts: Interrupts,
    ) -> (Self, Receiver<Vec<Event>>) {
        let (events, receiver) = sync_channel(MAX_QUEUED_BATCHES);
        let (notices, stopping, probes_are_off, resumed_ns) = Default::default();
        let shared = Arc::new(Shared {
            notices,
            process,
            interrupts,
            origin_ns,
            stopping,
            probes_are_off,
            resumed_ns,
        });
        (Self { shared, events }, receiver)
    }

    pub fn handle(&self) -> Handle {
        self.shared.clone()
    }

    /// Waits for room.
    pub fn send(&self, events: Vec<Event>) {
        if !events.is_empty() && self.events.send(events).is_err() {
            self.stop();
        }
    }

    /// Leaves the events where they are if there is no room.
    pub fn offer(&self, events: &mut Vec<Event>) {
        if !events.is_empty()
            && let Err(TrySendError::Full(refused)) = self.events.try_send(std::mem::take(events))
        {
            *events = refused;
        }
    }
}

impl Deref for TraceContext {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}
