//! Looks for the Worker threads of a process that serve requests, and gives each a trace of its own.

use super::{
    Options, Ready, SharedContext, Trace, Worker, context::Handle, messages::ControlMessage,
};
use crate::target::threads::{self, Activity, Thread};
use rustc_hash::FxHashMap;
use skillspy_abi::MAX_TRACED_THREADS;
use skillspy_event::TargetInfo;
use std::{
    thread,
    time::{Duration, Instant},
};
use tracing::debug;

/// How often the threads are looked at while none is known to serve without a trace.
const INTERVAL: Duration = Duration::from_secs(2);
/// A Worker that starts later is traced once it has listened for this long. Most that exit sooner are
/// made for one job.
const SETTLING: Duration = Duration::from_millis(700);
/// At the start, a thread that is running is looked at this often, until it waits or is seen to serve.
const FIRST_LOOKS: u32 = 12;
const BETWEEN_FIRST_LOOKS: Duration = Duration::from_millis(10);
/// Each attach takes about a second of the tracer's time, and leaves a name in the recording.
const MAX_ATTACHES: usize = 256;
const MAX_ATTEMPTS: u32 = 3;

/// A thread that serves and has no trace.
struct Candidate {
    thread: Thread,
    stack_pointer: u64,
    since: Instant,
    attempts: u32,
}

/// The search in one process.
pub struct WorkerSearch {
    /// The trace of its main thread.
    main: Handle,
    options: Options,
    shared_context: SharedContext,
    candidates: FxHashMap<u32, Candidate>,
    looked: Option<Instant>,
    attaches: usize,
}

impl WorkerSearch {
    pub fn new(main: &Trace, options: &Options, shared_context: &SharedContext) -> Self {
        Self {
            main: main.context.clone(),
            options: Options { subprocesses: false, ..options.clone() },
            shared_context: shared_context.clone(),
            candidates: FxHashMap::default(),
            looked: None,
            attaches: 0,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.main.is_stopping()
    }

    pub fn has_workers(&self) -> bool {
        !self.options.no_probes && self.main.roster.has_workers()
    }

    /// Returns the traces that it has started.
    pub fn look(&mut self) -> Vec<(TargetInfo, Trace)> {
        let is_first = self.looked.is_none();
        let mut traces = Vec::new();
        for _ in 0..if is_first { FIRST_LOOKS } else { 1 } {
            if !self.has_workers() || !self.find_candidates(is_first) || !is_first {
                break;
            }
            thread::sleep(BETWEEN_FIRST_LOOKS);
        }
        self.looked.get_or_insert_with(Instant::now);
        let is_due = |candidate: &&mut Candidate| {
            candidate.attempts < MAX_ATTEMPTS && (is_first || candidate.since.elapsed() >= SETTLING)
        };
        let serving = self.main.roster.members().workers().len() + self.candidates.len();
        for candidate in self.candidates.values_mut().filter(is_due) {
            let traced = 1 + self.main.roster.members().workers().len();
            if traced >= MAX_TRACED_THREADS as usize || self.attaches == MAX_ATTACHES {
                break;
            }
            candidate.attempts += 1;
            self.attaches += 1;
            let Candidate { thread, stack_pointer, .. } = *candidate;
            let worker =
                Worker { thread, stack_pointer, serving, roster: self.main.roster.clone() };
            let started =
                Ready::for_worker(self.main.process.pid().get(), self.options.clone(), worker)
                    .and_then(|ready| {
                        Ok((ready.header.target.clone(), ready.start(self.shared_context.clone())?))
                    });
            // Its requests are reported as a gap if it has any.
            traces.extend(started.inspect_err(|error| debug!(%error, "a thread is not traced")));
        }
        if !traces.is_empty() {
            self.main.ask_control(ControlMessage::ReadRoster);
        }
        if is_first || !traces.is_empty() {
            self.main.roster.count_search();
        }
        traces
    }

    /// Returns whether some thread was running, so that it could not be told.
    fn find_candidates(&mut self, is_first: bool) -> bool {
        let (process, roster) = (&self.main.process, &self.main.roster);
        let seen_serving = roster.take_untraced_server();
        let is_recent = self.looked.is_some_and(|looked| looked.elapsed() < INTERVAL);
        let is_waiting =
            self.candidates.values().any(|candidate| candidate.attempts < MAX_ATTEMPTS);
        if is_recent && !is_first && !is_waiting && seen_serving.is_none() {
            return false;
        }
        self.looked = Some(Instant::now());
        let (members, mut known) = (roster.members(), std::mem::take(&mut self.candidates));
        let mut is_unsure = false;
        for thread in threads::possible_workers(process) {
            if members.contains(thread) {
                continue;
            }
            let candidate = known.remove(&thread.inner_id).or_else(|| {
                let stack_pointer = match (seen_serving, thread.activity(process)) {
                    (Some((id, stack_pointer)), _) if id == thread.inner_id => stack_pointer,
                    (_, Activity::Listening { stack_pointer }) => stack_pointer,
                    (_, activity) => {
                        is_unsure |= matches!(activity, Activity::Running);
                        return None;
                    }
                };
                Some(Candidate { thread, stack_pointer, since: Instant::now(), attempts: 0 })
            });
            self.candidates.extend(candidate.map(|candidate| (thread.inner_id, candidate)));
        }
        is_unsure
    }
}
