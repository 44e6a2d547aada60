//! One bit for each word of the parts of the heap that a walk has touched.

use rustc_hash::FxHashMap;

const CHUNK_BYTES: u64 = 32 << 10;

#[derive(Default)]
pub struct Marks(FxHashMap<u64, Box<[u64; CHUNK_BYTES as usize / 8 / 64]>>);

fn position(address: u64) -> (usize, u64) {
    let word = address % CHUNK_BYTES / 8;
    (word as usize / 64, 1 << (word % 64))
}

impl Marks {
    /// Returns whether it is new.
    #[inline]
    pub fn insert(&mut self, address: u64) -> bool {
        let (index, bit) = position(address);
        let bits =
            &mut self.0.entry(address / CHUNK_BYTES).or_insert_with(|| Box::new([0; _]))[index];
        std::mem::replace(bits, *bits | bit) & bit == 0
    }

    #[inline]
    pub fn contains(&self, address: u64) -> bool {
        let (index, bit) = position(address);
        self.0.get(&(address / CHUNK_BYTES)).is_some_and(|bits| bits[index] & bit != 0)
    }
}
