//! Lists the threads that may be Workers, as seldom as it can.

use crate::target::{
    Process,
    threads::{self, Thread},
};
use skillspy_event::Nanos;
use std::num::NonZeroU32;

const INTERVAL_NS: Nanos = 200_000_000;
/// A thread gets its name after its start, so the names are also read now and then with no new thread.
const NAMES_INTERVAL_NS: Nanos = 5_000_000_000;

/// The latest list.
#[derive(Default)]
pub struct PossibleWorkers {
    next_ns: Nanos,
    next_names_ns: Nanos,
    ids: Vec<NonZeroU32>,
    threads: Vec<Thread>,
}

impl PossibleWorkers {
    /// `None` until it is time for another look.
    pub fn list_if_due(&mut self, process: &Process, now_ns: Nanos) -> Option<&[Thread]> {
        if now_ns < self.next_ns {
            return None;
        }
        self.next_ns = now_ns + INTERVAL_NS;
        let ids = threads::ids(process);
        if ids != self.ids || now_ns >= self.next_names_ns {
            (self.ids, self.threads) = (ids, threads::possible_workers(process));
            self.next_names_ns = now_ns + NAMES_INTERVAL_NS;
        }
        Some(&self.threads)
    }
}

#[test]
fn a_new_thread_is_listed_at_the_next_look_and_not_after_its_exit() {
    use std::{sync::mpsc::channel, thread};

    let process = Process::open(std::process::id()).unwrap();
    let mut workers = PossibleWorkers::default();
    assert!(workers.list_if_due(&process, 0).is_some());
    assert!(workers.list_if_due(&process, INTERVAL_NS - 1).is_none());

    let ((send_id, id), (end, ended)) = (channel(), channel::<()>());
    let worker = thread::spawn(move || {
        send_id.send(rustix::thread::gettid().as_raw_pid() as u32).unwrap();
        ended.recv().unwrap_err()
    });
    let id = id.recv().unwrap();
    let mut is_listed = |now_ns| {
        workers.list_if_due(&process, now_ns).unwrap().iter().any(|thread| thread.id.get() == id)
    };
    assert!(is_listed(INTERVAL_NS));
    drop(end);
    worker.join().unwrap();
    // The kernel wakes the joining thread just before it removes the other.
    while process.proc_path(&format!("task/{id}")).exists() {
        thread::yield_now();
    }
    assert!(!is_listed(2 * INTERVAL_NS));
}
