//! Each reply that had another user's data, the latest first.

use super::{draw_empty, trace::Trace};
use crate::{
    report::exposures,
    tui::{
        list::{List, MAX_ROWS},
        page::{Key, Page, Reaction, Scene, open},
        prose::Prose,
        theme::{FAINT, PLAIN, STRONG},
    },
};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
};
use skillspy_analysis::{rules::WrongReply, words};
use skillspy_event::Seq;

/// The headline, one owner's sentence, and the note, which may take two lines.
const SUMMARY_LINES: u16 = 5;

pub struct Exposures(List<Seq>);

impl Default for Exposures {
    fn default() -> Self {
        Self(List::new(&["TRACE ID", "FINDING", "#", "REQUEST ID"]))
    }
}

fn is_admitted(scene: &Scene, row: &WrongReply) -> bool {
    let time = || words::utc(&scene.analysis.model.header, row.reader.at_ns);
    let ids = row.ids.request_id.iter().chain(&row.ids.trace_id);
    let texts = row.owners().chain(ids).chain([&row.reader.user, &row.reader.tool, &row.finding]);
    scene.filter.is_empty()
        || scene.admits(Vec::from_iter(texts.map(|text| &**text).chain([&*time()])))
}

impl Page for Exposures {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (analysis, replies) = (scene.analysis, &scene.analysis.wrong_replies);
        let (headline, note) = (exposures::headline(analysis), exposures::note(analysis));
        if replies.rows.is_empty() {
            return draw_empty(frame, area, &format!("{headline}. {note}"));
        }
        let [top, bottom] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(SUMMARY_LINES)]).areas(area);
        let rows = replies.rows.iter().rev().filter(|row| is_admitted(scene, row));
        let rows = Vec::from_iter(rows.take(MAX_ROWS));
        let table = exposures::table(analysis, rows.iter().copied());
        let keys = rows.iter().map(|row| row.reader.request);
        self.0.draw(frame, top, &Scene { filter: "", ..*scene }, table, keys);

        let mut prose = Prose::new(area);
        prose.say(&headline, STRONG);
        let chosen = rows.iter().find(|row| Some(&row.reader.request) == self.0.selected());
        let owners = replies.by_owner();
        if let Some(owner) =
            owners.iter().find(|owner| chosen.is_some_and(|row| row.owner == *owner.user))
        {
            prose.say(&exposures::of_owner(owner), PLAIN);
        }
        prose.say(&note, FAINT);
        prose.draw_below(frame, bottom);
    }

    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction {
        let requests = &scene.analysis.model.requests;
        match key {
            Key::Open => open(self.0.selected().and_then(|&seq| requests.get(seq)).map(Trace::of)),
            _ => self.0.on_key(key),
        }
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("Enter", "trace"), ("s", "sort")]
    }

    fn title(&self) -> String {
        "exposures".into()
    }
}
