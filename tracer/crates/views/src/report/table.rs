//! A table that the text report, the HTML report and the TUI can each show.

use skillspy_analysis::{rules::Severity, words::plain};
use std::io::{Result, Write};
use unicode_width::UnicodeWidthStr;

/// A longer cell sticks out, so that one long path does not widen every row.
const MAX_PADDED_WIDTH: usize = 48;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Align {
    Left,
    Right,
}

/// A text, with what sorts and colours it.
#[derive(Clone, Default)]
pub struct Cell {
    /// Its control characters are escaped, so it is safe to print.
    pub text: String,
    /// Sorts before the text does, the highest first.
    pub rank: i128,
    pub alarm: Option<Severity>,
    /// Its characters are bars, which must not be drawn in reverse.
    pub is_chart: bool,
}

impl Cell {
    pub fn of(text: impl AsRef<str>) -> Self {
        Self::ranked(0, text)
    }

    pub fn ranked(rank: impl Into<i128>, text: impl AsRef<str>) -> Self {
        Self { text: plain(text.as_ref()).into_owned(), rank: rank.into(), ..Self::default() }
    }

    pub fn number(number: u64) -> Self {
        Self::ranked(number, number.to_string())
    }

    pub fn unknown() -> Self {
        Self::ranked(-1, "?")
    }
}

/// Titled columns and rows of cells.
pub struct Table {
    pub columns: Vec<(&'static str, Align)>,
    pub rows: Vec<Vec<Cell>>,
}

impl Table {
    pub fn new<const N: usize>(
        columns: [(&'static str, Align); N],
        rows: impl Iterator<Item = [Cell; N]>,
    ) -> Self {
        Self { columns: columns.into(), rows: rows.map(Vec::from).collect() }
    }

    pub fn index_of(&self, title: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.0 == title)
    }

    pub fn remove(&mut self, title: &str) {
        let Some(index) = self.index_of(title) else { return };
        self.columns.remove(index);
        self.rows.iter_mut().for_each(|row| drop(row.remove(index)));
    }

    /// Leaves out those of these columns in which no row has anything.
    pub fn without_empty(mut self, titles: &[&str]) -> Self {
        for title in titles {
            let is_empty = |index: usize| self.rows.iter().all(|row| row[index].text.is_empty());
            if self.index_of(title).is_some_and(is_empty) {
                self.remove(title);
            }
        }
        self
    }

    /// Cuts the first column to this width.
    pub fn clipped(mut self, width: usize) -> Self {
        self.rows.iter_mut().for_each(|row| {
            row[0].text = skillspy_analysis::words::clip(&row[0].text, width).into_owned()
        });
        self
    }

    pub fn widths(&self) -> Vec<usize> {
        let width = |(index, column): (usize, &(&str, Align))| {
            self.rows.iter().map(|row| row[index].text.width()).fold(column.0.len(), usize::max)
        };
        self.columns.iter().enumerate().map(width).collect()
    }

    /// Each line starts with two spaces.
    pub fn print(&self, out: &mut dyn Write) -> Result<()> {
        let widths = self.widths();
        let titles: Vec<Cell> = self.columns.iter().map(|column| Cell::of(column.0)).collect();
        for row in std::iter::once(&titles).chain(&self.rows) {
            let mut line = String::new();
            for ((Cell { text, .. }, width), (_, align)) in
                row.iter().zip(&widths).zip(&self.columns)
            {
                let padding = " ".repeat(MAX_PADDED_WIDTH.min(*width).saturating_sub(text.width()));
                line += &if *align == Align::Left {
                    format!("  {text}{padding}")
                } else {
                    format!("  {padding}{text}")
                };
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
