//! `skillspy find`

use super::selection::Selection;
use crate::cli::{output, progress::Progress};
use anyhow::{Result, anyhow, ensure};
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};
use skillspy_analysis::words;
use skillspy_event::Location;
use skillspy_heap::state::graph::{Found, Match, Needle};
use skillspy_live::{target::Target, trace};
use skillspy_views::report::{
    DumpFormat,
    table::{
        Align::{Left, Right},
        Cell, Table,
    },
};
use std::{
    ffi::OsString,
    io::{self, Read, Write},
    process::ExitCode,
};

/// A shorter value would be found everywhere.
const MIN_CHARACTERS: usize = 4;
/// Longer input is most likely a file that was piped in by mistake.
const MAX_BYTES: u64 = 64 << 10;
const FROM_STDIN: &str = "Type it at the prompt, or pipe it in";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    #[arg(short, long, default_value = "text", ignore_case = true)]
    format: DumpFormat,
    /// Taken only to be refused, since clap's own refusal would print it.
    #[arg(hide = true, allow_hyphen_values = true)]
    stray: Vec<OsString>,
}

/// Reads one line without echo, or returns `None` if stdin is no terminal. Ctrl-C only ends the line,
/// so that echo is always turned on again.
fn prompt() -> Option<io::Result<Vec<u8>>> {
    let usual = tcgetattr(io::stdin()).ok()?;
    let mut quiet = usual.clone();
    quiet.local_modes -= LocalModes::ECHO | LocalModes::ISIG;
    let interrupt = usual.special_codes[SpecialCodeIndex::VINTR];
    quiet.special_codes[SpecialCodeIndex::VEOL] = interrupt;
    let read = || {
        tcsetattr(io::stdin(), OptionalActions::Now, &quiet)?;
        write!(io::stderr(), "The value to find (not shown): ")?;
        let mut line = vec![0; MAX_BYTES as usize];
        let length = io::stdin().read(&mut line)?;
        line.truncate(if line[..length].contains(&interrupt) { 0 } else { length });
        writeln!(io::stderr()).map(|()| line)
    };
    let line = read();
    Some(tcsetattr(io::stdin(), OptionalActions::Now, &usual).map_err(io::Error::from).and(line))
}

fn read_value() -> Result<String> {
    let piped = || {
        let mut bytes = Vec::new();
        io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
    };
    let bytes = prompt()
        .unwrap_or_else(piped)
        .map_err(|error| anyhow!("cannot read stdin: {error}. {FROM_STDIN}"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "the value is longer than 64 KiB. Give a part of it");
    let text = String::from_utf8(bytes)
        .map_err(|_| anyhow!("the value is not UTF-8 text. Save it as UTF-8"))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text).trim_end_matches(['\r', '\n']);
    ensure!(!text.is_empty(), "no value came on stdin, so there is nothing to find. {FROM_STDIN}");
    ensure!(
        text.trim().chars().count() >= MIN_CHARACTERS,
        "the value is too short, and would be found everywhere. Give at least {MIN_CHARACTERS} characters"
    );
    Ok(text.into())
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    ensure!(
        arguments.stray.is_empty(),
        "find takes only --pid, --container and --format. It reads the value from stdin, since the command line is in `ps` and in the shell's history. {FROM_STDIN}"
    );
    let target = Target::open(arguments.selection.server()?)?;
    let needle = Needle::new(read_value()?);
    let progress = Progress::spinner("searching the heap");
    let found = trace::find(&target, &needle)?;
    drop(progress);
    output::write(None, false, |out| match arguments.format {
        DumpFormat::Text => Ok(print(&found, out)?),
        DumpFormat::Json => Ok(writeln!(out, "{}", serde_json::to_string(&found)?)?),
    })?;
    Ok(ExitCode::SUCCESS)
}

fn table(matches: &[Match]) -> Table {
    let row = |held: &Match| {
        let worker = held.worker.map(|thread| format!(" in Worker {thread}")).unwrap_or_default();
        let location =
            Location { file: held.file.as_str().into(), line: held.line, column: held.column };
        let form =
            if held.is_whole { held.form.into() } else { format!("part of a {}", held.form) };
        [
            Cell::of(format!("{}{worker}", held.path)),
            Cell::of(words::location(&location)),
            Cell::number(held.count),
            Cell::of(form),
        ]
    };
    Table::new(
        [("PATH", Left), ("DECLARED", Left), ("TIMES", Right), ("AS", Left)],
        matches.iter().map(row),
    )
}

fn print(found: &Found, out: &mut dyn Write) -> io::Result<()> {
    let places = found.matches.chunk_by(|left, right| {
        (&left.path, &left.file, left.worker) == (&right.path, &right.file, right.worker)
    });
    match places.count() {
        0 => writeln!(out, "No state holds it.")?,
        count => {
            writeln!(out, "It is held in {}", words::count(count as u64, "place"))?;
            table(&found.matches).print(out)?;
        }
    }
    if !found.held_by_node.is_empty() {
        writeln!(
            out,
            "\nNode itself has it, as in a request in flight, the last match of a pattern, or a script"
        )?;
        table(&found.held_by_node).print(out)?;
    }
    if found.garbage > 0 {
        writeln!(
            out,
            "\nGarbage: nothing holds {} in the heap.",
            if found.garbage == 1 {
                "1 more copy".into()
            } else {
                format!("{} more copies", found.garbage)
            }
        )?;
    }
    if found.is_approximate {
        writeln!(
            out,
            "\nThis is approximate: the heap kept moving or is too large, and a holder may be missing. Try again."
        )?;
    }
    Ok(())
}
