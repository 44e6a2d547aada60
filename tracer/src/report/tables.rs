//! The tables that the text report and the TUI both show.

use super::{
    findings,
    words::{self, plain},
};
use crate::{
    event::{Group, Kind, facts::Credential},
    model::{Model, RequestRow, StateRow, UserRow},
    rules::Finding,
};
use std::collections::BTreeMap;
use unicode_width::UnicodeWidthStr;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Align {
    Left,
    Right,
}

use Align::{Left, Right};

pub struct Table {
    pub columns: Vec<(&'static str, Align)>,
    /// Safe to print.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    fn new<const N: usize>(
        columns: [(&'static str, Align); N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Self {
        let rows = rows.map(|row| row.iter().map(|cell| plain(cell).into_owned()).collect());
        Self { columns: columns.into(), rows: rows.collect() }
    }

    pub fn widths(&self) -> Vec<usize> {
        let width = |(index, column): (usize, &(&str, Align))| {
            self.rows.iter().map(|row| row[index].width()).fold(column.0.len(), usize::max)
        };
        self.columns.iter().enumerate().map(width).collect()
    }
}

const UNKNOWN: &str = "?";

pub fn users(users: &[UserRow]) -> Table {
    let columns = [
        ("USER", Left),
        ("FROM", Left),
        ("REQUESTS", Right),
        ("OPEN", Right),
        ("ERRORS", Right),
        ("CPU", Right),
        ("RANDOM", Right),
    ];
    let row = |user: &UserRow| {
        let [requests, open, errors, draws] =
            [user.requests, user.in_flight, user.errors, user.draws].map(|count| count.to_string());
        [
            user.user.to_string(),
            user.source.to_string(),
            requests,
            open,
            errors,
            words::duration(user.cpu_ns),
            draws,
        ]
    };
    Table::new(columns, users.iter().map(row))
}

pub fn requests<'a>(model: &Model, rows: impl Iterator<Item = &'a RequestRow>) -> Table {
    let columns = [
        ("#", Right),
        ("USER", Left),
        ("TOOL", Left),
        ("OUTCOME", Left),
        ("TOOK", Right),
        ("CPU", Right),
        ("SLICES", Right),
        ("RANDOM", Right),
    ];
    let row = |row: &RequestRow| {
        let ended_ns = row.reply.map_or(model.now_ns, |reply| reply.at_ns);
        let if_seen = |is_seen: bool, text: String| if is_seen { text } else { UNKNOWN.into() };
        [
            row.request.seq.to_string(),
            row.request.caller.user.to_string(),
            row.operation().to_string(),
            row.reply.map_or("pending".into(), |reply| words::variant(reply.outcome)),
            words::duration(ended_ns.saturating_sub(row.request.at_ns)),
            if_seen(row.slices > 0, words::duration(row.cpu_ns)),
            if_seen(row.slices > 0, row.slices.to_string()),
            if_seen(model.is_followed(row), row.draws.to_string()),
        ]
    };
    Table::new(columns, rows.map(row))
}

pub fn state(rows: &[&StateRow]) -> Table {
    let columns = [
        ("STATE", Left),
        ("KIND", Left),
        ("SIZE", Right),
        ("CHANGE", Right),
        ("BYTES", Right),
        ("DECLARED", Left),
    ];
    let row = |row: &&StateRow| {
        let change = i128::from(row.size_last()) - i128::from(row.size_first());
        [
            row.place.path.clone(),
            words::variant(row.kind),
            if row.kind == Kind::Value { String::new() } else { row.size_last().to_string() },
            if change == 0 { String::new() } else { format!("{change:+}") },
            row.bytes.map_or(UNKNOWN.into(), words::bytes),
            words::location(&row.place.file, row.place.line),
        ]
    };
    Table::new(columns, rows.iter().map(row))
}

pub fn random(model: &Model) -> Table {
    let rows = model.profile.sites().into_iter().map(|(frame, site)| {
        let function = frame.map_or("(unknown)".into(), |frame| frame.function.to_string());
        let location =
            frame.map(|frame| words::location(&frame.file, frame.line)).unwrap_or_default();
        let caller =
            model.profile.frames(site.stack).nth_back(1).map(words::frame).unwrap_or_default();
        [function, location, site.calls.to_string(), site.users.len().to_string(), caller]
    });
    Table::new(
        [
            ("FUNCTION", Left),
            ("WHERE", Left),
            ("CALLS", Right),
            ("USERS", Right),
            ("CALLED BY", Left),
        ],
        rows,
    )
}

pub fn probes(model: &Model) -> Table {
    let row = |group: Group| {
        let name = match group {
            Group::Wire => "wire",
            Group::Gc => "collections",
            Group::Owners => "owners",
            Group::Random => "Math.random",
            Group::Samples => "CPU samples",
            Group::Maps => "Maps",
            Group::Watchpoints => "watchpoints",
        };
        let share = |nanos: u64| 100.0 * nanos as f64 / model.now_ns.max(1) as f64;
        let on_ns = model.coverage.on_ns(group, model.now_ns);
        let cost = model.cost.spent_ns.get(&group).map(|&nanos| format!("{:.2}%", share(nanos)));
        [
            name.into(),
            words::duration(on_ns),
            model.coverage.windows(group).to_string(),
            cost.unwrap_or(UNKNOWN.into()),
            if model.coverage.is_on(group) && model.end.is_none() { "on" } else { "" }.into(),
        ]
    };
    let columns =
        [("PROBES", Left), ("ON FOR", Right), ("WINDOWS", Right), ("OF A CORE", Right), ("", Left)];
    Table::new(columns, Group::ALL.into_iter().map(row))
}

pub fn findings(findings: &[Finding]) -> Table {
    let row = |finding: &Finding| {
        [
            words::variant(finding.severity),
            finding.rule.id.into(),
            finding.rule.name.into(),
            findings::place(finding),
            finding.count.to_string(),
        ]
    };
    Table::new(
        [("SEVERITY", Left), ("RULE", Left), ("FAULT", Left), ("WHERE", Left), ("TIMES", Right)],
        findings.iter().map(row),
    )
}

/// How often each credential went to each host for each user.
pub fn upstream_calls(model: &Model) -> BTreeMap<(Option<&str>, &str, &Credential), u64> {
    let mut calls = BTreeMap::new();
    for (key, tally) in &model.facts.upstream {
        *calls.entry((key.user.as_deref(), &*key.host, &key.credential)).or_default() +=
            tally.count;
    }
    calls
}

pub fn upstream(model: &Model) -> Table {
    let rows = upstream_calls(model).into_iter().map(|((user, host, credential), calls)| {
        let credential = match credential {
            Credential::None => "none".into(),
            Credential::Service { fingerprint } => format!("{fingerprint}, which no one user sent"),
            Credential::Of { user: bearer, exchanged: true } => format!("exchanged for {bearer}"),
            Credential::Of { user: bearer, .. } if user == Some(bearer) => "their own".into(),
            Credential::Of { user: bearer, .. } => format!("{bearer}'s"),
        };
        [user.unwrap_or(UNKNOWN).into(), host.into(), credential, calls.to_string()]
    });
    Table::new([("FOR USER", Left), ("HOST", Left), ("CREDENTIAL", Left), ("CALLS", Right)], rows)
}
