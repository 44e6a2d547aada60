//! A few seconds of the wire probes alone, to learn what a server's requests look like.

use super::SMALL_RING_BYTES;
use crate::{
    probe::{Plan, Probes},
    target::{Target, threads::Thread},
    wait,
};
use anyhow::Result;
use skillspy_detect::wire::{
    Seen, Wire,
    users::{Users, field_counts::FieldCounts},
};
use skillspy_event::{Group, Nanos, Skip, fingerprint::Fingerprinter};
use skillspy_observation::Activity;
use std::{
    collections::{BTreeMap, BTreeSet},
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};

const INTERVAL: Duration = Duration::from_millis(20);
const RECORDS_PER_BATCH: usize = 4096;
const MAX_USERS: usize = 1 << 12;

/// What the requests of those seconds had in them.
#[derive(Default)]
pub struct Heard {
    pub requests: u64,
    pub fields: FieldCounts,
    /// By the source of their names.
    pub users: BTreeMap<Arc<str>, BTreeSet<Arc<str>>>,
    pub skipped: BTreeMap<Skip, u64>,
}

impl Heard {
    fn add(&mut self, seen: Seen) {
        match seen {
            Seen::Called { request, envelope, .. } if !request.is_route => {
                self.requests += 1;
                self.fields.add(envelope);
                let users =
                    self.users.entry(request.caller.user_source.as_str().into()).or_default();
                users.extend((users.len() < MAX_USERS).then(|| request.caller.user.clone()));
            }
            Seen::Skipped(reason) => *self.skipped.entry(reason).or_default() += 1,
            _ => {}
        }
    }
}

pub fn listen(target: &Target, duration: Duration) -> Result<Heard> {
    let (mut probes, mut ring) = Probes::load(
        &target.process,
        Thread::main(&target.process),
        Plan::of(target)?,
        SMALL_RING_BYTES,
    )?;
    let mut wire = Wire::new(Users::new(Vec::new(), Fingerprinter::new()?));
    let mut heard = Heard::default();
    probes.turn_on(Group::Wire, Nanos::MAX)?;
    let started = Instant::now();
    let mut lost = 0;
    while started.elapsed() < duration && !target.process.has_exited() {
        let idle = ring.drain(RECORDS_PER_BATCH, |header, record, _| {
            let gap =
                (std::mem::replace(&mut lost, header.lost_wire) != lost).then_some(Activity::Gap);
            for activity in gap.into_iter().chain(record.activity()) {
                wire.observe(activity, 0, None, &mut |seen| heard.add(seen));
            }
        });
        if idle.is_some() {
            wait::until_readable([ring.as_fd()], INTERVAL);
        }
    }
    probes.turn_off(Group::Wire);
    probes.await_removal();
    Ok(heard)
}
