//! The requests of one user or of all, the latest first.

use super::{NO_REQUEST, calls::Calls, draw_empty, timeline::Timeline, trace::Trace};
use crate::{
    report::{exposures, findings, tables},
    tui::{
        list::{List, MAX_ROWS},
        page::{Key, Page, Reaction, Scene, open},
    },
};
use ratatui::{Frame, layout::Rect};
use rustc_hash::FxHashMap;
use skillspy_analysis::model::RequestRow;
use skillspy_event::{Nanos, Seq};
use std::{cmp::Reverse, sync::Arc};

pub struct Requests {
    user: Option<Arc<str>>,
    list: List<Seq>,
}

impl Default for Requests {
    fn default() -> Self {
        Self { user: None, list: List::new(&["SLICES", "RANDOM", "AT"]) }
    }
}

/// The order of `List`, without the cost of making a row's cells.
fn rank<'a>(
    row: &'a RequestRow,
    column: Option<&str>,
    now_ns: Nanos,
) -> (Reverse<u64>, &'a str, Reverse<Seq>) {
    let (number, text): (u64, &str) = match column {
        Some("USER") => (0, &row.request.caller.user),
        Some("TOOL") => (0, row.operation()),
        Some("OUTCOME") => (0, tables::outcome(row)),
        Some("TOOK") => (row.span(now_ns).end - row.request.at_ns, ""),
        Some("CPU") => (row.cpu_ns, ""),
        Some("SLICES") => (row.slices, ""),
        Some("RANDOM") => (row.draws, ""),
        _ => (0, ""),
    };
    (Reverse(number), text, Reverse(row.request.seq))
}

/// A few characters of an id would match by chance, so they must be the whole id.
fn has_id(row: &RequestRow, wanted: &str) -> bool {
    const MIN_PART_BYTES: usize = 6;
    let mut ids = row.request.request_id.as_deref().into_iter().chain(row.request.trace_id());
    ids.any(|id| {
        id.eq_ignore_ascii_case(wanted)
            || (wanted.len() >= MIN_PART_BYTES && id.to_lowercase().contains(wanted))
    })
}

impl Requests {
    pub fn of(user: Arc<str>) -> Self {
        Self { user: Some(user), ..Self::default() }
    }

    fn rows<'a>(&self, scene: &Scene<'a>) -> Vec<&'a RequestRow> {
        let model = scene.analysis.model;
        let wanted_seq: Option<Seq> = scene.filter.trim().parse().ok();
        let mut verdicts: FxHashMap<[&str; 3], bool> = FxHashMap::default();
        let of_user = model
            .requests
            .rows()
            .filter(|row| self.user.as_ref().is_none_or(|user| *user == row.request.caller.user));
        let mut rows: Vec<&RequestRow> = of_user
            .filter(|row| {
                let texts = [&*row.request.caller.user, row.operation(), tables::outcome(row)];
                scene.filter.is_empty()
                    || wanted_seq == Some(row.request.seq)
                    || has_id(row, scene.filter.trim())
                    || *verdicts.entry(texts).or_insert_with(|| scene.admits(texts))
            })
            .collect();
        let key = |row: &&'a RequestRow| rank(row, self.list.sort, model.now_ns);
        if let Some(surplus) = rows.len().checked_sub(MAX_ROWS).filter(|&surplus| surplus > 0) {
            rows.select_nth_unstable_by_key(
                if self.list.is_reversed { surplus } else { MAX_ROWS },
                key,
            );
            rows.drain(if self.list.is_reversed { 0..surplus } else { MAX_ROWS..rows.len() });
        }
        rows.sort_unstable_by_key(key);
        rows
    }
}

impl Page for Requests {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (model, rows) = (scene.analysis.model, self.rows(scene));
        if rows.is_empty() && scene.filter.is_empty() {
            let reason = if self.user.is_some() {
                "Their requests are too old to be kept one by one"
            } else {
                NO_REQUEST
            };
            return draw_empty(frame, area, reason);
        }
        let mut table = tables::requests(model, rows.iter().copied());
        let leaks = findings::leaks(scene.analysis).into_iter();
        let mut leaks: FxHashMap<Seq, _> =
            leaks.map(|(finding, leak)| (leak.read.request, finding.severity)).collect();
        let by_id = exposures::findings_by_id(scene.analysis);
        let replies = scene.analysis.wrong_replies.rows.iter();
        leaks.extend(
            replies
                .filter_map(|row| Some((row.reader.request, by_id.get(&*row.finding)?.severity))),
        );
        let outcome = table.index_of("OUTCOME").unwrap_or(0);
        for (cells, row) in table.rows.iter_mut().zip(&rows) {
            let cell = &mut cells[outcome];
            cell.alarm = leaks.get(&row.request.seq).copied();
            cell.text.extend(cell.alarm.map(|_| ", leak"));
        }
        if self.user.is_some() {
            table.remove("USER");
        }
        let unfiltered = Scene { filter: "", ..*scene };
        self.list.draw(frame, area, &unfiltered, table, rows.iter().map(|row| row.request.seq));
    }

    fn on_key(&mut self, key: Key, scene: &Scene) -> Reaction {
        let model = scene.analysis.model;
        let row = self.list.selected().and_then(|&seq| model.requests.get(seq));
        match key {
            Key::Open => open(row.map(Trace::of)),
            Key::Letter('t') => open(row.map(|row| Timeline::around(row.span(model.now_ns)))),
            Key::Letter('c') => open(Some(Calls::default())),
            _ => self.list.on_key(key),
        }
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("Enter", "trace"), ("L", "latency"), ("c", "calls"), ("s", "sort")]
    }

    fn title(&self) -> String {
        self.user.as_deref().unwrap_or_default().into()
    }
}
