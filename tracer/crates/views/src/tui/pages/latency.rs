//! How long each tool takes, and what it waits for the most.

use super::{NO_REQUEST, draw_empty, split, trace::Trace};
use crate::{
    report::latency,
    tui::{
        list::List,
        page::{Key, Page, Reaction, Scene, open},
        prose::Prose,
        theme::FAINT,
    },
};
use ratatui::{Frame, layout::Rect};
use skillspy_analysis::waits::{self, ToolLatency};
use skillspy_event::Nanos;
use std::sync::Arc;

/// The figures of a running trace are worked out this often, since that reads every request.
const REFRESH_INTERVAL_NS: Nanos = 2_000_000_000;

pub struct Latency {
    list: List<Arc<str>>,
    /// With the time that they were worked out at.
    tools: Option<(Vec<ToolLatency>, Nanos)>,
}

impl Default for Latency {
    fn default() -> Self {
        Self { list: List::new(&["LONGEST", "REQUESTS"]), tools: None }
    }
}

impl Page for Latency {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let model = scene.analysis.model;
        let max_age_ns = if model.end.is_some() { 0 } else { REFRESH_INTERVAL_NS };
        self.tools.take_if(|(_, at_ns)| model.now_ns.abs_diff(*at_ns) > max_age_ns);
        let (tools, _) = self.tools.get_or_insert_with(|| (waits::by_tool(model), model.now_ns));
        if tools.is_empty() {
            return draw_empty(frame, area, NO_REQUEST);
        }
        let [top, bottom] = split(area, tools.len(), 3);
        let keys = tools.iter().map(|tool| tool.tool.clone());
        self.list.draw(frame, top, scene, latency::table(tools), keys);
        let mut prose = Prose::new(area);
        latency::note(model).iter().for_each(|note| prose.say(note, FAINT));
        prose.draw_below(frame, bottom);
    }

    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction {
        let mut tools = self.tools.iter().flat_map(|(tools, _)| tools);
        let chosen = tools.find(|tool| Some(&tool.tool) == self.list.selected());
        match key {
            Key::Open => {
                let requests = &scene.analysis.model.requests;
                open(chosen.and_then(|tool| requests.get(tool.slowest)).map(Trace::of))
            }
            _ => self.list.on_key(key),
        }
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("Enter", "slowest"), ("s", "sort")]
    }

    fn title(&self) -> String {
        "latency".into()
    }
}
