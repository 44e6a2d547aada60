//! Writes a session's events to its file.

use crate::{
    cli::output::{self, cannot_write},
    live::{
        destination::{Destination, hand_over},
        pipeline::Sink,
    },
};
use anyhow::Result;
use skillspy_event::{Event, Header, history::Digest, recording::Writer};
use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// A tracer that is killed loses no more than this much of its recording.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// With no probes, a file is thinned once it has grown by this much, or has doubled if that is more.
const THINNING_BYTES: u64 = 2 << 20;

/// The last stage of the pipeline of `record`, `top -o` and `demo -o`.
pub struct Recorder {
    path: PathBuf,
    destination: Destination,
    header: Header,
    writer: Writer<File>,
    /// The same file, for its size and its owner.
    file: File,
    flushed: Instant,
    /// A trace with no probes may go on for days, so its file is rewritten from this summary.
    digest: Option<Digest>,
    thinned_bytes: u64,
}

impl Recorder {
    pub fn create(path: &Path, force: bool, header: &Header) -> Result<Self> {
        let (file, destination) = output::create(path, force)?;
        let start = || {
            let digest = (header.no_probes && file.metadata()?.is_file()).then(Digest::default);
            let writer = Writer::new(file.try_clone()?, header)?;
            io::Result::Ok(Self {
                path: path.into(),
                destination,
                header: header.clone(),
                writer,
                file,
                flushed: Instant::now(),
                digest,
                thinned_bytes: 0,
            })
        };
        start().map_err(|error| cannot_write(path, &error))
    }

    pub fn finish(self) -> Result<()> {
        self.writer.finish().map(drop).map_err(|error| cannot_write(&self.path, &error))
    }

    fn append(&mut self, events: &[Event]) -> io::Result<()> {
        for event in events {
            self.writer.write(event)?;
            if let Some(digest) = &mut self.digest {
                digest.add(event);
            }
        }
        if self.flushed.elapsed() < FLUSH_INTERVAL {
            return Ok(());
        }
        self.flushed = Instant::now();
        self.writer.flush()?;
        let has_ended = matches!(events.last(), Some(Event::End { .. }));
        let length = self.file.metadata()?.len();
        // If thinning fails, as in a folder that is not writable, the file goes on growing.
        if !has_ended
            && length > self.thinned_bytes + THINNING_BYTES.max(self.thinned_bytes)
            && self.thin().is_err()
        {
            self.thinned_bytes = length;
        }
        Ok(())
    }

    /// The thinned file takes the name only once it is whole.
    fn thin(&mut self) -> io::Result<()> {
        let Some(digest) = &self.digest else { return Ok(()) };
        let draft = self.destination.draft()?;
        let mut writer = Writer::new(draft.as_file().try_clone()?, &self.header)?;
        digest.write(|event| writer.write(event))?;
        writer.flush()?;
        hand_over(draft.as_file(), Some(&self.file.metadata()?));
        self.file = self.destination.replace_with(draft)?;
        self.writer = writer;
        self.thinned_bytes = self.file.metadata()?.len();
        Ok(())
    }
}

impl Sink for Recorder {
    fn write(&mut self, events: &[Event]) -> Result<()> {
        self.append(events).map_err(|error| cannot_write(&self.path, &error))
    }
}

#[test]
fn a_week_without_probes_stays_small_and_keeps_its_slope() {
    use skillspy_event::memory::MemoryBreakdown;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("week.spy");
    let mut recorder =
        Recorder::create(&path, false, &Header { no_probes: true, ..Header::default() }).unwrap();
    let (week, mut largest) = (7 * 86_400u64, 0);
    for hour in (0..week).step_by(3600) {
        let breakdowns = (hour..hour + 3600).step_by(2).map(|second| {
            let noise = second.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            let (heap_bytes, at_ns) = (Some(1000 * second + noise), second * 1_000_000_000);
            Event::MemoryBreakdown(
                MemoryBreakdown {
                    at_ns,
                    heap_bytes,
                    external_bytes: Some(0),
                    rss_bytes: 1 << 20,
                    available_bytes: Some(noise << 9),
                    ..MemoryBreakdown::default()
                }
                .into(),
            )
        });
        recorder.flushed -= FLUSH_INTERVAL;
        recorder.write(&breakdowns.collect::<Vec<_>>()).unwrap();
        largest = largest.max(path.metadata().unwrap().len());
    }
    assert!(recorder.thinned_bytes > 0 && largest < 2 * THINNING_BYTES, "{largest}");
    recorder.finish().unwrap();
    let memory =
        crate::cli::replay::load(&[path], false, crate::cli::replay::whole).unwrap().0.memory;
    assert_eq!(
        (memory.seconds(), (memory.outlook().growing[0].1.rate / 10.0).round()),
        ((week - 2) as f64, 100.0)
    );
}
