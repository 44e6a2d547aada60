//! Finds what the probes need in a binary that has only its exported symbols, as Debian's libnode has.

use super::{Binary, Process, builtins::CODE};
use crate::arch::Code;
use skillspy_heap::v8::Memory;

const BUILTIN_NAME: &str = "_ZN2v88internal8Builtins4nameENS0_7BuiltinE";
const BLOB_CODE: &str = "_ZN2v88internal23DefaultEmbeddedBlobCodeEv";
const BLOB_DATA: &str = "_ZN2v88internal23DefaultEmbeddedBlobDataEv";
const AFTER_WRITE: &str = "_ZN4node14StreamListener18OnStreamAfterWriteEPNS_9WriteWrapEi";
/// V8's table of builtins has a name, a kind and one more word for each.
const METADATA_BYTES: u64 = 24;
/// The blob's data starts with three hashes, and then has each builtin's offset and length.
const LAYOUT_TABLE: u64 = 24;
const LAYOUT_ENTRY_BYTES: [usize; 2] = [12, 32];
const BUILTIN_COUNT: std::ops::Range<u64> = 1000..8000;
/// Each builtin starts at a multiple of this.
const BUILTIN_ALIGNMENT: u32 = 32;
/// No builtin is nearly this large, so such a size shows a wrong layout.
const MAX_BUILTIN_BYTES: u32 = 1 << 20;
const MAX_NAME_BYTES: u64 = 128;
/// Only this much of each of the binary's data mappings is searched for vtables.
const MAX_VTABLES_BYTES: u64 = 16 << 20;
/// In a listener's vtable, in words before `OnStreamAfterWrite`.
const READ_SLOT: usize = 1;
const OFFSET_TO_TOP_SLOT: usize = 6;
const AFTER_AN_ASYNC_WRAP: std::ops::Range<u64> = 48..256;

/// What is not found stays missing, and `points` says so.
pub fn recover_symbols(process: &Process, binary: &mut Binary) {
    if binary.elf.is_stripped {
        let mut found = builtins(process, binary).unwrap_or_default();
        found.extend(http_parser(process, binary));
        for (name, address, size) in found {
            binary.elf.add_function(&mut binary.symbols, name, address, size);
        }
    }
}

/// A name, an address and a size.
type Function = (String, u64, u64);

fn address_in(binary: &Binary, function: &str) -> Option<u64> {
    let symbol = binary.symbols.named(function)?;
    Code::decode(symbol.address, &binary.elf.bytes(symbol.address, symbol.size)?).first_address()
}

fn builtins(process: &Process, binary: &Binary) -> Option<Vec<Function>> {
    let metadata = address_in(binary, BUILTIN_NAME)?.wrapping_add(binary.bias);
    let name = |index: u64| {
        // Only the loaded table has its pointers filled in.
        let mut entry = [0u64; 2];
        process
            .read(
                metadata.wrapping_add(index * METADATA_BYTES),
                bytemuck::cast_slice_mut(&mut entry),
            )
            .then_some(())?;
        let bytes = binary
            .elf
            .bytes(entry[0].wrapping_sub(binary.bias), MAX_NAME_BYTES)
            .filter(|_| (entry[1] as u32) < 16)?;
        let name = std::str::from_utf8(bytes.split(|&byte| byte == 0).next()?).ok()?;
        let is_name = !name.is_empty()
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        is_name.then(|| format!("Builtins_{name}"))
    };
    let names: Vec<String> = (0..BUILTIN_COUNT.end).map_while(name).collect();
    BUILTIN_COUNT.contains(&(names.len() as u64)).then_some(())?;

    let code = address_in(binary, BLOB_CODE)?;
    let data = address_in(binary, BLOB_DATA)?;
    let layout = LAYOUT_ENTRY_BYTES.into_iter().find_map(|entry_bytes| {
        let table = binary
            .elf
            .bytes(data.wrapping_add(LAYOUT_TABLE), (entry_bytes * names.len()) as u64)?;
        let entries = table
            .chunks_exact(entry_bytes)
            .map(|entry| bytemuck::pod_read_unaligned::<[u32; 2]>(&entry[..8]));
        Some(entries.collect::<Vec<_>>()).filter(|layout| is_a_layout(layout))
    })?;
    let functions = names
        .into_iter()
        .zip(layout)
        .map(|(name, [offset, size])| (name, code.wrapping_add(offset.into()), size.into()));
    Some([(CODE.to_owned(), code, 0)].into_iter().chain(functions).collect())
}

/// A breakpoint in the middle of an instruction would kill the target, so the builtins must tile
/// their blob.
fn is_a_layout(layout: &[[u32; 2]]) -> bool {
    let mut sorted = layout.to_vec();
    sorted.sort_unstable();
    let follows = |&[[offset, size], [next, _]]: &[[u32; 2]; 2]| {
        let padding = next.checked_sub(offset.saturating_add(size));
        size < MAX_BUILTIN_BYTES
            && next.is_multiple_of(BUILTIN_ALIGNMENT)
            && padding.is_some_and(|padding| padding <= 2 * BUILTIN_ALIGNMENT)
    };
    sorted.first().is_some_and(|first| first[0] == 0) && sorted.array_windows().all(follows)
}

/// The HTTP parser's class is private to its file. It is the one stream listener that inherits
/// `OnStreamAfterWrite`, comes after an `AsyncWrap`, and reads with a function that has no name.
fn http_parser(process: &Process, binary: &Binary) -> Option<Function> {
    let after_write = binary.symbols.named(AFTER_WRITE)?.address.wrapping_add(binary.bias);
    let mut found = Vec::new();
    for mapping in process.mappings().ok()? {
        let length = mapping.end - mapping.start;
        if mapping.path != binary.mapping.path || mapping.executable {
            continue;
        }
        let mut words = vec![0u64; length.min(MAX_VTABLES_BYTES) as usize / 8];
        process.read(mapping.start, bytemuck::cast_slice_mut(&mut words));
        for vtable in words
            .array_windows::<{ OFFSET_TO_TOP_SLOT + 1 }>()
            .filter(|vtable| vtable[OFFSET_TO_TOP_SLOT] == after_write)
        {
            let part = vtable[0].wrapping_neg();
            let read = vtable[OFFSET_TO_TOP_SLOT - READ_SLOT].wrapping_sub(binary.bias);
            if AFTER_AN_ASYNC_WRAP.contains(&part)
                && binary.elf.offset_of(read).is_some()
                && binary.elf.function_at(read).is_none()
            {
                found.push((
                    format!("_ZThn{part}_N4node6Parser12OnStreamReadElRK8uv_buf_t"),
                    read,
                    0,
                ));
            }
        }
    }
    found.pop().filter(|_| found.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_testing::Script;

    #[test]
    #[ignore = "needs Node or root: run `cargo xtask test`"]
    fn builtins_are_found_where_the_symbols_have_them() {
        for node in skillspy_testing::NODES {
            let mut script = Script::start(node, "console.log(); process.stdin.resume()");
            script.line();
            let process = Process::open(script.pid()).unwrap();
            let binary = Binary::node(&process).unwrap();
            let symbols: std::collections::HashMap<_, _> =
                binary.symbols.starting_with("Builtins_").collect();
            for (name, address, _) in &builtins(&process, &binary).expect(node)[1..] {
                assert_eq!(symbols[&**name].address, *address, "{node} {name}");
            }
        }
    }
}
