//! Decides which of the expensive probe groups are on, so that all together stay within the budget. Pure.
//!
//! A group stays on while it has an allowance, and the kernel side cuts it off at the end of that.
//! One that does not fit comes back for a window whenever it has saved up for one.

mod budget;
#[cfg(test)]
mod tests;

pub use budget::is_governed;

use crate::probe::Usage;
use budget::{Amounts, Budget};
use skillspy_event::{Group, Nanos};

/// Rates are averaged over about this long.
const MEMORY_NS: f64 = 5e8;
/// A group that would cost this many times what is left slows the server while it is on. Unless
/// there is a suspect to catch, its windows are then short, and use only a part of what is left.
const EXPENSIVE_RATIO: f64 = 3.0;
const SAMPLING_SHARE: f64 = 0.15;
const MAX_REST_NS: f64 = 5e9;
/// What the Math.random probe may cost in one such window.
const RANDOM_WINDOW_COST_NS: f64 = 2e6;
/// A group comes back for good once it would cost no more than this much of what is left.
const FITS: f64 = 0.8;
/// Else it comes back with this much of its capacity saved.
const SAVED_FOR_A_WINDOW: f64 = 0.6;
/// Between windows, the watchpoints leave this much of theirs for the next.
const KEPT_FOR_WINDOWS: f64 = 0.15;
/// With less than this much, turning it on is not worth the trouble.
const SAVED_AT_LEAST: f64 = 0.05;
/// A flood is a group being this much of the target's time, until it has cost this much. It is ended
/// whatever the allowance, and the kernel side is never granted much more at once.
const FLOOD_SHARE: f64 = 0.75;
const FLOOD_NS: f64 = 60e6;
const MAX_GRANT_NS: f64 = 100e6;
/// In a flood, the probes are nearly all that the target spends its time on.
const MAX_INTENSITY: f64 = 50.0;

/// How things stand with the target and with the trace.
#[derive(Clone, Copy, Default)]
pub struct Situation {
    pub at_ns: Nanos,
    pub target_cpu_ns: Nanos,
    /// By `Group`, as are the next two.
    pub usage: [Usage; Group::COUNT],
    pub is_on: [bool; Group::COUNT],
    /// There is a use for it, and nothing against turning it on.
    pub is_wanted: [bool; Group::COUNT],
    /// Some state is likely to hand one user's data to another, and has yet to be caught at it.
    pub has_suspect: bool,
    /// When the first requests of a window had last all ended.
    pub sampled_ns: Nanos,
}

/// For each group, the reading of its meter up to which it is on, or `None` for off.
pub type Limits = [Option<Nanos>; Group::COUNT];

/// How one group has behaved lately.
#[derive(Clone, Copy, Default)]
struct History {
    /// What it cost lately while it was on, and the target's own work in that time.
    cost: f64,
    work: f64,
    /// What it has cost since it became nearly all that the target does.
    surge: f64,
    opened_ns: Nanos,
    spent_at_opening_ns: Nanos,
    rests_until_ns: Nanos,
}

/// Turns each `Situation` into limits for the groups.
pub struct Governor {
    budget: Budget,
    last: Situation,
    /// The share of a core that the target uses for its own work.
    load: f64,
    histories: [History; Group::COUNT],
}

impl Governor {
    /// `share` and `load` are of one core.
    pub fn new(share: f64, load: f64, start: Situation) -> Self {
        Self { budget: Budget::new(share), last: start, load, histories: Default::default() }
    }

    /// The traces of one process's threads each get a part of its budget.
    pub fn set_part(&mut self, part: f64) {
        self.budget.set_part(part);
    }

    pub fn decide(&mut self, now: &Situation) -> Limits {
        self.observe(now);
        self.budget.spares_watchpoints = now.has_suspect;
        let mut limits =
            Group::ALL.map(|group| now.is_wanted[group as usize].then_some(Nanos::MAX));
        let is_sampling = !now.has_suspect && self.is_expensive(Group::Owners);
        let owners = self.limit(Group::Owners, now, false);
        let joins = owners.is_some() && !now.is_on[Group::Owners as usize];
        limits[Group::Owners as usize] = owners;
        limits[Group::Random as usize] = self.limit(Group::Random, now, joins);
        let owners_saved =
            self.budget.allowance(Group::Owners) / self.budget.capacity(Group::Owners);
        let all = [Group::Owners, Group::Random, Group::Maps, Group::Watchpoints]
            .map(|group| self.demand(group));
        let is_tight = owners_saved < SAVED_FOR_A_WINDOW
            || all.iter().sum::<f64>() > FITS * self.budget.left();
        // An access says little without its async context, unless it is to a prime suspect.
        for group in [Group::Maps, Group::Watchpoints] {
            // Without a suspect, the expensive Map probes give way before the attribution probes run short.
            let gives_way = group == Group::Maps && !now.has_suspect && is_tight;
            let has_owners = owners.is_some() && !is_sampling && !gives_way;
            let saved = self.budget.allowance(group) / self.budget.capacity(group);
            let needed = KEPT_FOR_WINDOWS * if now.is_on[group as usize] { 1.0 } else { 2.0 };
            let goes_alone = group == Group::Watchpoints && now.has_suspect && saved > needed;
            let limit = self.limit(group, now, joins);
            limits[group as usize] = if has_owners || goes_alone { limit } else { None };
        }
        limits
    }

