//! A live trace: three threads that turn a running process into a stream of events.
//!
//! `control` holds the probes, `drain` reads their records, and `survey` reads the heap. None waits
//! for another, so a slow disk or a large heap cannot keep probes on when they must come off.

mod control;
mod drain;
mod governor;
mod link;
mod quotes;
mod survey;
mod watch;

pub use survey::snapshot;

use crate::{
    capture::{Capture, stacks::Stacks},
    event::{EndReason, Event, Header},
    fingerprint::Fingerprinter,
    flow::Flow,
    probe::{Probes, Ring, SAMPLE_HZ},
    state::{StateReader, contents::Contents},
    target::{Target, points, presence::Presence, privileges, symbolizer::Symbolizer},
    v8::frames::FrameReader,
    wire::{
        Wire,
        users::{Source, Users},
    },
};
use anyhow::{Context, Result, anyhow, bail};
use control::{Control, Terms};
use link::Link;
use std::{
    sync::mpsc::{Receiver, RecvTimeoutError},
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};
use watch::Watch;

/// Of a core.
const BUSY: f64 = 0.25;

#[derive(Clone, Default)]
pub struct Options {
    pub user_from: Vec<Source>,
    /// List the state of Node's own modules too.
    pub internals: bool,
    pub keep_values: bool,
    pub session_names: Vec<String>,
    /// The share of one core that the probes may cost the target. `None` for no governor.
    pub budget: Option<f64>,
}

/// Everything is checked and loaded, and the target is still untouched.
pub struct Ready {
    pub header: Header,
    target: Target,
    options: Options,
    probes: Probes,
    ring: Ring,
    state: StateReader,
    /// The share of a core that the target has used meanwhile.
    load: f64,
}

pub struct Trace {
    link: link::Handle,
    events: Receiver<Vec<Event>>,
    threads: Vec<JoinHandle<()>>,
}

pub fn header_for(target: &Target) -> Header {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Header {
        tracer: env!("CARGO_PKG_VERSION").into(),
        started_unix_ms: since_epoch.as_millis() as u64,
        target: target.info(),
        sample_hz: SAMPLE_HZ,
        root: target.root(),
        script: target.main_script(),
        ..Header::default()
    }
}

impl Ready {
    pub fn new(pid: u32, options: Options) -> Result<Self> {
        let target = Target::open(pid).map_err(privileges::also_for_probes)?;
        privileges::require_for_probes()?;
        let (started, cpu_before_ns) = (Instant::now(), target.process.cpu_ns());
        let (heap, main_script, internals) =
            (target.heap(), target.main_script(), options.internals);
        // The verifier and the first survey each take a good part of a second.
        let (loaded, state) = thread::scope(|scope| {
            let state =
                scope.spawn(move || StateReader::open(heap, main_script.as_deref(), internals));
            let plan = points::derive(&target.binary, &target.layout)
                .map_err(|error| target.unreadable(&error));
            (
                plan.and_then(|plan| {
                    Probes::load(target.process.pid(), target.binary.path.clone(), plan)
                }),
                state.join(),
            )
        });
        let state = state
            .map_err(|_| anyhow!("the heap reader failed"))?
            .map_err(|error| target.unreadable(&error))?;
        let (probes, ring) = loaded?;
        let used_ns =
            target.process.cpu_ns().zip(cpu_before_ns).map_or(0, |(now, then)| now - then);
        let load = used_ns as f64 / started.elapsed().as_nanos() as f64;
        let Options { keep_values, budget, .. } = options;
        let header = Header { keep_values, budget, ..header_for(&target) };
        Ok(Self { header, target, options, probes, ring, state, load })
    }

    /// Returns once the probes are live and the first sizes are taken.
    pub fn start(self) -> Result<Trace> {
        let Self { target, options, probes, ring, mut state, load, .. } = self;
        let presence = Presence::of(&target);
        let blindness = target.blindness(&presence)?;
        let (link, events) = Link::new(target.process.clone());
        let fingerprinter = Fingerprinter::new()?;
        let wire = Wire::new(Users::new(options.user_from, fingerprinter.clone()));
        let flow = Flow::new(
            header_for(&target).started_unix_ms,
            options.keep_values,
            options.session_names,
        );
        let (heap, reader, contents) = (
            target.heap().for_glances(),
            FrameReader::new(target.heap().for_glances()),
            Contents::new(target.environ()),
        );
        let symbolizer =
            Symbolizer::new(target.process.clone(), target.binary.mapping.inode, target.binary.elf);
        let stacks = Stacks::new(symbolizer, reader);
        let capture =
            Capture::new(link.origin_ns(), target.process, heap, fingerprinter, wire, stacks, flow);

        survey::first(&mut state, &link);
        link.notices.is_too_early.post(options.budget.is_some() && load > BUSY);
        let control = Control::start(
            probes,
            presence,
            blindness,
            &Terms { budget: options.budget, load },
            link.clone(),
        )?;
        let mut trace = Trace { link: link.handle(), events, threads: Vec::new() };
        trace.spawn("control", move || control.run())?;
        // Only now, so that whatever state gains later was seen on the wire.
        let (watch, changes) = Watch::start(contents, &state, &link);
        let (drain_link, survey_link) = (link.clone(), link);
        trace.spawn("drain", move || drain::run(ring, capture, &changes, &drain_link))?;
        trace.spawn("survey", move || survey::run(state, watch, &survey_link))?;
        if trace.link.notices.is_too_early.take() {
            thread::sleep(2 * control::CHECK_INTERVAL);
        }
        Ok(trace)
    }
}

impl Trace {
    /// The probes come off, and the last events follow.
    pub fn stop(&self) {
        self.link.stop();
    }

    /// Runs `work` with every probe off. What the target does meanwhile is a gap in the trace.
    pub fn paused(&self, work: impl FnOnce()) {
        let notices = &self.link.notices;
        let await_answer = |wanted| {
            while notices.is_paused.read() != wanted && !self.link.probes_are_off() {
                thread::sleep(Duration::from_millis(1));
            }
        };
        notices.pause.post(true);
        await_answer(true);
        work();
        notices.pause.post(false);
        await_answer(false);
    }

    /// The next events, or none if `patience` runs out. `None` after the `End` event.
    pub fn next(&mut self, patience: Duration) -> Result<Option<Vec<Event>>> {
        match self.events.recv_timeout(patience) {
            Ok(events) => Ok(Some(events)),
            Err(RecvTimeoutError::Timeout) => Ok(Some(Vec::new())),
            Err(RecvTimeoutError::Disconnected) if self.threads.is_empty() => Ok(None),
            Err(RecvTimeoutError::Disconnected) => {
                if self.threads.drain(..).any(|thread| thread.join().is_err()) {
                    bail!(
                        "the trace ended early on an internal error. Please report the lines above"
                    );
                }
                let reason = if self.link.target_has_exited() {
                    EndReason::TargetExited
                } else {
                    EndReason::Stopped
                };
                Ok(Some(vec![Event::End { at_ns: self.link.now(), reason }]))
            }
        }
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let stop_with_it = link::StopOnDrop(self.link.clone());
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let _stop_with_it = stop_with_it;
            work();
        });
        self.threads.push(thread.context("cannot start a thread")?);
        Ok(())
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.stop();
        while !self.link.probes_are_off() && self.events.recv().is_ok() {}
    }
}
