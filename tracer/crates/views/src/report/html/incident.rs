//! The exposure list, and the latency of each tool with a waterfall of its slowest request.

use super::{table, whole_table};
use crate::report::{
    exposures,
    latency::{self, Waterfall},
};
use maud::{Markup, html};
use skillspy_analysis::{
    Analysis,
    model::{Model, RequestRow},
    waits::{self, On},
    words::{self, plain},
};

/// A browser is slow on a longer table.
const MAX_EXPOSURES: usize = 20_000;
const MAX_OWNERS: usize = 100;
const WATERFALLS: usize = 5;

pub fn exposures(analysis: &Analysis) -> Markup {
    let replies = &analysis.wrong_replies;
    let owners = replies.by_owner();
    html! {
        p { b { (exposures::headline(analysis)) "." } " " (exposures::note(analysis)) }
        @if !replies.rows.is_empty() {
            ul {
                @for owner in owners.iter().take(MAX_OWNERS) { li { (plain(&exposures::of_owner(owner))) "." } }
                @if owners.len() > MAX_OWNERS { li { "And " (owners.len() - MAX_OWNERS) " more users: --format json lists all." } }
            }
            p.screen.controls {
                input #exposure-filter type="search" placeholder="A user, a tool, a time or an id" aria-label="Filter the exposures";
                output #exposure-count {}
            }
            div #exposure-list { (whole_table(&exposures::table(analysis, replies.rows.iter().take(MAX_EXPOSURES)))) }
            p.print.quiet { "A long list is cut short in print: --format csv has all of it." }
            @if replies.rows.len() > MAX_EXPOSURES {
                p.quiet { "And " (replies.rows.len() - MAX_EXPOSURES) " more: --format csv lists all." }
            }
        }
    }
}

pub fn latency(model: &Model) -> Markup {
    let tools = waits::by_tool(model);
    html! {
        (table(&latency::table(&tools), "No request was seen to end."))
        @if let Some(note) = latency::note(model) { p.quiet { (note) "." } }
        @if waits::are_known(model) && !tools.is_empty() {
            h3 { "The slowest request of each of the slowest tools" }
            @for row in latency::slowest(model, &tools, WATERFALLS) { (waterfall(model, row)) }
        }
    }
}

fn waterfall(model: &Model, row: &RequestRow) -> Markup {
    let waterfall = Waterfall::of(model, row);
    html! {
        figure.waterfall {
            p { (plain(&latency::title(model, row))) " took " b { (words::duration(waits::length(&waterfall.span))) } "." }
            @for step in &waterfall.steps {
                @let class = match step.on { None => "run", Some(On::Loop | On::Gc) => "leak", Some(_) => "wait" };
                div.step {
                    span { (plain(&step.label)) ", " (words::duration(step.nanos)) }
                    div.track {
                        @for (from, to) in step.spans.iter().map(|part| waterfall.shares(part)) {
                            i class=(class) style=(format!("left:{:.2}%;width:{:.2}%", 100.0 * from, 100.0 * (to - from))) {}
                        }
                    }
                }
            }
            @if waterfall.omitted > 0 { figcaption { "And " (waterfall.omitted) " shorter waits." } }
            @if !model.is_followed(row) { figcaption { "It was not followed throughout, so some of its running and waiting is not shown." } }
        }
    }
}
