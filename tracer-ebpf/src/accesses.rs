//! Reads and writes of the state that userspace watches: words by watchpoint, Maps by uprobe.

use crate::{
    bpf::Hit,
    elsewhere,
    layout::v8::{COLLECTION_TABLE, OBJECT_MAP},
    map_entry::{MapEntry, add, get},
    meter,
    stacks::send_access,
    target::field,
};
use aya_ebpf::{
    macros::{map, perf_event, uprobe},
    maps::Array,
    programs::{PerfEventContext, ProbeContext},
};
use skillspy_abi::{
    Access, MAX_HITS_PER_TARGET, WATCHED_MAPS, WATCHPOINTS, WatchTarget, group, point,
};

#[map]
static WATCH_TARGETS: Array<WatchTarget> = Array::with_max_entries(WATCHPOINTS + WATCHED_MAPS, 0);

/// An entry that is in use. Userspace may overwrite it meanwhile, and any mix of its integers is harmless.
#[inline(always)]
fn watch_target(index: u32) -> Option<MapEntry<WatchTarget>> {
    MapEntry::of(&WATCH_TARGETS, index).filter(|&entry| get!(entry.holder) != 0)
}

/// Counts a hit, and says whether to report it. After a move, the hit is on something else.
#[inline(always)]
fn admits(watch_target: MapEntry<WatchTarget>) -> bool {
    add!(watch_target.hits, 1) <= MAX_HITS_PER_TARGET
        && field(get!(watch_target.holder), OBJECT_MAP) == get!(watch_target.holder_map)
}

/// Its point is the index of its watch slot.
#[perf_event]
fn watch(context: PerfEventContext) -> u32 {
    meter::on_event(group::WATCHPOINTS, &context, |hit| {
        if let Some(watch_target) = watch_target(hit.point as u32)
            && admits(watch_target)
        {
            let (top, value) = hit.regs.after_access(get!(watch_target.word));
            send_access(
                hit.regs,
                top,
                Access { place: get!(watch_target.place), point: point::WATCHPOINT, key: 0, value },
            );
        }
    })
}

#[uprobe]
fn map_calls(context: ProbeContext) -> u32 {
    meter::on_probe(group::MAPS, &context, on_map_call, elsewhere::ignore)
}

#[inline(always)]
fn on_map_call(hit: Hit) {
    let is_find = hit.point == point::MAP_FIND;
    let [subject, key, value] = if is_find {
        [hit.regs.stub_arg::<0>(), hit.regs.stub_arg::<1>(), 0]
    } else {
        hit.regs.js_args()
    };
    let mut place = 0;
    for index in WATCHPOINTS..WATCHPOINTS + WATCHED_MAPS {
        if let Some(watch_target) = watch_target(index)
            && subject
                == if is_find {
                    field(get!(watch_target.holder), COLLECTION_TABLE)
                } else {
                    get!(watch_target.holder)
                }
        {
            place = if admits(watch_target) { get!(watch_target.place) } else { 0 };
            break;
        }
    }
    if place != 0 {
        let top = if is_find { hit.regs.top() } else { hit.regs.top_at_js_entry() };
        send_access(hit.regs, top, Access { place, point: hit.point, key, value });
    }
}
