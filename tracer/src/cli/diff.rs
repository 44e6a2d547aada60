//! `skillspy diff`

use super::{output, replay, say};
use crate::config::Config;
use anyhow::{Result, bail};
use skillspy_analysis::{Analysis, diff::why_unrelated, model::Model};
use skillspy_event::fleet::CUT_OFF;
use skillspy_views::report::{self, DumpFormat};
use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A recording from before the change
    old: PathBuf,
    /// A recording from after it
    new: PathBuf,
    #[arg(short, long, default_value = "text", ignore_case = true)]
    format: DumpFormat,
    /// Workflows, private tools, silences and more, in TOML. It applies to both
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Rename users, upstream hosts and folders, and show no source
    #[arg(long)]
    pseudonymize: bool,
}

pub(super) fn load(path: &Path, pseudonymize: bool) -> Result<Model> {
    let (model, _) = replay::load(&[path.to_owned()], pseudonymize, replay::whole)?;
    if model.end.is_none() {
        say(&format!("skillspy: {}: {CUT_OFF}", path.display()));
    }
    Ok(model)
}

pub(super) fn check_related(old: &Analysis, new: &Analysis) -> Result<()> {
    match why_unrelated(old, new) {
        Some(reason) => {
            bail!("nothing can be compared: {reason}. Give two recordings of one server")
        }
        None => Ok(()),
    }
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let policy = Config::load(arguments.config.as_deref())?.policy;
    let old = load(&arguments.old, arguments.pseudonymize)?;
    let new = load(&arguments.new, arguments.pseudonymize)?;
    let (old, new) = (Analysis::of(&old, &policy), Analysis::of(&new, &policy));
    check_related(&old, &new)?;
    output::write(None, false, |out| report::diff::write(&old, &new, arguments.format, out))?;
    Ok(ExitCode::SUCCESS)
}
