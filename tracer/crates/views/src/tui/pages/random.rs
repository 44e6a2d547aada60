//! The callers of Math.random, and which of them reach a handle.

use super::{draw_empty, split};
use crate::{
    report::tables,
    tui::{
        list::List,
        page::{Key, Page, Reaction, Scene},
        prose::Prose,
        theme::{ALARM, PLAIN},
    },
};
use ratatui::{Frame, layout::Rect};
use skillspy_event::Group;

const DETAIL_LINES: u16 = 8;

/// A row is identified by the stack of its first call.
pub struct Random(List<u32>);

impl Default for Random {
    fn default() -> Self {
        Self(List::new(&["CALLED BY"]))
    }
}

impl Page for Random {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let model = scene.analysis.model;
        let sites = model.profile.sites();
        if sites.is_empty() {
            let was_on = model.coverage.on_ns(Group::Random, model.now_ns) > 0
                || model.coverage.is_on(Group::Random);
            return draw_empty(
                frame,
                area,
                if was_on { "No call has been seen" } else { "Not watched: see Coverage" },
            );
        }
        let [top, bottom] = split(area, sites.len(), DETAIL_LINES);
        self.0.draw(
            frame,
            top,
            scene,
            tables::random(model),
            sites.iter().map(|(_, site)| site.stack),
        );
        let Some((caller, site)) =
            sites.iter().find(|(_, site)| Some(&site.stack) == self.0.selected())
        else {
            return;
        };
        let (mut prose, tools) =
            (Prose::new(area), Vec::from_iter(tables::handles_reached(model, *caller)));
        match tools.is_empty() {
            true => prose.say("Its numbers have been seen in no handle", PLAIN),
            false => prose.say(
                &format!("Its numbers are in handles that {} issues", tools.join(" and ")),
                ALARM,
            ),
        }
        prose.stack(model, 0, model.profile.frames(site.stack).rev());
        prose.draw_below(frame, bottom);
    }

    fn on_key(&mut self, key: Key, _: &Scene) -> Reaction {
        self.0.on_key(key)
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("s", "sort"), ("r", "reverse")]
    }
}
