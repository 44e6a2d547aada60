//! Stands in for secrets. No recording has the key, so its reader cannot test a guess against a fingerprint.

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

    /// The content for a new key file.
    pub fn new_secret() -> Result<String> {
        Ok(blake3::Hash::from_bytes(Self::new()?.0).to_hex().to_string())
    }

    /// With a key that is derived from the content of a key file.
    pub fn from_secret(secret: &[u8]) -> Self {
        // Fingerprints in existing recordings depend on this text.
        Self(blake3::derive_key("skillspy fingerprint key 1", secret))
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
