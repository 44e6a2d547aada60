//! Stacks, and what was counted on them: CPU samples and Math.random calls.

use super::{RequestRow, Requests};
use crate::event::Frame;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

const MAX_DEPTH: usize = 1024;
const MAX_USERS_PER_SITE: usize = 1024;

/// Whose work a sample was.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Root {
    Request { user: Arc<str>, operation: Arc<str> },
    Nobody,
    Unknown,
}

#[derive(Default)]
pub struct Site {
    pub calls: u64,
    pub users: FxHashSet<Arc<str>>,
    /// Of its first call.
    pub stack: u32,
}

#[derive(Default)]
pub struct Profile {
    /// Entries of each kind. Later ones count as unknown.
    limit: usize,
    frames: FxHashMap<u32, Frame>,
    stacks: FxHashMap<u32, Vec<u32>>,
    /// Samples that no kept request holds.
    samples: FxHashMap<(Root, u32), u64>,
    sites: FxHashMap<Option<Frame>, Site>,
}

fn root_of(row: &RequestRow) -> Root {
    Root::Request { user: row.request.caller.user.clone(), operation: row.operation().clone() }
}

impl Profile {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn define_frame(&mut self, id: u32, frame: Frame) {
        if self.frames.len() < self.limit {
            self.frames.insert(id, frame);
        }
    }

    pub fn define_stack(&mut self, id: u32, frames: Vec<u32>) {
        if self.stacks.len() < self.limit && frames.len() <= MAX_DEPTH {
            self.stacks.insert(id, frames);
        }
    }

    /// Outermost first.
    pub fn frames(&self, stack: u32) -> impl DoubleEndedIterator<Item = &Frame> {
        self.stacks.get(&stack).into_iter().flatten().filter_map(|id| self.frames.get(id))
    }

    pub fn add_unowned(&mut self, stack: u32, is_unknown: bool, count: u64) {
        self.add_samples(if is_unknown { Root::Unknown } else { Root::Nobody }, stack, count);
    }

    pub fn retire(&mut self, row: &RequestRow) {
        row.samples
            .iter()
            .for_each(|(&stack, &count)| self.add_samples(root_of(row), stack, count));
    }

    pub fn add_draw(&mut self, stack: u32, user: Option<&Arc<str>>) {
        let caller = self.frames(stack).next_back().cloned();
        let site = self.sites.entry(caller).or_insert_with(|| Site { stack, ..Site::default() });
        site.calls += 1;
        if site.users.len() < MAX_USERS_PER_SITE {
            site.users.extend(user.cloned());
        }
    }

    /// The callers of `Math.random`, the busiest first. A caller that could not be read is `None`.
    pub fn sites(&self) -> Vec<(Option<&Frame>, &Site)> {
        let mut sites: Vec<_> =
            self.sites.iter().map(|(frame, site)| (frame.as_ref(), site)).collect();
        sites.sort_by_key(|(_, site)| (std::cmp::Reverse(site.calls), site.stack));
        sites
    }

    pub fn samples(&self, requests: &Requests) -> FxHashMap<(Root, u32), u64> {
        let mut samples = self.samples.clone();
        for row in requests.rows() {
            for (&stack, count) in &row.samples {
                *samples.entry((root_of(row), stack)).or_default() += count;
            }
        }
        samples
    }

    fn add_samples(&mut self, root: Root, stack: u32, count: u64) {
        let key = (root, stack);
        let has_room = self.samples.len() < self.limit || self.samples.contains_key(&key);
        *self.samples.entry(if has_room { key } else { (Root::Unknown, u32::MAX) }).or_default() +=
            count;
    }
}
