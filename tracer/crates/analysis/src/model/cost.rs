//! What the probes have cost the target, and what the tracer has used.

use skillspy_event::{Group, Nanos, TracerUsage};
use std::collections::{BTreeMap, VecDeque};

/// The period over which the budget is kept.
const PERIOD_NS: Nanos = 10_000_000_000;
const MAX_READINGS: usize = 64;

/// The CPU time that the probes have taken from one process.
#[derive(Clone, Default)]
pub struct Cost {
    pub spent_ns: BTreeMap<Group, Nanos>,
    /// The latest reading of each of its Workers that has a trace.
    workers: BTreeMap<u32, BTreeMap<Group, Nanos>>,
    /// Times and totals, back to the last that is a period old.
    readings: VecDeque<(Nanos, Nanos)>,
    peak: f64,
    /// When its probes first came on, if that was not at the start.
    pub since_ns: Option<Nanos>,
    pub tracer: Option<TracerUsage>,
}

impl Cost {
    /// It counts from the main thread's next reading.
    pub fn add_worker(&mut self, number: u32, spent_ns: BTreeMap<Group, Nanos>) {
        self.workers.insert(number, spent_ns);
    }

    /// Takes a reading of the main thread's trace.
    pub fn add(&mut self, at_ns: Nanos, mut spent_ns: BTreeMap<Group, Nanos>) {
        for (&group, &worker_ns) in self.workers.values().flatten() {
            let total_ns = spent_ns.entry(group).or_default();
            *total_ns = total_ns.saturating_add(worker_ns);
        }
        if self.readings.is_empty() {
            self.readings.push_back((self.since_ns.unwrap_or(0), 0));
        }
        self.readings.push_back((at_ns, spent_ns.values().copied().fold(0, Nanos::saturating_add)));
        self.spent_ns = spent_ns;
        while self.readings.len() > MAX_READINGS
            || self.readings.get(1).is_some_and(|next| at_ns.saturating_sub(next.0) >= PERIOD_NS)
        {
            self.readings.pop_front();
        }
        self.peak = self.peak.max(self.recent(PERIOD_NS).unwrap_or(0.0));
    }

    /// The share of one core over the whole trace. All three shares are `None` until the first reading.
    pub fn share(&self) -> Option<f64> {
        self.readings.back().map(|&(at_ns, total_ns)| {
            total_ns as f64 / at_ns.saturating_sub(self.since_ns.unwrap_or(0)).max(1) as f64
        })
    }

    /// The tracer's own share of one core over the whole trace, with what attaching took.
    pub fn tracer_share(&self) -> Option<f64> {
        Some(self.tracer?.cpu_ns as f64 / self.readings.back()?.0.max(1) as f64)
    }

    pub fn recent_share(&self) -> Option<f64> {
        self.recent(1)
    }

    /// The share in the most expensive period.
    pub fn peak_share(&self) -> Option<f64> {
        self.readings.back().map(|_| self.peak)
    }

    fn recent(&self, least_ns: Nanos) -> Option<f64> {
        let (first, last) = (self.readings.front()?, self.readings.back()?);
        Some(
            last.1.saturating_sub(first.1) as f64
                / last.0.saturating_sub(first.0).max(least_ns) as f64,
        )
    }
}
