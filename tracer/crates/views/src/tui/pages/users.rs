//! Each user's totals.

use super::{NO_REQUEST, draw_empty, requests::Requests, split};
use crate::{
    report::{
        findings,
        table::{Align, Cell},
        tables,
    },
    tui::{
        list::List,
        page::{Key, Page, Reaction, Scene, open},
        prose::Prose,
        theme::{self, FAINT, PLAIN},
    },
};
use ratatui::{Frame, layout::Rect, text::Span};
use skillspy_analysis::{Analysis, rules::Severity, words};
use skillspy_event::Tenant;
use std::{cmp::Reverse, collections::BTreeMap, sync::Arc};

const DETAIL_LINES: u16 = 5;
const NAMED_TOOLS: usize = 4;

pub struct Users(List<Arc<str>>);

impl Default for Users {
    fn default() -> Self {
        Self(List::new(&["RANDOM", "OPEN", "FROM"]))
    }
}

fn describe(prose: &mut Prose, analysis: &Analysis, user: &Arc<str>) {
    let row = analysis.users.iter().find(|row| row.user == *user);
    if let Some(Tenant { name, source }) = row.and_then(|row| row.tenant.as_ref()) {
        prose.item(Span::styled("Tenant     ", FAINT), &format!("{name} ({source})"), PLAIN);
    }
    let mut calls: BTreeMap<&str, u64> = BTreeMap::new();
    for row in analysis.model.requests.rows().filter(|row| row.request.caller.user == *user) {
        *calls.entry(row.operation()).or_default() += 1;
    }
    let mut calls = Vec::from_iter(calls);
    calls.sort_by_key(|(_, count)| Reverse(*count));
    let calls: Vec<String> =
        calls.iter().take(NAMED_TOOLS).map(|(tool, count)| format!("{tool} ×{count}")).collect();
    prose.item(Span::styled("Calls most ", FAINT), &calls.join(", "), PLAIN);
    for finding in analysis.findings.iter().filter(|finding| finding.users.contains(user)) {
        let got = finding.handovers.iter().any(|leak| leak.read.user == *user);
        let gave =
            finding.handovers.iter().flat_map(|leak| &leak.write).any(|write| write.user == *user);
        let part = match (got, gave) {
            (true, true) => ": in both directions",
            (true, false) => ": got another's data",
            (false, true) => ": their data leaked",
            (false, false) => "",
        };
        let severity = Span::styled(
            format!("{:11}", words::variant(finding.severity)),
            theme::severity(finding.severity),
        );
        prose.item(
            severity,
            &format!("{} at {}{part}", finding.rule.name, findings::place(finding)),
            PLAIN,
        );
    }
}

impl Page for Users {
    fn draw(&mut self, frame: &mut Frame, area: Rect, scene: &Scene) {
        let (users, findings) = (&scene.analysis.users, &scene.analysis.findings);
        if users.is_empty() {
            return draw_empty(frame, area, NO_REQUEST);
        }
        let mut table = tables::users(users);
        table.columns.push(("FINDINGS", Align::Right));
        for (cells, user) in table.rows.iter_mut().zip(users) {
            let of_user = findings.iter().filter(|finding| finding.users.contains(&user.user));
            let alarm: Option<Severity> = of_user.clone().map(|finding| finding.severity).max();
            cells.push(Cell { alarm, ..Cell::number(of_user.count() as u64) });
        }
        let [top, bottom] = split(area, users.len(), DETAIL_LINES);
        self.0.draw(frame, top, scene, table, users.iter().map(|user| user.user.clone()));
        if let Some(user) = self.0.selected() {
            let mut prose = Prose::new(area);
            describe(&mut prose, scene.analysis, user);
            prose.draw_below(frame, bottom);
        }
    }

    fn on_key(&mut self, key: Key, _: &Scene) -> Reaction {
        match key {
            Key::Open => open(self.0.selected().cloned().map(Requests::of)),
            _ => self.0.on_key(key),
        }
    }

    fn hints(&self) -> &'static [(&'static str, &'static str)] {
        &[("Enter", "requests"), ("s", "sort")]
    }
}
