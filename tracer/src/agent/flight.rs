//! The flight recorder: a trace's last minutes, with what it takes from before to read them.

use super::{
    archive::{Archive, Occasion},
    segment_log::{Limits, SegmentLog},
};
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

const SEGMENTS: u64 = 8;
/// An old segment is read once more as it goes, which must not hold up the trace.
const MAX_SEGMENT_BYTES: u64 = 2 << 20;
/// Most events are of these kinds, and none of them matters later.
const FLEETING: [&str; 5] = ["request", "reply", "slice", "sample", "random"];
const UNWRITTEN: Note = (GapCode::CutRecording, "the flight recorder could not write all of this");
const FORGOTTEN: Note = (
    GapCode::LostSamples,
    "the flight recorder had no room for its oldest stacks, and some samples have none",
);

type Note = (GapCode, &'static str);

pub struct Flight<'a> {
    header: Header,
    archive: &'a Archive,
    keep_ns: Nanos,
    now_ns: Nanos,
    events: SegmentLog,
    /// A stack is defined once, and may be used for days.
    stacks: SegmentLog,
    /// Of the segments that have gone.
    earlier: Digest,
    notes: Vec<Note>,
}

fn is_lasting(line: &[u8]) -> bool {
    let kind = line.split(|&byte| byte == b'"').nth(3).unwrap_or_default();
    !FLEETING.iter().any(|fleeting| fleeting.as_bytes() == kind)
}

impl<'a> Flight<'a> {
    pub fn new(header: Header, archive: &'a Archive, keep: Duration) -> Self {
        let (events, stacks, notes) = Default::default();
        let keep_ns = keep.as_nanos().try_into().unwrap_or(Nanos::MAX);
        Self {
            header,
            archive,
            keep_ns,
            now_ns: 0,
            events,
            stacks,
            earlier: Digest::brief(),
            notes,
        }
    }

    /// Stays within `share` bytes of disk. Returns what went wrong, the first time.
    pub fn add(&mut self, events: &[Event], share: u64) -> Option<String> {
        // A segment may go over its size by a frame before the next one begins.
        let limits = Limits {
            segment_bytes: (share / SEGMENTS / 2).min(MAX_SEGMENT_BYTES),
            segment_ns: self.keep_ns / SEGMENTS,
        };
        let timeless = Limits { segment_ns: Nanos::MAX, ..limits };
        let mut result = Ok(());
        for event in events {
            self.now_ns = self.now_ns.max(event.at_ns().unwrap_or(0));
            result = result.and(match event {
                // The monitor's model has these.
                Event::Frame { .. } | Event::SourceLine { .. } | Event::End { .. } => Ok(()),
                Event::Stack { .. } => self.stacks.add(event, self.now_ns, self.archive, &timeless),
                _ => self.events.add(event, self.now_ns, self.archive, &limits),
            });
        }
        let error = result.and(self.trim(share)).err()?;
        self.note(UNWRITTEN).then(|| format!("the flight recorder cannot write in {}: {error}. Free some space, or lower --disk-cap", self.archive.folder.display()))
    }

    /// Returns whether it is new.
    fn note(&mut self, note: Note) -> bool {
        let is_new = !self.notes.contains(&note);
        self.notes.extend(is_new.then_some(note));
        is_new
    }

    fn trim(&mut self, share: u64) -> io::Result<()> {
        while self.stacks.segments.len() > 1 && self.stacks.bytes() > share / 4 {
            self.stacks.segments.pop_front();
            self.note(FORGOTTEN);
        }
        while self.events.segments.len() > 1 {
            let is_over = self.events.bytes() + self.stacks.bytes() > share;
            let Some(oldest) = self
                .events
                .segments
                .pop_front_if(|oldest| is_over || self.now_ns - oldest.until_ns > self.keep_ns)
            else {
                break;
            };
            self.header.from_ns = Some(oldest.until_ns);
            oldest.replay(is_lasting, |event| self.earlier.add(&event))?;
        }
        Ok(())
    }

    pub fn save(&mut self, model: &Model, occasion: Occasion) -> Result<PathBuf> {
        if self.events.flush().and(self.stacks.flush()).is_err() {
            self.note(UNWRITTEN);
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
        self.archive.store(&self.header.target, occasion, bytes, |out| {
            out.write_all(&start)?;
            self.stacks.copy_to(out)?;
            self.events.copy_to(out)?;
            out.write_all(&end)
        })
    }
}
