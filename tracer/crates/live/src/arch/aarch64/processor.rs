//! What arm64's instructions do, for the interpreter.

use super::instruction::{INSTRUCTION_BYTES, Instruction, LINK, SP, bytes_of, general, immediate};
use crate::arch::interpreter::{Interpreter, Processor, THREAD};
use skillspy_heap::v8::Heap;
use yaxpeax_arm::armv8::a64::{Opcode, Operand, ShiftStyle, SizeCode};

/// `tpidr_el0`, which points to the thread's own storage.
const THREAD_REGISTER: Operand = Operand::SystemReg(0x5e82);
/// The flags, as `ccmp` encodes them.
const NEGATIVE: u64 = 8;
const ZERO: u64 = 4;
const CARRY: u64 = 2;
const OVERFLOW: u64 = 1;

#[derive(Clone, Copy, Default)]
pub struct State {
    pc: u64,
    /// The last is the stack pointer.
    general: [u64; 32],
    /// They are only saved and restored.
    vectors: [u128; 32],
    flags: u64,
}

fn mask(bits: u32) -> u64 {
    u64::MAX >> (64 - bits.clamp(1, 64))
}

fn signed(value: u64, bits: u32) -> i64 {
    let unused = 64 - bits.clamp(1, 64);
    (value << unused) as i64 >> unused
}

fn bits_of(size: SizeCode) -> u32 {
    if size == SizeCode::W { 32 } else { 64 }
}

/// `value` has this many bits.
fn shifted(value: u64, bits: u32, style: ShiftStyle, amount: u32) -> Option<u64> {
    use ShiftStyle::*;
    let extended = match style {
        LSR => return value.checked_shr(amount),
        ASR => return signed(value, bits).checked_shr(amount).map(|value| value as u64),
        ROR => return None,
        LSL | UXTX | SXTX => value,
        UXTB => value & mask(8),
        UXTH => value & mask(16),
        UXTW => value & mask(32),
        SXTB => signed(value, 8) as u64,
        SXTH => signed(value, 16) as u64,
        SXTW => signed(value, 32) as u64,
    };
    extended.checked_shl(amount)
}

fn flags_of(result: u64, bits: u32) -> u64 {
    NEGATIVE * u64::from(signed(result, bits) < 0) + ZERO * u64::from(result & mask(bits) == 0)
}

/// The sum or the difference, with the flags that it gives.
fn add(left: u64, right: u64, bits: u32, subtracts: bool) -> (u64, u64) {
    let (left, right) = (left & mask(bits), if subtracts { !right } else { right } & mask(bits));
    let whole = u128::from(left) + u128::from(right) + u128::from(subtracts);
    let result = whole as u64 & mask(bits);
    let signed_whole =
        i128::from(signed(left, bits)) + i128::from(signed(right, bits)) + i128::from(subtracts);
    let carry = CARRY * u64::from(whole != result.into());
    let overflow = OVERFLOW * u64::from(signed_whole != signed(result, bits).into());
    (result, flags_of(result, bits) | carry | overflow)
}

impl Processor for State {
    type Instruction = Instruction;

    fn at_entry(function: u64, arguments: [u64; 2], stack: u64) -> Self {
        let mut state = Self { pc: function, ..Self::default() };
        state.general[..2].copy_from_slice(&arguments);
        state.general[usize::from(SP)] = stack;
        state
    }

    fn pc(&mut self) -> &mut u64 {
        &mut self.pc
    }

    fn returned(&mut self) -> &mut u64 {
        &mut self.general[0]
    }

    fn decode(memory: &Heap, pc: u64) -> Option<(Instruction, u64)> {
        let found = Instruction::decode(pc, &memory.bytes(pc, INSTRUCTION_BYTES as usize)?)?;
        Some((found, pc.wrapping_add(INSTRUCTION_BYTES)))
    }

