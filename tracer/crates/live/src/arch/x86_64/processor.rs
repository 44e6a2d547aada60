//! What x86-64's instructions do, for the interpreter.

use crate::arch::interpreter::{Interpreter, Processor, THREAD};
use iced_x86::{ConditionCode, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use skillspy_heap::v8::Heap;

const LONGEST_INSTRUCTION: usize = super::code::LONGEST_INSTRUCTION as usize;

#[derive(Clone, Copy, Default)]
pub struct State {
    ip: u64,
    general: [u64; 16],
    vectors: [u128; 16],
    zero: bool,
    sign: bool,
    carry: bool,
    overflow: bool,
}

fn mask(bytes: usize) -> u128 {
    u128::MAX >> (128 - 8 * bytes.clamp(1, 16))
}

fn signed(value: u128, bytes: usize) -> i128 {
    let unused = 128 - 8 * bytes.clamp(1, 16);
    (value << unused) as i128 >> unused
}

fn width(found: &Instruction, operand: u32) -> usize {
    match found.op_kind(operand) {
        OpKind::Register => found.op_register(operand).size(),
        _ => found.memory_size().size(),
    }
}

impl Processor for State {
    type Instruction = Instruction;

    fn at_entry(function: u64, [first, second]: [u64; 2], stack: u64) -> Self {
        let mut state = Self { ip: function, ..Self::default() };
        for (register, value) in
            [(Register::RDI, first), (Register::RSI, second), (Register::RSP, stack)]
        {
            state.general[register.number()] = value;
        }
        state
    }

    fn pc(&mut self) -> &mut u64 {
        &mut self.ip
    }

    fn returned(&mut self) -> &mut u64 {
        &mut self.general[Register::RAX.number()]
    }

    fn decode(memory: &Heap, pc: u64) -> Option<(Instruction, u64)> {
        let bytes = memory.bytes(pc, LONGEST_INSTRUCTION)?;
        let found = Decoder::with_ip(64, &bytes, pc, DecoderOptions::NONE).decode();
        Some((found, found.next_ip()))
    }

    fn callee(machine: &mut Interpreter<Self>, found: &Instruction) -> Option<u64> {
        (found.mnemonic() == Mnemonic::Call).then(|| Some(machine.get(found, 0)? as u64))?
    }

    fn set_return_address(machine: &mut Interpreter<Self>, address: u64) -> Option<()> {
        machine.push(address)
    }

    fn execute(machine: &mut Interpreter<Self>, found: &Instruction) -> Option<()> {
        machine.execute(found)
    }
}

impl Interpreter<'_, State> {
    fn execute(&mut self, found: &Instruction) -> Option<()> {
        use Mnemonic::*;
        match found.mnemonic() {
            Nop | Endbr64 => {}
            Mov | Movzx | Movups | Movaps | Movdqu | Movdqa => {
                self.get(found, 1).and_then(|value| self.set(found, 0, value))?
            }
            Movq => self.get(found, 1).and_then(|value| self.set(found, 0, value & mask(8)))?,
            Movsx | Movsxd => {
                let value = signed(self.get(found, 1)?, width(found, 1));
                self.set(found, 0, value as u128)?
            }
            Cdqe => *self.register(Register::RAX) = *self.register(Register::RAX) as i32 as u64,
            Lea => self.set(found, 0, self.address(found, 1)?.into())?,
            Xchg => {
                let (first, second) = (self.get(found, 0)?, self.get(found, 1)?);
                self.set(found, 0, second).and(self.set(found, 1, first))?
            }
            // An uncontended lock is taken, in the overlay.
            Cmpxchg => {
                let (held, new) = (self.get(found, 0)?, self.get(found, 1)?);
                self.cpu.zero =
                    held == u128::from(*self.register(Register::RAX)) & mask(width(found, 0));
                self.cpu.zero.then(|| self.set(found, 0, new))??
            }
            Push => self.get(found, 0).and_then(|value| self.push(value as u64))?,
            Pop => self.pop().and_then(|value| self.set(found, 0, value.into()))?,
            Leave => {
                *self.register(Register::RSP) = *self.register(Register::RBP);
                *self.register(Register::RBP) = self.pop()?;
            }
            Call => {
                let callee = self.get(found, 0)? as u64;
                self.push(found.next_ip())?;
                self.cpu.ip = callee;
            }
            Ret => self.cpu.ip = self.pop()?,
            Jmp => self.cpu.ip = self.get(found, 0)? as u64,
            _ if found.condition_code() != ConditionCode::None => self.conditional(found)?,
            _ => self.calculate(found)?,
        }
        Some(())
    }

    fn conditional(&mut self, found: &Instruction) -> Option<()> {
        let State { zero, sign, carry, overflow, .. } = self.cpu;
        let holds = match found.condition_code() {
            ConditionCode::e => zero,
            ConditionCode::ne => !zero,
            ConditionCode::b => carry,
            ConditionCode::ae => !carry,
            ConditionCode::be => carry || zero,
            ConditionCode::a => !carry && !zero,
            ConditionCode::s => sign,
            ConditionCode::ns => !sign,
            ConditionCode::l => sign != overflow,
            ConditionCode::ge => sign == overflow,
            ConditionCode::le => zero || sign != overflow,
            ConditionCode::g => !zero && sign == overflow,
            _ => return None,
        };
        match found.op_count() {
            _ if found.is_jcc_short_or_near() => {
                self.cpu.ip = if holds { found.near_branch_target() } else { found.next_ip() };
                Some(())
            }
            1 => self.set(found, 0, holds.into()),
            _ => self.get(found, holds.into()).and_then(|value| self.set(found, 0, value)),
        }
    }

    fn calculate(&mut self, found: &Instruction) -> Option<()> {
        use Mnemonic::*;
        let (bytes, count, mnemonic) = (width(found, 0), found.op_count(), found.mnemonic());
        let left = self.get(found, count.saturating_sub(2))? & mask(bytes);
        let right = if count > 1 { self.get(found, count - 1)? & mask(bytes) } else { 1 };
        let (signed_left, signed_right) = (signed(left, bytes), signed(right, bytes));
        let (shift, borrow) = (right as u32 & 63, u128::from(self.cpu.carry));
        // With room above the operands, so that a carry and an overflow show.
        let (whole, signed_whole) = match mnemonic {
            Pxor | Xorps => return self.set(found, 0, left ^ right),
            Punpcklqdq | Movhps if bytes == 16 => {
                return self.set(found, 0, left & mask(8) | right << 64);
            }
            Not => return self.set(found, 0, !left),
            _ if bytes > 8 => return None,
            Add | Inc => (left + right, Some(signed_left + signed_right)),
            Adc => (left + right + borrow, Some(signed_left + signed_right + borrow as i128)),
            Sub | Cmp | Dec => (left.wrapping_sub(right), Some(signed_left - signed_right)),
            Sbb => (
                left.wrapping_sub(right + borrow),
                Some(signed_left - signed_right - borrow as i128),
            ),
            Neg => (left.wrapping_neg(), Some(-signed_left)),
            Imul if count > 1 => {
                ((signed_left * signed_right) as u128, Some(signed_left * signed_right))
            }
            And | Test => (left & right, None),
            Or => (left | right, None),
            Xor => (left ^ right, None),
            Shl => (left << shift, None),
            Shr => (left >> shift, None),
            Sar => ((signed_left >> shift) as u128, None),
            _ => return None,
        };
        let result = whole & mask(bytes);
        (self.cpu.zero, self.cpu.sign) = (result == 0, signed(result, bytes) < 0);
        self.cpu.overflow = signed_whole.is_some_and(|whole| whole != signed(result, bytes));
        if !matches!(mnemonic, Inc | Dec) {
            self.cpu.carry = whole != result;
        }
        if matches!(mnemonic, Cmp | Test) { Some(()) } else { self.set(found, 0, result) }
    }

    fn register(&mut self, register: Register) -> &mut u64 {
        &mut self.cpu.general[register.full_register().number() % 16]
    }

    fn value_of(&self, register: Register) -> Option<u128> {
        let index = register.full_register().number() % 16;
        match register {
            Register::FS => Some(THREAD.into()),
            Register::AH | Register::BH | Register::CH | Register::DH => {
                Some(u128::from(self.cpu.general[index] >> 8 & 0xff))
            }
            _ if register.is_segment_register() => Some(0),
            _ if register.is_xmm() => Some(self.cpu.vectors[index]),
            _ => register
                .is_gpr()
                .then(|| u128::from(self.cpu.general[index]) & mask(register.size())),
        }
    }

    fn address(&self, found: &Instruction, operand: u32) -> Option<u64> {
        found.virtual_address(operand, 0, |register, _, _| {
            self.value_of(register).map(|value| value as u64)
        })
    }

    fn get(&mut self, found: &Instruction, operand: u32) -> Option<u128> {
        match found.op_kind(operand) {
            OpKind::Register => self.value_of(found.op_register(operand)),
            OpKind::Memory => self.load(self.address(found, operand)?, width(found, operand)),
            OpKind::NearBranch64 => Some(found.near_branch_target().into()),
            _ => found.try_immediate(operand).ok().map(u128::from),
        }
    }

    fn set(&mut self, found: &Instruction, operand: u32, value: u128) -> Option<()> {
        let (register, bytes) = (found.op_register(operand), width(found, operand));
        match register {
            _ if found.op_kind(operand) == OpKind::Memory => {
                self.store(self.address(found, operand)?, bytes, value)
            }
            Register::AH | Register::BH | Register::CH | Register::DH => return None,
            _ if register.is_xmm() => self.cpu.vectors[register.number() % 16] = value,
            _ if register.is_gpr() => {
                let kept =
                    if bytes < 4 { *self.register(register) & !mask(bytes) as u64 } else { 0 };
                *self.register(register) = kept | (value & mask(bytes)) as u64;
            }
            _ => return None,
        }
        Some(())
    }

    fn push(&mut self, value: u64) -> Option<()> {
        let top = self.register(Register::RSP).checked_sub(8)?;
        *self.register(Register::RSP) = top;
        self.store(top, 8, value.into());
        Some(())
    }

    fn pop(&mut self) -> Option<u64> {
        let top = *self.register(Register::RSP);
        *self.register(Register::RSP) = top.checked_add(8)?;
        self.load(top, 8).map(|value| value as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::interpreter::testing::{self, START};
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn first_field(code: &[u8], this: u64) -> Option<u64> {
        testing::first_field::<State>(code, this)
    }

    #[test]
    fn a_loop_in_a_call_is_followed_and_an_endless_one_is_left() {
        // call sum; mov [rsi],rax; ret; sum: xor eax,eax; again: add rax,rdi; dec rdi; jg again; ret
        let code = b"\xe8\x04\0\0\0\x48\x89\x06\xc3\x31\xc0\x48\x01\xf8\x48\xff\xcf\x7f\xf8\xc3";
        assert_eq!([first_field(code, 100), first_field(code, 1 << 40)], [Some(5050), None]);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn a_constant_is_stored_whatever_follows(rest in prop::collection::vec(any::<u8>(), 1..64)) {
            first_field(&rest, START);
            prop_assert_eq!(first_field(&[b"\x48\xc7\x06\x07\0\0\0", &rest[..]].concat(), START), Some(7));
        }
    }
}
