//! The tables that several views show.

use super::{
    findings,
    table::{
        Align::{Left, Right},
        Cell, Table,
    },
};
use skillspy_analysis::{
    model::{Model, RequestRow, Root, StateRow, UserRow, calls::ShapeRow},
    rules::{Finding, Severity},
    words,
};
use skillspy_event::{Frame, Group, Kind, Nanos, Outcome, facts::Credential};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

pub const SLOWEST_WITH_CALLS: &str = "The slowest requests that made calls";
/// More would not fit a line. The JSON report and the TUI list them all.
const MAX_NAMED_CALLS: usize = 5;

fn time(nanos: Nanos) -> Cell {
    Cell::ranked(nanos, words::duration(nanos))
}

/// It has a column of tenants only if some user's is known.
pub fn users(users: &[UserRow]) -> Table {
    let columns = [
        ("USER", Left),
        ("FROM", Left),
        ("TENANT", Left),
        ("REQUESTS", Right),
        ("OPEN", Right),
        ("ERRORS", Right),
        ("CPU", Right),
        ("RANDOM", Right),
    ];
    let row = |user: &UserRow| {
        let [requests, open, errors, draws] =
            [user.requests, user.in_flight, user.errors, user.draws].map(Cell::number);
        [
            Cell::of(&user.user),
            Cell::of(user.source.as_str()),
            user.tenant.as_ref().map_or(Cell::unknown(), |tenant| Cell::of(&tenant.name)),
            requests,
            open,
            errors,
            time(user.cpu_ns),
            draws,
        ]
    };
    let mut table = Table::new(columns, users.iter().map(row));
    if users.iter().all(|user| user.tenant.is_none()) {
        table.remove("TENANT");
    }
    table
}

pub fn outcome(row: &RequestRow) -> &'static str {
    row.reply.map_or("pending", |reply| match reply.outcome {
        Outcome::Ok => "ok",
        Outcome::ToolError => "tool_error",
        Outcome::Error => "error",
        Outcome::Cancelled => "cancelled",
        Outcome::Disconnected => "disconnected",
        Outcome::Unknown => "unknown",
    })
}

pub fn requests<'a>(model: &Model, rows: impl Iterator<Item = &'a RequestRow>) -> Table {
    let columns = [
        ("#", Right),
        ("AT", Right),
        ("USER", Left),
        ("TOOL", Left),
        ("OUTCOME", Left),
        ("TOOK", Right),
        ("CPU", Right),
        ("SLICES", Right),
        ("RANDOM", Right),
    ];
    let row = |row: &RequestRow| {
        let span = row.span(model.now_ns);
        let if_seen = |is_seen: bool, cell: Cell| if is_seen { cell } else { Cell::unknown() };
        [
            Cell::number(row.request.seq),
            Cell::ranked(span.start, words::instant(span.start)),
            Cell::of(&row.request.caller.user),
            Cell::of(row.operation()),
            Cell::of(outcome(row)),
            time(span.end - span.start),
            if_seen(row.slices > 0, time(row.cpu_ns)),
            if_seen(row.slices > 0, Cell::number(row.slices)),
            if_seen(model.is_followed(row), Cell::number(row.draws)),
        ]
    };
    Table::new(columns, rows.map(row))
}

/// Path, kind, size, change, bytes and declaration.
pub fn state_cells(model: &Model, row: &StateRow) -> [Cell; 6] {
    let worker = row.place.worker.map(|thread| format!(" in Worker {thread}")).unwrap_or_default();
    let process =
        model.pid_among_several(row.process).map(|pid| format!(" in {pid}")).unwrap_or_default();
    let change = i128::from(row.size_last()) - i128::from(row.size_first());
    [
        Cell::of(format!("{}{worker}{process}", row.place.path)),
        Cell::of(words::variant(row.kind)),
        if row.kind == Kind::Value { Cell::default() } else { Cell::number(row.size_last()) },
        if change == 0 { Cell::default() } else { Cell::ranked(change, format!("{change:+}")) },
        row.bytes.map_or(Cell::unknown(), |bytes| Cell::ranked(bytes, words::bytes(bytes))),
        Cell::of(words::location(&row.place.location())),
    ]
}

pub fn state(model: &Model, rows: &[&StateRow]) -> Table {
    let columns = [
        ("STATE", Left),
        ("KIND", Left),
        ("SIZE", Right),
        ("CHANGE", Right),
        ("BYTES", Right),
        ("DECLARED", Left),
    ];
    Table::new(columns, rows.iter().map(|row| state_cells(model, row)))
}

