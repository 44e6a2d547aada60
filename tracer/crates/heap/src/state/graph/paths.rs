//! A tree of paths, with a tally of the objects at the end of each.

use super::{
    kinds::{INTERNAL, KindId},
    labels::{EACH, ELLIPSIS, Label},
};
use crate::v8::links::Weight;
use hashbrown::HashTable;
use rustc_hash::{FxBuildHasher, FxHashMap};
use std::hash::BuildHasher;

/// An index into `Paths`, which stands for the steps from a start to that node.
pub type Path = u32;

/// The parent of a path's first node, whose label is then the number of its start.
pub const NONE: Path = Path::MAX;
/// The start of all objects that came after the tree was full.
pub const OVERFLOW: Label = 0;
/// A longer path gets an ellipsis.
const MAX_DEPTH: usize = 24;
/// A step that occurs more often in a path is taken for the link of a list, and gets an ellipsis.
const MAX_REPEATS: usize = 2;
/// Past this many paths, only those that are short or that many objects take are added.
const MANY_PATHS: usize = 1 << 18;
/// Past this many none is added, which bounds the tracer's memory.
const MAX_PATHS: usize = 1 << 19;
const SHORT_DEPTH: usize = 5;

/// The last step of a path, and the tally of the objects that it leads to.
pub struct Node {
    pub parent: Path,
    pub label: Label,
    pub kind: KindId,
    count: u32,
    pub weight: Weight,
}

/// A path, and a step from it.
type Step = (Path, Label, KindId);

impl Node {
    fn step(&self) -> Step {
        (self.parent, self.label, self.kind)
    }

    pub fn count(&self) -> u64 {
        self.count.into()
    }

    pub fn count_one(&mut self) {
        self.count = self.count.saturating_add(1);
    }
}

/// The tree of all paths that a walk has found.
pub struct Paths {
    /// Each node comes after its parent.
    pub nodes: Vec<Node>,
    /// Finds a node by its step. The steps are not kept twice, since the tree is most of a walk's memory.
    index: HashTable<Path>,
    /// The steps that lead to a node behind an ellipsis.
    shortened: FxHashMap<Step, Path>,
}

impl Default for Paths {
    /// Room that is not used takes no memory, and a vector that grew would be held twice for a moment.
    fn default() -> Self {
        let nodes = Vec::with_capacity(MAX_PATHS);
        Self { nodes, index: HashTable::new(), shortened: FxHashMap::default() }
    }
}

impl std::ops::Index<Path> for Paths {
    type Output = Node;

    fn index(&self, path: Path) -> &Node {
        &self.nodes[path as usize]
    }
}

impl Paths {
    /// The path and each shorter one, back to its start.
    pub fn ancestors(&self, path: Path) -> impl Iterator<Item = Path> + Clone {
        let known = |path: Path| (path != NONE).then_some(path);
        std::iter::successors(known(path), move |&path| known(self[path].parent))
    }

    pub fn first(&self, path: Path) -> Path {
        self.ancestors(path).last().unwrap_or(path)
    }

    /// The steps after its first node.
    pub fn steps(&self, path: Path) -> Vec<(Label, KindId)> {
        let mut steps: Vec<_> =
            self.ancestors(path).map(|path| (self[path].label, self[path].kind)).collect();
        steps.pop();
        steps.reverse();
        steps
    }

    #[inline]
    pub fn child(&mut self, parent: Path, label: Label, kind: KindId) -> Path {
        let step = (parent, label, kind);
        let known = self.find(step).or_else(|| self.shortened.get(&step).copied());
        known.unwrap_or_else(|| self.add(parent, label, kind))
    }

    #[inline]
    fn find(&self, step: Step) -> Option<Path> {
        self.index.find(FxBuildHasher.hash_one(step), |&path| self[path].step() == step).copied()
    }

    fn add(&mut self, parent: Path, label: Label, kind: KindId) -> Path {
        if parent == NONE {
            return self.node(NONE, label, kind);
        }
        let (mut depth, mut repeats, mut first_repeat) = (0, 0, None);
        for step in self.ancestors(parent).filter(|&path| self[path].parent != NONE) {
            depth += 1;
            if (self[step].label, self[step].kind) == (label, kind) {
                (repeats, first_repeat) = (repeats + 1, Some(step));
            }
        }
        let above = &self[parent];
        let is_wanted = depth < SHORT_DEPTH || above.count > 1;
        let limit = if is_wanted { MAX_PATHS } else { MANY_PATHS };
        let is_full = self.nodes.len() + self.shortened.len() >= limit;
        if is_full || (above.parent, above.label) == (NONE, OVERFLOW) {
            return self.node(NONE, OVERFLOW, kind);
        }
        let is_step = |path: &Path| self[*path].parent != NONE;
        let ellipsis = self
            .ancestors(parent)
            .take(2)
            .filter(is_step)
            .find(|&path| self[path].label == ELLIPSIS);
        let is_list = repeats >= MAX_REPEATS && label != EACH;
        let ellipsis_after =
            first_repeat.filter(|_| is_list).or((depth >= MAX_DEPTH).then_some(parent));
        let attach_to = ellipsis
            .or_else(|| Some(self.node(ellipsis_after?, ELLIPSIS, INTERNAL)))
            .unwrap_or(parent);
        let child = self.node(attach_to, label, kind);
        if attach_to != parent {
            self.shortened.insert((parent, label, kind), child);
        }
        child
    }

    fn node(&mut self, parent: Path, label: Label, kind: KindId) -> Path {
        self.find((parent, label, kind)).unwrap_or_else(|| {
            let path = self.nodes.len() as Path;
            self.nodes.push(Node { parent, label, kind, count: 0, weight: Weight::default() });
            let hash = |&path: &Path| FxBuildHasher.hash_one(self.nodes[path as usize].step());
            self.index.insert_unique(hash(&path), path, hash);
            path
        })
    }

    /// Frees what only `child` needs.
    pub fn finish(&mut self) {
        (self.index, self.shortened) = Default::default();
    }

    /// The weight of each path, together with all paths that go on from it.
    pub fn totals(&self) -> Vec<Weight> {
        let mut totals: Vec<Weight> = self.nodes.iter().map(|node| node.weight).collect();
        for (index, node) in
            self.nodes.iter().enumerate().rev().filter(|(_, node)| node.parent != NONE)
        {
            let total = totals[index];
            totals[node.parent as usize] += total;
        }
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_long_way_makes_few_paths_and_they_end_as_it_does(steps in prop::collection::vec((10..14u32, 1..3u32), 1..2000)) {
            let mut paths = Paths::default();
            let start = paths.child(NONE, 1, 1);
            let end = steps.iter().fold(start, |path, &(label, kind)| paths.child(path, label, kind));
            let kept = paths.steps(end);
            prop_assert!(paths.nodes.len() < 40 && kept.last() == steps.last());
            prop_assert!(steps.starts_with(kept.split(|step| step.0 == ELLIPSIS).next().unwrap()));
        }
    }
}