    /// Whether all groups together fit well within the budget.
    pub fn is_calm(&self) -> bool {
        let governed = Group::ALL.into_iter().filter(|&group| is_governed(group));
        governed.map(|group| self.demand(group)).sum::<f64>() < FITS * self.budget.left()
    }

    fn observe(&mut self, now: &Situation) {
        let last = std::mem::replace(&mut self.last, *now);
        let elapsed_ns = now.at_ns.saturating_sub(last.at_ns).max(1);
        let spent: Amounts = std::array::from_fn(|index| {
            now.usage[index].spent_ns.saturating_sub(last.usage[index].spent_ns) as f64
        });
        self.budget.charge(now.at_ns, elapsed_ns, &spent);

        let work =
            now.target_cpu_ns.saturating_sub(last.target_cpu_ns) as f64 - spent.iter().sum::<f64>();
        let kept = (-(elapsed_ns as f64) / MEMORY_NS).exp();
        self.load = kept * self.load + (1.0 - kept) * work / elapsed_ns as f64;
        for (index, history) in
            self.histories.iter_mut().enumerate().filter(|(index, _)| now.is_on[*index])
        {
            (history.cost, history.work) =
                (kept * history.cost + spent[index], kept * history.work + work);
            let is_surging = spent[index] > FLOOD_SHARE * (spent[index] + work);
            history.surge =
                if is_surging { history.surge + spent[index] } else { history.surge / 2.0 };
        }
    }

    /// The share of a core that a group would cost now.
    fn demand(&self, group: Group) -> f64 {
        let History { cost, work, .. } = self.histories[group as usize];
        let intensity = cost / work.max(cost / MAX_INTENSITY).max(1.0);
        // In a flood the target's own work is lost in the noise of the estimates.
        let cost_rate = if self.last.is_on[group as usize] { cost / MEMORY_NS } else { 0.0 };
        (intensity * self.load).max(cost_rate)
    }

    fn is_expensive(&self, group: Group) -> bool {
        self.demand(group) > EXPENSIVE_RATIO * self.budget.left()
    }

    /// `joins` says that a window of the attribution probes opens now.
    fn limit(&mut self, group: Group, now: &Situation, joins: bool) -> Option<Nanos> {
        let index = group as usize;
        let left = self.budget.left();
        let usage = now.usage[index];
        let allowance = self.budget.allowance(group);
        let saved = allowance / self.budget.capacity(group);
        let fits = self.demand(group) <= FITS * left;
        let is_sampled = self.is_expensive(group)
            && (group == Group::Random || (group == Group::Owners && !now.has_suspect));
        let history = &mut self.histories[index];
        if !now.is_on[index] {
            let is_rested = fits || !is_sampled || now.at_ns >= history.rests_until_ns;
            let needed =
                if fits || joins || is_sampled { SAVED_AT_LEAST } else { SAVED_FOR_A_WINDOW };
            if !now.is_wanted[index] || !is_rested || saved < needed {
                return None;
            }
            (history.opened_ns, history.spent_at_opening_ns, history.surge) =
                (now.at_ns, usage.spent_ns, 0.0);
        }

        let in_window = usage.spent_ns.saturating_sub(history.spent_at_opening_ns) as f64;
        let is_sampled_random = is_sampled && group == Group::Random;
        let allowance = if is_sampled_random {
            allowance.min(RANDOM_WINDOW_COST_NS - in_window)
        } else {
            allowance
        };
        let has_sample = is_sampled && group == Group::Owners && now.sampled_ns > history.opened_ns;
        let is_spent = usage.cut_at_ns.is_some() || allowance <= 0.0 || history.surge >= FLOOD_NS;
        if is_spent || has_sample || !now.is_wanted[index] {
            history.rests_until_ns =
                now.at_ns + (in_window / (SAMPLING_SHARE * left)).min(MAX_REST_NS) as Nanos;
            return None;
        }
        Some(usage.spent_ns + allowance.min(MAX_GRANT_NS) as Nanos)
    }
}
