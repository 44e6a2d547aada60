//! Keeps the tests that saturate the machine apart from those whose results depend on its speed.

use std::sync::{Condvar, Mutex};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Saturating,
    TimingSensitive,
}

/// How many of each kind are running.
static RUNNING: Mutex<[usize; 2]> = Mutex::new([0; 2]);
static CHANGED: Condvar = Condvar::new();

/// While it lives, no test of the other kind runs.
pub struct Isolation(Kind);

impl Isolation {
    pub fn of(kind: Kind) -> Self {
        let other = 1 - kind as usize;
        let mut running =
            CHANGED.wait_while(RUNNING.lock().unwrap(), |running| running[other] > 0).unwrap();
        running[kind as usize] += 1;
        Self(kind)
    }
}

impl Drop for Isolation {
    fn drop(&mut self) {
        RUNNING.lock().unwrap()[self.0 as usize] -= 1;
        CHANGED.notify_all();
    }
}

pub fn timing_sensitive() -> Isolation {
    Isolation::of(Kind::TimingSensitive)
}

pub fn saturating() -> Isolation {
    Isolation::of(Kind::Saturating)
}
