//! The stacks of the wall-clock flamegraph. Each instant of a request is counted once, in microseconds.

use rustc_hash::FxHashMap;
use skillspy_analysis::{
    model::{Measure, Model, NO_STACK, RequestRow, Root},
    waits::{self, length, without},
};
use skillspy_event::Nanos;
use std::ops::Range;

/// The part of a request in which the probes could not tell whether it ran or waited.
const NOT_KNOWN: &str = "(running or waiting: not followed)";

/// By root, stack, and the name of a wait.
pub type Counts = FxHashMap<(Root, u32, Option<String>), u64>;

fn add_request(model: &Model, row: &RequestRow, counts: &mut Counts) {
    let (user, operation) = (row.request.caller.user.clone(), row.operation().clone());
    let root = Root::Request { user, operation };
    let mut add = |stack, wait: Option<String>, nanos: Nanos| {
        let total = counts.entry((root.clone(), stack, wait)).or_default();
        *total = total.saturating_add(nanos / 1000);
    };
    let mut taken = Vec::from_iter(row.runs.iter().map(|run| run.at_ns..run.end_ns));
    let mut take = |span: Range<Nanos>| {
        let span = span.start.max(*model.focus.start())..span.end.min(*model.focus.end());
        taken.sort_by_key(|known| known.start);
        let nanos = without(span.clone(), &taken).iter().map(length).sum::<Nanos>();
        taken.extend((!span.is_empty()).then_some(span));
        nanos
    };
    for wait in waits::of(model, row) {
        add(NO_STACK, Some(format!("waits for {}", wait.describe())), take(wait.span));
    }
    if !model.is_followed(row) {
        add(NO_STACK, Some(NOT_KNOWN.into()), take(row.whole(model.now_ns)));
    }

    // Samples miss the time in the kernel, so they only share out the time that it ran.
    let focus = (*model.focus.start(), *model.focus.end());
    let ran = row.runs.iter().map(|run| length(&(run.at_ns.max(focus.0)..run.end_ns.min(focus.1))));
    let ran_ns = ran.fold(0, u64::saturating_add);
    let samples = || row.counts.iter().filter(|(key, _)| key.0 == Measure::Cpu);
    let all = samples().map(|(_, count)| *count as f64).sum::<f64>();
    for (&(_, stack), &count) in samples() {
        add(stack, None, (ran_ns as f64 * count as f64 / all) as Nanos);
    }
    if all == 0.0 {
        add(NO_STACK, None, ran_ns);
    }
}

pub fn counts(model: &Model) -> Counts {
    let mut counts = Counts::default();
    model.requests.rows().for_each(|row| add_request(model, row, &mut counts));
    counts
}
