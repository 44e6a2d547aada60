//! A tree of paths, with a tally of the objects at the end of each.

use super::{
    kinds::{INTERNAL, Kind},
    labels::{EACH, GAP, Label},
};
use crate::v8::links::Weight;
use rustc_hash::FxHashMap;

pub type Path = u32;

/// The parent of a path's first node, whose label is then the number of its start.
pub const NONE: Path = Path::MAX;
/// The start of what came after the tree was full.
pub const UNTOLD: Label = 0;
const MAX_DEPTH: u8 = 24;
const MAX_REPEATS: usize = 2;
/// Past the first, only paths that are short or that many objects take are added.
const MAX_PATHS: [usize; 2] = [1 << 18, 1 << 19];
const SHORT: u8 = 5;

pub struct Node {
    pub parent: Path,
    pub label: Label,
    pub kind: Kind,
    depth: u8,
    pub count: u64,
    pub weight: Weight,
}

#[derive(Default)]
pub struct Paths {
    /// Each after its parent.
    pub nodes: Vec<Node>,
    children: FxHashMap<(Path, Label, Kind), Path>,
}

impl std::ops::Index<Path> for Paths {
    type Output = Node;

    fn index(&self, path: Path) -> &Node {
        &self.nodes[path as usize]
    }
}

impl Paths {
    /// From the end to the start.
    pub fn line(&self, path: Path) -> impl Iterator<Item = Path> + Clone {
        let known = |path: Path| (path != NONE).then_some(path);
        std::iter::successors(known(path), move |&path| known(self[path].parent))
    }

    pub fn first(&self, path: Path) -> Path {
        self.line(path).last().unwrap_or(path)
    }

    /// Those after its first node.
    pub fn steps(&self, path: Path) -> Vec<(Label, Kind)> {
        let mut steps: Vec<_> =
            self.line(path).map(|path| (self[path].label, self[path].kind)).collect();
        steps.pop();
        steps.reverse();
        steps
    }

    #[inline]
    pub fn child(&mut self, parent: Path, label: Label, kind: Kind) -> Path {
        match self.children.get(&(parent, label, kind)) {
            Some(&known) => known,
            None => self.add(parent, label, kind),
        }
    }

    fn add(&mut self, parent: Path, label: Label, kind: Kind) -> Path {
        if parent == NONE {
            return self.node(NONE, label, kind);
        }
        let above = &self[parent];
        let is_wanted = above.depth < SHORT || above.count > 1;
        if self.children.len() >= MAX_PATHS[usize::from(is_wanted)]
            || (above.parent, above.label) == (NONE, UNTOLD)
        {
            return self.node(NONE, UNTOLD, kind);
        }
        let is_step = |path: &Path| self[*path].parent != NONE;
        let gap = self.line(parent).take(2).filter(is_step).find(|&path| self[path].label == GAP);
        let repeats: Vec<Path> = self
            .line(parent)
            .filter(is_step)
            .filter(|&path| (self[path].label, self[path].kind) == (label, kind))
            .collect();
        let is_list = repeats.len() >= MAX_REPEATS && label != EACH;
        let gap_after = repeats
            .last()
            .copied()
            .filter(|_| is_list)
            .or((above.depth >= MAX_DEPTH).then_some(parent));
        let holder = gap.or_else(|| Some(self.node(gap_after?, GAP, INTERNAL))).unwrap_or(parent);
        let child = self.node(holder, label, kind);
        self.children.insert((parent, label, kind), child);
        child
    }

    fn node(&mut self, parent: Path, label: Label, kind: Kind) -> Path {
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

    /// Of each path, with those that go on from it.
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
            prop_assert!(steps.starts_with(kept.split(|step| step.0 == GAP).next().unwrap()));
        }
    }
}
