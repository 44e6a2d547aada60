//! What must be read from arm64 machine code, because it changes from build to build.

use super::instruction::{FP, INSTRUCTION_BYTES, Instruction, LINK, Load, SP, general, immediate};
use crate::arch::Needs;
use yaxpeax_arm::armv8::a64::{Opcode, Operand, ShiftStyle, SizeCode};

/// In bytes.
pub const LONGEST_INSTRUCTION: u64 = INSTRUCTION_BYTES;
/// Enough for a stub of the PLT.
pub const STUB_BYTES: u64 = 5 * INSTRUCTION_BYTES;
/// `kRootRegister` and `kContextRegister`, in V8's `src/codegen/arm64/register-arm64.h`.
const ROOT: u16 = 26;
const CONTEXT: u16 = 27;
/// A call may change the registers below this one.
const FIRST_SAVED: usize = 19;

/// What a register holds, as far as the instructions since the entry show.
#[derive(Clone, Copy)]
enum Known {
    Constant(u64),
    /// The first argument plus this.
    This(u64),
}

/// The instructions of one function, decoded in a straight line.
pub struct Code {
    instructions: Vec<Instruction>,
}

impl Code {
    pub fn decode(address: u64, bytes: &[u8]) -> Self {
        let words = bytes.chunks_exact(INSTRUCTION_BYTES as usize).zip(0..);
        let decoded = words.map_while(|(word, index): (_, u64)| {
            Instruction::decode(address.wrapping_add(index * INSTRUCTION_BYTES), word)
        });
        Self { instructions: decoded.collect() }
    }

    /// The first instruction that the kernel simulates, which costs half as much as a single step. Failing
    /// that, the entry itself. `None` if neither would serve.
    pub fn cheap_entry(&self, needs: Needs) -> Option<u64> {
        let kept: &[u16] = match needs {
            Needs::Nothing => &[],
            Needs::This => &[0],
            Needs::Arguments => &[0, 1, 2, 3, 4],
            Needs::StubCall => &[0, 1, FP, LINK],
            // The kernel side finds the arguments through the builtin's own frame.
            Needs::CallerFrame => {
                let branch = first_simulated(&self.instructions, &[CONTEXT, LINK])?;
                let has_frame = self.instructions[..branch].iter().any(|it| it.writes_any(&[FP]));
                return has_frame.then(|| self.instructions[branch].address);
            }
        };
        let chosen =
            self.instructions.get(first_simulated(&self.instructions, kept).unwrap_or(0))?;
        // A load that is relative to the program counter cannot be probed.
        (chosen.is_simulated() || chosen.relative_target().is_none()).then_some(chosen.address)
    }

    /// In a thunk that only moves `this` and jumps: that jump.
    pub fn jump_after_adjustment(&self) -> Option<u64> {
        let mut instructions = self.instructions.iter().filter(|found| !found.is_hint());
        let (adjustment, jump) = (instructions.next()?, instructions.next()?);
        let is_on_this = adjustment.operands[..2].iter().all(|&it| general(it) == Some(0));
        (adjustment.opcode == Opcode::SUB && is_on_this && jump.opcode == Opcode::B)
            .then_some(jump.address)
    }

    /// In a function that returns a constant address, or indexes a table: that address.
    pub fn first_address(&self) -> Option<u64> {
        let (page, register, rest) = self.first_page()?;
        let add = rest.iter().find(|found| {
            found.opcode == Opcode::ADD && general(found.operands[1]) == Some(register)
        })?;
        Some(page.wrapping_add(immediate(add.operands[2])?))
    }

    /// In a method that hands one of its object's members to others: that member's offset.
    pub fn member_offset(&self) -> Option<u64> {
        self.with_known().find_map(|(found, known)| match (found.opcode, known[0]) {
            (Opcode::BL, Some(Known::This(offset @ 1..))) => Some(offset),
            _ => None,
        })
    }

    pub fn starts_emulated(&self) -> bool {
        self.instructions.first().is_some_and(Instruction::is_simulated)
    }

    /// In a stub of the PLT: the address of the word that it jumps through.
    pub fn stub_slot(&self) -> Option<u64> {
        let (page, register, [load, _, jump, ..]) = self.first_page()? else { return None };
        let load = load.loads().pop().filter(|load| load.base == register)?;
        (jump.opcode == Opcode::BR && general(jump.operands[0]) == Some(load.target))
            .then(|| page.wrapping_add_signed(load.offset))
    }

    /// The direct calls and tail calls whose destination `is_target`.
    pub fn calls_to(&self, is_target: impl Fn(u64) -> bool) -> Vec<u64> {
        let calls = self.instructions.iter().filter(|found| {
            matches!(found.opcode, Opcode::BL | Opcode::B)
                && found.relative_target().is_some_and(&is_target)
        });
        calls.map(|found| found.address).collect()
    }

