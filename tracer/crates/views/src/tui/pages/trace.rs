//! One request: when it ran, who ran in between, and what it did.

use super::{draw_empty, timeline::Timeline};
use crate::{
    report::{findings, latency::Waterfall, tables},
    tui::{
        lanes::{Axis, LEGEND},
        page::{Key, Page, Reaction, Scene, open},
        prose::{Prose, Scroll},
        theme::{ACCENT, ALARM, FAINT, PLAIN, STRONG, WARNING},
    },
};
use ratatui::{Frame, layout::Rect, style::Style, text::Span};
use skillspy_analysis::{
    Analysis,
    model::{Measure, Model, RequestRow},
    waits,
    words::{self, count},
};
use skillspy_event::{Nanos, Seq};
use std::{cmp::Reverse, collections::BTreeMap};

/// Longer lists are cut, here and below, so that the page fits a screen.
const MAX_OTHERS: usize = 6;
const MAX_NAMED: usize = 3;
const MAX_CALLERS: usize = 5;
const LABEL_WIDTH: usize = 24;

pub struct Trace {
    seq: Seq,
    scroll: Scroll,
}

fn label(row: &RequestRow) -> String {
    format!("{} {} #{}", row.request.caller.user, row.operation(), row.request.seq)
}

fn add_lanes(prose: &mut Prose, analysis: &Analysis, row: &RequestRow, others: &[&RequestRow]) {
    let (now_ns, leaks) = (analysis.model.now_ns, findings::leaks(analysis));
    let span = row.span(now_ns);
    let axis = Axis::new(
        span.start..span.end.max(row.ran().map_or(0, |ran| ran.end)),
        LABEL_WIDTH,
        prose.width,
    );
    prose.lines.push(axis.ruler());
    for shown in [row].into_iter().chain(others.iter().copied().take(MAX_OTHERS)) {
        let mut lane = axis.lane();
        lane.add(shown, now_ns);
        for (_, leak) in &leaks {
            let sides = leak.write.iter().map(|write| ('W', write)).chain([('R', &leak.read)]);
            sides
                .filter(|(_, by)| by.request == shown.request.seq)
                .for_each(|(sign, by)| lane.mark(by.at_ns, sign, false));
        }
        prose
            .lines
            .push(lane.line(&label(shown), if std::ptr::eq(shown, row) { STRONG } else { PLAIN }));
    }
    let more = others.get(MAX_OTHERS).map(|_| format!("and {} more.  ", others.len() - MAX_OTHERS));
    prose.say(&(more.unwrap_or_default() + LEGEND), FAINT);
}

fn add_waterfall(prose: &mut Prose, model: &Model, row: &RequestRow) {
    let waterfall = Waterfall::of(model, row);
    if waterfall.steps.iter().all(|step| step.on.is_none()) {
        return;
    }
    prose.heading(&format!(
        "Waits, of {} since it arrived",
        words::duration(waits::length(&waterfall.span))
    ));
    for step in &waterfall.steps {
        let bar = Span::styled(format!("{} ", waterfall.bar(step, prose.width / 3)), ACCENT);
        prose.item(bar, &format!("{}  {}", words::duration(step.nanos), step.label), PLAIN);
    }
}

fn call_steps(model: &Model, row: &RequestRow) -> Vec<(Nanos, String, Style)> {
    let calls = model.calls.listed(row.request.seq);
    let steps = calls.iter().map(|call| {
        let (ending, style) = if call.failed { ("fails", WARNING) } else { ("answered", PLAIN) };
        let (protocol, took) = (call.protocol.name(), words::duration(call.wall_ns));
        (call.at_ns, format!("calls {protocol}: {}, {ending} after {took}", call.shape), style)
    });
    let unlisted = model.calls.unlisted(row.request.seq);
    let rest = calls.last().filter(|_| unlisted > 0);
    let rest =
        rest.map(|last| (last.at_ns, format!("makes {}", count(unlisted, "more call")), FAINT));
    steps.chain(rest).collect()
}

