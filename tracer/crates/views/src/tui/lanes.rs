//! Requests as rows of characters along a time axis.

use super::theme::{ACCENT, ALARM, FAINT, PLAIN};
use ratatui::{
    style::Style,
    text::{Line, Span},
};
use skillspy_analysis::{
    model::RequestRow,
    words::{self, clip, plain},
};
use skillspy_event::Nanos;
use std::ops::Range;
use unicode_width::UnicodeWidthStr;

pub const LEGEND: &str = "█▌ runs  ─ waits  ╌ not followed";

/// Maps a span of time to columns.
pub struct Axis {
    span: Range<Nanos>,
    label_width: usize,
    columns: usize,
}

#[derive(Clone, Copy, Default)]
struct Column {
    busy_ns: Nanos,
    is_waiting: bool,
    is_unfollowed: bool,
    mark: Option<(char, Style)>,
}

/// One row, with a character for each column of an axis.
pub struct Lane<'a> {
    axis: &'a Axis,
    columns: Vec<Column>,
}

impl Axis {
    /// An axis for lines of `width`, part of which is taken by a label.
    pub fn new(span: Range<Nanos>, label_width: usize, width: usize) -> Self {
        let label_width = label_width.min(width / 3);
        let span = span.start.min(Nanos::MAX - 1)..span.end.max(span.start.saturating_add(1));
        Self { span, label_width, columns: width.saturating_sub(label_width + 3).max(1) }
    }

    pub fn lane(&self) -> Lane<'_> {
        Lane { axis: self, columns: vec![Column::default(); self.columns] }
    }

    pub fn ruler(&self) -> Line<'static> {
        let length_ns = self.span.end - self.span.start;
        let (start, end) = (
            format!("├ {} ", words::instant(self.span.start)),
            format!(" +{} ┤", words::duration(length_ns)),
        );
        let fill = self.columns.saturating_sub(start.width() + end.width());
        Line::styled(
            format!(
                "{:margin$}{start}{}{end}",
                "",
                "·".repeat(fill),
                margin = self.label_width + 2
            ),
            FAINT,
        )
    }

    fn column_ns(&self) -> Nanos {
        (self.span.end - self.span.start) / self.columns as Nanos
    }

    /// The columns that a span of time covers. Empty if it is outside the axis.
    fn columns_of(&self, from_ns: Nanos, to_ns: Nanos) -> Range<usize> {
        let length_ns = u128::from(self.span.end - self.span.start);
        let column = |at_ns: Nanos| {
            let along = u128::from(at_ns.saturating_sub(self.span.start)) * self.columns as u128
                / length_ns;
            along.min(self.columns as u128 - 1) as usize
        };
        let is_outside = to_ns < self.span.start.max(from_ns) || from_ns > self.span.end;
        if is_outside { 0..0 } else { column(from_ns)..column(to_ns) + 1 }
    }
}

impl Lane<'_> {
    pub fn add(&mut self, row: &RequestRow, now_ns: Nanos) {
        let span = row.span(now_ns);
        for column in &mut self.columns[self.axis.columns_of(span.start, span.end)] {
            *(if row.runs.is_empty() {
                &mut column.is_unfollowed
            } else {
                &mut column.is_waiting
            }) = true;
        }
        for run in &row.runs {
            let columns = &mut self.columns[self.axis.columns_of(run.at_ns, run.end_ns)];
            let inside_ns = run
                .end_ns
                .min(self.axis.span.end)
                .saturating_sub(run.at_ns.max(self.axis.span.start));
            let each_ns = (inside_ns / columns.len().max(1) as Nanos).max(1);
            columns
                .iter_mut()
                .for_each(|column| column.busy_ns = column.busy_ns.saturating_add(each_ns));
        }
    }

    /// Puts a sign at an instant, or in the column beside it if a different sign is there.
    pub fn mark(&mut self, at_ns: Nanos, sign: char, is_chosen: bool) {
        let exact = self.axis.columns_of(at_ns, at_ns);
        let candidates = exact
            .clone()
            .chain(exact.clone().map(|at| at + 1))
            .chain(exact.map(|at| at.saturating_sub(1)));
        let is_free = |at: &usize| {
            self.columns
                .get(*at)
                .is_some_and(|column| column.mark.is_none_or(|mark| mark.0 == sign))
        };
        if let Some(at) = candidates.into_iter().find(is_free) {
            let mark = self.columns[at].mark.get_or_insert((sign, ALARM));
            mark.1 = if is_chosen { ALARM.reversed() } else { mark.1 };
        }
    }

    pub fn line(&self, label: &str, label_style: Style) -> Line<'static> {
        let label = clip(&plain(label), self.axis.label_width).into_owned();
        let padding = " ".repeat(self.axis.label_width.saturating_sub(label.width()) + 1);
        let signs = self.columns.iter().map(|column| {
            let (sign, style) = column.mark.unwrap_or(match column.busy_ns {
                0 if column.is_waiting => ('─', PLAIN),
                0 if column.is_unfollowed => ('╌', FAINT),
                0 => (' ', PLAIN),
                busy_ns if busy_ns < self.axis.column_ns() / 2 => ('▌', ACCENT),
                _ => ('█', ACCENT),
            });
            Span::styled(sign.to_string(), style)
        });
        [" ".into(), Span::styled(label, label_style), padding.into()]
            .into_iter()
            .chain(signs)
            .collect()
    }
}
