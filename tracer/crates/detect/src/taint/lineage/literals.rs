//! Text that the server can make up by itself, and that therefore is no user's data.

use crate::taint::calls::Call;
use memchr::memmem;
use skillspy_event::bounded::BoundedMap;
use std::sync::Arc;

/// The strings of a large application. Each search reads them all.
const MAX_SOURCE_BYTES: usize = 1 << 20;
const MAX_TOOLS: usize = 1024;

/// The strings in the application's source, and the names of its tools.
#[derive(Default)]
pub struct Literals {
    source: String,
    tools: BoundedMap<Arc<str>, (), MAX_TOOLS>,
}

impl Literals {
    /// Takes a source's strings, a line each.
    pub fn learn(&mut self, literals: &str) {
        let room = MAX_SOURCE_BYTES.saturating_sub(self.source.len());
        if room > 0 {
            self.source.extend([&literals[..literals.floor_char_boundary(room)], "\n"]);
        }
    }

    pub fn learn_tool(&mut self, name: &Arc<str>) {
        if !self.tools.contains_key(name) {
            self.tools.insert(name.clone(), ());
        }
    }

    /// Whether literals and the request's own arguments make up the text.
    pub fn explain(&self, text: &str, request: &Call) -> bool {
        if self.tools.contains_key(text) || self.has(text) {
            return true;
        }
        let mut parts = vec![text];
        for argument in request.arguments.iter().filter(|argument| !argument.is_empty()) {
            parts = parts.into_iter().flat_map(|part| part.split(argument.as_str())).collect();
        }
        // Some literal has any short remainder in it, so a remainder must be a whole one.
        let is_literal = |part: &&str| {
            !part.contains(char::is_alphanumeric)
                || self.has(&format!("\n{part}\n"))
                || self.source.starts_with(&format!("{part}\n"))
        };
        parts.len() > 1 && parts.iter().all(is_literal)
    }

    fn has(&self, text: &str) -> bool {
        memmem::find(self.source.as_bytes(), text.as_bytes()).is_some()
    }
}
