//! The figures behind `process.memoryUsage()`, read from outside.

use super::Binary;
use crate::arch::{Answer, Code, Interpreter};
use skillspy_heap::v8::Heap;

const GET_HEAP_STATISTICS: &str = "_ZN2v87Isolate17GetHeapStatisticsEPNS_14HeapStatisticsE";
/// In `v8::HeapStatistics`: committed, executable, resident, used, the limit, and external.
const FIELDS: [u64; 6] = [0, 0x8, 0x10, 0x20, 0x28, 0x38];
/// A larger figure comes from a heap that is being changed or torn down.
const MAX_BYTES: u64 = 1 << 42;

pub struct Statistics {
    pub used: u64,
    pub resident: u64,
    pub executable: u64,
    pub external: Option<u64>,
    pub limit: Option<u64>,
    pub old_limit: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Gauge {
    method: u64,
    /// Where an isolate has its `Heap`.
    pub heap_offset: u64,
}

/// The heap's limit also counts two or three semi-spaces, and leaked objects do not stay in those.
fn old_generation_in(limit: &Answer) -> Option<u64> {
    let operands = limit.operands.iter().copied().filter(|&operand| operand < limit.value);
    let has_rest = |old: &u64| {
        operands
            .clone()
            .any(|semi| semi > 0 && [2, 3].map(|times| times * semi).contains(&(limit.value - old)))
    };
    operands.clone().find(has_rest)
}

impl Gauge {
    pub fn of(binary: &Binary) -> Option<Self> {
        let symbol = binary.symbols.named(GET_HEAP_STATISTICS)?;
        let code = Code::decode(symbol.address, &binary.elf.bytes(symbol.address, symbol.size)?);
        Some(Self {
            method: symbol.address.wrapping_add(binary.bias),
            heap_offset: code.member_offset()?,
        })
    }

    pub fn read(&self, heap: &Heap, isolate: u64) -> Option<Statistics> {
        heap.refresh();
        let answers = Interpreter::fields(heap, self.method, isolate, FIELDS)
            .map(|answer| answer.filter(|answer| answer.value < MAX_BYTES));
        let old_limit = answers[4].as_ref().and_then(old_generation_in);
        let [committed, executable, resident, used, limit, external] =
            answers.map(|answer| Some(answer?.value));
        let committed = committed?;
        let used = used?;
        (used <= 2 * committed).then_some(Statistics {
            used,
            resident: resident.unwrap_or(committed),
            executable: executable.unwrap_or(0),
            external,
            limit,
            old_limit,
        })
    }
}
