//! Decides when the heap is read. Each kind of read gets a bounded share of the tracer's time.

use super::{context::TraceContext, poller::StatePoller, source_lines::SourceLineQueue};
use crate::allocator;
use skillspy_event::{Event, Nanos, gaps::GapCode};
use skillspy_heap::{
    clock::thread_cpu_ns,
    state::{Depth, StateReader},
};
use std::time::{Duration, Instant};

/// A task rests this many times as long as it ran, or less if it is urgent.
const REST_FACTOR: u32 = 100;
const URGENT_REST_FACTOR: u32 = 12;
/// Surveys grow further apart while they find nothing new, from the first of these to the second.
const SURVEY_INTERVALS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
/// Surveys that are closer than this do not look for new modules.
const SCAN_INTERVAL_NS: Nanos = 15_000_000_000;
const WEIGHING_LIMIT: Duration = Duration::from_secs(5);
/// For the last survey and the last poll, and twice this for the last weighing. They delay the exit.
const CLOSING_LIMIT: Duration = Duration::from_millis(500);
const REPLACED: &str =
    "the target replaced itself with another program (execve), and nothing after that is traced";

struct Task {
    interval: Duration,
    rest_factor: u32,
    started_ns: Nanos,
    ended: Instant,
    /// CPU time.
    took: Duration,
}

impl Task {
    fn every(interval: Duration, rest_factor: u32) -> Self {
        Self { interval, rest_factor, started_ns: 0, ended: Instant::now(), took: Duration::ZERO }
    }

    fn has_rested(&self, factor: u32) -> bool {
        self.ended.elapsed() >= self.took * factor
    }

    /// Nothing can have changed unless the target has run since the last time.
    fn is_due(&self, poller: &StatePoller) -> bool {
        self.ended.elapsed() >= self.interval
            && self.has_rested(self.rest_factor)
            && poller.active_ns() >= self.started_ns
    }

    fn run<T>(&mut self, context: &TraceContext, work: impl FnOnce() -> T) -> T {
        self.started_ns = context.now();
        let cpu_before_ns = thread_cpu_ns();
        let result = work();
        self.ended = Instant::now();
        self.took = Duration::from_nanos(thread_cpu_ns() - cpu_before_ns);
        result
    }
}

/// Returns false if a scope has moved.
fn measure(state: &mut StateReader, depth: Depth, at_ns: Nanos, events: &mut Vec<Event>) -> bool {
    state.poll(depth, at_ns, &mut |event| events.push(event))
}

pub fn first(state: &mut StateReader, context: &TraceContext) {
    let mut events = Vec::new();
    measure(state, Depth::All, context.now(), &mut events);
    events.extend(state.script_cache().blind_spots());
    context.notices.has_workers.post(state.has_workers());
    context.send(events);
}

pub fn run(mut state: StateReader, mut poller: StatePoller, context: &TraceContext) {
    let mut likely = Task::every(Duration::from_millis(500), URGENT_REST_FACTOR);
    let mut all = Task::every(Duration::from_secs(2), 3 * REST_FACTOR);
    let mut survey = Task::every(SURVEY_INTERVALS[0], URGENT_REST_FACTOR);
    let mut measure_bytes = Task::every(Duration::ZERO, REST_FACTOR);
    let (mut quote, mut source_lines) =
        (Task::every(Duration::ZERO, REST_FACTOR), SourceLineQueue::default());
    let (mut all_found, mut weighing, mut scanned_ns) = (true, Depth::All, 0);
    while !context.is_stopping() && !context.stop_if_replaced() {
        let mut events = Vec::new();
        source_lines.want(context.notices.wanted_lines.take());
        let is_wanted = (poller.wants_survey || !state.has_held_still())
            && survey.has_rested(URGENT_REST_FACTOR);
        if survey.is_due(&poller) || is_wanted || (!all_found && survey.has_rested(2)) {
            let is_routine =
                all_found && !is_wanted && context.now() < scanned_ns + SCAN_INTERVAL_NS;
            scanned_ns = if is_routine { scanned_ns } else { context.now() };
            let found_more = survey
                .run(context, || state.survey(if is_routine { Depth::Likely } else { Depth::All }));
            survey.interval = if found_more {
                SURVEY_INTERVALS[0]
            } else {
                (3 * survey.interval).min(SURVEY_INTERVALS[1])
            };
            poller.adopt(&state, context);
            source_lines.on_survey();
            if state.has_workers() {
                context.notices.has_workers.post(true);
            }
            (all_found, poller.wants_survey) = (true, false);
        } else if all.is_due(&poller) {
            all_found =
                all.run(context, || measure(&mut state, Depth::All, context.now(), &mut events));
        } else if likely.is_due(&poller) {
            all_found &= likely
                .run(context, || measure(&mut state, Depth::Likely, context.now(), &mut events));
        } else if source_lines.is_waiting() && quote.has_rested(REST_FACTOR) {
            quote.run(context, || source_lines.read_next(&state, &mut events));
        } else if measure_bytes.is_due(&poller) {
            let deadline = Instant::now() + WEIGHING_LIMIT;
            let go_on = || Instant::now() < deadline && !context.is_stopping();
            measure_bytes.run(context, || {
                state
                    .measure_bytes(weighing, context.now(), &go_on, &mut |event| events.push(event))
            });
            (measure_bytes.interval, measure_bytes.rest_factor, weighing) = (
                Duration::from_secs(2),
                if poller.has_reader() { URGENT_REST_FACTOR } else { REST_FACTOR / 2 },
                Depth::Likely,
            );
        }
        if !all_found || !state.has_held_still() {
            poller.report_move(context);
        }
        poller.step(&state, context);
        allocator::tidy_this_thread();

        send_if_alive(events, context);
    }

    let mut events = Vec::new();
    if context.stop_if_replaced() {
        return context.send(vec![Event::blind_spot(GapCode::Exec, REPLACED)]);
    }
    if !context.target_has_exited() {
        if survey.took < CLOSING_LIMIT {
            state.survey(Depth::All);
        }
        measure(&mut state, Depth::All, context.now(), &mut events);
        let deadline = Instant::now() + 2 * CLOSING_LIMIT;
        state.measure_bytes(
            Depth::All,
            context.now(),
            &|| Instant::now() < deadline,
            &mut |event| events.push(event),
        );
        let notices = &context.notices;
        wait_until(|| notices.is_drained.read() || notices.wants_last_poll.read());
        if notices.wants_last_poll.read() {
            poller.close(&state, context, CLOSING_LIMIT);
            wait_until(|| notices.is_drained.read());
        }
        let deadline = Instant::now() + CLOSING_LIMIT;
        source_lines.on_survey();
        source_lines.want(context.notices.wanted_lines.take());
        while Instant::now() < deadline && source_lines.read_next(&state, &mut events).is_some() {}
    }
    send_if_alive(events, context);
    context.send(state.blind_spots().collect());
}

/// For `CLOSING_LIMIT` at most.
fn wait_until(is_done: impl Fn() -> bool) {
    let deadline = Instant::now() + CLOSING_LIMIT;
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A heap that is being torn down reads as if all its state had shrunk.
fn send_if_alive(mut events: Vec<Event>, context: &TraceContext) {
    if !events.is_empty() && (context.process.rss_bytes().is_none() || context.stop_if_replaced()) {
        events.clear();
    }
    context.send(events);
}
