//! Garbage collections: how long they take, and the moment when objects have moved and still say where to.

use crate::{
    bpf::{Global, Hit, now_ns},
    elsewhere, meter, output, owners, stacks,
};
use aya_ebpf::{macros::uprobe, programs::ProbeContext};
use skillspy_abi::{GcPause, Header, MIN_GC_PAUSE_NS, group, kind, point, slot};

// SAFETY: an integer.
static BEGAN_NS: Global<u64> = unsafe { Global::zeroed() };

#[inline(always)]
fn time_pause(has_ended: bool) {
    // SAFETY: this is the traced thread, and the only use in this run.
    let began_ns =
        core::mem::replace(unsafe { BEGAN_NS.get() }, if has_ended { 0 } else { now_ns() });
    let wall_ns = now_ns() - began_ns;
    if has_ended && began_ns != 0 && wall_ns >= MIN_GC_PAUSE_NS {
        let pause = GcPause { header: output::header(kind::GC_PAUSE, 0), wall_ns };
        output::send(&pause, size_of::<GcPause>(), slot::LOST_OTHER);
    }
}

#[uprobe]
fn gc(context: ProbeContext) -> u32 {
    meter::on_probe(group::GC, &context, on_hit, elsewhere::on_gc)
}

#[inline(always)]
fn on_hit(hit: Hit) {
    if hit.point >= point::GC_BEGIN {
        return time_pause(hit.point == point::GC_END);
    }
    meter::charge(group::OWNERS, owners::on_objects_moved);
    if hit.point == point::FULL_GC {
        stacks::forget_known();
        output::send(&output::header(kind::FULL_GC, 0), size_of::<Header>(), slot::LOST_OTHER);
    }
}
