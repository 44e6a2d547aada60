//! The command line, the commands that work on any host, and what all commands share.

pub(crate) mod check;
pub(crate) mod demo;
mod diff;
pub(crate) mod key_file;
mod manual;
pub(crate) mod output;
pub(crate) mod progress;
pub(crate) mod replay;
mod report;
pub(crate) mod signals;
pub(crate) mod trace_flags;
pub(crate) mod tui_loop;
pub(crate) mod units;
mod view;
mod whois;

use crate::{
    live::commands::{agent, doctor, dump, find, ps, record, top},
    verbose,
};
use anyhow::Result;
use clap::{Parser, Subcommand};
use skillspy_analysis::words::plain;
use std::{
    io::{self, Write},
    process::ExitCode,
};

/// The exit status for an error.
pub(crate) const ERROR: u8 = 2;
const EXAMPLES: &str = "Examples:
  skillspy demo --replay                            See it at work, with no root
  skillspy check --url URL --users users.toml       Try it on your own skill
  sudo skillspy ps                                  Find the server's PID
  sudo skillspy top --pid 4121                      Watch it. w saves a report
  sudo skillspy record --pid 4121 -o a.spy -d 30s   Or record it,
  skillspy report a.spy -o a.html                   and make the report later";

/// Shows whose data is where in a running Node.js MCP server, with no restart and no code change.
#[derive(Parser)]
#[command(name = "skillspy", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Log on stderr why a candidate was not reported, and more. The log holds ids and never values
    #[arg(long, global = true, display_order = 1000)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Trace a faulty example skill with several users, or replay such a trace
    Demo(demo::Arguments),
    /// Call a skill as several users, and report whether it keeps them apart
    Check(check::Arguments),
    /// List the Node processes, and whether each can be traced
    Ps(ps::Arguments),
    /// Watch a running skill live
    Top(top::Arguments),
    /// Trace a running skill into a file
    Record(record::Arguments),
    /// Trace the skills that a selector names, as they come and go, for OpenTelemetry and Prometheus
    Agent(agent::Arguments),
    /// Say where a running skill's memory is, and list its module state, with no probes
    Dump(dump::Arguments),
    /// List the state that holds a value, which is read from stdin and never shown
    Find(find::Arguments),
    /// Browse recordings as `top` shows a live trace. It needs no privileges
    View(view::Arguments),
    /// Turn recordings into a report, a flamegraph or an export. It needs no privileges
    Report(report::Arguments),
    /// Say which findings a change has fixed, and which are new. It needs no privileges
    Diff(diff::Arguments),
    /// Print the name that traces give each credential on stdin. It needs no privileges
    Whois(whois::Arguments),
    /// Say what works on this host, and how to fix what does not
    Doctor(doctor::Arguments),
    /// Print a shell's completion script
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Print the manual page, for `man -l -`
    Man,
}

/// A static glibc would load the host's plug-ins for names, which may be built for another version.
#[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
fn use_only_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    for (database, services) in [
        (c"passwd", c"files"),
        (c"group", c"files"),
        (c"initgroups", c"files"),
        (c"hosts", c"files dns"),
    ] {
        // SAFETY: both strings last, and no other thread has started.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

pub fn main() -> ExitCode {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    use_only_built_in_name_services();
    let arguments = Arguments::parse();
    // This must come before the debug log or a command starts a thread.
    if matches!(arguments.command, Command::Top(_) | Command::Record(_) | Command::Agent(_)) {
        crate::live::give_back_at_once();
    }
    if arguments.verbose {
        verbose::start();
    }
    let result: Result<ExitCode> = match arguments.command {
        Command::Demo(arguments) => demo::run(&arguments),
        Command::Check(arguments) => check::run(&arguments),
        Command::Ps(arguments) => ps::run(&arguments),
        Command::Top(arguments) => top::run(&arguments),
        Command::Record(arguments) => record::run(&arguments),
        Command::Agent(arguments) => agent::run(&arguments),
        Command::Dump(arguments) => dump::run(&arguments),
        Command::Find(arguments) => find::run(&arguments),
        Command::View(arguments) => view::run(&arguments),
        Command::Report(arguments) => report::run(&arguments),
        Command::Diff(arguments) => diff::run(&arguments),
        Command::Whois(arguments) => whois::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Completions { shell } => manual::completions(shell),
        Command::Man => manual::page(),
    };
    verbose::finish();
    result.unwrap_or_else(|error| {
        say(&format!("skillspy: {error:#}"));
        ExitCode::from(ERROR)
    })
}

/// Prints a line on stderr, which may be closed.
pub(crate) fn say(line: &str) {
    let _ = writeln!(io::stderr(), "{}", plain(line));
}
