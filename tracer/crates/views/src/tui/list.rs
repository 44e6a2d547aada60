//! A table with a cursor, that sorts and filters. The cursor stays with its row as others move.

use super::{
    page::{Key, Reaction, Scene, moved},
    theme::{self, ACCENT, CHOSEN, FAINT, PLAIN, STRONG},
};
use crate::report::table::{Align, Cell, Table};
use ratatui::{
    Frame,
    layout::Rect,
    style::Style,
    text::{Line, Span, Text},
};
use skillspy_analysis::words::clip;
use std::cmp::Reverse;
use unicode_width::UnicodeWidthStr;

/// A page with more rows passes only the first, which bounds the time of a drawing.
pub const MAX_ROWS: usize = 2000;
const SPACING: usize = 2;
/// A text column is not narrowed further, since it could not be read.
const MIN_TEXT_WIDTH: usize = 6;

/// The state of such a table. `K` identifies a row.
pub struct List<K> {
    /// The columns to leave out, in this order, if not all fit.
    spare: &'static [&'static str],
    pub sort: Option<&'static str>,
    pub is_reversed: bool,
    /// The columns' titles at the last drawing.
    titles: Vec<&'static str>,
    keys: Vec<K>,
    height: usize,
    /// `None` while the cursor rests on whatever comes first.
    chosen: Option<K>,
    cursor: usize,
    offset: usize,
}

/// Narrows the widest text columns until all fit. Numbers keep their width.
fn fit(table: &Table, mut widths: Vec<usize>, room: usize) -> Vec<usize> {
    widths.iter_mut().for_each(|width| *width = room.min(*width));
    while needed(&widths) > room {
        let texts =
            widths.iter_mut().zip(&table.columns).filter(|(_, column)| column.1 == Align::Left);
        match texts.map(|(width, _)| width).max() {
            Some(widest) if *widest > MIN_TEXT_WIDTH => *widest -= 1,
            _ => break,
        }
    }
    widths
}

fn needed(widths: &[usize]) -> usize {
    widths.iter().map(|width| width + SPACING).sum()
}

impl<K: Clone + PartialEq> List<K> {
    pub fn new(spare: &'static [&'static str]) -> Self {
        Self {
            spare,
            sort: None,
            is_reversed: false,
            titles: Vec::new(),
            keys: Vec::new(),
            height: 0,
            chosen: None,
            cursor: 0,
            offset: 0,
        }
    }

    pub fn selected(&self) -> Option<&K> {
        self.keys.get(self.cursor)
    }

    pub fn on_key(&mut self, key: Key) -> Reaction {
        match (key, moved(self.cursor, key, self.height)) {
            (_, Some(cursor)) => self.cursor = cursor.min(self.keys.len().saturating_sub(1)),
            (Key::Letter('s'), _) => {
                let next = self
                    .titles
                    .iter()
                    .position(|title| Some(*title) == self.sort)
                    .map_or(0, |at| at + 1);
                (self.sort, self.is_reversed, self.cursor) =
                    (self.titles.get(next).copied(), false, 0);
            }
            (Key::Letter('r'), _) => (self.is_reversed, self.cursor) = (!self.is_reversed, 0),
            _ => return Reaction::Ignored,
        }
        self.chosen = self.selected().filter(|_| self.cursor > 0).cloned();
        Reaction::Done
    }

    /// Draws the table. It needs a key for each row.
    pub fn draw(
        &mut self,
        frame: &mut Frame,
        area: Rect,
        scene: &Scene,
        mut table: Table,
        keys: impl Iterator<Item = K>,
    ) {
        self.arrange(&mut table, keys, scene);
        let room = usize::from(area.width);
        for title in self.spare {
            if needed(&self.widths(&table)) > room && self.sort != Some(title) {
                table.remove(title);
            }
        }
        let widths = fit(&table, self.widths(&table), room);
        self.height = usize::from(area.height).saturating_sub(1).max(1);
        let last_offset = self.keys.len().saturating_sub(self.height);
        self.offset = self
            .offset
            .min(last_offset)
            .clamp((self.cursor + 1).saturating_sub(self.height), self.cursor);

        let line = |cells: &[Cell], mark: &'static str, style: Style| {
            let mut line = Line::styled(mark, PLAIN).style(style);
            for ((cell, &width), (_, align)) in cells.iter().zip(&widths).zip(&table.columns) {
                let text = clip(&cell.text, width);
                let padding = " ".repeat(width.saturating_sub(text.width()));
                let (before, after) =
                    if *align == Align::Left { ("", &*padding) } else { (&*padding, "") };
                let own_style = match cell.alarm.filter(|_| style != CHOSEN) {
                    _ if cell.is_chart => ACCENT.not_reversed(),
                    alarm => alarm.map_or(PLAIN, theme::severity),
                };
                line.extend([
                    before.to_owned().into(),
                    Span::styled(text.into_owned(), own_style),
                    format!("{after}  ").into(),
                ]);
            }
            line
        };
        let titles: Vec<Cell> =
            table.columns.iter().map(|column| Cell::of(self.title(*column))).collect();
        let rows = table.rows.iter().enumerate().skip(self.offset).take(self.height);
        let rows = rows.map(|(at, cells)| {
            if at == self.cursor { line(cells, "›", CHOSEN) } else { line(cells, " ", PLAIN) }
        });
        let mut text: Text = [line(&titles, " ", STRONG)].into_iter().chain(rows).collect();
        if table.rows.is_empty() {
            text.push_line(Line::styled(" Nothing matches. Esc clears the filter", FAINT));
        }
        frame.render_widget(text, area);
        if self.keys.len() > self.height {
            let position = format!(" {} of {} ", self.cursor + 1, self.keys.len());
            let rule =
                Rect { y: area.y.saturating_sub(1), height: 1, width: area.width - 1, ..area };
            frame.render_widget(Line::styled(position, FAINT).right_aligned(), rule);
        }
    }

    fn arrange(&mut self, table: &mut Table, keys: impl Iterator<Item = K>, scene: &Scene) {
        let rows = std::mem::take(&mut table.rows).into_iter().zip(keys);
        let mut rows: Vec<(Vec<Cell>, K)> =
            rows.filter(|(cells, _)| scene.admits(cells.iter().map(|cell| &cell.text))).collect();
        if let Some(column) = self.sort.and_then(|title| table.index_of(title)) {
            rows.sort_by_cached_key(|(cells, _)| {
                (Reverse(cells[column].rank), cells[column].text.to_lowercase())
            });
        }
        if self.is_reversed {
            rows.reverse();
        }
        (table.rows, self.keys) = rows.into_iter().unzip();
        self.titles = table.columns.iter().map(|column| column.0).collect();
        let kept =
            self.chosen.as_ref().and_then(|chosen| self.keys.iter().position(|key| key == chosen));
        self.cursor = kept.unwrap_or(self.cursor).min(self.keys.len().saturating_sub(1));
    }

    fn title(&self, (title, align): (&str, Align)) -> String {
        let is_falling = (align == Align::Right) != self.is_reversed;
        let arrow = if is_falling { "▾" } else { "▴" };
        format!("{title}{}", if self.sort == Some(title) { arrow } else { "" })
    }

    fn widths(&self, table: &Table) -> Vec<usize> {
        let columns = table.widths().into_iter().zip(&table.columns);
        columns.map(|(width, column)| width.max(self.title(*column).width())).collect()
    }
}
