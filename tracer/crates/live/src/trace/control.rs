//! The control thread: holds the probes, turns them on and off as the governor says, and drops those
//! that have become dangerous. It never waits for another thread or for the output.

use super::{
    context::TraceContext,
    governor::{Governor, Limits, Situation, is_governed},
    inbox::{Inbox, LastSent, Reply},
    messages::{Cadence, ControlMessage, DrainMessage, ProbeStatus, StateMessage, WatchTargets},
    possible_workers::PossibleWorkers,
    roster::{Member, Members},
};
use crate::{
    probe::Probes,
    target::{Blindness, presence::Presence},
    wait,
};
use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use skillspy_abi::WatchTarget;
use skillspy_event::{Event, Group, Nanos, TracerUsage, gaps::GapCode};
use std::{os::fd::AsFd, time::Duration};

/// How often the governor is asked while the target works.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// While the probes cost so little that no group is near its limit, and nothing is to be caught.
const CALM_INTERVAL: Duration = Duration::from_millis(60);
/// While a window is open and may have to close soon.
const QUICK_INTERVAL: Duration = Duration::from_millis(4);
/// The longest wait, since signal handlers only set flags, and the binary must stay in the target's reach.
/// An alarm, a change to the binary or the target's exit ends any wait.
const IDLE_INTERVAL: Duration = Duration::from_nanos(REACH_INTERVAL_NS);
const QUICK_FOR_NS: Nanos = 100_000_000;
const COST_INTERVAL_NS: Nanos = 1_000_000_000;
const REACH_INTERVAL_NS: Nanos = 200_000_000;
/// With this many events waiting, nobody is reading the output.
const MAX_UNSENT: usize = 1 << 16;
/// On a busy host, probes that must come off should not wait for a core.
const URGENT_NICENESS: i32 = -10;
/// In the order in which they come on, so that each request that is seen is seen by all of them.
const ALL: [Group; 7] = [
    Group::Gc,
    Group::Maps,
    Group::Watchpoints,
    Group::Random,
    Group::Owners,
    Group::Samples,
    Group::Wire,
];
/// These have probes in V8's builtins, or are of no use without attribution.
const ON_BUILTINS: [Group; 4] = [Group::Owners, Group::Maps, Group::Watchpoints, Group::Random];
const NO_REGISTER: &str =
    "no debug register could be set on Math.random, so its calls are not seen";

/// A target that uses more of a core than this would spend its allowance before the trace has started.
const BUSY_LOAD: f64 = 0.25;

/// What the governor starts from. The figures are shares of one core.
pub struct Terms {
    pub budget: Option<f64>,
    /// What the target used just before the trace.
    pub load: f64,
    /// The tracer does nothing but this trace, so what it uses is reported.
    pub is_alone: bool,
    /// The `threadId` of the traced Worker.
    pub worker: Option<u32>,
}

impl Terms {
    /// Whether the attribution probes wait for `ControlMessage::AllowAttribution`.
    pub fn delays_attribution(&self) -> bool {
        self.budget.is_some() && self.load > BUSY_LOAD
    }
}

/// What the other threads have said.
#[derive(Default)]
struct Received {
    wants_pause: bool,
    delays_attribution: bool,
    cadence: Cadence,
    watch_targets: WatchTargets,
    has_prime_suspect: bool,
    sampled_ns: Nanos,
}

/// The control thread's state. Dropping it takes every probe off.
pub struct Control {
    probes: Probes,
    presence: Presence,
    governor: Option<Governor>,
    /// This trace's entry in the roster, and all entries as they last were.
    member: Member,
    members: Members,
    /// Groups that cannot or must not be on.
    barred: Vec<Group>,
    window_opened_ns: Nanos,
    cost_reported_ns: Nanos,
    reports_tracer: bool,
    possible_workers: PossibleWorkers,
    reach_checked_ns: Nanos,
    /// Groups may be on whose breakpoints V8 would copy, should it lose its binary.
    uses_builtins: bool,
    context: TraceContext,
    unsent: Vec<Event>,
    inbox: Inbox<ControlMessage>,
    received: Received,
    /// These are sent once their requests have taken effect.
    replies: Vec<Reply>,
    sent_to_drain: LastSent<ProbeStatus>,
    sent_to_state: LastSent<ProbeStatus>,
}

