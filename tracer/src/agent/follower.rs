//! One process's trace in the agent: into telemetry, and into its flight recorder.

use super::{Agent, Crew, archive::Occasion, flight::Flight};
use crate::telemetry::Monitor;
use anyhow::Result;
use skillspy_analysis::{rules::Severity, words};
use skillspy_event::{EndReason, Event, Header, pseudonyms::Pseudonyms};
use skillspy_live::{
    allocator,
    target::Process,
    trace::{Options, ProcessTree, Ready},
};
use skillspy_views::report::findings;
use std::{
    sync::{Arc, PoisonError, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

const ATTEMPTS: u32 = 3;
const TIMEOUT: Duration = Duration::from_millis(250);
/// A finding's lines of source, and what follows from it, come a moment later.
const SAVE_DELAY: Duration = Duration::from_secs(2);
const SAVE_INTERVAL: Duration = Duration::from_secs(30);

impl Agent<'_> {
    /// Returns whether the process could be traced.
    pub(super) fn follow(&self, pid: u32, crew: &Crew) -> bool {
        let Ok(process) = Process::open(pid) else { return true };
        let is_over = || (self.is_stopping)() || process.has_exited();
        for attempt in 1..=ATTEMPTS {
            let turn = crew.attaching.lock().unwrap_or_else(PoisonError::into_inner);
            let attached = (!is_over()).then(|| self.attach(pid));
            drop(turn);
            let result = match attached {
                None => return true,
                Some(Ok((header, trace))) => {
                    crew.recording.fetch_add(1, Ordering::Relaxed);
                    let result = self.trace(header, trace, crew);
                    crew.recording.fetch_sub(1, Ordering::Relaxed);
                    result
                }
                Some(Err(_)) if is_over() => return true,
                // It may still be starting.
                Some(Err(_)) if attempt < ATTEMPTS => {
                    thread::sleep(Duration::from_millis(500) * attempt);
                    continue;
                }
                Some(Err(error)) => Err(error),
            };
            return result
                .map_err(|error| (self.say)(&format!("process {pid} is not traced: {error:#}")))
                .is_ok();
        }
        false
    }

    fn attach(&self, pid: u32) -> Result<(Header, ProcessTree)> {
        let selector = self.selector.clone();
        let options = Options {
            is_one_of_many: true,
            is_traced_apart: Some(Arc::new(move |pid| selector.takes(pid))),
            ..self.options.clone()
        };
        let ready = Ready::new(pid, options)?;
        Ok((ready.header.clone(), ProcessTree::start(ready, Vec::new())?))
    }

    fn trace(&self, mut header: Header, mut trace: ProcessTree, crew: &Crew) -> Result<()> {
        let mut pseudonyms = self.pseudonymize.then(|| Pseudonyms::new(&mut header)).transpose()?;
        let (target, mut monitor) =
            (header.target.clone(), Monitor::new(&self.telemetry, &header)?);
        let say = |text: &str| (self.say)(&format!("process {}: {text}", target.pid));
        (self.say)(&format!(
            "tracing process {} (Node {}): {}",
            target.pid, target.node, target.command
        ));
        let mut flight = Flight::new(header, &self.archive, self.keep);
        let (mut save_at, mut next_save) = (None, Instant::now());
        while let Some(mut events) = trace.next(TIMEOUT)? {
            if let Some(pseudonyms) = &mut pseudonyms {
                events.retain_mut(|event| pseudonyms.apply(event));
            }
            for event in &events {
                match event {
                    Event::BlindSpot { text, .. }
                        if monitor.model.coverage.notes.iter().all(|note| note.1 != *text) =>
                    {
                        say(&format!("warning: {text}"))
                    }
                    Event::Death { oom_kill: Some(true), .. } => {
                        say("its cgroup counted an OOM kill")
                    }
                    _ => {}
                }
            }
            let share =
                self.archive.live_bytes() / crew.recording.load(Ordering::Relaxed).max(1) as u64;
            flight
                .add(&events, share)
                .iter()
                .for_each(|trouble| say(&format!("warning: {trouble}")));
            for finding in monitor
                .observe(&events, &self.config.policy)
                .iter()
                .filter(|finding| finding.severity >= Severity::Medium)
            {
                say(&format!(
                    "{} {}",
                    words::variant(finding.severity),
                    findings::headline(finding)
                ));
                save_at.get_or_insert(next_save.max(Instant::now() + SAVE_DELAY));
            }
            allocator::tidy_this_thread();
            let end = monitor.model.end;
            let is_due = save_at.take_if(|at| end.is_some() || Instant::now() >= *at).is_some();
            if is_due || end == Some(EndReason::TargetExited) {
                let saved = flight
                    .save(&monitor.model, if is_due { Occasion::Finding } else { Occasion::Exit });
                self.telemetry
                    .metrics
                    .iter()
                    .for_each(|metrics| _ = metrics.saved.inc_by(saved.is_ok().into()));
                say(&saved.map_or_else(
                    |error| format!("warning: its recording is not saved: {error:#}"),
                    |path| format!("saved {}", path.display()),
                ));
                next_save = Instant::now() + SAVE_INTERVAL;
            }
        }
        drop(trace);
        say(if monitor.model.end == Some(EndReason::TargetExited) {
            "it has exited"
        } else {
            "its probes are off"
        });
        Ok(())
    }
}
