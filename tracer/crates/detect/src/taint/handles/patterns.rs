//! Whether the next handle can be worked out from the last ones.

use skillspy_event::facts::Pattern;

/// A pattern must hold across this many handles in a row. Two random ones may be close by chance.
pub const SAMPLES: usize = 4;
/// A counter may go up by this much, since other requests take numbers in between.
const MAX_STEP: u64 = 64;
/// A number this close to the time of issue is a timestamp, even from a clock that is a little off.
const CLOCK_TOLERANCE_MS: u64 = 120_000;
/// A `u64` holds any decimal number of this many digits.
const MAX_DIGITS: usize = 19;

/// A handle, and when it was issued.
pub struct Sample {
    /// The handle without its user's name.
    pub text: String,
    pub unix_ms: u64,
}

fn is_now(word: &str, unix_ms: u64) -> bool {
    // Seconds, milliseconds and microseconds.
    let is_close = |number: u64| {
        [number.saturating_mul(1000), number, number / 1000]
            .iter()
            .any(|ms| ms.abs_diff(unix_ms) < CLOCK_TOLERANCE_MS)
    };
    [10, 16, 36].into_iter().filter_map(|radix| u64::from_str_radix(word, radix).ok()).any(is_close)
}

/// How two words in the same position are related. `Some(None)` if they are the same.
fn relate(earlier: (&str, u64), later: (&str, u64)) -> Option<Option<Pattern>> {
    let common =
        earlier.0.bytes().zip(later.0.bytes()).take_while(|(left, right)| left == right).count();
    let tails = |start: usize| earlier.0.get(start..).zip(later.0.get(start..));
    if (0..=common)
        .filter_map(tails)
        .any(|(left, right)| is_now(left, earlier.1) && is_now(right, later.1))
    {
        return Some(Some(Pattern::Timestamp));
    }
    if earlier.0 == later.0 {
        return Some(None);
    }
    let is_step = |(left, right): (&str, &str)| {
        let step = |radix| {
            Some(
                u64::from_str_radix(left, radix)
                    .ok()?
                    .abs_diff(u64::from_str_radix(right, radix).ok()?),
            )
        };
        [10, 16, 36].into_iter().filter_map(step).any(|step| step <= MAX_STEP)
    };
    (common.saturating_sub(MAX_DIGITS)..=common)
        .filter_map(tails)
        .any(is_step)
        .then_some(Some(Pattern::Counter))
}

pub fn pattern_of(samples: &[Sample]) -> Option<Pattern> {
    let words = |sample: &Sample| -> Vec<String> {
        sample
            .text
            .split(|letter: char| !letter.is_ascii_alphanumeric())
            .map(str::to_owned)
            .collect()
    };
    let mut found = None;
    for pair in samples.windows(2) {
        let (earlier, later) = (words(&pair[0]), words(&pair[1]));
        if earlier.len() != later.len() {
            return None;
        }
        for (left, right) in earlier.iter().zip(&later) {
            let related = relate((left, pair[0].unix_ms), (right, pair[1].unix_ms))?;
            found = if found == Some(Pattern::Timestamp) { found } else { related.or(found) };
        }
    }
    if samples.len() >= SAMPLES { found } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 1_800_000_000_000;

    fn of(texts: [&str; 4]) -> Option<Pattern> {
        pattern_of(&texts.map(|text| Sample { text: text.into(), unix_ms: NOW }))
    }

    #[test]
    fn tells_counters_and_clocks_from_chance() {
        assert_eq!(of(["s98", "s99", "s101", "s100"]), Some(Pattern::Counter));
        assert_eq!(of(["job-0fe", "job-0ff", "job-100", "job-101"]), Some(Pattern::Counter));
        assert_eq!(
            of(["t1800000000100_1", "t1800000003900_2", "t1800000004000_3", "t1800000009000_4"]),
            Some(Pattern::Timestamp)
        );
        assert_eq!(
            of([
                "1800000000100-k3f9",
                "1800000000200-p0qa",
                "1800000000300-77zz",
                "1800000000400-b1c2"
            ]),
            None
        );
        assert_eq!(of(["9f2c01ab", "11d07e3c", "c4a9920f", "5be1d844"]), None);
    }
}
