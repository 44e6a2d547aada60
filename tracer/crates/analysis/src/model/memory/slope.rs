//! How fast a figure rises, under the sawtooth of garbage collection.

/// Student's t for 95%, from 4 degrees of freedom up.
const STUDENT: [f64; 7] = [2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228];
const BUCKETS: std::ops::RangeInclusive<usize> = 6..=12;
const MIN_SECONDS: f64 = 4.0;
/// A rise whose last third has less than this share of it has levelled off.
const LAST_THIRD: f64 = 1.0 / 12.0;

/// The two parts of a steady rise differ in rate, and in length, by less than these factors.
const LIKE_RATES: f64 = 2.5;
const LIKE_LENGTHS: f64 = 5.0;

/// A rate for each second, with the bounds of its 95% interval.
#[derive(Clone, Copy, Debug)]
pub struct Slope {
    pub rate: f64,
    pub low: f64,
    pub high: f64,
    pub seconds: f64,
}

impl Slope {
    pub fn gain(&self) -> f64 {
        self.rate * self.seconds
    }

    /// Between two readings, whose difference may be off by `noise`.
    pub fn between(gain: f64, noise: f64, seconds: f64) -> Option<Self> {
        let slope = Self {
            rate: gain / seconds,
            low: (gain - noise) / seconds,
            high: (gain + noise) / seconds,
            seconds,
        };
        (seconds > 0.0 && slope.low > 0.0).then_some(slope)
    }

    /// For a few readings that have no sawtooth. `None` unless both halves rise alike.
    pub fn of_few(points: &[(f64, f64)]) -> Option<Self> {
        let [first, between @ .., last] = points else { return None };
        let off_centre = |point: &&(f64, f64)| (2.0 * point.0 - first.0 - last.0).abs();
        let middle =
            between.iter().min_by(|left, right| off_centre(left).total_cmp(&off_centre(right)))?;
        let rate = |from: &(f64, f64), to: &(f64, f64)| (to.1 - from.1) / (to.0 - from.0);
        let (early, late) = (rate(first, middle), rate(middle, last));
        let are_like = |one: f64, other: f64, factor: f64| factor * one.min(other) > one.max(other);
        let is_steady = are_like(early, late, LIKE_RATES)
            && are_like(middle.0 - first.0, last.0 - middle.0, LIKE_LENGTHS);
        is_steady.then(|| Self {
            rate: rate(first, last),
            low: 0.9 * early.min(late),
            high: 1.1 * early.max(late),
            seconds: last.0 - first.0,
        })
    }

    /// Takes seconds and values, in order. A line is fitted to the lowest value of each of a few
    /// equal stretches. `None` unless it surely rises, and still does.
    pub fn of(points: &[(f64, f64)]) -> Option<Self> {
        let (start, seconds) = (points.first()?.0, points.last()?.0 - points.first()?.0);
        let bucket = |point: &(f64, f64)| {
            (((point.0 - start) / seconds * *BUCKETS.end() as f64) as usize).min(BUCKETS.end() - 1)
        };
        let stretches = points.chunk_by(|left, right| bucket(left) == bucket(right));
        let troughs: Vec<(f64, f64)> = stretches
            .filter_map(|stretch| {
                stretch.iter().copied().min_by(|left, right| left.1.total_cmp(&right.1))
            })
            .collect();
        let student = STUDENT
            .get(troughs.len().checked_sub(*BUCKETS.start())?)
            .filter(|_| seconds >= MIN_SECONDS)?;
        let count = troughs.len() as f64;
        let sum = |term: &dyn Fn(f64, f64) -> f64| {
            troughs.iter().map(|&(time, value)| term(time, value)).sum::<f64>()
        };
        let (mean_time, mean) = (sum(&|time, _| time) / count, sum(&|_, value| value) / count);
        let spread = sum(&|time, _| (time - mean_time).powi(2));
        let rate = sum(&|time, value| (time - mean_time) * (value - mean)) / spread;
        let residue = sum(&|time, value| (value - mean - rate * (time - mean_time)).powi(2));
        let margin = student * (residue / (count - 2.0) / spread).sqrt();
        let late_gain = troughs[troughs.len() - 1].1 - troughs[troughs.len() * 2 / 3 - 1].1;
        (rate > margin && late_gain >= LAST_THIRD * rate * seconds).then_some(Self {
            rate,
            low: rate - margin,
            high: rate + margin,
            seconds,
        })
    }
}

#[test]
fn a_leak_shows_under_a_sawtooth_and_a_sawtooth_or_a_plateau_does_not() {
    let slope = |floor: fn(f64) -> f64| {
        let seconds = (0..600).map(f64::from);
        Slope::of(
            &seconds.map(|time| (time, floor(time) + 3000.0 * (time % 13.7))).collect::<Vec<_>>(),
        )
    };
    let leak = slope(|time| 100.0 * time).unwrap();
    assert!(leak.low < 100.0 && leak.high > 100.0 && leak.high < 1.2 * leak.low, "{leak:?}");
    assert!(slope(|_| 1e6).is_none() && slope(|time| 1000.0 * time.min(250.0)).is_none());
}

#[test]
fn three_readings_tell_a_leak_from_a_step() {
    let rate = |middle, last| Slope::of_few(&[(0.0, 100.0), middle, last]).map(|slope| slope.rate);
    assert_eq!(rate((10.0, 220.0), (30.0, 400.0)), Some(10.0));
    for (middle, last) in [(300.0, 310.0), (100.0, 400.0), (100.0, 100.0), (90.0, 70.0)] {
        assert_eq!(rate((10.0, middle), (30.0, last)), None);
    }
    assert_eq!(rate((29.5, 395.0), (30.0, 400.0)), None);
}
