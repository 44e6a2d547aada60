//! arm64, with the AAPCS64 calling convention.
//!
//! V8 assigns its registers in `src/codegen/arm64/register-arm64.h`. Userspace places each probe where the
//! registers that are read here still hold their values: see `Needs` in the `live` crate. A builtin that
//! JavaScript calls is probed at its first branch, and has built its frame by then.

use super::{StackTop, WORD_BYTES};
use crate::{
    bpf::load,
    target::{self, build},
};
use skillspy_abi::ADDRESS_BITS;

const INSTRUCTION_BYTES: u64 = 4;
/// As a base address, this number means the stack pointer. Anywhere else it means zero.
const REGISTER_31: u64 = 31;
/// Each is a mask and the bits under it, for a store of whole general registers.
const STORE_ONE: (u32, u32) = (0xfec0_0000, 0xf800_0000);
const STORE_RELEASE: (u32, u32) = (0xffe0_0000, 0xc880_0000);
const STORE_PAIR: (u32, u32) = (0xfe40_0000, 0xa800_0000);
/// Bits 23 and 24 of a store of a pair, where it adds its offset only after the access.
const POST_INDEXED: u32 = 1;

/// Node's C++ signs its return addresses, in the bits that no address uses.
#[inline(always)]
pub fn without_signature(return_address: u64) -> u64 {
    return_address & ((1 << ADDRESS_BITS) - 1)
}

/// The target's registers at a hit: `user_pt_regs`. The context of a uprobe or a perf event starts with them.
#[repr(C)]
pub struct Registers {
    x: [u64; 31],
    sp: u64,
    pc: u64,
}

impl Registers {
    #[inline(always)]
    pub fn sp(&self) -> u64 {
        load(&self.sp)
    }

    #[inline(always)]
    fn fp(&self) -> u64 {
        load(&self.x[29])
    }

    #[inline(always)]
    pub fn top(&self) -> StackTop {
        let return_address = without_signature(load(&self.x[30]));
        StackTop { pc: load(&self.pc), fp: self.fp(), return_address }
    }

    /// In a builtin that JavaScript calls, as it was at the builtin's entry.
    #[inline(always)]
    pub fn top_at_js_entry(&self) -> StackTop {
        StackTop { fp: target::word(self.fp()), ..self.top() }
    }

    /// At a watchpoint on `word`: the top just after the instruction, and what the word then holds. The
    /// trap comes before the access, so a new value is still in a register.
    #[inline(always)]
    pub fn after_access(&self, word: u64) -> (StackTop, u64) {
        let top = self.top();
        let instruction = target::word(top.pc) as u32;
        let is = |(mask, bits): (u32, u32)| instruction & mask == bits;
        let register_at = |bit: u32| u64::from(instruction >> bit) & REGISTER_31;
        let value = if is(STORE_PAIR) {
            let words = i64::from((instruction << 10) as i32 >> 25);
            let offset = if instruction >> 23 & 3 == POST_INDEXED { 0 } else { words as u64 };
            let first = self.any_register(register_at(5)).wrapping_add(offset.wrapping_mul(8));
            self.any_register(register_at(if first == word { 0 } else { 10 }))
        } else if is(STORE_ONE) || is(STORE_RELEASE) {
            self.any_register(register_at(0))
        } else {
            target::word(word)
        };
        (StackTop { pc: top.pc + INSTRUCTION_BYTES, ..top }, value)
    }

    /// An integer argument of a C or C++ function. `this` is number 0.
    #[inline(always)]
    pub fn arg<const N: usize>(&self) -> u64 {
        const { assert!(N < 5) };
        load(&self.x[N])
    }

    /// The first `N` arguments of a JavaScript call, in one read. The receiver is the first.
    #[inline(always)]
    pub fn js_args<const N: usize>(&self) -> [u64; N] {
        target::words(self.fp() + 2 * WORD_BYTES)
    }

    /// An argument of a builtin that only V8's own code calls.
    #[inline(always)]
    pub fn stub_arg<const N: usize>(&self) -> u64 {
        const { assert!(N < 2) };
        load(&self.x[N])
    }

    /// `kContextRegister`. In a builtin that JavaScript calls, it holds the native context.
    #[inline(always)]
    pub fn js_context(&self) -> u64 {
        load(&self.x[27])
    }

    /// `kInterpreterBytecodeArrayRegister`.
    #[inline(always)]
    pub fn bytecode_array(&self) -> u64 {
        load(&self.x[20])
    }

    /// `kInterpreterBytecodeOffsetRegister`.
    #[inline(always)]
    pub fn bytecode_offset(&self) -> u64 {
        load(&self.x[19])
    }

    /// At `point::MICROTASK`, the queue that the task was taken from.
    #[inline(always)]
    pub fn microtask_queue(&self) -> u64 {
        load(&self.x[0])
    }

    /// At `point::PERFORM_THEN`, whose branch tests a register and sets no flags.
    #[inline(always)]
    pub fn is_promise_pending(&self) -> bool {
        self.numbered(build!(status_register)) as u32 == 0
    }

    /// A register by its number in machine code. The verifier refuses a computed offset into the context.
    #[inline(always)]
    pub fn numbered(&self, number: u64) -> u64 {
        macro_rules! one_of {
            ($($number:literal)*) => {
                match number {
                    $($number => load(&self.x[$number]),)*
                    _ => 0,
                }
            };
        }
        one_of!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30)
    }

    /// The same for a number that is not fixed at load time. It is large, and so it is not inlined.
    #[inline(never)]
    fn any_register(&self, number: u64) -> u64 {
        self.numbered(number)
    }
}
