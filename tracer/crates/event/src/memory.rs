//! Where a process's memory is: the breakdown into its parts, and the histogram of its live objects.

use crate::{Frame, Location, Nanos};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The parts of resident memory. Recordings call it `ledger`.
///
/// The figures that come from V8 are `None` in a build whose statistics cannot be read.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemoryBreakdown {
    pub at_ns: Nanos,
    pub rss_bytes: u64,
    /// `heapUsed` and `external`, as the main thread's `process.memoryUsage()` has them.
    pub heap_bytes: Option<u64>,
    pub external_bytes: Option<u64>,
    /// Resident, and free for new objects.
    pub spare_heap_bytes: u64,
    /// The heap and the external memory of all Workers.
    pub worker_bytes: u64,
    /// Mapped from files, or compiled by V8.
    pub code_bytes: u64,
    pub children: Children,
    pub heap_limit_bytes: Option<u64>,
    /// The part of that which lasting objects can have: `--max-old-space-size`.
    pub old_limit_bytes: Option<u64>,
    /// Its cgroup's limit, and what counts against that.
    pub limit_bytes: Option<u64>,
    pub cgroup_bytes: Option<u64>,
    /// What the machine could still give.
    pub available_bytes: Option<u64>,
}

/// A process's descendants.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Children {
    pub count: u32,
    /// How many of them init has adopted.
    pub orphans: u32,
    /// Their resident bytes, added up.
    pub bytes: u64,
    /// The file name of the program that most of them run.
    pub commonest: Option<String>,
}

/// The live objects on the heap, by kind and by what retains them. Recordings call it `census`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeapHistogram {
    pub at_ns: Nanos,
    /// The target ran meanwhile, so young objects may be missing or counted twice.
    pub is_approximate: bool,
    /// A limit ended the walk.
    pub is_partial: bool,
    pub objects: u64,
    pub heap_bytes: u64,
    pub external_bytes: u64,
    /// The part of both that the application's and its libraries' variables, timers and listeners hold.
    pub named_bytes: u64,
    pub kinds: Vec<Kind>,
    pub holders: Vec<Holder>,
    /// Since the first histogram of its trace, which was `since_first_ns` earlier. The largest is first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub closure_rises: Vec<ClosureRise>,
    pub since_first_ns: Nanos,
}

/// Closures of one function that have become more, in a chain or among an emitter's listeners.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClosureRise {
    pub function: Frame,
    pub gained: u64,
    pub holder: Holder,
}

/// The objects of one constructor, or the closures of one function.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kind {
    pub name: Arc<str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<Frame>,
    pub count: u64,
    /// Their size, with the tables, the captured variables and the buffers that they own.
    pub bytes: u64,
    /// What retains them, the commonest path first.
    pub paths: Vec<Holder>,
}

/// A retaining path, and the objects that it leads to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Holder {
    pub path: String,
    pub from: Anchor,
    /// The variable's declaration, or else the function's.
    pub file: Arc<str>,
    pub line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker: Option<u32>,
    /// The callback, if the path starts at a timer or a listener.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<Frame>,
    /// What most of them are.
    pub kind: Arc<str>,
    pub count: u64,
    /// Their size, with all that the walk reached through them first.
    pub heap_bytes: u64,
    pub external_bytes: u64,
}

/// What keeps the start of a path alive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Anchor {
    Module,
    Timer,
    Listener,
    /// Node or V8 itself.
    #[default]
    #[serde(other)]
    Runtime,
}

impl MemoryBreakdown {
    pub fn native_bytes(&self) -> u64 {
        let known = [
            self.heap_bytes.unwrap_or(0),
            self.external_bytes.unwrap_or(0),
            self.spare_heap_bytes,
            self.worker_bytes,
            self.code_bytes,
        ];
        known.into_iter().fold(self.rss_bytes, u64::saturating_sub)
    }

    /// What V8 has allocated, with its garbage.
    pub fn in_use_bytes(&self) -> Option<u64> {
        Some(
            self.heap_bytes?.saturating_add(self.external_bytes?).saturating_add(self.worker_bytes),
        )
    }
}

impl Holder {
    pub fn bytes(&self) -> u64 {
        self.heap_bytes.saturating_add(self.external_bytes)
    }

    pub fn location(&self) -> Location {
        Location { file: self.file.clone(), line: self.line, column: self.column }
    }
}

impl HeapHistogram {
    pub fn holders_mut(&mut self) -> impl Iterator<Item = &mut Holder> {
        let of_kinds = self.kinds.iter_mut().flat_map(|kind| &mut kind.paths);
        let of_rises = self.closure_rises.iter_mut().map(|rise| &mut rise.holder);
        self.holders.iter_mut().chain(of_kinds).chain(of_rises)
    }

    pub fn files_mut(&mut self) -> Vec<&mut Arc<str>> {
        let mut files = Vec::new();
        let mut holders = Vec::from_iter(&mut self.holders);
        for kind in &mut self.kinds {
            files.extend(kind.function.as_mut().map(|frame| &mut frame.file));
            holders.extend(&mut kind.paths);
        }
        for rise in &mut self.closure_rises {
            files.push(&mut rise.function.file);
            holders.push(&mut rise.holder);
        }
        for holder in holders {
            files.push(&mut holder.file);
            files.extend(holder.function.as_mut().map(|frame| &mut frame.file));
        }
        files
    }
}
