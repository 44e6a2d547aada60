//! What `record`, `top` and `demo` share: a trace that ends on a signal, and may go to a file.

use super::{progress::Progress, recorder::Recorder, say, signals::Signals, watch::Feed};
use crate::{
    config::Config,
    telemetry::{Monitor, OtlpMode, Telemetry},
};
use anyhow::Result;
use skillspy_detect::wire::users::Source;
use skillspy_event::{Event, Header, pseudonyms::Pseudonyms};
use skillspy_live::{
    target::Process,
    trace::{Options, ProcessTree, Ready},
};
use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

const TIMEOUT: Duration = Duration::from_millis(20);
const EXPORT_INTERVAL: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Tracing {
    /// The share of one core that the probes may cost the target, averaged over 10 s. 100 keeps
    /// every probe on, whatever it costs
    #[arg(long, value_name = "PERCENT", default_value = "5", value_parser = percent)]
    budget: f64,
    /// Only read the heap: state, the memory's ledger and censuses. It needs only the right to read the
    /// process, and can run for days
    #[arg(long)]
    pub no_probes: bool,
    /// What names a user: header:NAME, jwt:CLAIM, cookie:NAME, query:NAME, path:INDEX, arg:PATH or
    /// meta:KEY. Join several with +. Repeat the flag for fallbacks
    #[arg(long, value_name = "SOURCE")]
    user_from: Vec<Source>,
    /// Also trace the Node processes below it, such as cluster workers and stdio children
    #[arg(long)]
    pub subprocesses: bool,
    /// List the state of Node's own modules too
    #[arg(long)]
    internals: bool,
    /// Workflows, private tools, user sources, silences and more, in TOML
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Show the values and handles that findings are about. The output then holds secrets
    #[arg(long)]
    keep_values: bool,
    /// Rename users, upstream hosts and folders, and keep no source, so that the output can leave the team
    #[arg(long, conflicts_with = "keep_values")]
    pub pseudonymize: bool,
    /// Send requests as spans and findings as log records, by OTLP/HTTP. With no URL, to where the
    /// OTEL_* variables say
    #[arg(long, value_name = "URL")]
    otlp: Option<Option<String>>,
    /// Serve /metrics for Prometheus. A port alone is on loopback
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
}

impl Tracing {
    pub fn options(&self, config: &Config) -> Options {
        Options {
            user_from: self.user_from.iter().chain(&config.user_from).cloned().collect(),
            internals: self.internals,
            keep_values: self.keep_values,
            session_names: config.sessions.clone(),
            budget: (self.budget < 100.0 && !self.no_probes).then_some(self.budget / 100.0),
            subprocesses: self.subprocesses,
            no_probes: self.no_probes,
            ..Options::default()
        }
    }

    /// `unasked` holds where there is no `--otlp`.
    pub fn telemetry(&self, unasked: OtlpMode) -> Result<Arc<Telemetry>> {
        let wish = self.otlp.as_ref().map_or(unasked, |url| OtlpMode::To(url.as_deref()));
        let telemetry = Telemetry::start(wish, self.metrics.as_deref())?;
        telemetry.warnings.iter().for_each(|text| say(&format!("warning: {text}")));
        Ok(telemetry)
    }
}

/// What a trace needs apart from its target, so that a mistake in it shows before anything is started.
pub struct Setup<'a> {
    tracing: &'a Tracing,
    config: Arc<Config>,
    telemetry: Arc<Telemetry>,
    duration: Option<Duration>,
}

impl<'a> Setup<'a> {
    pub fn of(tracing: &'a Tracing) -> Result<Self> {
        Ok(Self {
            tracing,
            config: Config::load(tracing.config.as_deref())?.into(),
            telemetry: tracing.telemetry(OtlpMode::None)?,
            duration: None,
        })
    }

    pub fn for_at_most(self, duration: Option<Duration>) -> Self {
        Self { duration, ..self }
    }
}

