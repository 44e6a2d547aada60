//! Tells the kernel side which files and streams need not be copied.

use aya::maps::{Array, MapData};
use skillspy_abi::{Verdict, verdict};

/// The writing end of the kernel side's table. Times are those of the monotonic clock.
pub struct Verdicts(Array<MapData, [u64; size_of::<Verdict>() / 8]>);

impl Verdicts {
    pub(super) fn new(table: Array<MapData, [u64; size_of::<Verdict>() / 8]>) -> Self {
        Self(table)
    }

    /// `in_force` is the verdict that the kernel side has applied to the write at `as_of_ns`.
    pub fn judge_file(&mut self, fd: i64, is_log: bool, in_force: u64, as_of_ns: u64) {
        let verdict = if is_log { verdict::KEEP } else { verdict::DROP };
        if verdict != in_force {
            self.set(verdict::slot_of_file(fd), Verdict { subject: fd as u64, as_of_ns, verdict });
        }
    }

    pub fn judge_stream(&mut self, stream: u64, is_wanted: bool, as_of_ns: u64) {
        let verdict = if is_wanted { verdict::KEEP } else { verdict::DROP };
        self.set(verdict::slot_of_stream(stream), Verdict { subject: stream, as_of_ns, verdict });
    }

    fn set(&mut self, slot: u32, verdict: Verdict) {
        // An index that is in range cannot fail.
        let _ = self.0.set(slot, bytemuck::cast::<_, [u64; 3]>(verdict), 0);
    }
}
