//! Moves records from the ring through `capture`. It polls: a wake-up would cost the target.

use super::link::Link;
use crate::{capture::Capture, probe::Ring};
use std::{thread, time::Duration};

const POLL_INTERVAL: Duration = Duration::from_millis(5);
const RECORDS_PER_BATCH: usize = 4096;

pub fn run(mut ring: Ring, mut capture: Capture, link: &Link) {
    loop {
        let is_last_round = link.probes_are_off();
        let idle =
            ring.drain(RECORDS_PER_BATCH, |header, record| capture.on_record(header, record));
        if let Some(counters) = idle {
            capture.on_idle(link.now(), counters);
        }
        link.send(capture.take_events());
        match idle {
            Some(_) if is_last_round => return,
            Some(_) => thread::sleep(POLL_INTERVAL),
            None => {}
        }
    }
}
