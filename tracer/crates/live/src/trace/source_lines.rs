//! Records the lines of source that evidence may point to, each once.

use rustc_hash::FxHashSet;
use skillspy_event::{Event, Location};
use skillspy_heap::{source::excerpts::Wanted, state::StateReader};
use std::{collections::BTreeMap, sync::Arc};

const MAX_LINES: usize = 4096;

#[derive(Default)]
pub struct SourceLineQueue {
    known: FxHashSet<Location>,
    waiting: BTreeMap<Arc<str>, Vec<Wanted>>,
    /// Of scripts that were not found. The next survey may find them.
    postponed: BTreeMap<Arc<str>, Vec<Wanted>>,
}

impl SourceLineQueue {
    pub fn want(&mut self, wanted: Vec<Location>) {
        for location in wanted {
            if let Some(line) = location.line
                && self.known.len() < MAX_LINES
                && self.known.insert(location.clone())
            {
                self.waiting.entry(location.file).or_default().push((line, location.column));
            }
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn on_survey(&mut self) {
        for (file, lines) in std::mem::take(&mut self.postponed) {
            self.waiting.entry(file).or_default().extend(lines);
        }
    }

    /// Reads one file's, the application's before a library's.
    pub fn read_next(&mut self, state: &StateReader, events: &mut Vec<Event>) -> Option<()> {
        let file = self.waiting.keys().min_by_key(|file| file.contains("/node_modules/"))?.clone();
        let lines = self.waiting.remove(&file)?;
        match state.source_lines(&file, &lines) {
            Some(read) => events.extend(read),
            None => self.postponed.entry(file).or_default().extend(lines),
        }
        Some(())
    }
}
