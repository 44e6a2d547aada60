//! Events on disk, in files that have no names, so that the kernel removes them however the agent ends.
//!
//! zstd frames can be joined, so a recording is made by copying the segments.

use super::Archive;
use skillspy_event::{Event, Nanos, recording::COMPRESSION_LEVEL};
use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufRead, BufReader, Read, Seek, Write},
    os::unix::fs::FileExt,
};

/// Events are compressed in frames of this size, which compress well and take little memory.
const FRAME_BYTES: usize = 64 << 10;

/// One file of whole zstd frames.
pub struct Segment {
    file: File,
    bytes: u64,
    /// When it was begun, and when it was last added to.
    pub from_ns: Nanos,
    pub until_ns: Nanos,
}

/// A log that grows at its end, and whose oldest segments can be dropped.
#[derive(Default)]
pub struct SegmentLog {
    /// The oldest comes first.
    pub segments: VecDeque<Segment>,
    /// Lines of JSON that are not compressed yet.
    pending: Vec<u8>,
}

/// A new segment begins when the last one reaches either of these.
pub struct Limits {
    pub segment_bytes: u64,
    pub segment_ns: Nanos,
}

impl Segment {
    fn contents(&self) -> io::Result<impl Read> {
        (&self.file).rewind().map(|()| (&self.file).take(self.bytes))
    }

    /// `is_wanted` sees each line before it is parsed.
    pub fn replay(
        &self,
        is_wanted: impl Fn(&[u8]) -> bool,
        mut take: impl FnMut(Event),
    ) -> io::Result<()> {
        let mut lines = BufReader::new(zstd::Decoder::new(self.contents()?)?);
        let mut line = Vec::new();
        while lines.read_until(b'\n', &mut line)? > 0 {
            if is_wanted(&line) {
                take(serde_json::from_slice(&line)?);
            }
            line.clear();
        }
        Ok(())
    }
}

impl SegmentLog {
    pub fn bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.bytes).sum()
    }

    pub fn add(
        &mut self,
        event: &Event,
        now_ns: Nanos,
        archive: &Archive,
        limits: &Limits,
    ) -> io::Result<()> {
        let is_full = |last: &Segment| {
            last.bytes >= limits.segment_bytes
                || now_ns.saturating_sub(last.from_ns) >= limits.segment_ns
        };
        if self.segments.back().is_none_or(is_full) {
            self.flush()?;
            self.segments.push_back(Segment {
                file: archive.unnamed_file()?,
                bytes: 0,
                from_ns: now_ns,
                until_ns: now_ns,
            });
        }
        if let Some(last) = self.segments.back_mut() {
            last.until_ns = now_ns;
        }
        serde_json::to_writer(&mut self.pending, event)?;
        self.pending.push(b'\n');
        if self.pending.len() >= FRAME_BYTES { self.flush() } else { Ok(()) }
    }

    /// What cannot be written is lost, and the segment stays whole.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let pending = std::mem::take(&mut self.pending);
        let Some(last) = self.segments.back_mut() else { return Ok(()) };
        let frame = zstd::bulk::compress(&pending, COMPRESSION_LEVEL)?;
        last.file.write_all_at(&frame, last.bytes)?;
        last.bytes += frame.len() as u64;
        Ok(())
    }

    pub fn copy_to(&self, out: &mut impl Write) -> io::Result<()> {
        self.segments
            .iter()
            .try_for_each(|segment| io::copy(&mut segment.contents()?, out).map(drop))
    }
}
