//! Moves records from the ring, and changes from the polls, through `capture`.
//!
//! It polls the ring, and is woken only when that fills fast: a wake-up costs the target.

use super::{link::Link, watch::Batch};
use crate::{
    allocator,
    capture::Capture,
    event::Nanos,
    probe::{Ring, abi::WATCHPOINTS},
    wire::relay::Loans,
};
use std::{
    sync::{atomic::Ordering, mpsc::Receiver},
    time::Duration,
};

/// What an access touched must be read before it changes. Else larger batches cost less.
const QUICK_INTERVAL: Duration = Duration::from_millis(5);
const SLOW_INTERVAL: Duration = Duration::from_millis(40);
const DORMANT_AFTER_NS: Nanos = 5_000_000_000;
const RECORDS_PER_BATCH: usize = 4096;
const MAX_WANTED_LINES: usize = 1 << 14;
/// How long a suspect keeps its watchpoint.
const TURN_NS: Nanos = 400_000_000;

pub fn run(
    mut ring: Ring,
    mut capture: Capture,
    changes: &Receiver<Batch>,
    loans: Option<&Loans>,
    may_doze: bool,
    link: &Link,
) {
    let (mut early, mut turn_ends_ns): (Option<Batch>, Nanos) = (None, 0);
    let (mut last_round_ns, mut watched_ns): (Nanos, Nanos) = (0, 0);
    // A timer or a collection wakes any idle Node now and then, and is no reason to stop dozing.
    let mut traffic_ns: Nanos = 0;
    // What state held at attach must be known before any traffic is judged against it.
    changes
        .try_iter()
        .take(1)
        .flat_map(|(_, batch)| batch)
        .for_each(|change| capture.on_change(change));
    loop {
        let (is_last_round, started_ns) = (link.probes_are_off(), link.now());
        let idle = ring.drain(RECORDS_PER_BATCH, |header, record| {
            capture.on_resumption(link.resumed_ns(), header.at_ns.saturating_sub(link.origin_ns()));
            if record.activity().is_some() {
                traffic_ns = started_ns;
            }
            capture.on_record(header, record);
        });
        if let Some(counters) = idle {
            capture.on_resumption(link.resumed_ns(), started_ns);
            capture.on_idle(link.now(), counters);
        }
        // A change counts only after the traffic that caused it.
        let seen_ns = if idle.is_some() { started_ns } else { capture.last_ns() };
        let complete_ns = if is_last_round && idle.is_some() { Nanos::MAX } else { seen_ns };
        loans.into_iter().for_each(|loans| loans.complete_ns.store(complete_ns, Ordering::Release));
        early = early.or_else(|| changes.try_recv().ok());
        while let Some((_, batch)) = early.take_if(|(at_ns, _)| *at_ns <= seen_ns) {
            batch.into_iter().for_each(|change| capture.on_change(change));
            early = changes.try_recv().ok();
        }
        if complete_ns == Nanos::MAX && capture.flow.has_unplaced_crossing() {
            link.notices.wants_last_poll.post(true);
            let last = early.take().into_iter().chain(changes).flat_map(|(_, batch)| batch);
            last.for_each(|change| capture.flow.on_last_change(change));
        }
        capture.flow.advance(complete_ns);
        let events = capture.take_events();
        let mut wanted = link.notices.wanted_lines.take();
        wanted.extend(
            capture
                .take_wanted_lines()
                .into_iter()
                .take(MAX_WANTED_LINES.saturating_sub(wanted.len())),
        );
        link.notices.wanted_lines.post(wanted);
        link.send(events);
        if complete_ns == Nanos::MAX {
            return link.notices.is_drained.post(true);
        }

        link.notices.sampled_ns.post(capture.sampled_ns());
        if capture.has_seen_workers() {
            link.notices.has_workers.post(true);
        }
        if let Some(hurry) = capture.flow.hurry.take() {
            link.notices.hurry.post(link.notices.hurry.read().max(Some(hurry)));
        }
        if link.notices.is_watching.read() && link.notices.is_following.read() {
            watched_ns += started_ns - last_round_ns;
        }
        last_round_ns = started_ns;
        if started_ns >= turn_ends_ns {
            turn_ends_ns = started_ns + TURN_NS;
            let seated: Vec<u64> = link.notices.aims.read().iter().map(|aim| aim.spot).collect();
            let suspects = &mut capture.flow.suspects;
            suspects.end_turn(&seated, std::mem::take(&mut watched_ns));
            link.notices.suspects.post(Some(suspects.ranked(seen_ns)));
            link.notices
                .personal_slots
                .post(suspects.personal_slots(WATCHPOINTS as usize, seen_ns));
            link.notices.has_suspect.post(suspects.has_prime(seen_ns));
        }
        if idle.is_some() {
            let is_dormant = may_doze && started_ns > traffic_ns + DORMANT_AFTER_NS;
            let is_urgent = !is_dormant
                && (link.notices.is_following.read() || link.notices.has_suspect.read());
            link.notices.is_dormant.post(is_dormant);
            allocator::tidy_this_thread();

            ring.wait(if is_urgent { QUICK_INTERVAL } else { SLOW_INTERVAL });
        }
    }
}
