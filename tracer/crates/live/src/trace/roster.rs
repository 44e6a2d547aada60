//! The threads of one process that have traces. The traces share its traps, and so its budget.

use crate::target::threads::Thread;
use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

/// Beside a thread that serves, one that does not gets this much of the budget, for Math.random.
const IDLE_WEIGHT: f64 = 0.2;

/// One traced thread.
#[derive(Clone, Copy)]
pub struct Member {
    pub thread: Thread,
    /// A Worker's `threadId`, or `None` for the main thread.
    pub worker: Option<u32>,
    /// A bit for each group of probes that is on in its trace.
    pub groups: u32,
    pub serves: bool,
}

/// All traced threads at one moment, by their ids in the target's PID namespace.
#[derive(Clone, Default)]
pub struct Members(BTreeMap<u32, Member>);

/// What all traces of a process can read and write. No one holds its lock for more than a copy.
#[derive(Default)]
pub struct Roster {
    members: Mutex<Members>,
    has_workers: AtomicBool,
    /// The latest thread that served a request with no trace, as `abi::serving_thread` packs it.
    untraced_server: AtomicU64,
    /// How many searches for Workers have ended that were the first, or that started a trace.
    searches: AtomicU64,
}

impl Members {
    pub fn contains(&self, thread: Thread) -> bool {
        self.0.contains_key(&thread.inner_id)
    }

    pub fn workers(&self) -> BTreeSet<u32> {
        self.0.values().filter_map(|member| member.worker).collect()
    }

    pub fn groups(&self) -> BTreeMap<u32, u32> {
        self.0.iter().map(|(&id, member)| (id, member.groups)).collect()
    }

    /// The part of the process's budget that a member gets.
    pub fn part_of(&self, member: &Member) -> f64 {
        let weight = |member: &Member| if member.serves { 1.0 } else { IDLE_WEIGHT };
        weight(member) / self.0.values().map(weight).sum::<f64>().max(weight(member))
    }
}

impl Roster {
    fn lock(&self) -> MutexGuard<'_, Members> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn members(&self) -> Members {
        self.lock().clone()
    }

    pub fn update(&self, member: Member) {
        self.lock().0.insert(member.thread.inner_id, member);
    }

    pub fn remove(&self, thread: Thread) {
        self.lock().0.remove(&thread.inner_id);
    }

    /// Whether the process has had a Worker of any kind.
    pub fn has_workers(&self) -> bool {
        self.has_workers.load(Ordering::Relaxed)
    }

    pub fn note_workers(&self) {
        self.has_workers.store(true, Ordering::Relaxed);
    }

    pub fn note_untraced_server(&self, packed: u64) {
        self.untraced_server.store(packed, Ordering::Relaxed);
    }

    /// The thread's id in the target's PID namespace, and its stack pointer.
    pub fn take_untraced_server(&self) -> Option<(u32, u64)> {
        let packed = self.untraced_server.swap(0, Ordering::Relaxed);
        (packed != 0).then(|| skillspy_abi::serving_thread::unpack(packed))
    }

    pub fn searches(&self) -> u64 {
        self.searches.load(Ordering::Acquire)
    }

    pub fn count_search(&self) {
        self.searches.fetch_add(1, Ordering::Release);
    }
}

#[test]
fn the_threads_that_serve_share_most_of_the_budget() {
    let member = |id: u32, serves| {
        let thread = Thread { id: id.try_into().unwrap(), inner_id: id };
        Member { thread, worker: (id > 1).then_some(id), groups: 0, serves }
    };
    let (roster, all) = (Roster::default(), [member(1, false), member(2, true), member(3, true)]);
    roster.update(all[0]);
    assert_eq!(roster.members().part_of(&all[0]), 1.0);
    all.into_iter().for_each(|member| roster.update(member));
    assert_eq!(
        all.map(|member| (110.0 * roster.members().part_of(&member)).round()),
        [10.0, 50.0, 50.0]
    );
}
