//! Tables with a limit, which count what they drop.
//!
//! The target and its clients decide how much there is to remember, so every table needs a limit. A
//! full table either evicts its oldest entry or refuses the new one, and the method that adds says
//! which. Both types dereference to the collection inside, for reading only.

use hashlink::LinkedHashMap;
use std::{borrow::Borrow, collections::VecDeque, hash::Hash, ops::Deref};

/// A map of at most `LIMIT` entries, which iterates from the oldest to the newest.
pub struct BoundedMap<K, V, const LIMIT: usize> {
    entries: LinkedHashMap<K, V>,
    dropped: u64,
}

impl<K: Clone + Eq + Hash, V: Clone, const LIMIT: usize> Clone for BoundedMap<K, V, LIMIT> {
    fn clone(&self) -> Self {
        Self { entries: self.entries.clone(), dropped: self.dropped }
    }
}

impl<K, V, const LIMIT: usize> Default for BoundedMap<K, V, LIMIT> {
    fn default() -> Self {
        const { assert!(LIMIT > 0) };
        Self { entries: LinkedHashMap::new(), dropped: 0 }
    }
}

impl<K, V, const LIMIT: usize> Deref for BoundedMap<K, V, LIMIT> {
    type Target = LinkedHashMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<K: Eq + Hash, V, const LIMIT: usize> BoundedMap<K, V, LIMIT> {
    pub fn is_full(&self) -> bool {
        self.entries.len() >= LIMIT
    }

    /// Makes this the newest entry. Returns the oldest value if that had to make room.
    pub fn insert(&mut self, key: K, value: V) -> Option<V> {
        let evicted = self.make_room_for(&key);
        self.entries.insert(key, value);
        evicted
    }

    /// Makes the key's entry the newest. A new one evicts the oldest if it has to.
    pub fn get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> &mut V {
        self.make_room_for(&key);
        self.entries.entry(key).or_insert_with(make)
    }

    /// As `get_or_insert_with`, but a full map refuses a new key.
    pub fn try_get_or_insert_with(&mut self, key: K, make: impl FnOnce() -> V) -> Option<&mut V> {
        if self.lacks_room_for(&key) {
            self.dropped += 1;
            return None;
        }
        Some(self.entries.entry(key).or_insert_with(make))
    }

    /// Leaves the entry's age as it is.
    pub fn get_mut<Q: Eq + Hash + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.entries.get_mut(key)
    }

    /// Makes the entry the newest, so that the map evicts the least recently used.
    pub fn refresh<Q: Eq + Hash + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.entries.to_back(key)
    }

    pub fn remove<Q: Eq + Hash + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        self.entries.remove(key)
    }

    pub fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = (&K, &mut V)> {
        self.entries.iter_mut()
    }

    pub fn values_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut V> {
        self.entries.values_mut()
    }

    pub fn retain(&mut self, keep: impl FnMut(&K, &mut V) -> bool) {
        self.entries.retain(keep);
    }

    pub fn drain(&mut self) -> impl Iterator<Item = (K, V)> {
        self.entries.drain()
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    /// How many entries were evicted or refused since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    fn lacks_room_for(&self, key: &K) -> bool {
        self.is_full() && !self.entries.contains_key(key)
    }

    fn make_room_for(&mut self, key: &K) -> Option<V> {
        if !self.lacks_room_for(key) {
            return None;
        }
        self.dropped += 1;
        self.entries.pop_front().map(|(_, value)| value)
    }
}

/// A queue of at most `LIMIT` items, the oldest at its front.
#[derive(Clone)]
pub struct BoundedQueue<T, const LIMIT: usize> {
    items: VecDeque<T>,
    dropped: u64,
}

impl<T, const LIMIT: usize> Default for BoundedQueue<T, LIMIT> {
    fn default() -> Self {
        const { assert!(LIMIT > 0) };
        Self { items: VecDeque::new(), dropped: 0 }
    }
}

impl<T, const LIMIT: usize> Deref for BoundedQueue<T, LIMIT> {
    type Target = VecDeque<T>;

    fn deref(&self) -> &Self::Target {
        &self.items
    }
}

impl<T, const LIMIT: usize> IntoIterator for BoundedQueue<T, LIMIT> {
    type Item = T;
    type IntoIter = std::collections::vec_deque::IntoIter<T>;

    fn into_iter(self) -> Self::IntoIter {
        self.items.into_iter()
    }
}

impl<T, const LIMIT: usize> BoundedQueue<T, LIMIT> {
    pub fn is_full(&self) -> bool {
        self.items.len() >= LIMIT
    }

