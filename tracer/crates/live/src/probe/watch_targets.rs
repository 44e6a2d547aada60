//! Points the watchpoints and the Map probes at state, and takes them off state that is too busy.

use super::{perf, traps};
use aya::maps::{Array, MapData};
use skillspy_abi::{MAX_HITS_PER_TARGET, WATCHED_MAPS, WATCHPOINTS, WatchTarget};
use std::{
    io,
    num::NonZeroU32,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

/// A watch target gets its allowance of hits anew this often.
const REFILL_INTERVAL: Duration = Duration::from_secs(1);
/// A watch target that has used up its hits is not watched for this long.
const REST: Duration = Duration::from_secs(2);

type Words = [u64; size_of::<WatchTarget>() / 8];

struct WatchSlot {
    watch_target: WatchTarget,
    /// When it was last given its hits.
    since: Instant,
    is_spent: bool,
    watchpoint: Option<OwnedFd>,
}

/// The debug registers and the kernel side's table of watched Maps.
pub struct WatchSlots {
    thread: NonZeroU32,
    program: OwnedFd,
    /// Of the first watchpoint. It is `None` on a kernel where one would hang the target.
    cookie: Option<u64>,
    /// How many debug registers it may use.
    pub(super) registers: usize,
    table: Array<MapData, Words>,
    slots: [Option<WatchSlot>; (WATCHPOINTS + WATCHED_MAPS) as usize],
}

impl WatchSlots {
    pub(super) fn new(
        thread: NonZeroU32,
        program: OwnedFd,
        cookie: Option<u64>,
        table: Array<MapData, Words>,
    ) -> Self {
        Self {
            thread,
            program,
            cookie,
            registers: WATCHPOINTS as usize,
            table,
            slots: Default::default(),
        }
    }

    pub fn clear(&mut self) {
        for index in 0..self.slots.len() {
            self.vacate(index);
        }
    }

    /// Call it often: a target that has used up its hits costs the target a trap each time until then.
    pub fn set(&mut self, wanted: &[WatchTarget]) -> io::Result<()> {
        for index in 0..self.slots.len() {
            let Some(slot) = &mut self.slots[index] else { continue };
            let hits = self
                .table
                .get(&(index as u32), 0)
                .map_or(0, |words| bytemuck::cast::<Words, WatchTarget>(words).hits);
            slot.is_spent |= hits > MAX_HITS_PER_TARGET;
            if slot.is_spent {
                slot.watchpoint = None;
            }
            let has_not_moved = |watch_target: &WatchTarget| {
                (watch_target.word, watch_target.holder, watch_target.holder_map)
                    == (
                        slot.watch_target.word,
                        slot.watch_target.holder,
                        slot.watch_target.holder_map,
                    )
            };
            let is_wanted = wanted.iter().any(|watch_target| {
                watch_target.place == slot.watch_target.place
                    && (slot.is_spent || has_not_moved(watch_target))
            });
            if !is_wanted || (slot.is_spent && slot.since.elapsed() >= REST) {
                self.vacate(index);
            } else if !slot.is_spent && slot.since.elapsed() >= REFILL_INTERVAL {
                slot.since = Instant::now();
                let watch_target = slot.watch_target;
                self.write(index, watch_target);
            }
        }
        for watch_target in wanted {
            let mut slots = if watch_target.word == 0 {
                WATCHPOINTS as usize..self.slots.len()
            } else {
                0..self.registers
            };
            let has_slot = self
                .slots
                .iter()
                .flatten()
                .any(|slot| slot.watch_target.place == watch_target.place);
            if !has_slot && let Some(index) = slots.find(|&index| self.slots[index].is_none()) {
                self.write(index, *watch_target);
                let watch = || {
                    perf::watchpoint(
                        self.thread,
                        watch_target.word,
                        self.program.as_fd(),
                        self.cookie.ok_or_else(traps::hang)? + index as u64,
                    )
                };
                let watchpoint = match (watch_target.word != 0).then(watch).transpose() {
                    // Some processors have only two, and a debugger may hold some.
                    Err(error) if index > 0 && error.kind() == io::ErrorKind::StorageFull => {
                        self.registers = index;
                        self.write(index, bytemuck::Zeroable::zeroed());
                        continue;
                    }
                    result => result?,
                };
                self.slots[index] = Some(WatchSlot {
                    watch_target: *watch_target,
                    since: Instant::now(),
                    is_spent: false,
                    watchpoint,
                });
            }
        }
        Ok(())
    }

    fn vacate(&mut self, index: usize) {
        if self.slots[index].take().is_some() {
            self.write(index, bytemuck::Zeroable::zeroed());
        }
    }

    fn write(&mut self, index: usize, watch_target: WatchTarget) {
        // An index that is in range cannot fail.
        let _ = self.table.set(index as u32, bytemuck::cast::<WatchTarget, Words>(watch_target), 0);
    }
}
