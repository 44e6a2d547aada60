//! Growth that the heap histograms' totals do not show: a collection that climbs, or closures that pile up.

use crate::model::{Model, StateRow};
use skillspy_event::{Origin, memory::ClosureRise};
use std::{collections::BTreeMap, sync::Arc};

/// A collection climbs if it never shrank, and gained so many entries in so many readings.
const MIN_CLIMB: u64 = 20;
const MIN_STEPS: usize = 4;
/// Fewer requests cannot show that something rises in step with them.
const MIN_REQUESTS: f64 = 30.0;
/// A request may leave up to this many closures of one function, give or take the share below.
const MAX_PER_REQUEST: f64 = 4.0;
const TOLERANCE: f64 = 0.15;

/// A collection of the main process that has only grown.
pub struct Climb<'a> {
    pub row: &'a StateRow,
    /// Estimated from its present bytes, as if all entries were alike.
    pub gained_bytes: u64,
}

/// Closures of one function whose number has risen with that of the requests.
pub struct PilingClosures<'a> {
    pub rise: &'a ClosureRise,
    pub seconds: f64,
    pub requests: u64,
    /// `None` if no one tool stands out. `requests` then counts all.
    pub tool: Option<Arc<str>>,
}

impl Model {
    /// The one that has gained the most bytes. A library's counts only where those are known.
    pub fn climb(&self) -> Option<Climb<'_>> {
        let rows = self.state.rows().into_iter().filter(|row| {
            let is_known = row.place.origin == Origin::App || row.bytes.is_some();
            (row.process == 0 && is_known && !row.place.is_weak)
                && row.history.len() >= MIN_STEPS
                && row.history.is_sorted_by_key(|point| point.1)
                && row.growth() >= MIN_CLIMB
        });
        let climbs = rows.map(|row| {
            let share = row.growth() as f64 / row.size_last() as f64;
            Climb { row, gained_bytes: (share * row.bytes.unwrap_or(0) as f64) as u64 }
        });
        climbs.rev().max_by_key(|climb| (climb.gained_bytes, climb.row.growth()))
    }

    pub fn piling_closures(&self) -> Option<PilingClosures<'_>> {
        let histogram = self.memory.histogram.as_ref()?;
        let from_ns = histogram.at_ns.saturating_sub(histogram.since_first_ns);
        // The oldest requests may no longer be kept, so the rest stand for them.
        let kept = from_ns.max(self.requests.oldest_ns())..histogram.at_ns;
        let are_all_kept = self.requests.total() == self.requests.rows().len() as u64;
        let scale = if are_all_kept {
            1.0
        } else {
            histogram.since_first_ns as f64 / kept.end.saturating_sub(kept.start).max(1) as f64
        };
        let mut counts: BTreeMap<Option<&Arc<str>>, f64> = BTreeMap::new();
        for row in self
            .requests
            .rows()
            .filter(|row| self.process_of(row.process) == 0 && kept.contains(&row.request.at_ns))
        {
            *counts.entry(Some(row.operation())).or_default() += scale;
            *counts.entry(None).or_default() += scale;
        }
        histogram.closure_rises.iter().find_map(|rise| {
            let fits = counts.iter().filter_map(|(tool, &requests)| {
                let each = rise.gained as f64 / requests;
                let whole = each.round().clamp(1.0, MAX_PER_REQUEST);
                let is_in_step =
                    requests >= MIN_REQUESTS && (each / whole - 1.0).abs() <= TOLERANCE;
                is_in_step.then_some((whole as u64, *tool, requests))
            });
            let mut fits: Vec<_> = fits.collect();
            let fewest = fits.iter().map(|fit| fit.0).min()?;
            fits.retain(|fit| fit.0 == fewest && fit.1.is_some());
            // Of several tools that fit as well, any could be the one.
            let (tool, requests) = match fits[..] {
                [(_, tool, requests)] => (tool, requests),
                _ => (None, *counts.get(&None)?),
            };
            Some(PilingClosures {
                rise,
                seconds: histogram.since_first_ns as f64 / 1e9,
                requests: requests.round() as u64,
                tool: tool.cloned(),
            })
        })
    }
}
