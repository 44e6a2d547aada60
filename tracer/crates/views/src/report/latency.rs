//! How long each tool takes, and where one request's time went.

use super::{
    findings,
    table::{
        Align::{Left, Right},
        Cell, Table,
    },
};
use skillspy_analysis::{
    model::{Model, RequestRow},
    waits::{self, On, ToolLatency},
    words::{self, count},
};
use skillspy_event::Nanos;
use std::{cmp::Reverse, ops::Range};

pub const NOT_RECORDED: &str = "This recording is from a version that did not record waits";
/// A longer waterfall keeps its longest waits.
const MAX_STEPS: usize = 24;

/// One bar of a waterfall.
pub struct Step {
    pub label: String,
    /// `None` for the request's own running.
    pub on: Option<On>,
    /// Several only for the running.
    pub spans: Vec<Range<Nanos>>,
    pub nanos: Nanos,
}

/// One request's time, from its arrival in the socket to its reply.
pub struct Waterfall {
    pub span: Range<Nanos>,
    pub steps: Vec<Step>,
    /// How many short waits are left out.
    pub omitted: usize,
}

fn time(nanos: Nanos) -> Cell {
    Cell::ranked(nanos, words::duration(nanos))
}

pub fn table(tools: &[ToolLatency]) -> Table {
    let rows = tools.iter().map(|tool| {
        let wait = tool.largest_wait.as_ref();
        [
            Cell::of(&tool.tool),
            Cell::number(tool.requests),
            time(tool.p50_ns),
            time(tool.p99_ns),
            Cell::of(wait.map(|wait| wait.on.describe(&wait.target)).unwrap_or_default()),
            wait.map_or(Cell::default(), |wait| time(wait.total_ns / tool.requests)),
            wait.map_or(Cell::default(), |wait| time(wait.longest_ns)),
        ]
    });
    let columns = [
        ("TOOL", Left),
        ("REQUESTS", Right),
        ("P50", Right),
        ("P99", Right),
        ("LARGEST WAIT", Left),
        ("A REQUEST", Right),
        ("LONGEST", Right),
    ];
    Table::new(columns, rows).without_empty(&["LARGEST WAIT", "A REQUEST", "LONGEST"])
}

/// What the waits leave out, if anything.
pub fn note(model: &Model) -> Option<String> {
    if !waits::are_known(model) {
        return Some(NOT_RECORDED.into());
    }
    (model.calls.untied > 0).then(|| {
        let (untied, all) = (model.calls.untied, count(model.calls.total, "call"));
        format!("{untied} of {all} could not be tied to one request, and are left out of the waits")
    })
}

/// The slowest request of each of the slowest tools.
pub fn slowest<'a>(model: &'a Model, tools: &[ToolLatency], limit: usize) -> Vec<&'a RequestRow> {
    let mut rows = Vec::from_iter(tools.iter().filter_map(|tool| model.requests.get(tool.slowest)));
    rows.sort_by_key(|row| Reverse(waits::length(&row.whole(model.now_ns))));
    rows.truncate(limit);
    rows
}

/// Such as `alice in search #12 (2026-03-01T14:03:07.412Z, request id 7f3a)`.
pub fn title(model: &Model, row: &RequestRow) -> String {
    let (request, user) = (&row.request, &row.request.caller.user);
    let reference = findings::log_reference(model, request.seq, request.at_ns);
    format!("{user} in {} #{} ({reference})", row.operation(), request.seq)
}

impl Waterfall {
    pub fn of(model: &Model, row: &RequestRow) -> Self {
        let span = row.whole(model.now_ns);
        let mut waits = waits::of(model, row);
        waits.sort_by_key(|wait| Reverse(wait.nanos()));
        let omitted = waits.drain(MAX_STEPS.min(waits.len())..).count();
        waits.sort_by_key(|wait| wait.span.start);
        let mut steps = Vec::from_iter(waits.into_iter().map(|wait| {
            let queued = if wait.span.end <= row.request.at_ns { "queued for " } else { "" };
            let holder = wait.held_by.map(|seq| format!(" #{seq}")).unwrap_or_default();
            let label = format!("{queued}{}{holder}", wait.describe());
            Step { label, on: Some(wait.on), nanos: wait.nanos(), spans: vec![wait.span] }
        }));
        let runs = row.runs.iter().map(|run| run.at_ns.max(span.start)..run.end_ns.min(span.end));
        let spans = Vec::from_iter(runs.filter(|run| !run.is_empty()));
        if !spans.is_empty() {
            let nanos = spans.iter().map(waits::length).fold(0, u64::saturating_add);
            steps.push(Step { label: "its own code runs".into(), on: None, spans, nanos });
        }
        Self { span, steps, omitted }
    }

    /// Where a stretch starts and ends, as shares of the whole.
    pub fn shares(&self, part: &Range<Nanos>) -> (f64, f64) {
        let whole = waits::length(&self.span).max(1) as f64;
        let share = |at_ns: Nanos| (at_ns.saturating_sub(self.span.start) as f64 / whole).min(1.0);
        (share(part.start), share(part.end))
    }

    /// A step as a row of so many characters.
    pub fn bar(&self, step: &Step, width: usize) -> String {
        let mut columns = vec!['·'; width];
        for (from, to) in step.spans.iter().map(|part| self.shares(part)) {
            let first = ((from * width as f64) as usize).min(width.saturating_sub(1));
            let end = ((to * width as f64).round() as usize).max(first + 1);
            columns.iter_mut().take(end).skip(first).for_each(|column| *column = '█');
        }
        columns.into_iter().collect()
    }
}
