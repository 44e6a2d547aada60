//! Which part of the memory grows, and when it would reach a limit.

use super::{Memory, Total, slope::Slope};
use serde::Serialize;
use skillspy_event::memory::MemoryBreakdown;

const MEGABYTE: f64 = 1e6;
/// A leak may have begun late, so the last quarter and the last sixteenth are looked at too.
const WINDOWS: [f64; 3] = [1.0, 4.0, 16.0];
const MIN_WINDOW_SECONDS: f64 = 60.0;
/// A server that warms up gains less than this in live objects.
pub const NOTABLE_LIVE_GAIN: f64 = 4.0 * MEGABYTE;
/// V8 lets about this much gather before it collects, in the young generation or in Buffers.
const USUAL_GARBAGE: f64 = 64.0 * MEGABYTE;
/// This many more child processes than at the start are growth, however small each is.
const MANY_CHILDREN: u32 = 5;
/// The allocator and the young generation take a while to find their size. So a rise outside the heap
/// counts only above this many bytes, and above the RSS divided by this number.
const MIN_NATIVE_GAIN: f64 = 16.0 * MEGABYTE;
const RSS_DIVISOR: f64 = 20.0;
/// Native memory may rise for minutes while a server warms up. So it gives a forecast only from this long
/// a trace, and only if its second half rises at least at this share of the rate of the whole.
const MIN_NATIVE_SECONDS: f64 = 120.0;
const STEADY_SHARE: f64 = 0.6;
/// Heap histograms can confirm or refute a rise only if they span a third of it.
const HISTOGRAM_SPAN_DIVISOR: f64 = 3.0;
/// A rise is garbage if live objects account for less than a tenth of it.
const LIVE_GAIN_DIVISOR: f64 = 10.0;

/// A part of a process's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Heap,
    External,
    Workers,
    Native,
    Children,
}

/// What the memory would run into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Limit {
    Heap,
    Cgroup,
    Machine,
}

/// When a limit would be reached, in seconds from the last memory breakdown.
#[derive(Clone, Copy, Serialize)]
pub struct Deadline {
    pub limit: Limit,
    pub room_bytes: u64,
    pub seconds: f64,
    pub earliest_seconds: f64,
    pub latest_seconds: f64,
}

/// Which parts grow, and what would come of that.
#[derive(Default)]
pub struct Outlook {
    /// The fastest first.
    pub growing: Vec<(Part, Slope)>,
    /// Something rose, and the heap histograms show that it is garbage.
    pub has_garbage: bool,
    /// What live objects have gained, if that is much and is not known to go on, and in which part.
    pub unsteady_gain: f64,
    pub unsteady_part: Option<Part>,
    /// Native memory rises, and the trace is too short to tell that from a warm-up.
    pub is_too_early: bool,
    /// What native memory has gained in a rise that slows down, as a warm-up does.
    pub warm_up_gain: f64,
    /// A rise that could be garbage, and that no two heap histograms span.
    pub unchecked_gain: f64,
    pub deadline: Option<Deadline>,
}

impl Part {
    pub const ALL: [Self; 5] =
        [Self::Heap, Self::External, Self::Workers, Self::Native, Self::Children];

    pub fn bytes(self, breakdown: &MemoryBreakdown) -> Option<u64> {
        match self {
            Self::Heap => breakdown.heap_bytes,
            Self::External => breakdown.external_bytes,
            Self::Workers => Some(breakdown.worker_bytes),
            Self::Native => breakdown.in_use_bytes().map(|_| breakdown.native_bytes()),
            Self::Children => Some(breakdown.children.bytes),
        }
    }

    fn live_bytes(self, total: &Total) -> Option<u64> {
        match self {
            Self::Heap => Some(total.heap_bytes),
            Self::External => Some(total.external_bytes),
            _ => None,
        }
    }
}

