//! Reads and writes of the state that userspace has aimed at: words by watchpoint, Maps by uprobe.

use crate::{
    bpf::{Hit, register},
    meter,
    stacks::send_access,
    target::{self, field, word},
};
use aya_ebpf::{
    macros::{map, perf_event, uprobe},
    maps::Array,
    programs::{PerfEventContext, ProbeContext},
};
use skillspy_abi::{
    Access, MAX_HITS_PER_TARGET, WATCHED_MAPS, WATCHPOINTS, WatchTarget, group, point,
};

const MAP_TABLE: u64 = 24;

#[map]
static WATCH_TARGETS: Array<WatchTarget> = Array::with_max_entries(WATCHPOINTS + WATCHED_MAPS, 0);

#[inline(always)]
fn watch_target(index: u32) -> Option<&'static mut WatchTarget> {
    // SAFETY: array entries live as long as the map. Userspace may overwrite one while it is in
    // use here, and any mix of its integers is harmless.
    WATCH_TARGETS
        .get_ptr_mut(index)
        .map(|watch_target| unsafe { &mut *watch_target })
        .filter(|watch_target| watch_target.holder != 0)
}

/// Counts a hit, and says whether to report it. After a move, the hit is on something else.
#[inline(always)]
fn admits(watch_target: &mut WatchTarget) -> bool {
    watch_target.hits += 1;
    watch_target.hits <= MAX_HITS_PER_TARGET
        && field(watch_target.holder, 0) == watch_target.holder_map
}

/// Its point is the index of its aim.
#[perf_event]
fn watch(context: PerfEventContext) -> u32 {
    meter::on_event(group::WATCHPOINTS, &context, |hit| {
        if let Some(watch_target) = watch_target(hit.point as u32)
            && admits(watch_target)
        {
            let value = word(watch_target.word);
            send_access(
                hit.regs,
                Access { spot: watch_target.spot, point: point::WATCHPOINT, key: 0, value },
            );
        }
    })
}

#[uprobe]
fn map_calls(context: ProbeContext) -> u32 {
    meter::on_probe(group::MAPS, &context, on_map_call)
}

#[inline(always)]
fn on_map_call(hit: Hit) {
    let is_find = hit.point == point::MAP_FIND;
    let [subject, key, value] = if is_find {
        [register(&hit.regs.rax), register(&hit.regs.rbx), 0]
    } else {
        target::words(register(&hit.regs.rsp) + 8)
    };
    let mut spot = 0;
    for index in WATCHPOINTS..WATCHPOINTS + WATCHED_MAPS {
        if let Some(watch_target) = watch_target(index)
            && subject
                == if is_find { field(watch_target.holder, MAP_TABLE) } else { watch_target.holder }
        {
            spot = if admits(watch_target) { watch_target.spot } else { 0 };
            break;
        }
    }
    if spot != 0 {
        send_access(hit.regs, Access { spot, point: hit.point, key, value });
    }
}
