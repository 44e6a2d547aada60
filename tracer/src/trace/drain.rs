//! Moves records from the ring, and changes from the polls, through `capture`.
//!
//! It polls the ring: a wake-up would cost the target.

use super::{link::Link, watch::Batch};
use crate::{capture::Capture, event::Nanos, probe::Ring};
use std::{sync::mpsc::Receiver, thread, time::Duration};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
const RECORDS_PER_BATCH: usize = 4096;
/// How long a suspect keeps its watchpoint.
const TURN_NS: Nanos = 400_000_000;

pub fn run(mut ring: Ring, mut capture: Capture, changes: &Receiver<Batch>, link: &Link) {
    let (mut early, mut turn_ends_ns): (Option<Batch>, Nanos) = (None, 0);
    // What state held at attach must be known before any traffic is judged against it.
    changes
        .try_iter()
        .take(1)
        .flat_map(|(_, batch)| batch)
        .for_each(|change| capture.flow.on_change(change));
    loop {
        let (is_last_round, started_ns) = (link.probes_are_off(), link.now());
        let idle =
            ring.drain(RECORDS_PER_BATCH, |header, record| capture.on_record(header, record));
        if let Some(counters) = idle {
            capture.on_idle(link.now(), counters);
        }
        // A change counts only after the traffic that caused it.
        let seen_ns = if idle.is_some() { started_ns } else { capture.last_ns() };
        early = early.or_else(|| changes.try_recv().ok());
        while let Some((_, batch)) = early.take_if(|(at_ns, _)| *at_ns <= seen_ns) {
            batch.into_iter().for_each(|change| capture.flow.on_change(change));
            early = changes.try_recv().ok();
        }
        let is_end = is_last_round && idle.is_some();
        capture.flow.advance(if is_end { Nanos::MAX } else { seen_ns });
        link.send(capture.take_events());
        if is_end {
            return;
        }

        link.notices.last_owned_reply_ns.post(capture.last_owned_reply_ns());
        if std::mem::take(&mut capture.flow.wants_hurry) {
            link.notices.hurry.post(true);
        }
        if started_ns >= turn_ends_ns {
            turn_ends_ns = started_ns + TURN_NS;
            let seated: Vec<u64> = link.notices.aims.read().iter().map(|aim| aim.spot).collect();
            link.notices.suspects.post(Some(capture.flow.suspects.rotate(&seated)));
        }
        if idle.is_some() {
            thread::sleep(POLL_INTERVAL);
        }
    }
}
