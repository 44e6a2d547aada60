//! What `record`, `top` and `demo` share: a trace that ends on a signal, and may go to a file.

use super::output::{self, cannot_write};
use crate::{
    config::Config,
    event::{Event, Header, recording::Writer},
    trace::{Options, Ready, Trace},
    wire::users::Source,
};
use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGTSTP, SIGXFSZ};
use std::{
    fs::File,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

const PATIENCE: Duration = Duration::from_millis(20);
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Tracing {
    /// The share of one core that the probes may cost the target, averaged over 10 s. 100 keeps
    /// every probe on, whatever it costs
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = percent)]
    budget: f64,
    /// What names a user: header:NAME, jwt:CLAIM, cookie:NAME, query:NAME, path:INDEX, arg:PATH or
    /// meta:KEY. Join several with +. Repeat the flag for fallbacks
    #[arg(long, value_name = "SOURCE")]
    user_from: Vec<Source>,
    /// List the state of Node's own modules too
    #[arg(long)]
    internals: bool,
    /// Workflows, private tools, user sources, silences and more, in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Show the values and handles that findings are about. The output then holds secrets
    #[arg(long)]
    keep_values: bool,
}

fn percent(text: &str) -> Result<f64, String> {
    let number =
        text.trim_end_matches('%').parse().ok().filter(|number| *number > 0.0 && *number <= 100.0);
    number.ok_or_else(|| "use a number above 0 and up to 100".to_owned())
}

struct Recorder {
    path: PathBuf,
    writer: Writer<File>,
    flushed: Instant,
}

pub struct Session {
    pub header: Header,
    pub config: Config,
    trace: Trace,
    recorder: Option<Recorder>,
    interrupted: Arc<AtomicBool>,
    suspended: Arc<AtomicBool>,
    deadline: Option<Instant>,
}

impl Session {
    /// The file is created once the target is known to be traceable, and before it is touched.
    pub fn start(pid: u32, tracing: &Tracing, file: Option<&Path>, force: bool) -> Result<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP, SIGXFSZ] {
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        let suspended = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGTSTP, suspended.clone())?;
        let config = Config::load(tracing.config.as_deref())?;
        let options = Options {
            user_from: tracing.user_from.iter().chain(&config.user_from).cloned().collect(),
            internals: tracing.internals,
            keep_values: tracing.keep_values,
            session_names: config.sessions.clone(),
            budget: (tracing.budget < 100.0).then_some(tracing.budget / 100.0),
        };
        let ready = Ready::new(pid, options)?;
        let header = ready.header.clone();
        let recorder = file.map(|path| {
            let writer = Writer::new(output::create(path, force)?, &header)
                .map_err(|error| cannot_write(path, &error))?;
            anyhow::Ok(Recorder { path: path.to_owned(), writer, flushed: Instant::now() })
        });
        let recorder = recorder.transpose()?;
        Ok(Self {
            header,
            config,
            trace: ready.start()?,
            recorder,
            interrupted,
            suspended,
            deadline: None,
        })
    }

    pub fn stop_after(&mut self, duration: Duration) {
        self.deadline = Instant::now().checked_add(duration);
    }

    pub fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }

    /// Whether Ctrl-Z has been pressed since the last call.
    pub fn should_suspend(&self) -> bool {
        self.suspended.swap(false, Ordering::Relaxed)
    }

    /// Takes the probes off first, since a stopped tracer could not. `around` is given the function
    /// that stops this process until it is continued.
    pub fn suspend(&self, around: impl FnOnce(&dyn Fn())) {
        self.trace
            .paused(|| around(&|| _ = signal_hook::low_level::emulate_default_handler(SIGTSTP)));
    }

    /// As `next`, for a command that has no screen to put away at Ctrl-Z.
    pub fn next_headless(&mut self) -> Result<Option<Vec<Event>>> {
        if self.should_suspend() {
            self.suspend(|stop| stop());
        }
        self.next()
    }

    /// The next events, perhaps none. `None` once the trace has ended and its file is complete.
    pub fn next(&mut self) -> Result<Option<Vec<Event>>> {
        if self.is_interrupted() || self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
        {
            self.trace.stop();
        }
        let Some(events) = self.trace.next(PATIENCE)? else {
            if let Some(Recorder { path, writer, .. }) = self.recorder.take() {
                writer.finish().map_err(|error| cannot_write(&path, &error))?;
            }
            return Ok(None);
        };
        if let Some(recorder) = &mut self.recorder {
            recorder.write(&events).map_err(|error| cannot_write(&recorder.path, &error))?;
        }
        Ok(Some(events))
    }
}

impl Recorder {
    fn write(&mut self, events: &[Event]) -> std::io::Result<()> {
        events.iter().try_for_each(|event| self.writer.write(event))?;
        if self.flushed.elapsed() >= FLUSH_INTERVAL {
            self.flushed = Instant::now();
            self.writer.flush()?;
        }
        Ok(())
    }
}
