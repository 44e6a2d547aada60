//! Names JavaScript frames: function, file and line, in every tier and through inlining.

use crate::{
    source::{ScriptCache, ScriptInfo},
    v8::{FunctionPosition, Heap, Object, as_smi, scripts::ScriptKey},
};
use hashlink::LruCache;
use skillspy_event::{Frame, Location};
use std::sync::Arc;

/// Beyond this, the scripts that were used least recently are read again when needed.
const MAX_SCRIPTS: usize = 4096;

/// How far a frame's function has run.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Progress {
    /// An address in generated code.
    Compiled(u64),
    /// The frame's bytecode offset, a small integer.
    Interpreted(u64),
}

struct CachedScript {
    script_info: Arc<ScriptInfo>,
    /// The offsets at which its source has the text `Math.random`.
    draws: Vec<u32>,
}

/// Turns the frames that the kernel side captured into functions, files and lines.
pub struct FrameReader {
    heap: Heap,
    script_cache: Arc<ScriptCache>,
    scripts: LruCache<ScriptKey, CachedScript>,
}

impl FrameReader {
    pub fn new(heap: Heap, script_cache: Arc<ScriptCache>) -> Self {
        Self { heap, script_cache, scripts: LruCache::new(MAX_SCRIPTS) }
    }

    /// Forgets what was read, since objects move. Call it before each stack.
    pub fn refresh(&self) {
        self.heap.refresh();
    }

    /// The functions that one physical frame stands for, innermost first. Empty for a built-in
    /// function, and `None` if `shared` is no function. `is_drawing` says that it is calling
    /// `Math.random`.
    pub fn read(
        &mut self,
        shared: u64,
        bytecode_array: u64,
        progress: Progress,
        is_drawing: bool,
    ) -> Option<Vec<Frame>> {
        let heap = &self.heap;
        let of_type = |value, wanted| {
            heap.object(value).filter(|found: &Object| found.instance_type == wanted)
        };
        let shared = of_type(shared, heap.layout.types.shared)?;
        let bytecodes = of_type(bytecode_array, heap.layout.types.bytecode_array);
        let calls = match progress {
            Progress::Compiled(pc) => heap.compiled_positions(pc, shared, bytecodes),
            Progress::Interpreted(offset) => {
                let offset = as_smi(offset).and_then(|offset| u64::try_from(offset).ok());
                let position = bytecodes
                    .zip(offset)
                    .and_then(|(array, at)| heap.interpreted_position(array, at));
                Some(vec![(shared, position)])
            }
        };
        let calls = match (calls, progress) {
            (None, Progress::Compiled(pc)) if is_drawing => self.sole_draw(pc, shared),
            (calls, _) => calls,
        };
        let calls = calls.unwrap_or_else(|| vec![(shared, None)]);
        Some(calls.into_iter().filter_map(|call| self.describe(call)).collect())
    }

    /// Maglev keeps no positions in some V8s. If only one `Math.random` is in all the functions that
    /// the code was made from, that is the one being called.
    fn sole_draw(&mut self, pc: u64, shared: Object) -> Option<Vec<FunctionPosition>> {
        let mut draws: Vec<(u32, usize, Object)> = Vec::new();
        for function in self.heap.functions_in(pc)?.into_iter().chain([shared]) {
            let Some(range) = self.heap.function_range(function) else { continue };
            let positions = self.script(function).into_iter().flat_map(|script| &script.draws);
            draws.extend(
                positions.filter(|at| range.contains(at)).map(|&at| (at, range.len(), function)),
            );
        }
        let &(position, _, innermost) = draws.iter().min_by_key(|(_, length, _)| *length)?;
        let outer = (innermost != shared).then_some((shared, None));
        draws
            .iter()
            .all(|draw| draw.0 == position)
            .then(|| [(innermost, Some(position))].into_iter().chain(outer).collect())
    }

    fn script(&mut self, shared: Object) -> Option<&CachedScript> {
        let heap = &self.heap;
        let script = heap.script_of(shared)?;
        let key = heap.script_key(script)?;
        if !self.scripts.contains_key(&key) {
            let source = heap.script_source(script)?;
            let draws = source.match_indices("Math.random").map(|(at, _)| at as u32).collect();
            let script_info = self.script_cache.script_info(key, heap.script_file(script), &source);
            self.scripts.insert(key, CachedScript { script_info, draws });
        }
        self.scripts.get(&key)
    }

    fn describe(&mut self, (shared, position): FunctionPosition) -> Option<Frame> {
        let (range, name) = (self.heap.function_range(shared), self.heap.function_name(shared));
        let script_info = &self.script(shared)?.script_info;
        let original = script_info
            .mapped
            .as_ref()
            .zip(range.as_ref())
            .and_then(|(mapped, range)| mapped.outline.function_name(range.end));
        let function = original.or(name.as_deref()).unwrap_or(Frame::ANONYMOUS).into();
        let Location { file, line, column } = match position.or(range.map(|range| range.start)) {
            Some(position) => script_info.locate(position),
            None => Location::of_file(script_info.file.clone()),
        };
        Some(Frame { function, file, line, column, native: false })
    }
}
