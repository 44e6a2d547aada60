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

use anyhow::Result;
use attributes::text;
use client::Client;
use opentelemetry_proto::tonic::{logs::v1::LogRecord, resource::v1::Resource, trace::v1::Span};
use queue::{Queue, Signal};
use settings::{Sampler, Settings};
use skillspy_event::{Delivery, TargetInfo};
use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

/// It delays the exit.
const CLOSING_LIMIT: Duration = Duration::from_millis(1200);

pub struct Otlp {
    spans: Option<Arc<Queue<Span>>>,
    logs: Option<Arc<Queue<LogRecord>>>,
    sampler: Sampler,
    /// What the variables say of every resource.
    attributes: Vec<(String, String)>,
}

fn queue<T: Signal>(
    mode: OtlpMode,
    variables: &mut Variables,
    announcements: &mut Vec<String>,
) -> Result<Option<Arc<Queue<T>>>> {
    let Some(settings) = Settings::of(mode, &T::SPELLING, variables)? else {
        announcements.extend(
            matches!(mode, OtlpMode::To(_))
                .then(|| format!("an OTEL variable turns {} off", T::SPELLING.name)),
        );
        return Ok(None);
    };
    announcements.push(format!(
        "sending {} to {}",
        T::SPELLING.name,
        settings::shown(&settings.url)
    ));
    Queue::start(Client::new(settings)?).map(Some)
}

impl Otlp {
    pub fn start(
        mode: OtlpMode,
        variables: &mut Variables,
        announcements: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let (spans, logs) =
            (queue(mode, variables, announcements)?, queue(mode, variables, announcements)?);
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

    /// With the name of each signal.
    pub fn deliveries(&self) -> impl Iterator<Item = (&'static str, Delivery)> {
        let spans = self.spans.as_ref().map(|queue| (Span::SPELLING.name, queue.delivery()));
        spans
            .into_iter()
            .chain(self.logs.as_ref().map(|queue| (LogRecord::SPELLING.name, queue.delivery())))
    }

    pub fn delivery(&self) -> Delivery {
        self.deliveries().fold(Delivery::default(), |sum, (_, one)| Delivery {
            sent: sum.sent + one.sent,
            dropped: sum.dropped + one.dropped,
            problem: sum.problem.or(one.problem),
        })
    }

    pub fn finish(&self) {
        let deadline = Instant::now() + CLOSING_LIMIT;
        self.spans.iter().for_each(|queue| queue.close());
        self.logs.iter().for_each(|queue| queue.close());
        self.spans.iter().for_each(|queue| queue.await_end(deadline));
        self.logs.iter().for_each(|queue| queue.await_end(deadline));
    }
}
