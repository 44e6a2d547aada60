//! The memory that a heap is read from, and a small cache in front of it.

use std::{ops::Range, sync::Arc};

/// The address space of a target. Tests give a fake one.
pub trait Memory: Send + Sync {
    /// Fills all of `into`, or returns false.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;

    /// Anonymous read-write mappings, among which V8's pages are.
    fn data_regions(&self) -> Vec<Range<u64>>;
}

/// The kernel's page size, so that a block is readable either as a whole or not at all.
const BLOCK_BYTES: usize = 4096;
/// How much of the heap a reader is about to look at. The number is the size of its cache in blocks,
/// which must be a power of two.
#[derive(Clone, Copy)]
pub enum Reach {
    /// A few objects at a time.
    Glance = 64,
    /// All places.
    Sweep = 512,
    /// Much of the heap. The time of that goes mostly to reading blocks again.
    Walk = 1024,
}

/// Neighbouring blocks have neighbouring slots in groups of this many, which one call can fill.
const GROUP_BLOCKS: u64 = 8;
/// After this many reads with no refresh, the reader is taken to be walking the heap, and reads
/// ahead where it goes from one block to the next.
const READS_OF_A_WALK: u32 = 512;
/// How many maps' instance types are cached. Most objects share a few maps.
const KNOWN_MAPS: usize = 1024;

/// Says which block a slot holds.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Tag {
    block: u64,
    /// The cache's generation when it was read, which is even, plus one if the read failed.
    generation: u64,
}

/// A cache in which each block has two slots to choose from, one in each half. It has a fixed size, can be
/// emptied in constant time, and misses about as often as one of twice the size with no choice.
pub struct Cache {
    memory: Arc<dyn Memory>,
    generation: u64,
    reads: u32,
    last_read: u64,
    tags: Vec<Tag>,
    /// Of each pair of slots, whether the second was used last.
    is_second_newer: Vec<bool>,
    bytes: Vec<u8>,
    /// Maps that were found valid, each with a generation and its instance type.
    maps: Box<[(u64, u64, u16); KNOWN_MAPS]>,
}

/// Hashes a number to a slot. V8's pages are aligned alike, so their headers would otherwise all
/// share a few slots.
#[inline(always)]
fn scatter(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40
}

impl Cache {
    pub fn new(memory: Arc<dyn Memory>, reach: Reach) -> Self {
        let blocks = reach as usize;
        let (tags, bytes) = (vec![Tag::default(); blocks], vec![0; blocks * BLOCK_BYTES]);
        Self {
            memory,
            generation: 2,
            reads: 0,
            last_read: 0,
            tags,
            is_second_newer: vec![false; blocks / 2],
            bytes,
            maps: Box::new([(0, 0, 0); KNOWN_MAPS]),
        }
    }

    pub fn blocks(&self) -> usize {
        self.tags.len()
    }

    pub fn forget(&mut self) {
        (self.generation, self.reads) = (self.generation + 2, 0);
    }

    #[inline(always)]
    pub fn type_in(&self, map: u64) -> Option<u16> {
        let (known, generation, instance_type) = self.maps[scatter(map) as usize % KNOWN_MAPS];
        ((known, generation) == (map, self.generation)).then_some(instance_type)
    }

    pub fn note_type(&mut self, map: u64, instance_type: u16) {
        self.maps[scatter(map) as usize % KNOWN_MAPS] = (map, self.generation, instance_type);
    }

    /// The bytes from `address` to the end of its block.
    #[inline(always)]
    pub fn block_from(&mut self, address: u64) -> Option<&[u8]> {
        let block = address / BLOCK_BYTES as u64;
        let pairs = self.is_second_newer.len();
        let pair = ((scatter(block / GROUP_BLOCKS) * GROUP_BLOCKS) | (block % GROUP_BLOCKS))
            as usize
            & (pairs - 1);
        let wanted = Tag { block, generation: self.generation };
        let mut slot = pair + pairs * usize::from(self.is_second_newer[pair]);
        let is_there = self.tags[slot] == wanted || {
            slot ^= pairs;
            let is_there = self.tags[slot] == wanted || self.fill(block, slot);
            self.is_second_newer[pair] ^= is_there;
            is_there
        };
        is_there.then(|| {
            &self.bytes.as_chunks::<BLOCK_BYTES>().0[slot][address as usize % BLOCK_BYTES..]
        })
    }

