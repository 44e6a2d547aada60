//! Hands the users of the requests that a server passes on to the traces of its child processes.

use skillspy_event::{Nanos, bounded::BoundedQueue};
use skillspy_observation::Forwarded;
use std::{
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

/// A child whose trace falls further behind than this loses the users of the oldest requests.
const MAX_KEPT: usize = 1 << 14;

#[derive(Default)]
struct Published {
    /// The latest, since a child is traced only from a moment after its start.
    latest: BoundedQueue<Forwarded, MAX_KEPT>,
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
        for identity in forwarded {
            published.latest.push(identity);
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_observation::identity::Identity;
    use std::{ops::Range, thread};

    fn lines(hashes: Range<u64>) -> Vec<Forwarded> {
        let caller =
            serde_json::from_str(r#"{ "user": "alice", "user_source": "bearer" }"#).unwrap();
        let identity = Identity { caller, claims: Arc::default() };
        hashes
            .map(|line_hash| Forwarded { line_hash, pipe: 1, at_ns: 0, identity: identity.clone() })
            .collect()
    }

    fn take(child: &mut Subscription, at_ns: Nanos, timeout: Duration) -> Vec<u64> {
        child.take_until(at_ns, timeout).iter().map(|line| line.line_hash).collect()
    }

    #[test]
    fn each_child_gets_each_line_once_even_if_it_starts_late() {
        let parent = Arc::<ForwardedIdentities>::default();
        let mut early = Subscription::new(parent.clone());
        parent.publish(lines(0..2), 10);
        assert_eq!(take(&mut early, 10, Duration::ZERO), [0, 1]);
        parent.publish(lines(2..3), 20);
        assert_eq!(take(&mut early, 20, Duration::ZERO), [2]);
        assert_eq!(take(&mut Subscription::new(parent), 20, Duration::ZERO), [0, 1, 2]);
    }

    #[test]
    fn a_child_that_falls_behind_gets_the_latest() {
        let parent = Arc::<ForwardedIdentities>::default();
        let mut child = Subscription::new(parent.clone());
        let end = MAX_KEPT as u64 + 5;
        parent.publish(lines(0..end), 10);
        assert_eq!(take(&mut child, 10, Duration::ZERO), Vec::from_iter(5..end));
    }

    #[test]
    fn a_child_waits_until_the_parent_has_come_as_far() {
        let parent = Arc::<ForwardedIdentities>::default();
        let mut child = Subscription::new(parent.clone());
        let waiting = thread::spawn(move || take(&mut child, 20, Duration::from_secs(60)));
        parent.publish(lines(0..1), 10);
        parent.publish(lines(1..2), 20);
        assert_eq!(waiting.join().unwrap(), [0, 1]);
    }

    #[test]
    fn the_parent_knows_while_a_child_may_wait_for_it() {
        let parent = Arc::<ForwardedIdentities>::default();
        let child = Subscription::new(parent.clone());
        assert!(parent.has_subscribers());
        drop(child);
        assert!(!parent.has_subscribers());
    }
}
