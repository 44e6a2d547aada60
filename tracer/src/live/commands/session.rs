//! What `record`, `top` and `demo` share: a trace that ends on a signal, and may go to a file.

use super::{recorder::Recorder, selection::Servers};
use crate::{
    cli::{
        key_file, progress::Progress, say, signals::Signals, trace_flags::TraceFlags,
        tui_loop::Feed,
    },
    config::Config,
    live::{
        pipeline::{self, Mode, Pipeline},
        telemetry::{OtlpMode, Telemetry},
    },
};
use anyhow::Result;
use skillspy_event::{Event, Header};
use skillspy_live::trace::{Interrupts, Options, ProcessTree, Ready};
use std::{
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

/// The longest wait for events. It is short, since `top` reads keys between two waits.
const EVENT_TIMEOUT: Duration = Duration::from_millis(20);
/// With no screen, only Ctrl-Z waits for it.
const HEADLESS_TIMEOUT: Duration = Duration::from_millis(100);

impl TraceFlags {
    pub fn options(&self, config: &Config) -> Result<Options> {
        Ok(Options {
            fingerprinter: self
                .fingerprint_key
                .as_deref()
                .map(key_file::read_or_create)
                .transpose()?,
            user_from: self.user_from.iter().chain(&config.user_from).cloned().collect(),
            internals: self.internals,
            keep_values: self.keep_values,
            tenant_from: [&self.tenant_from[..], &config.tenant_from].concat(),
            refusal_phrases: config.refusal_phrases.clone(),
            session_names: config.sessions.clone(),
            budget: (self.budget < 100.0 && !self.no_probes).then_some(self.budget / 100.0),
            subprocesses: self.subprocesses,
            no_probes: self.no_probes,
            ..Options::default()
        })
    }

    /// Loads the config and starts telemetry. `default_otlp` applies where there is no `--otlp`.
    pub fn pipeline(&self, default_otlp: OtlpMode) -> Result<pipeline::Settings> {
        let config = Config::load(self.config.as_deref())?.into();
        let otlp = self.otlp.as_ref().map_or(default_otlp, |url| OtlpMode::To(url.as_deref()));
        let telemetry = Telemetry::start(otlp, self.metrics.as_deref())?;
        for text in &telemetry.warnings {
            say(&format!("warning: {text}"));
        }
        Ok(pipeline::Settings { pseudonymize: self.pseudonymize, config, telemetry })
    }
}

/// What a trace needs apart from its target. It is made first, so that a mistake in it shows early.
pub struct Setup<'a> {
    tracing: &'a TraceFlags,
    options: Options,
    pipeline: pipeline::Settings,
    duration: Option<Duration>,
}

impl<'a> Setup<'a> {
    pub fn of(tracing: &'a TraceFlags) -> Result<Self> {
        let pipeline = tracing.pipeline(OtlpMode::None)?;
        Ok(Self { tracing, options: tracing.options(&pipeline.config)?, pipeline, duration: None })
    }

    pub fn for_at_most(self, duration: Option<Duration>) -> Self {
        Self { duration, ..self }
    }
}

/// A running trace, and the pipeline that its events go through.
pub struct Session {
    pub signals: Signals,
    settings: pipeline::Settings,
    tree: ProcessTree,
    pipeline: Pipeline<Option<Recorder>>,
}

impl Session {
    /// The file is created once the target is known to be traceable, and before any probe is set.
    pub fn start(
        servers: Servers,
        Setup { tracing, options, pipeline: settings, duration }: Setup,
        file: Option<&Path>,
        force: bool,
        signals: Signals,
    ) -> Result<Self> {
        let _progress = signals.owns_terminal.then(|| {
            Progress::spinner(if tracing.no_probes {
                "reading the heap"
            } else {
                "reading the heap and loading the probes"
            })
        });
        let interrupts = Interrupts {
            stop: signals.stop.clone(),
            suspend: signals.suspend.clone(),
            ..Interrupts::default()
        };
        let options = Options { interrupts: interrupts.clone(), ..options };
        let ready = Ready::new(servers.first, options)?;
        let pipeline =
            Pipeline::new(settings.clone(), Mode::Command, ready.header.clone(), |header| {
                file.map(|path| Recorder::create(path, force, header)).transpose()
            })?;
        let tree = ProcessTree::start(ready, servers.others)?;
        tracing::debug!(pid = servers.first, "the trace has started");
        if let Some(deadline) = duration.and_then(|duration| Instant::now().checked_add(duration)) {
            interrupts.deadline.get_or_init(|| deadline);
        }
        Ok(Self { signals, settings, tree, pipeline })
    }

    pub fn header(&self) -> &Header {
        self.pipeline.header()
    }

    pub fn config(&self) -> Arc<Config> {
        self.settings.config.clone()
    }

    pub fn telemetry(&self) -> &Telemetry {
        &self.settings.telemetry
    }

    /// Says where telemetry goes.
    pub fn announce(&self) {
        for line in &self.telemetry().announcements {
            say(line);
        }
    }

    /// Like `next`, but it also answers Ctrl-Z, for a command that has no screen.
    pub fn next_headless(&mut self) -> Result<Option<Vec<Event>>> {
        if self.signals.should_suspend() {
            self.tree.paused(|| self.signals.suspend_this_process());
        }
        self.next_within(HEADLESS_TIMEOUT)
    }

    /// The file is complete by the time that this returns `None`.
    fn next_within(&mut self, timeout: Duration) -> Result<Option<Vec<Event>>> {
        let Some(mut events) = self.tree.next(timeout)? else {
            if let Some(recorder) = self.pipeline.sink().take() {
                recorder.finish()?;
            }
            return Ok(None);
        };
        self.pipeline.process(&mut events)?;
        Ok(Some(events))
    }

    /// Takes the probes off, and completes the file.
    pub fn finish(mut self) -> Result<()> {
        let _progress = Progress::spinner("taking the probes off");
        self.tree.stop();
        while self.next()?.is_some() {}
        Ok(())
    }
}

impl Feed for Session {
    /// Takes the probes off first, since a suspended tracer could not.
    fn while_paused(&mut self, work: &mut dyn FnMut()) {
        self.tree.paused(work);
    }

    fn next(&mut self) -> Result<Option<Vec<Event>>> {
        self.next_within(EVENT_TIMEOUT)
    }
}
