//! What happens to a live trace's events, in every command: pseudonymize, then monitor, then record.
//!
//! Pseudonyms come first, so that neither telemetry nor a recording ever gets a real name.

use crate::{
    config::Config,
    live::telemetry::{Monitor, Telemetry},
};
use anyhow::Result;
use skillspy_analysis::{model::Model, rules::Finding};
use skillspy_event::{Event, Header, Nanos, pseudonyms::Pseudonyms};
use std::{
    sync::Arc,
    time::{Duration, Instant},
};

/// A recording that is cut off still has export counts that are at most this old.
const EXPORT_COUNT_INTERVAL: Duration = Duration::from_secs(2);

/// The last stage, which stores events.
pub trait Sink {
    fn write(&mut self, events: &[Event]) -> Result<()>;

    /// Comes before each write. With a time, a finding from then is yet to be reported, and needs its history.
    fn keep_from(&mut self, _held_since_ns: Option<Nanos>) {}
}

impl<S: Sink> Sink for Option<S> {
    fn write(&mut self, events: &[Event]) -> Result<()> {
        self.as_mut().map_or(Ok(()), |sink| sink.write(events))
    }
}

/// What the pipelines of one tracer have in common.
#[derive(Clone)]
pub struct Settings {
    pub pseudonymize: bool,
    pub config: Arc<Config>,
    pub telemetry: Arc<Telemetry>,
}

/// Who runs the trace.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// The tracer has only this trace. It is monitored only for telemetry, it records the export's
    /// counts, and its end closes the export.
    Command,
    /// The trace is one of many that share the export. It is always monitored, since a finding
    /// makes the agent save a recording.
    Agent,
}

/// The stages for one trace.
pub struct Pipeline<S> {
    settings: Settings,
    mode: Mode,
    pseudonyms: Option<Pseudonyms>,
    monitor: Monitor,
    export_counted_at: Instant,
    sink: S,
}

impl<S: Sink> Pipeline<S> {
    /// `open_sink` gets the header with its pseudonyms.
    pub fn new(
        settings: Settings,
        mode: Mode,
        mut header: Header,
        open_sink: impl FnOnce(&Header) -> Result<S>,
    ) -> Result<Self> {
        let pseudonyms = settings.pseudonymize.then(|| Pseudonyms::new(&mut header)).transpose()?;
        let sink = open_sink(&header)?;
        let monitor = Monitor::new(&settings.telemetry, &header)?;
        Ok(Self { settings, mode, pseudonyms, monitor, export_counted_at: Instant::now(), sink })
    }

    /// The header, with its pseudonyms.
    pub fn header(&self) -> &Header {
        &self.monitor.model.header
    }

    /// The monitor's model, which stays empty if the trace is not monitored.
    pub fn model(&self) -> &Model {
        &self.monitor.model
    }

    pub fn sink(&mut self) -> &mut S {
        &mut self.sink
    }

    /// For a sink that needs the model to save what it holds.
    pub fn sink_and_model(&mut self) -> (&mut S, &Model) {
        (&mut self.sink, &self.monitor.model)
    }

    /// Leaves `events` as they were recorded. Returns the findings that are new or more severe.
    pub fn process(&mut self, events: &mut Vec<Event>) -> Result<Vec<Finding>> {
        if let Some(pseudonyms) = &mut self.pseudonyms {
            events.retain_mut(|event| pseudonyms.apply(event));
        }
        let (mut findings, held_since_ns) = (Vec::new(), self.monitor.held_since_ns());
        if self.mode == Mode::Agent || self.settings.telemetry.is_on() {
            findings = self.monitor.observe(events, &self.settings.config.policy);
        }
        if self.mode == Mode::Command {
            self.add_export_counts(events);
        }
        self.sink.keep_from(held_since_ns);
        self.sink.write(events)?;
        Ok(findings)
    }

    fn add_export_counts(&mut self, events: &mut Vec<Event>) {
        let telemetry = &self.settings.telemetry;
        if self.monitor.model.end.is_some() {
            // The final counts go before `End`, which must stay the last event.
            let end = events.pop();
            events.extend(telemetry.finish().map(Event::Export));
            events.extend(end);
        } else if self.export_counted_at.elapsed() >= EXPORT_COUNT_INTERVAL {
            self.export_counted_at = Instant::now();
            events.extend(telemetry.delivery().map(Event::Export));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use skillspy_event::recording::Reader;

    impl Sink for Vec<Event> {
        fn write(&mut self, events: &[Event]) -> Result<()> {
            self.extend_from_slice(events);
            Ok(())
        }
    }

    /// Takes the demo's recording through a pipeline, in one batch.
    fn demo(mode: Mode, pseudonymize: bool) -> (Pipeline<Vec<Event>>, Vec<Finding>) {
        let (header, mut reader) = Reader::new(crate::cli::demo::RECORDING).unwrap();
        let mut events = std::iter::from_fn(|| reader.next_event().unwrap()).collect();
        let settings = Settings { pseudonymize, config: Arc::default(), telemetry: Arc::default() };
        let mut pipeline = Pipeline::new(settings, mode, header, |_| Ok(Vec::new())).unwrap();
        let findings = pipeline.process(&mut events).unwrap();
        (pipeline, findings)
    }

    #[test]
    fn the_monitor_and_the_sink_get_only_pseudonyms() {
        let (_, findings) = demo(Mode::Agent, false);
        let real: Vec<_> = findings.iter().flat_map(|finding| &finding.users).collect();
        assert!(!real.is_empty());

        let (mut pipeline, findings) = demo(Mode::Agent, true);
        let mut users: Vec<_> = findings.iter().flat_map(|finding| &finding.users).collect();
        assert!(pipeline.header().pseudonymized && !users.is_empty());
        for event in pipeline.sink().iter() {
            if let Event::Request(request) = event {
                users.push(&request.caller.user);
            }
        }
        assert_eq!(users.iter().find(|user| real.contains(user)), None);
    }

    #[test]
    fn a_command_without_telemetry_records_and_runs_no_rules() {
        let (mut pipeline, findings) = demo(Mode::Command, false);
        assert!(findings.is_empty());
        assert!(matches!(pipeline.sink().last(), Some(Event::End { .. })));
    }
}