    /// In `RunMicrotasks`: the branch on the task's type, just after the task is stored in the
    /// isolate. The queue is still in x0, and the two numbers are the registers of task and type.
    pub fn microtask_start(&self) -> Option<(u64, [u64; 2])> {
        let store = self.instructions.iter().position(|found| {
            found.opcode == Opcode::STR
                && matches!(found.operands[1], Operand::RegPreIndex(ROOT, ..))
        })?;
        let rest = &self.instructions[store..];
        let task = general(rest[0].operands[0])?;
        let branch = first_simulated(rest, &[0, task])?;
        let before = &rest[..branch];
        let kind = general(before.iter().rfind(|found| found.opcode == Opcode::SUBS)?.operands[1])?;
        let last_write = before.iter().rfind(|found| found.writes_any(&[kind]))?;
        matches!(last_write.opcode, Opcode::LDURH | Opcode::LDRH)
            .then(|| (rest[branch].address, [task, kind].map(u64::from)))
    }

    /// In `PerformPromiseThen`: its first branch, on the status of the promise that is still in x0, and
    /// the number of the register with that status.
    pub fn status_branch(&self) -> Option<(u64, u64)> {
        /// The two lowest bits of a small integer.
        const STATUS_BITS: [Operand; 2] = [Operand::Immediate(32), Operand::Immediate(33)];
        let index = first_simulated(&self.instructions, &[0])?;
        let branch = &self.instructions[index];
        let status = general(branch.operands[0])?;
        let extraction = self.instructions[..index].iter().rfind(|it| it.writes_any(&[status]))?;
        let is_status =
            extraction.opcode == Opcode::UBFM && extraction.operands[2..] == STATUS_BITS;
        (is_status && matches!(branch.opcode, Opcode::CBZ | Opcode::CBNZ))
            .then(|| (branch.address, status.into()))
    }

    /// In `MathRandom`: the offset of its index, the first field it loads past a context's header.
    pub fn random_index(&self) -> Option<u64> {
        self.with_known().find_map(|(found, known)| match (found.opcode, found.operands[1]) {
            (Opcode::LDR, Operand::RegRegOffset(CONTEXT, index, _, _, 0)) => {
                let Known::Constant(offset) = known[usize::from(index)]? else { return None };
                Some(offset.wrapping_add(1))
            }
            _ => None,
        })
    }

    /// In `AsyncHooksGetExecutionAsyncId`: the offset of the pointer that it reads the id through.
    pub fn async_ids_pointer(&self) -> Option<u64> {
        let loads = self.object_loads();
        let id = loads.iter().position(|load| load.is_vector && load.offset == 0)?;
        let is_pointer = |load: &&Load| !load.is_vector && load.target == loads[id].base;
        loads[..id].iter().rfind(is_pointer)?.offset.try_into().ok()
    }

    /// In a function that takes an `AsyncWrap`: the offset of its async id, its first double.
    pub fn wrap_async_id(&self) -> Option<u64> {
        let load = self.object_loads().into_iter().find(|load| load.is_vector)?;
        load.offset.try_into().ok().filter(|offset| (0x18..0x80).contains(offset))
    }

    /// In the same function: the offset at which it goes on from the wrap's realm to the environment.
    pub fn realm_env(&self) -> Option<u64> {
        let mut loads = self.object_loads().into_iter().filter(|load| !load.is_vector);
        let realm = loads.find(|load| load.offset == 16)?.target;
        loads.find(|load| load.base == realm)?.offset.try_into().ok()
    }

    fn object_loads(&self) -> Vec<Load> {
        let loads = self.instructions.iter().flat_map(Instruction::loads);
        loads.filter(|load| ![SP, FP].contains(&load.base)).collect()
    }

    /// What the first `adrp` gives, its register, and the instructions after it.
    fn first_page(&self) -> Option<(u64, u16, &[Instruction])> {
        let index = self.instructions.iter().position(|found| found.opcode == Opcode::ADRP)?;
        let (found, rest) = self.instructions[index..].split_first()?;
        Some((found.relative_target()?, general(found.operands[0])?, rest))
    }

    /// Each instruction, with what the registers hold before it if no branch is taken. A constant that is
    /// too large for an operand is first put into a register.
    fn with_known(&self) -> impl Iterator<Item = (&Instruction, [Option<Known>; 32])> {
        let mut at_entry = [None; 32];
        at_entry[0] = Some(Known::This(0));
        self.instructions.iter().scan(at_entry, |known, found| {
            let before = *known;
            found.written().for_each(|register| known[usize::from(register)] = None);
            if matches!(found.opcode, Opcode::BL | Opcode::BLR) {
                known[..FIRST_SAVED].fill(None);
            }
            if let Some((register, value)) = general(found.operands[0]).zip(result(found, &before))
            {
                known[usize::from(register)] = Some(value);
            }
            Some((found, before))
        })
    }
}

