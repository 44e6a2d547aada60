//! A tree of paths, with a tally of the objects at the end of each.

use super::{
    kinds::{INTERNAL, KindId},
    labels::{EACH, ELLIPSIS, Label},
};
use crate::v8::links::Weight;
use rustc_hash::FxHashMap;

/// An index into `Paths`, which stands for the steps from a start to that node.
pub type Path = u32;

/// The parent of a path's first node, whose label is then the number of its start.
pub const NONE: Path = Path::MAX;
/// The start of all objects that came after the tree was full.
pub const OVERFLOW: Label = 0;
/// A longer path gets an ellipsis.
const MAX_DEPTH: u8 = 24;
/// A step that occurs more often in a path is taken for the link of a list, and gets an ellipsis.
const MAX_REPEATS: usize = 2;
/// Past this many paths, only those that are short or that many objects take are added.
const MANY_PATHS: usize = 1 << 18;
/// Past this many none is added, which bounds the tracer's memory.
const MAX_PATHS: usize = 1 << 19;
const SHORT_DEPTH: u8 = 5;

/// The last step of a path, and the tally of the objects that it leads to.
pub struct Node {
    pub parent: Path,
    pub label: Label,
    pub kind: KindId,
    depth: u8,
    pub count: u64,
    pub weight: Weight,
}

/// The tree of all paths that a walk has found.
#[derive(Default)]
pub struct Paths {
    /// Each node comes after its parent.
    pub nodes: Vec<Node>,
    children: FxHashMap<(Path, Label, KindId), Path>,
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
        match self.children.get(&(parent, label, kind)) {
            Some(&known) => known,
            None => self.add(parent, label, kind),
        }
    }

    fn add(&mut self, parent: Path, label: Label, kind: KindId) -> Path {
        if parent == NONE {
            return self.node(NONE, label, kind);
        }
        let above = &self[parent];
        let is_wanted = above.depth < SHORT_DEPTH || above.count > 1;
        let limit = if is_wanted { MAX_PATHS } else { MANY_PATHS };
        if self.children.len() >= limit || (above.parent, above.label) == (NONE, OVERFLOW) {
            return self.node(NONE, OVERFLOW, kind);
        }
        let is_step = |path: &Path| self[*path].parent != NONE;
        let ellipsis = self
            .ancestors(parent)
            .take(2)
            .filter(is_step)
            .find(|&path| self[path].label == ELLIPSIS);
        let repeats: Vec<Path> = self
            .ancestors(parent)
            .filter(is_step)
            .filter(|&path| (self[path].label, self[path].kind) == (label, kind))
            .collect();
        let is_list = repeats.len() >= MAX_REPEATS && label != EACH;
        let ellipsis_after = repeats
            .last()
            .copied()
            .filter(|_| is_list)
            .or((above.depth >= MAX_DEPTH).then_some(parent));
        let attach_to = ellipsis
            .or_else(|| Some(self.node(ellipsis_after?, ELLIPSIS, INTERNAL)))
            .unwrap_or(parent);
        let child = self.node(attach_to, label, kind);
        self.children.insert((parent, label, kind), child);
        child
    }

    fn node(&mut self, parent: Path, label: Label, kind: KindId) -> Path {
        let depth = self.nodes.get(parent as usize).map_or(0, |above| above.depth + 1);
        *self.children.entry((parent, label, kind)).or_insert_with(|| {
            self.nodes.push(Node {
                parent,
                label,
                kind,
                depth,
                count: 0,
                weight: Weight::default(),
            });
            self.nodes.len() as Path - 1
        })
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
