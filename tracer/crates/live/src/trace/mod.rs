//! A live trace: four threads that turn a running process into a stream of events.
//!
//! | Thread | Job |
//! |---|---|
//! | `control` | Holds the probes, and turns them on and off |
//! | `drain` | Reads the probes' records, and runs the detector |
//! | `state` | Finds, measures and polls the target's state |
//! | `memory` | Reads the memory breakdown, and takes heap histograms |
//!
//! Each keeps its own state, and hears from the others through one inbox: see `messages`. The control
//! thread waits for none of them, so a slow disk or a large heap cannot keep probes on.
//!
//! A trace follows one thread of the target. A Worker that serves requests gets one of its own, with no
//! memory thread: the main thread's trace measures the state and the memory of the whole process.

mod child_watcher;
mod context;
mod control;
mod detection;
mod drain;
mod forwarding;
mod governor;
mod heap_budget;
mod inbox;
mod interrupts;
pub mod listening;
mod memory_poller;
mod messages;
mod other_threads;
mod poller;
mod possible_workers;
mod process_tree;
mod roster;
mod searches;
mod snapshot;
mod source_lines;
mod start;
mod state_inbox;
mod state_thread;
mod worker_search;

pub use interrupts::Interrupts;
pub use process_tree::ProcessTree;
pub use snapshot::{find, snapshot};

use crate::{
    probe::{Plan, Probes, Ring, SAMPLE_HZ},
    target::{
        Target, privileges,
        statistics::Gauge,
        threads::{self, Thread},
    },
};
use anyhow::{Context, Result, anyhow, bail};
use forwarding::ForwardedIdentities;
use messages::ControlMessage;
use roster::Roster;
use skillspy_abi::RING_BYTES;
use skillspy_detect::wire::users::Source;
use skillspy_event::{Event, Header, Nanos, fingerprint::Fingerprinter};
use skillspy_heap::{clock::thread_cpu_ns, state::StateReader};
use std::{
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

/// As large as the largest request that the SDK allows.
const SMALL_RING_BYTES: u32 = 4 << 20;
/// With no budget, the probes may make tens of megabytes of records a second.
const LARGE_RING_BYTES: u32 = 32 << 20;

/// With more Workers that serve than this, each gets a small ring.
const FEW_WORKERS: usize = 2;

/// How to trace a process.
#[derive(Clone, Default)]
pub struct Options {
    pub user_from: Vec<Source>,
    /// List the state of Node's own modules too.
    pub internals: bool,
    pub keep_values: bool,
    pub session_names: Vec<String>,
    pub tenant_from: Vec<Source>,
    pub refusal_phrases: Vec<String>,
    /// Without it, each trace has a random key of its own.
    pub fingerprinter: Option<Fingerprinter>,
    /// The share of one core that the probes may cost the target, and that the tracer may use itself.
    /// `None` for no limit.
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
    tree_waker: process_tree::TreeWaker,
    /// Of the requests that the nearest traced ancestor passes on.
    parents_forwarded_identities: Option<Arc<ForwardedIdentities>>,
}

/// A thread that serves requests beside the main one.
struct Worker {
    thread: Thread,
    stack_pointer: u64,
    /// How many such threads its process has.
    serving: usize,
    roster: Arc<Roster>,
}

/// Everything is checked and loaded, and the target is still untouched.
pub struct Ready {
    pub header: Header,
    target: Target,
    thread: Thread,
    /// `None` for the main thread.
    worker: Option<Worker>,
    options: Options,
    probes: Option<(Probes, Ring)>,
    state: StateReader,
    /// The share of a core that the target has used meanwhile.
    load: f64,
    /// The CPU time of the first survey.
    survey_ns: Nanos,
}

/// The running threads of one trace. Dropping it waits until the probes are off.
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
        Self::load(pid, options, None)
    }

    fn for_worker(pid: u32, options: Options, worker: Worker) -> Result<Self> {
        Self::load(pid, options, Some(worker))
    }

    fn load(pid: u32, options: Options, worker: Option<Worker>) -> Result<Self> {
        let target = match options.no_probes {
            true => Target::open(pid)?,
            false => Target::open(pid)
                .map_err(privileges::also_for_probes)
                .and_then(|target| privileges::require_for_probes().map(|()| target))?,
        };
        let started = Instant::now();
        let cpu_before_ns = target.process.cpu_ns();
        let heap = target.heap();
        let script_cache = target.script_cache();
        let internals = options.internals;
        let thread = worker.as_ref().map_or_else(|| Thread::main(&target.process), |it| it.thread);
        let isolate = worker.as_ref().map(|worker| {
            let stack = threads::stack_below(&target.process, worker.stack_pointer);
            let heap_offset = Gauge::of(&target.binary).map(|gauge| gauge.heap_offset);
            stack.zip(heap_offset).context("its isolate cannot be found")
        });
        let isolate = isolate.transpose()?;
        let open_state = move || match isolate {
            None => StateReader::open(heap, script_cache, internals),
            Some((stack, heap_offset)) => {
                StateReader::open_worker(heap, script_cache, internals, &stack, heap_offset)
            }
        };
        let has_many_workers = worker.as_ref().is_some_and(|it| it.serving > FEW_WORKERS);
        let ring_bytes = match (options.is_one_of_many || has_many_workers, options.budget) {
            (true, _) => SMALL_RING_BYTES,
            (false, Some(_)) => RING_BYTES,
            (false, None) => LARGE_RING_BYTES,
        };
        // The verifier and the first survey each take a good part of a second.
        let (loaded, state) = thread::scope(|scope| {
            let state = scope.spawn(move || (open_state(), thread_cpu_ns()));
            let load = || {
                Plan::of(&target)
                    .and_then(|plan| Probes::load(&target.process, thread, plan, ring_bytes))
            };
            ((!options.no_probes).then(load).transpose(), state.join())
        });
        let (state, survey_ns) = state.map_err(|_| anyhow!("the heap reader failed"))?;
        let state = state.map_err(|error| target.unreadable(&error))?;
        let probes = loaded?;
        let used_ns =
            target.process.cpu_ns().zip(cpu_before_ns).map_or(0, |(now, then)| now - then);
        let load = used_ns as f64 / started.elapsed().as_nanos() as f64;
        let Options { keep_values, budget, no_probes, .. } = options;
        let mut header = Header { keep_values, budget, no_probes, ..header_for(&target) };
        header.target.worker = state.only_worker();
        Ok(Self { header, target, thread, worker, options, probes, state, load, survey_ns })
    }
}

impl Trace {
    /// The probes come off, and the last events follow.
    fn stop(&self) {
        self.context.stop();
    }

    /// Returns once every probe is off, or may come back. What the target does meanwhile is a gap.
    fn set_paused(&self, is_paused: bool) {
        let request = if is_paused { ControlMessage::Pause } else { ControlMessage::Resume };
        self.context.ask_control(request);
    }

    /// The next events, or none if `timeout` runs out. `None` after the last.
    fn next(&mut self, timeout: Duration) -> Result<Option<Vec<Event>>> {
        match self.events.recv_timeout(timeout) {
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
