//! The first page, in plain sentences for a reviewer who did not run the trace.

use super::{findings::ANCHOR, terms};
use crate::report::{exposures, findings};
use maud::{Markup, html};
use skillspy_analysis::{
    Analysis,
    rules::{Finding, Severity},
    words::{self, count, plain},
};

/// More of each kind would not fit a first page. All are under Findings and Exposures.
const MAX_FINDINGS: usize = 8;
const MAX_OWNERS: usize = 5;

pub fn page(analysis: &Analysis) -> Markup {
    let (model, target) = (analysis.model, &analysis.model.header.target);
    let numbered = || analysis.findings.iter().enumerate();
    let alarms = || numbered().filter(|(_, finding)| finding.severity >= Severity::Medium);
    let (crossings, others): (Vec<_>, Vec<_>) =
        alarms().partition(|(_, finding)| !finding.handovers.is_empty());
    let minor = analysis.findings.len() - alarms().count();
    html! {
        p {
            "skillspy watched " code { (plain(&target.command)) }
            @if model.header.is_client_view() { " from its clients' side" } @else {
                " (process " (target.pid)
                @if let Some(host) = &target.host { " on " (plain(host)) }
                ", Node " (plain(&target.node)) ")"
            }
            " for " (words::duration(model.now_ns))
            " from " time { (words::utc(&model.header, 0)) } ". "
            @if model.header.no_probes { "Requests and users were not looked at." } @else {
                "In that time " (count(analysis.users.len() as u64, "user")) " made "
                (count(model.requests.total(), "request")) "."
            }
        }
        @for gap in analysis.gaps.iter().filter(|gap| gap.hazard().is_some()) {
            p.caveat { "Partly blind: " (plain(&gap.sentence())) "." }
        }
        @if !crossings.is_empty() {
            h3 { "Who was affected, and since when" }
            (affected(analysis))
            h3 { "What happened: " (count(crossings.len() as u64, "fault")) " by which one user's state reached another" }
            (faults(&crossings))
        }
        @if !others.is_empty() {
            h3 { (count(others.len() as u64, "fault")) " in which nothing was seen to cross between users" }
            (faults(&others))
        }
        @if crossings.is_empty() && others.is_empty() {
            h3 { "What happened" }
            p { "Nothing at medium severity or above was found in what was seen." }
        }
        @if minor > 0 { p { a href="#findings" { (count(minor as u64, "finding")) } " below medium severity may be harmless." } }
        h3 { "What was not seen" }
        @if let Some((summary, results)) = crate::report::check::summary(model).zip(model.checked.as_ref()) {
            p { "skillspy made the calls itself. " (summary) "." }
            @for untested in &results.untested {
                details {
                    summary { code { (plain(&untested.tool)) } " was not tested. " (untested.reason.sentence()) "." }
                    @for line in untested.call.lines() { div { code { (plain(line)) } } }
                }
            }
        }
        p {
            "Only the time above was watched, and only the tools that were called in it. "
            @match analysis.gaps.iter().filter(|gap| gap.hazard().is_some()).count() {
                0 => "Within that, the trace has no gap of its own that could hide a leak. ",
                gaps => { "The trace also has " (count(gaps as u64, "gap")) " that can hide a leak, as said above. " },
            }
            a href="#coverage" { "Coverage" } " lists the limits that hold for every trace."
        }
    }
}

fn affected(analysis: &Analysis) -> Markup {
    let (replies, utc) =
        (&analysis.wrong_replies, |at_ns| words::utc(&analysis.model.header, at_ns));
    let Some((first, last)) = replies.rows.first().zip(replies.rows.last()) else {
        return html! { p { "No reply was seen to have another user's data. Requests acted on another user's state, which can make them wrong all the same." } };
    };
    let owners = replies.by_owner();
    html! {
        p {
            b { (exposures::headline(analysis)) "." } " The first was at " time { (utc(first.reader.at_ns)) }
            " and the last at " time { (utc(last.reader.at_ns)) } ". The list covers only the time traced: "
            "the fault is most likely as old as the code that has it."
        }
        ul {
            @for owner in owners.iter().take(MAX_OWNERS) { li { (plain(&exposures::of_owner(owner))) "." } }
            li { a href="#exposures" { "Exposures" } " has each reply" @if owners.len() > MAX_OWNERS { ", and " (owners.len() - MAX_OWNERS) " more users" } "." }
        }
    }
}

fn faults(numbered: &[(usize, &Finding)]) -> Markup {
    html! {
        @for (number, finding) in numbered.iter().take(MAX_FINDINGS) {
            @let severity = words::variant(finding.severity);
            div class={ "fault " (severity) } {
                p { span class={ "badge " (severity) } { (severity) } " " b { (plain(&finding.summary)) "." } }
                dl {
                    dt { "Where" }
                    dd {
                        @if finding.state.is_some() || finding.function.is_some() { code { (plain(&findings::place(finding))) } }
                        @else { "The place in the code was not found. It shows in " code { (plain(&findings::place(finding))) } }
                        ". Seen " @if !finding.count_is_exact { "about " } (count(finding.count, "time")) "."
                    }
                    dt { "How sure" }
                    dd { (terms::why_sure(finding)) " " a href={ "#" (ANCHOR) (number) } { "Evidence for " (finding.rule.id) } }
                    dt { "What to change" }
                    dd { (plain(&finding.advice())) }
                }
            }
        }
        @if numbered.len() > MAX_FINDINGS {
            p { "And " a href="#findings" { (numbered.len() - MAX_FINDINGS) " more" } "." }
        }
    }
}
