//! The governor against a simulated target, whose probes cost what the test says.

use super::{budget::PERIOD_NS, *};
use proptest::prelude::*;
use skillspy_testing::seeded;

const STEP_NS: Nanos = 1_000_000;
const STEPS_PER_DECISION: usize = 10;
const STEPS_PER_PERIOD: usize = (PERIOD_NS / STEP_NS) as usize;

/// What the target does for a while. All figures are shares of a core.
#[derive(Clone, Copy, Debug)]
struct Phase {
    seconds: usize,
    load: f64,
    /// By `Group`, while each is on.
    costs: Amounts,
    has_suspect: bool,
}

fn phase(seconds: usize, load: f64, costs: &[(Group, f64)]) -> Phase {
    let cost = |group| costs.iter().find(|cost| cost.0 == group).map_or(0.0, |cost| cost.1);
    Phase { seconds, load, costs: Group::ALL.map(cost), has_suspect: false }
}

/// For each step, what it cost and which groups were on.
fn simulate(share: f64, phases: &[Phase]) -> Vec<(f64, [bool; Group::COUNT])> {
    let mut now = Situation { is_wanted: [true; _], ..Situation::default() };
    let mut governor = Governor::new(share, 0.0, now);
    let mut limits = Limits::default();
    let steps = phases.iter().flat_map(|phase| std::iter::repeat_n(phase, 1000 * phase.seconds));
    let steps = steps.enumerate().map(|(step, phase)| {
        now.has_suspect = phase.has_suspect;
        if step % STEPS_PER_DECISION == 0 || now.usage.iter().any(|usage| usage.cut_at_ns.is_some())
        {
            limits = governor.decide(&now);
            now.is_on = limits.map(|limit| limit.is_some());
            now.usage.iter_mut().for_each(|usage| usage.cut_at_ns = None);
            now.sampled_ns = now.at_ns + 1;
        }
        now.at_ns += STEP_NS;
        let mut total = 0.0;
        for ((usage, limit), cost) in now.usage.iter_mut().zip(limits).zip(phase.costs) {
            let Some(limit) = limit else { continue };
            usage.spent_ns += (cost * STEP_NS as f64) as Nanos;
            usage.cut_at_ns = (usage.spent_ns >= limit).then_some(now.at_ns);
            total += cost;
        }
        now.target_cpu_ns += ((phase.load + total) * STEP_NS as f64) as Nanos;
        (total, now.is_on)
    });
    steps.collect()
}

fn time_on(steps: &[(f64, [bool; Group::COUNT])], group: Group) -> f64 {
    steps.iter().filter(|step| step.1[group as usize]).count() as f64 / steps.len() as f64
}

#[test]
fn groups_that_fit_stay_on() {
    let costs = [(Group::Wire, 0.005), (Group::Owners, 0.035), (Group::Random, 0.002)];
    let steps = simulate(0.05, &[phase(40, 0.1, &costs)]);
    assert_eq!([Group::Owners, Group::Random].map(|group| time_on(&steps, group)), [1.0; 2]);
}

#[test]
fn a_flood_on_one_group_leaves_the_others_on() {
    let steps = simulate(0.05, &[phase(40, 0.1, &[(Group::Owners, 0.02), (Group::Random, 0.9)])]);
    assert_eq!(time_on(&steps, Group::Owners), 1.0);
    assert!((0.001..0.02).contains(&time_on(&steps[STEPS_PER_PERIOD..], Group::Random)));
}

#[test]
fn a_flood_is_ended_soon_under_any_budget() {
    for group in [Group::Owners, Group::Random, Group::Maps] {
        let steps = simulate(0.5, &[phase(1, 0.02, &[(group, 0.98)])]);
        assert!(steps.iter().position(|step| !step.1[group as usize]).unwrap() < 100);
    }
}

#[test]
fn a_cheap_group_stays_on_while_another_spends_all_that_it_can() {
    let costs = [(Group::Wire, 0.02), (Group::Owners, 0.5), (Group::Random, 0.001)];
    let busy = Phase { has_suspect: true, ..phase(40, 0.5, &costs) };
    assert_eq!(time_on(&simulate(0.05, &[busy]), Group::Random), 1.0);
}

#[test]
fn a_busy_server_gets_short_windows_until_there_is_a_suspect() {
    let busy = phase(30, 0.5, &[(Group::Wire, 0.02), (Group::Owners, 0.5)]);
    let phases = [busy, Phase { has_suspect: true, ..busy }];
    let [calm, alert] = phases.map(|phase| time_on(&simulate(0.05, &[phase]), Group::Owners));
    assert!(calm > 0.004 && alert > 3.0 * calm, "{calm} {alert}");
}

#[test]
fn watchpoints_stay_on_a_prime_suspect_between_windows() {
    let busy = phase(30, 0.5, &[(Group::Owners, 0.5), (Group::Watchpoints, 0.001)]);
    let phases = [busy, Phase { has_suspect: true, ..busy }];
    let [calm, alert] = phases.map(|phase| time_on(&simulate(0.05, &[phase]), Group::Watchpoints));
    assert!(calm < 0.05 && alert > 0.9, "{calm} {alert}");
}

#[test]
fn a_group_comes_back_for_good_when_the_load_falls() {
    let busy = Phase { has_suspect: true, ..phase(12, 0.5, &[(Group::Owners, 0.5)]) };
    let steps = simulate(0.05, &[busy, phase(20, 0.01, &[(Group::Owners, 0.01)])]);
    assert_eq!(time_on(&steps[22_000..], Group::Owners), 1.0);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn no_period_costs_more_than_the_budget(
        share in 0.03..0.3f64,
        wire in 0.0..0.015f64,
        phases in prop::collection::vec((1..8usize, 0.0..1.0f64, [0.0..1.0f64, 0.0..1.0, 0.0..1.0], any::<bool>()), 4..8),
    ) {
        let phases = phases.into_iter().map(|(seconds, load, [owners, random, maps], has_suspect)| {
            let costs = [(Group::Wire, wire), (Group::Owners, owners.powi(3)), (Group::Random, random.powi(6)), (Group::Maps, maps.powi(6))];
            Phase { has_suspect, ..phase(seconds, load, &costs) }
        });
        let steps = simulate(share, &phases.collect::<Vec<_>>());
        for period in steps.windows(STEPS_PER_PERIOD).step_by(100) {
            let cost = period.iter().map(|step| step.0).sum::<f64>() / STEPS_PER_PERIOD as f64;
            prop_assert!(cost <= share, "{cost}");
        }
    }
}
