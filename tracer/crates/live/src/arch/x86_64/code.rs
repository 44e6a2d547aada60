//! What must be read from x86-64 machine code, because it changes from build to build.

use crate::arch::Needs;
use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};

/// In bytes.
pub const LONGEST_INSTRUCTION: u64 = 15;
/// Enough for a stub of the PLT.
pub const STUB_BYTES: u64 = 2 * LONGEST_INSTRUCTION;

fn registers(needs: Needs) -> &'static [Register] {
    use Register::{R8, RAX, RBP, RBX, RCX, RDI, RDX, RSI, RSP};
    match needs {
        Needs::Nothing => &[],
        Needs::This => &[RDI],
        Needs::Arguments => &[RDI, RSI, RDX, RCX, R8],
        Needs::CallerFrame => &[RSP, RBP, RSI],
        Needs::StubCall => &[RAX, RBX, RSP, RBP],
    }
}

/// The decoded instructions of one function.
pub struct Code {
    address: u64,
    instructions: Vec<Instruction>,
}

impl Code {
    pub fn decode(address: u64, bytes: &[u8]) -> Self {
        let decoder = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE);
        let instructions = decoder.into_iter().take_while(|found| !found.is_invalid()).collect();
        Self { address, instructions }
    }

    /// The first instruction that the kernel emulates, where a hit costs 0.7 µs and not the 12 µs of
    /// a single step. Failing that, the entry itself, which is slow but right.
    pub fn cheap_entry(&self, needs: Needs) -> Option<u64> {
        first_emulated(&self.instructions, registers(needs)).or(Some(self.address))
    }

    /// In a thunk that only moves `this` and jumps: that jump.
    pub fn jump_after_adjustment(&self) -> Option<u64> {
        let [adjustment, jump, ..] = &self.instructions[..] else { return None };
        let moves_this =
            adjustment.mnemonic() == Mnemonic::Sub && adjustment.op0_register() == Register::RDI;
        (moves_this && jump.mnemonic() == Mnemonic::Jmp && is_emulated(jump)).then(|| jump.ip())
    }

    /// In a function that returns a constant address, or indexes a table: that address.
    pub fn first_address(&self) -> Option<u64> {
        self.instructions.iter().find_map(|found| match found.op1_kind() {
            OpKind::Immediate32 | OpKind::Immediate32to64 => Some(found.immediate(1)),
            OpKind::Memory if matches!(found.memory_base(), Register::RIP | Register::None) => {
                Some(found.memory_displacement64()).filter(|&address| address != 0)
            }
            _ => None,
        })
    }

    /// In a method that hands one of its object's members to others: that member's offset.
    pub fn member_offset(&self) -> Option<u64> {
        let is_it = |found: &&Instruction| found.mnemonic() == Mnemonic::Lea && reads_object(found);
        self.instructions.iter().find(is_it).map(Instruction::memory_displacement64)
    }

    pub fn starts_emulated(&self) -> bool {
        self.instructions.first().is_some_and(is_emulated)
    }

    /// In a stub of the PLT: the address of the word that it jumps through.
    pub fn stub_slot(&self) -> Option<u64> {
        let jump = self.instructions.iter().find(|found| found.mnemonic() != Mnemonic::Endbr64)?;
        (jump.is_jmp_near_indirect() && jump.is_ip_rel_memory_operand())
            .then(|| jump.ip_rel_memory_address())
    }

    /// The direct calls and tail calls whose destination `is_target`.
    pub fn calls_to(&self, is_target: impl Fn(u64) -> bool) -> Vec<u64> {
        let calls = self.instructions.iter().filter(|found| {
            matches!(found.mnemonic(), Mnemonic::Call | Mnemonic::Jmp)
                && is_target(found.near_branch_target())
        });
        calls.map(Instruction::ip).collect()
    }

    /// In `RunMicrotasks`: the branch on the task's type, just after the task is stored in the
    /// isolate. The queue is still in rax, and the two numbers are the registers of task and type.
    pub fn microtask_start(&self) -> Option<(u64, [u64; 2])> {
        let store = self.instructions.iter().position(|found| {
            found.mnemonic() == Mnemonic::Mov
                && found.op0_kind() == OpKind::Memory
                && found.memory_base() == Register::R13
        })?;
        let rest = &self.instructions[store..];
        let task = rest[0].op1_register();
        let branch = first_emulated(rest, &[Register::RAX, task])?;
        let mut before = rest.iter().take_while(|found| found.ip() < branch);
        let kind =
            before.clone().filter(|found| found.mnemonic() == Mnemonic::Cmp).last()?.op0_register();
        let is_type =
            before.any(|found| found.mnemonic() == Mnemonic::Movzx && found.op0_register() == kind);
        is_type.then(|| (branch, [task, kind].map(|register| register.number() as u64)))
    }

    /// In `PerformPromiseThen`: its first branch, on the status of the promise that is still in rax. The
    /// flags have the status, so no register's number goes with it.
    pub fn status_branch(&self) -> Option<(u64, u64)> {
        const STATUS_BITS: u64 = 3;
        let branch =
            self.instructions.iter().position(|found| found.flow_control() != FlowControl::Next)?;
        let before = &self.instructions[..branch];
        let masks_status = before.iter().any(|found| {
            found.mnemonic() == Mnemonic::And && found.try_immediate(1).ok() == Some(STATUS_BITS)
        });
        let last_flags = before.iter().rfind(|found| found.rflags_modified() != 0)?;
        let keeps_promise = !before.iter().any(|found| clobbers(found, &[Register::RAX]));
        let branch = &self.instructions[branch];
        (masks_status
            && last_flags.mnemonic() == Mnemonic::Test
            && keeps_promise
            && is_emulated(branch))
        .then(|| (branch.ip(), 0))
    }

    /// In `MathRandom`: the offset of its index, the first field it loads past a context's header.
    pub fn random_index(&self) -> Option<u64> {
        let load = self.instructions.iter().find(|found| {
            is_load(found)
                && found.memory_base() != Register::R13
                && (0x100..0x2000).contains(&found.memory_displacement64())
        })?;
        Some(load.memory_displacement64() + 1)
    }

    /// In `AsyncHooksGetExecutionAsyncId`: the offset of the pointer that it reads the id through.
    pub fn async_ids_pointer(&self) -> Option<u64> {
        let id = self
            .instructions
            .iter()
            .position(|found| is_double_load(found) && found.memory_displacement64() == 0)?;
        let base = self.instructions[id].memory_base();
        let mut earlier = self.instructions[..id].iter().rev();
        let pointer = earlier.find(|found| is_load(found) && found.op0_register() == base)?;
        Some(pointer.memory_displacement64())
    }

    /// In a function that takes an `AsyncWrap`: the offset of its async id, its first double.
    pub fn wrap_async_id(&self) -> Option<u64> {
        let load = self.instructions.iter().find(|found| is_double_load(found))?;
        Some(load.memory_displacement64()).filter(|offset| (0x18..0x80).contains(offset))
    }

    /// In the same function: the offset at which it goes on from the wrap's realm to the environment.
    pub fn realm_env(&self) -> Option<u64> {
        let mut loads = self.instructions.iter().filter(|found| is_load(found));
        let realm = loads.find(|found| found.memory_displacement64() == 16)?.op0_register();
        loads.find(|found| found.memory_base() == realm).map(Instruction::memory_displacement64)
    }
}

