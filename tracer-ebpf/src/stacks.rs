//! `Math.random` calls, CPU samples and accesses, each with its async context and its frames.

use crate::{
    arch::{FRAME_BYTES_BELOW_POINTER, FRAME_WORDS, FrameWords, Registers, StackTop},
    bpf::{Global, Hit, load, opaque, repeat},
    elsewhere,
    layout::v8::{ARRAY_ELEMENTS, HEAP_OBJECT_TAG, SMI_SHIFT},
    meter, output, owners,
    target::{self, build, field, fields},
};
use aya_ebpf::{
    EbpfContext,
    bindings::bpf_perf_event_data,
    macros::{map, perf_event, uprobe},
    maps::PerCpuArray,
    programs::{PerfEventContext, ProbeContext},
};
use skillspy_abi::{
    Access, Frame, Generator, KNOWN_STACKS, MAX_FRAMES, Stack, group, kind, owner, slot,
};

/// Less than a page, so that a chunk can be read if any of it can.
const CHUNK_WORDS: usize = 256;

#[repr(C)]
#[derive(Clone, Copy)]
struct Report {
    stack: Stack,
    frames: [Frame; MAX_FRAMES],
    /// A piece of the target's stack, and its address.
    chunk: [u64; CHUNK_WORDS],
    chunk_start: u64,
}

output::record!(Report, stack.header);

impl Report {
    /// The words around a frame pointer, out of one read for all the frames that are near.
    #[inline(always)]
    fn frame_at(&mut self, frame_pointer: u64) -> [u64; FRAME_WORDS] {
        let address = frame_pointer.wrapping_sub(FRAME_BYTES_BELOW_POINTER);
        let start = address & !(8 * CHUNK_WORDS as u64 - 1);
        let index = opaque((address - start) as usize / 8);
        if index > CHUNK_WORDS - FRAME_WORDS {
            return target::words(address);
        }
        if start != self.chunk_start {
            self.chunk_start = start;
            target::copy(&mut self.chunk, start);
        }
        let index = opaque(index).min(CHUNK_WORDS - FRAME_WORDS);
        core::array::from_fn(|offset| self.chunk[index + offset])
    }
}

/// The stacks of `Math.random` calls that userspace has been sent.
#[repr(C)]
#[derive(Clone, Copy)]
struct Known {
    /// Part of each id, since a full collection gives the addresses in a stack a new meaning.
    collections: u64,
    ids: [u64; KNOWN_STACKS],
}

// SAFETY: integers only.
static REPORT: Global<Report> = unsafe { Global::zeroed() };
// SAFETY: integers only.
static KNOWN: Global<Known> = unsafe { Global::zeroed() };

#[uprobe]
fn random(context: ProbeContext) -> u32 {
    meter::on_probe(group::RANDOM, &context, on_draw, elsewhere::on_draw)
}

/// For a debug register on the same instruction, where a uprobe would not be safe.
#[perf_event]
fn random_event(context: PerfEventContext) -> u32 {
    meter::on_event(group::RANDOM, &context, on_draw)
}

#[inline(always)]
fn on_draw(hit: Hit) {
    let (top, generator) = (hit.regs.top_at_js_entry(), generator(hit.regs.js_context()));
    send(kind::DRAW, hit.regs, top, |stack| stack.generator = generator);
}

#[inline(always)]
fn period_ns(context: &PerfEventContext) -> u64 {
    // SAFETY: this is a perf event's context.
    load(unsafe { &(*context.as_ptr().cast::<bpf_perf_event_data>()).sample_period })
}

#[perf_event]
fn sample(context: PerfEventContext) -> u32 {
    let period_ns = period_ns(&context);
    meter::on_event(group::SAMPLES, &context, |hit| {
        send(kind::SAMPLE, hit.regs, hit.regs.top(), |stack| stack.period_ns = period_ns);
    })
}

#[map]
static WORKER_REPORT: PerCpuArray<Report> = PerCpuArray::with_max_entries(1, 0);

#[perf_event]
fn sample_worker(context: PerfEventContext) -> u32 {
    let period_ns = period_ns(&context);
    meter::on_other_thread(group::SAMPLES, &context, |regs| {
        // SAFETY: perf events' programs are not preempted and do not nest, so this core's entry is ours.
        let Some(report) = WORKER_REPORT.get_ptr_mut(0).map(|report| unsafe { &mut *report })
        else {
            return;
        };
        let top = regs.top();
        report.stack = describe(kind::WORKER_SAMPLE, owner::NOBODY, regs, top);
        report.stack.period_ns = period_ns;
        let count = walk(report, top.pc, top.fp);
        output::send_quietly(report, length_with(count), slot::LOST_ELSEWHERE);
    })
}

