//! The keys.

use crate::tui::{
    page::{Key, Page, Reaction, Scene},
    prose::{Prose, Scroll},
    theme::{ACCENT, PLAIN},
};
use ratatui::{Frame, layout::Rect, text::Span};

const KEYS: [(&str, &str); 18] = [
    ("Tab, Shift-Tab, 1-9", "Change the view. So do ← and → in tables"),
    ("↑ ↓ ← →, k j h l", "Move"),
    ("PgUp PgDn, g G", "A page up or down, the first or the last"),
    ("Enter", "Open a finding, a user or a request. Zoom in on a frame"),
    ("Esc", "Zoom out, clear the filter, or go back"),
    ("s, r", "Sort by the next column, and reverse the order"),
    ("/", "Filter by words. Requests are also found by their ids"),
    ("p, Space", "Pause the screen. The trace goes on"),
    ("w", "Write the report to an HTML file in this folder"),
    ("t", "Show a finding or a request on the timeline"),
    ("x, L", "List the wrong replies, or each tool's latency and waits"),
    ("c", "Requests: the server's own calls, counted by their shape"),
    ("n, N", "Timeline: the next or the previous leak"),
    ("+, -", "Timeline: zoom. G follows the present again"),
    ("m", "Flamegraph: CPU, Math.random, state growth or wall time"),
    ("e", "Expand or fold stacks, in evidence and in the flamegraph"),
    ("Ctrl-Z", "Take the probes off and suspend"),
    ("q, Ctrl-C", "Take the probes off and quit"),
];

#[derive(Default)]
pub struct Help(Scroll);

impl Page for Help {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let mut prose = Prose::new(area);
        for (keys, effect) in KEYS.into_iter().filter(|(keys, effect)| scene.admits([keys, effect]))
        {
            prose.item(Span::styled(format!("{keys:21}"), ACCENT), effect, PLAIN);
        }
        self.0.draw(frame, area, prose);
    }

    fn on_key(&mut self, key: Key, _: &Scene) -> Reaction {
        self.0.on_key(key)
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[]
    }

    fn title(&self) -> String {
        "Help".into()
    }
}