/// Whether the instruction that ends with these bytes stored a word. A watchpoint traps after the
/// access and does not say which kind it was.
pub fn ends_with_store(bytes: &[u8]) -> bool {
    let mut endings = (3..=bytes.len()).filter_map(|length| {
        let tail = &bytes[bytes.len() - length..];
        let found = Decoder::new(64, tail, DecoderOptions::NONE).decode();
        let touches_word = (0..found.op_count())
            .any(|operand| found.op_kind(operand) == OpKind::Memory)
            && found.memory_size().size() == 8;
        (found.len() == length && touches_word).then_some(found)
    });
    endings.next().is_some_and(|found| {
        found.op0_kind() == OpKind::Memory && found.mnemonic() == Mnemonic::Mov
    })
}

fn is_emulated(instruction: &Instruction) -> bool {
    let is_push =
        instruction.mnemonic() == Mnemonic::Push && instruction.op0_kind() == OpKind::Register;
    is_push || instruction.op0_kind() == OpKind::NearBranch64
}

fn clobbers(instruction: &Instruction, registers: &[Register]) -> bool {
    InstructionInfoFactory::new().info(instruction).used_registers().iter().any(|used| {
        !matches!(used.access(), OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess)
            && registers.contains(&used.register().full_register())
    })
}

/// At which these registers are still as they were.
fn first_emulated(instructions: &[Instruction], registers: &[Register]) -> Option<u64> {
    let last = instructions.iter().find(|found| {
        is_emulated(found)
            || clobbers(found, registers)
            || found.flow_control() != FlowControl::Next
    })?;
    is_emulated(last).then(|| last.ip())
}

fn reads_object(instruction: &Instruction) -> bool {
    instruction.op1_kind() == OpKind::Memory
        && !matches!(
            instruction.memory_base(),
            Register::None | Register::RIP | Register::RBP | Register::RSP
        )
}

fn is_load(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Movsxd) && reads_object(instruction)
}

fn is_double_load(instruction: &Instruction) -> bool {
    instruction.op0_register().is_xmm() && reads_object(instruction)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    const MOV_RDI_RAX: [u8; 3] = [0x48, 0x89, 0xc7];
    const PUSH_RBP: [u8; 1] = [0x55];

    #[test]
    fn moves_on_to_an_instruction_that_the_kernel_emulates() {
        let code = Code::decode(0x1000, &[&ENDBR64[..], &PUSH_RBP].concat());
        assert_eq!(code.cheap_entry(Needs::Arguments), Some(0x1004));
    }

    #[test]
    fn tells_a_store_from_a_load_by_its_end() {
        assert!(ends_with_store(&[&MOV_RDI_RAX[..], &[0x48, 0x89, 0x47, 0x1f]].concat()));
        assert!(!ends_with_store(&[0x48, 0x89, 0x07, 0x48, 0x8b, 0x47, 0x1f]));
    }

    #[test]
    fn stays_at_the_entry_when_an_argument_would_be_lost() {
        let code = Code::decode(0x1000, &[&MOV_RDI_RAX[..], &PUSH_RBP].concat());
        assert_eq!(code.cheap_entry(Needs::Arguments), Some(0x1000));
        assert_eq!(code.cheap_entry(Needs::StubCall), Some(0x1003));
    }
}
