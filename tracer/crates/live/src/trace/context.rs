//! What the threads of a trace share: a clock, how far the trace has come, each other's mailboxes, and
//! the way out for events.

use super::{
    Interrupts, SharedContext,
    inbox::Reply,
    messages::{ControlMessage, Mailboxes, MemoryMessage, StateMessage},
    process_tree::TreeWaker,
    roster::Roster,
};
use crate::{
    clock::monotonic_ns,
    target::{Process, threads::Thread},
};
use skillspy_event::{Event, Nanos};
use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
        mpsc::{Receiver, SyncSender, TrySendError, sync_channel},
    },
};

/// Past this the ring fills, and what it drops is counted.
const MAX_QUEUED_BATCHES: usize = 64;
/// The check for an `execve` formats a line of the target's mappings, which is too dear for every round.
const EXEC_CHECK_INTERVAL_NS: Nanos = 100_000_000;

/// The atomics are not messages, because they must never be lost or late, and the control thread
/// cannot wait for room in an inbox.
pub struct Shared {
    pub mail: Mailboxes,
    pub process: Arc<Process>,
    pub thread: Thread,
    pub roster: Arc<Roster>,
    has_thread_exited: AtomicBool,
    interrupts: Interrupts,
    origin_ns: u64,
    tree_waker: TreeWaker,
    stopping: AtomicBool,
    probes_are_off: AtomicBool,
    resumed_ns: AtomicU64,
    next_exec_check_ns: AtomicU64,
}

pub type Handle = Arc<Shared>;

/// What each thread holds. The stream of events ends when the last of these is dropped.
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
        // If this was the last thread, the stream of events has ended.
        self.0.tree_waker.wake();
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
        if !self.stopping.swap(true, Ordering::AcqRel) {
            self.mail.control_waker.wake();
            // A thread whose inbox is full is not blocked on it, and sees the flag.
            let _ = self.mail.state.offer(StateMessage::Stop);
            let _ = self.mail.memory.offer(MemoryMessage::Stop);
        }
    }

    /// Returns once the control thread has carried the request out.
    pub fn ask_control(&self, request: fn(Reply) -> ControlMessage) {
        self.mail.control.ask(request, &self.mail.control_waker);
    }

    pub fn is_main(&self) -> bool {
        self.thread.id == self.process.pid()
    }

    /// It notices a Worker's exit a little late.
    pub fn target_has_exited(&self) -> bool {
        self.has_thread_exited.load(Ordering::Relaxed) || self.process.has_exited()
    }

    /// Stops the trace if it is that of a Worker that has exited, and says whether it is.
    pub fn stop_if_thread_exited(&self) -> bool {
        let has_exited = !self.is_main() && self.thread.has_exited(&self.process);
        if has_exited {
            self.has_thread_exited.store(true, Ordering::Relaxed);
            self.stop();
        }
        has_exited
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
            || self.interrupts.should_stop()
            || self.target_has_exited()
    }

    /// Stops the trace if the target now runs another program, and says whether it does.
    pub fn stop_if_replaced(&self) -> bool {
        let is_replaced = self.process.has_replaced_itself();
        if is_replaced {
            self.stop();
        }
        is_replaced
    }

    /// Whether a thread's loop goes on. It notices an exit or an `execve` a little late.
    pub fn goes_on(&self) -> bool {
        let now_ns = self.now();
        if now_ns >= self.next_exec_check_ns.load(Ordering::Relaxed) {
            self.next_exec_check_ns.store(now_ns + EXEC_CHECK_INTERVAL_NS, Ordering::Relaxed);
            self.stop_if_replaced();
            self.stop_if_thread_exited();
            if self.target_has_exited() {
                self.stop();
            }
        }
        !self.stopping.load(Ordering::Acquire) && !self.interrupts.should_stop()
    }

    pub fn should_suspend(&self) -> bool {
        self.interrupts.should_suspend()
    }

    pub fn report_probes_off(&self) {
        self.probes_are_off.store(true, Ordering::Release);
        self.mail.drain_waker.wake();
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
    pub(super) fn new(
        process: Arc<Process>,
        thread: Thread,
        roster: Arc<Roster>,
        related: &SharedContext,
        interrupts: Interrupts,
        mail: Mailboxes,
    ) -> (Self, Receiver<Vec<Event>>) {
        let (events, receiver) = sync_channel(MAX_QUEUED_BATCHES);
        let shared = Arc::new(Shared {
            mail,
            process,
            thread,
            roster,
            has_thread_exited: AtomicBool::new(false),
            interrupts,
            origin_ns: related.origin_ns,
            tree_waker: related.tree_waker.clone(),
            stopping: AtomicBool::new(false),
            probes_are_off: AtomicBool::new(false),
            resumed_ns: AtomicU64::new(0),
            next_exec_check_ns: AtomicU64::new(0),
        });
        (Self { shared, events }, receiver)
    }

    pub fn handle(&self) -> Handle {
        self.shared.clone()
    }

    /// Waits for room.
    pub fn send(&self, events: Vec<Event>) {
        if events.is_empty() {
            return;
        }
        match self.events.send(events) {
            Ok(()) => self.tree_waker.wake(),
            Err(_) => self.stop(),
        }
    }

    /// Leaves the events where they are if there is no room.
    pub fn offer(&self, events: &mut Vec<Event>) {
        if events.is_empty() {
            return;
        }
        match self.events.try_send(std::mem::take(events)) {
            Err(TrySendError::Full(refused)) => *events = refused,
            _ => self.tree_waker.wake(),
        }
    }
}

impl Deref for TraceContext {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}
