//! Scans `/proc` for selected processes, and starts a trace for each one that is a Node server.

use super::Agent;
use crate::{cli::say, runtime};
use anyhow::Result;
use rustc_hash::FxHashMap;
use skillspy_analysis::gaps;
use skillspy_live::target::{Process, discovery, offspring};
use std::{
    fs,
    path::PathBuf,
    thread::{self, Scope, ScopedJoinHandle},
    time::{Duration, Instant},
};
use tokio::{
    sync::mpsc::{UnboundedSender, unbounded_channel},
    time,
};

/// A new server is found soon enough to see its first requests.
const SCAN_INTERVAL: Duration = Duration::from_millis(250);
/// A new process may yet exec or change its cgroup, so each scan checks it again for this long.
const NEW_PROCESS_AGE: Duration = Duration::from_secs(5);
/// Older processes are checked only in one scan of this many, since a host may have thousands.
const SCANS_PER_FULL_SCAN: u64 = 20;
/// A Node process that does not serve yet is traced all the same after this long.
const STARTUP_LIMIT: Duration = Duration::from_secs(3);
/// A collector that stays down must not flood the log.
const EXPORT_WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// What the supervisor does about a selected process.
enum State<'scope> {
    /// It is not a server to trace. It is checked again when it runs another program than this one.
    Ignored { program: Option<PathBuf> },
    /// It runs JavaScript, and may still be loading its code.
    Starting { since: Instant },
    /// `--max-processes` are traced already.
    Waiting,
    /// The thread returns whether the process could be traced.
    Traced(ScopedJoinHandle<'scope, bool>),
    /// It could not be traced.
    Failed,
    /// Its trace is over, and it is about to exit.
    Done,
}

struct Selected<'scope> {
    process: Process,
    state: State<'scope>,
}

/// Tells the supervisor that a trace's thread ends, even by a panic.
struct EndNotice {
    pid: u32,
    to: UnboundedSender<u32>,
}

impl Drop for EndNotice {
    fn drop(&mut self) {
        let _ = self.to.send(self.pid);
    }
}

struct Supervisor<'scope, 'env> {
    agent: &'env Agent,
    scope: &'scope Scope<'scope, 'env>,
    /// Each thread sends its PID once, so the channel holds at most `--max-processes` of them.
    ended: UnboundedSender<u32>,
    scans: u64,
    /// For every process of the host.
    first_seen: FxHashMap<u32, Instant>,
    selected: FxHashMap<u32, Selected<'scope>>,
    had_no_match: bool,
    /// How many dropped spans and log records the last warning counted.
    reported_drops: u64,
    earliest_export_warning: Instant,
}

impl Agent {
    /// Runs until a signal comes, and returns once every probe is off.
    pub fn run(&self) -> Result<()> {
        let runtime = runtime::handle()?;
        // The supervisor prints and reads `/proc`, which can block, so it stays on this thread.
        thread::scope(|scope| runtime.block_on(supervise(self, scope)));
        Ok(())
    }
}

async fn supervise<'scope, 'env>(agent: &'env Agent, scope: &'scope Scope<'scope, 'env>) {
    let (ended, mut ended_pids) = unbounded_channel();
    let mut supervisor = Supervisor {
        agent,
        scope,
        ended,
        scans: 0,
        first_seen: FxHashMap::default(),
        selected: FxHashMap::default(),
        had_no_match: false,
        reported_drops: 0,
        earliest_export_warning: Instant::now(),
    };
    let mut next_scan = time::Instant::now();
    while !agent.signals.is_interrupted() {
        tokio::select! {
            () = agent.signals.ending_signal() => break,
            Some(pid) = ended_pids.recv() => supervisor.on_trace_end(pid),
            () = time::sleep_until(next_scan) => {
                supervisor.scan();
                next_scan = time::Instant::now() + SCAN_INTERVAL;
            }
        }
    }
}

