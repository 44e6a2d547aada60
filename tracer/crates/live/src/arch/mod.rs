//! All that depends on the processor: reading its machine code, the instructions that are timed, and
//! the kernel side's object. A tracer traces only targets for its own processor.

// Reading arm64's code needs no such processor, so its tests run on any.
#[cfg(any(test, target_arch = "aarch64"))]
#[cfg_attr(not(target_arch = "aarch64"), allow(dead_code, reason = "only its tests are run"))]
mod aarch64;
mod interpreter;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64 as host;
#[cfg(target_arch = "x86_64")]
use x86_64 as host;

pub use host::{
    BREAKPOINT_BYTES, ELF_MACHINE, NAME, OBJECT, OBJECT_WITHOUT_LOOP_HELPER,
    code::{Code, LONGEST_INSTRUCTION, STUB_BYTES, ends_with_store},
    trap_sites::{emulated, stepped},
};
pub use interpreter::Answer;

pub type Interpreter<'a> = interpreter::Interpreter<'a, host::processor::State>;

/// What a probe reads, which must still be there at the instruction that it is set on.
#[derive(Clone, Copy)]
pub enum Needs {
    Nothing,
    /// The first argument of a C++ method.
    This,
    /// The arguments of the C calling convention.
    Arguments,
    /// The arguments of a JavaScript call, its caller's frame, and V8's context.
    CallerFrame,
    /// A stub's first two arguments, and its caller's frame.
    StubCall,
}
