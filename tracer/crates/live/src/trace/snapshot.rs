//! One look at a process, with no probes.

use super::memory_poller;
use crate::target::{Target, breakdown::MemoryReader, statistics::Gauge};
use anyhow::{Result, anyhow, ensure};
use skillspy_event::Event;
use skillspy_heap::state::{
    Depth, StateReader,
    graph::{Found, Needle},
};
use std::thread;

const MAX_RETRIES: usize = 3;

fn open(target: &Target, internals: bool) -> Result<StateReader> {
    StateReader::open(target.heap(), target.script_cache(), internals)
        .map_err(|error| target.unreadable(&error))
}

/// A heap that is being torn down reads as empty, which is no answer.
fn check_alive(target: &Target) -> Result<()> {
    ensure!(
        target.process.rss_bytes().is_some(),
        "process {} exited while it was read",
        target.process.pid()
    );
    Ok(())
}

/// Reads the state, the memory breakdown and a heap histogram. All get the time `at_ns`.
pub fn snapshot(target: &Target, internals: bool, at_ns: u64) -> Result<Vec<Event>> {
    let mut state = open(target, internals)?;
    let mut events = Vec::new();
    let mut all_found = state.poll(Depth::All, at_ns, &mut |event| events.push(event));
    for _ in 0..MAX_RETRIES {
        if !all_found || !state.has_held_still() {
            state.survey(Depth::All);
            all_found = state.poll(Depth::All, at_ns, &mut |event| events.push(event));
        }
    }
    let mut memory_reader = MemoryReader::new(target);
    let mut heap_walker = state.heap_walker(memory_reader.gauge.map(|gauge| gauge.heap_offset));
    let process = &target.process;
    events.extend(
        memory_reader
            .read(heap_walker.isolates(), at_ns)
            .into_iter()
            .flat_map(memory_poller::events_of),
    );
    let histogram = thread::scope(|scope| {
        let histogram = scope
            .spawn(move || heap_walker.histogram(&|| at_ns, &|| process.cpu_ns(), &mut || true));
        state.measure_bytes(Depth::All, at_ns, &|_| true, &mut |event| events.push(event));
        histogram
            .join()
            .map_err(|_| anyhow!("the heap histogram failed. Please report the lines above"))
    })?;
    events.extend(histogram.map(|histogram| Event::HeapHistogram(histogram.into())));
    events.extend(state.blind_spots());
    check_alive(target).map(|()| events)
}

pub fn find(target: &Target, needle: &Needle) -> Result<Found> {
    let mut heap_walker =
        open(target, false)?.heap_walker(Gauge::of(&target.binary).map(|gauge| gauge.heap_offset));
    let found = heap_walker.find(needle, target.environ(), &|| target.process.cpu_ns());
    check_alive(target).map(|()| found)
}
