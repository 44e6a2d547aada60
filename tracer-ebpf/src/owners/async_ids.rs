//! The owner of each async id. Node hands them out in order, so runs of them share an entry.

use super::Booking;
use crate::{
    bpf::repeat,
    target::{self, build, word},
};
use aya_ebpf::{macros::map, maps::LruHashMap};
use skillspy_abi::owner::{NOBODY, UNSURE};

const RUN_BITS: u64 = 17;
const RUNS: u64 = 1 << RUN_BITS;

/// Ids whose owner was learnt or changed after they were allocated.
#[map]
static ASSIGNED_IDS: LruHashMap<u64, Booking> = LruHashMap::with_max_entries(1 << 15, 0);

/// The callback that runs, and the one that created it.
#[derive(Clone, Copy)]
pub struct Execution {
    pub id: u64,
    pub trigger: u64,
}

/// Node's async state at a hit.
#[derive(Clone, Copy)]
pub struct Reading {
    pub execution: Execution,
    /// The last id that was allocated.
    pub counter: u64,
}

impl Reading {
    pub const NONE: Self = Self { execution: Execution { id: 0, trigger: 0 }, counter: 0 };
}

impl Execution {
    #[inline(always)]
    pub fn at(address: u64) -> Self {
        let [id, trigger] = target::words(address);
        Self { id: target::async_id(id), trigger: target::async_id(trigger) }
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Run {
    first_id: u64,
    owner: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct AsyncIds {
    window: u64,
    /// Node's doubles: execution id, trigger id, id counter.
    fields: u64,
    /// Ids up to here are older than the window. 0 until the counter was first read.
    last_old_id: u64,
    last_booked_id: u64,
    run_count: u64,
    runs: [Run; RUNS as usize],
}

impl AsyncIds {
    #[inline(always)]
    pub fn reset(&mut self, window: u64) {
        self.window = window;
        self.last_old_id = 0;
        self.run_count = 0;
    }

    #[inline(always)]
    pub fn locate(&mut self, env: u64) {
        if self.fields == 0 {
            self.fields = word(env + build!(env_async_ids));
        }
    }

    #[inline(always)]
    pub fn read(&self) -> Reading {
        let [id, trigger, counter] =
            if self.fields == 0 { [0; 3] } else { target::words(self.fields) };
        let execution = Execution { id: target::async_id(id), trigger: target::async_id(trigger) };
        Reading { execution, counter: target::async_id(counter) }
    }

    /// Books the ids that were allocated since the last call, and says whether there were any.
    #[inline(always)]
    pub fn book_new(&mut self, counter: u64, owner: u64) -> bool {
        if counter == 0 {
            return false;
        }
        if self.last_old_id == 0 {
            self.last_old_id = counter;
        } else if counter <= self.last_booked_id {
            return false;
        } else if self.run_count == 0 || self.run(self.run_count - 1).owner != owner {
            self.runs[(self.run_count % RUNS) as usize] =
                Run { first_id: self.last_booked_id + 1, owner };
            self.run_count += 1;
        }
        self.last_booked_id = counter;
        true
    }

    #[inline(always)]
    pub fn assign(&self, id: u64, owner: u64) {
        // An LRU map makes room, so this cannot fail for lack of it.
        let _ = ASSIGNED_IDS.insert(id, Booking { owner, window: self.window }, 0);
    }

    /// `unbooked` answers for ids that were allocated after the last hit.
    #[inline(never)]
    pub fn owner(&self, id: u64, unbooked: u64) -> u64 {
        // SAFETY: the entry is copied at once, and only this thread changes the map.
        if let Some(&booking) = unsafe { ASSIGNED_IDS.get(id) }
            && booking.window == self.window
        {
            return booking.owner;
        }
        if self.last_old_id == 0 || id <= self.last_old_id {
            return NOBODY;
        }
        if id > self.last_booked_id {
            return unbooked;
        }
        // Binary search for the last run that starts at or before the id.
        let mut bounds = [self.run_count.saturating_sub(RUNS), self.run_count];
        if self.run(bounds[0]).first_id > id {
            return UNSURE;
        }
        repeat(RUN_BITS, |_| {
            let middle = (bounds[0] + bounds[1]) / 2;
            if self.run(middle).first_id <= id {
                bounds[0] = middle;
            } else {
                bounds[1] = middle;
            }
            bounds[1] - bounds[0] > 1
        });
        self.run(bounds[0]).owner
    }

    #[inline(always)]
    fn run(&self, index: u64) -> &Run {
        &self.runs[(index % RUNS) as usize]
    }
}
