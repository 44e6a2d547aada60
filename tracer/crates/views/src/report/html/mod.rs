//! One page for an incident review. It needs no network, and all but its zoom and searches works with no script.

mod charts;
mod findings;
mod flame;
mod incident;
mod interleaving;
mod summary;
mod terms;

use super::{
    caveat,
    memory::{self, Answer},
    stacks::Scope,
    table::{Align, Cell, Table},
    tables,
};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use skillspy_analysis::{
    Analysis,
    model::{Model, StateRow},
    verdict::Verdict,
    words::{self, count, plain},
};
use skillspy_event::Origin;
use std::io::{Result, Write};

/// A longer table ends with a count of the rest, which keeps the page small.
const MAX_ROWS: usize = 100;
const KINDS: usize = 20;
const SLOWEST_REQUESTS: usize = 20;
/// The page may load nothing, so that a name from the target cannot make it call out.
const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
/// A trace with no probes has only these sections, in this order.
const WITHOUT_PROBES: [&str; 6] = ["Summary", "Memory", "Findings", "State", "Coverage", "Terms"];

pub fn report(analysis: &Analysis, scope: &Scope, out: &mut dyn Write) -> Result<()> {
    let (model, verdict) = (analysis.model, Verdict::of(analysis));
    let mut sections = vec![
        ("Summary", summary::page(analysis)),
        ("Findings", findings::all(analysis)),
        ("Exposures", incident::exposures(analysis)),
        ("Latency", incident::latency(model)),
        ("Users", users(analysis)),
        ("Calls", calls(model)),
        ("State", state(model)),
        ("Memory", memory(model)),
        ("Math.random", table(&tables::random(model), "No call was seen.")),
        ("Flamegraphs", flame::graphs(model, scope)),
        ("Coverage", coverage(analysis)),
        ("Terms", terms::list()),
        ("Probes", probes(analysis)),
    ];
    sections.retain(|(_, body)| !body.0.is_empty());
    if model.header.no_probes {
        let rank = |title: &str| WITHOUT_PROBES.iter().position(|known| *known == title);
        sections.retain(|(title, _)| rank(title).is_some());
        sections.sort_by_key(|(title, _)| rank(title));
    }
    let id = |title: &str| title.rsplit('.').next().unwrap_or(title).to_lowercase();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(CONTENT_SECURITY_POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "skillspy: process " (model.header.target.pid) ", " (words::date(model.header.started_unix_ms)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                nav {
                    b { "skillspy" }
                    @for (title, _) in &sections { a href={ "#" (id(title)) } { (title) } }
                    button #theme type="button" { "Light or dark" }
                }
                main {
                    h1 class=(words::variant(verdict.level)) { (verdict.text) }
                    @if let Some(caveat) = caveat(&model.header) { p.caveat { "This report was " (caveat) "." } }
                    @for (title, body) in &sections {
                        section id=(id(title)) { h2 { (title) } (body) }
                    }
                }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    out.write_all(page.0.as_bytes())
}

fn cell(cell: &Cell) -> Markup {
    html! {
        @if let Some(severity) = cell.alarm {
            span class={ "badge " (words::variant(severity)) } { (cell.text) }
        } @else { (cell.text) }
    }
}

fn table(table: &Table, if_empty: &str) -> Markup {
    html! {
        @if table.rows.is_empty() { p.quiet { (if_empty) } } @else {
            (first_rows(table, MAX_ROWS))
            @if table.rows.len() > MAX_ROWS {
                p.quiet { "And " (table.rows.len() - MAX_ROWS) " more: --format json lists all." }
            }
        }
    }
}

fn whole_table(table: &Table) -> Markup {
    first_rows(table, usize::MAX)
}

fn first_rows(table: &Table, limit: usize) -> Markup {
    let is_number = |index: usize| table.columns[index].1 == Align::Right;
    html! {
        div.scroll tabindex="0" { table {
            thead { tr {
                @for (index, column) in table.columns.iter().enumerate() { th.number[is_number(index)] { (column.0) } }
            } }
            tbody {
                @for row in table.rows.iter().take(limit) { tr {
                    @for (index, content) in row.iter().enumerate() {
                        @if is_number(index) { td.number { (cell(content)) } } @else { td { (cell(content)) } }
                    }
                } }
            }
        } }
    }
}

fn users(analysis: &Analysis) -> Markup {
    html! {
        (charts::activity(analysis))
        (table(&tables::users(&analysis.users), "No MCP request was seen."))
        @if !analysis.model.facts.upstream.is_empty() {
            h3 { "Upstream calls" }
            (table(&tables::upstream(analysis.model), ""))
        }
    }
}

fn calls(model: &Model) -> Markup {
    let slowest = tables::requests_with_calls(model, SLOWEST_REQUESTS);
    html! {
        (table(&tables::calls(model), "No call to a database or another server was seen."))
        @if !slowest.rows.is_empty() { h3 { (tables::SLOWEST_WITH_CALLS) } (table(&slowest, "")) }
    }
}

fn state(model: &Model) -> Markup {
    let is_notable = |row: &&StateRow| row.place.origin == Origin::App || row.history.len() > 1;
    let rows: Vec<&StateRow> = model.state.rows().into_iter().filter(is_notable).collect();
    html! {
        (charts::growth(model, &rows))
        (table(&tables::state(model, &rows), "The application has no module state, and no library's changed."))
    }
}

fn memory(model: &Model) -> Markup {
    let Some((answer, breakdown)) =
        Answer::of_trace(model).zip(memory::tables::breakdown(&model.memory))
    else {
        return html! { p.quiet { (memory::NOT_MEASURED) "." } };
    };
    html! {
        p { b { (answer.sentences[0]) } " " (answer.sentences[1..].join(" ")) }
        @for sentence in memory::of_others(model) { p { (sentence) } }
        (charts::memory(model))
        (table(&breakdown, ""))
        @for (title, rows) in memory::tables::histogram(&model.memory, KINDS) { h3 { (title) } (table(&rows, "Nothing.")) }
    }
}

fn coverage(analysis: &Analysis) -> Markup {
    html! {
        h3 { "What this trace could not see" }
        @if analysis.gaps.is_empty() { p { "It has no gap of its own." } }
        ul { @for gap in &analysis.gaps { li { (plain(&gap.sentence())) } } }
        h3 { "What no trace sees" }
        (terms::limits())
    }
}

fn probes(analysis: &Analysis) -> Markup {
    let model = analysis.model;
    html! {
        p {
            @if let Some(share) = model.cost.share() { "The probes cost the server " (format!("{:.1}%", 100.0 * share)) " of a core. " }
            @if let Some(sentence) = tables::tracer_usage(model) { (sentence) " " }
            (words::percent(analysis.attributed_share)) " of requests were followed throughout, with "
            (count(model.coverage.lost_events(), "event")) " lost."
        }
        (table(&tables::probes(model), ""))
        @if let Some(processes) = tables::processes(model) { h3 { "Processes" } (table(&processes, "")) }
    }
}
