//! `skillspy view`

use super::{replay, signals::Signals, tui_loop};
use crate::config::Config;
use anyhow::{Result, ensure};
use skillspy_views::tui::Source;
use std::{path::PathBuf, process::ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    /// A recording, from `record`, `top -o` or the agent. Several are merged
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Workflows, private tools, silences and more, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Rename users, upstream hosts and folders, and show no source
    #[arg(long)]
    pseudonymize: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let config = Config::load(arguments.config.as_deref())?;
    let (model, _) = replay::load(&arguments.files, arguments.pseudonymize, replay::whole)?;
    ensure!(
        tui_loop::has_terminal(),
        "view needs a terminal. Without one, use `skillspy report {}`",
        arguments.files[0].display()
    );
    tui_loop::run(model, &config.policy, Source::Recording, &mut (), &Signals::catch()?)?;
    Ok(ExitCode::SUCCESS)
}