impl<'scope> Supervisor<'scope, '_> {
    fn scan(&mut self) {
        self.select_processes();
        for pid in Vec::from_iter(self.selected.keys().copied()) {
            let Some(Selected { process, state }) = self.selected.remove(&pid) else { continue };
            if let Some(state) = self.next_state(&process, state) {
                self.selected.insert(pid, Selected { process, state });
            }
        }
        self.report_processes();
        self.report_export();
    }

    fn count(&self, is_counted: fn(&State) -> bool) -> usize {
        self.selected.values().filter(|selected| is_counted(&selected.state)).count()
    }

    fn select_processes(&mut self) {
        let is_full_scan = self.scans.is_multiple_of(SCANS_PER_FULL_SCAN);
        self.scans += 1;
        let selector = &self.agent.selector;
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let earlier = std::mem::take(&mut self.first_seen);
        for pid in pids.filter(|&pid| pid != std::process::id()) {
            let since = earlier.get(&pid).copied().unwrap_or_else(Instant::now);
            self.first_seen.insert(pid, since);
            let is_due = is_full_scan || since.elapsed() < NEW_PROCESS_AGE;
            // The second match makes sure that the PID did not go to another process before the open.
            if is_due
                && !self.selected.contains_key(&pid)
                && selector.matches(pid)
                && let Ok(process) = Process::open(pid)
                && selector.matches(pid)
            {
                tracing::debug!(pid, "the selector matches a process");
                let state = State::Ignored { program: None };
                self.selected.insert(pid, Selected { process, state });
            }
        }
    }

    /// Returns `None` for a process to forget.
    fn next_state(&self, process: &Process, state: State<'scope>) -> Option<State<'scope>> {
        let pid = process.pid().get();
        let max_processes = self.agent.max_processes;
        Some(match state {
            State::Traced(_) => state,
            // The next full scan finds it again, and traces the program that it now runs.
            State::Failed if process.has_replaced_itself() => return None,
            _ if process.has_exited() => return None,
            State::Failed | State::Done => state,
            State::Ignored { program } => check_program(process, program),
            // Between its fork and its exec, a child is a copy of its parent and matches as that does.
            _ if !self.agent.selector.matches(pid) || !discovery::runs_javascript(process) => {
                return None;
            }
            _ if discovery::is_known_launcher(process) || self.is_traced_with_an_ancestor(pid) => {
                tracing::debug!(pid, "the process is a launcher, or part of its ancestor's trace");
                State::Ignored { program: process.executable().ok() }
            }
            State::Starting { since }
                if since.elapsed() < STARTUP_LIMIT && !discovery::serves(process) =>
            {
                state
            }
            _ if self.count(|state| matches!(state, State::Traced(_))) < max_processes => {
                self.start_trace(pid)
            }
            State::Waiting => state,
            State::Starting { .. } => {
                say(&format!(
                    "process {pid} waits, since {max_processes} are traced already. Raise --max-processes"
                ));
                State::Waiting
            }
        })
    }

    fn is_traced_with_an_ancestor(&self, pid: u32) -> bool {
        let is_traced = |ancestor| {
            self.selected.get(&ancestor).is_some_and(|Selected { process, state }| {
                matches!(state, State::Starting { .. } | State::Traced(_))
                    && !discovery::is_known_launcher(process)
            })
        };
        self.agent.options.subprocesses && offspring::ancestors(pid).any(is_traced)
    }

    fn start_trace(&self, pid: u32) -> State<'scope> {
        let agent = self.agent;
        let to = self.ended.clone();
        let thread =
            thread::Builder::new().name("trace".into()).spawn_scoped(self.scope, move || {
                let _notice = EndNotice { pid, to };
                agent.trace(pid)
            });
        thread.map_or(State::Waiting, State::Traced)
    }

    fn on_trace_end(&mut self, pid: u32) {
        let Some(Selected { process, state: State::Traced(thread) }) = self.selected.remove(&pid)
        else {
            return;
        };
        let state = if thread.join().unwrap_or(false) { State::Done } else { State::Failed };
        // After an exec, the next full scan finds it again.
        if !process.has_replaced_itself() {
            self.selected.insert(pid, Selected { process, state });
        }
    }

    fn report_processes(&mut self) {
        let has_no_match = self.count(|state| !matches!(state, State::Ignored { .. })) == 0;
        if has_no_match && !self.had_no_match {
            say(
                "no Node process matches the selector. Waiting for one: `skillspy ps` lists what can be seen from here",
            );
        }
        self.had_no_match = has_no_match;
        if let Some(metrics) = &self.agent.pipeline.telemetry.metrics {
            let untraced = self.count(|state| matches!(state, State::Failed | State::Waiting));
            metrics.untraced.set(untraced as i64);
        }
    }

    fn report_export(&mut self) {
        let Some(delivery) = self.agent.pipeline.telemetry.delivery() else { return };
        let now = Instant::now();
        if delivery.dropped > self.reported_drops && now >= self.earliest_export_warning {
            self.reported_drops = delivery.dropped;
            self.earliest_export_warning = now + EXPORT_WARNING_INTERVAL;
            if let Some(text) = gaps::export(&delivery) {
                say(&format!("warning: {text}"));
            }
        }
    }
}

/// Notices when an ignored process begins to run JavaScript. `known` is its program at the last scan.
fn check_program(process: &Process, known: Option<PathBuf>) -> State<'static> {
    match process.executable() {
        // A kernel thread has no program either, but it has no memory and is no failure.
        Err(error) if process.rss_bytes().is_some() => {
            say(&format!("process {} is not traced: {error:#}", process.pid()));
            State::Failed
        }
        Ok(program) if Some(&program) != known.as_ref() && discovery::runs_javascript(process) => {
            State::Starting { since: Instant::now() }
        }
        program => State::Ignored { program: program.ok() },
    }
}
