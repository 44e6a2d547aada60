//! Module state: how large, how fast it grows, and who adds to it.

use super::{draw_empty, sparkline, split};
use crate::{
    report::{
        table::{
            Align::{Left, Right},
            Cell, Table,
        },
        tables,
    },
    tui::{
        list::{List, MAX_ROWS},
        page::{Key, Page, Reaction, Scene},
        prose::Prose,
        theme::{ACCENT, FAINT, PLAIN, STRONG},
    },
};
use ratatui::{Frame, layout::Rect, text::Span};
use skillspy_analysis::{
    model::{Model, NO_STACK, StateRow},
    words,
};
use skillspy_event::{Kind, Nanos};

const MINUTE_NS: Nanos = 60_000_000_000;
const TREND_WIDTH: usize = 10;
const DETAIL_LINES: u16 = 7;
const NAMED_ADDERS: usize = 4;

pub struct State(List<u32>);

impl Default for State {
    fn default() -> Self {
        Self(List::new(&["DECLARED", "CHANGE", "KIND"]))
    }
}

/// The entries gained in the last minute.
fn rate(row: &StateRow, now_ns: Nanos) -> Cell {
    let change = row.change_in(&(now_ns.saturating_sub(MINUTE_NS)..=now_ns));
    let rate = change * i128::from(MINUTE_NS) / i128::from(now_ns.clamp(MINUTE_NS / 60, MINUTE_NS));
    if rate == 0 { Cell::default() } else { Cell::ranked(rate, format!("{rate:+}")) }
}

fn describe(prose: &mut Prose, model: &Model, row: &StateRow) {
    let [path, kind, size, change, _, declared] =
        tables::state_cells(model, row).map(|cell| cell.text);
    let mut facts = vec![kind];
    facts.extend((row.kind != Kind::Value).then(|| format!("size {size}")));
    facts.extend(
        (!change.is_empty()).then(|| format!("{change} in {}", words::duration(model.now_ns))),
    );
    prose.say(&format!("{path} ({declared}): {}", facts.join(", ")), STRONG);
    prose.source(2, row.place.line, model.profile.source_line(&row.place.location()));
    if row.history.len() > 1 {
        prose.say(&sparkline(&row.history, model.now_ns, prose.width.saturating_sub(2)), ACCENT);
    }
    let adders = tables::adders(model, row);
    let name = |(adder, count): &(Option<(&str, &str)>, u64)| match adder {
        Some((user, tool)) => format!("{user} in {tool} +{count}"),
        None => format!("not known +{count}"),
    };
    let mut names: Vec<String> = adders.iter().take(NAMED_ADDERS).map(name).collect();
    names.extend(adders.get(NAMED_ADDERS).map(|_| format!("{} more", adders.len() - NAMED_ADDERS)));
    if !names.is_empty() {
        prose.item(Span::styled("Added by ", FAINT), &names.join(", "), PLAIN);
    }
    let stacks =
        model.state.adders(row).into_iter().flatten().filter(|((_, stack), _)| *stack != NO_STACK);
    if let Some(((_, stack), _)) = stacks.max_by_key(|(_, count)| **count) {
        prose.stack(model, 0, model.profile.frames(*stack).rev().take(1));
    }
}

impl Page for State {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let model = scene.analysis.model;
        let mut rows = model.state.rows();
        if rows.is_empty() {
            return draw_empty(frame, area, "No module state has been found");
        }
        if rows.len() > MAX_ROWS {
            rows.retain(|row| scene.admits([&*row.place.path, &row.place.file]));
            rows.truncate(MAX_ROWS);
        }
        let cells = rows.iter().map(|row| {
            let [mut path, kind, size, change, bytes, declared] = tables::state_cells(model, row);
            let place = row.place();
            let findings = scene
                .analysis
                .findings
                .iter()
                .filter(|finding| finding.state.as_deref() == Some(&place));
            path.alarm = findings.map(|finding| finding.severity).max();
            let trend = Cell {
                is_chart: true,
                ..Cell::ranked(change.rank, sparkline(&row.history, model.now_ns, TREND_WIDTH))
            };
            let adders = tables::added_by(model, row).map_or(Cell::ranked(-1, ""), Cell::of);
            [path, kind, size, change, rate(row, model.now_ns), bytes, trend, adders, declared]
        });
        let columns = [
            ("STATE", Left),
            ("KIND", Left),
            ("SIZE", Right),
            ("CHANGE", Right),
            ("/MIN", Right),
            ("BYTES", Right),
            ("TREND", Left),
            ("ADDED BY", Left),
            ("DECLARED", Left),
        ];
        let [top, bottom] = split(area, rows.len(), DETAIL_LINES);
        self.0.draw(
            frame,
            top,
            scene,
            Table::new(columns, cells),
            rows.iter().map(|row| row.place.id),
        );
        if let Some(row) = rows.iter().find(|row| Some(&row.place.id) == self.0.selected()) {
            let mut prose = Prose::new(area);
            describe(&mut prose, model, row);
            prose.draw_below(frame, bottom);
        }
    }

    fn on_key(&mut self, key: Key, _: &Scene) -> Reaction {
        self.0.on_key(key)
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("s", "sort"), ("r", "reverse")]
    }
}
