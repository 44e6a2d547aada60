//! Views of the model, for people and for programs.

pub mod blind_spots;
pub mod findings;
mod flamegraph;
mod json;
pub mod tables;
mod text;
pub mod words;

use crate::{
    config::Config,
    model::{Model, UserRow},
    rules::{self, Finding},
};
use anyhow::Result;
use std::io::Write;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    /// CPU samples, a stack a line, under their user and tool
    Folded,
    /// The same as an SVG
    Flamegraph,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DumpFormat {
    Text,
    Json,
}

pub const VALUES_KEPT: &str = "made with --keep-values: it may show users' data and handles";

/// A model with what follows from it.
pub struct Analysis<'a> {
    pub model: &'a Model,
    pub users: Vec<UserRow>,
    pub findings: Vec<Finding>,
    pub silenced: Vec<Finding>,
}

impl<'a> Analysis<'a> {
    pub fn of(model: &'a Model, config: &Config) -> Self {
        let users = model.requests.users();
        let (findings, silenced) = rules::findings(model, &users, config)
            .into_iter()
            .partition(|finding| finding.silenced.is_none());
        Self { model, users, findings, silenced }
    }
}

pub fn write(analysis: &Analysis, format: Format, out: &mut dyn Write) -> Result<()> {
    let model = analysis.model;
    match format {
        Format::Text => text::report(analysis, out)?,
        Format::Json => json::report(analysis, out)?,
        Format::Folded => {
            flamegraph::folded(model).iter().try_for_each(|line| writeln!(out, "{line}"))?
        }
        Format::Flamegraph => flamegraph::svg(model, out)?,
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
