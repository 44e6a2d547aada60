//! The memory thread: reads the memory breakdown and takes heap histograms. It is apart from the state
//! thread, so that no poll of state waits for a histogram.

use super::{
    context::TraceContext,
    inbox::Inbox,
    messages::{Cadence, MemoryMessage},
};
use crate::{allocator, target::breakdown::MemoryReader};
use skillspy_event::{Event, Nanos, memory::MemoryBreakdown};
use skillspy_heap::{clock::thread_cpu_ns, state::graph::HeapWalker};
use std::{
    sync::{Mutex, TryLockError},
    time::{Duration, Instant},
};

const SECOND: Nanos = 1_000_000_000;
/// A target that has used less CPU time than this needs no new histogram.
const LEAST_WORK_NS: Nanos = SECOND / 50;
/// In the first minute, and from then on.
const BREAKDOWN_INTERVALS_NS: [Nanos; 2] = [SECOND / 2, SECOND];
/// Reading the breakdown takes at most one part in this many of a core.
const BREAKDOWN_REST_FACTOR: u64 = 200;
/// Histograms are half the trace's age apart, within these.
const HISTOGRAM_INTERVALS_NS: [Nanos; 2] = [5 * SECOND, 300 * SECOND];

/// A histogram takes some megabytes, so all traces of one tracer take turns.
static HISTOGRAM_LOCK: Mutex<()> = Mutex::new(());

/// How much of the tracer's time the heap histograms may take.
pub struct Pace {
    /// A histogram rests this many times as long as it ran.
    rest_factor: u64,
    /// The last one delays the exit, and is left out if it would take longer.
    closing: Duration,
}

pub const BESIDE_OTHER_WORK: Pace = Pace { rest_factor: 200, closing: Duration::from_millis(500) };
pub const ALONE: Pace = Pace { rest_factor: 20, closing: Duration::from_secs(3) };

/// The memory thread's state.
pub struct MemoryPoller {
    memory_reader: MemoryReader,
    isolates: Vec<u64>,
    last: Option<MemoryBreakdown>,
    due_ns: Nanos,
}

/// An idle Node still runs a timer now and then.
fn has_worked(then_ns: Option<u64>, now_ns: Option<u64>) -> bool {
    then_ns.zip(now_ns).is_none_or(|(then_ns, now_ns)| now_ns >= then_ns + LEAST_WORK_NS)
}

/// How soon to look again when a histogram is due, but the target has not worked or another trace is
/// taking one.
fn retry_ns(cadence: Cadence) -> Nanos {
    match cadence {
        Cadence::Full => SECOND / 20,
        Cadence::Dormant => SECOND / 4,
        Cadence::Quiet => SECOND,
    }
}

pub fn events_of(breakdown: MemoryBreakdown) -> Vec<Event> {
    let MemoryBreakdown { at_ns, rss_bytes, limit_bytes, .. } = breakdown;
    vec![Event::Memory { at_ns, rss_bytes, limit_bytes }, Event::MemoryBreakdown(breakdown.into())]
}

impl MemoryPoller {
    /// Reads the first memory breakdown.
    pub fn open(
        memory_reader: MemoryReader,
        heap_walker: &HeapWalker,
        context: &TraceContext,
    ) -> Self {
        let mut memory_poller =
            Self { memory_reader, isolates: heap_walker.isolates().into(), last: None, due_ns: 0 };
        memory_poller.read_if_due(context);
        memory_poller
    }

    fn read_if_due(&mut self, context: &TraceContext) {
        let now_ns = context.now();
        let cpu_before_ns = thread_cpu_ns();
        if now_ns >= self.due_ns && !context.stop_if_replaced() {
            let breakdown = self.memory_reader.read(&self.isolates, now_ns);
            let rest_ns = (thread_cpu_ns() - cpu_before_ns) * BREAKDOWN_REST_FACTOR;
            self.due_ns = now_ns
                + BREAKDOWN_INTERVALS_NS[usize::from(now_ns > 60 * SECOND)]
                    .max(rest_ns.min(10 * SECOND));
            context.send(breakdown.clone().map(events_of).unwrap_or_default());
            self.last = breakdown.or(self.last.take());
        }
    }

