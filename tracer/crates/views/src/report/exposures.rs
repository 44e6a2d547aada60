//! The exposure list: its table, its summary in words, and CSV.

use super::{
    findings,
    stacks::Scope,
    table::{
        Align::{Left, Right},
        Cell, Table,
    },
};
use anyhow::Result;
use rustc_hash::FxHashMap;
use skillspy_analysis::{
    Analysis,
    model::Model,
    rules::{Finding, Owner, WrongReply},
    words::{self, count, plain},
};
use std::io::Write;

const CSV_COLUMNS: [&str; 12] = [
    "time",
    "reader",
    "owner",
    "tool",
    "request",
    "request_id",
    "trace_id",
    "finding",
    "rule",
    "place",
    "other_owners",
    "note",
];

/// Every output of the list has this sentence.
pub fn note(analysis: &Analysis) -> String {
    let (model, replies) = (analysis.model, &analysis.wrong_replies);
    let [from, to] = [0, model.now_ns].map(|at_ns| words::utc(&model.header, at_ns));
    let mut note = format!("This list covers only the time traced, from {from} to {to}.");
    match replies.count - replies.rows.len() as u64 {
        0 if replies.count_is_exact => {}
        0 => note += " It may lack some replies of that time, so the count is not exact.",
        more => {
            note += &format!(" About {more} more were only counted, so the count is not exact.")
        }
    }
    if analysis.gaps.iter().any(|gap| gap.hazard().is_some()) {
        note += " The trace also has a gap that can hide a leak.";
    }
    note
}

/// Such as `14 wrong replies gave the data of 2 users to 3 users`.
pub fn headline(analysis: &Analysis) -> String {
    let replies = &analysis.wrong_replies;
    let owners = replies.by_owner();
    let readers: rustc_hash::FxHashSet<_> =
        owners.iter().flat_map(|owner| &owner.readers).collect();
    match replies.count {
        0 => "No reply was seen to have another user's data".into(),
        number => format!(
            "{}{} gave the data of {} to {}",
            if replies.count_is_exact { "" } else { "At least " },
            count(
                if replies.count_is_exact { number } else { replies.rows.len() as u64 },
                "wrong reply"
            ),
            count(owners.len() as u64, "user"),
            count(readers.len() as u64, "user")
        ),
    }
}

/// Such as `alice's data reached 3 users in 14 replies`.
pub fn of_owner(owner: &Owner) -> String {
    let (readers, replies) =
        (count(owner.readers.len() as u64, "user"), count(owner.replies, "reply"));
    format!("{}'s data reached {readers} in {replies}", owner.user)
}

pub fn findings_by_id<'a>(analysis: &'a Analysis) -> FxHashMap<&'a str, &'a Finding> {
    analysis.findings.iter().map(|finding| (&*finding.id, finding)).collect()
}

/// A column of ids is left out if no row has one.
pub fn table<'a>(analysis: &Analysis, rows: impl Iterator<Item = &'a WrongReply>) -> Table {
    let by_id = findings_by_id(analysis);
    let cells = rows.map(|row| {
        let finding = by_id.get(&*row.finding);
        [
            Cell::ranked(row.reader.at_ns, words::utc(&analysis.model.header, row.reader.at_ns)),
            Cell::of(&row.reader.user),
            Cell::of(words::list(row.owners(), 2)),
            Cell::of(&row.reader.tool),
            Cell::number(row.reader.request),
            Cell::of(row.ids.request_id.as_deref().unwrap_or_default()),
            Cell::of(row.ids.trace_id.as_deref().unwrap_or_default()),
            Cell::of(finding.map_or(String::new(), |finding| findings::name(finding))),
        ]
    });
    let columns = [
        ("TIME", Left),
        ("READER", Left),
        ("OWNER", Left),
        ("TOOL", Left),
        ("#", Right),
        ("REQUEST ID", Left),
        ("TRACE ID", Left),
        ("FINDING", Left),
    ];
    Table::new(columns, cells).without_empty(&["REQUEST ID", "TRACE ID"])
}

/// A spreadsheet would run a cell that starts like a formula, and shows one with an apostrophe as text.
fn spreadsheet_text(text: &str) -> String {
    let text = plain(text);
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    format!("{}{text}", if is_formula { "'" } else { "" })
}

fn is_in(scope: &Scope, model: &Model, row: &WrongReply) -> bool {
    let mut users = row.owners().chain([&row.reader.user]);
    model.focus.contains(&row.reader.at_ns)
        && users.any(|user| scope.admits(user, &row.reader.tool))
}

/// `scope` admits a row by its reader or by an owner.
pub fn csv(analysis: &Analysis, scope: &Scope, out: &mut dyn Write) -> Result<()> {
    let (model, by_id, note) = (analysis.model, findings_by_id(analysis), note(analysis));
    // The crate's own errors would hide the kind of a write error, which tells a closed pipe from a full disk.
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(CSV_COLUMNS)?;
    for row in analysis.wrong_replies.rows.iter().filter(|row| is_in(scope, model, row)) {
        let finding = by_id.get(&*row.finding);
        let cells: [&str; CSV_COLUMNS.len()] = [
            &words::utc(&model.header, row.reader.at_ns),
            &*row.reader.user,
            &row.owner,
            &row.reader.tool,
            &row.reader.request.to_string(),
            row.ids.request_id.as_deref().unwrap_or_default(),
            row.ids.trace_id.as_deref().unwrap_or_default(),
            &row.finding,
            finding.map_or("", |finding| finding.rule.id),
            finding.and_then(|finding| finding.place()).unwrap_or_default(),
            &row.other_owners.join(" "),
            &note,
        ];
        writer.write_record(cells.map(spreadsheet_text))?;
    }
    Ok(out.write_all(&writer.into_inner()?)?)
}
