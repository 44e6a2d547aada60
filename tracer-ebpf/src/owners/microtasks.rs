//! The owner of each queued microtask. The queue is FIFO, so a job's position identifies it.

use super::reactions::{Reactions, Then};
use crate::{
    bpf::repeat,
    layout::v8::{MICROTASK_QUEUE_SIZE, REACTION_JOB_TYPES},
    target::{self, build},
};
use skillspy_abi::owner::{NOBODY, UNSURE};

const JOBS: u64 = 1 << 14;

#[repr(C)]
#[derive(Clone, Copy)]
struct Job {
    position: u64,
    /// The owner if the job is a promise reaction that was not booked, and if it is anything else.
    reaction_owner: u64,
    queued_by: u64,
    /// Made at once, by `then` on a settled promise.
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
        let (jobs, reaction_owner) = (&mut self.jobs, then.queued_for);
        let job = |position, immediate| Job { position, reaction_owner, queued_by, immediate };
        jobs[(start % JOBS) as usize] = job(start, then.was_settled);
        if end - start > 1 {
            repeat((end - start).min(JOBS) - 1, |index| {
                let position = start + 1 + index;
                jobs[(position % JOBS) as usize] = job(position, false);
                true
            });
        }
    }

    /// The owner of `task`, which starts now.
    #[inline(always)]
    pub fn owner_of(&self, task: u64, task_type: u64, reactions: &mut Reactions) -> u64 {
        let is_reaction = task_type.wrapping_sub(build!(first_job_type)) < REACTION_JOB_TYPES;
        let job = &self.jobs[(self.finished % JOBS) as usize];
        let is_known = self.finished >= self.first_position && job.position == self.finished;
        // A booking at an immediate job's address was left by a reaction that died unused.
        let may_be_booked = is_reaction && !(is_known && job.immediate);
        let otherwise = match (is_known, is_reaction) {
            (true, true) => job.reaction_owner,
            (true, false) => job.queued_by,
            _ if self.finished < self.first_position => NOBODY,
            _ => UNSURE,
        };
        if may_be_booked { reactions.take_or(task, otherwise) } else { otherwise }
    }

    /// The position that the next job will get. A running job is neither queued nor finished.
    #[inline(always)]
    fn read_end(&mut self, one_is_running: bool) -> u64 {
        let [size, _capacity, _start, _ring, finished] =
            target::words(self.queue + MICROTASK_QUEUE_SIZE);
        self.finished = finished;
        finished + size + u64::from(one_is_running)
    }
}
