//! The value that is searched for, in each encoding that the target may keep it in.

use crate::v8::{Class, Heap, Object, scan};
use memchr::memmem::Finder;
use std::ops::Range;

/// Long strings and buffers are read this much at a time, which bounds the tracer's memory.
const CHUNK_BYTES: u64 = 1 << 20;
const HIDDEN: &str = "[the value]";

/// The value that `skillspy find` searches for. It has no `Debug`, so that nothing prints it.
pub struct Needle {
    text: String,
    units: u64,
    utf8: Finder<'static>,
    utf16: Finder<'static>,
    /// `None` if a one-byte string cannot hold it.
    latin1: Option<Finder<'static>>,
}

/// How an object contains the value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hit {
    pub is_buffer: bool,
    /// It is all of the string or the buffer.
    pub is_whole: bool,
    /// A bit for each of the search's values that it has.
    pub needles: u8,
}

impl Needle {
    pub fn new(text: String) -> Self {
        let finder = |bytes: &[u8]| Finder::new(bytes).into_owned();
        let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let narrow: Option<Vec<u8>> =
            text.chars().map(|letter| u8::try_from(letter).ok()).collect();
        Self {
            units: wide.len() as u64 / 2,
            utf8: finder(text.as_bytes()),
            utf16: finder(&wide),
            latin1: narrow.as_deref().map(finder),
            text,
        }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    pub fn is_in(&self, text: &str) -> bool {
        text.contains(&self.text)
    }

    pub fn is(&self, text: &str) -> bool {
        text == self.text
    }

    /// Redacts the value in a name or a path.
    pub fn hidden_in(&self, text: &str) -> String {
        text.replace(&self.text, if HIDDEN.contains(&self.text) { "…" } else { HIDDEN })
    }

    /// Searches one string or buffer. The outer `None` means that it could not be read. For a hit
    /// in a string, the addresses of its characters are added to `pieces`.
    pub(super) fn look_in(
        &self,
        heap: &Heap,
        object: Object,
        budget: &mut u64,
        pieces: &mut Vec<Range<u64>>,
    ) -> Option<Option<Hit>> {
        match heap.class(object) {
            Class::String => {
                let (length, known) = (heap.string_length(object)?, pieces.len());
                if length < self.units {
                    return Some(None);
                }
                *budget = budget.checked_sub(length)?;
                let found = self.is_in_string(heap, object, length, pieces);
                if found != Some(true) {
                    pieces.truncate(known);
                }
                let is_whole = length == self.units;
                Some(found?.then_some(Hit { is_buffer: false, is_whole, needles: 1 }))
            }
            Class::View | Class::ArrayBuffer => {
                let contents = heap.contents(object)?;
                let length = contents.end - contents.start;
                *budget = budget.checked_sub(length)?;
                let mut found = None;
                let finders = [&self.utf8, &self.utf16]
                    .into_iter()
                    .chain(self.latin1.as_ref().filter(|_| !self.text.is_ascii()));
                self.visit_chunks(heap, contents, |_, chunk| {
                    found = found.or(finders.clone().find(|finder| finder.find(chunk).is_some()));
                    found.is_none()
                })?;
                Some(found.map(|finder| Hit {
                    is_buffer: true,
                    is_whole: length == finder.needle().len() as u64,
                    needles: 1,
                }))
            }
            _ => Some(None),
        }
    }

    fn is_in_string(
        &self,
        heap: &Heap,
        string: Object,
        length: u64,
        pieces: &mut Vec<Range<u64>>,
    ) -> Option<bool> {
        // The end of what came before, in UTF-16, since the value may span pieces.
        let (mut window, mut is_found) = (Vec::new(), false);
        heap.visit_pieces(string, usize::MAX, |piece, is_wide| {
            pieces.extend((piece.end - piece.start >= self.units).then(|| piece.clone()));
            if !is_wide && piece.end - piece.start == length {
                return self.visit_chunks(heap, piece, |_, chunk| {
                    is_found =
                        self.latin1.as_ref().is_some_and(|finder| finder.find(chunk).is_some());
                    !is_found
                });
            }
            for start in piece
                .clone()
                .step_by(CHUNK_BYTES as usize)
                .take_while(|_| !is_found)
                .collect::<Vec<_>>()
            {
                let bytes = heap.bytes(start, CHUNK_BYTES.min(piece.end - start) as usize)?;
                window.drain(..window.len().saturating_sub(self.utf16.needle().len()));
                match is_wide {
                    true => window.extend(bytes),
                    false => window.extend(bytes.into_iter().flat_map(|byte| [byte, 0])),
                }
                is_found |= self.utf16.find_iter(&window).any(|at| at % 2 == 0);
            }
            Some(())
        })?;
        Some(is_found)
    }

    /// Reads a range in chunks that overlap by the longest form of the value, until `visit` returns
    /// false.
    fn visit_chunks(
        &self,
        heap: &Heap,
        range: Range<u64>,
        mut visit: impl FnMut(u64, &[u8]) -> bool,
    ) -> Option<()> {
        let overlap = self.utf8.needle().len().max(self.utf16.needle().len()) as u64;
        for start in range.clone().step_by(CHUNK_BYTES as usize) {
            if !visit(
                start,
                &heap.bytes(start, (CHUNK_BYTES + overlap).min(range.end - start) as usize)?,
            ) {
                break;
            }
        }
        Some(())
    }

    /// How often it is in the heap's pages, outside these ranges.
    pub(super) fn copies_outside(&self, heap: &Heap, mut held: Vec<Range<u64>>) -> u64 {
        held.sort_by_key(|piece| piece.start);
        let mut end = 0;
        held.iter_mut()
            .for_each(|piece| (end, piece.end) = (end.max(piece.end), end.max(piece.end)));
        let is_held = |address: u64| {
            held[..held.partition_point(|piece| piece.start <= address)]
                .last()
                .is_some_and(|piece| piece.contains(&address))
        };
        let mut copies = 0;
        for region in scan::regions(heap) {
            self.visit_chunks(heap, region, |start, chunk| {
                let offsets = self
                    .latin1
                    .iter()
                    .chain([&self.utf16])
                    .flat_map(|finder| finder.find_iter(chunk));
                copies += offsets
                    .filter(|&at| (at as u64) < CHUNK_BYTES && !is_held(start + at as u64))
                    .count() as u64;
                true
            });
        }
        copies
    }
}
