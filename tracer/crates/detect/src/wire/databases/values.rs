//! The values of one call, within limits, and how bytes become text.

use super::{Cell, Slot, SlotKind};
use std::{fmt::Write, sync::Arc};

/// Of one message, and of a call's slots or its reply. It is the limit of an HTTP request's body too.
pub const MAX_BYTES: usize = 4 << 20;
/// Of a call's slots or its reply. A tool's answer is seldom made from more.
pub const MAX_VALUES: usize = 1 << 16;
/// About what a value takes besides its text.
pub const OVERHEAD_BYTES: usize = 64;

/// The first values of a call.
pub struct Values<T> {
    pub items: Vec<T>,
    bytes: usize,
    /// Some were left out, or the last was shortened.
    pub is_cut: bool,
}

pub type Slots = Values<Slot>;
pub type Cells = Values<Cell>;

impl<T> Default for Values<T> {
    fn default() -> Self {
        Self { items: Vec::new(), bytes: 0, is_cut: false }
    }
}

impl<T> Values<T> {
    pub fn is_full(&self) -> bool {
        self.items.len() >= MAX_VALUES || self.bytes >= MAX_BYTES
    }

    pub fn weight(&self) -> usize {
        self.bytes + self.items.len() * OVERHEAD_BYTES
    }

    fn push(&mut self, mut text: String, item: impl FnOnce(String) -> T) {
        if self.is_full() {
            self.is_cut = true;
            return;
        }
        let room = MAX_BYTES - self.bytes;
        self.bytes += text.len().min(room);
        if text.len() > room {
            text.truncate(text.floor_char_boundary(room));
            self.is_cut = true;
        }
        self.items.push(item(text));
    }
}

impl Slots {
    pub fn add(&mut self, kind: SlotKind, name: impl Into<Arc<str>>, value: impl Into<String>) {
        if self.is_full() {
            self.is_cut = true;
        } else {
            self.push(value.into(), |value| Slot { kind, name: name.into(), value });
        }
    }
}

impl Cells {
    pub fn add(&mut self, name: &Arc<str>, text: impl Into<String>) {
        self.push(text.into(), |text| Cell { name: name.clone(), text });
    }
}

/// Binary formats such as MessagePack keep their strings readable this way.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

pub fn printable(bytes: &[u8]) -> Option<&str> {
    let is_plain = |character: char| !character.is_control() || character.is_ascii_whitespace();
    str::from_utf8(bytes).ok().filter(|text| text.chars().all(is_plain))
}

/// Short binary values are ids or digests, which applications show in hex.
pub fn text_or_hex(bytes: &[u8]) -> String {
    const LONGEST_DIGEST_BYTES: usize = 64;
    if bytes.len() <= LONGEST_DIGEST_BYTES && printable(bytes).is_none() {
        hex(bytes)
    } else {
        text(bytes)
    }
}

pub fn uuid(bytes: &[u8; 16]) -> String {
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex(&bytes[range])).join("-")
}

/// The date that is this many days after 1970-01-01.
pub fn date(days: i64) -> String {
    const DAYS_IN_400_YEARS: i64 = 146_097;
    // Years are counted from March of year 0, so that a leap day ends its year.
    let days = days + 719_468;
    let (era, day) = (days.div_euclid(DAYS_IN_400_YEARS), days.rem_euclid(DAYS_IN_400_YEARS));
    let year = (day - day / 1460 + day / 36_524 - day / 146_096) / 365;
    let day = day - (365 * year + year / 4 - year / 100);
    let month = (5 * day + 2) / 153;
    let day = day - (153 * month + 2) / 5 + 1;
    format!("{:04}-{:02}-{day:02}", era * 400 + year + i64::from(month >= 10), (month + 2) % 12 + 1)
}

/// The time that is this many milliseconds after 1970, as JavaScript writes it in JSON.
pub fn timestamp(unix_ms: i64) -> String {
    const DAY_MS: i64 = 86_400_000;
    let (date, ms) = (date(unix_ms.div_euclid(DAY_MS)), unix_ms.rem_euclid(DAY_MS));
    let (hours, minutes, seconds) = (ms / 3_600_000, ms / 60_000 % 60, ms / 1000 % 60);
    format!("{date}T{hours:02}:{minutes:02}:{seconds:02}.{:03}Z", ms % 1000)
}
