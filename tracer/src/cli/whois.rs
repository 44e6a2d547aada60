//! `skillspy whois`

use super::{key_file, output, say};
use crate::config::Config;
use anyhow::{Context, Result, ensure};
use skillspy_analysis::words::plain;
use skillspy_detect::wire::users::{Source, user_named_by};
use std::{
    io::{self, BufRead, IsTerminal, Read},
    path::PathBuf,
    process::ExitCode,
};

/// Node refuses a request whose head has more than 16 KiB, unless it is told otherwise.
const MAX_LINE_BYTES: u64 = 64 << 10;
/// Stands for a line that names no one, so that each answer stays on its line.
const NO_ONE: &str = "?";

#[derive(clap::Args)]
#[command(
    after_help = "Each line of stdin is one user: a bare bearer token, or their headers as `Name: value` \
with tabs between them. Each line of stdout is that user's name."
)]
pub struct Arguments {
    /// The key that the traces were made with. It is never created here
    #[arg(long, value_name = "FILE")]
    fingerprint_key: PathBuf,
    /// As it was given to the traces
    #[arg(long, value_name = "SOURCE")]
    user_from: Vec<Source>,
    /// The traces' config, for its user_from
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let key = key_file::read(&arguments.fingerprint_key)?;
    let chosen =
        [&arguments.user_from[..], &Config::load(arguments.config.as_deref())?.user_from].concat();
    let (mut input, is_typed) = (io::stdin().lock(), io::stdin().is_terminal());
    if is_typed {
        say("Enter one token a line, and end with Ctrl-D");
    }
    output::write(None, false, |out| {
        for number in 1u64.. {
            let mut bytes = Vec::new();
            let length = input.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes);
            let length = length.ok().context("cannot read stdin. Give it one credential a line")?;
            if length == 0 {
                break;
            }
            ensure!(
                (length as u64) < MAX_LINE_BYTES,
                "line {number} is longer than {MAX_LINE_BYTES} bytes. Give one user a line"
            );
            let line = str::from_utf8(&bytes).ok().filter(|line| !line.contains('\0'));
            let line = line
                .with_context(|| format!("line {number} is not UTF-8. Save the list as UTF-8"))?;
            let line = line.trim_start_matches('\u{feff}').trim();
            match user_named_by(line, &chosen, &key) {
                Some(user) => writeln!(out, "{}", plain(&user))?,
                None if line.is_empty() => writeln!(out)?,
                None => {
                    say(&format!(
                        "skillspy: line {number} has no credential, and no header that names a user"
                    ));
                    writeln!(out, "{NO_ONE}")?
                }
            }
            if is_typed {
                out.flush()?;
            }
        }
        Ok(())
    })?;
    Ok(ExitCode::SUCCESS)
}
