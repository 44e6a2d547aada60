//! Shares what is computed from the same input, such as the outline of a script that many traced
//! processes run.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

/// Unused entries are removed each time that this many have been added, which spreads the cost.
const SWEEP_INTERVAL: usize = 1024;

/// Results by the hash of their input. It keeps one only for as long as something else uses it.
pub struct Pool<T>(Mutex<BTreeMap<[u8; 32], Weak<T>>>);

impl<T> Default for Pool<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Pool<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// The result for `input`, which must be all that `make` depends on.
    pub fn get(&self, input: &[u8], make: impl FnOnce() -> T) -> Arc<T> {
        let key = *blake3::hash(input).as_bytes();
        let lock = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = lock().get(&key).and_then(Weak::upgrade) {
            return known;
        }
        let made = Arc::new(make());
        let mut all = lock();
        if all.len().is_multiple_of(SWEEP_INTERVAL) {
            all.retain(|_, known| known.strong_count() > 0);
        }
        all.insert(key, Arc::downgrade(&made));
        made
    }
}

#[test]
fn a_result_is_shared_for_as_long_as_it_is_used() {
    let pool = Pool::new();
    let first = pool.get(b"input", || 1);
    assert_eq!([*pool.get(b"input", || 2), *pool.get(b"other", || 3)], [1, 3]);
    drop(first);
    assert_eq!(*pool.get(b"input", || 4), 4);
}
