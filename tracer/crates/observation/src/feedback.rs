//! What detection asks of the probes and the heap reader. It has no other way back to them.

use crate::Forwarded;
use skillspy_event::{Location, Nanos};
use std::sync::Arc;

/// A request from detection to the live trace. A replay can ignore it.
pub enum Feedback {
    /// Answers `Observed::WatchPeriodEnded`.
    Watch(WatchPlan),
    /// The next polls may still see the cause of something that has just happened.
    Poll(PollRequest),
    /// These values have crossed, and no polled place holds them. `Change::Searched` answers it,
    /// unless the trace ends first. Only the first eight values are searched for.
    Search { id: u64, values: Vec<Arc<str>> },
    /// Evidence may point to these lines, so their text should be recorded.
    SourceLines(Vec<Location>),
    /// The first requests of the attribution probes' window had all ended at this time.
    WindowSampled(Nanos),
    /// Answers `Observed::ProbesOff` if data has crossed too late for any poll to have seen where.
    LastPoll,
    /// Whether the bytes of a stream are of use, as judged by those that it had at this time. If not,
    /// only the start of each read or write is needed, until the stream changes direction.
    Stream { stream: u64, is_wanted: bool, at_ns: Nanos },
    /// The trace of a child process needs this to name a request's user.
    Forwarded(Forwarded),
}

/// The state that deserves the watchpoints and the Map probes. Places are given by their ids.
#[derive(Clone, Default)]
pub struct WatchPlan {
    /// The places that are due for a watch slot come first.
    pub suspects: Vec<(u64, Suspicion)>,
    /// Variables that hold users' data. They are worth watching while the attribution probes are off.
    pub personal_slots: Vec<u64>,
    /// Whether a leak is likely enough to spend the whole budget on catching it.
    pub has_prime_suspect: bool,
    /// Something has crossed whose place is not sure yet, so even weak suspects are watched in full.
    pub is_searching: bool,
}

/// How likely a place is to leak. The number is its weight when the watch slots are shared out.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suspicion {
    /// It changes, or the source assigns to it.
    Changes = 1,
    /// It holds users' data, as many correct collections do.
    HoldsUserData = 3,
    /// It is a single variable or field of the application, and holds users' data.
    IsSharedSlot = 8,
    /// It held a value that reached another user.
    HeldWhatCrossed = 12,
}

/// What to poll at once, since it may hold what is being looked for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PollRequest {
    Maps,
    Everything,
}
