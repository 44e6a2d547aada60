//! Turns switches of async context into slices: stretches in which the main thread worked for one request.

use super::contexts::Context;
use skillspy_event::Nanos;

/// A stretch of the main thread in one context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice {
    pub context: Context,
    pub at_ns: Nanos,
    pub wall_ns: Nanos,
    pub cpu_ns: Nanos,
}

/// One instant, by the trace's clock and by the thread's CPU clock.
#[derive(Clone, Copy)]
pub struct Clocks {
    pub wall_ns: Nanos,
    pub cpu_ns: Nanos,
}

/// Tracks the slice that is running.
#[derive(Default)]
pub struct Slicer {
    running: Option<(Context, Clocks)>,
    /// When Node began to dispatch callbacks, if none of them has been seen yet.
    paused: Option<Clocks>,
}

impl Slicer {
    pub fn reset(&mut self) {
        *self = Self::default();
    }

    pub fn pause(&mut self, now: Clocks) {
        // Of several pauses in a row, the first ends the running slice.
        self.paused.get_or_insert(now);
    }

    /// Returns the slice that this switch ends. If `is_late`, the new context has run since the last pause.
    pub fn switch(&mut self, context: Context, now: Clocks, is_late: bool) -> Option<Slice> {
        let pause = self.paused.take();
        if self.running.is_some_and(|(running, _)| running == context) {
            return None;
        }
        let end = pause.unwrap_or(now);
        let (previous, start) = self.running.replace((context, if is_late { end } else { now }))?;
        matches!(previous, Context::Request(_) | Context::Arriving(_)).then(|| Slice {
            context: previous,
            at_ns: start.wall_ns,
            wall_ns: end.wall_ns.saturating_sub(start.wall_ns),
            cpu_ns: end.cpu_ns.saturating_sub(start.cpu_ns),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: Context = Context::Request(1);
    const SECOND: Context = Context::Request(2);

    fn at(wall_ns: Nanos) -> Clocks {
        Clocks { wall_ns, cpu_ns: wall_ns / 2 }
    }

    fn running_first() -> Slicer {
        let mut slicer = Slicer::default();
        assert_eq!(slicer.switch(FIRST, at(100), false), None);
        slicer
    }

    fn span(slice: Option<Slice>) -> Option<(Nanos, Nanos)> {
        slice.map(|slice| (slice.at_ns, slice.at_ns + slice.wall_ns))
    }

    #[test]
    fn a_slice_lasts_until_another_context_runs() {
        let mut slicer = running_first();
        assert_eq!(slicer.switch(FIRST, at(120), false), None);
        let slice = Slice { context: FIRST, at_ns: 100, wall_ns: 60, cpu_ns: 30 };
        assert_eq!(slicer.switch(SECOND, at(160), false), Some(slice));
    }

    #[test]
    fn the_time_since_the_first_pause_goes_only_to_a_context_that_is_found_late() {
        for (is_late, start_ns) in [(false, 160), (true, 130)] {
            let mut slicer = running_first();
            slicer.pause(at(130));
            slicer.pause(at(140));
            assert_eq!(span(slicer.switch(SECOND, at(160), is_late)), Some((100, 130)));
            assert_eq!(span(slicer.switch(FIRST, at(200), false)), Some((start_ns, 200)));
        }
    }

    #[test]
    fn work_for_no_known_request_is_no_slice() {
        let mut slicer = Slicer::default();
        for context in [Context::Nobody, Context::Unsure, FIRST] {
            assert_eq!(slicer.switch(context, at(100), false), None);
        }
    }

    #[test]
    fn a_slice_does_not_span_a_gap() {
        let mut slicer = running_first();
        slicer.reset();
        assert_eq!(slicer.switch(SECOND, at(900), false), None);
    }
}
