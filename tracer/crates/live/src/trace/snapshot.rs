//! One look at a process, with no probes.

use super::accounts;
use crate::target::{Target, ledger::Accountant, statistics::Gauge};
use anyhow::{Result, anyhow, ensure};
use skillspy_event::Event;
use skillspy_heap::state::{
    Depth, StateReader,
    graph::{Found, Needle},
};
use std::thread;

const MAX_RETRIES: usize = 3;

fn open(target: &Target, internals: bool) -> Result<StateReader> {
    StateReader::open(target.heap(), target.atlas(), internals)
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

/// Its state, its ledger and a census, all at this time.
pub fn snapshot(target: &Target, internals: bool, at_ns: u64) -> Result<Vec<Event>> {
    let (mut state, mut events) = (open(target, internals)?, Vec::new());
    let mut all_found = state.poll(Depth::All, at_ns, &mut |event| events.push(event));
    for _ in 0..MAX_RETRIES {
        if !all_found || !state.has_held_still() {
            state.survey(Depth::All);
            all_found = state.poll(Depth::All, at_ns, &mut |event| events.push(event));
        }
    }
    let mut accountant = Accountant::new(target);
    let (mut chart, process) =
        (state.chart(accountant.gauge.map(|gauge| gauge.heap_offset)), &target.process);
    events
        .extend(accountant.read(chart.isolates(), at_ns).into_iter().flat_map(accounts::events_of));
    let census = thread::scope(|scope| {
        let census = scope.spawn(move || chart.census(&|| process.cpu_ns(), &mut || true));
        state.weigh(Depth::All, at_ns, &|| true, &mut |event| events.push(event));
        census.join().map_err(|_| anyhow!("the census failed. Please report the lines above"))
    })?;
    events
        .extend(census.map(|census| {
            Event::Census(skillspy_event::memory::Census { at_ns, ..census }.into())
        }));
    events.extend(state.blind_spots());
    check_alive(target).map(|()| events)
}

pub fn find(target: &Target, needle: &Needle) -> Result<Found> {
    let mut chart =
        open(target, false)?.chart(Gauge::of(&target.binary).map(|gauge| gauge.heap_offset));
    let found = chart.find(needle, target.environ(), &|| target.process.cpu_ns());
    check_alive(target).map(|()| found)
}
