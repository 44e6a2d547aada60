//! Says what the kernel side has counted in the threads that have no trace.

use super::roster::Roster;
use crate::probe::Counters;
use skillspy_event::{Event, gaps::GapCode};
use std::collections::BTreeSet;

const AT_WORK: &str = "a Worker thread is at work that serves no requests: its state, samples, logs and \
    Math.random calls are seen, but not its calls to other services, or which request it works for";
const SERVES: &str =
    "a Worker thread served HTTP requests while it was not traced, and they were not seen";
const LOST: &str = "some samples, Math.random calls or log lines of Worker threads were lost";

/// The last reading of the counters, and the gaps that have been reported.
#[derive(Default)]
pub struct OtherThreads {
    last: Counters,
    searches: u64,
    reported: BTreeSet<GapCode>,
}

impl OtherThreads {
    /// `searches` is the roster's count from before the counters were read.
    pub fn gaps(&mut self, now: Counters, searches: u64, roster: &Roster) -> Vec<Event> {
        let last = std::mem::replace(&mut self.last, now);
        let has_worked = now.other_thread_hits > last.other_thread_hits;
        let has_served = now.other_thread_requests > last.other_thread_requests;
        if has_worked || has_served {
            roster.note_workers();
        }
        if has_served {
            roster.note_untraced_server(now.serving_thread);
        }
        // Until the first search has ended, the trace is still starting.
        let has_begun = std::mem::replace(&mut self.searches, searches) > 0
            || (searches > 0 && roster.members().workers().is_empty());
        let gaps = [
            (has_begun && has_worked && !has_served, GapCode::WorkerThreads, AT_WORK),
            (has_begun && has_served, GapCode::WorkerRequests, SERVES),
            (now.lost_elsewhere > 0, GapCode::LostSamples, LOST),
        ];
        let new = gaps.into_iter().filter(|&(holds, code, _)| holds && self.reported.insert(code));
        new.map(|(_, code, text)| Event::blind_spot(code, text)).collect()
    }
}
