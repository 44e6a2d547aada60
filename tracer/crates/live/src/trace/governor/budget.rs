//! Shares out what the probes may cost. All amounts are nanoseconds of the target's CPU time.

use skillspy_event::{Group, Nanos};
use std::collections::VecDeque;

/// The budget is an average over this long.
pub const PERIOD_NS: Nanos = 10_000_000_000;
/// Of a core: what the governed groups get, whatever the others cost.
const LEAST_LEFT: f64 = 0.01;
/// Of a period's worth, each group can have this much even if the others have spent it all.
const RESERVE: f64 = 0.015;
/// For the reserves, and because traps go on for a moment after a group is cut off.
const HEADROOM: f64 = 0.93;
/// For each governed group: its part of what is left if all want more, and how much of a period's
/// worth it can save up and spend at once.
const TERMS: [(Group, f64, f64); 4] = [
    (Group::Owners, 0.6, 0.5),
    (Group::Random, 0.15, 0.2),
    (Group::Maps, 0.15, 0.15),
    (Group::Watchpoints, 0.1, 0.1),
];

/// By `Group`.
pub type Amounts = [f64; Group::COUNT];

pub fn is_governed(group: Group) -> bool {
    TERMS.iter().any(|terms| terms.0 == group)
}

fn governed(amounts: &Amounts) -> f64 {
    TERMS.iter().map(|terms| amounts[terms.0 as usize]).sum()
}

/// What was spent between two readings. `fixed` is the part of the groups that are always on.
struct Bill {
    at_ns: Nanos,
    fixed: f64,
    spent: Amounts,
}

/// What each governed group has spent and saved.
pub struct Budget {
    share: f64,
    /// How much of that share is this trace's.
    part: f64,
    /// Of a core, once the groups that are always on have had theirs.
    left: f64,
    /// Of the last period, oldest first.
    bills: VecDeque<Bill>,
    in_period: Amounts,
    /// Below zero after traps that came once a group was cut off, by a period's worth at most.
    savings: Amounts,
    /// The others leave the watchpoints enough to go on between windows.
    pub spares_watchpoints: bool,
}

impl Budget {
    pub fn new(share: f64) -> Self {
        let left = HEADROOM * share.max(LEAST_LEFT);
        let mut budget = Self {
            share,
            part: 1.0,
            left,
            bills: VecDeque::new(),
            in_period: [0.0; _],
            savings: [0.0; _],
            spares_watchpoints: false,
        };
        for (group, ..) in TERMS {
            budget.savings[group as usize] = budget.capacity(group);
        }
        budget
    }

    /// What was saved shrinks or grows with it.
    pub fn set_part(&mut self, part: f64) {
        let factor = part / std::mem::replace(&mut self.part, part);
        self.left *= factor;
        self.savings = self.savings.map(|saved| saved * factor);
    }

    pub fn left(&self) -> f64 {
        self.left
    }

    pub fn capacity(&self, group: Group) -> f64 {
        let part = TERMS.iter().find(|terms| terms.0 == group).map_or(0.0, |terms| terms.2);
        part * self.left * PERIOD_NS as f64
    }

    /// What a group may spend from now on.
    pub fn allowance(&self, group: Group) -> f64 {
        let period = self.left * PERIOD_NS as f64;
        let reserve = RESERVE * period - self.in_period[group as usize];
        // Math.random is cheap and of use by itself, so the others leave it room to go on as it has.
        let random =
            if group == Group::Random { 0.0 } else { self.in_period[Group::Random as usize] };
        let shared =
            period - governed(&self.in_period) - random.min(self.capacity(Group::Random) / 2.0);
        let spares = self.spares_watchpoints && matches!(group, Group::Owners | Group::Maps);
        let spared = if spares { self.capacity(Group::Watchpoints) } else { 0.0 };
        self.savings[group as usize].min(reserve.max(shared - spared))
    }

    /// Records what was spent in the `elapsed_ns` up to `at_ns`.
    pub fn charge(&mut self, at_ns: Nanos, elapsed_ns: Nanos, spent: &Amounts) {
        self.bills.push_back(Bill {
            at_ns,
            fixed: spent.iter().sum::<f64>() - governed(spent),
            spent: *spent,
        });
        self.in_period = std::array::from_fn(|index| self.in_period[index] + spent[index]);
        while let Some(old) = self.bills.pop_front_if(|bill| bill.at_ns + PERIOD_NS <= at_ns) {
            self.in_period = std::array::from_fn(|index| self.in_period[index] - old.spent[index]);
        }

        // After a rise in traffic, the last second says more about the period to come.
        let fixed = self.fixed_rate(at_ns, PERIOD_NS).max(self.fixed_rate(at_ns, PERIOD_NS / 10));
        self.left = HEADROOM * (self.part * self.share - fixed).max(self.part * LEAST_LEFT);
        for (group, ..) in TERMS {
            let savings = &mut self.savings[group as usize];
            *savings = (*savings - spent[group as usize]).max(-self.left * PERIOD_NS as f64);
        }
        self.share_out(self.left * elapsed_ns as f64);
    }

    fn fixed_rate(&self, now_ns: Nanos, span_ns: Nanos) -> f64 {
        let recent = self.bills.iter().rev().take_while(|bill| bill.at_ns + span_ns > now_ns);
        recent.map(|bill| bill.fixed).sum::<f64>() / span_ns as f64
    }

    /// What one group has no room for goes to the others, so a cheap group is never short.
    fn share_out(&mut self, mut income: f64) {
        let room = |budget: &Self, group| budget.capacity(group) - budget.savings[group as usize];
        let mut needs = TERMS.map(|(group, weight, _)| (group, weight, room(self, group)));
        needs.sort_by(|left, right| (left.2 / left.1).total_cmp(&(right.2 / right.1)));
        let mut weights: f64 = needs.iter().map(|need| need.1).sum();
        for (group, weight, room) in needs {
            let part = room.min(income * weight / weights);
            self.savings[group as usize] += part;
            income -= part.max(0.0);
            weights -= weight;
        }
    }
}
