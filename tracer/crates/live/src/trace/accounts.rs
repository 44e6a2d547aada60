//! Reads the ledger and takes censuses, on a thread of its own, so that no poll of state waits for one.

use super::link::Link;
use crate::{allocator, target::ledger::Accountant};
use skillspy_event::{Event, Nanos, memory::Ledger};
use skillspy_heap::{clock::thread_cpu_ns, state::graph::Chart};
use std::{
    sync::{Mutex, TryLockError},
    thread,
    time::{Duration, Instant},
};

const SECOND: Nanos = 1_000_000_000;
/// As a rule, and while the trace is dormant.
const PAUSES: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];
const LEAST_WORK_NS: Nanos = SECOND / 50;
/// In the first minute, and from then on.
const LEDGER_INTERVALS_NS: [Nanos; 2] = [SECOND / 2, SECOND];
const LEDGER_REST_FACTOR: u64 = 200;
/// Censuses are half the trace's age apart, within these.
const CENSUS_INTERVALS_NS: [Nanos; 2] = [5 * SECOND, 300 * SECOND];

/// A census takes some megabytes, so all traces of one tracer take turns.
static CENSUS_TURN: Mutex<()> = Mutex::new(());

pub struct Pace {
    /// A census rests this many times as long as it ran.
    rest_factor: u64,
    /// The last one delays the exit, and is left out if it would take longer.
    closing: Duration,
}

pub const BESIDE_OTHER_WORK: Pace = Pace { rest_factor: 200, closing: Duration::from_millis(500) };
pub const ALONE: Pace = Pace { rest_factor: 20, closing: Duration::from_secs(3) };

pub struct Accounts {
    accountant: Accountant,
    isolates: Vec<u64>,
    last: Option<Ledger>,
    due_ns: Nanos,
}

/// An idle Node still runs a timer now and then.
fn has_worked(then_ns: Option<u64>, now_ns: Option<u64>) -> bool {
    then_ns.zip(now_ns).is_none_or(|(then_ns, now_ns)| now_ns >= then_ns + LEAST_WORK_NS)
}

pub fn events_of(ledger: Ledger) -> Vec<Event> {
    let Ledger { at_ns, rss_bytes, limit_bytes, .. } = ledger;
    vec![Event::Memory { at_ns, rss_bytes, limit_bytes }, Event::Ledger(ledger.into())]
}

impl Accounts {
    /// Reads the first ledger.
    pub fn open(accountant: Accountant, chart: &Chart, link: &Link) -> Self {
        let mut accounts =
            Self { accountant, isolates: chart.isolates().into(), last: None, due_ns: 0 };
        accounts.read_if_due(link);
        accounts
    }

    fn read_if_due(&mut self, link: &Link) {
        let (now_ns, cpu_before_ns) = (link.now(), thread_cpu_ns());
        if now_ns >= self.due_ns && !link.stop_if_replaced() {
            let ledger = self.accountant.read(&self.isolates, now_ns);
            let rest_ns = (thread_cpu_ns() - cpu_before_ns) * LEDGER_REST_FACTOR;
            self.due_ns = now_ns
                + LEDGER_INTERVALS_NS[usize::from(now_ns > 60 * SECOND)]
                    .max(rest_ns.min(10 * SECOND));
            link.send(ledger.clone().map(events_of).unwrap_or_default());
            self.last = ledger.or(self.last.take());
        }
    }

    fn count(&mut self, chart: &mut Chart, link: &Link, go_on: &dyn Fn() -> bool) {
        let at_ns = link.now();
        let census = chart.census(&|| link.process.cpu_ns(), &mut || {
            self.read_if_due(link);
            go_on()
        });
        self.isolates = chart.isolates().into();
        // A heap that is being torn down reads as empty.
        if let Some(mut census) =
            census.filter(|_| link.process.rss_bytes().is_some() && !link.stop_if_replaced())
        {
            census.at_ns = at_ns;
            link.send(vec![Event::Census(census.into())]);
        }
    }

    pub fn run(mut self, mut chart: Chart, pace: &Pace, link: &Link) {
        let started_ns = link.now();
        // When the next census is due, what the last one took, and the target's clock at it.
        let (mut due_ns, mut took_ns, mut counted_at) = (started_ns, 0, None);
        while !link.is_stopping() {
            self.read_if_due(link);
            let cpu_ns = link.process.cpu_ns();
            let turn = (link.now() >= due_ns && has_worked(counted_at, cpu_ns))
                .then(|| CENSUS_TURN.try_lock());
            if turn.as_ref().is_some_and(|turn| !matches!(turn, Err(TryLockError::WouldBlock))) {
                let cpu_before_ns = thread_cpu_ns();
                if counted_at.is_some() {
                    chart.rescan();
                }
                self.count(&mut chart, link, &|| !link.is_stopping());
                (took_ns, counted_at) = (thread_cpu_ns() - cpu_before_ns, cpu_ns);
                let interval_ns = ((link.now() - started_ns) / 2)
                    .clamp(CENSUS_INTERVALS_NS[0], CENSUS_INTERVALS_NS[1]);
                due_ns = link.now() + interval_ns.max(took_ns * pace.rest_factor);
            }
            drop(turn);
            allocator::tidy_this_thread();

            thread::sleep(PAUSES[usize::from(link.notices.is_dormant.read())]);
        }
        if link.stop_if_replaced() {
            return;
        }
        let deadline = Instant::now() + pace.closing;
        let is_stale =
            link.process.cpu_ns() != counted_at && Duration::from_nanos(took_ns) < pace.closing;
        if is_stale
            && !link.target_has_exited()
            && !matches!(CENSUS_TURN.try_lock(), Err(TryLockError::WouldBlock))
        {
            self.count(&mut chart, link, &|| {
                Instant::now() < deadline && !link.target_has_exited()
            });
        }
        self.due_ns = 0;
        self.read_if_due(link);
        if link.target_has_exited() {
            let death =
                Event::Death { at_ns: link.now(), oom_kill: self.accountant.has_seen_oom_kill() };
            link.send(
                self.last
                    .map(|ledger| Event::Ledger(ledger.into()))
                    .into_iter()
                    .chain([death])
                    .collect(),
            );
        }
    }
}
