//! All that depends on the processor: its registers, and V8's use of them and of the stack.

#[cfg_attr(bpf_target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(bpf_target_arch = "x86_64", path = "x86_64.rs")]
mod processor;

pub use processor::Registers;

const WORD_BYTES: u64 = 8;

/// How far below the frame pointer `FrameWords` start.
pub const FRAME_BYTES_BELOW_POINTER: u64 = 5 * WORD_BYTES;
pub const FRAME_WORDS: usize = 7;

/// Where a walk of the stack starts.
#[derive(Clone, Copy)]
pub struct StackTop {
    pub pc: u64,
    pub fp: u64,
    /// It is valid only if the innermost function has no frame of its own.
    pub return_address: u64,
}

/// The fixed part of an interpreted frame, from V8's `src/execution/frame-constants.h`. It is the same
/// on both processors. Compiled JavaScript has all but the bytecode, and native code only the last two.
pub struct FrameWords {
    pub bytecode_offset: u64,
    pub bytecode_array: u64,
    pub function: u64,
    pub context: u64,
    pub callers_fp: u64,
    pub return_address: u64,
}

impl From<[u64; FRAME_WORDS]> for FrameWords {
    #[inline(always)]
    fn from(words: [u64; FRAME_WORDS]) -> Self {
        let [
            bytecode_offset,
            bytecode_array,
            _argument_count,
            function,
            context,
            callers_fp,
            return_address,
        ] = words;
        let return_address = processor::without_signature(return_address);
        Self { bytecode_offset, bytecode_array, function, context, callers_fp, return_address }
    }
}
