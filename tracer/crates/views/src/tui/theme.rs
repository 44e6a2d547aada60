//! Colours. Each goes with a word, a sign or a weight, so that nothing is lost without it.

use crate::report::tree::Shade;
use ratatui::{
    buffer::Buffer,
    style::{Color, Style},
};
use skillspy_analysis::{rules::Severity, verdict::Level};

pub const PLAIN: Style = Style::new();
pub const FAINT: Style = Style::new().dim();
pub const STRONG: Style = Style::new().bold();
pub const ACCENT: Style = Style::new().fg(Color::Cyan);
pub const GOOD: Style = Style::new().fg(Color::Green);
pub const WARNING: Style = Style::new().fg(Color::Yellow).bold();
pub const ALARM: Style = Style::new().fg(Color::LightRed).bold();
pub const CHOSEN: Style = Style::new().reversed();

pub fn severity(severity: Severity) -> Style {
    match severity {
        Severity::Critical => ALARM,
        Severity::High => Style::new().fg(Color::LightRed),
        Severity::Medium => Style::new().fg(Color::Yellow),
        Severity::Low | Severity::Info => PLAIN,
    }
}

pub fn verdict(level: Level) -> Style {
    match level {
        Level::Crossing => ALARM.reversed(),
        Level::Faulty => WARNING.reversed(),
        Level::Blind => WARNING,
        Level::Quiet => GOOD,
    }
}

pub fn shade(shade: Shade) -> Style {
    let background = match shade {
        Shade::User => 111,
        Shade::Tool => 115,
        Shade::App => 215,
        Shade::Library => 187,
        Shade::Native => 250,
        Shade::State => 217,
        Shade::Wait => 183,
    };
    Style::new().fg(Color::Indexed(16)).bg(Color::Indexed(background))
}

pub fn honour_no_color(buffer: &mut Buffer) {
    if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        buffer
            .content
            .iter_mut()
            .for_each(|cell| (cell.fg, cell.bg) = (Color::Reset, Color::Reset));
    }
}
