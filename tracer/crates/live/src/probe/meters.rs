//! What each group has cost the target, and how far the kernel side lets it go on.

use aya::maps::{Array, MapData, RingBuf};
use skillspy_abi::{Grant, Meter};
use skillspy_event::{Group, Nanos};
use std::os::fd::{AsFd, BorrowedFd};

/// The reading of one group's meter.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// Since the probes were loaded.
    pub spent_ns: Nanos,
    /// By the monotonic clock, if the group has reached its limit since it last came on.
    pub cut_at_ns: Option<u64>,
}

/// The kernel side's meters, and the limits that it holds the groups to.
pub struct Meters {
    meters: Array<MapData, [u64; size_of::<Meter>() / 8]>,
    grants: Array<MapData, [u64; size_of::<Grant>() / 8]>,
    alarms: RingBuf<MapData>,
    windows: [u64; Group::COUNT],
    windows_opened: u64,
}

impl Meters {
    pub(super) fn new(
        meters: Array<MapData, [u64; size_of::<Meter>() / 8]>,
        grants: Array<MapData, [u64; size_of::<Grant>() / 8]>,
        alarms: RingBuf<MapData>,
    ) -> Self {
        Self { meters, grants, alarms, windows: Default::default(), windows_opened: 0 }
    }

    pub fn usage(&self, group: Group) -> Usage {
        let meter: Meter = bytemuck::cast(self.meters.get(&(group as u32), 0).unwrap_or_default());
        let is_cut = meter.cut_window != 0 && meter.cut_window == self.windows[group as usize];
        Usage {
            spent_ns: meter.own_thread_ns + meter.other_threads_ns,
            cut_at_ns: is_cut.then_some(meter.cut_at_ns),
        }
    }

    /// A group that was cut off stays so, whatever its new limit.
    pub fn limit(&mut self, group: Group, limit_ns: Nanos) {
        let grant = Grant { window: self.windows[group as usize], limit_ns };
        // An index that is in range cannot fail.
        let _ = self.grants.set(group as u32, bytemuck::cast::<_, [u64; 2]>(grant), 0);
    }

    pub(super) fn open(&mut self, group: Group, limit_ns: Nanos) {
        // The limit goes first, lest a hit see the new window with the old limit.
        self.limit(group, limit_ns);
        self.windows_opened += 1;
        self.windows[group as usize] = self.windows_opened;
        self.limit(group, limit_ns);
    }

    pub(super) fn close(&mut self, group: Group) {
        self.windows[group as usize] = 0;
        self.limit(group, Nanos::MAX);
    }

    /// Readable once a group has been cut off.
    pub fn alarm(&self) -> BorrowedFd<'_> {
        self.alarms.as_fd()
    }

    pub fn clear_alarms(&mut self) {
        while self.alarms.next().is_some() {}
    }
}
