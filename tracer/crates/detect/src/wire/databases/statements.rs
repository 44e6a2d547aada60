//! What a connection has prepared or opened, by its name or id.

use super::{pairs::Weight, values::OVERHEAD_BYTES};
use skillspy_event::bounded::BoundedMap;
use std::hash::Hash;

/// For each connection. An evicted statement is read like one that was prepared before the attach.
const MAX_STATEMENTS: usize = 1024;
const MAX_STATEMENT_BYTES: usize = 1 << 20;

/// Evicts the least recently used. The newest entry stays, however large it is.
pub struct Statements<Key, Value> {
    entries: BoundedMap<Key, (Value, usize), MAX_STATEMENTS>,
    weight: usize,
}

impl<Key, Value> Default for Statements<Key, Value> {
    fn default() -> Self {
        Self { entries: BoundedMap::default(), weight: 0 }
    }
}

impl<Key: Copy + Eq + Hash, Value: Weight> Statements<Key, Value> {
    pub fn buffered(&self) -> usize {
        self.weight
    }

    pub fn insert(&mut self, key: Key, value: Value) {
        self.remove(key);
        let weight = value.weight() + OVERHEAD_BYTES;
        while let Some((&oldest, _)) = self.entries.front()
            && (self.entries.is_full() || self.weight + weight > MAX_STATEMENT_BYTES)
        {
            self.remove(oldest);
        }
        self.weight += weight;
        self.entries.insert(key, (value, weight));
    }

    pub fn get(&mut self, key: Key) -> Option<&Value> {
        self.entries.refresh(&key).map(|(value, _)| &*value)
    }

    pub fn remove(&mut self, key: Key) -> Option<Value> {
        let (value, weight) = self.entries.remove(&key)?;
        self.weight -= weight;
        Some(value)
    }
}
