//! `skillspy ps`

use crate::cli::{output, progress::Progress};
use anyhow::Result;
use skillspy_analysis::words::{self, plain};
use skillspy_live::listing::{self, Candidate};
use skillspy_views::report::{
    DumpFormat,
    table::{
        Align::{Left, Right},
        Cell, Table,
    },
};
use std::{io::Write, process::ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(short, long, default_value = "text", ignore_case = true)]
    format: DumpFormat,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let processes = listing::node_processes();
    let progress = Progress::bar("looking at each process", processes.len() as u64);
    let candidates: Vec<Candidate> =
        progress.0.wrap_iter(processes.iter()).filter_map(listing::examine).collect();
    drop(progress);
    output::write(None, false, |out| match arguments.format {
        DumpFormat::Text => print(&candidates, out),
        DumpFormat::Json => {
            Ok(writeln!(out, "{}", serde_json::json!({ "processes": candidates }))?)
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

fn print(candidates: &[Candidate], out: &mut dyn Write) -> Result<()> {
    if candidates.is_empty() {
        return Ok(writeln!(
            out,
            "No Node process can be seen from here. In a container, share the host's PID namespace"
        )?);
    }
    let row = |candidate: &Candidate| {
        let ports: Vec<String> = candidate.ports.iter().map(u16::to_string).collect();
        let traceable = match (candidate.traceable, &candidate.reason) {
            (true, None) => "yes",
            (true, Some(_)) => "in part",
            (false, _) => "no",
        };
        [
            Cell::number(candidate.pid.into()),
            Cell::of(&candidate.user),
            candidate.node.as_ref().map_or(Cell::unknown(), Cell::of),
            candidate.rss_bytes.map(words::bytes).map_or(Cell::unknown(), Cell::of),
            Cell::of(ports.join(",")),
            Cell::of(traceable),
            Cell::of(&candidate.command),
        ]
    };
    let columns = [
        ("PID", Right),
        ("USER", Left),
        ("NODE", Left),
        ("MEMORY", Right),
        ("PORTS", Left),
        ("TRACEABLE", Left),
        ("COMMAND", Left),
    ];
    Table::new(columns, candidates.iter().map(row)).print(out)?;
    for (pid, reason) in
        candidates.iter().filter_map(|candidate| Some((candidate.pid, candidate.reason.as_ref()?)))
    {
        writeln!(out, "\n{pid}: {}", plain(reason))?;
    }
    Ok(())
}
