//! The gauges. Each trace publishes its own readings, and a scrape combines those of a skill's processes.

use super::Labels;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};
use rustc_hash::FxHashSet;
use skillspy_analysis::{
    Analysis,
    gaps::Gap,
    model::memory::Part,
    rules::Finding,
    words::{plain, short_file, variant},
};
use skillspy_event::{Kind, Origin, gaps::GapCode};
use std::{collections::BTreeMap, sync::atomic::AtomicU64};

/// These two limits keep the number of series bounded, however much state a target has.
const STATES_PER_TRACE: usize = 32;
const MAX_SERIES_PER_GAUGE: usize = 1024;

struct Definition {
    name: &'static str,
    help: &'static str,
    /// Merges the readings of two processes that have the same labels.
    combine: fn(f64, f64) -> f64,
}

const fn summed(name: &'static str, help: &'static str) -> Definition {
    Definition { name, help, combine: |left, right| left + right }
}

static PROCESSES: Definition = summed("processes", "Processes that are traced");
static FINDINGS: Definition = summed("open_findings", "Findings in the processes that are traced");
static ENTRIES: Definition = summed("state_entries", "The size of a collection");
static BYTES: Definition = summed("state_bytes", "What a collection keeps alive");
static MEMORY: Definition = summed("memory_bytes", "A part of the memory breakdown");
static BLIND_SPOTS: Definition =
    summed("blind_spots", "Lasting gaps that can hide a leak, and are not accepted");
static GAPS: Definition = summed("gaps", "Gaps of any kind since each trace began");
static DEADLINE: Definition = Definition {
    name: "memory_limit_seconds",
    help: "Until the first process reaches a limit, at the latest",
    combine: f64::min,
};
static OVERHEAD: Definition = Definition {
    name: "overhead_ratio",
    help: "The share of a core that the probes cost the dearest process, over 10 s",
    combine: f64::max,
};
static BUDGET: Definition = Definition {
    name: "budget_ratio",
    help: "The share of a core that they may cost",
    combine: f64::max,
};
static FOLLOWED: Definition = Definition {
    name: "followed_ratio",
    help: "Of the latest requests, those that were followed throughout, in the process with the fewest",
    combine: f64::min,
};
static USERS: Definition = Definition {
    name: "users",
    help: "Users who were told apart, in the process with the most",
    combine: f64::max,
};

/// One trace's value for one series.
pub struct Reading {
    definition: &'static Definition,
    labels: Labels,
    value: f64,
}

pub fn labels_of(finding: &Finding) -> Labels {
    vec![("rule", finding.rule.id.into()), ("severity", variant(finding.severity))]
}

pub fn read(analysis: &Analysis, skill: &dyn Fn(u32) -> Labels) -> Vec<Reading> {
    let model = analysis.model;
    let mut readings = Vec::new();
    let mut add = |definition, process, labels: Labels, value: Option<f64>| {
        if let Some(value) = value {
            readings.push(Reading { definition, labels: [skill(process), labels].concat(), value });
        }
    };
    let is_alive = |process: &u32| model.memory_of(*process).death.is_none();
    for process in model.processes().filter(is_alive) {
        let memory = model.memory_of(process);
        let cost = model.other(process).map_or(&model.cost, |other| &other.cost);
        add(&PROCESSES, process, Vec::new(), Some(1.0));
        add(&OVERHEAD, process, Vec::new(), cost.recent_share());
        for (part, breakdown) in
            Part::ALL.into_iter().filter_map(|part| Some((part, memory.breakdown()?)))
        {
            add(
                &MEMORY,
                process,
                vec![("part", variant(part))],
                part.bytes(breakdown).map(|bytes| bytes as f64),
            );
        }
        if let Some(deadline) = memory.outlook().deadline {
            add(
                &DEADLINE,
                process,
                vec![("limit", variant(deadline.limit))],
                Some(deadline.latest_seconds),
            );
        }
    }
    let ended = model.requests.rows().filter(|row| row.reply.is_some());
    let all = ended.clone().count();
    let followed = ended.filter(|row| model.is_followed(row)).count();
    add(&FOLLOWED, 0, Vec::new(), (all > 0).then(|| followed as f64 / all as f64));
    add(&BUDGET, 0, Vec::new(), model.header.budget);
    let is_lasting = |gap: &&Gap| model.coverage.notes.iter().any(|note| note.0 == gap.code);
    let lasting = analysis.gaps.iter().filter(is_lasting).filter_map(Gap::hazard);
    add(&BLIND_SPOTS, 0, Vec::new(), Some(lasting.count() as f64));
    // A monitor keeps few requests on purpose, which is no gap in what it sees.
    for gap in analysis.gaps.iter().filter(|gap| gap.code != GapCode::DroppedHistory) {
        let labels = vec![
            ("code", gap.code.name().into()),
            ("hides_leaks", gap.code.hides_leaks().to_string()),
        ];
        add(&GAPS, 0, labels, Some(1.0));
    }
    add(&USERS, 0, Vec::new(), Some(skillspy_analysis::gaps::callers(&analysis.users) as f64));
    for finding in &analysis.findings {
        add(
            &FINDINGS,
            finding.processes.first().copied().unwrap_or(0),
            labels_of(finding),
            Some(1.0),
        );
    }
    let users: FxHashSet<&str> = analysis.users.iter().map(|user| &*user.user).collect();
    let rows = model
        .state
        .rows()
        .into_iter()
        .filter(|row| row.kind != Kind::Value && is_alive(&row.process));
    for row in rows
        .filter(|row| row.place.origin == Origin::App || row.growth() > 0)
        .take(STATES_PER_TRACE)
    {
        // A field may be named after a user, as in `quotas.alice`.
        let without_user = |step: &'_ str| match step.split_at(step.find('[').unwrap_or(step.len()))
        {
            (name, rest) if users.contains(name) => format!("*{rest}"),
            _ => step.to_owned(),
        };
        let path = row.place.path.split('.').map(without_user).collect::<Vec<_>>().join(".");
        let labels = vec![
            ("path", plain(&path).into()),
            ("file", plain(short_file(&row.place.file)).into()),
        ];
        add(&ENTRIES, row.process, labels.clone(), Some(row.size_last() as f64));
        add(&BYTES, row.process, labels, row.bytes.map(|bytes| bytes as f64));
    }
    readings
}

pub fn register<'a>(registry: &mut Registry, readings: impl Iterator<Item = &'a Reading>) {
    let mut gauges: BTreeMap<(&str, &str), BTreeMap<&Labels, f64>> = BTreeMap::new();
    for Reading { definition, labels, value } in readings {
        let series = gauges.entry((definition.name, definition.help)).or_default();
        series
            .entry(labels)
            .and_modify(|known| *known = (definition.combine)(*known, *value))
            .or_insert(*value);
    }
    for ((name, help), series) in gauges {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in series.into_iter().take(MAX_SERIES_PER_GAUGE) {
            family.get_or_create(labels).set(value);
        }
        registry.register(name, help, family);
    }
}
