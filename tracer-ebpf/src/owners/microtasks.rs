//! The owner of each queued microtask. The queue is FIFO, so a job's position identifies it.

use super::reactions::{Reactions, Then};
use crate::{
    abi::owner::{NOBODY, UNSURE},
    bpf::repeat,
    target::{self, build},
};

const JOBS: u64 = 1 << 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Job {
    position: u64,
    /// The owner if the job is a promise reaction that was not booked, and if it is anything else.
    reaction_owner: u64,
    queued_by: u64,
    /// Made on the spot, by `then` on a settled promise.
    immediate: bool,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Microtasks {
    queue: u64,
    /// Positions before this were taken before the queue was first seen.
    first_position: u64,
    next_position: u64,
    finished: u64,
    jobs: [Job; JOBS as usize],
}

impl Microtasks {
    #[inline(always)]
    pub fn reset(&mut self) {
        self.queue = 0;
    }

    /// Called as a microtask starts.
    #[inline(always)]
    pub fn locate(&mut self, queue: u64) {
        if queue != self.queue {
            self.queue = queue;
            self.first_position = self.read_end(true);
            self.next_position = self.first_position;
        }
    }

    /// Books the jobs that were queued since the last call.
    #[inline(always)]
    pub fn book_new(&mut self, queued_by: u64, then: Then, one_is_running: bool) {
        if self.queue == 0 {
            return;
        }
        let (start, end) = (self.next_position, self.read_end(one_is_running));
        if end <= start {
            return;
        }
        self.next_position = end;
        let jobs = &mut self.jobs;
        repeat((end - start).min(JOBS), |index| {
            let position = start + index;
            let immediate = then.was_settled && index == 0;
            let reaction_owner = then.queued_for;
            jobs[(position % JOBS) as usize] =
                Job { position, reaction_owner, queued_by, immediate };
            true
        });
    }

    /// The owner of `task`, which starts now.
    #[inline(always)]
    pub fn owner_of(&self, task: u64, reactions: &Reactions) -> u64 {
        // The two reaction job types, fulfill and reject, come first.
        let is_reaction = target::instance_type(task).wrapping_sub(build!(first_job_type)) < 2;
        let booked = if is_reaction { reactions.take(task) } else { None };
        let job = &self.jobs[(self.finished % JOBS) as usize];
        if self.finished < self.first_position {
            return booked.unwrap_or(NOBODY);
        }
        if job.position != self.finished {
            return booked.unwrap_or(UNSURE);
        }
        match booked {
            // A booking at an immediate job's address was left by a reaction that died unused.
            Some(owner) if !job.immediate => owner,
            _ if is_reaction => job.reaction_owner,
            _ => job.queued_by,
        }
    }

    /// The position that the next job will get. A running job is neither queued nor finished.
    #[inline(always)]
    fn read_end(&mut self, one_is_running: bool) -> u64 {
        let [size, _capacity, _start, _ring, finished] = target::words(self.queue + 8);
        self.finished = finished;
        finished + size + u64::from(one_is_running)
    }
}
