//! Works out what one of the target's getters would return, without running it there.
//!
//! V8 keeps its statistics in dozens of C++ fields that move with each build. Its own code knows
//! where they are. Writes go to a private overlay, and an unknown instruction gives no answer.

use iced_x86::{ConditionCode, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;
use skillspy_heap::v8::Heap;

const MAX_STEPS: usize = 100_000;
const LONGEST_INSTRUCTION: usize = super::code::LONGEST_INSTRUCTION as usize;
/// No process has such addresses. They read as zero until they are written.
const SCRATCH: u64 = 0xdead << 48;
const THREAD: u64 = SCRATCH + (1 << 20);
const STACK: u64 = SCRATCH + (2 << 20);
const RESULT: u64 = SCRATCH + (3 << 20);
/// Stands for the value of a call that was put off, with the call's number above `CALL_SHIFT`.
const PUT_OFF: u64 = 0xca11 << 48;
const CALL_SHIFT: u32 = 40;

pub struct Answer {
    pub value: u64,
    /// The words that the call which gave it has read from the target.
    pub operands: Vec<u64>,
}

#[derive(Clone, Copy, Default)]
struct Processor {
    ip: u64,
    general: [u64; 16],
    vectors: [u128; 16],
    zero: bool,
    sign: bool,
    carry: bool,
    overflow: bool,
}

pub struct Interpreter<'a> {
    memory: &'a Heap,
    cpu: Processor,
    decoded: FxHashMap<u64, Instruction>,
    written: FxHashMap<u64, u8>,
    operands: Vec<u64>,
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

impl<'a> Interpreter<'a> {
    /// The words that `method(this, &result)` would store at these offsets of its result. Only the
    /// calls that those words come from are followed.
    pub fn fields<const N: usize>(
        memory: &'a Heap,
        method: u64,
        this: u64,
        offsets: [u64; N],
    ) -> [Option<Answer>; N] {
        let (cpu, decoded, written, operands) = Default::default();
        let mut machine = Self { memory, cpu, decoded, written, operands };
        machine.cpu.ip = method;
        for (register, value) in
            [(Register::RDI, this), (Register::RSI, RESULT), (Register::RSP, STACK)]
        {
            *machine.register(register) = value;
        }
        let is_stored =
            |machine: &Self, offset: u64| machine.written.contains_key(&(RESULT + offset));
        let mut calls = Vec::new();
        for _ in 0..MAX_STEPS {
            let is_done = offsets.iter().all(|&offset| is_stored(&machine, offset));
            if is_done || machine.step_over(&mut calls).is_none() {
                break;
            }
        }
        let stored = offsets
            .map(|offset| is_stored(&machine, offset).then(|| machine.load(RESULT + offset, 8))?);
        stored.map(|value| match value? as u64 {
            value if value >> 48 == PUT_OFF >> 48 => {
                machine.call(*calls.get(((value - PUT_OFF) >> CALL_SHIFT) as usize)?)
            }
            value => Some(Answer { value, operands: Vec::new() }),
        })
    }

    fn step_over(&mut self, calls: &mut Vec<Processor>) -> Option<()> {
        let found = self.fetch()?;
        if found.mnemonic() != Mnemonic::Call {
            return self.execute(&found);
        }
        calls.push(Processor { ip: self.get(&found, 0)? as u64, ..self.cpu });
        *self.register(Register::RAX) = PUT_OFF + ((calls.len() as u64 - 1) << CALL_SHIFT);
        Some(())
    }

    fn call(&mut self, at_entry: Processor) -> Option<Answer> {
        self.cpu = at_entry;
        self.written.clear();
        self.operands.clear();
        self.push(SCRATCH)?;
        for _ in 0..MAX_STEPS {
            if self.cpu.ip == SCRATCH {
                let operands = std::mem::take(&mut self.operands);
                return Some(Answer { value: *self.register(Register::RAX), operands });
            }
            let found = self.fetch()?;
            self.execute(&found)?;
        }
        None
    }

    fn fetch(&mut self) -> Option<Instruction> {
        let ip = self.cpu.ip;
        let found = match self.decoded.get(&ip) {
            Some(known) => *known,
            None => Decoder::with_ip(
                64,
                &self.memory.bytes(ip, LONGEST_INSTRUCTION)?,
                ip,
                DecoderOptions::NONE,
            )
            .decode(),
        };
        self.decoded.insert(ip, found);
        self.cpu.ip = found.next_ip();
        Some(found)
    }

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
        let Processor { zero, sign, carry, overflow, .. } = self.cpu;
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

    fn load(&mut self, address: u64, bytes: usize) -> Option<u128> {
        let (mut value, is_real) = ([0; 16], address >> 47 == 0);
        let wanted = value.get_mut(..bytes)?;
        if is_real {
            wanted.copy_from_slice(&self.memory.bytes(address, bytes)?);
        }
        for (byte, step) in wanted.iter_mut().zip(0..) {
            *byte = self.written.get(&address.wrapping_add(step)).copied().unwrap_or(*byte);
        }
        let value = u128::from_le_bytes(value);
        self.operands.extend((is_real && bytes == 8).then_some(value as u64));
        Some(value)
    }

    fn store(&mut self, address: u64, bytes: usize, value: u128) {
        let addresses = (0..bytes as u64).map(|step| address.wrapping_add(step));
        self.written.extend(addresses.zip(value.to_le_bytes()));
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
    use proptest::prelude::*;
    use skillspy_heap::v8::Memory;
    use skillspy_testing::seeded;
    use std::{ops::Range, sync::Arc};

    const START: u64 = 0x10_0000;

    /// Its bytes repeat everywhere.
    struct Tiled(Vec<u8>);

    impl Memory for Tiled {
        fn read(&self, address: u64, into: &mut [u8]) -> bool {
            let length = self.0.len() as u64;
            into.iter_mut().zip(0..).for_each(|(byte, step)| {
                *byte = self.0[(address.wrapping_add(step).wrapping_sub(START) % length) as usize]
            });
            true
        }

        fn data_regions(&self) -> Vec<Range<u64>> {
            Vec::new()
        }
    }

    fn first_field(code: &[u8], this: u64) -> Option<u64> {
        let memory = Heap::new(Arc::new(Tiled(code.into())), Arc::default());
        let [answer] = Interpreter::fields(&memory, START, this, [0]);
        answer.map(|answer| answer.value)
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
