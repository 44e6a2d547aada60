//! The file format of a capture: the detector's settings, then every observation of one trace.
//!
//! It is MessagePack with field names, compressed by zstd. The names are those of this crate's types, so
//! a renamed field or variant needs `serde(alias)` until the captures in `tests/captures` are made again.

use crate::Observation;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::io::{BufWriter, Write};

/// The environment variable that names the file to which a live trace saves its observations.
pub const PATH_VARIABLE: &str = "SKILLSPY_CAPTURE";

/// The detector's settings. The fingerprint key is left out, since findings do not depend on it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub origin_unix_ms: u64,
    /// The values of `--user-from`.
    pub user_from: Vec<String>,
    #[serde(default)]
    pub tenant_from: Vec<String>,
    #[serde(default)]
    pub refusal_phrases: Vec<String>,
    pub session_names: Vec<String>,
    pub keep_values: bool,
    pub has_children: bool,
}

/// Writes a capture, one observation at a time.
pub struct Writer<W: Write>(BufWriter<zstd::Encoder<'static, W>>);

impl<W: Write> Writer<W> {
    pub fn new(output: W, settings: &Settings, zstd_level: i32) -> Result<Self> {
        let mut output = BufWriter::new(zstd::Encoder::new(output, zstd_level)?);
        rmp_serde::encode::write_named(&mut output, settings)?;
        Ok(Self(output))
    }

    pub fn write(&mut self, observation: &Observation) -> Result<()> {
        Ok(rmp_serde::encode::write_named(&mut self.0, observation)?)
    }

    /// A capture cannot be read unless this was called.
    pub fn finish(self) -> Result<W> {
        let encoder = self.0.into_inner().map_err(|error| error.into_error())?;
        Ok(encoder.finish()?)
    }
}

/// A decompressed capture. Its observations borrow their bytes from it.
pub struct Capture(Vec<u8>);

impl Capture {
    pub fn decompress(file: &[u8]) -> Result<Self> {
        Ok(Self(zstd::decode_all(file).context("the capture is damaged or unfinished")?))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Returns the settings, and the observations up to and including `Observed::End`.
    pub fn parse(&self) -> Result<(Settings, Vec<Observation<'_>>)> {
        let mut input = rmp_serde::Deserializer::from_read_ref(&self.0);
        let settings = Settings::deserialize(&mut input).context("cannot read the settings")?;
        let mut observations = Vec::new();
        loop {
            let observation = Observation::deserialize(&mut input)
                .with_context(|| format!("cannot read observation {}", observations.len()))?;
            let is_last = matches!(observation.what, crate::Observed::End);
            observations.push(observation);
            if is_last {
                return Ok((settings, observations));
            }
        }
    }
}
