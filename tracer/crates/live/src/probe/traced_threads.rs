//! Tells the kernel side which threads have traces, and which groups are on in each.

use aya::maps::{HashMap, MapData};
use std::collections::BTreeMap;

/// The writing end of the kernel side's table.
pub struct TracedThreads {
    table: HashMap<MapData, u32, u32>,
    written: BTreeMap<u32, u32>,
}

impl TracedThreads {
    pub(super) fn new(table: HashMap<MapData, u32, u32>) -> Self {
        Self { table, written: BTreeMap::new() }
    }

    /// Takes each thread's id in the target's PID namespace, with a bit for each group that is on.
    pub fn set(&mut self, threads: BTreeMap<u32, u32>) {
        // The table has room for all threads that can be traced, so neither call can fail.
        for gone in self.written.keys().filter(|thread| !threads.contains_key(thread)) {
            let _ = self.table.remove(gone);
        }
        for (thread, groups) in &threads {
            if self.written.get(thread) != Some(groups) {
                let _ = self.table.insert(thread, groups, 0);
            }
        }
        self.written = threads;
    }
}
