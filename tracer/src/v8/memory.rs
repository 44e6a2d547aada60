//! The memory that a heap is read from, and a small cache in front of it.

use std::{ops::Range, sync::Arc};

pub trait Memory: Send + Sync {
    /// Fills all of `into`, or returns false.
    fn read(&self, address: u64, into: &mut [u8]) -> bool;

    /// Anonymous read-write mappings, among which V8's pages are.
    fn data_regions(&self) -> Vec<Range<u64>>;
}

const BLOCK_BYTES: usize = 4096;
/// Powers of two: for walks over much of the heap, and for a few objects at a time.
pub const MANY_BLOCKS: usize = 1024;
pub const FEW_BLOCKS: usize = 64;

#[derive(Clone, Copy, Default)]
struct Tag {
    block: u64,
    generation: u64,
    readable: bool,
}

/// Direct-mapped, so that it has a fixed size and can be emptied in constant time.
pub struct Cache {
    memory: Arc<dyn Memory>,
    generation: u64,
    tags: Vec<Tag>,
    bytes: Vec<u8>,
}

impl Cache {
    pub fn new(memory: Arc<dyn Memory>, blocks: usize) -> Self {
        let (tags, bytes) = (vec![Tag::default(); blocks], vec![0; blocks * BLOCK_BYTES]);
        Self { memory, generation: 1, tags, bytes }
    }

    pub fn forget(&mut self) {
        self.generation += 1;
    }

    /// The bytes from `address` to the end of its block.
    #[inline]
    pub fn block_from(&mut self, address: u64) -> Option<&[u8]> {
        let block = address / BLOCK_BYTES as u64;
        // V8's pages are aligned alike, so their headers would all share a few slots.
        let slot =
            (block.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize & (self.tags.len() - 1);
        let bytes = &mut self.bytes[slot * BLOCK_BYTES..][..BLOCK_BYTES];
        let tag = &mut self.tags[slot];
        if tag.block != block || tag.generation != self.generation {
            let readable = self.memory.read(block * BLOCK_BYTES as u64, bytes);
            *tag = Tag { block, generation: self.generation, readable };
        }
        tag.readable.then(|| &bytes[address as usize % BLOCK_BYTES..])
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
