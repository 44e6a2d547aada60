//! A live trace as OpenTelemetry's spans and log records, and as Prometheus's metrics.
//!
//! Nothing here waits for a collector or a scraper on the trace's thread.

mod metrics;
mod monitor;
mod otlp;

pub use monitor::Monitor;
pub use otlp::OtlpMode;

use anyhow::Result;
use metrics::Metrics;
use otlp::{Otlp, Variables};
use skillspy_event::Delivery;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// The exporter and the metrics, which all traces of one tracer share.
#[derive(Default)]
pub struct Telemetry {
    otlp: Option<Arc<Otlp>>,
    pub metrics: Option<Arc<Metrics>>,
    /// Lines that tell the user where telemetry goes.
    pub announcements: Vec<String>,
    pub warnings: Vec<String>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Telemetry {
    pub fn start(mode: OtlpMode, metrics_address: Option<&str>) -> Result<Arc<Self>> {
        let mut announcements = Vec::new();
        let mut variables = Variables::from_environment();
        let otlp = Otlp::start(mode, &mut variables, &mut announcements)?.map(Arc::new);
        let metrics = metrics_address
            .map(|address| Metrics::serve(address, otlp.clone(), &mut announcements))
            .transpose()?;
        Ok(Arc::new(Self {
            otlp,
            metrics,
            announcements,
            warnings: variables.warnings.into_iter().collect(),
        }))
    }

    pub fn is_on(&self) -> bool {
        self.otlp.is_some() || self.metrics.is_some()
    }

    pub fn delivery(&self) -> Option<Delivery> {
        Some(self.otlp.as_ref()?.delivery())
    }

    /// Gives what is queued a moment to go out. The rest counts as dropped.
    pub fn finish(&self) -> Option<Delivery> {
        self.otlp.as_ref()?.finish();
        self.delivery()
    }
}
