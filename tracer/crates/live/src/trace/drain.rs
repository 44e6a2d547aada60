//! The drain thread: moves records from the ring, and changes from the polls, into detection.
//!
//! While the target works, the thread polls the ring, because each wake-up would cost the target an
//! interrupt. Once the target is quiet it blocks, and the kernel side wakes it with the next record.

use super::{
    context::TraceContext,
    detection::Detection,
    inbox::{Inbox, LastSent},
    messages::{Cadence, ControlMessage, DrainMessage, MemoryMessage, ProbeStatus, StateMessage},
    other_threads::OtherThreads,
    poller::Batch,
};
use crate::{allocator, probe::Ring, resolve::Resolver, wait};
use skillspy_abi::WAKE_UP_AFTER_NS;
use skillspy_event::Nanos;
use skillspy_observation::{Observation, Observed, Thread};
use std::{mem, os::fd::AsFd, sync::mpsc::Receiver, time::Duration};

/// While there is a prime suspect. What an access touched must be read before it changes.
const QUICK_INTERVAL: Duration = Duration::from_millis(5);
/// While other places are watched.
const WATCHING_INTERVAL: Duration = Duration::from_millis(12);
/// At other times, since larger batches cost less.
const SLOW_INTERVAL: Duration = Duration::from_millis(40);
/// With no record for this long, the next one is sure to bring a wake-up. The margin is for a record
/// that has its time but is not yet in the ring.
const QUIET_AFTER_RECORD_NS: Nanos = WAKE_UP_AFTER_NS + 50_000_000;
/// The detector goes on working on a request for a while after it, and needs frequent ticks for that.
const QUIET_AFTER_TRAFFIC_NS: Nanos = 2_000_000_000;
const DORMANT_AFTER_TRAFFIC_NS: Nanos = 5_000_000_000;
/// Under a flood, polled changes and ticks get their turn after this many records.
const RECORDS_PER_ROUND: usize = 4096;
/// How long a suspect keeps its watch slot.
const WATCH_PERIOD_NS: Nanos = 400_000_000;

/// The drain thread's state.
pub struct Drain {
    ring: Ring,
    resolver: Resolver,
    detection: Detection,
    context: TraceContext,
    inbox: Inbox<DrainMessage>,
    /// It is apart from the inbox, because it is read only as far as the ring has been.
    changes: Receiver<Batch>,
    /// The first batch of changes that is later than the records read so far.
    held_back: Option<Batch>,
    probes: ProbeStatus,
    watch_period: WatchPeriod,
    liveliness: Liveliness,
    other_threads: OtherThreads,
    /// The traced thread has read from a client.
    serves: bool,
    sent: Sent,
}

/// What has been watched since the detector last chose its suspects.
#[derive(Default)]
struct WatchPeriod {
    places: Vec<u64>,
    /// For how long accesses could be both seen and attributed.
    watched_ns: Nanos,
    counted_until_ns: Nanos,
    ends_ns: Nanos,
}

/// When the target last showed signs of work.
#[derive(Default)]
struct Liveliness {
    may_go_dormant: bool,
    last_record_ns: Nanos,
    /// Timers and collections wake any idle Node now and then, so its streams are counted apart.
    last_traffic_ns: Nanos,
}

#[derive(Default)]
struct Sent {
    serves: LastSent<bool>,
    control_cadence: LastSent<Cadence>,
    state_cadence: LastSent<Cadence>,
    memory_cadence: LastSent<Cadence>,
}

impl Liveliness {
    /// `may_block` says that any work of the target's would bring a wake-up, and nobody needs ticks.
    fn cadence(&self, now_ns: Nanos, may_block: bool) -> Cadence {
        if may_block
            && now_ns > self.last_record_ns + QUIET_AFTER_RECORD_NS
            && now_ns > self.last_traffic_ns + QUIET_AFTER_TRAFFIC_NS
        {
            Cadence::Quiet
        } else if self.may_go_dormant && now_ns > self.last_traffic_ns + DORMANT_AFTER_TRAFFIC_NS {
            Cadence::Dormant
        } else {
            Cadence::Full
        }
    }
}

impl Drain {
    pub fn new(
        ring: Ring,
        resolver: Resolver,
        detection: Detection,
        changes: Receiver<Batch>,
        inbox: Inbox<DrainMessage>,
        context: TraceContext,
        may_go_dormant: bool,
    ) -> Self {
        let now_ns = context.now();
        Self {
            ring,
            resolver,
            detection,
            context,
            inbox,
            changes,
            held_back: None,
            probes: ProbeStatus::default(),
            watch_period: WatchPeriod::default(),
            liveliness: Liveliness { may_go_dormant, last_record_ns: now_ns, last_traffic_ns: 0 },
            other_threads: OtherThreads::default(),
            serves: false,
            sent: Sent::default(),
        }
    }

    pub fn run(mut self) {
        // What state held at attach must be known before any traffic is judged against it.
        if let Ok(first) = self.changes.try_recv() {
            self.detection.observe_changes(first);
        }
        loop {
            let is_last_round = self.context.probes_are_off();
            let started_ns = self.context.now();
            let is_empty = self.read_ring(started_ns);
            let seen_ns = if is_empty { started_ns } else { self.resolver.last_ns() };
            self.read_changes(seen_ns);
            self.detection.want_lines(self.resolver.take_wanted_lines());
            if is_last_round && is_empty {
                return self.detection.finish(self.held_back, self.changes);
            }
            self.detection.observe_at(seen_ns, Observed::Tick);
            for (stream, is_wanted, at_ns) in self.detection.take_stream_verdicts() {
                self.ring.verdicts.judge_stream(
                    stream,
                    is_wanted,
                    self.context.origin_ns() + at_ns,
                );
            }
            self.detection.publish_to_children(seen_ns);
            self.read_inbox();
            self.advance_watch_period(started_ns, seen_ns);
            self.detection.end_round();
            self.sent.serves.update(
                &self.serves,
                &self.context.mail.control,
                ControlMessage::Serves,
            );
            let cadence = self.liveliness.cadence(started_ns, self.may_block());
            self.announce(cadence);
            if is_empty {
                allocator::tidy_this_thread();
                self.wait(cadence);
            }
        }
    }

