//! What was on and what it cost, and what could not be seen.

use crate::{
    report::{blind_spots, tables},
    tui::{
        page::{Key, Page, Reaction, Scene},
        prose::{Prose, Scroll},
        theme::{PLAIN, STRONG, WARNING},
    },
};
use ratatui::{Frame, layout::Rect, text::Line};

#[derive(Default)]
pub struct Coverage(Scroll);

impl Page for Coverage {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (model, mut prose, mut table) = (scene.analysis.model, Prose::new(area), Vec::new());
        // Memory takes every write.
        let _ = tables::probes(model).print(&mut table);
        for (index, line) in String::from_utf8_lossy(&table).lines().enumerate() {
            prose
                .lines
                .push(Line::styled(line[1..].to_owned(), if index == 0 { STRONG } else { PLAIN }));
        }
        prose.heading("Not seen");
        for spot in blind_spots::list(model, &scene.analysis.users)
            .iter()
            .filter(|spot| scene.admits([spot]))
        {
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
