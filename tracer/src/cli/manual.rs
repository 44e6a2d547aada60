//! `skillspy completions` and `skillspy man`, both made from the command line's own definition.

use super::{Arguments, EXAMPLES, output};
use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::{
    Man,
    roff::{Roff, roman},
};
use std::{io::Write, process::ExitCode};

const STATUSES: [(&str, &str); 4] = [
    ("0", "Done."),
    ("1", "There is a finding at or above --fail-on."),
    ("2", "An error, with its cause and its fix on standard error."),
    ("3", "--fail-on was given, and too little was seen to pass."),
];

pub fn completions(shell: Shell) -> Result<ExitCode> {
    // `generate` panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "skillspy", &mut script);
    output::write(None, false, |out| Ok(out.write_all(&script)?))?;
    Ok(ExitCode::SUCCESS)
}

pub fn page() -> Result<ExitCode> {
    output::write(None, false, write_page)?;
    Ok(ExitCode::SUCCESS)
}

/// One page, with a section for each command.
fn write_page(out: &mut dyn Write) -> Result<()> {
    let mut program = Arguments::command().disable_help_subcommand(true);
    program.build();
    let manual = Man::new(program.clone());
    manual.render_title(out)?;
    manual.render_name_section(out)?;
    manual.render_synopsis_section(out)?;
    for command in program.get_subcommands() {
        let manual = Man::new(command.clone());
        let mut parts = Vec::new();
        manual.render_synopsis_section(&mut parts)?;
        manual.render_description_section(&mut parts)?;
        manual.render_options_section(&mut parts)?;
        writeln!(out, ".SH {}", command.get_name().to_uppercase())?;
        for line in String::from_utf8(parts)?.lines() {
            writeln!(out, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
    }
    let mut end = Roff::new();
    end.control("SH", ["EXIT STATUS"]);
    for (status, meaning) in STATUSES {
        end.control("TP", []).text([roman(status)]).text([roman(meaning)]);
    }
    end.control("SH", ["EXAMPLES"]).control("nf", []);
    for line in EXAMPLES.lines().skip(1) {
        end.text([roman(line.trim())]);
    }
    Ok(end.control("fi", []).to_writer(out)?)
}
