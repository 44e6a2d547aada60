//! The memory thread: reads the memory breakdown and takes heap histograms. It is apart from the state
//! thread, so that no poll of state waits for a histogram.

use super::{
    context::TraceContext,
    heap_budget::{HeapBudget, Work},
    inbox::Inbox,
    messages::{Cadence, MemoryMessage},
};
use crate::{allocator, target::breakdown::MemoryReader};
use skillspy_event::{Event, Nanos, memory::MemoryBreakdown};
use skillspy_heap::{clock::thread_cpu_ns, state::graph::HeapWalker};
use std::{
    sync::{Mutex, TryLockError},
    thread,
    time::{Duration, Instant},
};
use tracing::debug;

const SECOND: Nanos = 1_000_000_000;
/// A target that has used less CPU time than this needs no new histogram.
const LEAST_WORK_NS: Nanos = SECOND / 50;
/// In the first minute, and from then on.
const BREAKDOWN_INTERVALS_NS: [Nanos; 2] = [SECOND / 2, SECOND];
/// While a target with no children uses less CPU time than this between readings, they are ten seconds apart.
const IDLE_WORK_NS: Nanos = SECOND / 1000;
const IDLE_INTERVAL_NS: Nanos = 10 * SECOND;
/// Reading the breakdown takes at most one part in this many of a core.
const BREAKDOWN_REST_FACTOR: u64 = 200;
/// Histograms are half the trace's age apart, within these.
const HISTOGRAM_INTERVALS_NS: [Nanos; 2] = [5 * SECOND, 300 * SECOND];

/// The last histogram delays the exit, though the probes are off by then. This is enough for 2 GB.
const CLOSING_LIMIT: Duration = Duration::from_secs(12);
/// A histogram that is spread over time pauses for at most this long at once.
const MAX_PAUSE: Duration = Duration::from_millis(100);

/// A histogram takes some megabytes, so all traces of one tracer take turns.
static HISTOGRAM_LOCK: Mutex<()> = Mutex::new(());

/// The memory thread's state.
pub struct MemoryPoller {
    memory_reader: MemoryReader,
    isolates: Vec<u64>,
    last: Option<MemoryBreakdown>,
    due_ns: Nanos,
    /// The target's CPU clock at the last breakdown.
    read_at_cpu_ns: Option<Nanos>,
    budget: HeapBudget,
    /// When the first whole histogram was taken.
    first_histogram_ns: Option<Nanos>,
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
        budget: HeapBudget,
        heap_walker: &HeapWalker,
        context: &TraceContext,
    ) -> Self {
        let mut memory_poller = Self {
            memory_reader,
            isolates: heap_walker.isolates().into(),
            last: None,
            due_ns: 0,
            read_at_cpu_ns: None,
            budget,
            first_histogram_ns: None,
        };
        memory_poller.read_if_due(context);
        memory_poller
    }

    fn read_if_due(&mut self, context: &TraceContext) {
        let now_ns = context.now();
        let cpu_before_ns = thread_cpu_ns();
        if now_ns < self.due_ns {
            return;
        }
        let cpu_ns = context.process.cpu_ns();
        let is_idle =
            cpu_ns.zip(self.read_at_cpu_ns).is_some_and(|(now, then)| now < then + IDLE_WORK_NS);
        let is_recent =
            self.last.as_ref().is_some_and(|last| now_ns < last.at_ns + IDLE_INTERVAL_NS);
        if is_idle && is_recent && self.last.as_ref().is_some_and(|last| last.children.count == 0) {
            self.due_ns = now_ns + BREAKDOWN_INTERVALS_NS[1];
        } else if !context.stop_if_replaced() {
            self.read_at_cpu_ns = cpu_ns;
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
        let (now_ns, cpu_ns) = (|| context.now(), || context.process.cpu_ns());
        let histogram = heap_walker.histogram(&now_ns, &cpu_ns, &mut || {
            self.read_if_due(context);
            go_on()
        });
        self.isolates = heap_walker.isolates().into();
        // A heap that is being torn down reads as empty.
        if let Some(mut histogram) = histogram
            && context.process.rss_bytes().is_some()
            && !context.stop_if_replaced()
        {
            let at_ns = histogram.at_ns;
            histogram.since_first_ns =
                self.first_histogram_ns.map_or(0, |first_ns| at_ns - first_ns);
            self.first_histogram_ns =
                self.first_histogram_ns.or((!histogram.is_partial).then_some(at_ns));
            context.send(vec![Event::HeapHistogram(histogram.into())]);
        }
    }

    /// Takes a histogram within the budget, and returns its CPU time.
    fn take_paced_histogram(
        &mut self,
        heap_walker: &mut HeapWalker,
        context: &TraceContext,
    ) -> Duration {
        let (budget, started, cpu_before_ns) = (self.budget, Instant::now(), thread_cpu_ns());
        self.take_histogram(heap_walker, context, &|| {
            let due = budget.histogram_duration(thread_cpu_ns() - cpu_before_ns);
            while started.elapsed() < due && !context.is_stopping() {
                thread::sleep(due.saturating_sub(started.elapsed()).min(MAX_PAUSE));
            }
            !context.is_stopping()
        });
        Duration::from_nanos(thread_cpu_ns() - cpu_before_ns)
    }

    /// `work` says which part of the budget the histograms get.
    pub fn run(
        mut self,
        mut heap_walker: HeapWalker,
        work: Work,
        inbox: &Inbox<MemoryMessage>,
        context: &TraceContext,
    ) {
        let mut cadence = Cadence::default();
        let started_ns = context.now();
        let mut due_ns = started_ns;
        // The target's CPU clock at the last histogram.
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
                let scan = Duration::from_nanos(thread_cpu_ns() - cpu_before_ns);
                let took = scan + self.take_paced_histogram(&mut heap_walker, context);
                debug!(?took, "a heap histogram has ended");
                // Growth is measured from the first whole histogram, so that gets a second try soon.
                let is_retried = counted_at.is_none() && self.first_histogram_ns.is_none();
                // One that the end of the trace has cut short must be taken again.
                counted_at = cpu_ns.filter(|_| !context.is_stopping());
                let interval_ns = ((context.now() - started_ns) / 2)
                    .clamp(HISTOGRAM_INTERVALS_NS[0], HISTOGRAM_INTERVALS_NS[1]);
                let rest_ns = self.budget.rest(work, took, Nanos::MAX).as_nanos() as Nanos;
                let wait_ns = if is_retried { interval_ns } else { interval_ns.max(rest_ns) };
                due_ns = context.now().saturating_add(wait_ns);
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
        let deadline = Instant::now() + CLOSING_LIMIT;
        if context.process.cpu_ns() != counted_at
            && !context.target_has_exited()
            && !matches!(HISTOGRAM_LOCK.try_lock(), Err(TryLockError::WouldBlock))
        {
            self.take_histogram(&mut heap_walker, context, &|| {
                Instant::now() < deadline && !context.target_has_exited()
            });
        }
        (self.due_ns, self.read_at_cpu_ns) = (0, None);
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
