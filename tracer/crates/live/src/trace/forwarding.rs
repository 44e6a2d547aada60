//! Hands the users of the requests that a server passes on to the traces of its child processes.

use skillspy_event::Nanos;
use skillspy_observation::Forwarded;
use std::{
    collections::VecDeque,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

const MAX_KEPT: usize = 1 << 14;

#[derive(Default)]
struct Published {
    /// The latest, since a child is traced only from a moment after its start.
    latest: VecDeque<Forwarded>,
    total: usize,
    /// All that the parent wrote before this time has been published.
    complete_ns: Nanos,
    subscribers: usize,
}

/// The parent's trace writes it, and each child's reads all of it.
#[derive(Default)]
pub struct ForwardedIdentities {
    published: Mutex<Published>,
    progress: Condvar,
}

impl ForwardedIdentities {
    fn lock(&self) -> MutexGuard<'_, Published> {
        self.published.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn has_subscribers(&self) -> bool {
        self.lock().subscribers > 0
    }

    pub fn publish(&self, forwarded: Vec<Forwarded>, complete_ns: Nanos) {
        let mut published = self.lock();
        published.total += forwarded.len();
        published.complete_ns = complete_ns;
        published.latest.extend(forwarded);
        let excess = published.latest.len().saturating_sub(MAX_KEPT);
        published.latest.drain(..excess);
        self.progress.notify_all();
    }
}

/// One child's position in what its parent has published.
pub struct Subscription {
    source: Arc<ForwardedIdentities>,
    taken: usize,
}

impl Subscription {
    pub fn new(source: Arc<ForwardedIdentities>) -> Self {
        source.lock().subscribers += 1;
        Self { source, taken: 0 }
    }

    /// What is new, once the parent's trace has come as far as `at_ns`, or after `timeout`.
    pub fn take_until(&mut self, at_ns: Nanos, timeout: Duration) -> Vec<Forwarded> {
        let published = self.source.lock();
        let waited = self
            .source
            .progress
            .wait_timeout_while(published, timeout, |now| now.complete_ns < at_ns);
        let (published, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let new = published.total - std::mem::replace(&mut self.taken, published.total);
        published.latest.range(published.latest.len().saturating_sub(new)..).cloned().collect()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.source.lock().subscribers -= 1;
    }
}
