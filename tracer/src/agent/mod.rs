//! Traces the processes that a selector names, as they come and go. Each gets a thread and a trace of its own.

mod archive;
mod cgroup_namespace;
mod flight;
mod follower;
mod segment_log;
mod selector;

pub use archive::Archive;
pub use selector::Selector;

use crate::{config::Config, telemetry::Telemetry};
use rustc_hash::FxHashMap;
use skillspy_analysis::gaps;
use skillspy_live::{
    target::{Process, finding, offspring},
    trace::Options,
};
use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, atomic::AtomicUsize},
    thread::{self, Scope, ScopedJoinHandle},
    time::{Duration, Instant},
};

const SCAN_INTERVAL: Duration = Duration::from_millis(250);
/// A process that was not selected is looked at again in each scan while it is young, and then rarely.
const YOUNG: Duration = Duration::from_secs(5);
const SCANS_PER_FULL_SCAN: u64 = 20;
/// One that does not serve yet is traced once it has lived this long.
const STARTING: Duration = Duration::from_secs(3);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);

pub struct Agent<'a> {
    pub selector: Arc<Selector>,
    pub options: Options,
    pub pseudonymize: bool,
    pub config: Config,
    pub telemetry: Arc<Telemetry>,
    pub archive: Archive,
    pub keep: Duration,
    pub max_processes: usize,
    pub is_stopping: &'a (dyn Fn() -> bool + Sync),
    pub say: fn(&str),
}

/// What the followers share.
#[derive(Default)]
struct Crew {
    /// An attach takes a core and some tens of megabytes for a moment.
    attaching: Mutex<()>,
    recording: AtomicUsize,
}

enum Standing<'scope> {
    /// It is selected, and runs this other program.
    NoNode(Option<PathBuf>),
    Starting(Instant),
    Waiting,
    /// It ends with whether the process could be traced.
    Followed(ScopedJoinHandle<'scope, bool>),
    Refused,
    /// Its trace is over, and it is on its way out.
    Done,
}

#[derive(Default)]
struct Roster<'scope> {
    first_seen: FxHashMap<u32, Instant>,
    selected: FxHashMap<u32, (Process, Standing<'scope>)>,
}

impl Roster<'_> {
    fn count(&self, is_it: fn(&Standing) -> bool) -> usize {
        self.selected.values().filter(|(_, standing)| is_it(standing)).count()
    }

    fn scan(&mut self, selector: &Selector, is_full: bool) {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let earlier = std::mem::take(&mut self.first_seen);
        for pid in pids.filter(|&pid| pid != std::process::id()) {
            let since = *self
                .first_seen
                .entry(pid)
                .or_insert(earlier.get(&pid).copied().unwrap_or_else(Instant::now));
            let is_due = (is_full || since.elapsed() < YOUNG) && !self.selected.contains_key(&pid);
            // Opened first, so that a process which takes over the PID is not taken for it.
            let process =
                (is_due && selector.takes(pid)).then(|| Process::open(pid).ok()).flatten();
            self.selected.extend(
                process
                    .filter(|_| selector.takes(pid))
                    .map(|process| (pid, (process, Standing::NoNode(None)))),
            );
        }
    }
}

