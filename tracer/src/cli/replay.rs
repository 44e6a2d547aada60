//! Reads a recording into a model, at once or at the pace at which it was made.

use super::{progress::Progress, watch::Feed};
use crate::{
    event::{Event, Header, Nanos, pseudonyms::Pseudonyms, recording::Reader},
    model::Model,
};
use anyhow::{Context, Result, anyhow};
use std::{
    fs::File,
    io::{self, Read},
    ops::RangeInclusive,
    path::Path,
    thread,
    time::{Duration, Instant},
};

pub const KEPT_REQUESTS: usize = 2_000_000;
pub const CUT_OFF: &str = "the recording was cut off: it is read up to its last whole event";
const READING: &str = "reading the recording";
const STEP: Duration = Duration::from_millis(20);

pub struct Replay<'a> {
    pub header: Header,
    pub pseudonyms: Option<Pseudonyms>,
    reader: Reader<'a>,
}

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => anyhow!(
            "permission denied. Recordings are private to their owner: use sudo, or chown it"
        ),
        _ => anyhow!("{error}. Check the path"),
    })
}

/// Also gives the pseudonyms, if there are to be any.
pub fn load(
    path: &Path,
    pseudonymize: bool,
    focus: RangeInclusive<Nanos>,
) -> Result<(Model, Option<Pseudonyms>)> {
    let read = || {
        let file = open(path)?;
        // State is named before any user is, and may be named after one.
        let is_read_twice = pseudonymize && file.metadata()?.is_file();
        let progress = match file.metadata()?.len() << u8::from(is_read_twice) {
            0 => Progress::spinner(READING),
            length => Progress::bar(READING, length),
        };
        let mut replay = Replay::new(progress.0.wrap_read(file), pseudonymize)?;
        if let Some(pseudonyms) = replay.pseudonyms.as_mut().filter(|_| is_read_twice) {
            let (_, mut reader) = Reader::new(progress.0.wrap_read(open(path)?))?;
            while let Some(mut event) = reader.next_event()? {
                pseudonyms.apply(&mut event);
            }
        }
        anyhow::Ok((replay.fold(focus)?, replay.pseudonyms))
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

impl<'a> Replay<'a> {
    pub fn new(input: impl Read + 'a, pseudonymize: bool) -> Result<Self> {
        let (mut header, reader) = Reader::new(input)?;
        let pseudonyms = (pseudonymize && !header.pseudonymized)
            .then(|| Pseudonyms::new(&mut header))
            .transpose()?;
        Ok(Self { header, pseudonyms, reader })
    }

    pub fn next_event(&mut self) -> Result<Option<Event>> {
        while let Some(mut event) = self.reader.next_event()? {
            if self.pseudonyms.as_mut().is_none_or(|pseudonyms| pseudonyms.apply(&mut event)) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    pub fn fold(&mut self, focus: RangeInclusive<Nanos>) -> Result<Model> {
        let mut model = Model::new(self.header.clone(), KEPT_REQUESTS);
        model.focus = focus;
        while let Some(event) = self.next_event()? {
            model.apply(event);
        }
        if model.end.is_none() {
            model.apply(Event::BlindSpot { text: CUT_OFF.into() });
        }
        Ok(model)
    }

    pub fn paced(self) -> impl Feed + 'a {
        Paced { replay: self, started: Instant::now(), early: None }
    }
}

struct Paced<'a> {
    replay: Replay<'a>,
    started: Instant,
    early: Option<Event>,
}

impl Feed for Paced<'_> {
    fn next(&mut self) -> Result<Option<Vec<Event>>> {
        let (now_ns, mut events) = (self.started.elapsed().as_nanos() as Nanos, Vec::new());
        while let Some(event) =
            self.early.take().map_or_else(|| self.replay.next_event(), |event| Ok(Some(event)))?
        {
            if event.at_ns() > Some(now_ns) {
                self.early = Some(event);
                thread::sleep(STEP);
                return Ok(Some(events));
            }
            events.push(event);
        }
        Ok(Some(events).filter(|events| !events.is_empty()))
    }
}
