//! The loop behind `top`, `view` and `demo`: events into the model, and the model onto the screen.

use super::{output, say, signals::Signals};
use crate::verbose;
use anyhow::{Context, Result};
use skillspy_analysis::{Analysis, model::Model, policy::Policy, words};
use skillspy_event::Event;
use skillspy_views::{
    report::{self, Format, Options},
    tui::{Action, Screen, Source},
};
use std::{
    env,
    io::{self, IsTerminal},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// Four redraws a second look live, and leave the numbers readable.
const REFRESH_INTERVAL: Duration = Duration::from_millis(250);
/// A refresh lasts this many times as long as its analysis, so the rules take a tenth of a core at most.
const IDLE_FACTOR: u32 = 10;
/// Once the feed has ended, the loop waits this long for a key before it checks for signals.
const KEY_TIMEOUT: Duration = Duration::from_millis(50);
/// A key that is held down must not keep the feed from being read.
const MAX_KEYS_AT_ONCE: usize = 16;
/// Bounds the search for a free name for a saved report.
const MAX_NAME_ATTEMPTS: u32 = 1000;

/// Where the events on the screen come from.
pub trait Feed {
    /// Waits a moment at most, and returns the next events, if any. Returns `None` after the last.
    fn next(&mut self) -> Result<Option<Vec<Event>>>;

    /// Runs `work`, which suspends this process.
    fn while_paused(&mut self, work: &mut dyn FnMut()) {
        work();
    }
}

/// The empty feed, for a model that is already complete.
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
    is_quitting: bool,
}

pub fn has_terminal() -> bool {
    io::stdin().is_terminal() && io::stdout().is_terminal()
}

/// Returns when the user quits, which may be long after the feed has ended.
pub fn run(
    mut model: Model,
    policy: &Policy,
    source: Source,
    feed: &mut dyn Feed,
    signals: &Signals,
) -> Result<()> {
    let mut saved = Vec::new();
    let paused_log = verbose::pause();
    let mut viewer = Viewer {
        screen: Screen::open(source, signals.stop.clone())?,
        feed,
        signals,
        saved: &mut saved,
        is_quitting: false,
    };
    if model.header.no_probes {
        viewer.screen.app.show_memory();
    }
    let mut result = Ok(());
    while result.is_ok() && !viewer.is_quitting {
        result = viewer.refresh(&mut model, policy);
    }
    drop(viewer);
    drop(paused_log);
    for path in saved {
        say(&format!("saved {}", path.display()));
    }
    result
}

impl Viewer<'_> {
    fn refresh(&mut self, model: &mut Model, policy: &Policy) -> Result<()> {
        let started = Instant::now();
        let mut arrived = Vec::new();
        let analysis = Analysis::of(model, policy);
        let due = started + REFRESH_INTERVAL.max(started.elapsed() * IDLE_FACTOR);
        self.show(&analysis, Some(due), &mut |event| arrived.push(event))?;
        // During a pause the screen shows a copy, while the model goes on taking events.
        let frozen = self.screen.app.is_paused.then(|| model.clone());
        for event in arrived {
            model.apply(event);
        }
        if let Some(frozen) = frozen {
            self.show(&Analysis::of(&frozen, policy), None, &mut |event| model.apply(event))?;
        }
        Ok(())
    }

    /// Shows one analysis until it is `due` and new events have come, or until a pause begins or ends.
    fn show(
        &mut self,
        analysis: &Analysis,
        due: Option<Instant>,
        sink: &mut dyn FnMut(Event),
    ) -> Result<()> {
        let was_paused = self.screen.app.is_paused;
        let mut has_new_events = false;
        // A terminal that has hung up is no error: the recording must still be completed.
        self.is_quitting |= self.screen.draw(analysis).is_err();
        while !self.is_quitting && self.screen.app.is_paused == was_paused {
            if has_new_events && due.is_some_and(|due| Instant::now() >= due) {
                break;
            }
            let events = self.feed.next()?;
            let timeout = if events.is_some() { Duration::ZERO } else { KEY_TIMEOUT };
            has_new_events |= events.as_ref().is_some_and(|events| !events.is_empty());
            events.into_iter().flatten().for_each(&mut *sink);
            self.is_quitting = self.signals.is_interrupted()
                || self.handle_keys(analysis, timeout).unwrap_or(true);
        }
        Ok(())
    }

    /// Returns whether the user quits.
    fn handle_keys(&mut self, analysis: &Analysis, mut timeout: Duration) -> io::Result<bool> {
        for _ in 0..MAX_KEYS_AT_ONCE {
            let action = match self.signals.should_suspend() {
                true => Some(Action::Suspend),
                false => self.screen.listen(analysis, std::mem::take(&mut timeout))?,
            };
            match action {
                None => break,
                Some(Action::Leave) => return Ok(true),
                Some(Action::Stay) => continue,
                Some(Action::Save) => self.save(analysis),
                Some(Action::Suspend) => {
                    let stop = || self.signals.suspend_this_process();
                    self.feed.while_paused(&mut || self.screen.put_away_for(&stop))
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
        if let Ok(path) = saved {
            self.saved.push(std::path::absolute(&path).unwrap_or(path));
        }
    }
}

fn save_in(folder: &Path, analysis: &Analysis) -> Result<PathBuf> {
    let header = &analysis.model.header;
    let stem = format!(
        "skillspy-{}-{}",
        header.target.pid,
        words::date(header.started_unix_ms).replace(['-', ':'], "")
    );
    let names = (1..MAX_NAME_ATTEMPTS).map(|number| {
        if number == 1 { format!("{stem}.html") } else { format!("{stem}-{number}.html") }
    });
    let path = names.map(|name| folder.join(name)).find(|path| path.symlink_metadata().is_err());
    let path = path.context("this folder has too many reports. Remove some")?;
    output::write(Some(&path), false, |out| {
        report::write(analysis, Format::Html, &Options::default(), out)
    })?;
    Ok(path)
}