fn result(found: &Instruction, known: &[Option<Known>; 32]) -> Option<Known> {
    let value = |operand| match operand {
        Operand::RegShift(ShiftStyle::LSL, 0, SizeCode::X, number) => known[usize::from(number)],
        Operand::Register(..) | Operand::RegisterOrSP(..) => known[usize::from(general(operand)?)],
        _ => immediate(operand).map(Known::Constant),
    };
    let [_, left, right, _] = found.operands;
    match found.opcode {
        Opcode::MOVZ => value(left),
        Opcode::ORR if general(left).is_none() => value(right),
        Opcode::ADD => match (value(left)?, value(right)?) {
            (Known::This(offset), Known::Constant(more)) => {
                Some(Known::This(offset.wrapping_add(more)))
            }
            _ => None,
        },
        _ => None,
    }
}

/// Whether the instruction that ends with these bytes stored a word. The kernel side reports a
/// watchpoint at the end of its instruction, and the trap does not say which kind of access it was.
pub fn ends_with_store(bytes: &[u8]) -> bool {
    let last = bytes.last_chunk::<{ INSTRUCTION_BYTES as usize }>();
    last.and_then(|word| Instruction::decode(0, word)).is_some_and(|found| found.is_store())
}

/// The index of the first instruction that the kernel simulates, if these registers are still as they were.
fn first_simulated(instructions: &[Instruction], kept: &[u16]) -> Option<usize> {
    let last = instructions.iter().position(|it| it.is_simulated() || it.writes_any(kept))?;
    instructions[last].is_simulated().then_some(last)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    const PACIASP: u32 = 0xd503_233f;
    const PUSH_FRAME: u32 = 0xa9bf_7bfd;
    const MOV_FP_SP: u32 = 0x9100_03fd;
    const MOV_X1_X0: u32 = 0xaa00_03e1;
    const BRANCH_IF_LOWER: u32 = 0x5400_0049;
    const LOAD_X0_RELATIVE: u32 = 0x5800_0040;
    const MOV_X2_DEA0: u32 = 0xd29b_d402;
    const ADD_X20_X0_X2: u32 = 0x8b02_0014;
    const MOV_X0_X20: u32 = 0xaa14_03e0;
    const CALL: u32 = 0x9400_0010;

    fn code(words: &[u32]) -> Code {
        Code::decode(0x1000, bytemuck::cast_slice(words))
    }

    #[test]
    fn stays_at_the_entry_when_an_argument_would_be_lost() {
        let code = code(&[PACIASP, PUSH_FRAME, MOV_FP_SP, MOV_X1_X0, BRANCH_IF_LOWER]);
        assert_eq!(code.cheap_entry(Needs::Arguments), Some(0x1000));
        assert_eq!(code.cheap_entry(Needs::This), Some(0x1010));
        assert_eq!(code.cheap_entry(Needs::CallerFrame), Some(0x1010));
    }

    #[test]
    fn refuses_a_builtin_with_no_frame_and_a_load_that_cannot_be_probed() {
        assert_eq!(code(&[BRANCH_IF_LOWER]).cheap_entry(Needs::CallerFrame), None);
        assert_eq!(code(&[LOAD_X0_RELATIVE, BRANCH_IF_LOWER]).cheap_entry(Needs::This), None);
    }

    #[test]
    fn follows_a_large_offset_through_a_register() {
        let code = code(&[MOV_X2_DEA0, ADD_X20_X0_X2, CALL, MOV_X0_X20, CALL]);
        assert_eq!(code.member_offset(), Some(0xdea0));
    }

    #[test]
    fn tells_a_store_from_a_load() {
        let ends = |words: [u32; 2]| ends_with_store(bytemuck::cast_slice(&words));
        assert!(ends([LOAD_X0_RELATIVE, PUSH_FRAME]) && !ends([PUSH_FRAME, LOAD_X0_RELATIVE]));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_probe_is_always_on_an_instruction_of_the_function(words in prop::collection::vec(any::<u32>(), 0..16)) {
            let words = [&[PUSH_FRAME], &words[..]].concat();
            let code = code(&words);
            let _ = (code.member_offset(), code.random_index(), code.stub_slot(), code.realm_env());
            let _ = (code.first_address(), code.async_ids_pointer(), code.wrap_async_id());
            let branches = [code.microtask_start().map(|it| it.0), code.status_branch().map(|it| it.0)];
            for point in branches.into_iter().chain([code.cheap_entry(Needs::Arguments)]).flatten() {
                prop_assert!(point % 4 == 0 && (point - 0x1000) / 4 < words.len() as u64);
            }
        }
    }
}
