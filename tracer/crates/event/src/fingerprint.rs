//! Stands in for secrets. The key is never stored, so no one can test a guess against a fingerprint.

use anyhow::{Context, Result};
use std::sync::Arc;

/// Makes keyed hashes of secrets.
#[derive(Clone)]
pub struct Fingerprinter([u8; blake3::KEY_LEN]);

impl Fingerprinter {
    pub fn new() -> Result<Self> {
        let mut key = [0; blake3::KEY_LEN];
        getrandom::fill(&mut key).context("the kernel gives no random numbers")?;
        Ok(Self(key))
    }

    /// For tests, whose fingerprints must be the same on each run.
    pub fn with_key(key: [u8; blake3::KEY_LEN]) -> Self {
        Self(key)
    }

    pub fn number(&self, secret: &str) -> u64 {
        let hash = blake3::keyed_hash(&self.0, secret.as_bytes());
        u64::from_le_bytes(hash.as_bytes().first_chunk().copied().unwrap_or_default())
    }

    /// Such as `s-9f2c01ab44d7`.
    pub fn label(&self, prefix: &str, secret: &str) -> Arc<str> {
        format!("{prefix}-{:012x}", self.number(secret) >> 16).into()
    }
}
