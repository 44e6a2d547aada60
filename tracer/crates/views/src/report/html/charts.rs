//! Each user's requests, each collection's size and the memory, over the time of the trace.

use crate::report::{findings, memory, tables};
use maud::{Markup, html};
use rustc_hash::FxHashMap;
use skillspy_analysis::{
    Analysis,
    model::{Model, StateRow, memory::Part},
    words::{self, clip, plain},
};
use skillspy_event::{Kind, Nanos};

/// Further users get no lane, so that the chart fits a page.
const MAX_LANES: usize = 12;
const BUCKETS: usize = 142;
const BUCKET_WIDTH: usize = 5;
const LEFT: usize = 190;
const LANE: usize = 34;
const BAR: f64 = 20.0;
const MAX_CHARTS: usize = 12;
const CHART: (f64, f64) = (300.0, 90.0);

fn along(model: &Model, at_ns: Nanos) -> f64 {
    (at_ns as f64 / model.now_ns.max(1) as f64).min(1.0)
}

pub fn activity(analysis: &Analysis) -> Markup {
    let model = analysis.model;
    let replies = analysis.wrong_replies.rows.iter().map(|row| &row.reader);
    let mut leaks = Vec::from_iter(
        findings::leaks(analysis).into_iter().map(|(_, leak)| &leak.read).chain(replies),
    );
    leaks.sort_by_key(|read| read.at_ns);
    let bucket = |at_ns| ((along(model, at_ns) * BUCKETS as f64) as usize).min(BUCKETS - 1);
    let mut users: Vec<&str> = analysis.users.iter().map(|user| &*user.user).collect();
    let readers: rustc_hash::FxHashSet<&str> = leaks.iter().map(|read| &*read.user).collect();
    users.sort_by_key(|user| !readers.contains(user));
    users.truncate(MAX_LANES);
    let mut counts: FxHashMap<&str, [u32; BUCKETS]> =
        users.iter().map(|user| (*user, [0; BUCKETS])).collect();
    for row in model.requests.rows() {
        counts
            .entry(&row.request.caller.user)
            .and_modify(|counts| counts[bucket(row.request.at_ns)] += 1);
    }
    let most = f64::from(counts.values().flatten().copied().max().unwrap_or(0).max(1));
    let bars = |user: &str, base: usize| -> String {
        let filled = counts[user].iter().enumerate().filter(|(_, count)| **count > 0);
        filled
            .map(|(at, count)| {
                let height = (BAR * f64::from(*count) / most).max(1.5);
                format!("M{} {base}v-{height:.1}h4v{height:.1}z", LEFT + at * BUCKET_WIDTH)
            })
            .collect()
    };
    let marks = |user: &str, base: usize| -> String {
        let of_user = leaks.iter().filter(|read| &*read.user == user);
        let mut buckets: Vec<usize> = of_user.map(|read| bucket(read.at_ns)).collect();
        buckets.dedup();
        buckets
            .iter()
            .map(|at| format!("M{} {}h4v4h-4z", LEFT + at * BUCKET_WIDTH, base + 2))
            .collect()
    };
    html! {
        @if !users.is_empty() { figure {
            div.scroll.wide tabindex="0" { svg viewBox={ "0 0 900 " (LANE * users.len() + 16) } role="img" aria-label="Each user's requests over time" {
                @for (lane, user) in users.iter().enumerate() {
                    @let base = LANE * lane + 24;
                    text.user x="0" y=(base - 2) { (clip(&plain(user), 26)) }
                    path.run d=(bars(user, base)) {}
                    path.leak d=(marks(user, base)) {}
                }
                text x=(LEFT) y=(LANE * users.len() + 12) { "0 s" }
                text x="900" y=(LANE * users.len() + 12) text-anchor="end" { (words::duration(model.now_ns)) }
            } }
            figcaption { i.run {} "requests" i.leak {} "got something of another user's" }
        } }
    }
}

pub fn growth(model: &Model, rows: &[&StateRow]) -> Markup {
    let changed = rows.iter().filter(|row| row.history.len() > 1 && row.kind != Kind::Value);
    html! { div.charts { @for row in changed.take(MAX_CHARTS) { (chart(model, row)) } } }
}

/// A chart for each part that has changed.
pub fn memory(model: &Model) -> Markup {
    let histories = Part::ALL.map(|part| {
        let points = model
            .memory
            .ledgers
            .iter()
            .filter_map(|breakdown| Some((breakdown.at_ns, part.bytes(breakdown)?)));
        (part, points.collect::<Vec<_>>())
    });
    html! { div.charts {
        @for (part, history) in histories.iter().filter(|(_, history)| history.windows(2).any(|pair| pair[0].1 != pair[1].1)) {
            figure {
                // Its whole name would take two lines.
                b { "In " @if *part == Part::External { "external memory" } @else { (memory::name(*part)) } }
                (plot(model, history, |least, most| format!("{} to {}", words::bytes(least), words::bytes(most))))
            }
        }
    } }
}

/// `history` is not empty.
fn plot(model: &Model, history: &[(Nanos, u64)], range: fn(u64, u64) -> String) -> Markup {
    let (width, height) = CHART;
    let sizes = || history.iter().map(|point| point.1);
    let (least, most) = (sizes().min().unwrap_or(0), sizes().max().unwrap_or(0));
    let y = |size: u64| {
        height - 2.0 - (height - 18.0) * (size - least) as f64 / (most - least).max(1) as f64
    };
    let start = width * along(model, history[0].0);
    let steps = history
        .iter()
        .map(|&(at_ns, size)| format!("H{:.1}V{:.1}", width * along(model, at_ns), y(size)));
    let line = format!("M{start:.1} {:.1}{}H{width}", y(history[0].1), steps.collect::<String>());
    html! {
        svg viewBox={ "0 0 " (width) " " (height + 14.0) } role="img" aria-label="Its size over time" {
            path.area d={ (line) "V" (height) "H" (format!("{start:.1}")) "z" } {}
            path.line d=(line) {}
            text x="0" y="10" { (range(least, most)) }
            text x="0" y=(height + 12.0) { "0 s" }
            text x=(width) y=(height + 12.0) text-anchor="end" { (words::duration(model.now_ns)) }
        }
    }
}

fn chart(model: &Model, row: &StateRow) -> Markup {
    html! {
        figure {
            b { (plain(&row.place.path)) } " " span.quiet { (plain(&words::location(&row.place.location()))) }
            (plot(model, &row.history, |least, most| format!("{least} to {most} entries")))
            figcaption {
                (row.size_last()) " at the end"
                @if let Some(bytes) = row.bytes { ", " (words::bytes(bytes)) }
                @if let Some(adders) = tables::added_by(model, row) { ". Added by " (plain(&adders)) }
            }
        }
    }
}
