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