/// The entries that were seen to come through each user and tool, the most first.
pub fn adders<'a>(model: &'a Model, row: &StateRow) -> Vec<(Option<(&'a str, &'a str)>, u64)> {
    let mut totals: BTreeMap<Option<(&str, &str)>, u64> = BTreeMap::new();
    for ((root, _), count) in model.state.adders(row).into_iter().flatten() {
        let adder = if let Root::Request { user, operation } = root {
            Some((&**user, &**operation))
        } else {
            None
        };
        let total = totals.entry(adder).or_default();
        *total = total.saturating_add(*count);
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by_key(|(adder, count)| (adder.is_none(), Reverse(*count)));
    totals
}

/// Such as `chat, by 4 users`.
pub fn added_by(model: &Model, row: &StateRow) -> Option<String> {
    let adders: Vec<(&str, &str)> =
        adders(model, row).into_iter().filter_map(|adder| adder.0).collect();
    let (users, tools): (BTreeSet<&str>, BTreeSet<&str>) = adders.iter().copied().unzip();
    let &(user, tool) = adders.first()?;
    let more = if tools.len() > 1 { format!(" +{}", tools.len() - 1) } else { String::new() };
    Some(format!(
        "{tool}{more}, {}",
        if users.len() > 1 { words::count(users.len() as u64, "user") } else { user.into() }
    ))
}

/// The tools that issue a handle, a cookie or a boundary with this call site's numbers in it.
pub fn handles_reached<'a>(model: &'a Model, site: Option<&Frame>) -> BTreeSet<&'a str> {
    let drawn = model.facts.issuers.values().filter_map(|issuer| issuer.drawn.as_ref());
    let is_here = |stack| site.is_some() && model.profile.frames(stack).next_back() == site;
    drawn.filter(|drawn| drawn.by.stack.is_some_and(is_here)).map(|drawn| &*drawn.by.tool).collect()
}

pub fn random(model: &Model) -> Table {
    let rows = model.profile.sites().into_iter().map(|(frame, site)| {
        let tools = Vec::from_iter(handles_reached(model, frame));
        let alarm = (!tools.is_empty()).then_some(Severity::Critical);
        [
            Cell::of(frame.map_or("(unknown)", |frame| &frame.function)),
            Cell::of(frame.map(|frame| words::location(&frame.location())).unwrap_or_default()),
            Cell::number(site.calls),
            Cell::number(site.users.len() as u64),
            Cell { alarm, ..Cell::ranked(alarm.is_some(), tools.join(", ")) },
            Cell::of(
                model.profile.frames(site.stack).nth_back(1).map(words::frame).unwrap_or_default(),
            ),
        ]
    });
    Table::new(
        [
            ("FUNCTION", Left),
            ("WHERE", Left),
            ("CALLS", Right),
            ("USERS", Right),
            ("IN A HANDLE OF", Left),
            ("CALLED BY", Left),
        ],
        rows,
    )
}

pub fn tracer_usage(model: &Model) -> Option<String> {
    Some(format!(
        "The tracer itself used {:.1}% of a core, with attaching, and at most {} of memory.",
        100.0 * model.cost.tracer_share()?,
        words::bytes(model.cost.tracer?.peak_rss_bytes)
    ))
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
        let cost = model
            .cost
            .spent_ns
            .get(&group)
            .map(|&nanos| Cell::ranked(nanos, format!("{:.2}%", share(nanos))));
        let coverage = model.best_coverage(group);
        [
            Cell::of(name),
            time(coverage.on_ns(group, model.now_ns)),
            Cell::number(coverage.windows(group)),
            cost.unwrap_or(Cell::unknown()),
            Cell::of(if coverage.is_on(group) && model.end.is_none() { "on" } else { "" }),
        ]
    };
    let columns =
        [("PROBES", Left), ("ON FOR", Right), ("WINDOWS", Right), ("OF A CORE", Right), ("", Left)];
    Table::new(columns, Group::ALL.into_iter().map(row))
}

