//! The command line.

mod demo;
mod dump;
mod output;
mod record;
mod report;
mod session;
mod top;

use crate::report::words::plain;
use anyhow::Result;
use clap::{Parser, Subcommand};
use std::{
    io::{self, Write},
    process::ExitCode,
};

const ERROR: u8 = 2;

/// Shows whose data is where in a running Node.js MCP server, with no restart and no code change.
#[derive(Parser)]
#[command(name = "skillspy", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Trace a faulty example skill with several users. It needs `node`
    Demo(demo::Arguments),
    /// Watch a running skill live
    Top(top::Arguments),
    /// Trace a running skill into a file
    Record(record::Arguments),
    /// List a running skill's module state, with no probes
    Dump(dump::Arguments),
    /// Turn a recording into a report or a flamegraph. It needs no privileges
    Report(report::Arguments),
}

pub fn main() -> ExitCode {
    let result: Result<ExitCode> = match Arguments::parse().command {
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Record(arguments) => record::run(&arguments),
        Command::Dump(arguments) => dump::run(&arguments),
        Command::Report(arguments) => report::run(&arguments),
    };
    result.unwrap_or_else(|error| {
        say(&format!("skillspy: {error:#}"));
        ExitCode::from(ERROR)
    })
}

/// Prints a line on stderr, which may be closed.
fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(line));
}