    #[inline(never)]
    fn fill(&mut self, block: u64, slot: usize) -> bool {
        let (generation, unreadable) =
            (self.generation, Tag { block, generation: self.generation + 1 });
        if self.tags[slot] == unreadable {
            return false;
        }
        self.reads = self.reads.saturating_add(1);
        let (first, group) = (block - block % GROUP_BLOCKS, slot - slot % GROUP_BLOCKS as usize);
        let slots = group..group + GROUP_BLOCKS as usize;
        let is_next = std::mem::replace(&mut self.last_read, block).abs_diff(block) == 1;
        if self.reads > READS_OF_A_WALK && is_next {
            let is_read = self.memory.read(
                first * BLOCK_BYTES as u64,
                self.bytes.as_chunks_mut::<BLOCK_BYTES>().0[slots.clone()].as_flattened_mut(),
            );
            // A read that fails may have filled a part.
            let tags = self.tags[slots].iter_mut().zip(first..);
            tags.for_each(|(tag, block)| {
                *tag = if is_read { Tag { block, generation } } else { Tag::default() }
            });
            if is_read {
                return true;
            }
        }
        let is_read = self.memory.read(
            block * BLOCK_BYTES as u64,
            &mut self.bytes.as_chunks_mut::<BLOCK_BYTES>().0[slot],
        );
        self.tags[slot] = if is_read { Tag { block, generation } } else { unreadable };
        is_read
    }

    pub fn read(&mut self, mut address: u64, mut into: &mut [u8]) -> bool {
        if into.len() > 4 * BLOCK_BYTES {
            return self.memory.read(address, into);
        }
        while !into.is_empty() {
            let Some(block) = self.block_from(address) else { return false };
            let (now, later) = into.split_at_mut(block.len().min(into.len()));
            now.copy_from_slice(&block[..now.len()]);
            address = address.wrapping_add(now.len() as u64);
            into = later;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use skillspy_testing::seeded;
    use std::sync::atomic::{AtomicU8, Ordering};

    /// Each byte is made of its block's number and a version. Some blocks cannot be read.
    #[derive(Default)]
    struct Blocks(AtomicU8);

    impl Blocks {
        fn byte_at(&self, address: u64) -> Option<u8> {
            let block = address / BLOCK_BYTES as u64;
            (block % 23 != 3).then(|| (block % 251) as u8 ^ self.0.load(Ordering::Relaxed))
        }
    }

    impl Memory for Blocks {
        fn read(&self, address: u64, into: &mut [u8]) -> bool {
            let mut blocks = into.chunks_mut(BLOCK_BYTES).zip((address..).step_by(BLOCK_BYTES));
            blocks.all(|(block, at)| self.byte_at(at).map(|byte| block.fill(byte)).is_some())
        }

        fn data_regions(&self) -> Vec<Range<u64>> {
            Vec::new()
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn it_gives_what_the_memory_has_had_since_it_last_forgot(
            runs in prop::collection::vec((0..400u64, 1..40u64, prop::bool::weighted(0.02)), 0..80),
        ) {
            let memory = Arc::new(Blocks::default());
            let mut cache = Cache::new(memory.clone(), Reach::Glance);
            for (first, count, changes) in runs {
                if changes {
                    memory.0.fetch_add(1, Ordering::Relaxed);
                    cache.forget();
                }
                for address in (first..first + count).map(|block| block * BLOCK_BYTES as u64 + 9) {
                    let found = cache.block_from(address).map(|bytes| bytes[0]);
                    prop_assert_eq!(found, memory.byte_at(address));
                }
            }
        }
    }
}
