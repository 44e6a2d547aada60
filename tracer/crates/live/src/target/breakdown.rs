//! Splits a process's memory into its parts.

use super::{
    Process, Target,
    cgroup::{self, Cgroup},
    offspring::Offspring,
    statistics::{Gauge, Statistics},
};
use skillspy_event::{Nanos, memory::MemoryBreakdown};
use skillspy_heap::v8::Heap;
use std::{collections::VecDeque, sync::Arc};

/// A collection that is under way can spoil a reading.
const ATTEMPTS: usize = 4;
/// A kill is counted before the process is gone, so its end is compared with this many readings ago.
const KILL_READINGS: usize = 3;

/// Reads the target's memory breakdown.
pub struct MemoryReader {
    process: Arc<Process>,
    heap: Heap,
    pub gauge: Option<Gauge>,
    cgroup: Cgroup,
    offspring: Offspring,
    kills: VecDeque<Vec<Option<u64>>>,
    /// V8's figures, and the target's clock when they were read.
    known: (Option<u64>, MemoryBreakdown),
}

impl MemoryReader {
    pub fn new(target: &Target) -> Self {
        let (offspring, kills, known) = Default::default();
        let process = target.process.clone();
        let heap = target.heap();
        Self {
            gauge: Gauge::of(&target.binary),
            cgroup: Cgroup::of(&process),
            process,
            heap,
            offspring,
            kills,
            known,
        }
    }

    /// The main thread's isolate comes first. `None` once the process has begun to exit.
    pub fn read(&mut self, isolates: &[u64], at_ns: Nanos) -> Option<MemoryBreakdown> {
        let cpu_ns = self.process.cpu_ns();
        let kills = self.cgroup.oom_kills();
        if cpu_ns.is_none() || cpu_ns != self.known.0 || self.known.1.heap_bytes.is_none() {
            self.known = (cpu_ns, self.inside_v8(isolates).unwrap_or_else(|| self.known.1.clone()));
        }
        let children = self.offspring.count(self.process.pid().get());
        let limit = self.cgroup.limit();
        let (rss_bytes, mapped_bytes) = self.process.resident()?;
        self.kills.push_back(kills);
        self.kills.drain(..self.kills.len().saturating_sub(KILL_READINGS));
        Some(MemoryBreakdown {
            at_ns,
            rss_bytes,
            code_bytes: mapped_bytes + self.known.1.code_bytes,
            children,
            limit_bytes: limit.map(|limit| limit.0),
            cgroup_bytes: limit.map(|limit| limit.1),
            available_bytes: cgroup::available_bytes(),
            ..self.known.1.clone()
        })
    }

    /// Whether its cgroup has counted an OOM kill since the last readings.
    pub fn has_seen_oom_kill(&self) -> Option<bool> {
        let mut pairs = self.kills.front()?.iter().zip(self.cgroup.oom_kills());
        pairs.find_map(|(before, now)| Some(now? > (*before)?))
    }

    fn statistics(&self, isolate: u64) -> Option<Statistics> {
        (0..ATTEMPTS).find_map(|_| self.gauge?.read(&self.heap, isolate))
    }

    fn inside_v8(&self, isolates: &[u64]) -> Option<MemoryBreakdown> {
        let (&main, workers) = isolates.split_first()?;
        let (main, workers) =
            (self.statistics(main)?, workers.iter().filter_map(|&worker| self.statistics(worker)));
        Some(MemoryBreakdown {
            heap_bytes: Some(main.used),
            external_bytes: main.external,
            spare_heap_bytes: main.resident.saturating_sub(main.used + main.executable),
            code_bytes: main.executable,
            worker_bytes: workers.map(|worker| worker.used + worker.external.unwrap_or(0)).sum(),
            heap_limit_bytes: main.limit,
            old_limit_bytes: main.old_limit,
            ..MemoryBreakdown::default()
        })
    }
}
