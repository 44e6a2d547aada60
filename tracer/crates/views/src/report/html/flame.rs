//! Flamegraphs as nested boxes, so that they print, and zoom by a change of class.

use crate::report::{
    stacks::{Scope, wording},
    tree::{ROOT, Tree},
};
use maud::{Markup, html};
use skillspy_analysis::{
    model::{Measure, Model},
    words,
};

/// Beyond this many boxes the lightest are left out, which keeps the page small.
const MAX_BOXES: usize = 4000;
/// Browsers do not nest elements much deeper than twice this.
const MAX_DEPTH: usize = 100;

pub fn graphs(model: &Model, scope: &Scope) -> Markup {
    html! {
        p.quiet {
            "By user, then tool, then stack, with each library's frames as one box. "
            span.screen { "Click a box to zoom, and one above it to go back. " }
            @if let Some(limits) = scope.limits(model) { b { "Only " (limits) "." } }
        }
        @for measure in [Measure::Cpu, Measure::Random, Measure::Growth] {
            @let scope = Scope { measure, ..scope.clone() };
            @let tree = Tree::of(&scope.stacks(model), true);
            @let (title, unit) = wording(measure);
            h3 { (title) }
            @if tree.0[ROOT].total == 0 { p.quiet { "The recording has " (scope.why_empty(model)) "." } } @else {
                div.flame { (node(&tree, ROOT, 0, least_total(&tree), unit)) }
                p.hovered.screen { (tree.0[ROOT].total) " " (unit) }
            }
        }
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
    let title =
        format!("{}: {} {unit}, {:.1}%", shown.name, shown.total, 100.0 * tree.share(at, ROOT));
    html! {
        div style=(format!("width:{:.3}%", 100.0 * tree.share(at, shown.parent))) {
            button type="button" class=(words::variant(shown.shade)) title=(title) { (shown.name) }
            @for &child in children { (node(tree, child, depth + 1, least, unit)) }
        }
    }
}