fn steps(
    analysis: &Analysis,
    row: &RequestRow,
    others: &[&RequestRow],
) -> Vec<(Nanos, String, Style)> {
    let mut steps = vec![(row.request.at_ns, "arrives".to_owned(), PLAIN)];
    for run in &row.runs {
        let (time, cpu) = (words::duration(run.end_ns - run.at_ns), words::duration(run.cpu_ns));
        steps.push((run.at_ns, format!("runs for {time}, with {cpu} of CPU"), PLAIN));
    }
    for pair in row.runs.windows(2) {
        let (from_ns, to_ns) = (pair[0].end_ns, pair[1].at_ns);
        let ran = others
            .iter()
            .filter(|other| other.runs.iter().any(|run| run.at_ns < to_ns && run.end_ns > from_ns));
        let mut names: Vec<String> =
            ran.clone().take(MAX_NAMED).map(|other| label(other)).collect();
        names.extend(
            ran.clone().nth(MAX_NAMED).map(|_| format!("{} more", ran.count() - MAX_NAMED)),
        );
        let meanwhile = if names.is_empty() {
            String::new()
        } else {
            format!(". Meanwhile: {}", names.join(", "))
        };
        steps.push((
            from_ns,
            format!("waits for {}{meanwhile}", words::duration(to_ns.saturating_sub(from_ns))),
            FAINT,
        ));
    }
    steps.extend(call_steps(analysis.model, row));
    for (finding, leak) in findings::leaks(analysis) {
        let place = findings::place(finding);
        if leak.read.request == row.request.seq {
            let owner = leak.write.as_ref().map_or("another user".into(), findings::who);
            steps.push((leak.read.at_ns, format!("gets what {owner} left at {place}"), ALARM));
        } else if let Some(write) =
            leak.write.as_ref().filter(|write| write.request == row.request.seq)
        {
            steps.push((
                write.at_ns,
                format!("leaves something at {place} that {} gets", findings::who(&leak.read)),
                ALARM,
            ));
        }
    }
    steps.extend(
        row.reply.map(|reply| (reply.at_ns, format!("ends: {}", tables::outcome(row)), PLAIN)),
    );
    steps.sort_by_key(|step| step.0);
    steps
}

fn add_sites(prose: &mut Prose, model: &Model, row: &RequestRow, measure: Measure, heading: &str) {
    let mut sites: BTreeMap<String, u64> = BTreeMap::new();
    for (&(_, stack), count) in row.counts.iter().filter(|(key, _)| key.0 == measure) {
        let frame = model.profile.frames(stack).rfind(|frame| !frame.native);
        *sites.entry(frame.map_or("(native code)".into(), words::frame)).or_default() += count;
    }
    let mut sites = Vec::from_iter(sites);
    sites.sort_by_key(|site| Reverse(site.1));
    if !sites.is_empty() {
        prose.heading(heading);
    }
    sites
        .iter()
        .take(MAX_CALLERS)
        .for_each(|(site, count)| prose.item(format!("{count:>10}  ").into(), site, PLAIN));
}

impl Trace {
    pub fn of(row: &RequestRow) -> Self {
        Self { seq: row.request.seq, scroll: Scroll::default() }
    }
}

impl Page for Trace {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (analysis, model, mut prose) = (scene.analysis, scene.analysis.model, Prose::new(area));
        let Some(row) = model.requests.get(self.seq) else {
            return draw_empty(frame, area, "This request is now too old to be kept");
        };
        let span = row.span(model.now_ns);
        let took = words::duration(span.end - span.start);
        prose.say(&format!("{}: {} after {took}", label(row), tables::outcome(row)), STRONG);
        prose.say(&findings::log_reference(model, self.seq, span.start), FAINT);
        if model.is_followed(row) {
            let (cpu, slices, draws) = (
                words::duration(row.cpu_ns),
                count(row.slices, "slice"),
                count(row.draws, "Math.random call"),
            );
            prose.say(&format!("{cpu} of CPU in {slices}, {draws}"), PLAIN);
        } else if row.reply.is_some() {
            prose.say(
                "Not followed throughout: it may have run more than is shown. See Coverage",
                WARNING,
            );
        }
        let others: Vec<&RequestRow> = model
            .requests
            .during(span.clone())
            .filter(|other| other.request.seq != self.seq && other.process == row.process)
            .collect();
        add_lanes(&mut prose, analysis, row, &others);
        add_waterfall(&mut prose, model, row);
        prose.gap();
        for (at_ns, text, style) in
            steps(analysis, row, &others).into_iter().filter(|step| scene.admits([&step.1]))
        {
            let time = format!("+{}", words::duration(at_ns.saturating_sub(span.start)));
            prose.item(Span::styled(format!("{time:>10}  "), FAINT), &text, style);
        }
        add_sites(&mut prose, model, row, Measure::Random, "Math.random calls");
        add_sites(&mut prose, model, row, Measure::Cpu, "CPU samples");
        self.scroll.draw(frame, area, prose);
    }

    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction {
        let model = scene.analysis.model;
        match key {
            Key::Letter('t') => open(
                model.requests.get(self.seq).map(|row| Timeline::around(row.span(model.now_ns))),
            ),
            _ => self.scroll.on_key(key),
        }
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("↑↓", "scroll"), ("t", "timeline")]
    }

    fn title(&self) -> String {
        format!("request #{}", self.seq)
    }
}