    fn take_histogram(
        &mut self,
        heap_walker: &mut HeapWalker,
        context: &TraceContext,
        go_on: &dyn Fn() -> bool,
    ) {
        let at_ns = context.now();
        let histogram = heap_walker.histogram(&|| context.process.cpu_ns(), &mut || {
            self.read_if_due(context);
            go_on()
        });
        self.isolates = heap_walker.isolates().into();
        // A heap that is being torn down reads as empty.
        if let Some(mut histogram) = histogram
            && context.process.rss_bytes().is_some()
            && !context.stop_if_replaced()
        {
            histogram.at_ns = at_ns;
            context.send(vec![Event::HeapHistogram(histogram.into())]);
        }
    }

    pub fn run(
        mut self,
        mut heap_walker: HeapWalker,
        pace: &Pace,
        inbox: &Inbox<MemoryMessage>,
        context: &TraceContext,
    ) {
        let mut cadence = Cadence::default();
        let started_ns = context.now();
        let mut due_ns = started_ns;
        // What the last histogram took, and the target's CPU clock at it.
        let mut took_ns = 0;
        let mut counted_at = None;
        while !context.is_stopping() {
            self.read_if_due(context);
            let cpu_ns = context.process.cpu_ns();
            let turn = (context.now() >= due_ns && has_worked(counted_at, cpu_ns))
                .then(|| HISTOGRAM_LOCK.try_lock());
            if turn.as_ref().is_some_and(|turn| !matches!(turn, Err(TryLockError::WouldBlock))) {
                let cpu_before_ns = thread_cpu_ns();
                if counted_at.is_some() {
                    heap_walker.rescan();
                }
                self.take_histogram(&mut heap_walker, context, &|| !context.is_stopping());
                (took_ns, counted_at) = (thread_cpu_ns() - cpu_before_ns, cpu_ns);
                let interval_ns = ((context.now() - started_ns) / 2)
                    .clamp(HISTOGRAM_INTERVALS_NS[0], HISTOGRAM_INTERVALS_NS[1]);
                due_ns = context.now() + interval_ns.max(took_ns * pace.rest_factor);
            }
            drop(turn);
            allocator::tidy_this_thread();

            let now_ns = context.now();
            let histogram_ns = if due_ns > now_ns { due_ns } else { now_ns + retry_ns(cadence) };
            let pause = Duration::from_nanos(self.due_ns.min(histogram_ns).saturating_sub(now_ns));
            match inbox.next_before(Instant::now() + pause) {
                Some(MemoryMessage::Cadence(new)) => cadence = new,
                Some(MemoryMessage::Stop) | None => {}
            }
        }
        if context.stop_if_replaced() {
            return;
        }
        let deadline = Instant::now() + pace.closing;
        let is_stale =
            context.process.cpu_ns() != counted_at && Duration::from_nanos(took_ns) < pace.closing;
        if is_stale
            && !context.target_has_exited()
            && !matches!(HISTOGRAM_LOCK.try_lock(), Err(TryLockError::WouldBlock))
        {
            self.take_histogram(&mut heap_walker, context, &|| {
                Instant::now() < deadline && !context.target_has_exited()
            });
        }
        self.due_ns = 0;
        self.read_if_due(context);
        if context.target_has_exited() {
            let death = Event::Death {
                at_ns: context.now(),
                oom_kill: self.memory_reader.has_seen_oom_kill(),
            };
            context.send(
                self.last
                    .map(|breakdown| Event::MemoryBreakdown(breakdown.into()))
                    .into_iter()
                    .chain([death])
                    .collect(),
            );
        }
    }
}
