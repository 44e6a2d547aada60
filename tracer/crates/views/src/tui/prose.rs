//! Text that is wrapped to the screen, and a place in it.

use super::{
    page::{Key, Reaction, moved},
    theme::{ACCENT, FAINT, PLAIN, STRONG},
};
use crate::report::table::Table;
use ratatui::{
    Frame,
    layout::Rect,
    style::Style,
    text::{Line, Span, Text},
};
use skillspy_analysis::{
    model::Model,
    words::{self, clip, plain},
};
use skillspy_event::Frame as CodeFrame;
use unicode_width::UnicodeWidthStr;

/// Lines of styled text, wrapped to a width.
pub struct Prose {
    pub width: usize,
    pub lines: Vec<Line<'static>>,
}

impl Prose {
    pub fn new(area: Rect) -> Self {
        Self { width: area.width.into(), lines: Vec::new() }
    }

    pub fn say(&mut self, text: &str, style: Style) {
        self.item(Span::raw(""), text, style);
    }

    /// Further lines are indented as far as `lead` goes.
    pub fn item(&mut self, lead: Span<'static>, text: &str, style: Style) {
        let (indent, mut lead) = (lead.width(), Some(lead));
        for line in textwrap::wrap(&plain(text), self.width.saturating_sub(indent + 2).max(8)) {
            let lead = lead.take().unwrap_or_else(|| " ".repeat(indent).into());
            self.lines.push(Line::from(vec![
                " ".into(),
                lead,
                Span::styled(line.into_owned(), style),
            ]));
        }
    }

    pub fn table(&mut self, table: &Table) {
        let mut printed = Vec::new();
        // Writing to a `Vec` cannot fail.
        let _ = table.print(&mut printed);
        for (index, line) in String::from_utf8_lossy(&printed).lines().enumerate() {
            self.lines.push(Line::styled(
                line.get(1..).unwrap_or_default().to_owned(),
                if index == 0 { STRONG } else { PLAIN },
            ));
        }
    }

    pub fn gap(&mut self) {
        self.lines.push(Line::default());
    }

    pub fn heading(&mut self, text: &str) {
        self.gap();
        self.say(text, STRONG);
    }

    pub fn source(&mut self, indent: usize, line: Option<u32>, source: Option<&str>) {
        let Some((line, source)) = line.zip(source) else { return };
        let margin = format!(" {:indent$}{line} │ ", "");
        let source = clip(&plain(source), self.width.saturating_sub(margin.width())).into_owned();
        self.lines
            .push(Line::from(vec![Span::styled(margin, FAINT), Span::styled(source, ACCENT)]));
    }

    /// Adds frames, innermost first, and the line of source of the first.
    pub fn stack<'a>(
        &mut self,
        model: &Model,
        indent: usize,
        frames: impl Iterator<Item = &'a CodeFrame>,
    ) {
        for (depth, frame) in frames.enumerate() {
            self.item(
                Span::styled(format!("{:indent$}at ", ""), FAINT),
                &words::frame(frame),
                FAINT,
            );
            let source = model.profile.source_line(&frame.location()).filter(|_| depth == 0);
            self.source(indent + 3, frame.line, source);
        }
    }

    /// Draws as many lines as fit.
    pub fn draw(self, frame: &mut Frame, area: Rect) {
        frame.render_widget(Text::from(self.lines), area);
    }

    /// Draws them under a horizontal line.
    pub fn draw_below(mut self, frame: &mut Frame, area: Rect) {
        self.lines.insert(0, Line::styled("─".repeat(self.width), FAINT));
        self.draw(frame, area);
    }
}

/// How far a text is scrolled.
#[derive(Default)]
pub struct Scroll {
    offset: usize,
    height: usize,
}

impl Scroll {
    pub fn on_key(&mut self, key: Key) -> Reaction {
        let Some(offset) = moved(self.offset, key, self.height) else { return Reaction::Ignored };
        self.offset = offset;
        Reaction::Done
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, mut prose: Prose) {
        self.height = area.height.into();
        let hidden = prose.lines.len().saturating_sub(self.height);
        self.offset = self.offset.min(hidden);
        prose.lines.drain(..self.offset);
        prose.draw(frame, area);
        if self.offset < hidden {
            let rule =
                Rect { y: area.y.saturating_sub(1), height: 1, width: area.width - 1, ..area };
            let more = format!(" ↓ {} ", words::count((hidden - self.offset) as u64, "more line"));
            frame.render_widget(Line::styled(more, FAINT).right_aligned(), rule);
        }
    }
}
