//! The flight recorder: a trace's last minutes, and what is needed from earlier to read them.

use super::{
    archive::{Archive, Quota, Trigger},
    segment_log::{Limits, SegmentLog},
};
use crate::live::pipeline::Sink;
use anyhow::Result;
use skillspy_analysis::model::Model;
use skillspy_event::{
    EndReason, Event, Header, Nanos,
    gaps::GapCode,
    history::Digest,
    recording::{COMPRESSION_LEVEL, Writer},
};
use std::{
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

/// History is dropped a segment at a time, so a recording is at most an eighth too long.
const SEGMENTS: u64 = 8;
/// An old segment is read once more when it is dropped, which must not hold up the trace.
const MAX_SEGMENT_BYTES: u64 = 2 << 20;
/// Stacks may take a quarter of the space, which leaves most of it to events.
const STACK_SHARE_DIVISOR: u64 = 4;
/// Most events are of these kinds, and the summary of dropped segments needs none of them.
const SHORT_LIVED_KINDS: [&str; 5] = ["request", "reply", "slice", "sample", "random"];
const WRITE_FAILED: Note =
    (GapCode::CutRecording, "the flight recorder could not write all of this");
const STACKS_DROPPED: Note = (
    GapCode::LostSamples,
    "the flight recorder had no room for its oldest stacks, and some samples have none",
);

/// A gap that the recorder itself has caused, which each saved recording then reports.
type Note = (GapCode, &'static str);

/// The last minutes of one trace, on disk.
pub struct FlightRecorder<'a> {
    header: Header,
    archive: &'a Archive,
    quota: Quota<'a>,
    keep_ns: Nanos,
    now_ns: Nanos,
    /// What is older than this by `keep_ns` is dropped. It stands still while a finding is held back.
    aged_ns: Nanos,
    events: SegmentLog,
    /// Stacks are kept apart, since one is defined once and may be used for days.
    stacks: SegmentLog,
    /// A summary of the segments that were dropped.
    earlier: Digest,
    notes: Vec<Note>,
    /// The first failure to write, until `take_problem` has passed it on.
    problem: Option<String>,
}

/// The kind is the first value in a line, so it is known without parsing the JSON.
fn is_lasting(line: &[u8]) -> bool {
    let kind = line.split(|&byte| byte == b'"').nth(3).unwrap_or_default();
    !SHORT_LIVED_KINDS.iter().any(|short_lived| short_lived.as_bytes() == kind)
}

impl<'a> FlightRecorder<'a> {
    pub fn new(header: Header, archive: &'a Archive, keep: Duration) -> Self {
        Self {
            header,
            archive,
            quota: archive.quota(),
            keep_ns: keep.as_nanos().try_into().unwrap_or(Nanos::MAX),
            now_ns: 0,
            aged_ns: 0,
            events: SegmentLog::default(),
            stacks: SegmentLog::default(),
            earlier: Digest::brief(),
            notes: Vec::new(),
            problem: None,
        }
    }

    /// Returns a warning once, after the first failure to write.
    pub fn take_problem(&mut self) -> Option<String> {
        self.problem.take()
    }

    /// Goes on after a failure, and returns the first one.
    fn add(&mut self, events: &[Event]) -> io::Result<()> {
        let share = self.quota.bytes();
        // A segment may go over its size by a frame before the next one begins.
        let limits = Limits {
            segment_bytes: (share / SEGMENTS / 2).min(MAX_SEGMENT_BYTES),
            segment_ns: self.keep_ns / SEGMENTS,
        };
        let size_only = Limits { segment_ns: Nanos::MAX, ..limits };
        let mut result = Ok(());
        for event in events {
            self.now_ns = self.now_ns.max(event.at_ns().unwrap_or(0));
            result = result.and(match event {
                // The monitor's model has these.
                Event::Frame { .. } | Event::SourceLine { .. } | Event::End { .. } => Ok(()),
                Event::Stack { .. } => {
                    self.stacks.add(event, self.now_ns, self.archive, &size_only)
                }
                _ => self.events.add(event, self.now_ns, self.archive, &limits),
            });
        }
        result.and(self.trim(share))
    }

    /// Returns whether the note is new.
    fn note(&mut self, note: Note) -> bool {
        let is_new = !self.notes.contains(&note);
        if is_new {
            self.notes.push(note);
        }
        is_new
    }

    /// Drops the oldest segments that are too old, or that take more than `share` bytes.
    fn trim(&mut self, share: u64) -> io::Result<()> {
        while self.stacks.segments.len() > 1 && self.stacks.bytes() > share / STACK_SHARE_DIVISOR {
            self.stacks.segments.pop_front();
            self.note(STACKS_DROPPED);
        }
        while self.events.segments.len() > 1 {
            let is_over = self.events.bytes() + self.stacks.bytes() > share;
            let Some(oldest) = self.events.segments.pop_front_if(|oldest| {
                is_over || self.aged_ns.saturating_sub(oldest.until_ns) > self.keep_ns
            }) else {
                break;
            };
            self.header.from_ns = Some(oldest.until_ns);
            oldest.replay(is_lasting, |event| self.earlier.add(&event))?;
        }
        Ok(())
    }

    /// Writes what is kept to the archive, as a whole recording.
    pub fn save(&mut self, model: &Model, trigger: Trigger) -> Result<PathBuf> {
        if self.events.flush().and(self.stacks.flush()).is_err() {
            self.note(WRITE_FAILED);
        }
        let mut start = Writer::new(Vec::new(), &self.header)?;
        let notes = self.notes.iter().map(|&(code, text)| Event::blind_spot(code, text));
        model.profile.definitions().chain(notes).try_for_each(|event| start.write(&event))?;
        self.earlier.write(|event| start.write(event))?;
        let start = start.finish()?;
        let end = serde_json::to_string(&Event::End {
            at_ns: self.now_ns,
            reason: model.end.unwrap_or(EndReason::Stopped),
        })? + "\n";
        let end = zstd::bulk::compress(end.as_bytes(), COMPRESSION_LEVEL)?;
        let bytes = (start.len() + end.len()) as u64 + self.stacks.bytes() + self.events.bytes();
        self.archive.store(&self.header.target, trigger, bytes, |out| {
            out.write_all(&start)?;
            self.stacks.copy_to(out)?;
            self.events.copy_to(out)?;
            out.write_all(&end)
        })
    }
}

impl Sink for FlightRecorder<'_> {
    fn keep_from(&mut self, held_since_ns: Option<Nanos>) {
        self.aged_ns = held_since_ns.unwrap_or(self.now_ns);
    }

    /// A full disk must not end the trace, so a failure becomes a warning and a gap.
    fn write(&mut self, events: &[Event]) -> Result<()> {
        if let Err(error) = self.add(events)
            && self.note(WRITE_FAILED)
        {
            self.problem = Some(format!(
                "the flight recorder cannot write in {}: {error}. Free some space, or lower --disk-cap",
                self.archive.folder.display()
            ));
        }
        Ok(())
    }
}
