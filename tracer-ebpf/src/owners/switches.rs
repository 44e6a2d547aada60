//! Tells userspace when the owner changes, which gives run slices and CPU time.

use crate::output;
use aya_ebpf::{helpers::generated as helper, macros::map, maps::PerfEventArray};
use skillspy_abi::{
    Switch, kind,
    owner::{BETWEEN, NOBODY},
    slot,
};

/// Entry 0 is the traced thread's CPU clock. Unlike wall time, it stops while the thread is preempted.
#[map]
static CPU_CLOCK: PerfEventArray<u64> = PerfEventArray::new(0);

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Switches {
    announced: u64,
}

impl Switches {
    #[inline(always)]
    pub fn reset(&mut self) {
        self.announced = NOBODY;
    }

    #[inline(always)]
    pub fn announce(&mut self, owner: u64, late: bool) {
        // Each `BETWEEN` marks where the next callback starts, should that one show itself late.
        if owner == self.announced && owner != BETWEEN {
            return;
        }
        self.announced = owner;
        let header = output::header(kind::SWITCH, owner);
        let switch = Switch { header, cpu_ns: cpu_clock(), late: late.into() };
        output::send(&switch, size_of::<Switch>(), slot::LOST_OTHER);
    }
}

/// Some kernels keep the newer `bpf_perf_event_read_value` from uprobes.
#[inline(always)]
fn cpu_clock() -> u64 {
    // SAFETY: the map is a perf event array.
    let read = unsafe { helper::bpf_perf_event_read((&raw const CPU_CLOCK).cast_mut().cast(), 0) };
    (read as i64).max(0) as u64
}
