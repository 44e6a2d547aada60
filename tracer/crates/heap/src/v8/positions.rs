//! V8's compact tables from code offsets to positions in the source
//! (`src/codegen/source-position-table.cc`).

/// An offset in the source, and the inlined call that it is in. Each is stored plus one, so that
/// zero means none (`SourcePosition` in `src/codegen/source-position.h`).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Position(pub u64);

impl Position {
    /// `ScriptOffsetField`: 30 bits, from bit 1.
    pub fn source_offset(self) -> Option<u32> {
        ((self.0 >> 1 & ((1 << 30) - 1)) as u32).checked_sub(1)
    }

    /// `InliningIdField`: 16 bits, from bit 31.
    pub fn inlining(self) -> Option<u64> {
        (self.0 >> 31 & 0xffff).checked_sub(1)
    }
}

/// Each byte has seven bits of a number, lowest first, and a top bit that says whether more follow.
fn varints(table: &[u8]) -> impl Iterator<Item = u64> {
    table.split_inclusive(|byte| byte & 0x80 == 0).map(|bytes| {
        bytes.iter().rev().fold(0, |value: u64, byte| value << 7 | u64::from(byte & 0x7f))
    })
}

/// The last position at or before `offset`. Entries are pairs of deltas: code, then source.
pub(super) fn position_at(table: &[u8], offset: u64, flag_bits: bool) -> Option<Position> {
    let mut numbers = varints(table);
    let (mut code, mut source) = (0u64, 0u64);
    let mut found = None;
    while let (Some(code_delta), Some(source_delta)) = (numbers.next(), numbers.next()) {
        code = code.saturating_add(code_delta >> if flag_bits { 2 } else { 1 });
        if code > offset {
            break;
        }
        source = source.wrapping_add(source_delta >> 1 ^ (source_delta & 1).wrapping_neg());
        found = Some(Position(source));
    }
    found
}

/// The bytecode that Sparkplug compiled to the code at `offset`. Its table has the size of the
/// prologue's code and then that of each bytecode's (`src/baseline/bytecode-offset-iterator.h`).
pub(super) fn baseline_bytecode_at(
    table: &[u8],
    offset: u64,
    bytecodes: &[u8],
    sizes: &[u8],
) -> Option<u64> {
    let per_scale = sizes.len() / 3;
    let mut lengths = varints(table);
    let mut code_end = lengths.next()?;
    let mut at = 0;
    for length in lengths {
        code_end = code_end.saturating_add(length);
        if offset <= code_end {
            break;
        }
        // Bytecodes 0 and 1 are prefixes that widen the next one's operands.
        at += match usize::from(*bytecodes.get(at)?) {
            prefix @ 0..2 => {
                let widened = usize::from(*bytecodes.get(at + 1)?);
                1 + usize::from(*sizes.get((prefix + 1) * per_scale + widened)?)
            }
            bytecode => usize::from(*sizes.get(bytecode)?),
        };
    }
    Some(at as u64)
}
