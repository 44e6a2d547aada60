//! Records the lines of source that evidence may point to, each once.

use skillspy_event::{Event, Location, bounded::BoundedMap};
use skillspy_heap::{source::excerpts::Wanted, state::StateReader};
use std::{collections::BTreeMap, sync::Arc};

const MAX_LINES: usize = 4096;

/// The lines that are still to be read, by file.
#[derive(Default)]
pub struct SourceLineQueue {
    known: BoundedMap<Location, (), MAX_LINES>,
    waiting: BTreeMap<Arc<str>, Vec<Wanted>>,
    /// Of scripts that were not found. The next survey may find them.
    postponed: BTreeMap<Arc<str>, Vec<Wanted>>,
}

impl SourceLineQueue {
    pub fn want(&mut self, wanted: Vec<Location>) {
        for location in wanted {
            if let Some(line) = location.line
                && !self.known.contains_key(&location)
                && self.known.try_get_or_insert_with(location.clone(), || ()).is_some()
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

    /// Reads the lines of one file, the application's before a library's. Returns false if none was waiting.
    pub fn read_next(&mut self, state: &StateReader, events: &mut Vec<Event>) -> bool {
        let first = self.waiting.keys().min_by_key(|file| file.contains("/node_modules/")).cloned();
        let Some((file, lines)) = first.and_then(|file| self.waiting.remove_entry(&file)) else {
            return false;
        };
        match state.source_lines(&file, &lines) {
            Some(read) => events.extend(read),
            None => self.postponed.entry(file).or_default().extend(lines),
        }
        true
    }
}
