//! Turns changes of owner into slices: stretches in which the main thread worked for one request.

use super::contexts::Context;
use skillspy_event::Nanos;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub owner: Context,
    pub at_ns: Nanos,
    pub wall_ns: Nanos,
    pub cpu_ns: Nanos,
}

#[derive(Clone, Copy)]
pub struct Clocks {
    pub wall_ns: Nanos,
    pub cpu_ns: Nanos,
}

#[derive(Default)]
pub struct Slicer {
    running: Option<(Context, Clocks)>,
    /// Since when callbacks are being dispatched, with none of them seen yet.
    between: Option<Clocks>,
}

impl Slicer {
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    pub fn pause(&mut self, now: Clocks) {
        // Of several such marks in a row, the first ends the running slice.
        self.between.get_or_insert(now);
    }

    /// An owner that is found `late` has run since the last pause. Returns the slice that this ends.
    pub fn switch(&mut self, owner: Context, now: Clocks, late: bool) -> Option<Slice> {
        let pause = self.between.take();
        if self.running.is_some_and(|(running, _)| running == owner) {
            return None;
        }
        let end = pause.unwrap_or(now);
        let (previous, start) = self.running.replace((owner, if late { end } else { now }))?;
        matches!(previous, Context::Request(_) | Context::Arriving(_)).then(|| Slice {
            owner: previous,
            at_ns: start.wall_ns,
            wall_ns: end.wall_ns.saturating_sub(start.wall_ns),
            cpu_ns: end.cpu_ns.saturating_sub(start.cpu_ns),
        })
    }
}
