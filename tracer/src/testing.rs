//! Helpers for the unit tests.

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(0x5c11), failure_persistence: None, ..Config::default() }
}

/// Splits `bytes` at each cut, taken modulo their length.
pub fn pieces<'a>(bytes: &'a [u8], cuts: &[usize]) -> Vec<&'a [u8]> {
    let inner = cuts.iter().map(|cut| cut % (bytes.len() + 1));
    let mut ends: Vec<usize> = inner.chain([0, bytes.len()]).collect();
    ends.sort_unstable();
    ends.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect()
}
