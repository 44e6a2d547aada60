//! Names JavaScript frames: function, file and line, in every tier and through inlining.

use super::{
    Heap, Object,
    code::Site,
    heap::as_smi,
    scripts::{Lines, ScriptKey},
};
use crate::event::Frame;
use hashlink::LruCache;
use std::sync::Arc;

const MAX_SCRIPTS: usize = 4096;

/// Where a frame's function has come to.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Progress {
    /// An address in generated code.
    Compiled(u64),
    /// The frame's bytecode offset, a small integer.
    Interpreted(u64),
}

pub struct FrameReader {
    heap: Heap,
    scripts: LruCache<ScriptKey, (Arc<str>, Option<Lines>)>,
}

impl FrameReader {
    pub fn new(heap: Heap) -> Self {
        Self { heap, scripts: LruCache::new(MAX_SCRIPTS) }
    }

    /// Innermost first. Empty for a built-in function, and `None` if `shared` is no function.
    pub fn read(
        &mut self,
        shared: u64,
        bytecode_array: u64,
        progress: Progress,
    ) -> Option<Vec<Frame>> {
        let heap = &self.heap;
        heap.refresh();
        let of_type = |value, wanted| {
            heap.object(value).filter(|found: &Object| found.instance_type == wanted)
        };
        let shared = of_type(shared, heap.layout.types.shared)?;
        let bytecodes = of_type(bytecode_array, heap.layout.types.bytecode_array);
        let sites = match progress {
            Progress::Compiled(pc) => heap.compiled_sites(pc, shared, bytecodes),
            Progress::Interpreted(offset) => {
                let offset = as_smi(offset).and_then(|offset| u64::try_from(offset).ok());
                let position = bytecodes
                    .zip(offset)
                    .and_then(|(array, at)| heap.interpreted_position(array, at));
                Some(vec![(shared, position)])
            }
        };
        let sites = sites.unwrap_or_else(|| vec![(shared, None)]);
        Some(sites.into_iter().filter_map(|site| self.describe(site)).collect())
    }

    fn describe(&mut self, (shared, position): Site) -> Option<Frame> {
        let heap = &self.heap;
        let script = heap.script_of(shared)?;
        let key = heap.script_key(script)?;
        if !self.scripts.contains_key(&key) {
            let lines = heap.script_source(script).map(|source| Lines::of(&source));
            self.scripts.insert(key, (heap.script_file(script), lines));
        }
        let (file, lines) = self.scripts.get(&key)?;
        let position = position.or_else(|| heap.function_start(shared));
        Some(Frame {
            function: heap.function_name(shared).as_deref().unwrap_or(Frame::ANONYMOUS).into(),
            file: file.clone(),
            line: lines.as_ref().zip(position).map(|(lines, position)| lines.line_at(position)),
            native: false,
        })
    }
}
