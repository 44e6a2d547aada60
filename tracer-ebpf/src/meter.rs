//! Adds up what each group costs the target, and cuts a group off when it reaches its limit.

use crate::{
    arch::Registers,
    bpf::{Hit, now_ns},
    http2,
    map_entry::{MapEntry, add, get, set},
    output,
};
use aya_ebpf::{
    EbpfContext,
    bindings::BPF_RB_FORCE_WAKEUP,
    helpers::generated as helper,
    macros::{map, perf_event, uprobe},
    maps::{Array, RingBuf},
    programs::{PerfEventContext, ProbeContext},
};
use skillspy_abi::{ALARM_BYTES, Grant, Meter, TRAP_SHIFT, group, point, slot};

/// A program can be preempted, so a run that seems longer than this was not all its own.
const MAX_RUN_NS: u64 = 200_000;
/// Reading the clock twice would be a good part of a short run, so one in this many is timed.
const SHORT_RUNS: u64 = 7;
/// These may copy megabytes, or go through every pending promise.
const MAX_LONG_RUN_NS: u64 = 2_000_000;

#[map]
static METERS: Array<Meter> = Array::with_max_entries(group::COUNT, 0);
#[map]
static GRANTS: Array<Grant> = Array::with_max_entries(group::COUNT, 0);
/// Wakes userspace, to take a group's breakpoints out.
#[map]
static ALARMS: RingBuf = RingBuf::with_byte_size(ALARM_BYTES, 0);

/// Userspace times traps on itself with these two.
#[uprobe]
fn idle(_: ProbeContext) -> u32 {
    0
}

#[perf_event]
fn idle_event(_: PerfEventContext) -> u32 {
    0
}

#[inline(always)]
fn meter(group: u32) -> Option<MapEntry<Meter>> {
    MapEntry::of(&METERS, group)
}

#[inline(always)]
fn grant(group: u32) -> Option<MapEntry<Grant>> {
    MapEntry::of(&GRANTS, group)
}

/// The group's window, or 0 if it is off or cut off.
#[inline(always)]
pub fn window(group: u32) -> u64 {
    let (Some(grant), Some(meter)) = (grant(group), meter(group)) else { return 0 };
    let window = get!(grant.window);
    if window == get!(meter.cut_window) { 0 } else { window }
}

/// Runs `program` for a hit in the main thread, if the group is on.
#[inline(always)]
pub fn on_probe(group: u32, context: &ProbeContext, program: impl FnOnce(Hit)) -> u32 {
    // SAFETY: a uprobe's context is the saved registers, valid for the whole run.
    let regs = unsafe { &*context.regs.cast::<Registers>() };
    // Comparing the two halves works in any PID namespace. The link filters by process.
    let ids = aya_ebpf::helpers::bpf_get_current_pid_tgid();
    run(group, regs, ids >> 32 == ids & 0xffff_ffff, program)
}

/// For a perf event of the main thread. It fires in user mode only.
#[inline(always)]
pub fn on_event(group: u32, context: &PerfEventContext, program: impl FnOnce(Hit)) -> u32 {
    // SAFETY: a perf event's context starts with the interrupted registers.
    run(group, unsafe { &*context.as_ptr().cast::<Registers>() }, true, program)
}

/// For a perf event of another thread. `program` must leave the main thread's state alone.
#[inline(always)]
pub fn on_other_thread(
    group: u32,
    context: &PerfEventContext,
    program: impl FnOnce(&Registers),
) -> u32 {
    if let Some(meter) = meter(group)
        && window(group) != 0
    {
        // SAFETY: this is the program's context, which starts with the interrupted registers.
        let (cookie, regs) = unsafe {
            (
                helper::bpf_get_attach_cookie(context.as_ptr()),
                &*context.as_ptr().cast::<Registers>(),
            )
        };
        let started_ns = now_ns();
        program(regs);
        add!(
            meter.other_threads_ns,
            (cookie >> TRAP_SHIFT) + (now_ns() - started_ns).min(MAX_RUN_NS)
        );
    }
    0
}

/// Charges the time that `work` takes to a group that is not the running program's.
#[inline(always)]
pub fn charge(group: u32, work: impl FnOnce()) {
    let started_ns = now_ns();
    work();
    if let Some(meter) = meter(group) {
        add!(meter.main_thread_ns, (now_ns() - started_ns).min(MAX_LONG_RUN_NS));
    }
}

#[inline(always)]
fn run(group: u32, regs: &Registers, is_main_thread: bool, program: impl FnOnce(Hit)) -> u32 {
    let (Some(meter), Some(grant)) = (meter(group), grant(group)) else { return 0 };
    // SAFETY: the registers are the start of this program's context.
    let cookie = unsafe { helper::bpf_get_attach_cookie(core::ptr::from_ref(regs) as *mut _) };
    let hit = Hit { point: cookie & ((1 << TRAP_SHIFT) - 1), regs };
    if is_main_thread {
        add!(meter.main_thread_ns, cookie >> TRAP_SHIFT);
        add!(meter.hits, 1);
    } else {
        add!(meter.other_threads_ns, cookie >> TRAP_SHIFT);
        // Node's own helper threads have event loops too, and run no JavaScript.
        if matches!(hit.point, point::MICROTASK | point::MATH_RANDOM | point::HTTP_READ) {
            output::count(slot::OTHER_THREAD_HITS);
        }
        if hit.point == point::HTTP_READ || http2::starts_request(&hit) {
            output::count(slot::OTHER_THREAD_REQUESTS);
        }
    }
    let window = get!(grant.window);
    if window == 0 || window == get!(meter.cut_window) {
        return 0;
    }
    if get!(meter.main_thread_ns) + get!(meter.other_threads_ns) >= get!(grant.limit_ns) {
        // In this order, userspace never sees the cut without its time.
        set!(meter.cut_at_ns, now_ns());
        set!(meter.cut_window, window);
        // If this fails, userspace has earlier alarms to wake it.
        let _ = ALARMS.output::<u32>(group, BPF_RB_FORCE_WAKEUP.into());
        return 0;
    }
    if !is_main_thread {
        return 0;
    }

    let weight = if matches!(group, group::OWNERS | group::MAPS) { SHORT_RUNS } else { 1 };
    let is_timed = group != group::GC && get!(meter.hits).is_multiple_of(weight);
    let started_ns = if is_timed { now_ns() } else { 0 };
    program(hit);
    if started_ns != 0 {
        let longest_ns = if group == group::WIRE { MAX_LONG_RUN_NS } else { MAX_RUN_NS / weight };
        add!(meter.main_thread_ns, weight * (now_ns() - started_ns).min(longest_ns));
    }
    0
}