    fn callee(machine: &mut Interpreter<Self>, found: &Instruction) -> Option<u64> {
        matches!(found.opcode, Opcode::BL | Opcode::BLR).then(|| machine.cpu.destination(found))?
    }

    fn set_return_address(machine: &mut Interpreter<Self>, address: u64) -> Option<()> {
        machine.cpu.general[usize::from(LINK)] = address;
        Some(())
    }

    fn execute(machine: &mut Interpreter<Self>, found: &Instruction) -> Option<()> {
        let is_place = |operand: &Operand| {
            use Operand::{RegPostIndex, RegPreIndex, RegRegOffset};
            matches!(operand, RegPreIndex(..) | RegPostIndex(..) | RegRegOffset(..))
        };
        match found.operands.iter().find(|operand| is_place(operand)) {
            Some(&place) => machine.access(found, place),
            None if found.is_hint() || matches!(found.opcode, Opcode::DMB(_)) => Some(()),
            None if found.is_branch() => machine.cpu.branch(found),
            None => machine.cpu.calculate(found),
        }
    }
}

impl State {
    fn get(&self, operand: Operand) -> Option<u64> {
        match operand {
            Operand::Register(size, _) | Operand::RegisterOrSP(size, _) => {
                let value = general(operand).map_or(0, |number| self.general[usize::from(number)]);
                Some(value & mask(bits_of(size)))
            }
            Operand::RegShift(style, amount, size, number) => {
                let value = self.get(Operand::Register(size, number))?;
                shifted(value, bits_of(size), style, amount.into())
            }
            THREAD_REGISTER => Some(THREAD),
            _ => immediate(operand),
        }
    }

    fn get_whole(&self, operand: Operand) -> Option<u128> {
        match operand {
            Operand::SIMDRegister(_, number) => Some(self.vectors[usize::from(number)]),
            _ => self.get(operand).map(u128::from),
        }
    }

    fn set(&mut self, operand: Operand, value: u128) -> Option<()> {
        let bits = 8 * bytes_of(operand)? as u32;
        match (operand, general(operand)) {
            (Operand::SIMDRegister(_, number), _) => self.vectors[usize::from(number)] = value,
            (_, Some(number)) => self.general[usize::from(number)] = value as u64 & mask(bits),
            (_, None) => {}
        }
        Some(())
    }

    /// Each odd condition is the opposite of the even one before it.
    fn holds(&self, condition: u8) -> bool {
        let [negative, zero, carry, overflow] =
            [NEGATIVE, ZERO, CARRY, OVERFLOW].map(|flag| self.flags & flag != 0);
        let even = match condition / 2 {
            0 => zero,
            1 => carry,
            2 => negative,
            3 => overflow,
            4 => carry && !zero,
            5 => negative == overflow,
            6 => negative == overflow && !zero,
            _ => return true,
        };
        even == condition.is_multiple_of(2)
    }

    fn destination(&self, found: &Instruction) -> Option<u64> {
        found.relative_target().or_else(|| self.get(found.operands[0]))
    }

    fn branch(&mut self, found: &Instruction) -> Option<()> {
        use Opcode::*;
        let [tested, bit, ..] = found.operands;
        let is_taken = match found.opcode {
            Bcc(condition) => self.holds(condition),
            CBZ | CBNZ => (self.get(tested)? == 0) == (found.opcode == CBZ),
            TBZ | TBNZ => {
                let bit = self.get(tested)?.checked_shr(immediate(bit)? as u32)? & 1;
                (bit == 0) == (found.opcode == TBZ)
            }
            _ => true,
        };
        let next = self.pc;
        if is_taken {
            self.pc = self.destination(found)?;
        }
        if matches!(found.opcode, BL | BLR) {
            self.general[usize::from(LINK)] = next;
        }
        Some(())
    }