    fn read_inbox(&mut self) {
        while let Some(message) = self.inbox.try_next() {
            match message {
                DrainMessage::Probes(status) => self.probes = status,
                DrainMessage::Watched(places) => self.watch_period.places = places,
            }
        }
    }

    /// Returns whether it has emptied the ring.
    fn read_ring(&mut self, started_ns: Nanos) -> bool {
        let Self { ring, resolver, detection, context, liveliness, serves, .. } = self;
        let searches = context.roster.searches();
        let out = &mut |observation: Observation| detection.observe(observation);
        let mut has_read = false;
        let counters = ring.drain(RECORDS_PER_ROUND, |header, record, verdicts| {
            let at_ns = header.at_ns.saturating_sub(context.origin_ns());
            resolver.on_resumption(context.resumed_ns(), at_ns, out);
            has_read = true;
            *serves |= record.is_from_client();
            if record.activity().is_some() {
                liveliness.last_traffic_ns = started_ns;
            }
            resolver.on_record(header, record, verdicts, out);
        });
        if has_read {
            liveliness.last_record_ns = context.now();
        }
        let Some(counters) = counters else { return false };
        resolver.on_resumption(context.resumed_ns(), started_ns, out);
        resolver.on_idle(context.now(), counters, out);
        for gap in self.other_threads.gaps(counters, searches, &context.roster) {
            let what = Observed::Event(gap);
            out(Observation { thread: Thread::Worker, at_ns: context.now(), what });
        }
        true
    }

    /// A change counts only after the traffic that caused it, so later ones are held back.
    fn read_changes(&mut self, seen_ns: Nanos) {
        while let Some(batch) = self.held_back.take().or_else(|| self.changes.try_recv().ok()) {
            if batch.0 > seen_ns {
                self.held_back = Some(batch);
                break;
            }
            self.detection.observe_changes(batch);
        }
    }

    fn advance_watch_period(&mut self, now_ns: Nanos, seen_ns: Nanos) {
        let period = &mut self.watch_period;
        if self.probes.is_watching && self.probes.watches_all && self.probes.is_attributing {
            period.watched_ns += now_ns - period.counted_until_ns;
        }
        period.counted_until_ns = now_ns;
        if now_ns >= period.ends_ns {
            period.ends_ns = now_ns + WATCH_PERIOD_NS;
            let watched = period.places.clone();
            let watched_ns = mem::take(&mut period.watched_ns);
            self.detection.observe_at(seen_ns, Observed::WatchPeriodEnded { watched, watched_ns });
        }
    }

    /// A timer makes a record only while the attribution probes are on, and other threads' records wake nobody.
    fn may_block(&self) -> bool {
        self.probes.is_attributing
            && !self.context.roster.has_workers()
            && !self.detection.has_traced_children()
            && self.held_back.is_none()
    }

    fn announce(&mut self, cadence: Cadence) {
        let mail = &self.context.mail;
        self.sent.state_cadence.update(&cadence, &mail.state, StateMessage::Cadence);
        self.sent.memory_cadence.update(&cadence, &mail.memory, MemoryMessage::Cadence);
        if self.sent.control_cadence.update(&cadence, &mail.control, ControlMessage::Cadence) {
            mail.control_waker.wake();
        }
    }

    fn wait(&mut self, cadence: Cadence) {
        let is_watching = self.probes.is_attributing && !self.watch_period.places.is_empty();
        let limit = match cadence {
            Cadence::Full if self.detection.has_prime_suspect() => QUICK_INTERVAL,
            Cadence::Full if is_watching => WATCHING_INTERVAL,
            Cadence::Full | Cadence::Dormant => SLOW_INTERVAL,
            Cadence::Quiet => {
                Duration::from_nanos(self.watch_period.ends_ns.saturating_sub(self.context.now()))
            }
        };
        let waker = &self.context.mail.drain_waker;
        let [has_records, is_woken] =
            wait::until_readable([self.ring.as_fd(), waker.as_fd()], limit);
        if is_woken {
            waker.reset();
        }
        if has_records && cadence == Cadence::Quiet {
            // The polls of state must not wait until these records have been resolved.
            self.announce(Cadence::Full);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Nanos = 1_000_000_000;

    #[test]
    fn the_thread_blocks_only_when_the_next_record_would_wake_it() {
        let last_record_ns = 10 * SECOND;
        let target = Liveliness { last_record_ns, ..Liveliness::default() };
        assert_eq!(target.cadence(last_record_ns + WAKE_UP_AFTER_NS, true), Cadence::Full);
        assert_eq!(target.cadence(last_record_ns + SECOND, true), Cadence::Quiet);
        assert_eq!(target.cadence(last_record_ns + SECOND, false), Cadence::Full);
    }

    #[test]
    fn timers_leave_a_trace_dormant_and_traffic_does_not() {
        let now_ns = 10 * SECOND;
        let timers =
            Liveliness { may_go_dormant: true, last_record_ns: now_ns, last_traffic_ns: 0 };
        assert_eq!(timers.cadence(now_ns, true), Cadence::Dormant);
        let traffic = Liveliness { last_traffic_ns: now_ns, ..timers };
        assert_eq!(traffic.cadence(now_ns + SECOND, true), Cadence::Full);
    }
}
