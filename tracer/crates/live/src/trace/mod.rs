//! A live trace: four threads that turn a running process into a stream of events.
//!
//! `control` holds the probes, `drain` reads their records, `survey` reads the state, and `memory_poller`
//! the memory. None waits for another, so a slow disk or a large heap cannot keep probes on when
//! they must come off.

mod child_watcher;
mod context;
mod control;
mod drain;
mod forwarding;
mod governor;
mod interrupts;
pub mod listening;
mod memory_poller;
mod poller;
mod process_tree;
mod snapshot;
mod source_lines;
mod survey;

pub use interrupts::Interrupts;
pub use process_tree::ProcessTree;
pub use snapshot::{find, snapshot};

use crate::{
    probe::{Probes, Ring, SAMPLE_HZ},
    resolve::{Resolver, stacks::Stacks},
    target::{
        Blindness, Target, breakdown::MemoryReader, builtins, presence::Presence, privileges,
        symbolizer::Symbolizer,
    },
};
use anyhow::{Context, Result, anyhow, bail};
use context::TraceContext;
use control::{Control, Terms};
use drain::Detection;
use forwarding::ForwardedIdentities;
use memory_poller::MemoryPoller;
use poller::StatePoller;
use skillspy_abi::RING_BYTES;
use skillspy_detect::{
    detector::{Detector, Settings},
    wire::users::Source,
};
use skillspy_event::{Event, Group, Header, fingerprint::Fingerprinter};
use skillspy_heap::{
    frames::FrameReader,
    state::{StateReader, contents::Contents},
};
use std::{
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

/// Of a core.
const BUSY: f64 = 0.25;
/// As large as the largest request that the SDK allows.
const SMALL_RING_BYTES: u32 = 4 << 20;

#[derive(Clone, Default)]
pub struct Options {
    pub user_from: Vec<Source>,
    /// List the state of Node's own modules too.
    pub internals: bool,
    pub keep_values: bool,
    pub session_names: Vec<String>,
    /// The share of one core that the probes may cost the target. `None` for no governor.
    pub budget: Option<f64>,
    /// Trace the Node processes below it too.
    pub subprocesses: bool,
    /// It is one of several, which share the tracer's memory.
    pub is_one_of_many: bool,
    pub no_probes: bool,
    /// Says which of the processes below it have traces of their own.
    pub is_traced_apart: Option<Predicate>,
    pub interrupts: Interrupts,
}

pub type Predicate = Arc<dyn Fn(u32) -> bool + Send + Sync>;

/// What the traces of related processes have in common.
#[derive(Clone)]
struct SharedContext {
    origin_ns: u64,
    fingerprinter: Fingerprinter,
    /// Of the requests that the nearest traced ancestor passes on.
    parents_forwarded_identities: Option<Arc<ForwardedIdentities>>,
}

/// Everything is checked and loaded, and the target is still untouched.
pub struct Ready {
    pub header: Header,
    target: Target,
    options: Options,
    probes: Option<(Probes, Ring)>,
    state: StateReader,
    /// The share of a core that the target has used meanwhile.
    load: f64,
}

struct Trace {
    forwarded_identities: Option<Arc<ForwardedIdentities>>,
    context: context::Handle,
    events: Receiver<Vec<Event>>,
    threads: Vec<JoinHandle<()>>,
}

fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

pub fn header_for(target: &Target) -> Header {
    Header {
        tracer: env!("CARGO_PKG_VERSION").into(),
        started_unix_ms: unix_ms(),
        target: target.info(),
        sample_hz: SAMPLE_HZ,
        root: target.root(),
        script: target.main_script(),
        ..Header::default()
    }
}

impl Ready {
    pub fn new(pid: u32, options: Options) -> Result<Self> {
        let target = match options.no_probes {
            true => Target::open(pid)?,
            false => Target::open(pid)
                .map_err(privileges::also_for_probes)
                .and_then(|target| privileges::require_for_probes().map(|()| target))?,
        };
        let (started, cpu_before_ns) = (Instant::now(), target.process.cpu_ns());
        let (heap, script_cache, internals) =
            (target.heap(), target.script_cache(), options.internals);
        let (ring_bytes, heap) = if options.is_one_of_many {
            (SMALL_RING_BYTES, heap.with_less_cache())
        } else {
            (RING_BYTES, heap)
        };
        // The verifier and the first survey each take a good part of a second.
        let (loaded, state) = thread::scope(|scope| {
            let state = scope.spawn(move || StateReader::open(heap, script_cache, internals));
            let load = || {
                target.plan().and_then(|plan| Probes::load(target.process.pid(), plan, ring_bytes))
            };
            ((!options.no_probes).then(load).transpose(), state.join())
        });
        let state = state
            .map_err(|_| anyhow!("the heap reader failed"))?
            .map_err(|error| target.unreadable(&error))?;
        let probes = loaded?;
        let used_ns =
            target.process.cpu_ns().zip(cpu_before_ns).map_or(0, |(now, then)| now - then);
        let load = used_ns as f64 / started.elapsed().as_nanos() as f64;
        let Options { keep_values, budget, no_probes, .. } = options;
        let header = Header { keep_values, budget, no_probes, ..header_for(&target) };
        Ok(Self { header, target, options, probes, state, load })
    }

    /// Returns once the probes are live and the first sizes are taken.
    fn start(self, shared_context: SharedContext) -> Result<Trace> {
        let Self { target, options, probes, mut state, load, .. } = self;
        let (context, events) = TraceContext::new(
            target.process.clone(),
            shared_context.origin_ns,
            options.interrupts.clone(),
        );
        let memory_reader = MemoryReader::new(&target);
        let heap_walker = state.heap_walker(memory_reader.gauge.map(|gauge| gauge.heap_offset));
        let main_isolate = heap_walker.isolates().first().copied();
        let memory_poller = MemoryPoller::open(memory_reader, &heap_walker, &context);
        let (memory_poller_context, pace) = (
            context.clone(),
            if probes.is_some() || options.is_one_of_many {
                &memory_poller::BESIDE_OTHER_WORK
            } else {
                &memory_poller::ALONE
            },
        );
        let keep_memory_poller =
            move || memory_poller.run(heap_walker, pace, &memory_poller_context);
        let Some((mut probes, ring)) = probes else {
            survey::first(&mut state, &context);
            context.report_probes_off();
            context.notices.is_drained.post(true);
            let mut trace = Trace {
                forwarded_identities: None,
                context: context.handle(),
                events,
                threads: Vec::new(),
            };
            trace.spawn("survey", move || {
                survey::run(state, StatePoller::without_probes(), &context)
            })?;
            return trace.spawn("accounts", keep_memory_poller).map(|()| trace);
        };
        let presence = Presence::of(&target);
        let blindness = target.blindness(&presence)?;
        let builtins = main_isolate
            .filter(|_| blindness == Some(Blindness::Overlay))
            .and_then(|isolate| builtins::in_use(&target, isolate));
        if let Some(builtins) = &builtins {
            probes.use_hardware_for_random(builtins);
        }
        let forwarded_identities = options.subprocesses.then(Arc::<ForwardedIdentities>::default);
        let settings = Settings {
            origin_unix_ms: unix_ms().saturating_sub(context.now() / 1_000_000),
            user_from: options.user_from,
            session_names: options.session_names,
            keep_values: options.keep_values,
            has_children: options.subprocesses,
        };
        #[cfg(feature = "capture")]
        crate::capture::start(&settings)?;
        let detector = Detector::new(settings, shared_context.fingerprinter);
        let detection = Detection::new(
            detector,
            context.clone(),
            forwarded_identities.clone(),
            shared_context.parents_forwarded_identities,
        );
        let (heap, reader, contents) = (
            target.heap().for_glances(),
            FrameReader::new(target.heap().for_glances(), state.script_cache().clone()),
            Contents::new(target.environ()),
        );
        let symbolizer = Symbolizer::new(target.process.clone(), target.binary, builtins);
        let stacks = Stacks::new(symbolizer, reader, !probes.plan.missing.contains(&Group::Gc));
        let resolver = Resolver::new(context.origin_ns(), target.process, heap, stacks);

        survey::first(&mut state, &context);
        context.notices.is_too_early.post(options.budget.is_some() && load > BUSY);
        let control = Control::start(
            probes,
            presence,
            blindness,
            &Terms { budget: options.budget, load },
            context.clone(),
        )?;
        let mut trace =
            Trace { forwarded_identities, context: context.handle(), events, threads: Vec::new() };
        trace.spawn("control", move || control.run())?;
        // Only now, so that whatever state gains later was seen on the wire.
        let (poller, changes) = StatePoller::start(contents, &state, &context);
        trace.spawn("drain", move || {
            drain::run(ring, resolver, detection, &changes, options.is_one_of_many)
        })?;
        trace.spawn("survey", move || survey::run(state, poller, &context))?;
        trace.spawn("accounts", keep_memory_poller)?;
        if trace.context.notices.is_too_early.take() {
            thread::sleep(2 * control::CHECK_INTERVAL);
        }
        Ok(trace)
    }
}

impl Trace {
    /// The probes come off, and the last events follow.
    fn stop(&self) {
        self.context.stop();
    }

    /// Returns once every probe is off, or may come back. What the target does meanwhile is a gap.
    fn set_paused(&self, is_paused: bool) {
        self.context.notices.pause.post(is_paused);
        while self.context.notices.is_paused.read() != is_paused && !self.context.probes_are_off() {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// The next events, or none if `patience` runs out. `None` after the last.
    fn next(&mut self, patience: Duration) -> Result<Option<Vec<Event>>> {
        match self.events.recv_timeout(patience) {
            Ok(events) => Ok(Some(events)),
            Err(RecvTimeoutError::Timeout) => Ok(Some(Vec::new())),

            Err(RecvTimeoutError::Disconnected) => {
                if self.threads.drain(..).any(|thread| thread.join().is_err()) {
                    bail!(
                        "the trace ended early on an internal error. Please report the lines above"
                    );
                }
                Ok(None)
            }
        }
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let stop_with_it = context::StopOnDrop(self.context.clone());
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
        while !self.context.probes_are_off() && self.events.recv().is_ok() {}
    }
}
