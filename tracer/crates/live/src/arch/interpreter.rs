//! Works out what one of the target's getters would return, without running it there.
//!
//! V8 keeps its statistics in dozens of C++ fields that move with each build. Its own code knows
//! where they are. Writes go to a private overlay, and an unknown instruction gives no answer.

use rustc_hash::FxHashMap;
use skillspy_abi::ADDRESS_BITS;
use skillspy_heap::v8::Heap;

const MAX_STEPS: usize = 100_000;
/// No process has such addresses. They read as zero until they are written.
const SCRATCH: u64 = 0xdead << 48;
/// Stands for the thread's own storage.
pub const THREAD: u64 = SCRATCH + (1 << 20);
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

/// The registers of one kind of processor, and what its instructions do.
pub trait Processor: Copy {
    type Instruction: Copy;

    fn at_entry(function: u64, arguments: [u64; 2], stack: u64) -> Self;
    fn pc(&mut self) -> &mut u64;
    /// The register in which a function returns its value.
    fn returned(&mut self) -> &mut u64;
    /// The instruction at an address, and the address of the next.
    fn decode(memory: &Heap, pc: u64) -> Option<(Self::Instruction, u64)>;
    /// Where an instruction goes, if it is a call.
    fn callee(machine: &mut Interpreter<Self>, found: &Self::Instruction) -> Option<u64>;
    /// Has the function that is about to start return to this address.
    fn set_return_address(machine: &mut Interpreter<Self>, address: u64) -> Option<()>;
    /// The program counter is already past the instruction.
    fn execute(machine: &mut Interpreter<Self>, found: &Self::Instruction) -> Option<()>;
}

pub struct Interpreter<'a, P: Processor> {
    memory: &'a Heap,
    pub(super) cpu: P,
    decoded: FxHashMap<u64, (P::Instruction, u64)>,
    written: FxHashMap<u64, u8>,
    operands: Vec<u64>,
}

impl<'a, P: Processor> Interpreter<'a, P> {
    /// The words that `method(this, &result)` would store at these offsets of its result. Only the
    /// calls that those words come from are followed.
    pub fn fields<const N: usize>(
        memory: &'a Heap,
        method: u64,
        this: u64,
        offsets: [u64; N],
    ) -> [Option<Answer>; N] {
        let (decoded, written, operands) = Default::default();
        let cpu = P::at_entry(method, [this, RESULT], STACK);
        let mut machine = Self { memory, cpu, decoded, written, operands };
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

    fn step_over(&mut self, calls: &mut Vec<P>) -> Option<()> {
        let found = self.fetch()?;
        let Some(callee) = P::callee(self, &found) else { return P::execute(self, &found) };
        let mut at_entry = self.cpu;
        *at_entry.pc() = callee;
        *self.cpu.returned() = PUT_OFF + ((calls.len() as u64) << CALL_SHIFT);
        calls.push(at_entry);
        Some(())
    }

    fn call(&mut self, at_entry: P) -> Option<Answer> {
        self.cpu = at_entry;
        self.written.clear();
        self.operands.clear();
        P::set_return_address(self, SCRATCH)?;
        for _ in 0..MAX_STEPS {
            if *self.cpu.pc() == SCRATCH {
                let operands = std::mem::take(&mut self.operands);
                return Some(Answer { value: *self.cpu.returned(), operands });
            }
            let found = self.fetch()?;
            P::execute(self, &found)?;
        }
        None
    }

    fn fetch(&mut self) -> Option<P::Instruction> {
        let pc = *self.cpu.pc();
        let (found, next) =
            self.decoded.get(&pc).copied().or_else(|| P::decode(self.memory, pc))?;
        self.decoded.insert(pc, (found, next));
        *self.cpu.pc() = next;
        Some(found)
    }

    pub(super) fn load(&mut self, address: u64, bytes: usize) -> Option<u128> {
        let (mut value, is_real) = ([0; 16], address >> ADDRESS_BITS == 0);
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

    pub(super) fn store(&mut self, address: u64, bytes: usize, value: u128) {
        let addresses = (0..bytes as u64).map(|step| address.wrapping_add(step));
        self.written.extend(addresses.zip(value.to_le_bytes()));
    }
}

#[cfg(test)]
pub(super) mod testing {
    use super::*;
    use skillspy_heap::v8::Memory;
    use std::{ops::Range, sync::Arc};

    pub const START: u64 = 0x10_0000;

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

    /// What this code stores first in its result.
    pub fn first_field<P: Processor>(code: &[u8], this: u64) -> Option<u64> {
        let memory = Heap::new(Arc::new(Tiled(code.into())), Arc::default());
        let [answer] = Interpreter::<P>::fields(&memory, START, this, [0]);
        answer.map(|answer| answer.value)
    }
}
