//! All that depends on the processor: reading its machine code, and the instructions that are timed.

mod x86_64;

pub use x86_64::{
    code::{Code, LONGEST_INSTRUCTION, Needs, ends_with_store},
    interpreter,
    trap_sites::{emulated, stepped},
};