impl Control {
    pub fn start(
        probes: Probes,
        presence: Presence,
        blindness: Option<Blindness>,
        terms: &Terms,
        inbox: Inbox<ControlMessage>,
        context: TraceContext,
    ) -> Result<Self> {
        let mut barred = match blindness {
            None => Vec::new(),
            Some(Blindness::TextCopied) => {
                ALL.into_iter().filter(|&group| group != Group::Samples).collect()
            }
            Some(Blindness::Overlay) if probes.has_hardware_for_random() => {
                vec![Group::Owners, Group::Maps]
            }
            Some(_) => ON_BUILTINS.into(),
        };
        barred.extend(&probes.plan.missing);
        if probes.plan.missing.contains(&Group::Owners) {
            barred.extend([Group::Maps, Group::Watchpoints]);
        }
        let stripped = probes.plan.blind_spot().map(|(code, text)| Event::blind_spot(code, text));
        let no_register = (blindness == Some(Blindness::Overlay)
            && barred.contains(&Group::Random))
        .then(|| Event::blind_spot(GapCode::MissingRandomProbe, NO_REGISTER));
        let mut control = Self {
            possible_workers: PossibleWorkers::default(),
            reach_checked_ns: 0,
            uses_builtins: blindness.is_none()
                && !ON_BUILTINS.iter().all(|group| barred.contains(group)),
            probes,
            presence,
            governor: None,
            member: Member {
                thread: context.thread,
                worker: terms.worker,
                groups: 0,
                serves: terms.worker.is_some(),
            },
            members: Members::default(),
            barred,
            window_opened_ns: 0,
            cost_reported_ns: 0,
            reports_tracer: terms.is_alone,
            context,
            inbox,
            received: Received {
                delays_attribution: terms.delays_attribution(),
                ..Received::default()
            },
            replies: Vec::new(),
            sent_to_drain: LastSent::default(),
            sent_to_state: LastSent::default(),
            unsent: blindness
                .map(blind_spot)
                .into_iter()
                .chain(stripped)
                .chain(no_register)
                .collect(),
        };
        let start = control.situation(&[]);
        control.governor = terms.budget.map(|share| Governor::new(share, terms.load, start));
        control.exchange_with_roster();
        let limits = control.limits(&[]);
        ALL.into_iter().try_for_each(|group| control.apply(group, limits[group as usize]))?;
        control.exchange_with_roster();
        Ok(control)
    }

    pub fn run(mut self) {
        // It takes a privilege that tracing does not.
        let _ =
            rustix::process::setpriority_process(Some(rustix::thread::gettid()), URGENT_NICENESS);
        while self.context.goes_on() {
            self.context.offer(&mut self.unsent);
            if self.unsent.len() > MAX_UNSENT {
                // No one is reading. A trace that cannot say what was on must not go on.
                self.context.stop();
            }
            self.wait(self.interval());
            if self.should_pause() {
                self.pause();
            }
            if self.context.is_stopping() {
                break;
            }
            if let Some(blindness) = self.new_danger() {
                self.uses_builtins = false;
                self.bar(&ON_BUILTINS, blind_spot(blindness));
            }
            self.steer();
            self.exchange_with_roster();
            self.send_replies();
            self.follow_workers();
            if self.context.now() >= self.cost_reported_ns + COST_INTERVAL_NS {
                self.report_cost();
            }
        }
        // The other threads do not look at the interrupts while they are blocked.
        self.context.stop();
        self.turn_all_off();
        self.report_cost();
        let context = self.context.clone();
        let unsent = std::mem::take(&mut self.unsent);
        // The send waits for the output, so all that is still attached goes first.
        drop(self);
        context.send(unsent);
    }

    fn interval(&self) -> Duration {
        let is_young = self.context.now() < self.window_opened_ns + QUICK_FOR_NS;
        if is_young && self.probes.is_on(Group::Owners) {
            QUICK_INTERVAL
        } else if self.received.cadence != Cadence::Full {
            IDLE_INTERVAL
        } else if self.probes.is_on(Group::Owners)
            && !self.received.has_prime_suspect
            && self.governor.as_ref().is_some_and(Governor::is_calm)
        {
            CALM_INTERVAL
        } else {
            CHECK_INTERVAL
        }
    }

    /// Blocks until something needs the thread, or for `limit`. Then it reads the inbox.
    fn wait(&mut self, limit: Duration) {
        let waker = &self.context.mail.control_waker;
        let alarm = self.probes.meters.alarm();
        // Where the binary cannot be watched, any other descriptor fills its place.
        let binary = self.presence.changes().unwrap_or(alarm);
        let exit = self.context.process.as_fd();
        let [is_woken, has_changed, ..] =
            wait::until_readable([waker.as_fd(), binary, alarm, exit], limit);
        if is_woken {
            waker.reset();
        }
        if has_changed {
            self.presence.clear_changes();
        }
        self.probes.meters.clear_alarms();
        while let Some(message) = self.inbox.try_next() {
            self.take_in(message);
        }
    }

