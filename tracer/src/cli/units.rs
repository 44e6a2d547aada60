//! Parses the times, sizes and percentages of the command line. An error says what to write.

use skillspy_event::Nanos;
use std::time::{Duration, UNIX_EPOCH};

/// An instant of a recording.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Instant {
    SinceStart(Duration),
    /// Since 1970.
    Utc(Duration),
}

impl Instant {
    /// Since the recording's start. `None` if it is earlier than that.
    pub fn since(self, started_unix_ms: u64) -> Option<Nanos> {
        let time = match self {
            Self::SinceStart(time) => time,
            Self::Utc(time) => time.checked_sub(Duration::from_millis(started_unix_ms))?,
        };
        Some(time.as_nanos().try_into().unwrap_or(Nanos::MAX))
    }
}

pub fn instant(text: &str) -> Result<Instant, String> {
    let utc = humantime::parse_rfc3339_weak(&text.trim().to_uppercase()).ok();
    let utc = utc.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).map(Instant::Utc);
    utc.or(duration(text).ok().map(Instant::SinceStart)).ok_or_else(|| {
        "use a time into the recording such as 30s, or a time in UTC such as 2026-03-01T14:03:07Z".into()
    })
}

/// A smaller disk cap would not hold one recording, and is most likely a forgotten unit.
const MIN_SIZE_BYTES: f64 = 1e6;

/// A bare number is in seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(text).ok())
        .ok_or_else(|| "use a time such as 30s or 5m".to_owned())
}

pub fn duration_from_a_second(text: &str) -> Result<Duration, String> {
    duration(text)
        .ok()
        .filter(|time| time.as_secs() >= 1)
        .ok_or_else(|| "use a time of at least 1s, such as 5m".into())
}

/// Returns bytes. `MB` is a power of 1000, and `MiB` one of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = unit.trim_end_matches('b');
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
    if let Some(power) = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix)
        && let Ok(number) = number.trim().parse::<f64>()
        && let bytes = number * base.powi(power as i32)
        && bytes >= MIN_SIZE_BYTES
    {
        return Ok(bytes as u64);
    }
    Err("use a size of at least 1MB, such as 512MB or 2GiB".into())
}

pub fn percent(text: &str) -> Result<f64, String> {
    let number =
        text.trim_end_matches('%').parse().ok().filter(|number| *number > 0.0 && *number <= 100.0);
    number.ok_or_else(|| "use a number above 0 and up to 100".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_has_a_unit_or_is_in_seconds() {
        assert_eq!(duration("1m 30s"), Ok(Duration::from_secs(90)));
        assert_eq!(duration("0.5"), Ok(Duration::from_millis(500)));
        for text in ["", "-1", "inf", "1e99", "soon"] {
            assert!(duration(text).is_err(), "{text}");
        }
        assert!(duration_from_a_second("1s").is_ok() && duration_from_a_second("999ms").is_err());
    }

    #[test]
    fn an_instant_is_relative_or_in_utc() {
        let since = |text| instant(text).map(|instant| instant.since(60_000));
        for text in
            ["1.5", "1970-01-01T00:01:01.500Z", "1970-01-01 00:01:01.5", "1970-01-01t00:01:01.5z"]
        {
            assert_eq!(since(text), Ok(Some(1_500_000_000)), "{text}");
        }
        assert_eq!(since("1970-01-01T00:00:59Z"), Ok(None));
        assert!(since("1970-01-01T02:01:01+02:00").is_err() && since("14:03").is_err());
    }

    #[test]
    fn a_size_has_a_decimal_or_a_binary_unit() {
        for (text, bytes) in [
            ("512MB", 512_000_000),
            (" 2 gib", 2 << 30),
            ("1.5M", 1_500_000),
            ("1000000", 1_000_000),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        for text in ["512", "999kB", "-2GB", "MB", "1PB", "nan", "2é"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_percentage_is_above_0_and_up_to_100() {
        assert_eq!([percent("0.5%"), percent("100")], [Ok(0.5), Ok(100.0)]);
        for text in ["0", "101", "NaN", "%"] {
            assert!(percent(text).is_err(), "{text}");
        }
    }
}
