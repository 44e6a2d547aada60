//! What a trap costs on this host, which no program can see from inside it. The tracer times each
//! kind on itself, with programs that do nothing.

use super::perf;
use crate::{arch, clock::monotonic_ns, target::Process};
use skillspy_event::Nanos;
use std::{
    hint::black_box, io, num::NonZeroU32, os::fd::BorrowedFd, path::Path, sync::mpsc::sync_channel,
    thread, time::Duration,
};

const TRIES: usize = 101;
const SAMPLING_PERIOD_NS: Nanos = 100_000;
const SAMPLING_NS: Nanos = 5_000_000;
/// The trial of a watchpoint takes about a millisecond, unless the kernel makes it hang.
const TRIAL_LIMIT: Duration = Duration::from_secs(2);
/// Two readings of the clock are never this far apart without an interrupt.
const INTERRUPT_NS: Nanos = 400;
/// A server's traps find cold caches and predictors, and leave them so. In the benchmark that makes
/// them cost this many times what they do in a loop.
const IN_A_SERVER: f64 = 1.6;
/// Hits of the wire probes are so far apart that the kernel's code is cold too, and that each one evicts
/// what the server had in the caches. They cost this many times more.
pub const WHEN_RARE: u64 = 4;

/// What one trap of each kind costs the target.
#[derive(Clone, Copy, Debug)]
pub struct Traps {
    pub emulated_ns: Nanos,
    pub stepped_ns: Nanos,
    /// `None` if the trial of a watchpoint hung.
    watchpoint_ns: Option<Nanos>,
    pub sample_ns: Nanos,
}

/// For a kind that cannot be timed: what it costs in a slow virtual machine.
const GUESS: Traps =
    Traps { emulated_ns: 1500, stepped_ns: 20_000, watchpoint_ns: Some(20_000), sample_ns: 20_000 };

impl Traps {
    /// `None` where no debug register may be set on a target.
    pub fn watchpoint_cost(&self) -> Option<Nanos> {
        self.watchpoint_ns
    }
}

/// Why no debug register is set, where the trial hung.
pub fn hang() -> io::Error {
    io::Error::other(
        "on this kernel a thread never gets past one, as on arm64 before Linux 6.6 and its backports",
    )
}

fn own_thread() -> Option<NonZeroU32> {
    NonZeroU32::new(rustix::thread::gettid().as_raw_pid() as u32)
}

/// Runs `trial` on a new thread, with whatever `set` has set on that thread. Returns `None` if it has not
/// ended within `limit`. The setting is then dropped, which frees a thread that it has trapped for ever.
fn try_on_a_thread<S, T: Send>(
    limit: Duration,
    set: impl FnOnce(NonZeroU32) -> io::Result<S>,
    trial: impl FnOnce() -> T + Send,
) -> io::Result<Option<T>> {
    thread::scope(|scope| {
        let (send_id, id) = sync_channel(1);
        let (start, started) = sync_channel(1);
        let (send_result, result) = sync_channel(1);
        thread::Builder::new().name("trial".into()).spawn_scoped(scope, move || {
            if send_id.send(own_thread()).is_ok() && started.recv().is_ok() {
                // Nobody listens any more after the limit.
                let _ = send_result.send(trial());
            }
        })?;
        let _setting = set(id.recv().ok().flatten().ok_or(io::ErrorKind::NotFound)?)?;
        start.send(()).map_err(io::Error::other)?;
        Ok(result.recv_timeout(limit).ok())
    })
}

fn median(mut times: Vec<Nanos>) -> Option<Nanos> {
    times.sort_unstable();
    times.get(times.len() / 2).copied()
}

fn time(mut work: impl FnMut()) -> Nanos {
    let once = |_| {
        let started_ns = monotonic_ns();
        work();
        monotonic_ns() - started_ns
    };
    median((0..TRIES).map(once).collect()).unwrap_or(0)
}

fn interrupts() -> Option<Nanos> {
    let mut last_ns = monotonic_ns();
    let mut gaps = Vec::new();
    let end_ns = last_ns + SAMPLING_NS;
    while last_ns < end_ns {
        let now_ns = monotonic_ns();
        gaps.extend(Some(now_ns - last_ns).filter(|&gap_ns| gap_ns > INTERRUPT_NS));
        last_ns = now_ns;
    }
    median(gaps)
}

/// `probe` attaches to offsets of a file in a process, for as long as its result is held. That result
/// is returned, because dropping it takes a while.
pub fn measure<L>(
    probe: impl FnOnce(&Path, NonZeroU32, [u64; 2]) -> Option<L>,
    event_program: BorrowedFd,
) -> (Traps, Option<L>) {
    let (clock_ns, mut traps) = (time(|| {}), GUESS);
    let cost = |timed_ns: Nanos| (timed_ns.saturating_sub(clock_ns) as f64 * IN_A_SERVER) as Nanos;

    let functions: [extern "C" fn(); 2] = [arch::emulated, arch::stepped];
    let links = Process::open(std::process::id()).ok().and_then(|own| {
        let mappings = own.mappings().ok()?;
        let [first, second] = functions.map(|function| {
            let address = function as usize as u64;
            let mapping = mappings.iter().find(|mapping| mapping.contains(address))?;
            Some(address - mapping.start + mapping.offset)
        });
        probe(&own.proc_path("exe"), own.pid(), [first?, second?])
    });
    if links.is_some() {
        [traps.emulated_ns, traps.stepped_ns] =
            functions.map(|function| cost(time(|| black_box(function)())));
    }

    let word = 0u64;
    let watch = |thread| perf::watchpoint(thread, &raw const word as u64, event_program, 0);
    let read = || time(|| _ = black_box(*black_box(&word)));
    if let Ok(timed_ns) = try_on_a_thread(TRIAL_LIMIT, watch, read) {
        traps.watchpoint_ns = timed_ns.map(cost);
    }
    let Some(thread) = own_thread() else { return (traps, links) };
    if let Ok(_sampler) = perf::sampler(thread, SAMPLING_PERIOD_NS, event_program, 0) {
        traps.sample_ns = interrupts().map_or(traps.sample_ns, cost);
    }
    (traps, links)
}

#[test]
fn a_trial_that_hangs_is_given_up_and_its_thread_is_freed() {
    // The thread is stuck for as long as the setting lives, as under a faulty watchpoint.
    let (setting, stuck) = sync_channel::<()>(1);
    let hung = try_on_a_thread(Duration::from_millis(20), |_| Ok(setting), move || stuck.recv());
    assert_eq!(hung.unwrap(), None);
    assert_eq!(try_on_a_thread(Duration::MAX, |_| Ok(()), || 7).unwrap(), Some(7));
}
