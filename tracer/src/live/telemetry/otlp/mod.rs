//! OTLP/HTTP with protobuf.

mod attributes;
mod client;
mod logs;
mod queue;
mod settings;
mod spans;
mod variables;

pub use settings::OtlpMode;
pub use spans::Spans;
pub use variables::Variables;

use crate::runtime;
use anyhow::Result;
use attributes::text;
use client::Client;
use opentelemetry_proto::tonic::{logs::v1::LogRecord, resource::v1::Resource, trace::v1::Span};
use queue::{Queue, Signal};
use settings::{Sampler, Settings};
use skillspy_event::{Delivery, TargetInfo};
use std::{collections::BTreeMap, sync::Arc, time::Duration};
use tokio::time::Instant;

/// The last batches get only this long, since the wait delays the exit.
const CLOSING_LIMIT: Duration = Duration::from_millis(1200);

/// The exporter, which all traces of one tracer share.
pub struct Otlp {
    spans: Option<Arc<Queue<Span>>>,
    logs: Option<Arc<Queue<LogRecord>>>,
    sampler: Sampler,
    /// The attributes that the `OTEL_*` variables give every resource.
    attributes: Vec<(String, String)>,
}

fn start_queue<T: Signal>(
    mode: OtlpMode,
    variables: &mut Variables,
    announcements: &mut Vec<String>,
) -> Result<Option<Arc<Queue<T>>>> {
    let Some(settings) = Settings::of(mode, &T::ENV_NAMES, variables)? else {
        announcements.extend(
            matches!(mode, OtlpMode::To(_))
                .then(|| format!("an OTEL variable turns {} off", T::ENV_NAMES.name)),
        );
        return Ok(None);
    };
    announcements.push(format!(
        "sending {} to {}",
        T::ENV_NAMES.name,
        settings::shown(&settings.url)
    ));
    Queue::start(Client::new(settings)?).map(Some)
}

impl Otlp {
    /// Returns `None` if neither signal is to be sent.
    pub fn start(
        mode: OtlpMode,
        variables: &mut Variables,
        announcements: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let spans = start_queue(mode, variables, announcements)?;
        let logs = start_queue(mode, variables, announcements)?;
        if spans.is_none() && logs.is_none() {
            return Ok(None);
        }
        let attributes = settings::resource_attributes(variables);
        Ok(Some(Self { spans, logs, sampler: Sampler::of(variables), attributes }))
    }

    pub fn resource(&self, target: &TargetInfo) -> Arc<Resource> {
        let own = [
            ("service.name", Some(target.name.as_deref().unwrap_or("unknown_service:node"))),
            ("host.name", target.host.as_deref()),
            ("process.runtime.name", Some("nodejs")),
            ("process.runtime.version", Some(target.node.as_str())),
            ("telemetry.distro.name", Some("skillspy")),
            ("telemetry.distro.version", Some(env!("CARGO_PKG_VERSION"))),
        ];
        let given = self.attributes.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let all: BTreeMap<&str, &str> =
            own.into_iter().filter_map(|(key, value)| Some((key, value?))).chain(given).collect();
        let all = all
            .into_iter()
            .map(|(key, value)| text(key, value))
            .chain([attributes::number("process.pid", target.pid.into())]);
        Arc::new(Resource { attributes: all.collect(), ..Resource::default() })
    }

    /// The counts of each signal, with its name.
    pub fn deliveries(&self) -> impl Iterator<Item = (&'static str, Delivery)> {
        let spans = self.spans.as_ref().map(|queue| (Span::ENV_NAMES.name, queue.delivery()));
        spans
            .into_iter()
            .chain(self.logs.as_ref().map(|queue| (LogRecord::ENV_NAMES.name, queue.delivery())))
    }

    pub fn delivery(&self) -> Delivery {
        self.deliveries().fold(Delivery::default(), |sum, (_, one)| Delivery {
            sent: sum.sent + one.sent,
            dropped: sum.dropped + one.dropped,
            problem: sum.problem.or(one.problem),
        })
    }

    /// Blocks until the queues are empty, or for `CLOSING_LIMIT`. What is left counts as dropped.
    pub fn finish(&self) {
        let deadline = Instant::now() + CLOSING_LIMIT;
        // The runtime is running, since the queues are on it.
        let Ok(runtime) = runtime::handle() else { return };
        runtime.block_on(async {
            tokio::join!(close(&self.spans, deadline), close(&self.logs, deadline));
        });
    }
}

async fn close<T: Signal>(queue: &Option<Arc<Queue<T>>>, deadline: Instant) {
    if let Some(queue) = queue {
        queue.close(deadline).await;
    }
}
