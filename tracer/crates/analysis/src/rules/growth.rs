//! Stores that rise with traffic and do not level off.

use super::{Confidence, Finding, Rule, Severity};
use crate::{
    model::{Model, StateRow, UserRow},
    words,
};
use skillspy_event::{Group, Nanos, Origin, facts::PlaceRef};
use std::sync::Arc;

const SECOND: Nanos = 1_000_000_000;
/// Sizes are polled twice a second, so a rise of 20 s is seen for at least this long.
const MIN_RISE_NS: Nanos = 19 * SECOND + SECOND / 2;
const MIN_GAIN: u64 = 20;
const QUARTERS: usize = 4;
const EVEN_STEPS: u64 = 100;
const LONG_RISE_NS: Nanos = 600 * SECOND;
const MINUTES_IN_A_DAY: f64 = 1440.0;
/// V8's largest default heap, which holds where no cgroup is tighter.
const HEAP_LIMIT_BYTES: u64 = 4 << 30;

pub struct Growth<'a> {
    pub spot: Arc<PlaceRef>,
    row: &'a StateRow,
    rise_ns: Nanos,
    gain: u64,
    ever_shrank: bool,
    /// At this rate the memory runs out within a day.
    is_urgent: bool,
}

fn rise<'a>(model: &Model, row: &'a StateRow, users: &[UserRow]) -> Option<Growth<'a>> {
    // What came before the last sweep says nothing about now.
    let sweep = row
        .history
        .windows(2)
        .rposition(|pair| pair[1].1 < pair[0].1 - pair[0].1 / 4 && pair[0].1 >= MIN_GAIN);
    let history = &row.history[sweep.map_or(0, |at| at + 1)..];
    let (base, peak) = (history.first()?.1, history.iter().rev().max_by_key(|point| point.1)?);
    // A place that appeared late has been rising since then.
    let first_rise_ns = history.iter().find(|point| point.1 > base)?.0.saturating_sub(SECOND / 2);
    let (rise_ns, gain) =
        (peak.0.saturating_sub(first_rise_ns), row.size_last().checked_sub(base)?);
    if rise_ns < MIN_RISE_NS || gain < MIN_GAIN {
        return None;
    }

    // Quarters of the traffic, not of the time, so that a pause is no plateau.
    let breakdown = model.memory_of(row.process).breakdown();
    let starts = match model.coverage_of(row.process).windows(Group::Wire) {
        // With no probes the traffic is not seen, and is taken to be even.
        0 if breakdown.is_some() => {
            let step_ns = breakdown?.at_ns.saturating_sub(first_rise_ns) / EVEN_STEPS;
            (0..EVEN_STEPS).map(|step| first_rise_ns + step * step_ns).collect()
        }
        _ => model.requests.starts(row.process),
    };
    let starts = &starts[starts.partition_point(|&at_ns| at_ns < first_rise_ns)..];
    let mut sizes = vec![base];
    sizes.extend((1..QUARTERS).filter_map(|quarter| {
        Some(row.size_at(history[0].0.max(*starts.get(starts.len() * quarter / QUARTERS)?)))
    }));
    sizes.push(row.size_last());
    let is_steady = sizes.len() > QUARTERS
        && sizes.windows(2).all(|pair| pair[1].saturating_sub(pair[0]) >= gain / 10);
    let since_peak =
        starts.iter().rev().take_while(|&&at_ns| at_ns > peak.0.saturating_add(2 * SECOND)).count();
    let has_levelled = since_peak as u64 * gain.min(u32::MAX.into()) > 10 * starts.len() as u64;

    let people = users.iter().filter(|user| user.calls_mcp && !user.is_channel());
    let newcomers = people
        .clone()
        .filter(|user| user.first_ns > first_rise_ns.saturating_add(rise_ns / 2))
        .count();
    let follows_users = gain <= 2 * people.count() as u64
        || (newcomers >= QUARTERS && row.place.path.contains("[*]"));
    let spot = Arc::new(row.spot());
    let ever_shrank = history.windows(2).any(|pair| pair[1].1 < pair[0].1);
    let mut growth = Growth { spot, row, rise_ns, gain, ever_shrank, is_urgent: false };
    let (limit, rss) = breakdown.map_or((model.limit_bytes, model.rss_bytes), |breakdown| {
        (breakdown.limit_bytes, Some(breakdown.rss_bytes))
    });
    let room = limit.unwrap_or(u64::MAX).min(HEAP_LIMIT_BYTES).saturating_sub(rss.unwrap_or(0));
    growth.is_urgent = rise_ns >= LONG_RISE_NS
        && growth.bytes_a_minute().is_some_and(|rate| rate * MINUTES_IN_A_DAY >= room as f64);
    (is_steady && !has_levelled && !follows_users).then_some(growth)
}

pub fn find<'a>(model: &'a Model, users: &[UserRow]) -> Vec<Growth<'a>> {
    let rows =
        model.state.rows().into_iter().filter(|row| {
            row.growth() > 0 && !row.place.is_weak && row.place.origin != Origin::Node
        });
    let mut all: Vec<Growth> = rows.filter_map(|row| rise(model, row, users)).collect();
    all.sort_by_key(|growth| growth.spot.path.matches(['.', '[']).count());
    let mut distinct: Vec<Growth> = Vec::new();
    for growth in all {
        if !distinct.iter().any(|known| known.explains(&growth)) {
            distinct.push(growth);
        }
    }
    distinct
}

impl Growth<'_> {
    /// What is inside a growing store's entries grows with it, and so do the inner tables of the
    /// object that has it, where that is itself deep inside another.
    fn explains(&self, other: &Self) -> bool {
        let inside = |prefix: &str| other.spot.path.strip_prefix(prefix).unwrap_or_default();
        let holder = self
            .spot
            .path
            .rsplit_once('.')
            .map(|(holder, _)| holder)
            .filter(|holder| holder.contains('.'));
        let is_inner_table = holder.is_some_and(|holder| {
            inside(holder).starts_with('.') && inside(holder)[1..].contains('.')
        });
        self.spot.file == other.spot.file
            && (inside(&self.spot.path).starts_with("[*]") || is_inner_table)
    }

    fn bytes_a_minute(&self) -> Option<f64> {
        let per_entry = self.row.bytes? as f64 / self.row.size_last() as f64;
        Some(per_entry * self.gain as f64 * (60 * SECOND) as f64 / self.rise_ns as f64)
    }

    pub fn finding(&self, rule: &'static Rule, summary: &str) -> Finding {
        let (time, gain) = (words::duration(self.rise_ns), self.gain);
        let course = if self.ever_shrank { "no plateau" } else { "never smaller" };
        let rate = self
            .bytes_a_minute()
            .map(|rate| format!(", about {} a minute", words::bytes(rate as u64)))
            .unwrap_or_default();
        let seen = format!("{course} in {time}, +{gain} entries{rate}");
        let severity = if self.is_urgent { Severity::High } else { Severity::Medium };
        let outlook =
            if self.is_urgent { ", and would use up the memory within a day" } else { "" };
        let finding = Finding::new(
            rule,
            severity,
            Confidence::Suspected,
            format!("{summary}: {seen}{outlook}"),
        );
        Finding {
            processes: [self.row.process].into(),
            ..finding.in_state(Some(&self.spot)).noted(seen)
        }
    }
}
