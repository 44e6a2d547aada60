//! All that the threads of a trace tell each other, by the thread that receives it.

use super::inbox::{self, Inbox, Mailbox, Reply, Waker};
use skillspy_abi::WatchTarget;
use skillspy_event::{Location, Nanos};
use skillspy_observation::{PollRequest, WatchPlan};
use std::{io, sync::Arc};

/// How often the threads must look at the target. The drain thread decides it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Cadence {
    #[default]
    Full,
    /// This is one of many traces, and its target has long had no traffic, though it may run timers.
    /// At the full cadence a host of idle servers would keep a core busy.
    Dormant,
    /// The target does nothing, and the kernel will wake the drain thread as soon as it does.
    Quiet,
}

/// Which of the governed probes are on.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct ProbeStatus {
    pub is_attributing: bool,
    /// The watchpoints or the Map probes are on.
    pub is_watching: bool,
    /// No suspect waits for its kind of probe. Only such time counts as watching a suspect in vain.
    pub watches_all: bool,
}

/// Where the places that should be watched are now.
#[derive(Clone, Default, PartialEq)]
pub struct WatchTargets {
    pub with_attribution: Vec<WatchTarget>,
    /// Variables that hold users' data, which are watched while the attribution probes are off.
    pub between_windows: Vec<WatchTarget>,
}

/// As in `Feedback::Search`.
pub struct Search {
    pub id: u64,
    pub values: Vec<Arc<str>>,
}

/// A message for the control thread.
pub enum ControlMessage {
    /// It is answered once every probe is off.
    Pause(Reply),
    Resume(Reply),
    /// The other threads run, so a window of the attribution probes can now be ended in time.
    AllowAttribution(Reply),
    Cadence(Cadence),
    WatchTargets(WatchTargets),
    /// It is answered once the kernel side knows of each thread that has a trace.
    ReadRoster(Reply),
    /// Whether the traced thread has read a request.
    Serves(bool),
    HasPrimeSuspect(bool),
    /// The first requests of a window had all ended at this time.
    WindowSampled(Nanos),
}

/// A message for the drain thread.
pub enum DrainMessage {
    Probes(ProbeStatus),
    /// The ids of the places that have a watch target.
    Watched(Vec<u64>),
}

/// A message for the state thread.
pub enum StateMessage {
    Stop,
    Cadence(Cadence),
    Probes(ProbeStatus),
    Watch(WatchPlan),
    Poll(PollRequest),
    Search(Search),
    SourceLines(Vec<Location>),
    /// Asks for one more poll of everything, and for the searches that are due. The reply is the rest
    /// of the stream of changes, and its end.
    LastPoll,
    /// The drain thread has finished, and wants only these further lines of source.
    Drained(Vec<Location>),
}

/// A message for the memory thread.
pub enum MemoryMessage {
    Stop,
    Cadence(Cadence),
}

/// The way to each thread. The two that block in `poll` read their messages in their next round,
/// unless they are also woken.
pub struct Mailboxes {
    pub control: Mailbox<ControlMessage>,
    pub control_waker: Waker,
    pub drain: Mailbox<DrainMessage>,
    pub drain_waker: Waker,
    pub state: Mailbox<StateMessage>,
    pub memory: Mailbox<MemoryMessage>,
}

/// Each thread takes its own.
pub struct Inboxes {
    pub control: Inbox<ControlMessage>,
    pub drain: Inbox<DrainMessage>,
    pub state: Inbox<StateMessage>,
    pub memory: Inbox<MemoryMessage>,
}

pub fn channels() -> io::Result<(Mailboxes, Inboxes)> {
    let (to_control, control) = inbox::channel();
    let (to_drain, drain) = inbox::channel();
    let (to_state, state) = inbox::channel();
    let (to_memory, memory) = inbox::channel();
    let mailboxes = Mailboxes {
        control: to_control,
        control_waker: Waker::new()?,
        drain: to_drain,
        drain_waker: Waker::new()?,
        state: to_state,
        memory: to_memory,
    };
    Ok((mailboxes, Inboxes { control, drain, state, memory }))
}
