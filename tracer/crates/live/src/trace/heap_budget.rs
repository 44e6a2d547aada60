//! The tracer's budget for reading the target's heap, and how the kinds of reads share it. Pure.
//!
//! The probes' records are always read, since dropping them would make the trace blind. They get the
//! rest of the budget.

use skillspy_event::Nanos;
use std::time::Duration;

/// The part of `--budget` that reads of the heap get.
const HEAP_PART: f64 = 0.6;
/// What attaching has cost is paid back over this long.
const PAYBACK_NS: Nanos = 30_000_000_000;
/// Meanwhile, reads keep at least this part of their share.
const LEAST_PART: f64 = 0.25;
/// The first histogram takes about as long as the first survey, and is paid back with it.
const OPENING_FACTOR: f64 = 2.0;
/// A histogram runs this long without a pause, since a compaction spoils one that is spread over time.
const UNPAUSED_NS: f64 = 8e8;
/// That of a larger heap could not end in that time, and is spread from its start.
const LARGE_HEAP_BYTES: u64 = 300 << 20;
/// An allowance saves up for at most this long.
const SAVING_NS: f64 = 5e9;

/// A kind of read. The number is its part of the share, in hundredths.
#[derive(Clone, Copy)]
pub enum Work {
    Polls = 50,
    Surveys = 16,
    Histograms = 15,
    Sizes = 9,
    Bytes = 6,
    LibrarySizes = 4,
}

/// How much of a core the reads of one process's heap may take.
#[derive(Clone, Copy)]
pub struct HeapBudget {
    share: f64,
    opening_ns: f64,
    unpaused_ns: f64,
}

impl HeapBudget {
    /// `budget` is a share of one core, and `survey_ns` the CPU time of the first survey.
    pub fn new(budget: Option<f64>, survey_ns: Nanos, heap_bytes: u64) -> Self {
        let unpaused_ns = match budget {
            None => f64::INFINITY,
            Some(_) if heap_bytes > LARGE_HEAP_BYTES => 0.0,
            Some(_) => UNPAUSED_NS,
        };
        let share = budget.map_or(1.0, |budget| HEAP_PART * budget);
        Self { share, opening_ns: survey_ns as f64, unpaused_ns }
    }

    pub fn first_survey(&self) -> Duration {
        Duration::from_nanos(self.opening_ns as Nanos)
    }

    /// The share of a core for this work, at this age of the trace.
    pub fn share(&self, work: Work, age_ns: Nanos) -> f64 {
        let payback = OPENING_FACTOR * self.opening_ns / PAYBACK_NS as f64;
        let share = if age_ns < PAYBACK_NS { self.share - payback } else { self.share };
        share.max(LEAST_PART * self.share) * f64::from(work as u8) / 100.0
    }

    /// How long this work must wait after it has taken `took`.
    pub fn rest(&self, work: Work, took: Duration, age_ns: Nanos) -> Duration {
        Duration::try_from_secs_f64(took.as_secs_f64() / self.share(work, age_ns))
            .unwrap_or(Duration::MAX)
    }

    /// How long a histogram that has taken `took_ns` so far should have lasted. One of a large heap is
    /// spread over time, at half of the whole share.
    pub fn histogram_duration(&self, took_ns: Nanos) -> Duration {
        Duration::from_nanos(((took_ns as f64 - self.unpaused_ns) * 2.0 / self.share) as Nanos)
    }
}

/// CPU time that is earned at a rate and spent in small steps.
#[derive(Default)]
pub struct Allowance {
    /// How far the savings are from being full.
    spent_ns: f64,
    at_ns: Nanos,
    share: f64,
}

impl Allowance {
    /// Adds what this share of a core has earned since the last call.
    pub fn earn(&mut self, share: f64, now_ns: Nanos) {
        let elapsed_ns = now_ns.saturating_sub(std::mem::replace(&mut self.at_ns, now_ns));
        self.spent_ns = (self.spent_ns - share * elapsed_ns as f64).max(0.0);
        self.share = share;
    }

    pub fn spend(&mut self, cpu_ns: Nanos) {
        self.spent_ns += cpu_ns as f64;
    }

    /// What may be spent now.
    pub fn left_ns(&self) -> Nanos {
        (self.share * SAVING_NS - self.spent_ns) as Nanos
    }

    /// How long it takes until something may be spent again.
    pub fn wait_ns(&self) -> Nanos {
        (self.spent_ns / self.share - SAVING_NS) as Nanos
    }
}

#[cfg(test)]
mod tests {
    use super::{Work::*, *};

    const SECOND: Nanos = 1_000_000_000;

    #[test]
    fn the_reads_share_the_budget_and_pay_back_a_slow_attach_first() {
        let total = |survey_ns, age_ns| {
            let budget = HeapBudget::new(Some(0.05), survey_ns, 0);
            let all = [Polls, Surveys, Histograms, Sizes, Bytes, LibrarySizes];
            (1e4 * all.map(|work| budget.share(work, age_ns)).iter().sum::<f64>()).round()
        };
        assert_eq!([total(0, 0), total(SECOND * 3 / 20, 0)], [300.0, 200.0]);
        assert_eq!([total(10 * SECOND, 0), total(10 * SECOND, 31 * SECOND)], [75.0, 300.0]);
    }

    #[test]
    fn only_a_long_histogram_is_spread_over_time() {
        let budget = HeapBudget::new(Some(0.05), SECOND / 10, 1 << 20);
        let of_large_heap = HeapBudget::new(Some(0.05), SECOND, 1 << 30);
        assert_eq!(of_large_heap.histogram_duration(SECOND * 3 / 10).as_secs_f64().round(), 20.0);
        assert_eq!(budget.histogram_duration(SECOND / 2), Duration::ZERO);
        assert_eq!(budget.histogram_duration(SECOND * 23 / 10).as_secs_f64().round(), 100.0);
    }

    #[test]
    fn an_allowance_gives_its_savings_and_then_its_share() {
        let (mut allowance, mut now_ns, mut spent_ns) = (Allowance::default(), 0, 0);
        while now_ns < 95 * SECOND {
            allowance.earn(0.01, now_ns);
            allowance.spend(SECOND / 1000);
            spent_ns += SECOND / 1000;
            now_ns += allowance.wait_ns().max(SECOND / 1000);
        }
        assert!(spent_ns.abs_diff(SECOND) < SECOND / 100, "{spent_ns}");
    }
}
