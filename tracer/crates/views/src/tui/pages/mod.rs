//! The views, and the pages that open from them.

mod calls;
mod coverage;
mod evidence;
mod exposures;
mod findings;
mod flame;
mod help;
mod latency;
mod memory;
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
use skillspy_event::Nanos;

type Maker = fn() -> Box<dyn Page>;

pub const VIEWS: [(&str, Maker); 9] = [
    ("Findings", make::<findings::Findings>),
    ("Users", make::<users::Users>),
    ("Requests", make::<requests::Requests>),
    ("Timeline", make::<timeline::Timeline>),
    ("State", make::<state::State>),
    ("Math.random", make::<random::Random>),
    ("Flamegraph", make::<flame::Flame>),
    ("Coverage", make::<coverage::Coverage>),
    ("Memory", make::<memory::Memory>),
];
pub const MEMORY: usize = VIEWS.len() - 1;
/// The bars of a sparkline. Higher ones would touch the row above.
const BARS: [char; 6] = ['▁', '▂', '▃', '▄', '▅', '▆'];

const NO_REQUEST: &str = "No MCP request has been seen";

fn make<T: Page + Default + 'static>() -> Box<dyn Page> {
    Box::<T>::default()
}

/// The pages that a key opens from any view.
pub fn opened_by(letter: char) -> Option<Box<dyn Page>> {
    match letter {
        'x' => Some(make::<exposures::Exposures>()),
        'L' => Some(make::<latency::Latency>()),
        _ => None,
    }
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

/// Over the whole trace, from its least value to its greatest. Empty if it never changed.
fn sparkline(history: &[(Nanos, u64)], now_ns: Nanos, width: usize) -> String {
    let values = history.iter().map(|point| point.1);
    let (least, most) = (values.clone().min().unwrap_or(0), values.max().unwrap_or(0));
    let bar = |column: usize| {
        let at_ns = (now_ns as f64 * column as f64 / width as f64).ceil() as Nanos;
        let value = history[history.partition_point(|point| point.0 <= at_ns).saturating_sub(1)].1;
        BARS[((value - least) as f64 / (most - least) as f64 * (BARS.len() - 1) as f64).round()
            as usize]
    };
    (1..=width).filter(|_| most > least).map(bar).collect()
}
