//! What `skillspy diff` prints.

use super::{DumpFormat, findings, json};
use anyhow::Result;
use skillspy_analysis::{
    Analysis,
    diff::Diff,
    rules::Finding,
    words::{self, plain},
};
use std::io::Write;

fn write_text(diff: &Diff, out: &mut dyn Write) -> Result<()> {
    let with_no_reason =
        |list: &[&'_ Finding]| Vec::from_iter(list.iter().map(|found| line(found)));
    let not_exercised = diff
        .not_exercised
        .iter()
        .map(|(found, reason)| format!("{}\n      Because {}.", line(found), plain(reason)));
    let groups = [
        ("New", with_no_reason(&diff.new)),
        ("Fixed", with_no_reason(&diff.fixed)),
        ("Remaining", with_no_reason(&diff.remaining)),
        ("Not exercised", not_exercised.collect()),
    ];
    let counts =
        groups.iter().map(|(title, lines)| format!("{} {}", lines.len(), title.to_lowercase()));
    writeln!(out, "Findings at medium or above: {}", Vec::from_iter(counts).join(", "))?;
    for (title, lines) in groups.iter().filter(|(_, lines)| !lines.is_empty()) {
        writeln!(out, "\n{title}\n{}", lines.join("\n"))?;
    }
    Ok(())
}

fn line(finding: &Finding) -> String {
    let severity = words::variant(finding.severity);
    format!("  {}  {severity} {}", finding.id, plain(&findings::headline(finding)))
}

pub fn write(
    old: &Analysis,
    new: &Analysis,
    format: DumpFormat,
    out: &mut dyn Write,
) -> Result<()> {
    let diff = Diff::of(old, new);
    match format {
        DumpFormat::Text => write_text(&diff, out),
        DumpFormat::Json => Ok(json::diff(&diff, old.model, new.model, out)?),
    }
}
