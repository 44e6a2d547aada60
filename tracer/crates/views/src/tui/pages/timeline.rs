//! A lane for each user, with the write and the read of each leak marked.

use super::{NO_REQUEST, draw_empty, trace::Trace};
use crate::{
    report::findings,
    tui::{
        lanes::{Axis, LEGEND, Lane},
        page::{Key, Page, Reaction, Scene, moved, open},
        prose::Prose,
        theme::{self, ALARM, CHOSEN, FAINT, PLAIN},
    },
};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    text::Span,
};
use skillspy_analysis::{
    Analysis,
    rules::{Finding, Handover},
    words,
};
use skillspy_event::{Nanos, facts::RequestRef};
use std::{collections::BTreeMap, ops::Range, sync::Arc};
use unicode_width::UnicodeWidthStr;

/// Longer than it takes to judge a crossing, so that marks show while it follows the present.
const FIRST_SPAN_NS: Nanos = 3_000_000_000;
/// The limit of zooming in.
const LEAST_SPAN_NS: Nanos = 100_000;
const MAX_LABEL_WIDTH: usize = 18;
const FOOT_LINES: u16 = 5;

pub struct Timeline {
    /// The time at the right edge. `None` while the view follows the present.
    end_ns: Option<Nanos>,
    span_ns: Nanos,
    /// The read of the chosen leak.
    leak: Option<RequestRef>,
    user: Option<Arc<str>>,
    /// The lanes' users at the last drawing.
    users: Vec<Arc<str>>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { end_ns: None, span_ns: FIRST_SPAN_NS, leak: None, user: None, users: Vec::new() }
    }
}

impl Timeline {
    pub fn around(span: Range<Nanos>) -> Self {
        let margin_ns = (span.end.saturating_sub(span.start) / 2).max(10 * LEAST_SPAN_NS);
        let end_ns = span.end.saturating_add(margin_ns);
        Self {
            end_ns: Some(end_ns),
            span_ns: end_ns.saturating_sub(span.start.saturating_sub(margin_ns)).max(LEAST_SPAN_NS),
            ..Self::default()
        }
    }

    fn at_leak(leak: &Handover) -> Self {
        let (read, write_ns) = (&leak.read, leak.write.as_ref().unwrap_or(&leak.read).at_ns);
        let span = write_ns.min(read.at_ns)..write_ns.max(read.at_ns);
        Self { leak: Some(read.clone()), user: Some(read.user.clone()), ..Self::around(span) }
    }

    pub fn at_finding(finding: &Finding) -> Option<Self> {
        let instants =
            finding.examples.first()?.iter().filter_map(|step| Some(step.by.as_ref()?.at_ns));
        let is_example = |leak: &&Handover| instants.clone().any(|at_ns| at_ns == leak.read.at_ns);
        finding
            .handovers
            .iter()
            .find(is_example)
            .or(finding.handovers.last())
            .map(Self::at_leak)
            .or_else(|| Some(Self::around(instants.clone().min()?..instants.max()?)))
    }

    fn window(&self, now_ns: Nanos) -> Range<Nanos> {
        let end_ns = self.end_ns.unwrap_or(now_ns).max(self.span_ns);
        end_ns - self.span_ns..end_ns
    }

    fn cursor(&self) -> usize {
        self.users.iter().position(|user| Some(user) == self.user.as_ref()).unwrap_or(0)
    }

    /// Moves the right edge. At or past the present, the view follows the present.
    fn end_at(&mut self, end_ns: Nanos, now_ns: Nanos) {
        self.end_ns = Some(end_ns).filter(|&end_ns| end_ns < now_ns);
    }

    fn zoom(&mut self, span_ns: Nanos, now_ns: Nanos) {
        let middle_ns = self.window(now_ns).start + self.span_ns / 2;
        self.span_ns = span_ns.min(now_ns.max(FIRST_SPAN_NS)).max(LEAST_SPAN_NS);
        self.end_ns = self.end_ns.map(|_| middle_ns.saturating_add(self.span_ns / 2));
    }

    /// With none chosen, the search starts at the window's edge, and it goes round at the ends.
    fn jump(&mut self, analysis: &Analysis, is_forward: bool) {
        let (leaks, window) = (findings::leaks(analysis), self.window(analysis.model.now_ns));
        let from_ns = self
            .leak
            .as_ref()
            .map_or(if is_forward { window.start } else { window.end }, |read| read.at_ns);
        let next = match is_forward {
            true => leaks.iter().find(|(_, leak)| leak.read.at_ns > from_ns).or(leaks.first()),
            false => leaks.iter().rfind(|(_, leak)| leak.read.at_ns < from_ns).or(leaks.last()),
        };
        if let Some((_, leak)) = next {
            *self = Self::at_leak(leak);
        }
    }