/// The fields that every kind of record has.
#[inline(always)]
pub fn describe(kind: u32, owner: u64, regs: &Registers, top: StackTop) -> Stack {
    Stack {
        header: output::header(kind, owner),
        return_address: top.return_address,
        bytecode_array: regs.bytecode_array(),
        bytecode_offset: regs.bytecode_offset(),
        period_ns: 0,
        id: 0,
        generator: Generator { index: 0, cached: 0, state: [0; 2] },
        access: Access { place: 0, point: 0, key: 0, value: 0 },
    }
}

#[inline(always)]
fn length_with(frames: usize) -> usize {
    size_of::<Stack>() + size_of::<Frame>() * opaque(frames).min(MAX_FRAMES)
}

#[inline(always)]
pub fn forget_known() {
    // SAFETY: this is the traced thread, and the only use in this run.
    unsafe { KNOWN.get() }.collections += 1;
}

#[inline(always)]
pub fn send_access(regs: &Registers, top: StackTop, access: Access) {
    send(kind::ACCESS, regs, top, |stack| stack.access = access);
}

/// `math_random_index`, `math_random_state` and `math_random_cache` are neighbours in V8's
/// `src/objects/contexts.h`. The state is a `MathRandom::State`, from `src/numbers/math-random.h`.
#[inline(always)]
pub fn generator(native_context: u64) -> Generator {
    let [index, state, cache] = fields(native_context, build!(random_index));
    let index = index >> SMI_SHIFT;
    // The cache is used from its end, so the next number is the one before `index`.
    let cached = field(cache, ARRAY_ELEMENTS - 8 + 8 * index);
    Generator { index, cached, state: fields(state, ARRAY_ELEMENTS) }
}

/// `complete` sets the fields that only this kind has.
#[inline(always)]
fn send(kind: u32, regs: &Registers, top: StackTop, complete: impl FnOnce(&mut Stack)) {
    let owner = owners::current();
    // SAFETY: this is the traced thread, and the only use in this run.
    let report = unsafe { REPORT.get() };
    report.stack = describe(kind, owner, regs, top);
    complete(&mut report.stack);
    // SAFETY: this is the traced thread, and the only use in this run.
    let known = unsafe { KNOWN.get() };
    report.stack.id = mix(known.collections, report.stack.return_address);
    let count = walk(report, top.pc, top.fp);
    let id = report.stack.id;
    let entry = &mut known.ids[id as usize % KNOWN_STACKS];
    let count = if kind == kind::DRAW && *entry == id { 0 } else { count };
    if output::send(report, length_with(count), slot::LOST_OTHER) && kind == kind::DRAW {
        *entry = id;
    }
}

#[inline(always)]
fn mix(id: u64, word: u64) -> u64 {
    (id ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26)
}

/// Follows frame pointers, which Node and all of V8's tiers keep.
#[inline(always)]
fn walk(report: &mut Report, mut pc: u64, mut frame_pointer: u64) -> usize {
    let mut count = 0;
    report.chunk_start = u64::MAX;
    repeat(MAX_FRAMES as u64, |index| {
        let FrameWords {
            bytecode_offset,
            bytecode_array,
            function,
            context,
            callers_fp,
            return_address,
        } = report.frame_at(frame_pointer).into();
        // A closure can move at any scavenge, so take what it shares with its siblings now.
        let is_javascript = context & function & HEAP_OBJECT_TAG != 0;
        let shared = if is_javascript { field(function, build!(function_shared)) } else { 0 };
        report.frames[index as usize % MAX_FRAMES] =
            Frame { pc, shared, bytecode_array, bytecode_offset };
        // Only the interpreter has an offset there. Other frames have what would spoil the id.
        let may_be_interpreted =
            shared & bytecode_array & HEAP_OBJECT_TAG != 0 && bytecode_offset as u32 == 0;
        let progress = if may_be_interpreted { bytecode_offset } else { 0 };
        report.stack.id = mix(mix(report.stack.id, pc), shared.wrapping_add(progress << 16));
        count = index as usize + 1;
        let goes_up = callers_fp > frame_pointer;
        (pc, frame_pointer) = (return_address, callers_fp);
        goes_up
    });
    count
}
