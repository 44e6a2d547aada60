//! The benchmarks of `docs/performance.md`. Each figure stands beside a yardstick of the same run.

mod agent;
mod attaching;
mod bulk;
mod cost;
mod heaps;
mod large;
mod memory;
mod queries;
mod rates;
mod reports;
mod rig;
mod snapshots;

const SECTIONS: [(&str, fn()); 19] = [
    ("attach", attaching::run),
    ("cost", || cost::compare("echo")),
    ("default", || cost::with_default_flags(&rig::Rig::new(), "echo")),
    ("large", large::run),
    ("scale", large::ten_times),
    ("bulk", bulk::run),
    ("baseline", cost::against_baseline),
    ("work", || cost::compare("work")),
    ("queries", queries::cost),
    ("result", queries::large_result),
    ("flood", cost::flood),
    ("removal", cost::flood_removal),
    ("latency", rates::latency),
    ("followed", rates::followed),
    ("dump", heaps::run),
    ("snapshot", snapshots::run),
    ("agent", agent::run),
    ("report", reports::run),
    ("memory", memory::run),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names = SECTIONS.map(|(name, _)| name);
    assert!(wanted.iter().all(|name| names.contains(&&**name)), "the sections are {names:?}");
    for (name, run) in SECTIONS {
        if wanted.is_empty() || wanted.iter().any(|section| section == name) {
            println!("\n## {name}\n");
            // On a thread of its own, so that no section inherits another's choice of core.
            std::thread::spawn(run).join().unwrap();
        }
    }
}