    fn take_in(&mut self, message: ControlMessage) {
        let received = &mut self.received;
        match message {
            ControlMessage::Pause(reply) => {
                received.wants_pause = true;
                self.replies.push(reply);
            }
            ControlMessage::Resume(reply) => {
                received.wants_pause = false;
                self.replies.push(reply);
            }
            ControlMessage::AllowAttribution(reply) => {
                received.delays_attribution = false;
                self.replies.push(reply);
            }
            ControlMessage::Cadence(cadence) => received.cadence = cadence,
            ControlMessage::WatchTargets(targets) => received.watch_targets = targets,
            ControlMessage::ReadRoster(reply) => self.replies.push(reply),
            ControlMessage::Serves(serves) => self.member.serves |= serves,
            ControlMessage::HasPrimeSuspect(has_one) => received.has_prime_suspect = has_one,
            ControlMessage::WindowSampled(at_ns) => received.sampled_ns = at_ns,
        }
    }

    fn send_replies(&mut self) {
        for reply in self.replies.drain(..) {
            reply.send();
        }
    }

    fn new_danger(&mut self) -> Option<Blindness> {
        if !self.uses_builtins {
            return None;
        }
        let is_due = self.context.now() >= self.reach_checked_ns + REACH_INTERVAL_NS;
        if is_due {
            self.reach_checked_ns = self.context.now();
        }
        let danger = match self.presence.is_gone() {
            true => Some(Blindness::BinaryGone),
            false => (is_due && !self.presence.is_in_reach()).then_some(Blindness::OutOfReach),
        };
        // A process that has begun to exit has no root any more, and so seems to have lost its files.
        if danger.is_some() && self.is_target_gone() {
            return None;
        }
        danger
    }

    fn is_target_gone(&self) -> bool {
        self.context.process.rss_bytes().is_none()
            || self.context.stop_if_replaced()
            || self.context.stop_if_thread_exited()
    }

    fn should_pause(&self) -> bool {
        self.received.wants_pause || self.context.should_suspend()
    }

    /// Returns when the probes may come back, or the trace ends.
    fn pause(&mut self) {
        self.turn_all_off();
        while self.should_pause() && !self.context.is_stopping() {
            self.send_replies();
            self.wait(IDLE_INTERVAL);
        }
        self.context.report_resumption();
    }

    /// Says which groups are on here, and learns the same of the process's other traces.
    fn exchange_with_roster(&mut self) {
        let on = ALL.into_iter().filter(|&group| self.probes.is_on(group));
        self.member.groups = on.map(|group| 1 << group as u32).sum();
        self.context.roster.update(self.member);
        self.members = self.context.roster.members();
        self.probes.traced_threads.set(self.members.groups());
        if let Some(governor) = &mut self.governor {
            governor.set_part(self.members.part_of(&self.member));
        }
    }

    fn follow_workers(&mut self) {
        let has_use = self.context.is_main() && self.context.roster.has_workers();
        if has_use
            && self.probes.is_on(Group::Samples)
            && let Some(threads) =
                self.possible_workers.list_if_due(&self.context.process, self.context.now())
        {
            let untraced = threads.iter().filter(|&&thread| !self.members.contains(thread));
            self.probes.workers.follow(untraced.map(|thread| thread.id));
        }
    }

    fn steer(&mut self) {
        let mut watch_targets = self.received.watch_targets.with_attribution.clone();
        let limits = self.limits(&watch_targets);
        let is_on = |group: Group| limits[group as usize].is_some();
        self.announce(ProbeStatus {
            is_attributing: is_on(Group::Owners),
            is_watching: is_on(Group::Watchpoints) || is_on(Group::Maps),
            watches_all: watch_targets
                .iter()
                .map(group_of)
                .all(|group| is_on(group) || self.barred.contains(&group)),
        });
        // Whatever must come off does so first.
        let (on, off): (Vec<Group>, Vec<Group>) = ALL.into_iter().partition(|&group| is_on(group));
        for group in off.into_iter().chain(on) {
            if let Err(error) = self.apply(group, limits[group as usize])
                && !self.is_target_gone()
            {
                self.bar(
                    &[group],
                    Event::blind_spot(GapCode::of_missing(group), format!("{error:#}")),
                );
            }
        }

        if !is_on(Group::Owners) {
            watch_targets = self.received.watch_targets.between_windows.clone();
        }
        watch_targets.retain(|watch_target| self.probes.is_on(group_of(watch_target)));
        if let Err(error) = self.probes.watch_targets.set(&watch_targets)
            && !self.is_target_gone()
        {
            let text = format!(
                "hardware watchpoints are not available ({error}): variables and arrays are only polled"
            );
            self.bar(&[Group::Watchpoints], Event::blind_spot(GapCode::MissingWatchpoints, text));
        }
    }