impl Memory {
    pub fn outlook(&self) -> Outlook {
        let mut outlook = Outlook::default();
        let Some((first, last)) = self.ledgers.first().zip(self.breakdown()) else {
            return outlook;
        };
        for part in Part::ALL {
            let least = match part {
                Part::Children
                    if last.children.count
                        >= first.children.count.saturating_add(MANY_CHILDREN) =>
                {
                    0.0
                }
                Part::Native | Part::Workers | Part::Children => {
                    MIN_NATIVE_GAIN.max(last.rss_bytes as f64 / RSS_DIVISOR)
                }
                Part::Heap | Part::External => MEGABYTE,
            };
            let Some(slope) = self.slope(part).filter(|slope| slope.gain() >= least) else {
                // Garbage in a large young generation can hide a leak for a minute.
                let gain = self.live_rate(part).map_or(0.0, |(rate, seconds)| rate * seconds);
                match Slope::of_few(&self.live_points(part)) {
                    _ if gain < NOTABLE_LIVE_GAIN => {}
                    Some(slope) => outlook.growing.push((part, slope)),
                    None => {
                        if gain > outlook.unsteady_gain {
                            outlook.unsteady_part = Some(part);
                        }
                        outlook.unsteady_gain += gain
                    }
                }
                continue;
            };
            if part == Part::Native {
                outlook.is_too_early = self.seconds() < MIN_NATIVE_SECONDS;
                if !outlook.is_too_early && self.slows_down(part, &slope) {
                    outlook.warm_up_gain = slope.gain();
                    continue;
                }
            }
            match self
                .live_rate(part)
                .filter(|&(_, seconds)| HISTOGRAM_SPAN_DIVISOR * seconds >= slope.seconds)
            {
                Some((rate, seconds))
                    if rate * seconds
                        < least.max(slope.gain().min(slope.rate * seconds) / LIVE_GAIN_DIVISOR) =>
                {
                    outlook.has_garbage = true
                }
                // Garbage gathers between full collections, and a heap histogram leaves it out.
                Some((rate, _)) if rate < slope.low && 1.5 * slope.seconds > self.seconds() => {
                    outlook.growing.push((part, Slope { rate, low: 0.9 * rate, ..slope }))
                }
                None if matches!(part, Part::Heap | Part::External)
                    && slope.gain() < USUAL_GARBAGE =>
                {
                    outlook.unchecked_gain += slope.gain()
                }
                _ => outlook.growing.push((part, slope)),
            }
        }
        outlook.growing.sort_by(|left, right| right.1.rate.total_cmp(&left.1.rate));
        let mut certain = outlook.growing.clone();
        certain.retain(|(part, _)| *part != Part::Native || !outlook.is_too_early);
        outlook.deadline = deadline(last, &certain).filter(|_| self.death.is_none());
        outlook
    }

    pub fn seconds(&self) -> f64 {
        self.ledgers
            .first()
            .zip(self.breakdown())
            .map_or(0.0, |(first, last)| (last.at_ns - first.at_ns) as f64 / 1e9)
    }

    /// Seconds and bytes.
    fn live_points(&self, part: Part) -> Vec<(f64, f64)> {
        let point =
            |total: &Total| Some((total.at_ns as f64 / 1e9, part.live_bytes(total)? as f64));
        self.totals.iter().filter_map(point).collect()
    }

    /// Bytes a second, and over how many seconds.
    fn live_rate(&self, part: Part) -> Option<(f64, f64)> {
        let [(start, then), .., (end, now)] = self.live_points(part)[..] else { return None };
        (end > start).then(|| ((now - then) / (end - start), end - start))
    }

    /// Seconds and bytes.
    fn points(&self, part: Part) -> Vec<(f64, f64)> {
        let point = |breakdown: &MemoryBreakdown| {
            Some((breakdown.at_ns as f64 / 1e9, part.bytes(breakdown)? as f64))
        };
        self.ledgers.iter().filter_map(point).collect()
    }

    /// Whether the second half of a rise is much slower than the whole. Two dumps cannot tell.
    fn slows_down(&self, part: Part, slope: &Slope) -> bool {
        let points = self.points(part);
        let Some(&(end, now)) = points.last().filter(|_| points.len() > 2) else { return false };
        let since =
            |seconds: f64| &points[points.partition_point(|point| point.0 < end - seconds)..];
        let whole_rate =
            since(slope.seconds).first().map_or(0.0, |(_, then)| (now - then) / slope.seconds);
        Slope::of(since(slope.seconds / 2.0))
            .is_none_or(|late| late.rate < STEADY_SHARE * whole_rate.max(slope.rate))
    }

    fn slope(&self, part: Part) -> Option<Slope> {
        let points = self.points(part);
        if let ([(start, then), (end, now)], 2) = (*points.first_chunk()?, self.ledgers.len()) {
            // With only two dumps, prefer their histograms, which do not count garbage.
            let gain = self.live_rate(part).map_or(now - then, |(rate, seconds)| rate * seconds);
            return Slope::between(gain, gain.abs() / 10.0 + MEGABYTE / 2.0, end - start);
        }
        let (end, seconds) = (points.last()?.0, self.seconds());
        let windows = WINDOWS
            .into_iter()
            .filter(|&divisor| divisor == 1.0 || seconds / divisor >= MIN_WINDOW_SECONDS);
        let slopes = windows.filter_map(|divisor| {
            Slope::of(
                &points[points.partition_point(|point| point.0 < end - seconds / divisor - 1e-6)..],
            )
        });
        slopes.min_by(|left, right| (left.high / left.low).total_cmp(&(right.high / right.low)))
    }
}

