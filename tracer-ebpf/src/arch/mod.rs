//! All that depends on the processor: its registers, and V8's use of them and of the stack.

mod x86_64;

pub use x86_64::{FRAME_BYTES_BELOW_POINTER, FRAME_WORDS, FrameWords, Registers};
