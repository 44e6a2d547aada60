//! Names and numbers as people read them.

use serde::Serialize;
use skillspy_event::{Frame, Header, Location, Nanos, TargetInfo, facts::PlaceRef};
use std::{
    borrow::Cow,
    time::{Duration, SystemTime, UNIX_EPOCH},
};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
}

/// Text from the target, with whatever could steer a terminal or reorder a line spelled out.
pub fn plain(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let spell = |character: char| match is_unsafe(character) {
        true => character.escape_default().to_string(),
        false => character.to_string(),
    };
    text.chars().map(spell).collect::<String>().into()
}

/// A library's file from its package on, Node's own in full, and otherwise the bare name.
pub fn short_file(file: &str) -> &str {
    match file.rsplit_once("/node_modules/") {
        Some((_, inside)) => inside,
        None if file.starts_with('/') => file.rsplit('/').next().unwrap_or(file),
        None => file.strip_prefix("node_modules/").unwrap_or(file),
    }
}

/// Cut to at most `width` columns, with a mark where it is.
pub fn clip(text: &str, width: usize) -> Cow<'_, str> {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 1;
    let kept = text.chars().take_while(|letter| {
        used += letter.width().unwrap_or(0);
        used <= width
    });
    kept.chain((width > 0).then_some('…')).collect::<String>().into()
}

pub fn location(Location { file, line, column }: &Location) -> String {
    line.iter()
        .chain(column)
        .fold(short_file(file).to_owned(), |start, number| format!("{start}:{number}"))
}

pub fn frame(frame: &Frame) -> String {
    match frame.native {
        true => frame.function.to_string(),
        false => format!("{} ({})", frame.function, location(&frame.location())),
    }
}

/// Its whole path, which tells it from the other places under the same variable.
pub fn place(place: &PlaceRef) -> String {
    declared(&place.path, place)
}

/// The application's variable that leads to the place.
pub fn variable(place: &PlaceRef) -> String {
    declared(place.variable(), place)
}

/// A place outside the process, such as a key in Redis, has no declaration.
fn declared(name: &str, place: &PlaceRef) -> String {
    match place.file.is_empty() {
        true => name.to_owned(),
        false => format!("{name} ({})", location(&place.location())),
    }
}

/// Since the trace began.
pub fn instant(at_ns: Nanos) -> String {
    format!("{:.3} s", at_ns as f64 / 1e9)
}

fn system_time(unix_ms: u64) -> SystemTime {
    const END_OF_9999_MS: u64 = 253_402_300_799_000;
    UNIX_EPOCH + Duration::from_millis(unix_ms.min(END_OF_9999_MS))
}

/// Such as `2026-03-01T09:30:00Z`.
pub fn date(unix_ms: u64) -> String {
    humantime::format_rfc3339_seconds(system_time(unix_ms)).to_string()
}

/// An instant of a trace by the wall clock, such as `2026-03-01T14:03:07.412Z`.
pub fn utc(header: &Header, at_ns: Nanos) -> String {
    let unix_ms = header.started_unix_ms.saturating_add(at_ns / 1_000_000);
    humantime::format_rfc3339_millis(system_time(unix_ms)).to_string()
}

/// Such as `a, b and c`. Names past `limit` are counted.
pub fn list<T: AsRef<str>>(names: impl IntoIterator<Item = T>, limit: usize) -> String {
    let mut names = Vec::from_iter(names.into_iter().map(|name| name.as_ref().to_owned()));
    if names.len() > limit + 1 {
        let more = names.split_off(limit).len();
        names.push(format!("{more} more"));
    }
    match names.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {last}", others.join(", ")),
        _ => names.concat(),
    }
}

pub fn duration(nanos: Nanos) -> String {
    match nanos {
        0..1_000_000 => format!("{} µs", nanos / 1000),
        1_000_000..1_000_000_000 => format!("{:.1} ms", nanos as f64 / 1e6),
        1_000_000_000..3_600_000_000_000 => format!("{:.1} s", nanos as f64 / 1e9),
        _ => roughly(nanos as f64 / 1e9),
    }
}

pub fn roughly(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}

/// Its PID, and its host if that is known.
pub fn process(target: &TargetInfo) -> String {
    target.host.as_ref().map_or(target.pid.to_string(), |host| format!("{} on {host}", target.pid))
}

pub fn bytes(bytes: u64) -> String {
    match bytes {
        0..1000 => format!("{bytes} B"),
        1000..1_000_000 => format!("{:.1} kB", bytes as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1} MB", bytes as f64 / 1e6),
        _ => format!("{:.2} GB", bytes as f64 / 1e9),
    }
}

/// Rounded down, so that 100% means all.
pub fn percent(share: f64) -> String {
    format!("{}%", (share * 1000.0 + 1e-9).floor() / 10.0)
}

pub fn count(number: u64, noun: &str) -> String {
    match noun.strip_suffix("ply") {
        _ if number == 1 => format!("1 {noun}"),
        Some(start) => format!("{number} {start}plies"),
        None => format!("{number} {noun}s"),
    }
}

/// An enum's variant as the JSON report spells it.
pub fn variant(value: impl Serialize) -> String {
    serde_json::to_value(value)
        .ok()
        .and_then(|value| value.as_str().map(str::to_owned))
        .unwrap_or_default()
}
