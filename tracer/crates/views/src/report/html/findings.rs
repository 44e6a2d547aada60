//! Each finding with its evidence.

use super::interleaving;
use crate::report::findings;
use maud::{Markup, html};
use skillspy_analysis::{
    Analysis,
    model::Model,
    rules::{Evidence, Finding},
    words::{self, count, plain},
};
use skillspy_event::facts::RequestRef;

pub const ANCHOR: &str = "finding-";
const MAX_FINDINGS: usize = 200;
const MAX_FRAMES: usize = 4;

pub fn all(analysis: &Analysis) -> Markup {
    html! {
        @if analysis.findings.is_empty() { p { (findings::none(analysis)) "." } }
        @for (number, finding) in analysis.findings.iter().take(MAX_FINDINGS).enumerate() {
            article id={ (ANCHOR) (number) } class=(words::variant(finding.severity)) { (one(analysis.model, finding)) }
        }
        @if analysis.findings.len() > MAX_FINDINGS {
            p.quiet { "And " (analysis.findings.len() - MAX_FINDINGS) " more: --format json lists all." }
        }
        @for finding in &analysis.silenced {
            p.quiet {
                "Silenced: " (finding.rule.id) " at " (plain(&findings::place(finding))) ": "
                (plain(finding.silenced.as_deref().unwrap_or_default()))
            }
        }
    }
}

fn one(model: &Model, finding: &Finding) -> Markup {
    let severity = words::variant(finding.severity);
    let users: Vec<&str> = finding.users.iter().map(|user| &**user).collect();
    let source =
        findings::location(finding).and_then(|location| model.profile.source_line(&location));
    html! {
        h3 { span class={ "badge " (severity) } { (severity) } " " (plain(&finding.summary)) }
        @if let Some(sentence) = crate::report::findings::processes(model, finding) { p.quiet { (plain(&sentence)) "." } }
        p.quiet {
            (finding.rule.id) ", " (finding.rule.name) " · " (words::variant(finding.confidence)) " · "
            (count(finding.count, "time")) " · id " (finding.id)
            @if !users.is_empty() { " · " (plain(&users.join(", "))) }
        }
        div.frame { (plain(&findings::place(finding))) @if let Some(source) = source { code { (plain(source)) } } }
        @if let Some(sentence) = findings::candidates(finding) { p.quiet { (plain(&sentence)) "." } }
        @for (number, steps) in finding.clearest_first().into_iter().enumerate() {
            @if number == 0 { (example(model, steps)) } @else {
                details { summary { "Example " (number + 1) } (example(model, steps)) }
            }
        }
        @if let Some((heading, calls)) = crate::report::check::reproduction(model, finding) {
            p { b { (heading) ":" } }
            ol { @for call in calls { li { code { (plain(&call)) } } } }
        }
        p.fix { b { "Fix: " } (plain(&finding.advice())) }
    }
}

fn example(model: &Model, steps: &[Evidence]) -> Markup {
    html! {
        (interleaving::drawing(model, steps))
        ol.steps {
            @for step in steps { li {
                @if let Some(by) = &step.by {
                    time { (words::instant(by.at_ns)) }
                    b { (plain(&by.user)) } " in " (plain(&by.tool)) " #" (by.request) " "
                    (plain(&step.what))
                    div.frame { (plain(&findings::log_reference(model, by.request, by.at_ns))) }
                    (stack(model, by))
                } @else { (plain(&step.what)) }
            } }
        }
    }
}

fn stack(model: &Model, by: &RequestRef) -> Markup {
    html! {
        @for (depth, frame) in findings::frames(model, by).take(MAX_FRAMES).enumerate() {
            div.frame {
                "at " (plain(&words::frame(frame)))
                @if let Some(source) = model.profile.source_line(&frame.location()).filter(|_| depth == 0) {
                    code { (plain(source)) }
                }
            }
        }
    }
}
