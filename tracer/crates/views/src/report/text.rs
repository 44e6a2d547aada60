//! The report for a terminal or a ticket.

use super::{
    caveat, check, exposures, findings,
    latency::{self, Waterfall},
    memory::{self, Answer},
    table::Table,
    tables,
};
use skillspy_analysis::{
    Analysis,
    model::{Model, RequestRow},
    verdict::Verdict,
    waits,
    words::{self, count, plain},
};
use skillspy_event::{Group, Origin};
use std::{
    cmp::Reverse,
    io::{Result, Write},
};

/// A longer table ends with a count of the rest, which the JSON report lists.
const MAX_ROWS: usize = 25;
const FIRST_EXPOSURES: usize = 10;
const WATERFALLS: usize = 2;
const WATERFALL_WIDTH: usize = 32;
const BUSIEST_REQUESTS: usize = 5;
/// Rows of the heap histogram where memory is the subject, and then in a full report.
const KINDS: usize = 12;
const FEW_KINDS: usize = 6;
/// `dump` shows this many of the libraries' places that do not grow, the heaviest first.
const QUIET_LIBRARY_ROWS: usize = 15;

pub fn report(analysis: &Analysis, out: &mut dyn Write) -> Result<()> {
    let Analysis { model, users, .. } = analysis;
    if let Some(caveat) = caveat(&model.header) {
        writeln!(out, "This report was {caveat}.")?;
    }
    write_target(model, out)?;
    let (requests, time) =
        (count(model.requests.total(), "request"), words::duration(model.now_ns));
    if model.header.no_probes {
        writeln!(out, "Read for {time} with no probes")?;
        return write_without_probes(analysis, out);
    }
    let (callers, start) = (count(users.len() as u64, "user"), words::utc(&model.header, 0));
    writeln!(out, "{requests} from {callers} in {time}, from {start}")?;
    writeln!(out, "{}", Verdict::of(analysis).text)?;
    write_findings(analysis, out)?;
    write_untested(model, out)?;
    write_exposures(analysis, out)?;

    if let Some(processes) = tables::processes(model) {
        write_table("Processes", &processes, MAX_ROWS, out)?;
    }
    write_table("Users", &tables::users(users), MAX_ROWS, out)?;
    if !model.facts.upstream.is_empty() {
        write_table("Upstream calls", &tables::upstream(model), MAX_ROWS, out)?;
    }
    write_latency(model, out)?;
    if model.header.is_client_view() {
        writeln!(out, "\nCoverage")?;
        return write_gaps(analysis, out);
    }
    write_calls(model, out)?;
    let mut busiest: Vec<&RequestRow> = model.requests.rows().collect();
    busiest.sort_by_key(|row| Reverse(row.cpu_ns));
    let busiest = tables::requests(model, busiest.into_iter().take(BUSIEST_REQUESTS));
    write_table("Requests that took the most CPU", &busiest, MAX_ROWS, out)?;
    write_state(model, MAX_ROWS, 0, out)?;
    write_memory(model, FEW_KINDS, out)?;
    if model.coverage.on_ns(Group::Random, model.now_ns) > 0 {
        write_table("Math.random", &tables::random(model), MAX_ROWS, out)?;
    }

    let overhead = model.cost.share().map(|share| format!(": {:.1}% of a core", 100.0 * share));
    let title = format!("Cost to the target{}", overhead.unwrap_or_default());
    write_table(&title, &tables::probes(model), MAX_ROWS, out)?;
    if let Some(sentence) = tables::tracer_usage(model) {
        writeln!(out, "  {sentence}")?;
    }

    writeln!(out, "\nCoverage")?;
    let followed = words::percent(analysis.attributed_share);
    writeln!(
        out,
        "  {followed} of requests followed throughout, {} lost",
        count(model.coverage.lost_events(), "event")
    )?;
    write_gaps(analysis, out)
}

fn write_untested(model: &Model, out: &mut dyn Write) -> Result<()> {
    let Some((summary, results)) = check::summary(model).zip(model.checked.as_ref()) else {
        return Ok(());
    };
    writeln!(out, "\nTested\n  {summary}.")?;
    for (number, untested) in results.untested.iter().enumerate() {
        writeln!(out, "  Not tested: {}. {}.", plain(&untested.tool), untested.reason.sentence())?;
        for line in untested.call.lines().filter(|_| number < MAX_ROWS) {
            writeln!(out, "      {}", plain(line))?;
        }
    }
    Ok(())
}

fn write_exposures(analysis: &Analysis, out: &mut dyn Write) -> Result<()> {
    let replies = &analysis.wrong_replies;
    if replies.count == 0 {
        return Ok(());
    }
    writeln!(out, "\nExposures\n  {}.", exposures::headline(analysis))?;
    for owner in replies.by_owner().iter().take(MAX_ROWS) {
        writeln!(out, "  - {}", plain(&exposures::of_owner(owner)))?;
    }
    writeln!(out, "  {}\n", exposures::note(analysis))?;
    exposures::table(analysis, replies.rows.iter().take(FIRST_EXPOSURES)).print(out)?;
    match replies.rows.len().saturating_sub(FIRST_EXPOSURES) {
        0 => Ok(()),
        hidden => writeln!(out, "  and {hidden} more: --format csv lists all"),
    }
}

