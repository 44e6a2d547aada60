//! The owner of each pending promise reaction, by its address. V8 reuses the object as the microtask.

use super::Booking;
use crate::{
    bpf::{for_each, repeat},
    layout::v8::{
        HEAP_OBJECT_TAG, OBJECT_MAP, PROMISE_REACTIONS, PROMISE_STATUS_MASK, REACTION_JOB_TYPES,
        SMI_SHIFT,
    },
    output,
    target::{self, build, field},
};
use aya_ebpf::{macros::map, maps::HashMap};
use skillspy_abi::{owner::NOBODY, slot};

const CAPACITY: usize = 1 << 14;
/// Most reactions run at once, and never get past a table of this size to the slower hash map.
const RECENT: usize = 128;
/// Not 0, and no pointer either.
const NO_PROMISE: u64 = 2;

#[map]
static REACTIONS: HashMap<u64, Booking> = HashMap::with_max_entries(CAPACITY as u32, 0);

/// What became of the `then` that opened a stretch.
#[derive(Clone, Copy)]
pub struct Then {
    /// Its caller if its job was queued within the stretch. Else nobody: a reaction that is neither
    /// booked nor explained this way is older than the window, or is V8's own, as in `Promise.all`.
    pub queued_for: u64,
    pub was_settled: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Entry {
    address: u64,
    owner: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Reactions {
    window: u64,
    /// The promise that `then` was last called on, until its new reaction is booked.
    promise: u64,
    previous_head: u64,
    caller: u64,
    was_settled: bool,
    overflowed: bool,
    /// Empty where the address is 0.
    recent: [Entry; RECENT],
    moved_count: usize,
    moved: [Entry; CAPACITY],
}

/// The newest reaction of a promise, and whether it has settled.
#[inline(always)]
fn inspect(promise: u64) -> (u64, bool) {
    let [head, flags] = target::fields(promise, PROMISE_REACTIONS);
    (head, flags >> SMI_SHIFT & PROMISE_STATUS_MASK != 0)
}

/// Where an object is now. A moved object's map word is its new address, untagged.
#[inline(always)]
fn forwarded(object: u64) -> u64 {
    if object & HEAP_OBJECT_TAG == 0 {
        return object;
    }
    match field(object, OBJECT_MAP) {
        address if address != 0 && address & HEAP_OBJECT_TAG == 0 => address + HEAP_OBJECT_TAG,
        _ => object,
    }
}

impl Reactions {
    #[inline(always)]
    pub fn reset(&mut self, window: u64) {
        self.window = window;
        self.promise = 0;
        repeat(RECENT as u64, |index| {
            self.recent[index as usize % RECENT].address = 0;
            true
        });
    }

    /// A reaction is about to be added, before any other code can run.
    #[inline(always)]
    pub fn expect_at_once(&mut self, promise: u64, is_pending: bool, caller: u64) {
        (self.promise, self.caller) = (promise, caller);
        (self.previous_head, self.was_settled) = (0, !is_pending);
    }

    /// `then` is about to add a reaction, perhaps after a subclass's constructor has run.
    #[inline(always)]
    pub fn expect(&mut self, promise: u64, caller: u64) {
        self.promise = promise;
        self.caller = caller;
        (self.previous_head, self.was_settled) = inspect(promise);
    }

    /// A job is about to be queued, as if by `then` on a settled promise.
    #[inline(always)]
    pub fn expect_settled(&mut self, caller: u64) {
        (self.promise, self.caller, self.was_settled) = (NO_PROMISE, caller, true);
    }

    #[inline(always)]
    pub fn book_expected(&mut self) -> Then {
        let not_queued = Then { queued_for: NOBODY, was_settled: false };
        if self.promise == 0 {
            return not_queued;
        }
        let (head, settled) = if self.was_settled { (0, true) } else { inspect(self.promise) };
        if settled {
            self.promise = 0;
            return Then { queued_for: self.caller, was_settled: self.was_settled };
        }
        if head != self.previous_head {
            self.promise = 0;
            let new = Entry { address: head, owner: self.caller };
            let old = core::mem::replace(self.recent_at(head), new);
            if old.address != 0 && old.address != head {
                self.book(old.address, old.owner);
            }
        }
        not_queued
    }

    #[inline(always)]
    pub fn take_or(&mut self, task: u64, otherwise: u64) -> u64 {
        let recent = self.recent_at(task);
        if recent.address == task {
            recent.address = 0;
            return recent.owner;
        }
        // SAFETY: the entry is copied at once, and only this thread changes the map.
        let Some(&booking) = (unsafe { REACTIONS.get(task) }) else { return otherwise };
        let _ = REACTIONS.remove(task);
        if booking.window == self.window { booking.owner } else { otherwise }
    }

    /// Called while a collection's forwarding addresses are still in place.
    #[inline(always)]
    pub fn follow_moves(&mut self) {
        self.promise = forwarded(self.promise);
        self.previous_head = forwarded(self.previous_head);
        repeat(RECENT as u64, |index| {
            let recent = &mut self.recent[index as usize % RECENT];
            let (address, owner) = (core::mem::take(&mut recent.address), recent.owner);
            if address != 0 {
                self.book(address, owner);
            }
            true
        });
        // A full table is mostly reactions that will never run. Starting over is a loss, once.
        if self.overflowed {
            output::count(slot::LOST_OTHER);
        }
        self.moved_count = 0;
        // SAFETY: the key and value types are those of `REACTIONS`.
        unsafe {
            for_each(&REACTIONS, |&address: &u64, booking: &Booking| {
                self.sort_out(address, *booking)
            });
        }
        self.overflowed = false;
        // Added only now, because a new address may be another entry's old one.
        repeat(self.moved_count as u64, |index| {
            let moved = self.moved[index as usize % CAPACITY];
            self.book(moved.address, moved.owner);
            true
        });
    }

    #[inline(always)]
    fn recent_at(&mut self, address: u64) -> &mut Entry {
        &mut self.recent[(address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize % RECENT]
    }

    #[inline(always)]
    fn sort_out(&mut self, address: u64, booking: Booking) {
        let map_word = field(address, OBJECT_MAP);
        // V8 pins an object by forwarding it to itself.
        let pinned = map_word + HEAP_OBJECT_TAG == address;
        let now_at =
            if map_word & HEAP_OBJECT_TAG == 0 { map_word + HEAP_OBJECT_TAG } else { address };
        let alive = pinned || {
            let found = target::instance_type(now_at);
            found == build!(promise_reaction_type)
                || found.wrapping_sub(build!(first_job_type)) < REACTION_JOB_TYPES
        };
        let keep = alive && booking.window == self.window && !self.overflowed;
        if keep && now_at == address {
            return;
        }
        if keep {
            self.moved[self.moved_count % CAPACITY] =
                Entry { address: now_at, owner: booking.owner };
            self.moved_count += 1;
        }
        let _ = REACTIONS.remove(address);
    }

    #[inline(always)]
    fn book(&mut self, reaction: u64, owner: u64) {
        if REACTIONS.insert(reaction, Booking { owner, window: self.window }, 0).is_err() {
            self.overflowed = true;
            output::count(slot::LOST_OTHER);
        }
    }
}
