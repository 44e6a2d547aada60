//! Finds the builtins that an isolate runs, which may be a copy of those in the binary.

use super::{Binary, Mapping, Process, Target};
use skillspy_heap::v8::Memory;

pub(super) const CODE: &str = "v8_Default_embedded_blob_code_";
const CODE_SIZE: &str = "v8_Default_embedded_blob_code_size_";
/// The builtins start on a page, and no probe point is this early in them.
const SIGNATURE_BYTES: usize = 256;
/// The smallest page. Larger ones are multiples of it.
const PAGE_BYTES: u64 = 4096;
/// An isolate has its table of the builtins' entries within this many bytes of its start.
const ISOLATE_BYTES: usize = 0x10000;

/// Whether the builtins, or a copy of them, start at `address`.
pub(super) fn start_at(process: &Process, binary: &Binary, address: u64) -> bool {
    let original = binary.symbols.named(CODE);
    let signature =
        original.and_then(|code| binary.elf.bytes(code.address, SIGNATURE_BYTES as u64));
    let mut found = [0; SIGNATURE_BYTES];
    process.read(address, &mut found) && signature.is_some_and(|signature| found[..] == signature)
}

/// Where the builtins would start if a word of `isolate` were the entry that is `to_entry` bytes into them.
fn candidates(isolate: &[u8], to_entry: u64) -> impl Iterator<Item = u64> {
    let words = isolate.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
    words.filter_map(move |word| word.checked_sub(to_entry)).filter(|start| start % PAGE_BYTES == 0)
}

/// They are described as a mapping of the binary, also where they are a copy.
pub fn in_use(target: &Target, isolate: u64) -> Option<Mapping> {
    let Target { process, binary, .. } = target;
    let original = binary.symbols.named(CODE)?.address;
    let size = binary.elf.bytes(binary.symbols.named(CODE_SIZE)?.address, 4)?.try_into().ok()?;
    let to_random = binary.symbols.named("Builtins_MathRandom")?.address.checked_sub(original)?;
    let mut bytes = vec![0; ISOLATE_BYTES];
    if !process.read(isolate, &mut bytes) {
        return None;
    }
    let start = candidates(&bytes, to_random).find(|&start| start_at(process, binary, start))?;
    Some(Mapping {
        start,
        end: start.checked_add(u32::from_le_bytes(size).into())?,
        offset: binary.elf.offset_of(original)?,
        executable: true,
        ..binary.mapping.clone()
    })
}

/// The binary's own builtins, of which those that are `in_use` may be a copy.
pub fn original(target: &Target, in_use: &Mapping) -> Mapping {
    let binary = &target.binary;
    let code = binary.symbols.named(CODE);
    let start = code.map_or(in_use.start, |code| code.address.wrapping_add(binary.bias));
    Mapping { start, end: start.saturating_add(in_use.end - in_use.start), ..in_use.clone() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_word_that_puts_the_start_on_a_page_is_a_candidate() {
        let words: [u64; 5] = [0, 0x7000_0140, 0x7000_0148, u64::MAX, 0x9000_1140];
        let found: Vec<u64> = candidates(bytemuck::cast_slice(&words), 0x140).collect();
        assert_eq!(found, [0x7000_0000, 0x9000_1000]);
    }
}
