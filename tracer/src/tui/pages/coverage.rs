//! What was on and what it cost, and what could not be seen.

use crate::{
    report::{blind_spots, tables},
    tui::{
        page::{Key, Page, Reaction, Scene},
        prose::{Prose, Scroll},
        theme::{PLAIN, WARNING},
    },
};
use ratatui::{Frame, layout::Rect};

#[derive(Default)]
pub struct Coverage(Scroll);

impl Page for Coverage {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (model, mut prose) = (scene.analysis.model, Prose::new(area));
        prose.table(&tables::probes(model));
        if let Some(processes) = tables::processes(model) {
            prose.gap();
            prose.table(&processes);
        }
        let spots = blind_spots::list(model, &scene.analysis.users);
        prose.heading(if spots.is_empty() { "No blind spot is known" } else { "Not seen" });
        for spot in spots.iter().filter(|spot| scene.admits([spot])) {
            prose.item(
                "- ".into(),
                spot,
                if model.coverage.notes.contains(spot) { WARNING } else { PLAIN },
            );
        }
        self.0.draw(frame, area, prose);
    }

    fn on_key(&mut self, key: Key, _: &Scene) -> Reaction {
        self.0.on_key(key)
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("↑↓", "scroll")]
    }
}
