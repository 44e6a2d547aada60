//! What the threads of a trace share: a clock, the word to stop, where to aim, and the way out for events.

use crate::{
    clock::monotonic_ns,
    event::{Event, Nanos},
    probe::abi::Aim,
    target::Process,
};
use std::{
    ops::Deref,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, SyncSender, sync_channel},
    },
};

/// Past this the ring fills, and what it drops is counted.
const MAX_QUEUED_BATCHES: usize = 256;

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
    pub suspects: Notice<Option<Vec<u64>>>,
    /// From `survey`: where the first of those are now.
    pub aims: Notice<Vec<Aim>>,
    pub hurry: Notice<bool>,
    pub last_owned_reply_ns: Notice<Nanos>,
}

pub struct Shared {
    pub notices: Notices,
    pub process: Arc<Process>,
    origin_ns: u64,
    stopping: AtomicBool,
    probes_are_off: AtomicBool,
}

pub type Handle = Arc<Shared>;

#[derive(Clone)]
pub struct Link {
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
        self.stopping.load(Ordering::Acquire) || self.target_has_exited()
    }

    pub fn report_probes_off(&self) {
        self.probes_are_off.store(true, Ordering::Release);
    }

    pub fn probes_are_off(&self) -> bool {
        self.probes_are_off.load(Ordering::Acquire)
    }
}

impl Link {
    pub fn new(process: Arc<Process>) -> (Self, Receiver<Vec<Event>>) {
        let (events, receiver) = sync_channel(MAX_QUEUED_BATCHES);
        let (notices, stopping, probes_are_off) = Default::default();
        let shared = Arc::new(Shared {
            notices,
            process,
            origin_ns: monotonic_ns(),
            stopping,
            probes_are_off,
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
        if !events.is_empty() && self.events.try_send(events.clone()).is_ok() {
            events.clear();
        }
    }
}

impl Deref for Link {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}
