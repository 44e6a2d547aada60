//! Names the frames of raw stacks, and numbers frames and stacks so that each is recorded once.

use crate::target::symbolizer::{Location, Symbolizer};
use rustc_hash::FxHashMap;
use skillspy_abi::{self as abi, ADDRESS_BITS};
use skillspy_event::{Event, Frame};
use skillspy_heap::frames::{FrameReader, Progress};
use std::sync::Arc;

/// A full cache is emptied, which costs only the time to look its entries up again.
const MAX_CACHED: usize = 1 << 16;
/// Past these, frames and stacks are recorded again under new numbers.
const MAX_NUMBERED: usize = 1 << 16;
/// Evidence is near the top of a stack, so only this many frames have their source line recorded.
const QUOTED_FRAMES: usize = 4;
const BUILTIN: &str = "Builtins_";
const COLLECTOR: [&str; 5] = ["::Heap::", "Marking", "MarkCompact", "Scaveng", "Sweeper"];
/// The builtins by which V8 enters and leaves JavaScript, which would only add height to a flamegraph.
const GLUE: [&str; 7] = [
    "JSEntry",
    "JSRunMicrotasksEntry",
    "CEntry",
    "CallApiCallback",
    "JSConstructStub",
    "InterpreterPushArgs",
    "BaselineOutOfLine",
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// At the entry of a function that has no frame yet: `Math.random`, or another.
    DrawerScripts,
    CallerScripts,
    Scripts,
    WithNative,
}

/// What a frame is named for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Use {
    Profile,
    Evidence,
    Draw,
}

#[derive(Clone)]
enum Code {
    Generated,
    Interpreter,
    Hidden,
    Native(Frame),
}

/// A frame's number, and whether it is native.
type Numbered = (u32, bool);

pub struct Stacks {
    symbolizer: Symbolizer,
    reader: FrameReader,
    code: FxHashMap<u64, Code>,
    /// The keys hold heap addresses, which a full collection may change.
    resolved: FxHashMap<(u64, Progress, Use), Vec<Numbered>>,
    /// The number of each stack in the kernel side's table of known stacks, at the same index.
    draws: Vec<u32>,
    frames: Numbering<Frame>,
    stacks: Numbering<Vec<u32>>,
    /// Files and lines near the top of stacks that may become evidence.
    pub lines: Vec<skillspy_event::Location>,
    /// Without the probes on collections, nothing says when an address holds another object.
    sees_collections: bool,
}

struct Numbering<T> {
    known: FxHashMap<T, u32>,
    next: u32,
}

impl<T: std::hash::Hash + Eq + Clone> Numbering<T> {
    fn new() -> Self {
        Self { known: FxHashMap::default(), next: 0 }
    }

    fn number(&mut self, item: &T, announce: impl FnOnce(u32, T)) -> u32 {
        if let Some(&id) = self.known.get(item) {
            return id;
        }
        if self.known.len() == MAX_NUMBERED {
            self.known.clear();
        }
        let id = self.next;
        self.next = id.wrapping_add(1);
        self.known.insert(item.clone(), id);
        announce(id, item.clone());
        id
    }
}

fn native(function: &str, file: &str) -> Frame {
    Frame {
        function: function.into(),
        file: Arc::from(file),
        line: None,
        column: None,
        native: true,
    }
}

impl Stacks {
    pub fn new(symbolizer: Symbolizer, reader: FrameReader, sees_collections: bool) -> Self {
        let (code, resolved) = Default::default();
        Self {
            symbolizer,
            reader,
            code,
            resolved,
            draws: vec![u32::MAX; abi::KNOWN_STACKS],
            frames: Numbering::new(),
            stacks: Numbering::new(),
            lines: Vec::new(),
            sees_collections,
        }
    }

    /// Whether this is the garbage collector, which reads and rewrites every word.
    pub fn is_collecting(&mut self, raw: &[abi::Frame]) -> bool {
        let native = raw.iter().map_while(|frame| match self.code_at(frame.pc) {
            Code::Native(frame) if !frame.function.starts_with(BUILTIN) => Some(frame.function),
            _ => None,
        });
        native.into_iter().any(|function| COLLECTOR.iter().any(|part| function.contains(part)))
    }

    pub fn on_full_gc(&mut self) {
        self.resolved.clear();
    }

    pub fn number_draw(
        &mut self,
        stack: &abi::Stack,
        raw: &[abi::Frame],
        events: &mut Vec<Event>,
    ) -> u32 {
        let index = stack.id as usize % abi::KNOWN_STACKS;
        if !raw.is_empty() {
            self.draws[index] = self.number(stack, raw, Detail::DrawerScripts, events);
        }
        self.draws[index]
    }

    /// `None` for a thread that runs no JavaScript.
    pub fn number_in_worker(
        &mut self,
        stack: &abi::Stack,
        raw: &[abi::Frame],
        events: &mut Vec<Event>,
    ) -> Option<u32> {
        raw.iter().any(|frame| frame.shared != 0).then_some(())?;
        let found = self.name(stack, raw, Detail::WithNative, events);
        found.iter().any(|&(_, is_native)| !is_native).then(|| self.number_stack(&found, events))
    }

