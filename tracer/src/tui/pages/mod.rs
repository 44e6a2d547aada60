//! The views, and the pages that open from them.

mod coverage;
mod evidence;
mod findings;
mod flame;
mod help;
mod random;
mod requests;
mod state;
mod timeline;
mod trace;
mod users;

use super::{page::Page, prose::Prose, theme::FAINT};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
};

type Maker = fn() -> Box<dyn Page>;

pub const VIEWS: [(&str, Maker); 8] = [
    ("Findings", make::<findings::Findings>),
    ("Users", make::<users::Users>),
    ("Requests", make::<requests::Requests>),
    ("Timeline", make::<timeline::Timeline>),
    ("State", make::<state::State>),
    ("Math.random", make::<random::Random>),
    ("Flamegraph", make::<flame::Flame>),
    ("Coverage", make::<coverage::Coverage>),
];

const NO_REQUEST: &str = "No MCP request has been seen";

fn make<T: Page + Default + 'static>() -> Box<dyn Page> {
    Box::<T>::default()
}

pub fn help() -> Box<dyn Page> {
    make::<help::Help>()
}

fn draw_empty(frame: &mut Frame, area: Rect, reason: &str) {
    let mut prose = Prose::new(area);
    prose.say(reason, FAINT);
    prose.draw(frame, area);
}

/// Room for a table of this many rows, and under it at least `least` lines about the chosen one.
fn split(area: Rect, rows: usize, least: u16) -> [Rect; 2] {
    let most = area.height.saturating_sub(least).max(area.height / 2);
    let height = rows.saturating_add(1).max(2).min(most.into()) as u16;
    Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).areas(area)
}