fn deadline(breakdown: &MemoryBreakdown, growing: &[(Part, Slope)]) -> Option<Deadline> {
    let heap_room =
        breakdown.old_limit_bytes.or(breakdown.heap_limit_bytes).zip(breakdown.heap_bytes);
    let rooms = [
        (Limit::Heap, heap_room.map(|(limit, used)| limit.saturating_sub(used))),
        (
            Limit::Cgroup,
            breakdown
                .limit_bytes
                .zip(breakdown.cgroup_bytes)
                .map(|(limit, used)| limit.saturating_sub(used)),
        ),
        (Limit::Machine, breakdown.available_bytes),
    ];
    let deadlines = rooms.into_iter().filter_map(|(limit, room)| {
        let slopes = growing.iter().filter(|(part, _)| limit != Limit::Heap || *part == Part::Heap);
        let room_bytes = room.filter(|_| slopes.clone().next().is_some())?;
        let at = |rate: fn(&Slope) -> f64| {
            room_bytes as f64 / slopes.clone().map(|(_, slope)| rate(slope)).sum::<f64>()
        };
        Some(Deadline {
            limit,
            room_bytes,
            seconds: at(|slope| slope.rate),
            earliest_seconds: at(|slope| slope.high),
            latest_seconds: at(|slope| slope.low),
        })
    });
    deadlines.min_by(|left, right| left.seconds.total_cmp(&right.seconds))
}

#[test]
fn histograms_show_a_leak_that_garbage_hides() {
    use skillspy_event::{Event, memory::HeapHistogram};
    let outlook = |histogram_interval: usize| {
        let mut memory = Memory::default();
        for second in 0..=24 {
            let (at_ns, heap_bytes) = (second * 1_000_000_000, (20 + second) * 1_000_000);
            let with_garbage = Some(heap_bytes + second % 14 * 5_000_000);
            let breakdown =
                MemoryBreakdown { at_ns, heap_bytes: with_garbage, ..MemoryBreakdown::default() };
            memory.apply(Event::MemoryBreakdown(breakdown.into()));
            if (second as usize).is_multiple_of(histogram_interval) {
                memory.apply(Event::HeapHistogram(
                    HeapHistogram { at_ns, heap_bytes, ..HeapHistogram::default() }.into(),
                ));
            }
        }
        let Outlook { growing, unsteady_gain, .. } = memory.outlook();
        (growing.first().map(|(part, slope)| (*part, slope.rate)), unsteady_gain)
    };
    assert_eq!(outlook(12), (Some((Part::Heap, 1e6)), 0.0));
    assert_eq!(outlook(24), (None, 24e6));
}

#[test]
fn a_small_rise_with_no_second_histogram_may_be_garbage() {
    use skillspy_event::Event;
    let outlook = |bytes_per_second: u64| {
        let mut memory = Memory::default();
        for second in 0..=12 {
            let (at_ns, heap_bytes) = (second * 1_000_000_000, Some(second * bytes_per_second));
            memory.apply(Event::MemoryBreakdown(
                MemoryBreakdown { at_ns, heap_bytes, ..MemoryBreakdown::default() }.into(),
            ));
        }
        let Outlook { growing, unchecked_gain, .. } = memory.outlook();
        (growing.len(), (unchecked_gain / MEGABYTE).round())
    };
    assert_eq!([outlook(2_000_000), outlook(10_000_000)], [(0, 24.0), (1, 0.0)]);
}

#[test]
fn native_memory_gives_a_forecast_only_from_a_long_and_steady_rise() {
    let outlook = |seconds: u64, megabytes: fn(f64) -> f64| {
        let mut memory = Memory::default();
        for second in 0..=seconds {
            let breakdown = MemoryBreakdown {
                at_ns: second * 1_000_000_000,
                rss_bytes: ((80.0 + megabytes(second as f64)) * MEGABYTE) as u64,
                heap_bytes: Some(0),
                external_bytes: Some(0),
                available_bytes: Some(1 << 34),
                ..MemoryBreakdown::default()
            };
            memory.apply(skillspy_event::Event::MemoryBreakdown(breakdown.into()));
        }
        let Outlook { growing, is_too_early, deadline, .. } = memory.outlook();
        [!growing.is_empty(), is_too_early, deadline.is_some()]
    };
    // 49 MB after 30 s, and 65 MB after 3 minutes.
    let warm_up = |second: f64| (49.0 / 30.0 * second).min(45.8 + second * 16.0 / 150.0);
    let leak = |second: f64| 1.6 * second;
    assert_eq!([outlook(30, warm_up), outlook(30, leak)], [[true, true, false]; 2]);
    assert_eq!([outlook(180, warm_up), outlook(180, leak)], [[false; 3], [true, false, true]]);
}
