//! Adds up what each group costs the target, and cuts a group off when it reaches its limit.

use crate::{
    arch::Registers,
    bpf::{Hit, now_ns},
    http2,
    map_entry::{MapEntry, add, get, set},
    output, threads,
};
use aya_ebpf::{
    EbpfContext,
    bindings::BPF_RB_FORCE_WAKEUP,
    helpers::generated as helper,
    macros::{map, perf_event, uprobe},
    maps::{Array, RingBuf},
    programs::{PerfEventContext, ProbeContext},
};
use skillspy_abi::{ALARM_BYTES, Grant, Meter, TRAP_SHIFT, group, point, serving_thread, slot};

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

/// If the group is on, runs `program` for a hit in the traced thread and `elsewhere` for any other.
/// That is told whether the other thread has a trace of its own.
#[inline(always)]
pub fn on_probe(
    group: u32,
    context: &ProbeContext,
    program: impl FnOnce(Hit),
    elsewhere: impl FnOnce(Hit, bool),
) -> u32 {
    // SAFETY: a uprobe's context is the saved registers, valid for the whole run.
    let regs = unsafe { &*context.regs.cast::<Registers>() };
    if threads::is_in_traced() {
        run(group, regs, program);
    } else {
        run_elsewhere(group, regs, elsewhere);
    }
    0
}

/// For a perf event of the traced thread. It fires in user mode only.
#[inline(always)]
pub fn on_event(group: u32, context: &PerfEventContext, program: impl FnOnce(Hit)) -> u32 {
    // SAFETY: a perf event's context starts with the interrupted registers.
    run(group, unsafe { &*context.as_ptr().cast::<Registers>() }, program);
    0
}

/// For a perf event of another thread. `program` must leave the traced thread's state alone.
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
        add!(meter.own_thread_ns, (now_ns() - started_ns).min(MAX_LONG_RUN_NS));
    }
}

/// The hit, and what its trap has cost.
#[inline(always)]
fn hit_of(regs: &Registers) -> (Hit<'_>, u64) {
    // SAFETY: the registers are the start of this program's context.
    let cookie = unsafe { helper::bpf_get_attach_cookie(core::ptr::from_ref(regs) as *mut _) };
    (Hit { point: cookie & ((1 << TRAP_SHIFT) - 1), regs }, cookie >> TRAP_SHIFT)
}

/// Whether the group is on. It is cut off here once it has reached its limit.
#[inline(always)]
fn admits(group: u32, meter: MapEntry<Meter>, grant: MapEntry<Grant>) -> bool {
    let window = get!(grant.window);
    if window == 0 || window == get!(meter.cut_window) {
        return false;
    }
    if get!(meter.own_thread_ns) + get!(meter.other_threads_ns) >= get!(grant.limit_ns) {
        // In this order, userspace never sees the cut without its time.
        set!(meter.cut_at_ns, now_ns());
        set!(meter.cut_window, window);
        // If this fails, userspace has earlier alarms to wake it.
        let _ = ALARMS.output::<u32>(group, BPF_RB_FORCE_WAKEUP.into());
        return false;
    }
    true
}

#[inline(always)]
fn run(group: u32, regs: &Registers, program: impl FnOnce(Hit)) {
    let (Some(meter), Some(grant)) = (meter(group), grant(group)) else { return };
    let (hit, trap_ns) = hit_of(regs);
    add!(meter.own_thread_ns, trap_ns);
    add!(meter.hits, 1);
    if !admits(group, meter, grant) {
        return;
    }

    let weight = if matches!(group, group::OWNERS | group::MAPS) { SHORT_RUNS } else { 1 };
    let is_timed = group != group::GC && get!(meter.hits).is_multiple_of(weight);
    let started_ns = if is_timed { now_ns() } else { 0 };
    program(hit);
    if started_ns != 0 {
        let longest_ns = if group == group::WIRE { MAX_LONG_RUN_NS } else { MAX_RUN_NS / weight };
        add!(meter.own_thread_ns, weight * (now_ns() - started_ns).min(longest_ns));
    }
}

#[inline(always)]
fn run_elsewhere(group: u32, regs: &Registers, program: impl FnOnce(Hit, bool)) {
    let (Some(meter), Some(grant)) = (meter(group), grant(group)) else { return };
    let (hit, trap_ns) = hit_of(regs);
    let thread = threads::current();
    let groups = threads::groups_of(thread);
    // One trap serves all traces, so it is charged here only if that thread's own trace does not pay for it.
    if groups & (1 << group) == 0 {
        add!(meter.other_threads_ns, trap_ns);
    }
    let is_traced = groups != threads::UNTRACED;
    if !is_traced && !threads::traces_worker() {
        // Node's own helper threads have event loops too, and run no JavaScript.
        if matches!(hit.point, point::MICROTASK | point::MATH_RANDOM | point::HTTP_READ) {
            output::count(slot::OTHER_THREAD_HITS);
        }
        if hit.point == point::HTTP_READ || http2::starts_request(&hit) {
            output::note(slot::SERVING_THREAD, serving_thread::pack(thread, regs.sp()));
            output::count(slot::OTHER_THREAD_REQUESTS);
        }
    }
    if !admits(group, meter, grant) {
        return;
    }
    let is_timed = matches!(group, group::WIRE | group::RANDOM);
    let started_ns = if is_timed { now_ns() } else { 0 };
    program(hit, is_traced);
    if is_timed {
        add!(meter.other_threads_ns, (now_ns() - started_ns).min(MAX_RUN_NS));
    }
}