/// `None` where only one was traced.
pub fn processes(model: &Model) -> Option<Table> {
    model.other_processes().next()?;
    let mut requests: BTreeMap<u32, u64> = BTreeMap::new();
    model
        .requests
        .rows()
        .for_each(|row| *requests.entry(model.process_of(row.process)).or_default() += 1);
    let others =
        model.other_processes().map(|other| (&other.target, other.rss_bytes, other.cost.share()));
    let all =
        [(&model.header.target, model.rss_bytes, model.cost.share())].into_iter().chain(others);
    let rows = all.zip(model.processes()).map(|((target, rss_bytes, cost), process)| {
        [
            Cell::ranked(
                target.pid,
                if model.header.is_merged {
                    words::process(target)
                } else {
                    target.pid.to_string()
                },
            ),
            Cell::number(requests.get(&process).copied().unwrap_or(0)),
            rss_bytes.map_or(Cell::unknown(), |bytes| Cell::ranked(bytes, words::bytes(bytes))),
            cost.map_or(Cell::unknown(), |share| Cell::of(format!("{:.2}%", 100.0 * share))),
            Cell::of(&target.command),
        ]
    });
    Some(Table::new(
        [
            ("PID", Right),
            ("REQUESTS", Right),
            ("MEMORY", Right),
            ("OF A CORE", Right),
            ("COMMAND", Left),
        ],
        rows,
    ))
}

pub fn findings(findings: &[Finding]) -> Table {
    let row = |finding: &Finding| {
        let severity = finding.severity;
        [
            Cell {
                alarm: Some(severity),
                ..Cell::ranked(severity as u8, words::variant(severity))
            },
            Cell::of(finding.rule.id),
            Cell::of(finding.rule.name),
            Cell::of(findings::place(finding)),
            Cell::number(finding.count),
        ]
    };
    Table::new(
        [("SEVERITY", Left), ("RULE", Left), ("FAULT", Left), ("WHERE", Left), ("TIMES", Right)],
        findings.iter().map(row),
    )
}

/// The upstream calls by their shape, in the order of `Calls::shapes`.
pub fn calls(model: &Model) -> Table {
    let columns = [
        ("CALL", Left),
        ("TO", Left),
        ("CALLS", Right),
        ("FAILED", Right),
        ("MEAN", Right),
        ("SLOWEST", Right),
        ("TOTAL", Right),
    ];
    let row = |ShapeRow { shape, totals }| {
        [
            Cell::of(shape.map_or("(other shapes)", |shape| &shape.text)),
            Cell::of(shape.map_or("", |shape| shape.protocol.name())),
            Cell::number(totals.calls),
            Cell::number(totals.failed),
            time(totals.mean_ns()),
            time(totals.slowest_ns),
            time(totals.wall_ns),
        ]
    };
    Table::new(columns, model.calls.shapes().into_iter().map(row))
}

/// A request's calls in a line, such as `GET order:*, SELECT lines ×3`.
fn calls_of(model: &Model, row: &RequestRow) -> String {
    let calls = model.calls.listed(row.request.seq);
    let runs = calls.chunk_by(|one, next| one.shape == next.shape);
    let named = runs.clone().take(MAX_NAMED_CALLS).map(|run| match run.len() {
        1 => run[0].shape.to_string(),
        times => format!("{} ×{times}", run[0].shape),
    });
    let more =
        runs.skip(MAX_NAMED_CALLS).flatten().count() as u64 + model.calls.unlisted(row.request.seq);
    Vec::from_iter(named.chain((more > 0).then(|| format!("{more} more")))).join(", ")
}

/// The slowest of the requests whose calls are known, with those calls.
pub fn requests_with_calls(model: &Model, limit: usize) -> Table {
    let took = |row: &RequestRow| row.span(model.now_ns).end - row.request.at_ns;
    let has_calls = |row: &&RequestRow| !model.calls.listed(row.request.seq).is_empty();
    let mut rows = Vec::from_iter(model.requests.rows().filter(has_calls));
    rows.sort_by_key(|row| Reverse(took(row)));
    let cells = rows.into_iter().take(limit).map(|row| {
        [
            Cell::number(row.request.seq),
            Cell::of(&row.request.caller.user),
            Cell::of(row.operation()),
            time(took(row)),
            Cell::of(calls_of(model, row)),
        ]
    });
    Table::new(
        [("#", Right), ("USER", Left), ("TOOL", Left), ("TOOK", Right), ("CALLS", Left)],
        cells,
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
        [
            user.map_or(Cell::unknown(), Cell::of),
            Cell::of(host),
            Cell::of(credential),
            Cell::number(calls),
        ]
    });
    Table::new([("FOR USER", Left), ("HOST", Left), ("CREDENTIAL", Left), ("CALLS", Right)], rows)
}