    fn calculate(&mut self, found: &Instruction) -> Option<()> {
        use Opcode::*;
        let ([target, first, second, third], opcode) = (found.operands, found.opcode);
        let bits = 8 * bytes_of(target)? as u32;
        let is_met = matches!(third, Operand::ConditionCode(condition) if self.holds(condition));
        let result = match (opcode, first) {
            (ADR | ADRP, _) => found.relative_target()?,
            (MOVZ | MRS | FMOV, _) => self.get_whole(first)? as u64,
            (MOVN, _) => !self.get(first)?,
            (MOVK, Operand::ImmShift(_, shift)) => {
                self.get(target)? & !mask(16).checked_shl(shift.into())? | self.get(first)?
            }
            (CCMP | CCMN, _) => {
                let compared = add(self.get(target)?, self.get(first)?, bits, opcode == CCMP).1;
                self.flags = if is_met { compared } else { immediate(second)? };
                return Some(());
            }
            (UBFM | SBFM, _) => {
                // The bits from `low` to `high` move down. If `low` is the higher, the lowest ones move up.
                let (low, high) = (immediate(second)? as u32, immediate(third)? as u32);
                let field = self.get(first)? & mask(high + 1);
                let field =
                    if opcode == SBFM { signed(field, high + 1).into() } else { i128::from(field) };
                (if high >= low { field >> low } else { field << bits.checked_sub(low)? }) as u64
            }
            _ => {
                let (left, right) = (self.get(first)?, self.get(second)?);
                let amount = right as u32 % bits;
                match opcode {
                    ADD | SUB => add(left, right, bits, opcode == SUB).0,
                    ADDS | SUBS => {
                        let (result, flags) = add(left, right, bits, opcode == SUBS);
                        self.flags = flags;
                        result
                    }
                    AND | ANDS => left & right,
                    BIC | BICS => left & !right,
                    ORR => left | right,
                    ORN => left | !right,
                    EOR => left ^ right,
                    LSLV => shifted(left, bits, ShiftStyle::LSL, amount)?,
                    LSRV => shifted(left, bits, ShiftStyle::LSR, amount)?,
                    ASRV => shifted(left, bits, ShiftStyle::ASR, amount)?,
                    MADD | UMADDL => self.get(third)?.wrapping_add(left.wrapping_mul(right)),
                    MSUB => self.get(third)?.wrapping_sub(left.wrapping_mul(right)),
                    UDIV => left.checked_div(right).unwrap_or(0),
                    CSEL | CSINC | CSINV | CSNEG if is_met => left,
                    CSEL => right,
                    CSINC => right.wrapping_add(1),
                    CSINV => !right,
                    CSNEG => right.wrapping_neg(),
                    _ => return None,
                }
            }
        };
        if matches!(opcode, ANDS | BICS) {
            self.flags = flags_of(result, bits);
        }
        self.set(target, result.into())
    }

    /// The address of an access. The base register moves, if the operand says so.
    fn address(&mut self, place: Operand) -> Option<u64> {
        let (base, offset) = match place {
            Operand::RegPreIndex(base, offset, _) | Operand::RegPostIndex(base, offset) => {
                (base, i64::from(offset) as u64)
            }
            Operand::RegRegOffset(base, index, size, style, amount) => {
                (base, self.get(Operand::RegShift(style, amount, size, index))?)
            }
            _ => return None,
        };
        let before = self.general[usize::from(base)];
        let after = before.wrapping_add(offset);
        if matches!(place, Operand::RegPreIndex(_, _, true) | Operand::RegPostIndex(..)) {
            self.general[usize::from(base)] = after;
        }
        Some(if matches!(place, Operand::RegPostIndex(..)) { before } else { after })
    }
}