    fn announce(&mut self, status: ProbeStatus) {
        let mail = &self.context.mail;
        self.sent_to_state.update(&status, &mail.state, StateMessage::Probes);
        if self.sent_to_drain.update(&status, &mail.drain, DrainMessage::Probes) {
            mail.drain_waker.wake();
        }
    }

    fn limits(&mut self, watch_targets: &[WatchTarget]) -> Limits {
        let situation = self.situation(watch_targets);
        match &mut self.governor {
            Some(governor) => governor.decide(&situation),
            None => situation.is_wanted.map(|is_wanted| is_wanted.then_some(Nanos::MAX)),
        }
    }

    fn situation(&mut self, watch_targets: &[WatchTarget]) -> Situation {
        // The attribution probes trap in all threads, so an idle one leaves them to those that serve.
        let is_idle = !self.member.serves && !self.members.workers().is_empty();
        let is_wanted = Group::ALL.map(|group| {
            let is_left_to_others =
                is_idle && matches!(group, Group::Owners | Group::Maps | Group::Watchpoints);
            // The Map probes cost as much with no Map to watch.
            let has_use = group != Group::Maps
                || watch_targets.iter().any(|watch_target| group_of(watch_target) == group);
            let is_held_back = group == Group::Owners && self.received.delays_attribution;
            has_use
                && !is_held_back
                && !is_left_to_others
                && !self.barred.contains(&group)
                && !self.probes.is_closing(group)
        });
        Situation {
            at_ns: self.context.now(),
            target_cpu_ns: self.context.process.cpu_ns().unwrap_or(0),
            usage: Group::ALL.map(|group| self.probes.meters.usage(group)),
            is_on: Group::ALL.map(|group| self.probes.is_on(group)),
            is_wanted,
            has_suspect: self.received.has_prime_suspect,
            sampled_ns: self.received.sampled_ns,
        }
    }

    fn apply(&mut self, group: Group, limit_ns: Option<Nanos>) -> Result<()> {
        match limit_ns {
            None => self.turn_off(group),
            Some(limit_ns) if !self.probes.is_on(group) => {
                self.probes.turn_on(group, limit_ns)?;
                let at_ns = self.context.now();
                self.unsent.push(Event::Probes { at_ns, group, on: true, cut: false });
                if group == Group::Owners {
                    self.window_opened_ns = at_ns;
                }
            }
            Some(limit_ns) if is_governed(group) => self.probes.meters.limit(group, limit_ns),
            Some(_) => {}
        }
        Ok(())
    }

    fn bar(&mut self, groups: &[Group], reason: Event) {
        for &group in groups {
            self.turn_off(group);
        }
        self.probes.await_removal();
        self.barred.extend(groups);
        self.unsent.push(reason);
    }

    fn turn_off(&mut self, group: Group) {
        if self.probes.is_on(group) {
            // In this order, a cut that comes in between is later than both.
            let now_ns = self.context.now();
            let cut_at_ns = self.probes.meters.usage(group).cut_at_ns;
            let at_ns =
                cut_at_ns.map_or(now_ns, |at_ns| at_ns.saturating_sub(self.context.origin_ns()));
            self.unsent.push(Event::Probes { at_ns, group, on: false, cut: cut_at_ns.is_some() });
            self.probes.turn_off(group);
        }
    }

    fn turn_all_off(&mut self) {
        for group in ALL.into_iter().rev() {
            self.turn_off(group);
        }
        self.probes.await_removal();
    }

    fn report_cost(&mut self) {
        self.cost_reported_ns = self.context.now();
        let spent = Group::ALL.map(|group| (group, self.probes.meters.usage(group).spent_ns));
        let tracer = self.reports_tracer.then(tracer_usage).flatten();
        self.unsent.push(Event::Cost {
            at_ns: self.cost_reported_ns,
            spent_ns: spent.into(),
            tracer,
        });
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.turn_all_off();
        self.context.roster.remove(self.context.thread);
        self.context.stop();
        self.context.report_probes_off();
    }
}

fn tracer_usage() -> Option<TracerUsage> {
    let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).ok()?;
    let peak_kib = procfs::process::Process::myself().ok()?.status().ok()?.vmhwm?;
    Some(TracerUsage { cpu_ns: cpu.as_nanos() as Nanos, peak_rss_bytes: peak_kib << 10 })
}

fn group_of(watch_target: &WatchTarget) -> Group {
    if watch_target.word == 0 { Group::Maps } else { Group::Watchpoints }
}

fn blind_spot(blindness: Blindness) -> Event {
    Event::blind_spot(blindness.code(), blindness.explanation())
}