impl Agent<'_> {
    /// Returns once every probe is off.
    pub fn run(&self) {
        let crew = Crew::default();
        thread::scope(|scope| {
            let (mut roster, mut had_none) = (Roster::default(), false);
            let (mut dropped, mut next_complaint) = (0, Instant::now());
            for scan in (0u64..).take_while(|_| !(self.is_stopping)()) {
                roster.scan(&self.selector, scan % SCANS_PER_FULL_SCAN == 0);
                for pid in Vec::from_iter(roster.selected.keys().copied()) {
                    let Some((process, standing)) = roster.selected.remove(&pid) else { continue };
                    let standing = self.advance(&process, standing, &roster, scope, &crew);
                    roster.selected.extend(standing.map(|standing| (pid, (process, standing))));
                }
                let has_none =
                    roster.count(|standing| !matches!(standing, Standing::NoNode(_))) == 0;
                if has_none && !had_none {
                    (self.say)(
                        "no Node process matches the selector. Waiting for one: `skillspy ps` lists what can be seen from here",
                    );
                }
                had_none = has_none;
                let untraced = roster
                    .count(|standing| matches!(standing, Standing::Refused | Standing::Waiting));
                self.telemetry
                    .metrics
                    .iter()
                    .for_each(|metrics| _ = metrics.untraced.set(untraced as i64));
                if let Some(delivery) = self
                    .telemetry
                    .delivery()
                    .filter(|now| now.dropped > dropped && Instant::now() >= next_complaint)
                {
                    (dropped, next_complaint) =
                        (delivery.dropped, Instant::now() + COMPLAINT_INTERVAL);
                    gaps::export(&delivery)
                        .iter()
                        .for_each(|text| (self.say)(&format!("warning: {text}")));
                }
                thread::sleep(SCAN_INTERVAL);
            }
        });
    }

    /// `None` for a process that is no longer of interest.
    fn advance<'scope>(
        &'scope self,
        process: &Process,
        standing: Standing<'scope>,
        roster: &Roster,
        scope: &'scope Scope<'scope, '_>,
        crew: &'scope Crew,
    ) -> Option<Standing<'scope>> {
        let pid = process.pid().get();
        let has_room = || {
            roster.count(|standing| matches!(standing, Standing::Followed(_))) < self.max_processes
        };
        Some(match standing {
            Standing::Followed(thread) if !thread.is_finished() => Standing::Followed(thread),
            // The next full scan finds it again, and traces what it has become.
            Standing::Followed(_) | Standing::Refused if process.has_replaced_itself() => {
                return None;
            }
            Standing::Followed(thread) => {
                if thread.join().unwrap_or(false) {
                    Standing::Done
                } else {
                    Standing::Refused
                }
            }
            _ if process.has_exited() => return None,
            Standing::Refused | Standing::Done => standing,
            Standing::NoNode(known) => match process.executable() {
                // A kernel thread has none either, and no memory.
                Err(error) if process.rss_bytes().is_some() => {
                    (self.say)(&format!("process {pid} is not traced: {error:#}"));
                    Standing::Refused
                }
                Ok(program)
                    if Some(&program) != known.as_ref() && finding::runs_javascript(process) =>
                {
                    Standing::Starting(Instant::now())
                }
                program => Standing::NoNode(program.ok()),
            },
            // Between its fork and its exec, a child is a copy of its parent.
            _ if !self.selector.takes(pid) || !finding::runs_javascript(process) => return None,
            _ if finding::is_known_launcher(process) || self.is_part_of_a_trace(pid, roster) => {
                Standing::NoNode(process.executable().ok())
            }
            Standing::Starting(since)
                if since.elapsed() < STARTING && !finding::serves(process) =>
            {
                standing
            }
            _ if has_room() => {
                let thread = thread::Builder::new()
                    .name("follower".into())
                    .spawn_scoped(scope, move || self.follow(pid, crew));
                thread.map_or(Standing::Waiting, Standing::Followed)
            }
            Standing::Waiting => standing,
            Standing::Starting(_) => {
                (self.say)(&format!(
                    "process {pid} waits, since {} are traced already. Raise --max-processes",
                    self.max_processes
                ));
                Standing::Waiting
            }
        })
    }

    fn is_part_of_a_trace(&self, pid: u32, roster: &Roster) -> bool {
        let is_taken = |ancestor| {
            roster.selected.get(&ancestor).is_some_and(|(process, standing)| {
                matches!(standing, Standing::Starting(_) | Standing::Followed(_))
                    && !finding::is_known_launcher(process)
            })
        };
        self.options.subprocesses && offspring::ancestors(pid).any(is_taken)
    }
}
