//! What was on and what it cost, and what could not be seen.

use crate::{
    report::tables,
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
        let gaps = &scene.analysis.gaps;
        prose.heading(if gaps.is_empty() { "No blind spot is known" } else { "Not seen" });
        for gap in gaps.iter().filter(|gap| scene.admits([&gap.text])) {
            let style = if gap.hazard().is_some() { WARNING } else { PLAIN };
            prose.item("- ".into(), &gap.sentence(), style);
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
