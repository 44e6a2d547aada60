//! A process's memory breakdowns over time, and its first and latest heap histogram.

mod causes;
mod outlook;
mod slope;

pub use causes::{Climb, PilingClosures};
pub use outlook::{Deadline, Limit, NOTABLE_LIVE_GAIN, Outlook, Part};

use skillspy_event::{
    Event, Nanos,
    history::{MAX_LEDGERS, thin, trough},
    memory::{HeapHistogram, Holder, Kind, MemoryBreakdown},
};
use std::sync::Arc;

/// No real histogram has as many rows. The bound matters because comparing two is quadratic.
const MAX_ROWS: usize = 256;
const MAX_TOTALS: usize = 64;

/// The live bytes in a complete heap histogram.
#[derive(Clone, Copy)]
struct Total {
    at_ns: Nanos,
    heap_bytes: u64,
    external_bytes: u64,
}

/// What is known of the memory of one process.
#[derive(Clone, Default)]
pub struct Memory {
    /// The memory breakdowns, oldest first.
    pub ledgers: Vec<MemoryBreakdown>,
    /// `None` until there is a second.
    pub first_histogram: Option<Arc<HeapHistogram>>,
    pub histogram: Option<Arc<HeapHistogram>>,
    totals: Vec<Total>,
    /// Once it has exited: whether its cgroup counted an OOM kill, if that is known.
    pub death: Option<Option<bool>>,
}

/// In objects, and in bytes.
pub type Change = (i128, i128);

fn change(now: (u64, u64), then: Option<(u64, u64)>) -> Change {
    let then = then.unwrap_or_default();
    (i128::from(now.0) - i128::from(then.0), i128::from(now.1) - i128::from(then.1))
}

impl Memory {
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::MemoryBreakdown(breakdown)
                if self.breakdown().is_none_or(|last| last.at_ns <= breakdown.at_ns) =>
            {
                self.ledgers.pop_if(|last| last.at_ns == breakdown.at_ns);
                self.ledgers.push(*breakdown);
                thin(&mut self.ledgers, MAX_LEDGERS, |breakdown| breakdown.at_ns, trough);
            }
            // A partial histogram never replaces a complete one, or objects would seem to come and go.
            Event::HeapHistogram(mut histogram)
                if !histogram.is_partial
                    || self.histogram.as_ref().is_none_or(|last| last.is_partial) =>
            {
                let HeapHistogram { at_ns, heap_bytes, external_bytes, is_partial, .. } =
                    *histogram;
                if !is_partial && self.totals.last().is_none_or(|last| last.at_ns < at_ns) {
                    self.totals.push(Total { at_ns, heap_bytes, external_bytes });
                    thin(&mut self.totals, MAX_TOTALS, |total| total.at_ns, |_| 0);
                }
                histogram.kinds.truncate(MAX_ROWS);
                histogram.holders.truncate(MAX_ROWS);
                histogram.closure_rises.truncate(MAX_ROWS);
                let last = self.histogram.replace(histogram.into());
                self.first_histogram =
                    self.first_histogram.take().or(last.filter(|last| !last.is_partial));
            }
            Event::Death { oom_kill, .. } => self.death = Some(oom_kill),
            _ => {}
        }
    }

    pub fn breakdown(&self) -> Option<&MemoryBreakdown> {
        self.ledgers.last()
    }

    /// The change since the first histogram. What was too small to be listed there counts as new.
    pub fn change_of_kind(&self, kind: &Kind) -> Option<Change> {
        let then = self
            .first_histogram
            .as_ref()?
            .kinds
            .iter()
            .find(|then| (&then.name, &then.function) == (&kind.name, &kind.function));
        Some(change((kind.count, kind.bytes), then.map(|then| (then.count, then.bytes))))
    }

    pub fn holder_then(&self, holder: &Holder) -> Option<&Holder> {
        let mut holders = self.first_histogram.as_ref()?.holders.iter();
        holders.find(|then| {
            (&then.path, &then.file, then.worker) == (&holder.path, &holder.file, holder.worker)
        })
    }

    pub fn change_of_holder(&self, holder: &Holder) -> Option<Change> {
        self.first_histogram.as_ref()?;
        Some(change(
            (holder.count, holder.bytes()),
            self.holder_then(holder).map(|then| (then.count, then.bytes())),
        ))
    }

    /// The share that the histogram accounts for, of what V8 had allocated at the time.
    pub fn named_share(&self) -> Option<f64> {
        let histogram = self.histogram.as_ref()?;
        let in_use = self
            .ledgers
            .iter()
            .min_by_key(|breakdown| breakdown.at_ns.abs_diff(histogram.at_ns))?
            .in_use_bytes()?;
        Some((histogram.named_bytes as f64 / in_use.max(1) as f64).min(1.0))
    }
}
