//! Looks for Node processes below those that are traced, and traces them or says that they are not.
//! Its thread also runs each process's search for Workers.

use super::{
    Options, Ready, SharedContext, Trace, forwarding::ForwardedIdentities,
    worker_search::WorkerSearch,
};
use crate::target::{Process, discovery};
use anyhow::{Context, Result};
use rustc_hash::FxHashMap;
use skillspy_event::{TargetInfo, gaps::GapCode};
use std::{
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
        mpsc::{RecvTimeoutError, Sender, channel},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

const MAX_PROCESSES: usize = 32;
const MAX_ATTEMPTS: u32 = 3;
/// With `--subprocesses`, and without.
const INTERVALS: [Duration; 2] = [Duration::from_millis(50), Duration::from_secs(2)];
/// While a traced process has Workers.
const WORKER_INTERVAL: Duration = Duration::from_millis(200);
/// A process that does not listen yet is traced once it has lived this long.
const SETTLING: Duration = Duration::from_millis(700);
const UNTRACED: &str =
    "the Node processes below it are not traced. If they do its work, add --subprocesses";
const LATE: &str = "some child processes were traced only from a moment after their start";

/// What has become of a process or a Worker that was found.
pub enum News {
    Traced(TargetInfo, Trace),
    Missed(GapCode, String),
}

/// A process below a traced one.
struct Child {
    /// It is looked at anew if it runs another program.
    executable: Option<PathBuf>,
    runs_javascript: bool,
    since: Instant,
    attempts: u32,
}

struct Search {
    options: Options,
    shared_context: SharedContext,
    traced: Vec<(Arc<Process>, Option<Arc<ForwardedIdentities>>)>,
    children: FxHashMap<u32, Child>,
    worker_searches: Vec<WorkerSearch>,
    said: Vec<&'static str>,
    news: Arc<Mutex<Vec<News>>>,
}

/// The handle of the thread that looks for child processes.
pub struct ChildWatcher {
    news: Arc<Mutex<Vec<News>>>,
    /// The thread holds this during each search.
    searching: Arc<Mutex<()>>,
    /// It stops once this is gone.
    stop_tx: Option<Sender<()>>,
    /// It is set before the tree is woken, which the end of the thread is not.
    is_done: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ChildWatcher {
    pub fn start(
        first: &Trace,
        siblings: &[Arc<Process>],
        options: Options,
        shared_context: SharedContext,
    ) -> Result<Self> {
        let interval = INTERVALS[usize::from(!options.subprocesses)];
        let traced = vec![(first.context.process.clone(), first.forwarded_identities.clone())];
        let mut search = Search {
            worker_searches: vec![WorkerSearch::new(first, &options, &shared_context)],
            options: Options { is_one_of_many: true, ..options },
            shared_context,
            traced,
            children: FxHashMap::default(),
            said: Vec::new(),
            news: Arc::default(),
        };
        for sibling in siblings {
            search.trace(sibling, None, true);
        }
        while search.look(true) {}
        search.look_for_workers();
        let news = search.news.clone();
        let searching = Arc::<Mutex<()>>::default();
        let (stop_tx, stop_rx) = channel();
        let own_searching = searching.clone();
        let is_done = Arc::<AtomicBool>::default();
        let own_is_done = is_done.clone();
        let thread = thread::Builder::new().name("children".into()).spawn(move || {
            let mut looked = Instant::now();
            while stop_rx.recv_timeout(search.pause(interval)) == Err(RecvTimeoutError::Timeout) {
                let _searching = lock(&own_searching);
                if looked.elapsed() >= interval {
                    search.look(false);
                    looked = Instant::now();
                }
                search.look_for_workers();
            }
            own_is_done.store(true, Ordering::Release);
            search.shared_context.tree_waker.wake();
        });
        Ok(Self {
            news,
            searching,
            stop_tx: Some(stop_tx),
            is_done,
            thread: thread.context("cannot start a thread")?,
        })
    }

    pub fn take(&self) -> Vec<News> {
        std::mem::take(&mut lock(&self.news))
    }

    pub fn peek(&self) -> MutexGuard<'_, Vec<News>> {
        lock(&self.news)
    }

    pub fn hold(&self) -> MutexGuard<'_, ()> {
        lock(&self.searching)
    }

    pub fn stop(&mut self) {
        self.stop_tx = None;
    }

    pub fn is_at_work(&self) -> bool {
        !self.is_done.load(Ordering::Acquire) && !self.thread.is_finished()
    }
}

