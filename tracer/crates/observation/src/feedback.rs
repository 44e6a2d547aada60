//! What detection asks of the probes and the heap reader. It has no other way back to them.

use crate::Forwarded;
use skillspy_event::{Location, Nanos};

pub enum Feedback {
    /// Answers `Observed::WatchPeriodEnded`.
    Watch(WatchPlan),
    /// The next polls may still see the cause of something that has just happened.
    Poll(PollRequest),
    /// Evidence may point to these lines, so their text should be recorded.
    SourceLines(Vec<Location>),
    /// The first requests of the attribution probes' window had all ended at this time.
    WindowSampled(Nanos),
    /// Answers `Observed::ProbesOff` if data has crossed too late for any poll to have seen where.
    LastPoll,
    /// The trace of a child process needs this to name a request's user.
    Forwarded(Forwarded),
}

/// The state that deserves the watchpoints and the Map probes. Places are given by their ids.
#[derive(Clone, Default)]
pub struct WatchPlan {
    /// The most deserving first.
    pub suspects: Vec<(u64, Suspicion)>,
    /// Variables that hold users' data. They are worth watching while the attribution probes are off.
    pub personal_slots: Vec<u64>,
    /// Whether there is something to catch that is worth the whole budget.
    pub has_prime_suspect: bool,
}

/// Each gets this many turns for one of the least suspect.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Suspicion {
    Changes = 1,
    /// A collection does, as many rightly do.
    HoldsUserData = 3,
    /// A single variable or field does.
    IsSharedSlot = 8,
    HeldWhatCrossed = 12,
}

/// What to poll at once, since it may hold what is being looked for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PollRequest {
    Maps,
    Everything,
}
