//! `process.env`, which is not on V8's heap but in libc's `environ`.

use super::{
    Word,
    entries::{Entry, Reader, Reading, nonzero_hash},
};
use crate::v8::{Heap, Key};
use skillspy_event::{Location, facts::PlaceRef};
use skillspy_observation::Summary;

const MAX_VARIABLES: u64 = 1024;
const MAX_VARIABLE_BYTES: usize = 4096;
/// Reads go in steps that never cross a page, after which there may be nothing to read.
const STEP_BYTES: u64 = 128;

fn c_string(heap: &Heap, mut address: u64, limit: usize) -> Option<String> {
    let mut bytes = Vec::new();
    while bytes.len() < limit {
        let step = heap.bytes(address, (STEP_BYTES - address % STEP_BYTES) as usize)?;
        let end = memchr::memchr(0, &step);
        bytes.extend_from_slice(&step[..end.unwrap_or(step.len())]);
        if end.is_some() {
            break;
        }
        address = address.wrapping_add(step.len() as u64);
    }
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Each variable, as `NAME=value`.
pub fn variables(heap: &Heap, environ: u64, limit: usize) -> Option<impl Iterator<Item = String>> {
    let array = heap.word(environ)?;
    let pointers = (0..MAX_VARIABLES).map_while(move |index| {
        heap.word(array.wrapping_add(8 * index)).filter(|&pointer| pointer != 0)
    });
    Some(pointers.filter_map(move |pointer| c_string(heap, pointer, limit)))
}

impl Reader<'_> {
    pub fn environment(&mut self, environ: u64) -> Option<Reading> {
        let (heap, sources) = (&self.state.heap, &self.state.sources);
        let entries = variables(heap, environ, MAX_VARIABLE_BYTES)?.filter_map(|variable| {
            let (name, value) = variable.split_once('=')?;
            let path = format!("process.env{}", sources.label(&Key::Name(name.into())));
            let place = self.place_at(nonzero_hash(&path), true, Word::OfCollection, || {
                let assigned = sources.of_app().find_map(|(source, outline)| {
                    Some(source.script_info.locate(outline.assignment(&path)?))
                });
                PlaceRef::new(&path, assigned.unwrap_or(Location::of_file("process.env".into())))
            })?;
            let content =
                Summary { text: value.into(), hash: nonzero_hash(&value), ..Summary::default() };
            Some(Entry { place, field: nonzero_hash(&name), key: String::new(), content })
        });
        Some(Reading::of_slots(entries.collect()))
    }
}