fn percent(text: &str) -> Result<f64, String> {
    let number =
        text.trim_end_matches('%').parse().ok().filter(|number| *number > 0.0 && *number <= 100.0);
    number.ok_or_else(|| "use a number above 0 and up to 100".to_owned())
}

pub struct Session {
    pub header: Header,
    pub signals: Signals,
    pub config: Arc<Config>,
    pub telemetry: Arc<Telemetry>,
    monitor: Option<Monitor>,
    /// When the recording last heard how the export fares.
    accounted: Instant,
    trace: ProcessTree,
    pseudonyms: Option<Pseudonyms>,
    recorder: Option<Recorder>,
}

impl Session {
    /// The file is created once the target is known to be traceable, and before it is touched.
    pub fn start(
        (pid, siblings): (u32, Vec<Process>),
        Setup { tracing, config, telemetry, duration }: Setup,
        file: Option<&Path>,
        force: bool,
        signals: Signals,
    ) -> Result<Self> {
        let _progress = signals.is_in_charge.then(|| {
            Progress::spinner(if tracing.no_probes {
                "reading the heap"
            } else {
                "reading the heap and loading the probes"
            })
        });
        let interrupts = signals.interrupts.clone();
        let ready = Ready::new(pid, Options { interrupts, ..tracing.options(&config) })?;
        let mut header = ready.header.clone();
        let pseudonyms = tracing.pseudonymize.then(|| Pseudonyms::new(&mut header)).transpose()?;
        let recorder = file.map(|path| Recorder::create(path, force, &header)).transpose()?;
        let monitor = telemetry.is_on().then(|| Monitor::new(&telemetry, &header)).transpose()?;
        let (trace, accounted) = (ProcessTree::start(ready, siblings)?, Instant::now());
        if let Some(deadline) = duration.and_then(|duration| Instant::now().checked_add(duration)) {
            signals.interrupts.deadline.get_or_init(|| deadline);
        }
        Ok(Self {
            header,
            signals,
            config,
            telemetry,
            monitor,
            accounted,
            trace,
            pseudonyms,
            recorder,
        })
    }

    /// Adds how the export fares, now and then, and for good before the end.
    fn report(&mut self, events: &mut Vec<Event>) {
        let Some(monitor) = &mut self.monitor else { return };
        monitor.observe(events, &self.config.policy);
        if monitor.model.end.is_some() {
            let end = events.pop();
            events.extend(self.telemetry.finish().map(Event::Export).into_iter().chain(end));
        } else if self.accounted.elapsed() >= EXPORT_INTERVAL {
            self.accounted = Instant::now();
            events.extend(self.telemetry.delivery().map(Event::Export));
        }
    }

    /// As `next`, for a command that has no screen to put away at Ctrl-Z.
    pub fn next_headless(&mut self) -> Result<Option<Vec<Event>>> {
        if self.signals.interrupts.should_suspend() {
            self.trace.paused(|| self.signals.stop_this_process());
        }
        self.next()
    }

    /// Takes the probes off, and completes the file.
    pub fn finish(mut self) -> Result<()> {
        let _progress = Progress::spinner("taking the probes off");
        self.trace.stop();
        while self.next()?.is_some() {}
        Ok(())
    }
}

impl Feed for Session {
    /// Takes the probes off first, since a stopped tracer could not.
    fn set_aside_for(&mut self, work: &mut dyn FnMut()) {
        self.trace.paused(work);
    }

    /// Its file is complete by the time that it gives `None`.
    fn next(&mut self) -> Result<Option<Vec<Event>>> {
        let Some(mut events) = self.trace.next(TIMEOUT)? else {
            return self.recorder.take().map_or(Ok(()), Recorder::finish).map(|()| None);
        };
        if let Some(pseudonyms) = &mut self.pseudonyms {
            events.retain_mut(|event| pseudonyms.apply(event));
        }
        self.report(&mut events);
        if let Some(recorder) = &mut self.recorder {
            recorder.write(&events)?;
        }
        Ok(Some(events))
    }
}
