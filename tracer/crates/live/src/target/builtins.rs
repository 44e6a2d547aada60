//! Finds the builtins that an isolate runs, which may be a copy of those in the binary.

use super::{Binary, Mapping, Process, Target};
use skillspy_heap::v8::Memory;

pub(super) const CODE: &str = "v8_Default_embedded_blob_code_";
const CODE_SIZE: &str = "v8_Default_embedded_blob_code_size_";
/// The builtins start on a page, and no probe point is this early in them.
const SIGNATURE_BYTES: usize = 256;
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

/// They are described as a mapping of the binary, also where they are a copy.
pub fn in_use(target: &Target, isolate: u64) -> Option<Mapping> {
    let Target { process, binary, .. } = target;
    let original = binary.symbols.named(CODE)?.address;
    let size = binary.elf.bytes(binary.symbols.named(CODE_SIZE)?.address, 4)?.try_into().ok()?;
    let to_random = binary.symbols.named("Builtins_MathRandom")?.address.checked_sub(original)?;
    let mut bytes = vec![0; ISOLATE_BYTES];
    process.read(isolate, &mut bytes).then_some(())?;
    let start = (bytes.as_chunks().0.iter())
        .filter_map(|&word| u64::from_le_bytes(word).checked_sub(to_random))
        .find(|&start| start % PAGE_BYTES == 0 && start_at(process, binary, start))?;
    Some(Mapping {
        start,
        end: start.checked_add(u32::from_le_bytes(size).into())?,
        offset: binary.elf.offset_of(original)?,
        executable: true,
        ..binary.mapping.clone()
    })
}
