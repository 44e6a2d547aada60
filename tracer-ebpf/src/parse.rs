//! Reports the start of a `JSON.parse` argument, so that userspace can tell which message it is.

use crate::{
    bpf::{Global, opaque, repeat},
    output,
    target::{self, field, instance_type, word},
};
use skillspy_abi::{PARSE_PREFIX_BYTES, Parse, kind, slot};

const FIRST_NON_STRING_TYPE: u64 = 0x80;
const REPRESENTATION: u64 = 7;
const SEQUENTIAL: u64 = 0;
const EXTERNAL: u64 = 2;
const SLICED: u64 = 3;
const ONE_BYTE: u64 = 8;
/// A body that was put together with `+=` has one level for each chunk.
const MAX_DEPTH: u64 = 256;

#[repr(C)]
#[derive(Clone, Copy)]
struct Report {
    parse: Parse,
    prefix: [u8; PARSE_PREFIX_BYTES],
}

// SAFETY: integers only.
static REPORT: Global<Report> = unsafe { Global::zeroed() };

#[inline(always)]
fn length_of(string: u64) -> u64 {
    field(string, 8) >> 32
}

/// `arguments` points to the last argument: the text, or a reviver after it.
#[inline(never)]
pub fn report(arguments: u64, token: u64, parent: u64) {
    let mut string = word(arguments);
    if instance_type(string) >= FIRST_NON_STRING_TYPE {
        string = word(arguments - 8);
    }
    let length = length_of(string);

    // Descend to the flat string that holds the first characters. Cons, thin and sliced strings all
    // keep the string that they start in at offset 16.
    let mut skipped = 0;
    let mut available = length;
    let mut string_type = 0;
    repeat(MAX_DEPTH, |_| {
        string_type = instance_type(string);
        let representation = string_type & REPRESENTATION;
        if representation == SLICED {
            skipped += field(string, 24) >> 32;
        }
        if string_type >= FIRST_NON_STRING_TYPE || matches!(representation, SEQUENTIAL | EXTERNAL) {
            return false;
        }
        string = field(string, 16);
        available = available.min(length_of(string));
        true
    });

    let characters = match string_type & REPRESENTATION {
        _ if string_type >= FIRST_NON_STRING_TYPE => 0,
        SEQUENTIAL => string + 16 - 1,
        EXTERNAL => field(string, 24),
        _ => 0,
    };
    let two_byte = u32::from(string_type & ONE_BYTE == 0);

    // SAFETY: this is the main thread, and the only use in this run.
    let report = unsafe { REPORT.get() };
    let header = output::header(kind::PARSE, token);
    report.parse = Parse { header, parent, length: length as u32, two_byte };
    let mut bytes = opaque((available << two_byte) as usize).min(PARSE_PREFIX_BYTES);
    if !target::copy(&mut report.prefix[..bytes], characters + (skipped << two_byte)) {
        bytes = 0;
    }
    output::send(report, size_of::<Parse>() + bytes, slot::LOST_OTHER);
}
