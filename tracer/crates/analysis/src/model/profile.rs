//! Stacks, and what was counted on them: CPU samples and Math.random calls.

use super::{RequestRow, Requests};
use rustc_hash::{FxHashMap, FxHashSet};
use skillspy_event::{Event, Frame, Location};
use std::sync::Arc;

pub const NO_STACK: u32 = u32::MAX;
/// These bound what a damaged or hostile recording can make the model allocate.
const MAX_DEPTH: usize = 1024;
const MAX_LINE_BYTES: usize = 1024;
const MAX_LINES: usize = 1 << 14;
const MAX_USERS_PER_SITE: usize = 1024;

/// What a flamegraph counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
pub enum Measure {
    /// CPU samples
    #[default]
    Cpu,
    /// Calls of Math.random
    Random,
    /// Entries that collections have gained
    Growth,
    /// The time of each request: its CPU stacks beside what it waited for
    Wall,
}

/// What a stack is attributed to. It is the root of that stack in a flamegraph.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Root {
    Request { user: Arc<str>, operation: Arc<str> },
    Nobody,
    Unknown,
    Worker,
}

/// A call site of `Math.random`.
#[derive(Clone, Default)]
pub struct Site {
    pub calls: u64,
    pub users: FxHashSet<Arc<str>>,
    /// The stack of its first call.
    pub stack: u32,
}

/// The frames, stacks and source lines of a trace, and the counts on each stack.
#[derive(Clone, Default)]
pub struct Profile {
    /// The most entries in each table. Later ones count as unknown.
    limit: usize,
    frames: FxHashMap<u32, Frame>,
    stacks: FxHashMap<u32, Vec<u32>>,
    /// The counts that belong to no request that is still kept.
    counts: FxHashMap<(Measure, Root, u32), u64>,
    lines: FxHashMap<Location, String>,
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

    pub fn define_line(&mut self, location: Location, text: String) {
        if self.lines.len() < MAX_LINES && text.len() <= MAX_LINE_BYTES {
            self.lines.insert(location, text);
        }
    }

    pub fn source_line(&self, location: &Location) -> Option<&str> {
        self.lines.get(location).map(String::as_str)
    }

    /// The events that have defined its frames, stacks and lines.
    pub fn definitions(&self) -> impl Iterator<Item = Event> {
        let frames =
            self.frames.iter().map(|(&id, frame)| Event::Frame { id, frame: frame.clone() });
        let stacks =
            self.stacks.iter().map(|(&id, frames)| Event::Stack { id, frames: frames.clone() });
        let lines = self.lines.iter().filter_map(|(at, text)| {
            Some(Event::SourceLine {
                file: at.file.clone(),
                line: at.line?,
                column: at.column,
                text: text.clone(),
            })
        });
        frames.chain(stacks).chain(lines)
    }

    pub fn retire(&mut self, row: &RequestRow) {
        for (&(measure, stack), &count) in &row.counts {
            self.add_count(measure, root_of(row), stack, count);
        }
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

    /// The counts of one measure, by root and by stack.
    pub fn counts(&self, wanted: Measure, requests: &Requests) -> FxHashMap<(Root, u32), u64> {
        let own = self.counts.iter().filter(|(key, _)| key.0 == wanted);
        let mut counts: FxHashMap<(Root, u32), u64> =
            own.map(|((_, root, stack), count)| ((root.clone(), *stack), *count)).collect();
        for row in requests.rows() {
            for (&(_, stack), count) in row.counts.iter().filter(|(key, _)| key.0 == wanted) {
                *counts.entry((root_of(row), stack)).or_default() += count;
            }
        }
        counts
    }

    pub fn add_count(&mut self, measure: Measure, root: Root, stack: u32, count: u64) {
        let key = (measure, root, stack);
        let has_room = self.counts.len() < self.limit || self.counts.contains_key(&key);
        *self
            .counts
            .entry(if has_room { key } else { (measure, Root::Unknown, NO_STACK) })
            .or_default() += count;
    }
}
