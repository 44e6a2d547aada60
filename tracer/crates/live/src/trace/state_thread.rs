//! The state thread: decides when the heap is read. Each kind of read gets a bounded share of the tracer's time.
//!
//! A *survey* searches the heap for places. Between the longer tasks, `StatePoller` polls what they hold.

use super::{
    context::TraceContext,
    heap_budget::Work,
    inbox::Inbox,
    messages::{Cadence, StateMessage},
    poller::{Pause, StatePoller},
    searches::Searches,
    state_inbox::StateInbox,
};
use crate::allocator;
use skillspy_event::{Event, Nanos, gaps::GapCode};
use skillspy_heap::{
    clock::thread_cpu_ns,
    state::{Depth, StateReader},
};
use std::time::{Duration, Instant};
use tracing::debug;

/// A survey that a crossing calls for rests this many times as long as it ran, whatever the budget.
const URGENT_REST_FACTOR: u32 = 12;
/// The same for one after a scope has moved, since its state cannot be read until then. The first
/// factor is for a survey that takes less than `QUICK_SURVEY`.
const MOVED_REST_FACTORS: [u32; 2] = [2, 30];
const QUICK_SURVEY: Duration = Duration::from_millis(150);
/// The same for reading source lines, of which there are only so many.
const LINES_REST_FACTOR: u32 = 100;
/// Surveys grow further apart while they find nothing new, from the first of these to the second.
const SURVEY_INTERVALS: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
/// With no traffic, a survey waits until the target has used this much CPU time. An idle Node runs timers.
const LEAST_WORK_NS: Nanos = 50_000_000;
/// Surveys that are closer than this do not look for new modules.
const SCAN_INTERVAL_NS: Nanos = 15_000_000_000;
/// Measuring bytes is cut short after twice as long as it last took, within these. What has changed is
/// measured first.
const MEASURING_LIMITS: [Duration; 2] = [Duration::from_millis(40), Duration::from_secs(5)];
/// For the last survey and the last poll. They delay the exit.
const CLOSING_LIMIT: Duration = Duration::from_millis(500);
/// For the last measuring of bytes: of places that have kept their size, and of those that have not. The
/// severity of a growth depends on its bytes.
const CLOSING_BYTES_LIMITS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// For the searches that are due at the end. It is enough for a few in a heap of some tens of megabytes.
const CLOSING_SEARCH_LIMIT: Duration = Duration::from_secs(2);
/// The target can run without making a record, so its CPU clock is read this often even while it is quiet.
const QUIET_INTERVAL: Duration = Duration::from_millis(400);
const REPLACED: &str =
    "the target replaced itself with another program (execve), and nothing after that is traced";

/// One kind of read, and when it last ran.
struct Task {
    interval: Duration,
    work: Work,
    started_ns: Nanos,
    ended: Instant,
    /// CPU time.
    took: Duration,
}

impl Task {
    fn every(interval: Duration, work: Work) -> Self {
        Self { interval, work, started_ns: 0, ended: Instant::now(), took: Duration::ZERO }
    }

    fn has_rested(&self, factor: u32) -> bool {
        self.ended.elapsed() >= self.took * factor
    }

    fn rest_left(&self, factor: u32) -> Duration {
        (self.took * factor).saturating_sub(self.ended.elapsed())
    }

    /// `None` if the target has not run since the last time, so that nothing can have changed.
    fn due_in(&self, poller: &StatePoller) -> Option<Duration> {
        let rest = poller.budget.rest(self.work, self.took, poller.active_ns());
        (poller.active_ns() >= self.started_ns)
            .then(|| self.interval.max(rest).saturating_sub(self.ended.elapsed()))
    }

    fn moved_rest_factor(&self) -> u32 {
        MOVED_REST_FACTORS[usize::from(self.took > QUICK_SURVEY)]
    }

