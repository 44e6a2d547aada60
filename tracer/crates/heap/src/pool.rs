//! What the traces of one tracer would each work out alike, kept once for as long as any uses it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError, Weak},
};

pub struct Pool<T>(Mutex<BTreeMap<[u8; 32], Weak<T>>>);

impl<T> Pool<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    /// `input` is all that `make` works from.
    pub fn get(&self, input: &[u8], make: impl FnOnce() -> T) -> Arc<T> {
        let (key, lock) = (*blake3::hash(input).as_bytes(), || {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        });
        if let Some(known) = lock().get(&key).and_then(Weak::upgrade) {
            return known;
        }
        let (made, mut all) = (Arc::new(make()), lock());
        if all.len().is_multiple_of(1024) {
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
