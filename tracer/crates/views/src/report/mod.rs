//! Views of the model, for people and for programs.

pub mod check;
pub mod diff;
mod export;
pub mod exposures;
pub mod findings;
mod flamegraph;
mod html;
mod json;
pub mod latency;
pub mod memory;
pub mod stacks;
pub mod table;
pub mod tables;
#[cfg(test)]
mod tests;
mod text;
pub mod tree;
mod wall;

use anyhow::Result;
use export::{perfetto, pprof, sarif};
use skillspy_analysis::{Analysis, model::Model};
use skillspy_event::Header;
use stacks::Scope;
use std::io::Write;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// For a terminal or a ticket
    Text,
    /// Everything, for programs
    Json,
    /// One page for an incident review, which works offline
    Html,
    /// An SVG of stacks under their user and tool
    Flamegraph,
    /// The same, a stack a line
    Folded,
    /// Findings for code scanning, as SARIF 2.1.0
    Sarif,
    /// Requests and their slices, as Chrome trace JSON
    Perfetto,
    /// Stacks for `go tool pprof`, gzipped
    Pprof,
    /// The wrong replies, a row each, for a spreadsheet
    Csv,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DumpFormat {
    Text,
    Json,
}

/// What the command line says about a report, beside its format.
#[derive(Default)]
pub struct Options<'a> {
    pub scope: Scope,
    /// An earlier recording to compare a flamegraph with, and its names for the scope's users.
    pub base: Option<(&'a Model, &'a [String])>,
    /// Replaces the folder that the recording names files from.
    pub source_root: Option<&'a str>,
}

/// What every output must say about how it was made.
pub fn caveat(header: &Header) -> Option<&'static str> {
    let kept = header
        .keep_values
        .then_some("made with --keep-values: it may show users' data and handles");
    kept.or(header
        .pseudonymized
        .then_some("made with --pseudonymize: users, hosts and folders are renamed"))
}

pub fn write(
    analysis: &Analysis,
    format: Format,
    options: &Options,
    out: &mut dyn Write,
) -> Result<()> {
    let (model, scope) = (analysis.model, &options.scope);
    match format {
        Format::Text => text::report(analysis, out)?,
        Format::Json => json::report(analysis, out)?,
        Format::Html => html::report(analysis, scope, out)?,
        Format::Flamegraph => flamegraph::svg(model, options, out)?,
        Format::Folded => flamegraph::folded(model, options, out)?,
        Format::Sarif => sarif::write(analysis, options.source_root, out)?,
        Format::Perfetto => perfetto::write(analysis, scope, out)?,
        Format::Csv => exposures::csv(analysis, scope, out)?,
        Format::Pprof => pprof::write(model, scope, out)?,
    }
    Ok(())
}

pub fn write_dump(model: &Model, format: DumpFormat, out: &mut dyn Write) -> Result<()> {
    match format {
        DumpFormat::Text => text::dump(model, out)?,
        DumpFormat::Json => json::dump(model, out)?,
    }
    Ok(())
}
