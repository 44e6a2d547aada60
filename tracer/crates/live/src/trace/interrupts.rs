//! What takes the probes off from outside. The control thread reads these itself, so the probes come
//! off even while the thread that writes the output is blocked.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

/// The flags and the deadline that stop or suspend a trace. Clones share them.
#[derive(Clone, Default)]
pub struct Interrupts {
    /// Signal handlers set these two.
    pub stop: Arc<AtomicBool>,
    pub suspend: Arc<AtomicBool>,
    pub deadline: Arc<OnceLock<Instant>>,
}

impl Interrupts {
    pub fn should_stop(&self) -> bool {
        self.stop.load(Ordering::Relaxed)
            || self.deadline.get().is_some_and(|&deadline| Instant::now() >= deadline)
    }

    pub fn should_suspend(&self) -> bool {
        self.suspend.load(Ordering::Relaxed)
    }
}
