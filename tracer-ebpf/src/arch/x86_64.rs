//! x86-64, with the System V calling convention.
//!
//! V8 assigns its registers in `src/codegen/x64/register-x64.h`. Userspace places each probe where the
//! registers that are read here still hold their values: see `Needs` in the `live` crate.

use super::{StackTop, WORD_BYTES};
use crate::{bpf::load, target};
use aya_ebpf::bindings::pt_regs;

/// In `eflags`.
const ZERO_FLAG: u64 = 1 << 6;

/// This processor does not sign return addresses.
#[inline(always)]
pub fn without_signature(return_address: u64) -> u64 {
    return_address
}

/// The target's registers at a hit. The context of a uprobe or a perf event starts with them.
#[repr(transparent)]
pub struct Registers(pt_regs);

impl Registers {
    #[inline(always)]
    pub fn sp(&self) -> u64 {
        load(&self.0.rsp)
    }

    #[inline(always)]
    pub fn top(&self) -> StackTop {
        let return_address = target::word(self.sp());
        StackTop { pc: load(&self.0.rip), fp: load(&self.0.rbp), return_address }
    }

    /// In a builtin that JavaScript calls, as it was at the builtin's entry.
    #[inline(always)]
    pub fn top_at_js_entry(&self) -> StackTop {
        self.top()
    }

    /// At a watchpoint on `word`: the top just after the instruction, and what the word then holds.
    #[inline(always)]
    pub fn after_access(&self, word: u64) -> (StackTop, u64) {
        (self.top(), target::word(word))
    }

    /// An integer argument of a C or C++ function. `this` is number 0.
    #[inline(always)]
    pub fn arg<const N: usize>(&self) -> u64 {
        const { assert!(N < 5) };
        load(match N {
            0 => &self.0.rdi,
            1 => &self.0.rsi,
            2 => &self.0.rdx,
            3 => &self.0.rcx,
            _ => &self.0.r8,
        })
    }

    /// The first `N` arguments of a JavaScript call, in one read. The receiver is the first.
    #[inline(always)]
    pub fn js_args<const N: usize>(&self) -> [u64; N] {
        target::words(load(&self.0.rsp) + WORD_BYTES)
    }

    /// An argument of a builtin that only V8's own code calls.
    #[inline(always)]
    pub fn stub_arg<const N: usize>(&self) -> u64 {
        const { assert!(N < 2) };
        load(if N == 0 { &self.0.rax } else { &self.0.rbx })
    }

    /// `kContextRegister`. In a builtin that JavaScript calls, it holds the native context.
    #[inline(always)]
    pub fn js_context(&self) -> u64 {
        load(&self.0.rsi)
    }

    /// `kInterpreterBytecodeArrayRegister`.
    #[inline(always)]
    pub fn bytecode_array(&self) -> u64 {
        load(&self.0.r12)
    }

    /// `kInterpreterBytecodeOffsetRegister`.
    #[inline(always)]
    pub fn bytecode_offset(&self) -> u64 {
        load(&self.0.r9)
    }

    /// At `point::MICROTASK`, the queue that the task was taken from.
    #[inline(always)]
    pub fn microtask_queue(&self) -> u64 {
        load(&self.0.rax)
    }

    /// At `point::PERFORM_THEN`, where the status has just been tested.
    #[inline(always)]
    pub fn is_promise_pending(&self) -> bool {
        load(&self.0.eflags) & ZERO_FLAG != 0
    }

    /// One of the registers that V8 allocates, by its number in machine code.
    #[inline(always)]
    pub fn numbered(&self, number: u64) -> u64 {
        match number {
            1 => load(&self.0.rcx),
            2 => load(&self.0.rdx),
            3 => load(&self.0.rbx),
            6 => load(&self.0.rsi),
            7 => load(&self.0.rdi),
            8 => load(&self.0.r8),
            9 => load(&self.0.r9),
            11 => load(&self.0.r11),
            12 => load(&self.0.r12),
            14 => load(&self.0.r14),
            15 => load(&self.0.r15),
            _ => 0,
        }
    }
}
