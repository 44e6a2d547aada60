//! One finding in full: its requests side by side, both stacks, the source and the fix.

use super::{draw_empty, timeline::Timeline};
use crate::{
    report::findings,
    tui::{
        lanes::Axis,
        page::{Key, Page, Reaction, Scene, open},
        prose::{Prose, Scroll},
        theme::{self, ALARM, FAINT, GOOD, PLAIN, STRONG},
    },
};
use ratatui::{Frame, layout::Rect, text::Span};
use skillspy_analysis::{
    Analysis,
    model::Model,
    rules::{self, Finding},
    words::{self, count},
};
use skillspy_event::facts::RequestRef;

/// A stack shows this many frames until it is expanded, so that both stacks fit on a small screen.
const FIRST_FRAMES: usize = 2;
const LABEL_WIDTH: usize = 18;

pub type FindingKey = (&'static str, String);

pub struct Evidence {
    key: FindingKey,
    scroll: Scroll,
    is_expanded: bool,
}

pub fn find<'a>(analysis: &'a Analysis, key: &FindingKey) -> Option<&'a Finding> {
    analysis.findings.iter().find(|finding| finding.key() == *key)
}

pub fn add_fix(prose: &mut Prose, finding: &Finding) {
    prose.item(Span::styled("Fix: ", GOOD.bold()), &finding.advice(), PLAIN);
}

pub fn add_steps(prose: &mut Prose, model: &Model, steps: &[rules::Evidence], max_frames: usize) {
    for (number, step) in (1..).zip(steps) {
        let who = step
            .by
            .as_ref()
            .map(|by| format!("{}  {} ", words::instant(by.at_ns), findings::who(by)));
        prose.item(
            Span::styled(format!("{number} "), ALARM),
            &(who.unwrap_or_default() + &step.what),
            PLAIN,
        );
        let frames = step.by.iter().flat_map(|by| findings::frames(model, by));
        prose.stack(model, 4, frames.take(max_frames));
    }
}

fn add_lanes(prose: &mut Prose, model: &Model, steps: &[rules::Evidence]) -> Option<()> {
    let requests =
        || ('1'..='9').zip(steps).filter_map(|(sign, step)| Some((sign, step.by.as_ref()?)));
    let mut lanes: Vec<&RequestRef> = Vec::new();
    for (_, by) in requests() {
        lanes.extend(lanes.iter().all(|known| known.request != by.request).then_some(by));
    }
    let spans =
        lanes.iter().filter_map(|by| Some(model.requests.get(by.request)?.span(model.now_ns)));
    let instants =
        spans.flat_map(|span| [span.start, span.end]).chain(requests().map(|(_, by)| by.at_ns));
    lanes.get(1)?;
    let axis = Axis::new(instants.clone().min()?..instants.max()?, LABEL_WIDTH, prose.width);
    prose.lines.push(axis.ruler());
    for by in lanes {
        let mut lane = axis.lane();
        model.requests.get(by.request).into_iter().for_each(|row| lane.add(row, model.now_ns));
        requests()
            .filter(|(_, step)| step.request == by.request)
            .for_each(|(sign, step)| lane.mark(step.at_ns, sign, true));
        prose.lines.push(lane.line(&format!("{} #{}", by.user, by.request), PLAIN));
    }
    Some(())
}

impl Evidence {
    pub fn of(finding: &Finding) -> Self {
        Self { key: finding.key(), scroll: Scroll::default(), is_expanded: false }
    }
}

impl Page for Evidence {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let Some(finding) = find(scene.analysis, &self.key) else {
            return draw_empty(frame, area, "Later traffic has withdrawn this finding");
        };
        let (model, mut prose) = (scene.analysis.model, Prose::new(area));
        let severity = Span::styled(
            words::variant(finding.severity) + "  ",
            theme::severity(finding.severity),
        );
        prose.item(severity, &finding.summary, STRONG);
        let (confidence, times) =
            (words::variant(finding.confidence), count(finding.count, "time"));
        prose.say(
            &format!(
                "{} at {}: {confidence}, {times}",
                finding.rule.name,
                findings::place(finding)
            ),
            FAINT,
        );
        if let Some(location) = findings::location(finding) {
            prose.source(2, location.line, model.profile.source_line(&location));
        }
        findings::candidates(finding).iter().for_each(|sentence| prose.say(sentence, FAINT));
        add_fix(&mut prose, finding);
        for (number, steps) in (1..).zip(finding.clearest_first()) {
            if number > 1 {
                prose.heading(&format!("Example {number}"));
            }
            add_lanes(&mut prose, model, steps);
            add_steps(
                &mut prose,
                model,
                steps,
                if self.is_expanded { usize::MAX } else { FIRST_FRAMES },
            );
        }
        self.scroll.draw(frame, area, prose);
    }

    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction {
        match key {
            Key::Letter('t') => {
                open(find(scene.analysis, &self.key).and_then(Timeline::at_finding))
            }
            Key::Letter('e') | Key::Open => {
                self.is_expanded = !self.is_expanded;
                Reaction::Done
            }
            _ => self.scroll.on_key(key),
        }
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("↑↓", "scroll"), ("e", "whole stacks"), ("t", "timeline")]
    }

    fn title(&self) -> String {
        self.key.0.into()
    }
}
