//! `Math.random` calls, CPU samples and accesses, each with its owner and its frames.

use crate::{
    abi::{Access, Frame, Generator, MAX_FRAMES, Stack, kind, slot},
    bpf::{Global, Hit, opaque, register, repeat},
    output, owners,
    target::{self, build, field, word},
};
use aya_ebpf::{
    EbpfContext,
    bindings::pt_regs,
    macros::{perf_event, uprobe},
    programs::{PerfEventContext, ProbeContext},
};

const NO_GENERATOR: Generator = Generator { index: 0, cached: 0, state: [0; 2] };
const NO_ACCESS: Access = Access { spot: 0, point: 0, key: 0, value: 0 };

#[repr(C)]
#[derive(Clone, Copy)]
struct Report {
    stack: Stack,
    frames: [Frame; MAX_FRAMES],
}

// SAFETY: integers only.
static REPORT: Global<Report> = unsafe { Global::zeroed() };

#[uprobe]
fn random(context: ProbeContext) -> u32 {
    if let Some(hit) = Hit::in_main_thread(&context) {
        send(kind::DRAW, hit.regs, generator(register(&hit.regs.rsi)), NO_ACCESS);
    }
    0
}

/// Attached to the main thread alone, and to its time in user mode.
#[perf_event]
fn sample(context: PerfEventContext) -> u32 {
    send(kind::SAMPLE, interrupted(&context), NO_GENERATOR, NO_ACCESS);
    0
}

#[inline(always)]
pub fn interrupted(context: &PerfEventContext) -> &pt_regs {
    // SAFETY: a perf event's context starts with the interrupted registers.
    unsafe { &*context.as_ptr().cast::<pt_regs>() }
}

#[inline(always)]
pub fn send_access(regs: &pt_regs, access: Access) {
    send(kind::ACCESS, regs, NO_GENERATOR, access);
}

#[inline(always)]
fn generator(native_context: u64) -> Generator {
    let [index, state, cache] = target::words(native_context + build!(random_index) - 1);
    let index = index >> 32;
    Generator { index, cached: field(cache, 8 + 8 * index), state: target::words(state + 16 - 1) }
}

#[inline(always)]
fn send(kind: u32, regs: &pt_regs, generator: Generator, access: Access) {
    let owner = owners::current();
    // SAFETY: this is the main thread, and the only use in this run.
    let report = unsafe { REPORT.get() };
    report.stack = Stack {
        header: output::header(kind, owner),
        top_of_stack: word(register(&regs.rsp)),
        bytecode_array: register(&regs.r12),
        bytecode_offset: register(&regs.r9),
        generator,
        access,
    };
    let count = walk(&mut report.frames, register(&regs.rip), register(&regs.rbp));
    let length = size_of::<Stack>() + size_of::<Frame>() * opaque(count).min(MAX_FRAMES);
    output::send(report, length, slot::LOST_OTHER);
}

/// Follows frame pointers, which Node and all of V8's tiers keep.
#[inline(always)]
fn walk(frames: &mut [Frame; MAX_FRAMES], mut pc: u64, mut frame_pointer: u64) -> usize {
    let mut count = 0;
    repeat(MAX_FRAMES as u64, |index| {
        let [
            bytecode_offset,
            bytecode_array,
            _argument_count,
            function,
            context,
            caller,
            return_to,
        ] = target::words(frame_pointer.wrapping_sub(40));
        // A closure can move at any scavenge, so take what it shares with its siblings now.
        let is_javascript = context & function & 1 != 0;
        let shared = if is_javascript { field(function, build!(function_shared)) } else { 0 };
        frames[index as usize % MAX_FRAMES] = Frame { pc, shared, bytecode_array, bytecode_offset };
        count = index as usize + 1;
        let goes_up = caller > frame_pointer;
        (pc, frame_pointer) = (return_to, caller);
        goes_up
    });
    count
}
