//! Decides when the heap is read. Each kind of read gets a bounded share of the tracer's time.

use super::{link::Link, watch::Watch};
use crate::{
    event::{Event, Nanos},
    state::{Depth, StateReader},
    target::{Process, Target},
};
use anyhow::Result;
use std::time::{Duration, Instant};

/// A task rests this many times as long as it ran.
const REST_FACTOR: u32 = 12;
const WEIGHING_LIMIT: Duration = Duration::from_secs(5);
/// For each of the last reads, which delay the exit.
const CLOSING_LIMIT: Duration = Duration::from_millis(500);
const TRUNCATED: &str = "the heap holds more state than is kept track of: some of it is not listed";

struct Task {
    interval: Duration,
    ended: Instant,
    took: Duration,
}

impl Task {
    fn every(milliseconds: u64) -> Self {
        Self {
            interval: Duration::from_millis(milliseconds),
            ended: Instant::now(),
            took: Duration::ZERO,
        }
    }

    fn has_rested(&self, factor: u32) -> bool {
        self.ended.elapsed() >= self.took * factor
    }

    fn is_due(&self) -> bool {
        self.ended.elapsed() >= self.interval && self.has_rested(REST_FACTOR)
    }

    fn run<T>(&mut self, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = work();
        (self.ended, self.took) = (Instant::now(), started.elapsed());
        result
    }
}

/// Returns false if a scope has moved.
fn measure(
    state: &mut StateReader,
    process: &Process,
    depth: Depth,
    at_ns: Nanos,
    events: &mut Vec<Event>,
) -> bool {
    let limit_bytes = (depth == Depth::All).then(|| process.memory_limit()).flatten();
    events.extend(process.rss_bytes().map(|rss_bytes| Event::Memory {
        at_ns,
        rss_bytes,
        limit_bytes,
    }));
    state.poll(depth, at_ns, &mut |event| events.push(event))
}

/// The state as it is now, with no probes.
pub fn snapshot(target: &Target, internals: bool) -> Result<Vec<Event>> {
    let mut state = StateReader::open(target.heap(), target.main_script().as_deref(), internals)
        .map_err(|error| target.unreadable(&error))?;
    let mut events = Vec::new();
    if !measure(&mut state, &target.process, Depth::All, 0, &mut events) {
        state.survey();
        measure(&mut state, &target.process, Depth::All, 0, &mut events);
    }
    state.weigh(0, &|| true, &mut |event| events.push(event));
    events.extend(state.is_truncated().then(|| Event::BlindSpot { text: TRUNCATED.into() }));
    Ok(events)
}

pub fn first(state: &mut StateReader, link: &Link) {
    let mut events = Vec::new();
    measure(state, &link.process, Depth::All, link.now(), &mut events);
    link.send(events);
}

pub fn run(mut state: StateReader, mut watch: Watch, link: &Link) {
    let (mut likely, mut all) = (Task::every(500), Task::every(2000));
    let (mut survey, mut weigh) = (Task::every(5000), Task::every(0));
    let mut all_found = true;
    while !link.is_stopping() {
        let mut events = Vec::new();
        if survey.is_due() || (!all_found && survey.has_rested(2)) {
            survey.run(|| state.survey());
            watch.adopt(&state, link);
            all_found = true;
        } else if all.is_due() {
            all_found =
                all.run(|| measure(&mut state, &link.process, Depth::All, link.now(), &mut events));
        } else if likely.is_due() {
            all_found &= likely
                .run(|| measure(&mut state, &link.process, Depth::Likely, link.now(), &mut events));
        } else if weigh.is_due() {
            let deadline = Instant::now() + WEIGHING_LIMIT;
            let go_on = || Instant::now() < deadline && !link.is_stopping();
            weigh.run(|| state.weigh(link.now(), &go_on, &mut |event| events.push(event)));
            weigh.interval = Duration::from_secs(2);
        }
        watch.step(&state, link);
        send_if_alive(events, link);
    }

    let mut events = Vec::new();
    if !link.target_has_exited() {
        if survey.took < CLOSING_LIMIT {
            state.survey();
        }
        measure(&mut state, &link.process, Depth::All, link.now(), &mut events);
        let deadline = Instant::now() + CLOSING_LIMIT;
        state.weigh(link.now(), &|| Instant::now() < deadline, &mut |event| events.push(event));
    }
    send_if_alive(events, link);
    link.send(Vec::from_iter(
        state.is_truncated().then(|| Event::BlindSpot { text: TRUNCATED.into() }),
    ));
}

/// A heap that is being torn down reads as if all its state had shrunk.
fn send_if_alive(mut events: Vec<Event>, link: &Link) {
    if link.process.rss_bytes().is_none() {
        events.clear();
    }
    link.send(events);
}
