//! Stacks merged into the tree that the TUI and the HTML report draw as a flamegraph.

use super::stacks::{Label, Stack};
use rustc_hash::FxHashMap;
use skillspy_analysis::words::{self, plain};
use skillspy_event::Frame;
use std::cmp::Reverse;

pub const ROOT: usize = 0;

/// What a box is coloured as.
#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Shade {
    User,
    Tool,
    App,
    Library,
    Native,
    State,
    Wait,
}

/// One box of a flamegraph.
pub struct Node {
    /// Safe to print.
    pub name: String,
    pub shade: Shade,
    pub total: u64,
    pub parent: usize,
    /// The heaviest first.
    pub children: Vec<usize>,
}

/// All boxes, with the root first.
pub struct Tree(pub Vec<Node>);

/// The package that a frame is in. `None` for the application's code.
fn package_of(frame: &Frame) -> Option<&str> {
    let file = words::short_file(&frame.file);
    match file {
        _ if frame.native => Some("native"),
        _ if file.starts_with("node:") => Some("node"),
        _ if !frame.file.contains("node_modules/") => None,
        _ => {
            let slash = file.match_indices('/').nth(usize::from(file.starts_with('@')));
            Some(&file[..slash.map_or(file.len(), |(at, _)| at)])
        }
    }
}

fn shade_of(label: Label) -> Shade {
    match label {
        Label::User(_) => Shade::User,
        Label::Tool(_) => Shade::Tool,
        Label::State(_) => Shade::State,
        Label::Wait(_) => Shade::Wait,
        Label::Function(_, file) if file.starts_with("node:") || file.contains("node_modules/") => {
            Shade::Library
        }
        Label::Function(..) => Shade::App,
        Label::Note("native") => Shade::Native,
        Label::Frame(frame) if frame.native => Shade::Native,
        Label::Frame(frame) if package_of(frame).is_none() => Shade::App,
        Label::Frame(_) | Label::Note(_) => Shade::Library,
    }
}

/// Each run of one package's frames becomes its name. The innermost frame stays.
fn fold_packages(labels: &mut Vec<Label>) {
    let outer = labels.len().saturating_sub(1);
    for label in &mut labels[..outer] {
        if let Label::Frame(frame) = *label
            && let Some(package) = package_of(frame)
        {
            *label = Label::Note(package);
        }
    }
    labels.dedup_by(|next, last| matches!(next, Label::Note(_)) && next == last);
}

/// A function that is split by line would be several narrow boxes, however hot it is.
fn without_line(label: Label) -> Label {
    match label {
        Label::Frame(frame) if !frame.native && &*frame.function != Frame::ANONYMOUS => {
            Label::Function(&frame.function, &frame.file)
        }
        other => other,
    }
}

impl Tree {
    /// With `folds_packages`, a package's frames are one box, and so are a function's lines.
    pub fn of(stacks: &[Stack], folds_packages: bool) -> Self {
        let node = |name: &str, shade, parent| Node {
            name: plain(name).into_owned(),
            shade,
            total: 0,
            parent,
            children: Vec::new(),
        };
        let mut nodes = vec![node("all", Shade::Library, ROOT)];
        let mut index: FxHashMap<(usize, Label), usize> = FxHashMap::default();
        for stack in stacks {
            let mut labels = stack.labels();
            if folds_packages {
                fold_packages(&mut labels);
                labels.iter_mut().for_each(|label| *label = without_line(*label));
            }
            let mut at = ROOT;
            nodes[ROOT].total = nodes[ROOT].total.saturating_add(stack.count);
            for label in labels {
                at = *index.entry((at, label)).or_insert_with(|| {
                    let new = nodes.len();
                    nodes[at].children.push(new);
                    nodes.push(node(&label.name(), shade_of(label), at));
                    new
                });
                nodes[at].total = nodes[at].total.saturating_add(stack.count);
            }
        }
        for at in 0..nodes.len() {
            let mut children = std::mem::take(&mut nodes[at].children);
            children.sort_by_key(|&child| Reverse(nodes[child].total));
            nodes[at].children = children;
        }
        Self(nodes)
    }

    pub fn share(&self, at: usize, of: usize) -> f64 {
        self.0[at].total as f64 / self.0[of].total.max(1) as f64
    }
}
