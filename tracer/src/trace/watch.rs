//! The survey thread's quick work: polls what the state holds, and finds the suspects' addresses.

use super::link::Link;
use crate::{
    clock::thread_cpu_ns,
    event::Nanos,
    probe::abi::{Aim, WATCHED_MAPS, WATCHPOINTS},
    state::{
        StateReader,
        contents::{Change, Contents, Lane},
    },
};
use std::{
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    thread,
    time::Duration,
};

const MILLISECOND: Nanos = 1_000_000;
const MIN_PAUSE_NS: Nanos = 2 * MILLISECOND;
const MAX_STEP_NS: Nanos = 10 * MILLISECOND;
const UNLIKELY_STEP_NS: Nanos = MILLISECOND / 10;
/// The pause after a step is this many times as long as the step.
const REST_FACTOR: u64 = 3;
const AIM_INTERVAL_NS: Nanos = 25 * MILLISECOND;
const HURRY_INTERVAL_NS: Nanos = 100 * MILLISECOND;
const MAX_CONSIDERED: usize = 64;
const MAX_QUEUED_BATCHES: usize = 256;

/// What one step saw, and when it ended.
pub type Batch = (Nanos, Vec<Change>);

pub struct Watch {
    contents: Contents,
    changes: SyncSender<Batch>,
    watched: Vec<u64>,
    aimed_ns: Nanos,
    hurried_ns: Nanos,
}

impl Watch {
    /// Reads what the state holds at the start.
    pub fn start(contents: Contents, state: &StateReader, link: &Link) -> (Self, Receiver<Batch>) {
        let (changes, receiver) = sync_channel(MAX_QUEUED_BATCHES);
        let mut watch = Self { contents, changes, watched: Vec::new(), aimed_ns: 0, hurried_ns: 0 };
        watch.adopt(state, link);
        (watch, receiver)
    }

    pub fn adopt(&mut self, state: &StateReader, link: &Link) {
        let mut changes = Vec::new();
        self.contents.adopt(state, &|| link.now(), &mut changes);
        self.send(changes, link);
    }

    /// Does what is due, and pauses.
    pub fn step(&mut self, state: &StateReader, link: &Link) {
        let (started_ns, cpu_before_ns) = (link.now(), thread_cpu_ns());
        if started_ns >= self.hurried_ns + HURRY_INTERVAL_NS && link.notices.hurry.take() {
            self.hurried_ns = started_ns;
            self.contents.hurry(state);
        }
        let mut changes = Vec::new();
        self.contents.poll_due(
            state,
            Lane::Likely,
            &|| link.now(),
            started_ns + MAX_STEP_NS,
            &mut changes,
        );
        self.contents.poll_due(
            state,
            Lane::Unlikely,
            &|| link.now(),
            link.now() + UNLIKELY_STEP_NS,
            &mut changes,
        );
        self.send(changes, link);

        if let Some(suspects) = link.notices.suspects.take() {
            let aims = suspects
                .into_iter()
                .take(MAX_CONSIDERED)
                .filter_map(|site| self.contents.aim(state, site));
            let (maps, words): (Vec<Aim>, Vec<Aim>) = aims.partition(|aim| aim.word == 0);
            let seated = words
                .iter()
                .take(WATCHPOINTS as usize)
                .chain(maps.iter().take(WATCHED_MAPS as usize));
            (self.watched, self.aimed_ns) = (seated.map(|aim| aim.spot).collect(), 0);
        }
        // A collection may have moved them.
        if started_ns >= self.aimed_ns + AIM_INTERVAL_NS {
            self.aimed_ns = started_ns;
            link.notices.aims.post(
                self.watched.iter().filter_map(|&site| self.contents.aim(state, site)).collect(),
            );
        }
        let pause_ns = ((thread_cpu_ns() - cpu_before_ns) * REST_FACTOR)
            .clamp(MIN_PAUSE_NS, REST_FACTOR * MAX_STEP_NS);
        thread::sleep(Duration::from_nanos(pause_ns));
    }

    fn send(&self, changes: Vec<Change>, link: &Link) {
        // With no one left to read them, the trace is ending.
        if !changes.is_empty() && self.changes.send((link.now(), changes)).is_err() {
            link.stop();
        }
    }
}