fn write_latency(model: &Model, out: &mut dyn Write) -> Result<()> {
    let tools = waits::by_tool(model);
    write_table("Latency", &latency::table(&tools), MAX_ROWS, out)?;
    latency::note(model).iter().try_for_each(|note| writeln!(out, "  {note}."))?;
    for row in
        latency::slowest(model, &tools, WATERFALLS).into_iter().filter(|_| waits::are_known(model))
    {
        let waterfall = Waterfall::of(model, row);
        let took = words::duration(waits::length(&waterfall.span));
        writeln!(out, "\n  {} took {took}", plain(&latency::title(model, row)))?;
        for step in &waterfall.steps {
            let (bar, took) = (waterfall.bar(step, WATERFALL_WIDTH), words::duration(step.nanos));
            writeln!(out, "    {bar}  {took:>9}  {}", plain(&step.label))?;
        }
    }
    Ok(())
}

fn write_calls(model: &Model, out: &mut dyn Write) -> Result<()> {
    let slowest = tables::requests_with_calls(model, BUSIEST_REQUESTS);
    let tables = [("Calls by shape", tables::calls(model)), (tables::SLOWEST_WITH_CALLS, slowest)];
    let mut filled = tables.iter().filter(|(_, table)| !table.rows.is_empty());
    filled.try_for_each(|(title, table)| write_table(title, table, MAX_ROWS, out))
}

fn write_gaps(analysis: &Analysis, out: &mut dyn Write) -> Result<()> {
    analysis.gaps.iter().try_for_each(|gap| writeln!(out, "  - {}", plain(&gap.sentence())))
}

pub fn dump(model: &Model, out: &mut dyn Write) -> Result<()> {
    write_target(model, out)?;
    write_memory(model, KINDS, out)?;
    write_state(model, usize::MAX, QUIET_LIBRARY_ROWS, out)?;
    model.coverage.notes.iter().try_for_each(|(_, note)| writeln!(out, "\nNote: {}", plain(note)))
}

fn write_without_probes(analysis: &Analysis, out: &mut dyn Write) -> Result<()> {
    let model = analysis.model;
    write_memory(model, KINDS, out)?;
    write_findings(analysis, out)?;
    write_state(model, MAX_ROWS, 0, out)?;
    writeln!(out, "\nCoverage")?;
    write_gaps(analysis, out)
}

fn write_memory(model: &Model, kinds: usize, out: &mut dyn Write) -> Result<()> {
    let Some((answer, breakdown)) =
        Answer::of_trace(model).zip(memory::tables::breakdown(&model.memory))
    else {
        return Ok(());
    };
    writeln!(out, "\nMemory")?;
    answer
        .sentences
        .iter()
        .chain(&memory::of_others(model))
        .try_for_each(|sentence| writeln!(out, "  {sentence}"))?;
    writeln!(out)?;
    breakdown.print(out)?;
    memory::tables::histogram(&model.memory, kinds)
        .iter()
        .try_for_each(|(title, table)| write_table(title, table, MAX_ROWS, out))
}

fn write_findings(analysis: &Analysis, out: &mut dyn Write) -> Result<()> {
    if analysis.findings.is_empty() {
        writeln!(out, "\nFindings\n  {}", findings::none(analysis))?;
    } else {
        write_table("Findings", &tables::findings(&analysis.findings), usize::MAX, out)?;
    }
    for finding in &analysis.silenced {
        let (place, reason) =
            (findings::place(finding), finding.silenced.as_deref().unwrap_or_default());
        writeln!(out, "  silenced: {} at {}: {}", finding.rule.id, plain(&place), plain(reason))?;
    }
    for finding in &analysis.findings {
        writeln!(out, "\n{}", findings::describe(analysis.model, finding).join("\n"))?;
    }
    Ok(())
}

fn write_target(model: &Model, out: &mut dyn Write) -> Result<()> {
    let target = &model.header.target;
    if model.header.is_client_view() {
        return writeln!(out, "Checked from the clients' side: {}", plain(&target.command));
    }
    let resident = model
        .rss_bytes
        .map(|bytes| format!(", {} resident", words::bytes(bytes)))
        .unwrap_or_default();
    writeln!(
        out,
        "Process {}, Node {}{resident}: {}",
        target.pid,
        plain(&target.node),
        plain(&target.command)
    )?;
    let workers = model.others.iter().filter(|other| other.worker_of.is_some()).count();
    if workers > 0 {
        writeln!(
            out,
            "Requests are also read in {}",
            words::count(workers as u64, "Worker thread")
        )?;
    }
    match model.other_processes().count() {
        0 => Ok(()),
        1 => writeln!(out, "and 1 more process"),
        count => writeln!(out, "and {count} more processes"),
    }
}

fn write_state(
    model: &Model,
    limit: usize,
    quiet_library_rows: usize,
    out: &mut dyn Write,
) -> Result<()> {
    let mut rows = model.state.rows();
    let mut quiet = 0;
    rows.retain(|row| {
        let is_quiet = row.place.origin == Origin::Library && row.growth() == 0;
        quiet += usize::from(is_quiet);
        !is_quiet || quiet <= quiet_library_rows
    });
    write_table("State", &tables::state(model, &rows), limit, out)?;
    match quiet.saturating_sub(quiet_library_rows) {
        0 => Ok(()),
        hidden => writeln!(out, "  and {hidden} more in libraries: --format json lists all"),
    }
}

fn write_table(title: &str, table: &Table, limit: usize, out: &mut dyn Write) -> Result<()> {
    writeln!(out, "\n{title}")?;
    if table.rows.is_empty() {
        return writeln!(out, "  none seen");
    }
    let shown = Table {
        columns: table.columns.clone(),
        rows: table.rows.iter().take(limit).cloned().collect(),
    };
    shown.print(out)?;
    match table.rows.len() - shown.rows.len() {
        0 => Ok(()),
        hidden => writeln!(out, "  and {hidden} more: --format json lists all"),
    }
}
