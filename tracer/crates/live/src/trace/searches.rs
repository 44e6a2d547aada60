//! Runs detection's searches of the whole heap, each on a thread of its own, so that no poll waits for one.

use super::messages::Search;
use skillspy_heap::{
    clock::thread_cpu_ns,
    state::{StateReader, graph::Holders},
};
use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
        mpsc::{Receiver, RecvTimeoutError, sync_channel},
    },
    thread,
    time::{Duration, Instant},
};

/// A search is cut short after this much CPU time, which is enough for a heap of a few gigabytes.
const MAX_CPU_NS: u64 = 20_000_000_000;
/// The next search waits this many times as long as the last took, so they get a tenth of a core at most.
const REST_FACTOR: u32 = 9;
/// How often the state thread looks for the result while it has nothing else to do.
const RESULT_INTERVAL: Duration = Duration::from_millis(5);

/// A walk of the heap takes some megabytes, so all traces of one tracer take turns.
static SEARCH_LOCK: Mutex<()> = Mutex::new(());

/// A search that is under way. Dropping it ends its thread.
struct Running {
    id: u64,
    /// The holders, and the CPU time that they took.
    result: Receiver<(Holders, Duration)>,
    is_wanted: Arc<AtomicBool>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.is_wanted.store(false, Ordering::Relaxed);
    }
}

impl Running {
    fn start(Search { id, values }: Search, state: &StateReader) -> Self {
        let (sender, result) = sync_channel(1);
        let running = Self { id, result, is_wanted: Arc::new(AtomicBool::new(true)) };
        let (mut heap_walker, is_wanted) = (state.heap_walker(None), running.is_wanted.clone());
        // If the thread cannot start, the sender is dropped and the search counts as not whole.
        let _ = thread::Builder::new().name("search".into()).spawn(move || {
            let _turn = SEARCH_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
            let mut go_on = || is_wanted.load(Ordering::Relaxed) && thread_cpu_ns() < MAX_CPU_NS;
            let holders = heap_walker.holders(&values, &mut go_on);
            // The trace may have ended meanwhile.
            let _ = sender.send((holders, Duration::from_nanos(thread_cpu_ns())));
        });
        running
    }
}

/// Starts one search at a time, and hands over its result with its id.
#[derive(Default)]
pub struct Searches {
    running: Option<Running>,
    rested: Option<Instant>,
}

impl Searches {
    /// Starts the next search if it is due. It never waits.
    pub fn step(
        &mut self,
        state: &StateReader,
        waiting: &mut VecDeque<Search>,
    ) -> Option<(u64, Holders)> {
        if self.rest_left().is_zero() {
            self.start_next(state, waiting);
        }
        self.result_within(Duration::ZERO)
    }

    /// How soon `step` may have something to do.
    pub fn due_in(&self, waiting: &VecDeque<Search>) -> Option<Duration> {
        match self.running {
            Some(_) => Some(RESULT_INTERVAL),
            None => (!waiting.is_empty()).then(|| self.rest_left()),
        }
    }

    /// Carries out the next search with no rest. `None` if there is none, or at the deadline.
    pub fn finish_next(
        &mut self,
        state: &StateReader,
        waiting: &mut VecDeque<Search>,
        deadline: Instant,
    ) -> Option<(u64, Holders)> {
        let time_left = deadline.checked_duration_since(Instant::now())?;
        self.start_next(state, waiting);
        self.result_within(time_left)
    }

    fn rest_left(&self) -> Duration {
        self.rested.map_or(Duration::ZERO, |at| at.saturating_duration_since(Instant::now()))
    }

    fn start_next(&mut self, state: &StateReader, waiting: &mut VecDeque<Search>) {
        if self.running.is_none() {
            self.running = waiting.pop_front().map(|search| Running::start(search, state));
        }
    }

    fn result_within(&mut self, limit: Duration) -> Option<(u64, Holders)> {
        let (holders, took) = match self.running.as_ref()?.result.recv_timeout(limit) {
            Ok(result) => result,
            Err(RecvTimeoutError::Timeout) => return None,
            Err(RecvTimeoutError::Disconnected) => Default::default(),
        };
        self.rested = Some(Instant::now() + took * REST_FACTOR);
        Some((self.running.take()?.id, holders))
    }
}
