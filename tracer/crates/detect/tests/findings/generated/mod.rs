//! Seeded servers that cross where a value is kept, where it came from, how users are known and how it
//! leaves. Each has a correct twin. `--nocapture` prints the recall, and `SEED=n` shows one server.

mod design;
mod server;

use crate::pipeline::describe;
use design::Design;
use server::Server;
use skillspy_analysis::rules::Severity;
use std::collections::BTreeMap;

const SEEDS: u64 = 1000;
const MIN_RECALL: f64 = 0.95;

fn alarms(seed: u64, is_faulty: bool) -> (Vec<String>, u64) {
    let (outcome, wrong_replies) = Server::run(seed, is_faulty);
    let findings = outcome.analysis().findings;
    let alarms = findings.iter().filter(|finding| finding.severity >= Severity::Medium);
    (alarms.map(describe).collect(), wrong_replies)
}

#[test]
fn faulty_servers_are_found() {
    if let Ok(seed) = std::env::var("SEED") {
        let seed = seed.parse().unwrap();
        Server::run(seed, true).0.check(false, &format!("to be shown {:?}", Design::of(seed)));
    }
    let mut by_keeper: BTreeMap<_, (u32, u32, u32)> = BTreeMap::new();
    for seed in 0..SEEDS {
        let (alarms, 1..) = alarms(seed, true) else { continue };
        let (leaking, found, several) = by_keeper.entry(Design::of(seed).keeper).or_default();
        *leaking += 1;
        *found += u32::from(!alarms.is_empty());
        *several += u32::from(alarms.len() > 1);
        if alarms.len() != 1 {
            println!("seed {seed} gives {alarms:?}: {:?}", Design::of(seed));
        }
    }
    for (keeper, (leaking, found, several)) in &by_keeper {
        println!("{keeper:?}: {found} of {leaking} found, {several} with several findings");
    }
    let (leaking, found) =
        by_keeper.values().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    let recall = f64::from(found) / f64::from(leaking);
    println!("recall: {found} of {leaking}, {:.1}%", 100.0 * recall);
    assert!(recall >= MIN_RECALL && f64::from(leaking) > 0.9 * SEEDS as f64);
}

#[test]
fn correct_twins_raise_no_alarm() {
    let mut false_alarms = Vec::new();
    for seed in 0..SEEDS {
        let (alarms, wrong_replies) = alarms(seed, false);
        assert_eq!(wrong_replies, 0, "the twin of seed {seed} leaks");
        if !alarms.is_empty() {
            false_alarms.push(format!("seed {seed} gives {alarms:?}: {:?}", Design::of(seed)));
        }
    }
    println!("false alarms: {} of {SEEDS}", false_alarms.len());
    assert!(false_alarms.is_empty(), "{}", false_alarms.join("\n"));
}
