//! Perf events on one of the target's threads. aya's cannot leave out time in the kernel.

use super::syscall;
use crate::{arch::BREAKPOINT_BYTES, target::privileges};
use anyhow::anyhow;
use aya_obj::generated::{
    PERF_FLAG_FD_CLOEXEC, perf_event_attr,
    perf_sw_ids::PERF_COUNT_SW_TASK_CLOCK,
    perf_type_id::{PERF_TYPE_BREAKPOINT, PERF_TYPE_SOFTWARE},
};
use std::{
    io,
    num::NonZeroU32,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

const ON_READ_OR_WRITE: u32 = 3;
const ON_EXECUTE: u32 = 4;
/// Debian's and Ubuntu's kernels have higher levels, at which CAP_PERFMON is not enough.
const HIGHEST_USUAL_PARANOIA: i32 = 2;

/// Names the cause and the fix for an event that could not be opened.
pub fn refusal(error: io::Error) -> anyhow::Error {
    let level = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let is_raised = level.trim().parse().is_ok_and(|level: i32| level > HIGHEST_USUAL_PARANOIA);
    if is_raised && error.kind() == io::ErrorKind::PermissionDenied && !privileges::is_admin() {
        return anyhow!(
            "kernel.perf_event_paranoid is {}, at which this kernel gives perf events only to \
             CAP_SYS_ADMIN. Run `sysctl kernel.perf_event_paranoid=2`, or grant that capability",
            level.trim()
        );
    }
    anyhow!(
        "this kernel refuses perf_event_open: {error}. skillspy needs CONFIG_PERF_EVENTS, and no \
         seccomp filter or security policy against that call"
    )
}

fn attributes(kind: u32) -> perf_event_attr {
    // SAFETY: the struct holds integers only.
    let zeroed: perf_event_attr = unsafe { std::mem::zeroed() };
    perf_event_attr { type_: kind, size: size_of::<perf_event_attr>() as u32, ..zeroed }
}

fn task_clock() -> perf_event_attr {
    perf_event_attr {
        config: PERF_COUNT_SW_TASK_CLOCK as u64,
        ..attributes(PERF_TYPE_SOFTWARE as u32)
    }
}

fn open(attributes: &perf_event_attr, thread: NonZeroU32) -> io::Result<OwnedFd> {
    let any_cpu = -1i32;
    let no_group = -1i32;
    let flags = u64::from(PERF_FLAG_FD_CLOEXEC);
    // SAFETY: the attributes state their own size, and no one else has the new descriptor.
    unsafe {
        match libc::syscall(
            libc::SYS_perf_event_open,
            attributes,
            thread.get(),
            any_cpu,
            no_group,
            flags,
        ) {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}

/// Runs `program` when the event fires in user mode: in the kernel it could interrupt a probe.
fn open_with(
    mut attributes: perf_event_attr,
    thread: NonZeroU32,
    program: BorrowedFd,
    cookie: u64,
) -> io::Result<[OwnedFd; 2]> {
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    let event = open(&attributes, thread)?;
    let link = syscall::link_event(program, event.as_fd(), cookie)?;
    Ok([event, link])
}

/// Counts the nanoseconds for which the thread runs.
pub fn cpu_clock(thread: NonZeroU32) -> io::Result<OwnedFd> {
    open(&task_clock(), thread)
}

/// Returns the event, and the link that keeps its program attached.
pub fn sampler(
    thread: NonZeroU32,
    period_ns: u64,
    program: BorrowedFd,
    cookie: u64,
) -> io::Result<[OwnedFd; 2]> {
    let mut clock = task_clock();
    clock.__bindgen_anon_1.sample_period = period_ns;
    open_with(clock, thread, program, cookie)
}

pub fn set_period(sampler: BorrowedFd, period_ns: u64) {
    const SET_PERIOD: libc::Ioctl = 0x4008_2404;
    // SAFETY: the kernel reads one integer. If it refuses, samples still say what their period was.
    unsafe { libc::ioctl(sampler.as_raw_fd(), SET_PERIOD, &raw const period_ns) };
}

/// One of the processor's debug registers, on the word at `address`.
pub fn watchpoint(
    thread: NonZeroU32,
    address: u64,
    program: BorrowedFd,
    cookie: u64,
) -> io::Result<OwnedFd> {
    open_with(debug_register(ON_READ_OR_WRITE, address), thread, program, cookie)
        .map(|[_, link]| link)
}

/// One on the instruction at `address`. Unlike a uprobe, it changes no code.
pub fn breakpoint(
    thread: NonZeroU32,
    address: u64,
    program: BorrowedFd,
    cookie: u64,
) -> io::Result<OwnedFd> {
    open_with(debug_register(ON_EXECUTE, address), thread, program, cookie).map(|[_, link]| link)
}

fn debug_register(bp_type: u32, address: u64) -> perf_event_attr {
    let mut register = perf_event_attr { bp_type, ..attributes(PERF_TYPE_BREAKPOINT as u32) };
    register.__bindgen_anon_1.sample_period = 1;
    register.__bindgen_anon_3.bp_addr = address;
    register.__bindgen_anon_4.bp_len = if bp_type == ON_EXECUTE { BREAKPOINT_BYTES } else { 8 };
    register
}
