//! Flamegraphs as nested boxes, so that they print, and zoom by a change of class.

use crate::report::{
    stacks::{Scope, wording},
    tree::{ROOT, Tree},
};
use maud::{Markup, html};
use skillspy_analysis::{
    model::{Measure, Model},
    waits, words,
};

/// Beyond this many boxes the lightest are left out, which keeps the page small.
const MAX_BOXES: usize = 4000;
/// Browsers do not nest elements much deeper than twice this.
const MAX_DEPTH: usize = 100;

/// Fewer CPU samples are a tenth of a second, in which chance decides which box is the widest.
const MIN_SAMPLES: u64 = 50;

/// Whether a graph of this measure would add anything to the tables.
fn has_something_to_say(model: &Model, measure: Measure, total: u64) -> bool {
    match measure {
        Measure::Cpu => total >= MIN_SAMPLES,
        Measure::Wall => total > 0 && waits::are_known(model),
        Measure::Random => {
            total > 0 && model.facts.issuers.values().any(|issuer| issuer.drawn.is_some())
        }
        Measure::Growth => total > 1,
    }
}

/// Empty if no graph has anything to say.
pub fn graphs(model: &Model, scope: &Scope) -> Markup {
    let trees = [Measure::Wall, Measure::Cpu, Measure::Random, Measure::Growth].map(|measure| {
        (measure, Tree::of(&Scope { measure, ..scope.clone() }.stacks(model), true))
    });
    let trees = trees
        .iter()
        .filter(|(measure, tree)| has_something_to_say(model, *measure, tree.0[ROOT].total));
    html! {
        @if trees.clone().next().is_some() {
            p.quiet {
                "By user, then tool, then stack, with each function and each library as one box. "
                span.screen { "Click a box to zoom. " }
                @if let Some(limits) = scope.limits(model) { b { "Only " (limits) "." } }
            }
        }
        @for (measure, tree) in trees {
            @let (title, unit) = wording(*measure);
            div.graph {
                h3 { (title) }
                p.screen.controls {
                    input type="search" placeholder="Search" aria-label={ "Search the graph of " (title) };
                    button.reset type="button" { "Reset" }
                    output {}
                }
                div.flame { (node(tree, ROOT, 0, least_total(tree), unit)) }
                p.hovered.screen { (amount(tree.0[ROOT].total, unit)) }
            }
        }
    }
}

fn amount(total: u64, unit: &str) -> String {
    match unit == wording(Measure::Wall).1 {
        true => words::duration(total.saturating_mul(1000)),
        false => format!("{total} {unit}"),
    }
}

fn least_total(tree: &Tree) -> u64 {
    let mut totals: Vec<u64> = tree.0.iter().map(|node| node.total).collect();
    totals.sort_unstable_by(|left, right| right.cmp(left));
    totals.get(MAX_BOXES).map_or(0, |total| total.saturating_add(1))
}

fn node(tree: &Tree, at: usize, depth: usize, least: u64, unit: &str) -> Markup {
    let shown = &tree.0[at];
    let children =
        shown.children.iter().filter(|&&child| depth < MAX_DEPTH && tree.0[child].total >= least);
    let title = format!(
        "{}: {}, {:.1}%",
        shown.name,
        amount(shown.total, unit),
        100.0 * tree.share(at, ROOT)
    );
    html! {
        div style=(format!("width:{:.3}%", 100.0 * tree.share(at, shown.parent))) {
            button type="button" class=(words::variant(shown.shade)) title=(title) data-total=(shown.total) { (shown.name) }
            @for &child in children { (node(tree, child, depth + 1, least, unit)) }
        }
    }
}
