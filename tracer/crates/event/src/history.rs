//! History that stays small however long it gets: the older it is, the coarser.

use crate::{
    Event, Group, Nanos, TargetInfo, bounded::BoundedQueue, facts::Fact, memory::MemoryBreakdown,
};
use std::collections::BTreeMap;

/// At most two to this power of points are kept for each doubling of their age.
const FINEST: u32 = 6;
const MAX_SERIES: usize = 1 << 17;
const MAX_EVENTS: usize = 1 << 18;
const MAX_PROCESSES: usize = 4096;
/// How many memory breakdowns are kept.
pub const MAX_LEDGERS: usize = 1024;
const MAX_SIZES: usize = 192;
const MAX_HISTOGRAMS: usize = 16;
const MAX_FACTS: usize = 1024;

/// Brings `points` under `limit`, and keeps the first and the last. Of neighbours, the one with the
/// lower `level` stays.
pub fn thin<T>(
    points: &mut Vec<T>,
    limit: usize,
    time: impl Fn(&T) -> Nanos,
    level: impl Fn(&T) -> u64,
) {
    if points.len() <= limit.max(2) {
        return;
    }
    let (first, Some(last)) = (points.remove(0), points.pop()) else { return };
    // Thinning goes well below the limit, so that the next points need none.
    let goal = limit.saturating_sub(2) * 3 / 4;
    for fineness in (0..=FINEST).rev() {
        let bucket = |point: &T| {
            let width =
                time(&last).saturating_sub(time(point)).max(1).ilog2().saturating_sub(fineness);
            (width, time(point) >> width)
        };
        if points.len() > goal {
            points.dedup_by(|later, kept| {
                let is_one = bucket(later) == bucket(kept);
                if is_one && level(later) < level(kept) {
                    std::mem::swap(later, kept);
                }
                is_one
            });
        }
    }
    points.drain(..points.len().saturating_sub(goal));
    points.insert(0, first);
    points.push(last);
}

/// The troughs between collections show a leak, and the peaks only garbage.
pub fn trough(breakdown: &MemoryBreakdown) -> u64 {
    breakdown.in_use_bytes().unwrap_or(0)
}

/// Events that are thinned together. They are written in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Series {
    Place(u32),
    Note(String),
    Probes(Group),
    Cost,
    Export,
    Issuer(u32),
    Tenant(String),
    /// Facts that later ones build on: of handles, and of values and tools.
    Handles,
    Background,
    Size(u32),
    Bytes(u32),
    Memory,
    HeapHistogram,
    MemoryBreakdown,
    Death,
}

/// What of a recording still matters long afterwards.
#[derive(Default)]
pub struct Digest {
    processes: BoundedQueue<TargetInfo, MAX_PROCESSES>,
    current: u32,
    series: BTreeMap<(u32, Series), Vec<Event>>,
    events: usize,
    /// It keeps only the last value of each figure.
    is_brief: bool,
}

fn thin_events(events: &mut Vec<Event>, limit: usize) {
    let level = |event: &Event| {
        if let Event::MemoryBreakdown(breakdown) = event { trough(breakdown) } else { 0 }
    };
    match (limit, events.first()) {
        (1, _) | (_, Some(Event::Fact(_))) if events.len() > limit => {
            drop(events.drain(..events.len() - limit.div_ceil(2)))
        }
        _ => thin(events, limit, |event| event.at_ns().unwrap_or(0), level),
    }
}

impl Digest {
    pub fn brief() -> Self {
        Self { is_brief: true, ..Self::default() }
    }

    #[expect(clippy::wildcard_enum_match_arm, reason = "what is not named here is dropped")]
    pub fn add(&mut self, event: &Event) {
        let (series, limit) = match event {
            Event::Process(target) => {
                self.processes.try_push(target.clone());
                return;
            }
            &Event::In { process } => return self.current = process,
            Event::Place(place) => (Series::Place(place.id), 1),
            Event::BlindSpot { text, .. } => (Series::Note(text.clone()), 1),
            Event::Size { place, .. } => (Series::Size(*place), MAX_SIZES),
            Event::Bytes { place, .. } => (Series::Bytes(*place), 1),
            Event::Memory { .. } => (Series::Memory, 1),
            Event::HeapHistogram(_) => (Series::HeapHistogram, MAX_HISTOGRAMS),
            Event::MemoryBreakdown(_) => (Series::MemoryBreakdown, MAX_LEDGERS),
            Event::Death { .. } => (Series::Death, 1),
            Event::Probes { group, .. } => (Series::Probes(*group), 1),
            Event::Cost { .. } => (Series::Cost, 1),
            Event::Export(_) => (Series::Export, 1),
            Event::Fact(Fact::Issuer(issuer)) => (Series::Issuer(issuer.id), 1),
            Event::Fact(Fact::Tenant { user, .. }) => (Series::Tenant(user.to_string()), 1),
            Event::Fact(Fact::Handle { .. } | Fact::Use(_) | Fact::Ended { .. }) => {
                (Series::Handles, MAX_FACTS)
            }
            Event::Fact(Fact::Public { .. } | Fact::Personal { .. } | Fact::Gathers { .. }) => {
                (Series::Background, MAX_FACTS)
            }
            _ => return,
        };
        let limit = if self.is_brief && !matches!(event, Event::Fact(_)) { 1 } else { limit };
        let key = (self.current, series);
        if self.series.len() >= MAX_SERIES && !self.series.contains_key(&key) {
            return;
        }
        let events = self.series.entry(key).or_insert_with(|| Vec::with_capacity(1));
        self.events -= events.len();
        events.push(event.clone());
        thin_events(events, limit);
        self.events += events.len();
        if self.events > MAX_EVENTS + self.series.len() {
            for events in self.series.values_mut() {
                thin_events(events, 2.max(events.len() / 2));
            }
            self.events = self.series.values().map(Vec::len).sum();
        }
    }

    /// Further events can follow these as they would have followed the originals.
    pub fn write(
        &self,
        mut write: impl FnMut(&Event) -> std::io::Result<()>,
    ) -> std::io::Result<()> {
        self.processes.iter().try_for_each(|target| write(&Event::Process(target.clone())))?;
        let mut current = 0;
        let all = self.series.iter().map(|((process, _), events)| (*process, &events[..]));
        for (process, events) in all.chain([(self.current, &[][..])]) {
            if std::mem::replace(&mut current, process) != process {
                write(&Event::In { process })?;
            }
            events.iter().try_for_each(&mut write)?;
        }
        Ok(())
    }
}

#[test]
fn a_month_keeps_its_ends_and_is_finest_at_the_last() {
    const SECOND: Nanos = 1_000_000_000;
    let (mut points, month) = (Vec::new(), 30 * 86_400);
    for second in 0..=month {
        points.push(second);
        thin(&mut points, MAX_LEDGERS, |second| second * SECOND, |_| 0);
    }
    let within = |age: u64| points.iter().filter(|&&second| second + age > month).count();
    assert!(points.is_sorted() && points.len() <= MAX_LEDGERS && (points[0], within(1)) == (0, 1));
    assert!(
        within(60) >= 50
            && within(3600) - within(1800) >= 16
            && within(month) - within(month / 2) >= 16
    );
}
