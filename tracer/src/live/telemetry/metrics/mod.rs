//! `/metrics`. Labels name a skill and not a process, and each kind of label has a limit, so the
//! number of series does not grow with time or with traffic.

mod gauges;
mod meter;
mod server;

pub use meter::Meter;

use super::{lock, otlp::Otlp};
use anyhow::Result;
use gauges::Reading;
use prometheus_client::{
    encoding::text::encode,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};
use rustc_hash::FxHashSet;
use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::AtomicU64},
};

type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;

/// OpenTelemetry's advice for `mcp.server.operation.duration`.
const SECONDS: [f64; 14] =
    [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

/// The metrics of all traces of one tracer.
pub struct Metrics {
    requests: Counters,
    durations: Family<Labels, Histogram, fn() -> Histogram>,
    findings: Counters,
    lost: Counters,
    unread: Counters,
    dropped_evidence: Counters,
    oom_kills: Counters,
    /// Only the agent sets these two.
    pub untraced: Gauge,
    pub saved: Counter,
    /// The label values that are in use.
    skills: Mutex<FxHashSet<String>>,
    operations: Mutex<FxHashSet<Labels>>,
    /// The gauges of each running trace, by its meter's number.
    readings: Mutex<BTreeMap<u64, Vec<Reading>>>,
    next_meter: AtomicU64,
    otlp: Option<Arc<Otlp>>,
}

impl Metrics {
    pub fn serve(
        address: &str,
        otlp: Option<Arc<Otlp>>,
        announcements: &mut Vec<String>,
    ) -> Result<Arc<Self>> {
        let metrics = Arc::new(Self {
            requests: Counters::default(),
            durations: Family::new_with_constructor(|| Histogram::new(SECONDS)),
            findings: Counters::default(),
            lost: Counters::default(),
            unread: Counters::default(),
            dropped_evidence: Counters::default(),
            oom_kills: Counters::default(),
            untraced: Gauge::default(),
            saved: Counter::default(),
            skills: Mutex::default(),
            operations: Mutex::default(),
            readings: Mutex::default(),
            next_meter: AtomicU64::default(),
            otlp,
        });
        let own = metrics.clone();
        let bound = server::start(address, move || own.render())?;
        announcements.push(format!("serving metrics at http://{bound}/metrics"));
        Ok(metrics)
    }

    fn render(&self) -> String {
        let mut registry = Registry::default();
        registry.register(
            "mcp_server_operation_duration_seconds",
            "From a request's first byte to its reply",
            self.durations.clone(),
        );
        let own = registry.sub_registry_with_prefix("skillspy");
        let sent = Counters::default();
        let dropped = Counters::default();
        for (signal, delivery) in self.otlp.iter().flat_map(|otlp| otlp.deliveries()) {
            let labels = vec![("signal", signal.to_owned())];
            sent.get_or_create(&labels).inc_by(delivery.sent);
            dropped.get_or_create(&labels).inc_by(delivery.dropped);
        }
        for (name, help, counters) in [
            ("requests", "Requests that have ended", &self.requests),
            ("findings", "Findings that were new, or graver than before", &self.findings),
            ("lost_events", "Records that the kernel had no room for", &self.lost),
            ("unread_messages", "Messages that could not be read", &self.unread),
            (
                "dropped_evidence",
                "Values and facts that were dropped at a limit, and may have shown a leak",
                &self.dropped_evidence,
            ),
            ("oom_kills", "Exits at which the cgroup counted an OOM kill", &self.oom_kills),
            ("otlp_sent", "Spans and log records that the collector took", &sent),
            ("otlp_dropped", "Spans and log records that it did not", &dropped),
        ] {
            own.register(name, help, counters.clone());
        }
        own.register("recordings_saved", "Flight recordings that were saved", self.saved.clone());
        own.register(
            "untraced_processes",
            "Selected processes that cannot be traced",
            self.untraced.clone(),
        );
        gauges::register(own, lock(&self.readings).values().flatten());
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &registry);
        text
    }
}
