//! Draws the header, the current view and the keys.

use super::{Cursor, VIEWS, View};
use crate::{
    event::{EndReason, Group},
    report::{
        Analysis, blind_spots, findings,
        tables::{self, Align},
        words::{self, count, plain},
    },
    rules::Severity,
};
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Style, Stylize},
    text::Line,
    widgets::{Paragraph, Row, Table, TableState, Tabs, Wrap},
};

const MAX_ROWS: usize = 2000;
const RATE_WINDOW_NS: u64 = 5_000_000_000;
const KEYS: &str = " Tab next view   ↑↓ scroll   q quit";
const SPACING: u16 = 2;
const MIN_TEXT_WIDTH: usize = 6;

pub fn screen(frame: &mut Frame, analysis: &Analysis, cursor: &mut Cursor) {
    let Analysis { model, users, .. } = analysis;
    let heights =
        [Constraint::Length(2), Constraint::Length(2), Constraint::Fill(1), Constraint::Length(1)];
    let [top, tabs, body, bottom] = Layout::vertical(heights).areas(frame.area());
    frame.render_widget(header(analysis), top);
    let names = Tabs::new(VIEWS.map(|(_, name)| name)).select(cursor.view);
    frame.render_widget(names.highlight_style(Style::new().reversed().bold()), tabs);
    frame.render_widget(Line::from(KEYS).dim(), bottom);

    let (table, if_empty) = match VIEWS[cursor.view].0 {
        View::Users => {
            (tables::users(&users[..users.len().min(MAX_ROWS)]), "Waiting for an MCP request")
        }
        View::Requests => (
            tables::requests(model, model.requests.rows().rev().take(MAX_ROWS)),
            "Waiting for an MCP request",
        ),
        View::State => {
            let rows = model.state.rows();
            (tables::state(&rows[..rows.len().min(MAX_ROWS)]), "No module state found")
        }
        View::Random if model.coverage.on_ns(Group::Random, model.now_ns) == 0 => {
            (tables::random(model), "Not watched: see Coverage")
        }
        View::Random => (tables::random(model), "No call seen yet"),
        View::Findings => return draw_findings(frame, analysis, body, &mut cursor.table),
        View::Coverage => {
            let [top, body] = Layout::vertical([Constraint::Length(8), Constraint::Fill(1)])
                .spacing(1)
                .areas(body);
            draw_table(frame, tables::probes(model), top, &mut TableState::default());
            let spots = blind_spots::list(model, users)
                .into_iter()
                .map(|spot| Line::from(format!("- {}", plain(&spot))));
            return frame.render_widget(
                Paragraph::new(spots.collect::<Vec<_>>()).wrap(Wrap { trim: false }),
                body,
            );
        }
    };
    if table.rows.is_empty() {
        return frame.render_widget(Line::from(if_empty).centered().dim(), body);
    }
    draw_table(frame, table, body, &mut cursor.table);
}

fn draw_findings(frame: &mut Frame, analysis: &Analysis, area: Rect, state: &mut TableState) {
    let Some(last) = analysis.findings.len().checked_sub(1) else {
        return frame.render_widget(Line::from(findings::none(analysis)).centered().dim(), area);
    };
    let rows = (last as u16).saturating_add(2).min(area.height / 2);
    let [list, detail] =
        Layout::vertical([Constraint::Length(rows), Constraint::Fill(1)]).spacing(1).areas(area);
    let lines = findings::describe(
        analysis.model,
        &analysis.findings[state.selected().unwrap_or(0).min(last)],
    );
    frame.render_widget(Paragraph::new(lines.join("\n")).wrap(Wrap { trim: false }), detail);
    draw_table(frame, tables::findings(&analysis.findings), list, state);
}

fn header(analysis: &Analysis) -> Paragraph<'static> {
    let Analysis { model, users, findings, .. } = analysis;
    let target = &model.header.target;
    let status = match model.end {
        None => "live".green(),
        Some(EndReason::TargetExited) => "target exited".red(),
        Some(EndReason::Stopped) => "stopped".yellow(),
    };
    let about =
        format!("  pid {}  Node {}  {}", target.pid, plain(&target.node), plain(&target.command));

    let since = model.now_ns.saturating_sub(RATE_WINDOW_NS);
    let recent = model.requests.rows().rev().take_while(|row| row.request.at_ns >= since).count();
    let rate = recent as f64 * 1e9 / (model.now_ns - since).max(1_000_000_000) as f64;
    let figures = format!(
        " {}  {}  {rate:.0}/s  {} followed  {} lost  cost {}",
        count(users.len() as u64, "user"),
        count(model.requests.total(), "request"),
        words::percent(model.attributed_share()),
        model.coverage.lost_events(),
        model.cost.recent_share().map_or("?".into(), |share| format!("{:.1}%", 100.0 * share)),
    );
    let warning = if model.coverage.notes.is_empty() { "" } else { "  partly blind" };
    let grave = findings.iter().filter(|finding| finding.severity >= Severity::Medium).count();
    let alarm =
        if grave == 0 { String::new() } else { format!("  {}", count(grave as u64, "finding")) };
    let values = if model.header.keep_values { "  --keep-values" } else { "" };
    Paragraph::new(vec![
        Line::from(vec![" skillspy ".bold(), status, values.yellow().bold(), about.into()]),
        Line::from(vec![figures.into(), alarm.red().bold(), warning.yellow().bold()]),
    ])
}

/// Narrows the widest text columns until all fit. Numbers keep their width.
fn fit(table: &tables::Table, available: u16) -> Vec<usize> {
    let mut widths: Vec<usize> =
        table.widths().into_iter().map(|width| width.min(available.into())).collect();
    let room = usize::from(available).saturating_sub(usize::from(SPACING) * widths.len());
    while widths.iter().sum::<usize>() > room {
        let texts =
            widths.iter_mut().zip(&table.columns).filter(|(_, column)| column.1 == Align::Left);
        match texts.map(|(width, _)| width).max() {
            Some(widest) if *widest > MIN_TEXT_WIDTH => *widest -= 1,
            _ => break,
        }
    }
    widths
}

fn draw_table(frame: &mut Frame, table: tables::Table, area: Rect, state: &mut TableState) {
    let widths = fit(&table, area.width).into_iter().map(|width| Constraint::Length(width as u16));
    let columns = &table.columns;
    let row = |cells: Vec<String>| {
        Row::new(cells.into_iter().zip(columns).map(|(cell, (_, align))| match align {
            Align::Left => Line::from(cell),
            Align::Right => Line::from(cell).right_aligned(),
        }))
    };
    let titles = row(columns.iter().map(|column| column.0.to_owned()).collect()).bold();
    let widget =
        Table::new(table.rows.into_iter().map(row), widths).header(titles).column_spacing(SPACING);
    let area = Rect { x: area.x + 1, width: area.width.saturating_sub(1), ..area };
    frame.render_stateful_widget(widget.row_highlight_style(Style::new().reversed()), area, state);
}
