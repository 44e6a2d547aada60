//! The memory breakdown, the holders and the heap histogram, as tables.

use crate::report::table::{
    Align::{Left, Right},
    Cell, Table,
};
use skillspy_analysis::{
    model::memory::{Memory, Part},
    words,
};
use skillspy_event::memory::{Anchor, HeapHistogram, Holder, Kind, MemoryBreakdown};
use std::cmp::Reverse;

/// A smaller gain is noise, and does not move a row up.
const NOTABLE_GAIN: i128 = 64_000;
/// A holder in Node itself is shown only from this many bytes. Its usual tables are smaller.
const NOTABLE_IN_NODE: u64 = 1_000_000;

fn size(bytes: u64) -> Cell {
    Cell::ranked(bytes, words::bytes(bytes))
}

fn gain(bytes: Option<i128>) -> Cell {
    let text = |bytes: i128| {
        format!(
            "{}{}",
            if bytes < 0 { '-' } else { '+' },
            words::bytes(bytes.unsigned_abs() as u64)
        )
    };
    bytes
        .filter(|&bytes| bytes != 0)
        .map_or(Cell::default(), |bytes| Cell::ranked(bytes, text(bytes)))
}

fn more(count: Option<i128>) -> Cell {
    count
        .filter(|&count| count != 0)
        .map_or(Cell::default(), |count| Cell::ranked(count, format!("{count:+}")))
}

fn against(used: Option<u64>, limit: Option<u64>, whose: &str) -> Option<String> {
    let (used, limit) = used.zip(limit)?;
    Some(format!(
        "{} of {whose} {}",
        words::percent(used as f64 / limit.max(1) as f64),
        words::bytes(limit)
    ))
}

pub fn breakdown(memory: &Memory) -> Option<Table> {
    type Figure = fn(&MemoryBreakdown) -> Option<u64>;
    let (first, last) = (memory.ledgers.first()?, memory.breakdown()?);
    let heap_limit =
        against(last.heap_bytes, last.old_limit_bytes.or(last.heap_limit_bytes), "its limit of");
    let cgroup_limit = against(last.cgroup_bytes, last.limit_bytes, "the cgroup's")
        .or(Some("no cgroup limit".into()));
    let children = (last.children.count > 0).then(|| format!("{} of them", last.children.count));
    let parts: [(&str, Figure, Option<String>); 8] = [
        ("JavaScript heap", |breakdown| breakdown.heap_bytes, heap_limit),
        ("Free heap", |breakdown| breakdown.heap_bytes.and(Some(breakdown.spare_heap_bytes)), None),
        ("Buffers, external", |breakdown| breakdown.external_bytes, None),
        ("Worker threads", |breakdown| Some(breakdown.worker_bytes), None),
        ("Code", |breakdown| Some(breakdown.code_bytes), None),
        ("Native rest", |breakdown| Part::Native.bytes(breakdown), None),
        ("Resident", |breakdown| Some(breakdown.rss_bytes), cgroup_limit),
        ("Child processes", |breakdown| Some(breakdown.children.bytes), children),
    ];
    let rows = parts
        .into_iter()
        .filter(|(name, ..)| last.worker_bytes > 0 || *name != "Worker threads")
        .map(|(name, figure, remark)| {
            let then = figure(first).filter(|_| first.heap_bytes.is_some() || name == "Resident");
            let change =
                figure(last).zip(then).map(|(now, then)| i128::from(now) - i128::from(then));
            [
                Cell::of(name),
                figure(last).map_or(Cell::unknown(), size),
                gain(change),
                Cell::of(remark.unwrap_or_default()),
            ]
        });
    Some(Table::without_empty(
        Table::new([("PART", Left), ("BYTES", Right), ("CHANGE", Right), ("", Left)], rows),
        &["CHANGE"],
    ))
}

fn path(holder: &Holder) -> String {
    let worker = holder.worker.map(|thread| format!(" in Worker {thread}")).unwrap_or_default();
    format!("{}{worker}", holder.path)
}

fn place(holder: &Holder) -> String {
    match (holder.from, &holder.function) {
        (Anchor::Timer | Anchor::Listener, Some(frame)) => words::frame(frame),
        _ => words::location(&holder.location()),
    }
}

fn rank(bytes: u64, gain: Option<i128>) -> Reverse<(i128, u64)> {
    Reverse((gain.filter(|&gain| gain >= NOTABLE_GAIN).unwrap_or(0), bytes))
}

/// What has grown comes first.
pub fn ranked_holders<'a>(memory: &Memory, histogram: &'a HeapHistogram) -> Vec<&'a Holder> {
    let mut holders = Vec::from_iter(&histogram.holders);
    holders.sort_by_cached_key(|holder| {
        rank(holder.bytes(), memory.change_of_holder(holder).map(|change| change.1))
    });
    holders
}

pub fn ranked_kinds<'a>(memory: &Memory, histogram: &'a HeapHistogram) -> Vec<&'a Kind> {
    let mut kinds = Vec::from_iter(&histogram.kinds);
    kinds.sort_by_cached_key(|kind| {
        rank(kind.bytes, memory.change_of_kind(kind).map(|change| change.1))
    });
    kinds
}

/// Each with its title.
pub fn histogram(memory: &Memory, rows: usize) -> Vec<(String, Table)> {
    let Some(histogram) = &memory.histogram else { return Vec::new() };
    let is_notable =
        |holder: &&Holder| holder.from != Anchor::Runtime || holder.bytes() >= NOTABLE_IN_NODE;
    let holders = ranked_holders(memory, histogram)
        .into_iter()
        .filter(is_notable)
        .take(rows.div_ceil(2))
        .map(|holder| {
            let change = memory.change_of_holder(holder).map(|change| change.1);
            [
                Cell::of(path(holder)),
                Cell::number(holder.count),
                size(holder.bytes()),
                gain(change),
                Cell::of(place(holder)),
            ]
        });
    let holders = Table::new(
        [("PATH", Left), ("OBJECTS", Right), ("BYTES", Right), ("CHANGE", Right), ("WHERE", Left)],
        holders,
    );
    let kinds = ranked_kinds(memory, histogram).into_iter().take(rows).map(|kind| {
        let (objects, bytes) = memory.change_of_kind(kind).unzip();
        let name = kind.function.as_ref().map_or(kind.name.to_string(), words::frame);
        [
            Cell::of(name),
            Cell::number(kind.count),
            more(objects),
            size(kind.bytes),
            gain(bytes),
            Cell::of(kind.paths.first().map(path).unwrap_or_default()),
        ]
    });
    let kinds = Table::new(
        [
            ("KIND", Left),
            ("OBJECTS", Right),
            ("MORE", Right),
            ("BYTES", Right),
            ("CHANGE", Right),
            ("COMMONEST PATH", Left),
        ],
        kinds,
    );
    let caveat = match (histogram.is_partial, histogram.is_approximate) {
        (true, _) => ", and not all of them: the heap was too large or kept moving",
        (_, true) => ", approximate since the target ran meanwhile",
        _ => "",
    };
    vec![
        ("What holds the most".into(), Table::without_empty(holders, &["CHANGE"])),
        (
            format!("Heap histogram: {}{caveat}", words::count(histogram.objects, "live object")),
            Table::without_empty(kinds, &["MORE", "CHANGE"]),
        ),
    ]
}
