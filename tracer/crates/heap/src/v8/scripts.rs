//! Scripts: their file, their source and its lines. The source is on the heap, so no file is opened.

use super::{Heap, Object};
use skillspy_event::Origin;
use std::{ops::Range, sync::Arc};

/// `Script::source`, `name` and `id` (`src/objects/script.tq`).
const SOURCE: u64 = 8;
const NAME: u64 = 16;
const ID: u64 = 64;
/// In a longer line, as in minified code, a location needs a column too.
const LONG_LINE: usize = 250;
/// A longer name is cut. A data URL as a name has the whole source in it.
const MAX_NAME_UNITS: usize = 1024;
/// Longer sources are read this far.
const MAX_SOURCE_UNITS: usize = 64 << 20;

/// Identifies a script wherever the garbage collector moves it. Ids repeat between Workers, so the
/// length is part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ScriptKey {
    id: u64,
    pub source_length: u64,
}

/// Where each line of a source starts, and then where the source ends.
pub struct Lines(Vec<u32>);

impl Lines {
    pub fn of(source: &str) -> Self {
        let bytes = source.as_bytes();
        let breaks = memchr::memchr2_iter(b'\n', b'\r', bytes)
            .filter(|&at| bytes[at] == b'\n' || bytes.get(at + 1) != Some(&b'\n'));
        Self([0].into_iter().chain(breaks.chain([bytes.len()]).map(|at| at as u32 + 1)).collect())
    }

    pub fn count(&self) -> usize {
        self.0.len() - 1
    }

    /// The line of a position, counted from 1.
    pub fn line_at(&self, position: u32) -> u32 {
        self.0.partition_point(|&start| start <= position).min(self.count()) as u32
    }

    /// The column of a position, counted from 1. `None` in a short line, whose number says enough.
    pub fn column_at(&self, position: u32) -> Option<u32> {
        let span = self.span(self.line_at(position) - 1).filter(|span| span.len() > LONG_LINE)?;
        Some(position - span.start + 1)
    }

    /// The positions of a line, which is counted from 0.
    pub fn span(&self, index: u32) -> Option<Range<u32>> {
        let [start, end] = *self.0.get(index as usize..)?.first_chunk()?;
        Some(start..end)
    }
}

impl Heap {
    pub fn script_key(&self, script: Object) -> Option<ScriptKey> {
        let source_length = self.string_length(self.child(script, SOURCE)?)?;
        Some(ScriptKey { id: self.count(script, ID)?, source_length })
    }

    pub fn source_of(&self, script: Object) -> Option<Object> {
        self.child(script, SOURCE)
    }

    pub fn script_file(&self, script: Object) -> Arc<str> {
        file_of(&self.string_at(script, NAME, MAX_NAME_UNITS).unwrap_or_default()).into()
    }

    /// The source with one ASCII byte for each UTF-16 unit, so that V8's positions index it.
    pub fn script_source(&self, script: Object) -> Option<String> {
        let mut source = Vec::new();
        self.visit_pieces(self.child(script, SOURCE)?, MAX_SOURCE_UNITS, |piece, is_wide| {
            let bytes = self.bytes(piece.start, (piece.end - piece.start) as usize)?;
            let narrow = |unit: u16| to_ascii(unit) as u8;
            match is_wide {
                true => source.extend(
                    bytes.as_chunks().0.iter().map(|&pair| narrow(u16::from_le_bytes(pair))),
                ),
                false if bytes.is_ascii() => source.extend(bytes),
                false => source.extend(bytes.into_iter().map(|byte| narrow(byte.into()))),
            }
            Some(())
        })?;
        String::from_utf8(source).ok()
    }
}

/// What stands for a UTF-16 unit in `script_source`. An identifier stays an identifier and white
/// space stays white space, so that the text still parses.
pub fn to_ascii(unit: u16) -> char {
    match unit {
        0..0x80 => char::from(unit as u8),
        0xa0 | 0x2000..=0x200a | 0x2028 | 0x2029 | 0x3000 | 0xfeff => ' ',
        _ => '_',
    }
}

/// A script's name as a path. A URL's query and a data URL's content may be secret.
pub fn file_of(name: &str) -> String {
    if let Some(url) = name.strip_prefix("file://") {
        let path = url.split(['?', '#']).next().unwrap_or_default();
        return percent_encoding::percent_decode_str(path).decode_utf8_lossy().into_owned();
    }
    match name {
        "" => "(eval)".to_owned(),
        _ if name.starts_with("data:") => "(data URL)".to_owned(),
        _ => match name.split_once("://") {
            Some((scheme, rest)) => {
                let location = rest.split(['?', '#']).next().unwrap_or_default();
                format!("{scheme}://{}", location.rsplit('@').next().unwrap_or_default())
            }
            None => name.to_owned(),
        },
    }
}

/// Whose code a file is, judged by its path alone.
pub fn origin_of(file: &str) -> Origin {
    match file {
        _ if file.starts_with("node:") => Origin::Node,
        _ if file.contains("/node_modules/") || file == "(eval)" => Origin::Library,
        _ => Origin::App,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_lines_however_they_end() {
        let lines = Lines::of("a\r\nb\nc\rd");
        assert_eq!([0, 2, 3, 5, 7].map(|position| lines.line_at(position)), [1, 1, 2, 3, 4]);
    }

    #[test]
    fn urls_become_paths_without_their_secrets() {
        assert_eq!(file_of("file:///srv/my%20app/a.mjs?key=s3"), "/srv/my app/a.mjs");
        assert_eq!(file_of("https://me:s3@example.com/a.mjs?key=s3"), "https://example.com/a.mjs");
        assert_eq!(file_of("data:text/javascript,s3"), "(data URL)");
    }
}
