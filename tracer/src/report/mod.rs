//! Views of the model, for people and for programs.

pub mod blind_spots;
mod flamegraph;
mod json;
pub mod tables;
mod text;
pub mod words;

use crate::model::Model;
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

pub fn write(model: &Model, format: Format, out: &mut dyn Write) -> Result<()> {
    match format {
        Format::Text => text::report(model, out)?,
        Format::Json => json::report(model, out)?,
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