    pub fn number(
        &mut self,
        stack: &abi::Stack,
        raw: &[abi::Frame],
        detail: Detail,
        events: &mut Vec<Event>,
    ) -> u32 {
        let found = self.name(stack, raw, detail, events);
        self.number_stack(&found, events)
    }

    /// Innermost first.
    fn name(
        &mut self,
        stack: &abi::Stack,
        raw: &[abi::Frame],
        detail: Detail,
        events: &mut Vec<Event>,
    ) -> Vec<Numbered> {
        self.reader.refresh();
        let mut found: Vec<Numbered> = Vec::with_capacity(raw.len());
        for (depth, frame) in raw.iter().enumerate() {
            let is_top = depth == 0;
            let pc = if is_top && matches!(detail, Detail::DrawerScripts | Detail::CallerScripts) {
                stack.return_address
            } else {
                frame.pc
            };
            let code = self.code_at(pc);
            if let (Code::Native(name), Detail::WithNative) = (&code, detail) {
                found.push(self.number_frame(name, events));
            }
            let saved = Progress::Interpreted(frame.bytecode_offset);
            let progress = match code {
                Code::Generated => Progress::Compiled(pc),
                // A bytecode handler keeps the offset in a register.
                Code::Interpreter
                    if is_top && pc == frame.pc && stack.bytecode_array == frame.bytecode_array =>
                {
                    Progress::Interpreted(stack.bytecode_offset << 32)
                }
                Code::Interpreter => saved,
                // A builtin without a frame of its own runs in its caller's.
                _ if is_top && matches!(self.code_at(stack.return_address), Code::Generated) => {
                    Progress::Compiled(stack.return_address)
                }
                _ if is_top => saved,
                _ => continue,
            };
            let before = found.len();
            let purpose = match detail {
                Detail::DrawerScripts if is_top => Use::Draw,
                _ if detail == Detail::WithNative || before >= QUOTED_FRAMES => Use::Profile,
                _ => Use::Evidence,
            };
            self.add_script_frames(frame, progress, purpose, &mut found, events);
            if found.len() == before
                && is_top
                && matches!(code, Code::Generated)
                && detail == Detail::WithNative
            {
                found.push(self.number_frame(&native("(generated code)", ""), events));
            }
        }
        // The native frames from `main` to the first JavaScript are the same in every stack.
        if let Some(outermost) = found.iter().rposition(|&(_, is_native)| !is_native) {
            found.truncate(outermost + 1);
        }
        found
    }

    fn number_stack(&mut self, found: &[Numbered], events: &mut Vec<Event>) -> u32 {
        let frames = found.iter().rev().map(|&(id, _)| id).collect();
        self.stacks.number(&frames, |id, frames| events.push(Event::Stack { id, frames }))
    }

    fn add_script_frames(
        &mut self,
        frame: &abi::Frame,
        progress: Progress,
        purpose: Use,
        found: &mut Vec<Numbered>,
        events: &mut Vec<Event>,
    ) {
        if frame.shared == 0 {
            return;
        }
        if let Some(known) = self.resolved.get(&(frame.shared, progress, purpose)) {
            return found.extend(known);
        }
        let Some(frames) =
            self.reader.read(frame.shared, frame.bytecode_array, progress, purpose == Use::Draw)
        else {
            return;
        };
        let quoted = frames.iter().filter(|_| purpose != Use::Profile);
        self.lines.extend(quoted.map(Frame::location));
        let numbered: Vec<Numbered> =
            frames.iter().map(|frame| self.number_frame(frame, events)).collect();
        found.extend(&numbered);
        if self.resolved.len() == MAX_CACHED {
            self.resolved.clear();
        }
        if self.sees_collections {
            self.resolved.insert((frame.shared, progress, purpose), numbered);
        }
    }

    fn number_frame(&mut self, frame: &Frame, events: &mut Vec<Event>) -> Numbered {
        (
            self.frames.number(frame, |id, frame| events.push(Event::Frame { id, frame })),
            frame.native,
        )
    }

    fn code_at(&mut self, pc: u64) -> Code {
        if let Some(known) = self.code.get(&pc) {
            return known.clone();
        }
        let code = match self.symbolizer.locate(pc) {
            // V8 maps pages for code as it needs them, sooner than the mappings are read again.
            Location::Generated | Location::Unmapped
                if pc >> ADDRESS_BITS == 0 && pc & 0xffff_ffff != 0 =>
            {
                return Code::Generated;
            }
            Location::Generated | Location::Unmapped => return Code::Hidden,
            Location::File { function: None, file } => {
                Code::Native(native(&format!("[{file}]"), &file))
            }
            Location::File { function: Some(function), file } => match function
                .strip_prefix(BUILTIN)
            {
                Some(name) if name.starts_with("InterpreterEnt") || name.ends_with("Handler") => {
                    Code::Interpreter
                }
                Some(name) if GLUE.iter().any(|glue| name.starts_with(glue)) => Code::Hidden,
                _ => Code::Native(native(&function, &file)),
            },
        };
        if self.code.len() == MAX_CACHED {
            self.code.clear();
        }
        self.code.insert(pc, code.clone());
        code
    }
}