    fn add_foot(&self, prose: &mut Prose, leaks: &[(&Finding, &Handover)]) {
        prose.say(&format!("{LEGEND}  W writes  R reads another's"), FAINT);
        let Some((finding, leak)) =
            leaks.iter().find(|(_, leak)| Some(&leak.read) == self.leak.as_ref())
        else {
            let advice = format!(
                "A sample of {} is marked. n and N go to each",
                words::count(leaks.len() as u64, "leak")
            );
            return prose.say(if leaks.is_empty() { "No leak to mark" } else { &advice }, PLAIN);
        };
        prose.say(
            &format!("{} at {}", finding.rule.name, findings::place(finding)),
            theme::severity(finding.severity),
        );
        for (sign, by) in leak.write.iter().map(|write| ("W ", write)).chain([("R ", &leak.read)]) {
            prose.item(
                Span::styled(sign, ALARM),
                &format!("{}  {}", words::instant(by.at_ns), findings::who(by)),
                PLAIN,
            );
        }
    }
}

impl Page for Timeline {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (analysis, model) = (scene.analysis, scene.analysis.model);
        if analysis.users.is_empty() {
            return draw_empty(frame, area, NO_REQUEST);
        }
        let [top, bottom] = Layout::vertical([
            Constraint::Fill(1),
            Constraint::Length(FOOT_LINES.min(area.height / 3)),
        ])
        .areas(area);
        let (window, height) =
            (self.window(model.now_ns), usize::from(top.height).saturating_sub(1).max(1));
        let label_width = analysis
            .users
            .iter()
            .map(|user| user.user.width())
            .max()
            .unwrap_or(0)
            .min(MAX_LABEL_WIDTH);
        let axis = Axis::new(window.clone(), label_width, area.width.into());

        // Idle users keep their lanes while there is room, so that none jumps about.
        let idle = analysis.users.iter().filter(|_| analysis.users.len() <= height);
        let mut lanes: BTreeMap<&Arc<str>, Lane> =
            idle.map(|user| (&user.user, axis.lane())).collect();
        for row in model.requests.during(window) {
            lanes
                .entry(&row.request.caller.user)
                .or_insert_with(|| axis.lane())
                .add(row, model.now_ns);
        }
        let leaks = findings::leaks(analysis);
        for (_, leak) in &leaks {
            for (sign, by) in leak.write.iter().map(|write| ('W', write)).chain([('R', &leak.read)])
            {
                lanes.entry(&by.user).and_modify(|lane| {
                    lane.mark(by.at_ns, sign, Some(&leak.read) == self.leak.as_ref())
                });
            }
        }
        lanes.retain(|user, _| scene.admits([user]));
        self.users = lanes.keys().map(|&user| user.clone()).collect();

        let (mut prose, cursor, is_airy) =
            (Prose::new(area), self.cursor(), 2 * lanes.len() <= height);
        prose.lines.push(axis.ruler());
        for (at, (user, lane)) in
            lanes.iter().enumerate().skip((cursor + 1).saturating_sub(height)).take(height)
        {
            if is_airy {
                prose.gap();
            }
            prose.lines.push(lane.line(user, if at == cursor { CHOSEN } else { PLAIN }));
        }
        prose.draw(frame, top);
        let mut foot = Prose::new(area);
        self.add_foot(&mut foot, &leaks);
        foot.draw_below(frame, bottom);
    }

    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction {
        let model = scene.analysis.model;
        let (now_ns, window, step_ns) = (model.now_ns, self.window(model.now_ns), self.span_ns / 4);
        match key {
            Key::Left => self.end_at(window.end.saturating_sub(step_ns), now_ns),
            Key::Right => self.end_at(window.end.saturating_add(step_ns), now_ns),
            Key::First => self.end_at(self.span_ns, now_ns),
            Key::Last => *self = Self::default(),
            Key::Letter('+' | '=') => self.zoom(self.span_ns / 2, now_ns),
            Key::Letter('-') => self.zoom(self.span_ns.saturating_mul(2), now_ns),
            Key::Letter(letter @ ('n' | 'N')) => self.jump(scene.analysis, letter == 'n'),
            Key::Open => {
                let user = self.users.get(self.cursor());
                let read = self
                    .leak
                    .as_ref()
                    .filter(|read| Some(&read.user) == user && window.contains(&read.at_ns));
                let middle_ns = window.start + self.span_ns / 2;
                let of_user = model
                    .requests
                    .during(window)
                    .filter(|row| Some(&row.request.caller.user) == user);
                let nearest = of_user.min_by_key(|row| {
                    (
                        read.is_none_or(|read| read.request != row.request.seq),
                        row.request.at_ns.abs_diff(middle_ns),
                    )
                });
                return open(nearest.map(Trace::of));
            }
            _ => {
                let Some(cursor) = moved(self.cursor(), key, 10) else { return Reaction::Ignored };
                self.user = self.users.get(cursor).or(self.users.last()).cloned();
            }
        }
        Reaction::Done
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("n", "leak"), ("←→", "pan"), ("+-", "zoom"), ("G", "now"), ("Enter", "trace")]
    }

    fn title(&self) -> String {
        "timeline".into()
    }
}
