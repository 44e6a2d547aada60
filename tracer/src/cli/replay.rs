//! Reads a recording into a model, at once or at the pace at which it was made.

use super::{progress::Progress, tui_loop::Feed};
use anyhow::{Context, Result, anyhow, ensure};
use skillspy_analysis::model::Model;
use skillspy_event::{
    Event, Header, Nanos,
    fleet::{CUT_OFF, Fleet},
    gaps::GapCode,
    pseudonyms::Pseudonyms,
    recording::Reader,
};
use std::{
    fs::File,
    io::{self, Read},
    ops::RangeInclusive,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

/// This bounds the memory that a huge recording takes.
pub const KEPT_REQUESTS: usize = 2_000_000;
/// A merge holds every file open, and the usual limit is 1024 descriptors.
const MAX_RECORDINGS: usize = 512;
const READING: &str = "reading the recording";
/// A paced replay waits this long when its next event is not due yet.
const STEP: Duration = Duration::from_millis(20);

/// The events of one recording, or of several that are merged.
pub struct Replay<'a> {
    pub header: Header,
    pub pseudonyms: Option<Pseudonyms>,
    events: Events<'a>,
}

type Events<'a> = Box<dyn FnMut() -> Result<Option<Event>> + 'a>;

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => anyhow!(
            "permission denied. Recordings are private to their owner: use sudo, or chown it"
        ),
        _ => anyhow!("{error}. Check the path"),
    })
}

fn read_all<'a>(paths: &[&PathBuf], progress: &Progress) -> Result<(Header, Events<'a>)> {
    let read = |path: &Path| {
        let (header, reader) = open(path)
            .and_then(|file| Reader::new(progress.0.wrap_read(file)))
            .with_context(|| format!("cannot read {}", path.display()))?;
        anyhow::Ok((path.display().to_string(), header, reader))
    };
    if let [path] = paths {
        let (name, header, mut reader) = read(path)?;
        return Ok((
            header,
            Box::new(move || reader.next_event().with_context(|| format!("cannot read {name}"))),
        ));
    }
    let (header, mut fleet) =
        Fleet::new(paths.iter().map(|path| read(path)).collect::<Result<_>>()?)?;
    Ok((header, Box::new(move || fleet.next_event())))
}

/// The focus that leaves nothing out.
pub fn whole(_: &Header) -> Result<RangeInclusive<Nanos>> {
    Ok(0..=Nanos::MAX)
}

/// Merges the recordings into one model. With `pseudonymize`, it also returns the pseudonyms.
pub fn load(
    paths: &[PathBuf],
    pseudonymize: bool,
    focus: impl FnOnce(&Header) -> Result<RangeInclusive<Nanos>>,
) -> Result<(Model, Option<Pseudonyms>)> {
    ensure!(
        paths.len() <= MAX_RECORDINGS,
        "{} recordings are more than can be merged. Give at most {MAX_RECORDINGS}",
        paths.len()
    );
    // Shell patterns that overlap can name a file twice.
    let mut seen = std::collections::BTreeSet::new();
    let paths: Vec<&PathBuf> = paths
        .iter()
        .filter(|path| {
            path.metadata().ok().is_none_or(|file| seen.insert((file.dev(), file.ino())))
        })
        .collect();
    let files = || paths.iter().filter_map(|path| path.metadata().ok());
    // A place's path may hold the name of a user who appears only later, so a first pass learns the users.
    let is_read_twice = pseudonymize && files().all(|file| file.is_file());
    let progress = match files().map(|file| file.len()).sum::<u64>() << u8::from(is_read_twice) {
        0 => Progress::spinner(READING),
        length => Progress::bar(READING, length),
    };
    let mut replay = Replay::of(read_all(&paths, &progress)?, pseudonymize)?;
    if is_read_twice && let Some(pseudonyms) = &mut replay.pseudonyms {
        let (_, mut events) = read_all(&paths, &progress)?;
        while let Some(mut event) = events()? {
            pseudonyms.apply(&mut event);
        }
    }
    let focus = focus(&replay.header)?;
    Ok((replay.fold(focus)?, replay.pseudonyms))
}

impl<'a> Replay<'a> {
    pub fn new(input: impl Read + 'a, pseudonymize: bool) -> Result<Self> {
        let (header, mut reader) = Reader::new(input)?;
        Self::of((header, Box::new(move || reader.next_event())), pseudonymize)
    }

    fn of((mut header, events): (Header, Events<'a>), pseudonymize: bool) -> Result<Self> {
        let pseudonyms = (pseudonymize && !header.pseudonymized)
            .then(|| Pseudonyms::new(&mut header))
            .transpose()?;
        Ok(Self { header, pseudonyms, events })
    }

    pub fn next_event(&mut self) -> Result<Option<Event>> {
        while let Some(mut event) = (self.events)()? {
            if self.pseudonyms.as_mut().is_none_or(|pseudonyms| pseudonyms.apply(&mut event)) {
                return Ok(Some(event));
            }
        }
        Ok(None)
    }

    /// Applies every event to a new model, whose profile covers only `focus`.
    pub fn fold(&mut self, focus: RangeInclusive<Nanos>) -> Result<Model> {
        let mut model = Model::new(self.header.clone(), KEPT_REQUESTS);
        model.focus = focus;
        while let Some(event) = self.next_event()? {
            model.apply(event);
        }
        if model.end.is_none() {
            model.apply(Event::blind_spot(GapCode::CutRecording, CUT_OFF));
        }
        Ok(model)
    }

    /// Gives the events at the pace at which they were recorded.
    pub fn paced(self) -> impl Feed + 'a {
        Paced { replay: self, started: Instant::now(), early: None }
    }
}

struct Paced<'a> {
    replay: Replay<'a>,
    started: Instant,
    /// An event that has been read and is not due yet.
    early: Option<Event>,
}

impl Feed for Paced<'_> {
    fn next(&mut self) -> Result<Option<Vec<Event>>> {
        let now_ns = self.started.elapsed().as_nanos() as Nanos;
        let mut events = Vec::new();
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