impl Search {
    fn pause(&self, interval: Duration) -> Duration {
        let has_workers = self.worker_searches.iter().any(WorkerSearch::has_workers);
        if has_workers { interval.min(WORKER_INTERVAL) } else { interval }
    }

    fn look_for_workers(&mut self) {
        self.worker_searches.retain(|search| !search.has_ended());
        let traces: Vec<_> = self.worker_searches.iter_mut().flat_map(WorkerSearch::look).collect();
        for (target, trace) in traces {
            self.tell(News::Traced(target, trace));
        }
    }

    /// Returns whether more are traced than before.
    fn look(&mut self, is_start: bool) -> bool {
        self.traced.retain(|(process, _)| !process.has_exited() && !process.has_replaced_itself());
        if self.options.interrupts.should_stop() {
            return false;
        }
        let mut earlier = std::mem::take(&mut self.children);
        let mut due = Vec::new();
        for (parent, forwarded_identities) in &self.traced {
            discovery::walk_below(parent.pid().get(), |process| {
                if self.traced.iter().any(|(traced, _)| traced.pid() == process.pid()) {
                    return false;
                }
                let pid = process.pid().get();
                let executable = process.executable().ok();
                let known = earlier.remove(&pid).filter(|known| known.executable == executable);
                // Between its fork and its exec, any child is a copy of its parent.
                let is_settled = known.as_ref().is_some_and(|known| {
                    known.since.elapsed() >= SETTLING
                        || (known.runs_javascript && discovery::serves(&process))
                });
                let child = known.unwrap_or_else(|| Child {
                    executable,
                    runs_javascript: discovery::runs_javascript(&process),
                    since: Instant::now(),
                    attempts: 0,
                });
                let is_of_interest =
                    child.runs_javascript && !discovery::is_known_launcher(&process);
                if is_of_interest && (is_start || is_settled) && child.attempts < MAX_ATTEMPTS {
                    due.push((process, forwarded_identities.clone()));
                }
                self.children.insert(pid, child);
                !is_of_interest
            });
        }
        let mut has_more = false;
        for (process, forwarded_identities) in due {
            let Some(child) = self.children.get_mut(&process.pid().get()) else { continue };
            child.attempts += 1;
            let is_last_attempt = child.attempts == MAX_ATTEMPTS;
            if !self.options.subprocesses {
                if self
                    .options
                    .is_traced_apart
                    .as_ref()
                    .is_none_or(|is_so| !is_so(process.pid().get()))
                {
                    self.say(GapCode::UntracedProcesses, UNTRACED);
                }
            } else if self.trace(&process, forwarded_identities, is_last_attempt) {
                has_more = true;
                if !is_start {
                    self.say(GapCode::LateAttach, LATE);
                }
            }
        }
        has_more
    }

    fn trace(
        &mut self,
        process: &Process,
        parents_forwarded_identities: Option<Arc<ForwardedIdentities>>,
        is_last_attempt: bool,
    ) -> bool {
        let start = || {
            anyhow::ensure!(
                self.traced.len() < MAX_PROCESSES,
                "{MAX_PROCESSES} are traced already"
            );
            let ready = Ready::new(process.pid().get(), self.options.clone())?;
            Ok((
                ready.header.target.clone(),
                ready.start(SharedContext {
                    parents_forwarded_identities,
                    ..self.shared_context.clone()
                })?,
            ))
        };
        match start() {
            Ok((target, trace)) => {
                self.traced
                    .push((trace.context.process.clone(), trace.forwarded_identities.clone()));
                self.worker_searches.push(WorkerSearch::new(
                    &trace,
                    &self.options,
                    &self.shared_context,
                ));
                self.tell(News::Traced(target, trace));
                return true;
            }
            Err(error) if is_last_attempt && !process.has_exited() => {
                self.tell(News::Missed(
                    GapCode::UntracedProcesses,
                    format!("process {} is not traced: {error:#}", process.pid()),
                ));
            }
            Err(_) => {}
        }
        false
    }

    fn tell(&self, news: News) {
        lock(&self.news).push(news);
        self.shared_context.tree_waker.wake();
    }

    fn say(&mut self, code: GapCode, text: &'static str) {
        if !self.said.contains(&text) {
            self.said.push(text);
            self.tell(News::Missed(code, text.into()));
        }
    }
}
