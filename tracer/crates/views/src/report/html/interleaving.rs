//! Draws the requests of one example side by side, with its steps numbered.

use maud::{Markup, html};
use skillspy_analysis::{
    model::{Model, RequestRow, Run},
    rules::Evidence,
    words::{self, clip, plain},
};
use skillspy_event::{Nanos, facts::RequestRef};

const WIDTH: f64 = 900.0;
const LEFT: f64 = 190.0;
const RIGHT: f64 = WIDTH - 24.0;
const LANE: f64 = 44.0;
const RADIUS: f64 = 9.0;
const MAX_RUNS: usize = 48;
const LABEL_WIDTH: usize = 26;
/// Stretches up to about this long are to scale.
const SHORT_NS: f64 = 30_000.0;

/// A request runs for microseconds and its value may wait for minutes, so each stretch between two
/// instants gets the logarithm of its length.
struct Axis(Vec<(Nanos, f64)>);

impl Axis {
    fn through(mut instants: Vec<Nanos>) -> Self {
        instants.sort_unstable();
        instants.dedup();
        let mut points: Vec<(Nanos, f64)> = Vec::new();
        for at_ns in instants {
            let x = points.last().map_or(0.0, |last| {
                last.1 + ((at_ns - last.0) as f64 / SHORT_NS).ln_1p().powf(1.5)
            });
            points.push((at_ns, x));
        }
        Self(points)
    }

    /// The position of an instant, which must be one that the axis was made from.
    fn x(&self, at_ns: Nanos) -> f64 {
        let length = self.0.last().map_or(0.0, |last| last.1).max(f64::MIN_POSITIVE);
        let point = self.0.get(self.0.partition_point(|point| point.0 < at_ns));
        (LEFT + (RIGHT - LEFT) * (point.map_or(0.0, |point| point.1) / length)).round()
    }
}

fn runs(row: &RequestRow) -> impl Iterator<Item = &Run> {
    row.runs.iter().take(MAX_RUNS)
}

/// From the rim of one step's circle to that of the next.
fn arrow((x1, y1): (f64, f64), (x2, y2): (f64, f64)) -> Option<String> {
    let length = (x2 - x1).hypot(y2 - y1);
    let (dx, dy) = ((x2 - x1) / length, (y2 - y1) / length);
    let (tip_x, tip_y) = (x2 - (RADIUS + 2.0) * dx, y2 - (RADIUS + 2.0) * dy);
    let barb = |side: f64| {
        format!("{:.1} {:.1}", tip_x - 8.0 * dx + side * dy, tip_y - 8.0 * dy - side * dx)
    };
    (y1 != y2).then(|| {
        format!(
            "M{x1} {y1}L{tip_x:.1} {tip_y:.1}M{}L{tip_x:.1} {tip_y:.1}L{}",
            barb(4.0),
            barb(-4.0)
        )
    })
}

pub fn drawing(model: &Model, steps: &[Evidence]) -> Markup {
    let requests: Vec<(usize, &RequestRef)> =
        (1..).zip(steps).filter_map(|(number, step)| Some((number, step.by.as_ref()?))).collect();
    let mut lanes: Vec<(&RequestRef, Option<&RequestRow>)> = Vec::new();
    for (_, by) in &requests {
        if lanes.iter().all(|lane| lane.0.request != by.request) {
            lanes.push((by, model.requests.get(by.request)));
        }
    }
    if lanes.len() < 2 {
        return html! {};
    }
    let edges = lanes.iter().flat_map(|lane| lane.1).flat_map(|row| {
        let span = row.span(model.now_ns);
        runs(row).flat_map(|run| [run.at_ns, run.end_ns]).chain([span.start, span.end])
    });
    let axis = Axis::through(edges.chain(requests.iter().map(|(_, by)| by.at_ns)).collect());
    let middle = |lane: usize| LANE * (lane as f64 + 0.5);
    let mut points: Vec<(f64, f64)> = Vec::new();
    for (_, by) in &requests {
        let y = middle(lanes.iter().position(|lane| lane.0.request == by.request).unwrap_or(0));
        // Two steps of one request may be too close for their circles.
        let hidden = points
            .last()
            .filter(|last| last.1 == y && (axis.x(by.at_ns) - last.0).abs() < 2.0 * RADIUS);
        points.push((hidden.map_or(axis.x(by.at_ns), |last| last.0 + 2.0 * RADIUS), y));
    }
    let bar = |class: &str, from_ns, to_ns, lane, height: f64| {
        html! {
            rect class=(class) x=(axis.x(from_ns)) y=(middle(lane) - height / 2.0)
                width=((axis.x(to_ns) - axis.x(from_ns)).max(2.0)) height=(height) rx="2" {}
        }
    };
    let span_ns = axis.0.last().zip(axis.0.first()).map_or(0, |(last, first)| last.0 - first.0);
    html! {
        figure.interleaving {
            div.scroll.wide tabindex="0" { svg viewBox={ "0 0 " (WIDTH) " " (LANE * lanes.len() as f64) } role="img" aria-label="The requests over time" {
                @for (lane, (by, row)) in lanes.iter().enumerate() {
                    text.user x="0" y=(middle(lane) - 2.0) { (clip(&plain(&by.user), LABEL_WIDTH)) }
                    text x="0" y=(middle(lane) + 13.0) { (clip(&plain(&by.tool), LABEL_WIDTH - 8)) " #" (by.request) }
                    path.rule d={ "M" (LEFT) " " (middle(lane)) "H" (RIGHT) } {}
                    @if let Some(row) = row {
                        @let span = row.span(model.now_ns);
                        (bar("wait", span.start, span.end, lane, 10.0))
                        @for run in runs(row) { (bar("run", run.at_ns, run.end_ns, lane, 22.0)) }
                    }
                }
                @for path in points.windows(2).filter_map(|pair| arrow(pair[0], pair[1])) { path.arrow d=(path) {} }
                @for ((number, _), (x, y)) in requests.iter().zip(&points) {
                    circle cx=(x) cy=(y) r=(RADIUS) {}
                    text.step x=(x) y=(y + 4.0) { (number) }
                }
            } }
            figcaption {
                i.run {} "runs" i.wait {} "in flight · " (words::duration(span_ns)) " in all, with long stretches drawn short"
            }
        }
    }
}
