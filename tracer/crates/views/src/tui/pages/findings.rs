//! The findings, with the chosen one in short.

use super::{
    evidence::{self, Evidence, FindingKey},
    split,
    timeline::Timeline,
};
use crate::{
    report::{findings, tables},
    tui::{
        list::List,
        page::{Key, Page, Reaction, Scene, open},
        prose::Prose,
        theme::{FAINT, PLAIN, STRONG},
    },
};
use ratatui::{Frame, layout::Rect};
use skillspy_analysis::{
    Analysis,
    rules::Finding,
    words::{self, count},
};

const PREVIEW_LINES: u16 = 8;
const NAMED_USERS: usize = 8;

pub struct Findings(List<FindingKey>);

impl Default for Findings {
    fn default() -> Self {
        Self(List::new(&["RULE"]))
    }
}

/// With nothing found, what matters is how much was looked at.
fn nothing_found(analysis: &Analysis, prose: &mut Prose) {
    prose.say(&findings::none(analysis), PLAIN);
    if !analysis.users.is_empty() {
        prose.heading("Seen");
        let users = analysis.users.iter().take(NAMED_USERS);
        let mut users: Vec<String> = users
            .map(|user| format!("{} ({})", user.user, count(user.requests, "request")))
            .collect();
        users.extend(
            analysis
                .users
                .get(NAMED_USERS)
                .map(|_| format!("and {} more", analysis.users.len() - NAMED_USERS)),
        );
        prose.say(&users.join(", "), PLAIN);
    }
    prose.heading("Not seen");
    for gap in &analysis.gaps {
        prose.item("- ".into(), &gap.text, FAINT);
    }
}

impl Page for Findings {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (analysis, mut prose) = (scene.analysis, Prose::new(area));
        if analysis.findings.is_empty() {
            nothing_found(analysis, &mut prose);
            return prose.draw(frame, area);
        }
        let [top, bottom] = split(area, analysis.findings.len(), PREVIEW_LINES);
        self.0.draw(
            frame,
            top,
            scene,
            tables::findings(&analysis.findings),
            analysis.findings.iter().map(Finding::key),
        );
        let Some(finding) = self.0.selected().and_then(|key| evidence::find(analysis, key)) else {
            return;
        };
        prose.say(&finding.summary, STRONG);
        for note in [findings::candidates(finding), findings::processes(analysis.model, finding)] {
            note.iter().for_each(|sentence| prose.say(sentence, FAINT));
        }
        prose.say(&format!("{}, {}", finding.rule.id, words::variant(finding.confidence)), FAINT);
        evidence::add_steps(
            &mut prose,
            analysis.model,
            finding.clearest_first().first().unwrap_or(&&[][..]),
            0,
        );
        evidence::add_fix(&mut prose, finding);
        prose.draw_below(frame, bottom);
    }

    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction {
        let finding = self.0.selected().and_then(|key| evidence::find(scene.analysis, key));
        match key {
            Key::Open => open(finding.map(Evidence::of)),
            Key::Letter('t') => open(finding.and_then(Timeline::at_finding)),
            _ => self.0.on_key(key),
        }
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("Enter", "evidence"), ("x", "exposures"), ("t", "timeline")]
    }
}