impl Interpreter<'_, State> {
    fn access(&mut self, found: &Instruction, place: Operand) -> Option<()> {
        use Opcode::*;
        let [first, second, ..] = found.operands;
        let address = self.cpu.address(place)?;
        let bytes = match found.opcode {
            LDRB | LDURB | LDARB | LDRSB | STRB | STURB | STLRB => 1,
            LDRH | LDURH | LDARH | LDRSH | STRH | STURH | STLRH => 2,
            LDRSW | LDURSW => 4,
            STXR | STLXR => bytes_of(second)?,
            _ => bytes_of(first)?,
        };
        let next = address.wrapping_add(bytes as u64);
        match found.opcode {
            _ if found.is_store() => {
                self.store(address, bytes, self.cpu.get_whole(first)?);
                if found.opcode == STP {
                    self.store(next, bytes, self.cpu.get_whole(second)?);
                }
                Some(())
            }
            // An uncontended lock is taken, in the overlay.
            STXR | STLXR => {
                self.store(address, bytes, self.cpu.get_whole(second)?);
                self.cpu.set(first, 0)
            }
            opcode => {
                let held = self.load(address, bytes)?;
                let (target, value) = match opcode {
                    LDR | LDUR | LDAR | LDXR | LDAXR | LDRB | LDURB | LDARB | LDRH | LDURH
                    | LDARH => (first, held),
                    LDRSB | LDRSH | LDRSW | LDURSW => {
                        (first, signed(held as u64, 8 * bytes as u32) as u128)
                    }
                    LDP => {
                        let other = self.load(next, bytes)?;
                        self.cpu.set(second, other)?;
                        (first, held)
                    }
                    CAS(_) if held == self.cpu.get_whole(first)? => {
                        self.store(address, bytes, self.cpu.get_whole(second)?);
                        (first, held)
                    }
                    SWP(_) | LDADD(_) => {
                        let kept = if matches!(opcode, SWP(_)) { 0 } else { held };
                        self.store(address, bytes, kept + self.cpu.get_whole(first)?);
                        (second, held)
                    }
                    _ => return None,
                };
                self.cpu.set(target, value)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arch::interpreter::testing::{self, START};
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn first_field(code: &[u32], this: u64) -> Option<u64> {
        testing::first_field::<State>(bytemuck::cast_slice(code), this)
    }

    #[test]
    fn a_loop_in_a_call_is_followed_and_an_endless_one_is_left() {
        let code = [
            0x9400_0003, // bl .+12
            0xf900_0020, // str x0, [x1]
            0xd65f_03c0, // ret
            0xaa00_03e2, // mov x2, x0
            0xd280_0000, // mov x0, #0
            0x8b02_0000, // add x0, x0, x2
            0xf100_0442, // subs x2, x2, #1
            0x54ff_ffcc, // b.gt .-8
            0xd65f_03c0, // ret
        ];
        assert_eq!([first_field(&code, 100), first_field(&code, 1 << 40)], [Some(5050), None]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn shifts_and_choices_give_what_rust_gives(this: u64) {
            let code = [
                0x9347_fc02, // asr x2, x0, #7
                0xd37d_f003, // lsl x3, x0, #3
                0xd360_8404, // ubfx x4, x0, #32, #2
                0x9340_7c05, // sxtw x5, w0
                0xeb03_005f, // cmp x2, x3
                0x9a83_8042, // csel x2, x2, x3, hi
                0x9b05_0882, // madd x2, x4, x5, x2
                0x5301_7c42, // lsr w2, w2, #1
                0xf900_0022, // str x2, [x1]
            ];
            let larger = ((this as i64 >> 7) as u64).max(this << 3);
            let sum = larger.wrapping_add((this >> 32 & 3).wrapping_mul(this as i32 as u64));
            prop_assert_eq!(first_field(&code, this), Some(u64::from(sum as u32 >> 1)));
        }

        #[test]
        fn a_constant_is_stored_whatever_follows(rest in prop::collection::vec(any::<u32>(), 1..16)) {
            let start = [
                0xd280_00e2, // mov x2, #7
                0xf900_0022, // str x2, [x1]
            ];
            first_field(&rest, START);
            prop_assert_eq!(first_field(&[&start[..], &rest].concat(), START), Some(7));
        }
    }
}
