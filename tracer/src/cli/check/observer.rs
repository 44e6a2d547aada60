//! Collects the events of a check on a thread of its own, from probes or from the clients' own view.

use crate::{
    cli::{replay::KEPT_REQUESTS, signals::Signals},
    config::Config,
};
use anyhow::{Context, Result, anyhow};
use skillspy_analysis::model::Model;
use skillspy_check::{ClientView, Endpoint, Tap};
use skillspy_detect::detector::Settings;
use skillspy_event::{Event, Header, TargetInfo, check::Check, fingerprint::Fingerprinter};
use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
    time::SystemTime,
};

/// Gives the next events after a short wait, and `None` after the last. It ends when the signals' `stop` is set.
pub type Source = Box<dyn FnMut() -> Result<Option<Vec<Event>>> + Send>;

/// All that has been seen so far.
pub struct Seen {
    pub model: Model,
    pub events: Vec<Event>,
}

pub struct Observer {
    seen: Arc<Mutex<Seen>>,
    thread: JoinHandle<Result<()>>,
    signals: Signals,
}

/// The source for a check with no `--pid`.
pub fn client_view(
    endpoint: &Endpoint,
    config: &Config,
    signals: Signals,
) -> Result<(Header, Source, Tap)> {
    let started_unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
    let settings = Settings {
        origin_unix_ms: started_unix_ms,
        user_from: config.user_from.clone(),
        tenant_from: config.tenant_from.clone(),
        refusal_phrases: config.refusal_phrases.clone(),
        session_names: config.sessions.clone(),
        ..Settings::default()
    };
    let (view, tap) = ClientView::new(settings, Fingerprinter::new()?);
    let target = TargetInfo { command: endpoint.to_string(), ..TargetInfo::default() };
    let header = Header {
        tracer: env!("CARGO_PKG_VERSION").into(),
        started_unix_ms,
        target,
        ..Header::default()
    };
    let mut view = Some(view);
    let source = move || {
        if signals.should_suspend() {
            signals.suspend_this_process();
        }
        let last = view.take_if(|_| signals.is_interrupted()).map(ClientView::finish);
        Ok(last.or_else(|| view.as_mut().map(ClientView::next_events)))
    };
    Ok((header, Box::new(source), tap))
}

fn lock(seen: &Mutex<Seen>) -> MutexGuard<'_, Seen> {
    seen.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Observer {
    pub fn start(
        header: Header,
        check: Check,
        mut source: Source,
        signals: Signals,
    ) -> Result<Self> {
        let model = Model::new(Header { check: Some(check), ..header }, KEPT_REQUESTS);
        let seen = Arc::new(Mutex::new(Seen { model, events: Vec::new() }));
        let (shared, ending) = (seen.clone(), signals.clone());
        let mut collect = move || {
            while let Some(events) = source()? {
                let mut seen = lock(&shared);
                events.iter().for_each(|event| seen.model.apply(event.clone()));
                seen.events.extend(events);
            }
            Ok(())
        };
        let thread = thread::Builder::new().name("observer".into()).spawn(move || {
            let result = collect();
            // Calls that nothing observes are of no use.
            ending.interrupt();
            result
        });
        Ok(Self { seen, thread: thread.context("cannot start a thread")?, signals })
    }

    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        lock(&self.seen)
    }

    /// Takes the probes off, and waits for the last events.
    pub fn finish(self) -> Result<Seen> {
        self.signals.interrupt();
        self.thread.join().map_err(|_| {
            anyhow!("the check ended on an internal error. Please report the lines above")
        })??;
        let seen = Arc::into_inner(self.seen).context("the observer has not ended")?;
        Ok(seen.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}
