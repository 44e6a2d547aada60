//! Reports the start of a `JSON.parse` argument, so that userspace can tell which message it is.

use crate::{
    bpf::{Global, opaque, repeat},
    layout::v8::{
        HEAP_OBJECT_TAG, SMI_SHIFT,
        string::{
            CHARS, EXTERNAL, EXTERNAL_DATA, FIRST_NON_STRING_TYPE, FIRST_PART, HASH_AND_LENGTH,
            ONE_BYTE, REPRESENTATION, SEQUENTIAL, SLICE_OFFSET, SLICED,
        },
    },
    output,
    target::{self, field, instance_type, word},
};
use skillspy_abi::{PARSE_PREFIX_BYTES, Parse, kind, slot};

/// A body that was put together with `+=` has one level for each chunk.
const MAX_DEPTH: u64 = 256;

#[repr(C)]
#[derive(Clone, Copy)]
struct Report {
    parse: Parse,
    prefix: [u8; PARSE_PREFIX_BYTES],
}

output::record!(Report, parse.header);

// SAFETY: integers only.
static REPORT: Global<Report> = unsafe { Global::zeroed() };

#[inline(always)]
fn length_of(string: u64) -> u64 {
    field(string, HASH_AND_LENGTH) >> u32::BITS
}

/// `arguments` points to the last argument: the text, or a reviver after it.
#[inline(never)]
pub fn report(arguments: u64, token: u64, parent: u64) {
    let mut string = word(arguments);
    if instance_type(string) >= FIRST_NON_STRING_TYPE {
        string = word(arguments - size_of::<u64>() as u64);
    }
    let length = length_of(string);

    // Descend to the flat string that holds the first characters.
    let mut skipped = 0;
    let mut available = length;
    let mut string_type = 0;
    repeat(MAX_DEPTH, |_| {
        string_type = instance_type(string);
        let representation = string_type & REPRESENTATION;
        if representation == SLICED {
            skipped += field(string, SLICE_OFFSET) >> SMI_SHIFT;
        }
        if string_type >= FIRST_NON_STRING_TYPE || matches!(representation, SEQUENTIAL | EXTERNAL) {
            return false;
        }
        string = field(string, FIRST_PART);
        available = available.min(length_of(string));
        true
    });

    let characters = match string_type & REPRESENTATION {
        _ if string_type >= FIRST_NON_STRING_TYPE => 0,
        SEQUENTIAL => string + CHARS - HEAP_OBJECT_TAG,
        EXTERNAL => field(string, EXTERNAL_DATA),
        _ => 0,
    };
    let two_byte = u32::from(string_type & ONE_BYTE == 0);

    // SAFETY: this is the traced thread, and the only use in this run.
    let report = unsafe { REPORT.get() };
    let header = output::header(kind::PARSE, token);
    report.parse = Parse { header, parent, length: length as u32, two_byte };
    let mut bytes = opaque((available << two_byte) as usize).min(PARSE_PREFIX_BYTES);
    if !target::copy(&mut report.prefix[..bytes], characters + (skipped << two_byte)) {
        bytes = 0;
    }
    output::send(report, size_of::<Parse>() + bytes, slot::LOST_OTHER);
}
