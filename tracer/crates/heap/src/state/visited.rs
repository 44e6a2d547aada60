//! One bit for each word of the parts of the heap that a walk has touched.

use rustc_hash::FxHashMap;
use std::cell::Cell;

/// Bits are allocated for this much of the heap at a time.
const CHUNK_BYTES: u64 = 32 << 10;
/// Objects that point to each other are often close, so a few chunks serve most lookups.
const RECENT: usize = 16;

/// A set of addresses, as a bitmap.
#[derive(Default)]
pub struct VisitedSet {
    bits: Vec<[u64; CHUNK_BYTES as usize / 8 / 64]>,
    /// Where each chunk's bits are.
    indexes: FxHashMap<u64, usize>,
    /// A cache of `indexes`. Its entries start as chunk 0, in which no object is.
    recent: [Cell<(u64, usize)>; RECENT],
}

fn position(address: u64) -> (usize, u64) {
    let word = address % CHUNK_BYTES / 8;
    (word as usize / 64, 1 << (word % 64))
}

impl VisitedSet {
    #[inline(always)]
    fn index_of(&self, chunk: u64) -> Option<usize> {
        let recent = &self.recent[chunk as usize % RECENT];
        if recent.get().0 != chunk || chunk == 0 {
            recent.set((chunk, *self.indexes.get(&chunk)?));
        }
        Some(recent.get().1)
    }

    /// Returns whether it is new.
    #[inline]
    pub fn insert(&mut self, address: u64) -> bool {
        let (chunk, (word, bit)) = (address / CHUNK_BYTES, position(address));
        let index = self.index_of(chunk).unwrap_or_else(|| {
            self.indexes.insert(chunk, self.bits.len());
            self.bits.push([0; _]);
            self.bits.len() - 1
        });
        let bits = &mut self.bits[index][word];
        std::mem::replace(bits, *bits | bit) & bit == 0
    }

    #[inline]
    pub fn contains(&self, address: u64) -> bool {
        let (word, bit) = position(address);
        self.index_of(address / CHUNK_BYTES).is_some_and(|index| self.bits[index][word] & bit != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_agrees_with_a_set_of_words(words in prop::collection::vec((0..40u64, 0..130u64), 0..300)) {
            let mut visited = VisitedSet::default();
            let mut expected = std::collections::BTreeSet::new();
            for (chunk, word) in words {
                let address = chunk * CHUNK_BYTES + 8 * word + 1;
                prop_assert_eq!(visited.contains(address), expected.contains(&address));
                prop_assert_eq!(visited.insert(address), expected.insert(address));
            }
        }
    }
}