    fn is_due(&self, poller: &StatePoller) -> bool {
        self.due_in(poller) == Some(Duration::ZERO)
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

/// Takes the first sizes.
pub fn first(state: &mut StateReader, context: &TraceContext) {
    let mut events = Vec::new();
    measure(state, Depth::All, context.now(), &mut events);
    events.extend(state.script_cache().blind_spots());
    send_if_alive(events, context);
}

pub fn run(
    mut state: StateReader,
    mut poller: StatePoller,
    inbox: Inbox<StateMessage>,
    context: &TraceContext,
) {
    let mut inbox = StateInbox::new(inbox);
    let mut likely = Task::every(Duration::from_millis(500), Work::Sizes);
    let mut all = Task::every(Duration::from_secs(2), Work::LibrarySizes);
    let mut survey = Task {
        took: poller.budget.first_survey(),
        ..Task::every(SURVEY_INTERVALS[0], Work::Surveys)
    };
    let mut measure_bytes = Task::every(Duration::ZERO, Work::Bytes);
    let mut read_lines = Task::every(Duration::ZERO, Work::Bytes);
    let mut searches = Searches::default();
    let mut all_found = true;
    let mut bytes_depth = Depth::All;
    let mut scanned_ns = 0;
    // The target's CPU clock at the last survey, or `None` if there may have been traffic since.
    let mut surveyed_at_cpu_ns = None;
    while context.goes_on() {
        if let Some(answer) = searches.step(&state, &mut inbox.searches) {
            poller.adopt_holders(&mut state, answer, context);
            context.mail.drain_waker.wake();
        }
        let mut events = Vec::new();
        if state.has_workers() {
            context.roster.note_workers();
        }
        poller.leave_out_traced_workers(&mut state, context);
        let torn_rest_factor = URGENT_REST_FACTOR.max(survey.moved_rest_factor());
        let is_wanted = (poller.wants_survey && survey.has_rested(URGENT_REST_FACTOR))
            || (!state.has_held_still() && survey.has_rested(torn_rest_factor));
        surveyed_at_cpu_ns = surveyed_at_cpu_ns.filter(|_| inbox.cadence != Cadence::Full);
        let has_worked = surveyed_at_cpu_ns
            .zip(poller.target_cpu_ns())
            .is_none_or(|(then_ns, now_ns)| now_ns >= then_ns + LEAST_WORK_NS);
        if (has_worked && survey.is_due(&poller))
            || is_wanted
            || (!all_found && survey.has_rested(survey.moved_rest_factor()))
        {
            let is_routine =
                all_found && !is_wanted && context.now() < scanned_ns + SCAN_INTERVAL_NS;
            scanned_ns = if is_routine { scanned_ns } else { context.now() };
            surveyed_at_cpu_ns = poller.target_cpu_ns();
            let found_more = survey
                .run(context, || state.survey(if is_routine { Depth::Likely } else { Depth::All }));
            survey.interval = if found_more {
                SURVEY_INTERVALS[0]
            } else {
                (3 * survey.interval).min(SURVEY_INTERVALS[1])
            };
            debug!(took = ?survey.took, is_routine, is_wanted, all_found, "a survey has ended");
            poller.adopt(&state, context);
            inbox.source_lines.on_survey();
            (all_found, poller.wants_survey) = (true, false);
        } else if all.is_due(&poller) {
            all_found =
                all.run(context, || measure(&mut state, Depth::All, context.now(), &mut events));
            poller.adopt_changed(&state, context);
        } else if likely.is_due(&poller) {
            all_found &= likely
                .run(context, || measure(&mut state, Depth::Likely, context.now(), &mut events));
        } else if inbox.source_lines.is_waiting() && read_lines.has_rested(LINES_REST_FACTOR) {
            read_lines.run(context, || inbox.source_lines.read_next(&state, &mut events));
        } else if context.is_main() && measure_bytes.is_due(&poller) {
            let deadline = Instant::now()
                + (2 * measure_bytes.took).clamp(MEASURING_LIMITS[0], MEASURING_LIMITS[1]);
            let go_on = |_| Instant::now() < deadline && !context.is_stopping();
            measure_bytes.run(context, || {
                state.measure_bytes(bytes_depth, context.now(), &go_on, &mut |event| {
                    events.push(event)
                })
            });
            (measure_bytes.interval, bytes_depth) = (Duration::from_secs(2), Depth::Likely);
        }
        if !all_found || !state.has_held_still() {
            poller.report_move(context);
        }
        let pause = poller.step(&state, &mut inbox, context);
        allocator::tidy_this_thread();
        send_if_alive(events, context);

        match pause {
            Pause::Rest(duration) => inbox.rest(duration),
            Pause::UntilMessage => {
                let due_in = [
                    likely.due_in(&poller),
                    all.due_in(&poller),
                    survey.due_in(&poller).filter(|_| has_worked),
                    measure_bytes.due_in(&poller).filter(|_| context.is_main()),
                    poller.wants_survey.then(|| survey.rest_left(URGENT_REST_FACTOR)),
                    (!state.has_held_still()).then(|| survey.rest_left(torn_rest_factor)),
                    (!all_found).then(|| survey.rest_left(survey.moved_rest_factor())),
                    inbox
                        .source_lines
                        .is_waiting()
                        .then(|| read_lines.rest_left(LINES_REST_FACTOR)),
                    searches.due_in(&inbox.searches),
                ];
                inbox.wait(due_in.into_iter().flatten().fold(QUIET_INTERVAL, Duration::min));
            }
        }
    }
    // With no probes, no other thread passes an interrupt on to the memory thread.
    context.stop();
    close(state, poller, searches, inbox, survey.took, context);
}

/// Reads everything once more. `survey_took` is the CPU time of the latest survey.
fn close(
    mut state: StateReader,
    mut poller: StatePoller,
    mut searches: Searches,
    mut inbox: StateInbox,
    survey_took: Duration,
    context: &TraceContext,
) {
    let mut events = Vec::new();
    if context.stop_if_replaced() {
        return context.send(vec![Event::blind_spot(GapCode::Exec, REPLACED)]);
    }
    if !context.target_has_exited() {
        if survey_took < CLOSING_LIMIT {
            state.survey(Depth::All);
        }
        measure(&mut state, Depth::All, context.now(), &mut events);
        let started = Instant::now();
        state.measure_bytes(
            Depth::All,
            context.now(),
            &|has_changed| {
                context.is_main()
                    && started.elapsed() < CLOSING_BYTES_LIMITS[usize::from(has_changed)]
            },
            &mut |event| events.push(event),
        );
        if poller.has_reader() {
            inbox.wait_until(CLOSING_LIMIT, |inbox| inbox.is_drained || inbox.wants_last_poll);
        }
        if inbox.wants_last_poll {
            poller.poll_all(&state, context, CLOSING_LIMIT);
            let deadline = Instant::now() + CLOSING_SEARCH_LIMIT;
            while let Some(answer) = searches.finish_next(&state, &mut inbox.searches, deadline) {
                poller.adopt_holders(&mut state, answer, context);
            }
            // This tells the drain thread that nothing follows.
            drop(poller);
            inbox.wait_until(CLOSING_LIMIT, |inbox| inbox.is_drained);
        }
        let deadline = Instant::now() + CLOSING_LIMIT;
        inbox.source_lines.on_survey();
        while Instant::now() < deadline && inbox.source_lines.read_next(&state, &mut events) {}
    }
    send_if_alive(events, context);
    if context.is_main() || !context.target_has_exited() {
        context.send(state.blind_spots().collect());
    }
}

/// A heap that is being torn down reads as if all its state had shrunk.
fn send_if_alive(mut events: Vec<Event>, context: &TraceContext) {
    if !context.is_main() {
        // The main thread's trace reports the sizes of all isolates.
        events.retain(|event| {
            !matches!(event, Event::Place(_) | Event::Size { .. } | Event::Bytes { .. })
        });
    }
    if !events.is_empty() && (context.process.rss_bytes().is_none() || context.stop_if_replaced()) {
        events.clear();
    }
    context.send(events);
}
