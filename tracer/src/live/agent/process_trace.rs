//! The thread that traces one process for the agent, into telemetry and into a flight recorder.

use super::{Agent, archive::Trigger, flight_recorder::FlightRecorder};
use crate::{
    cli::say,
    live::pipeline::{Mode, Pipeline},
};
use anyhow::Result;
use rustc_hash::FxHashSet;
use skillspy_analysis::{rules::Severity, words};
use skillspy_event::{EndReason, Event, Header};
use skillspy_live::{
    allocator,
    target::Process,
    trace::{Options, ProcessTree, Ready},
};
use skillspy_views::report::findings;
use std::{
    sync::{Arc, PoisonError},
    thread,
    time::{Duration, Instant},
};

/// An attach can fail because the process is still starting, so it is tried again.
const ATTACH_ATTEMPTS: u32 = 3;
/// The wait before the next attempt is this, times the number of attempts so far.
const ATTACH_BACKOFF: Duration = Duration::from_millis(500);
/// The longest wait for events, and so the longest that a due save is late.
const EVENT_TIMEOUT: Duration = Duration::from_millis(250);
/// A finding's lines of source, and its consequences, come a moment after it.
const SAVE_DELAY: Duration = Duration::from_secs(2);
/// A burst of findings must not fill the archive with nearly equal recordings.
const SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// Bounds the set of printed warnings. Those beyond it may be printed more than once.
const MAX_REMEMBERED_WARNINGS: usize = 256;

impl Agent {
    /// Returns when the trace is over. It is false if the process could not be traced.
    pub(super) fn trace(&self, pid: u32) -> bool {
        let result = match self.attach_with_retries(pid) {
            Ok(Some((header, tree))) => self.consume(header, tree),
            Ok(None) => Ok(()),
            Err(error) => Err(error),
        };
        if let Err(error) = &result {
            say(&format!("process {pid} is not traced: {error:#}"));
        }
        result.is_ok()
    }

    /// Returns `None` if the process has exited or the agent is stopping.
    fn attach_with_retries(&self, pid: u32) -> Result<Option<(Header, ProcessTree)>> {
        let Ok(process) = Process::open(pid) else { return Ok(None) };
        let is_over = || self.signals.is_interrupted() || process.has_exited();
        let mut attempt = 1;
        loop {
            let guard = self.attach_lock.lock().unwrap_or_else(PoisonError::into_inner);
            if is_over() {
                return Ok(None);
            }
            match self.attach(pid) {
                Ok(attached) => return Ok(Some(attached)),
                Err(_) if is_over() => return Ok(None),
                Err(error) if attempt == ATTACH_ATTEMPTS => return Err(error),
                Err(_) => tracing::debug!(pid, attempt, "the attach failed, and is tried again"),
            }
            drop(guard);
            thread::sleep(ATTACH_BACKOFF * attempt);
            attempt += 1;
        }
    }

    fn attach(&self, pid: u32) -> Result<(Header, ProcessTree)> {
        let selector = self.selector.clone();
        let options = Options {
            is_one_of_many: true,
            is_traced_apart: Some(Arc::new(move |pid| selector.matches(pid))),
            ..self.options.clone()
        };
        let ready = Ready::new(pid, options)?;
        Ok((ready.header.clone(), ProcessTree::start(ready, Vec::new())?))
    }

    fn consume(&self, header: Header, mut tree: ProcessTree) -> Result<()> {
        let mut pipeline = Pipeline::new(self.pipeline.clone(), Mode::Agent, header, |header| {
            Ok(FlightRecorder::new(header.clone(), &self.archive, self.keep))
        })?;
        let target = &pipeline.header().target;
        say(&format!("tracing process {} (Node {}): {}", target.pid, target.node, target.command));
        let mut log = ProcessLog { pid: target.pid, warned: FxHashSet::default() };
        let mut save_at = None;
        let mut earliest_save = Instant::now();
        while let Some(mut events) = tree.next(EVENT_TIMEOUT)? {
            let findings = pipeline.process(&mut events)?;
            log.events(&events);
            if let Some(problem) = pipeline.sink().take_problem() {
                log.line(&format!("warning: {problem}"));
            }
            for finding in findings.iter().filter(|finding| finding.severity >= Severity::Medium) {
                let severity = words::variant(finding.severity);
                log.line(&format!("{severity} {}", findings::headline(finding)));
                // A crossing has been held back for as long already.
                let delay = if finding.handovers.is_empty() { SAVE_DELAY } else { Duration::ZERO };
                save_at.get_or_insert(earliest_save.max(Instant::now() + delay));
            }
            allocator::tidy_this_thread();
            let end = pipeline.model().end;
            let is_due = save_at.take_if(|at| end.is_some() || Instant::now() >= *at).is_some();
            if is_due || end == Some(EndReason::TargetExited) {
                let trigger = if is_due { Trigger::Finding } else { Trigger::Exit };
                self.save(&mut pipeline, trigger, &log);
                earliest_save = Instant::now() + SAVE_INTERVAL;
            }
        }
        drop(tree);
        let has_exited = pipeline.model().end == Some(EndReason::TargetExited);
        log.line(if has_exited { "it has exited" } else { "its probes are off" });
        Ok(())
    }

    fn save(&self, pipeline: &mut Pipeline<FlightRecorder>, trigger: Trigger, log: &ProcessLog) {
        let (recorder, model) = pipeline.sink_and_model();
        match recorder.save(model, trigger) {
            Ok(path) => {
                if let Some(metrics) = &self.pipeline.telemetry.metrics {
                    metrics.saved.inc();
                }
                log.line(&format!("saved {}", path.display()));
            }
            Err(error) => log.line(&format!("warning: its recording is not saved: {error:#}")),
        }
    }
}

/// The agent's messages about one process.
struct ProcessLog {
    pid: u32,
    warned: FxHashSet<String>,
}

impl ProcessLog {
    fn line(&self, text: &str) {
        say(&format!("process {}: {text}", self.pid));
    }

    fn events(&mut self, events: &[Event]) {
        for event in events {
            match event {
                Event::BlindSpot { text, .. } if !self.warned.contains(text) => {
                    self.line(&format!("warning: {text}"));
                    if self.warned.len() < MAX_REMEMBERED_WARNINGS {
                        self.warned.insert(text.clone());
                    }
                }
                Event::Death { oom_kill: Some(true), .. } => {
                    self.line("its cgroup counted an OOM kill");
                }
                _ => {}
            }
        }
    }
}
