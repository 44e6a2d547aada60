//! The loop behind `top`, `view` and `demo`: events into the model, and the model onto the screen.

use super::{output, say, signals::Signals};
use anyhow::{Context, Result};
use skillspy_analysis::{Analysis, model::Model, policy::Policy, words};
use skillspy_event::Event;
use skillspy_views::{
    report::{self, Format, Options},
    tui::{Screen, Source, Wish},
};
use std::{
    env,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
/// The model is judged for at most one part in this many of the time.
const REST_FACTOR: u32 = 10;
const KEY_PATIENCE: Duration = Duration::from_millis(50);
const MAX_KEYS_AT_ONCE: usize = 16;
const MAX_NAMESAKES: u32 = 1000;

pub trait Feed {
    /// The next events, perhaps none, after a short wait at most. `None` after the last.
    fn next(&mut self) -> Result<Option<Vec<Event>>>;

    /// Runs `work`, which stops this process.
    fn set_aside_for(&mut self, work: &mut dyn FnMut()) {
        work();
    }
}

/// For a model that is complete.
impl Feed for () {
    fn next(&mut self) -> Result<Option<Vec<Event>>> {
        Ok(None)
    }
}

struct Viewer<'a> {
    screen: Screen,
    feed: &'a mut dyn Feed,
    signals: &'a Signals,
    saved: &'a mut Vec<PathBuf>,
    is_leaving: bool,
}

pub fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// Returns when the user leaves, however long ago the feed has ended.
pub fn watch(
    mut model: Model,
    policy: &Policy,
    source: Source,
    feed: &mut dyn Feed,
    signals: &Signals,
) -> Result<()> {
    let mut saved = Vec::new();
    let mut viewer = Viewer {
        screen: Screen::open(source, signals.interrupts.stop.clone())?,
        feed,
        signals,
        saved: &mut saved,
        is_leaving: false,
    };
    if model.header.no_probes {
        viewer.screen.app.show_memory();
    }
    let mut result = Ok(());
    while result.is_ok() && !viewer.is_leaving {
        result = viewer.round(&mut model, policy);
    }
    drop(viewer);
    saved.iter().for_each(|path| say(&format!("saved {}", path.display())));
    result
}

impl Viewer<'_> {
    fn round(&mut self, model: &mut Model, policy: &Policy) -> Result<()> {
        let (started, mut arrived) = (Instant::now(), Vec::new());
        let analysis = Analysis::of(model, policy);
        let due = started + REFRESH_INTERVAL.max(started.elapsed() * REST_FACTOR);
        self.show(&analysis, Some(due), &mut |event| arrived.push(event))?;
        let frozen = self.screen.app.is_paused.then(|| model.clone());
        arrived.into_iter().for_each(|event| model.apply(event));
        frozen.map_or(Ok(()), |frozen| {
            self.show(&Analysis::of(&frozen, policy), None, &mut |event| model.apply(event))
        })
    }

    /// Shows one analysis until it is `due` and there is news, or until a pause begins or ends.
    fn show(
        &mut self,
        analysis: &Analysis,
        due: Option<Instant>,
        sink: &mut dyn FnMut(Event),
    ) -> Result<()> {
        let (was_paused, mut has_news) = (self.screen.app.is_paused, false);
        // A terminal that has hung up is no error: the recording must still be completed.
        self.is_leaving |= self.screen.draw(analysis).is_err();
        while !self.is_leaving && self.screen.app.is_paused == was_paused {
            if has_news && due.is_some_and(|due| Instant::now() >= due) {
                break;
            }
            let events = self.feed.next()?;
            let patience = if events.is_some() { Duration::ZERO } else { KEY_PATIENCE };
            has_news |= events.as_ref().is_some_and(|events| !events.is_empty());
            events.into_iter().flatten().for_each(&mut *sink);
            self.is_leaving = self.signals.is_interrupted()
                || self.answer_keys(analysis, patience).unwrap_or(true);
        }
        Ok(())
    }

    /// Returns whether the user leaves.
    fn answer_keys(&mut self, analysis: &Analysis, mut patience: Duration) -> io::Result<bool> {
        for _ in 0..MAX_KEYS_AT_ONCE {
            let wish = match self.signals.interrupts.should_suspend() {
                true => Some(Wish::Suspend),
                false => self.screen.listen(analysis, std::mem::take(&mut patience))?,
            };
            match wish {
                None => break,
                Some(Wish::Leave) => return Ok(true),
                Some(Wish::Stay) => continue,
                Some(Wish::Save) => self.save(analysis),
                Some(Wish::Suspend) => {
                    let stop = || self.signals.stop_this_process();
                    self.feed.set_aside_for(&mut || self.screen.put_away_for(&stop))
                }
            }
            self.screen.draw(analysis)?;
        }
        Ok(false)
    }

    fn save(&mut self, analysis: &Analysis) {
        let saved = save_in(Path::new(""), analysis)
            .or_else(|error| save_in(&env::temp_dir(), analysis).or(Err(error)));
        self.screen.app.notice = Some(match &saved {
            Ok(path) => format!("Saved {}", path.display()),
            Err(error) => format!("Not saved: {error:#}"),
        });
        self.saved.extend(saved.ok().map(|path| std::path::absolute(&path).unwrap_or(path)));
    }
}

fn save_in(folder: &Path, analysis: &Analysis) -> Result<PathBuf> {
    let header = &analysis.model.header;
    let stem = format!(
        "skillspy-{}-{}",
        header.target.pid,
        words::date(header.started_unix_ms).replace(['-', ':'], "")
    );
    let names = (1..MAX_NAMESAKES).map(|number| {
        if number == 1 { format!("{stem}.html") } else { format!("{stem}-{number}.html") }
    });
    let path = names.map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_err());
    let path = path.context("this folder has too many reports. Remove some")?;
    output::write(Some(&path), false, |out| {
        report::write(analysis, Format::Html, &Options::default(), out)
    })?;
    Ok(path)
}
