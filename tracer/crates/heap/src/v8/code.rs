//! From an address in generated code, or an offset in bytecode, to positions in the source.

use super::{
    Heap, Object,
    heap::{ARRAY_HEADER, is_pointer},
    positions::{self, Position},
};

/// `Code`'s pointer to its `InstructionStream` (`src/objects/code.h`).
const CODE_STREAM: u64 = 32;
/// `Code`'s address of its first instruction (`src/objects/code.h`).
const CODE_START: u64 = 40;
/// How far before an address the header of its code may be.
const MAX_CODE_BYTES: u64 = 1 << 20;
/// A longer table is taken for garbage.
const MAX_TABLE_BYTES: u64 = 1 << 20;
/// Ends a chain of inlined calls that is damaged.
const MAX_INLINING_DEPTH: usize = 32;
/// An `InliningPosition` is the call's position and the callee's index among the literals
/// (`src/codegen/source-position.h`).
const INLINING_ENTRY_BYTES: usize = 16;
/// Inlined functions come first among the literals, so the rest need not be read.
const MAX_LITERALS: u64 = 256;
/// The bit by which `kWeakHeapObjectTag` differs from a strong pointer's tag
/// (`include/v8-internal.h`).
const WEAK_BIT: u64 = 2;
/// The bits of `Code`'s flags that are its `CodeKind` (`src/objects/code.h`).
const CODE_KIND: u32 = 15;
/// `InstructionStream::kCodeOffset` is one of these (`src/objects/instruction-stream.h`).
const STREAM_CODE: [u64; 2] = [8, 16];

/// A function's `SharedFunctionInfo`, and the offset in its script that it is executing.
pub(crate) type FunctionPosition = (Object, Option<u32>);

impl Heap {
    /// `offset` counts from the tagged pointer to the array, as the interpreter's does.
    pub(crate) fn interpreted_position(&self, bytecodes: Object, offset: u64) -> Option<u32> {
        self.bytecode_position(bytecodes, offset.checked_sub(self.layout.bytecode_data - 1)?)
    }

    /// The positions at `pc` in the code of `shared`: those of the functions that were inlined
    /// there, innermost first, and then its own.
    pub(crate) fn compiled_positions(
        &self,
        pc: u64,
        shared: Object,
        bytecodes: Option<Object>,
    ) -> Option<Vec<FunctionPosition>> {
        let layout = &self.layout;
        let code = self.code_at(pc)?;
        let offset = pc.checked_sub(self.field(code, CODE_START)?)?;
        let table = self.byte_table(self.child(code, layout.code_positions)?)?;
        if self.u32_field(code, layout.code_flags)? & CODE_KIND == layout.baseline_kind {
            let bytecodes = bytecodes?;
            let length = self.length(bytecodes)?.min(MAX_TABLE_BYTES) as usize;
            let stream = self.bytes(bytecodes.address - 1 + layout.bytecode_data, length)?;
            let at =
                positions::baseline_bytecode_at(&table, offset, &stream, &layout.bytecode_sizes)?;
            return Some(vec![(shared, self.bytecode_position(bytecodes, at))]);
        }

        // A return address is one past the call that it belongs to.
        let mut position =
            positions::position_at(&table, offset.saturating_sub(1), layout.position_flag_bits)?;
        let mut calls = Vec::new();
        while let Some(inlining) = position.inlining().filter(|_| calls.len() < MAX_INLINING_DEPTH)
        {
            let (callee, call) = self.inlined_call(code, inlining)?;
            calls.push((callee.unwrap_or(shared), position.source_offset()));
            position = call;
        }
        calls.push((shared, position.source_offset()));
        Some(calls)
    }

    /// The functions that the optimized code at `pc` refers to, among them all that it has inlined.
    pub(crate) fn functions_in(&self, pc: u64) -> Option<Vec<Object>> {
        let data = self.child(self.code_at(pc)?, self.layout.code_deoptimization)?;
        let literals = self.object(self.element(data, self.layout.literals_index)?)?;
        let values = (0..self.length(literals)?.min(MAX_LITERALS))
            .filter_map(|index| self.element(literals, index));
        let objects = values.filter_map(|value| self.object(value & !WEAK_BIT));
        Some(objects.filter(|object| object.instance_type == self.layout.types.shared).collect())
    }

    /// The callee, unless the function inlined itself, and the position of the call.
    fn inlined_call(&self, code: Object, inlining: u64) -> Option<(Option<Object>, Position)> {
        let layout = &self.layout;
        let data = self.child(code, layout.code_deoptimization)?;
        let entries = self.byte_table(self.object(self.element(data, layout.inlining_index)?)?)?;
        let entry = entries.get(inlining as usize * INLINING_ENTRY_BYTES..)?;
        let call = Position(u64::from_le_bytes(*entry.first_chunk()?));
        let Ok(literal) = u64::try_from(i32::from_le_bytes(*entry.get(8..)?.first_chunk()?)) else {
            return Some((None, call));
        };
        let literals = self.object(self.element(data, layout.literals_index)?)?;
        let callee = self.object(self.element(literals, literal)? & !WEAK_BIT)?;
        (callee.instance_type == layout.types.shared).then_some((Some(callee), call))
    }

    fn bytecode_position(&self, bytecodes: Object, offset: u64) -> Option<u32> {
        let table = self.byte_table(self.child(bytecodes, self.layout.bytecode_positions)?)?;
        positions::position_at(&table, offset, self.layout.position_flag_bits)?.source_offset()
    }

    /// Looks back from `pc` for the header of its instruction stream, which points to its `Code`.
    fn code_at(&self, pc: u64) -> Option<Object> {
        let types = &self.layout.types;
        for address in (pc.saturating_sub(MAX_CODE_BYTES) / 8..pc / 8).rev().map(|word| word * 8) {
            let map = self.word(address)?;
            // The map of instruction streams never moves. Comparing with it saves a read for each
            // word that could be a pointer.
            let is_header = match self.stream_map.get() {
                Some(&known) => map == known,
                None => {
                    is_pointer(map) && self.type_described_by(map) == Some(types.instruction_stream)
                }
            };
            if !is_header {
                continue;
            }
            self.stream_map.get_or_init(|| map);
            let stream = self.object(address + 1)?;
            let mut codes = STREAM_CODE
                .into_iter()
                .filter_map(|offset| self.typed_child(stream, offset, types.code));
            return codes.find(|&code| self.field(code, CODE_STREAM) == Some(stream.address));
        }
        None
    }

    fn byte_table(&self, array: Object) -> Option<Vec<u8>> {
        let types = &self.layout.types;
        let is_bytes = array.instance_type == types.byte_array
            || Some(array.instance_type) == types.trusted_byte_array;
        let length = self.length(array).filter(|&length| is_bytes && length <= MAX_TABLE_BYTES)?;
        self.bytes(array.address - 1 + ARRAY_HEADER, length as usize)
    }
}