    /// Returns the oldest item if that had to make room.
    pub fn push(&mut self, item: T) -> Option<T> {
        let evicted = if self.is_full() { self.items.pop_front() } else { None };
        self.dropped += u64::from(evicted.is_some());
        self.push_back(item);
        evicted
    }

    /// A full queue refuses the item. Returns whether it was added.
    pub fn try_push(&mut self, item: T) -> bool {
        if self.is_full() {
            self.dropped += 1;
            return false;
        }
        self.push_back(item);
        true
    }

    /// Adds the item unless the queue has it already, or is full.
    pub fn try_push_unique(&mut self, item: T) -> bool
    where
        T: PartialEq,
    {
        !self.items.contains(&item) && self.try_push(item)
    }

    pub fn pop_front_if(&mut self, is_due: impl FnOnce(&mut T) -> bool) -> Option<T> {
        self.items.pop_front_if(is_due)
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.items.get_mut(index)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut()
    }

    pub fn remove(&mut self, index: usize) -> Option<T> {
        self.items.remove(index)
    }

    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.items.retain(keep);
    }

    pub fn clear(&mut self) {
        self.items.clear();
    }

    pub fn make_contiguous(&mut self) -> &mut [T] {
        self.items.make_contiguous()
    }

    /// How many items were evicted or refused since the last call.
    pub fn take_dropped(&mut self) -> u64 {
        std::mem::take(&mut self.dropped)
    }

    /// Many queues never get a second item, so the first takes no more room than it needs.
    fn push_back(&mut self, item: T) {
        if self.items.capacity() == 0 {
            self.items.reserve_exact(1);
        }
        self.items.push_back(item);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    fn full_map() -> BoundedMap<char, u32, 2> {
        let mut map = BoundedMap::default();
        map.insert('a', 1);
        map.insert('b', 2);
        map
    }

    fn keys(map: &BoundedMap<char, u32, 2>) -> String {
        map.keys().collect()
    }

    #[test]
    fn a_full_map_evicts_its_oldest_entry_only_for_a_new_key() {
        let mut map = full_map();
        assert_eq!(map.insert('a', 3), None);
        assert_eq!(map.insert('c', 4), Some(2));
        assert_eq!(keys(&map), "ac");
        assert_eq!([map.take_dropped(), map.take_dropped()], [1, 0]);
    }

    #[test]
    fn a_full_map_can_refuse_new_keys_and_still_update_known_ones() {
        let mut map = full_map();
        assert_eq!(map.try_get_or_insert_with('c', || 3), None);
        assert_eq!(map.try_get_or_insert_with('b', || 9), Some(&mut 2));
        assert_eq!((keys(&map), map.take_dropped()), ("ab".into(), 1));
    }

    #[test]
    fn refreshing_an_entry_saves_it_and_reading_it_does_not() {
        let mut map = full_map();
        map.get_mut(&'a');
        assert_eq!(keys(&map), "ab");
        map.refresh(&'a');
        map.get_or_insert_with('c', || 3);
        assert_eq!(keys(&map), "ac");
    }

    #[test]
    fn a_full_queue_evicts_or_refuses_and_a_duplicate_is_no_drop() {
        let mut queue = BoundedQueue::<u32, 2>::default();
        assert_eq!([1, 2, 3].map(|item| queue.push(item)), [None, None, Some(1)]);
        assert!(!queue.try_push(4));
        assert!(!queue.try_push_unique(3));
        assert_eq!(*queue, [2, 3]);
        assert_eq!(queue.take_dropped(), 2);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_map_keeps_the_most_recent_keys(keys in prop::collection::vec(0..12u8, 0..60)) {
            let mut map = BoundedMap::<u8, (), 5>::default();
            let mut recent = Vec::new();
            let mut added = 0;
            for key in keys {
                added += u64::from(!map.contains_key(&key));
                map.insert(key, ());
                recent.retain(|known| *known != key);
                recent.push(key);
            }
            let kept: Vec<u8> = map.keys().copied().collect();
            prop_assert_eq!(&kept[..], &recent[recent.len().saturating_sub(5)..]);
            prop_assert_eq!(map.take_dropped() + kept.len() as u64, added);
        }

        #[test]
        fn a_queue_counts_every_item_that_it_does_not_keep(evicts: Vec<bool>) {
            let mut queue = BoundedQueue::<usize, 5>::default();
            for (item, &evict) in evicts.iter().enumerate() {
                if evict {
                    queue.push(item);
                } else {
                    queue.try_push(item);
                }
            }
            prop_assert!(queue.iter().is_sorted());
            prop_assert_eq!(queue.len(), evicts.len().min(5));
            prop_assert_eq!(queue.take_dropped() as usize + queue.len(), evicts.len());
        }
    }
}
