//! `--otlp`, and the `OTEL_*` variables as OpenTelemetry's specification defines them.

use super::variables::{Variables, pairs, variable};
use anyhow::{Context, Result};
use std::time::Duration;
use ureq::http::{HeaderName, HeaderValue, Uri};

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const MAX_QUEUED: u64 = 1 << 18;
const HOUR_MS: u64 = 3_600_000;
const PAIRS: &str = "a list of key=value, separated by commas and percent-encoded";

#[derive(Clone, Copy)]
pub enum OtlpMode<'a> {
    None,
    /// Only if a variable names a collector.
    IfNamed,
    /// With no URL, wherever the variables say.
    To(Option<&'a str>),
}

/// How a signal's variables are spelt, and its default delay.
pub struct SignalEnvNames {
    pub name: &'static str,
    pub batching: &'static str,
    pub delay_ms: u64,
}

pub struct Settings {
    pub url: Uri,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub timeout: Duration,
    pub is_gzipped: bool,
    /// Files: the authorities to trust, and this client's certificate and key.
    pub certificates: [Option<String>; 3],
    pub delay: Duration,
    pub max_queued: usize,
    pub max_batch: usize,
}

#[derive(Clone, Copy)]
pub struct Sampler {
    pub follows_parent: bool,
    pub share: f64,
}

fn parse_url(text: &str) -> Option<Uri> {
    let url: Uri = text.trim().parse().ok()?;
    let has_scheme = url.scheme_str().is_some_and(|scheme| {
        ["http", "https"].iter().any(|known| known.eq_ignore_ascii_case(scheme))
    });
    let host = url.host().filter(|host| has_scheme && !host.is_empty())?;
    let has_bad_port = url.authority().is_some_and(|authority| !authority.as_str().ends_with(host))
        && url.port_u16().is_none();
    (!has_bad_port).then_some(url)
}

/// A signal's own URL below a collector's.
fn below(base: &str, signal: &SignalEnvNames) -> Option<Uri> {
    let base = parse_url(base).map(|_| base.trim())?;
    let (path, query) = base.split_at(base.find('?').unwrap_or(base.len()));
    let path =
        path.trim_end_matches('/').trim_end_matches("/v1/traces").trim_end_matches("/v1/logs");
    parse_url(&format!("{path}/v1/{}{query}", signal.name))
}

fn headers(list: &str) -> Option<Vec<(HeaderName, HeaderValue)>> {
    pairs(list)?.into_iter().map(|(key, value)| key.parse().ok().zip(value.parse().ok())).collect()
}

/// Whether a list of exporters has OTLP. `None` if it has none that the specification knows.
fn has_otlp(list: &str) -> Option<bool> {
    let has = |name: &str| list.split(',').any(|item| item.trim().eq_ignore_ascii_case(name));
    ["otlp", "none", "console", "logging", "zipkin"].into_iter().any(has).then(|| has("otlp"))
}

/// With no credentials and no query.
pub fn shown(url: &Uri) -> String {
    let port = url.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", url.scheme_str().unwrap_or_default(), url.host().unwrap_or_default())
}

impl Settings {
    /// `None` if this signal is not to be sent.
    pub fn of(
        mode: OtlpMode,
        signal: &SignalEnvNames,
        variables: &mut Variables,
    ) -> Result<Option<Self>> {
        let upper = signal.name.to_uppercase();
        let names = |suffix: &str| {
            [format!("OTEL_EXPORTER_OTLP_{upper}_{suffix}"), format!("OTEL_EXPORTER_OTLP_{suffix}")]
        };
        let ([own, common], expected) =
            (names("ENDPOINT"), format!("a collector's URL, such as {DEFAULT_ENDPOINT}"));
        let mut named = || {
            let whole = variables.read(std::slice::from_ref(&own), &expected, parse_url);
            whole.or_else(|| {
                variables.read(std::slice::from_ref(&common), &expected, |base| below(base, signal))
            })
        };
        let url = match mode {
            OtlpMode::None => None,
            OtlpMode::IfNamed => named(),
            OtlpMode::To(None) => named().or_else(|| below(DEFAULT_ENDPOINT, signal)),
            OtlpMode::To(Some(base)) => Some(below(base, signal).with_context(|| {
                format!("--otlp is not the URL of a collector. Give one such as {DEFAULT_ENDPOINT}")
            })?),
        };
        let Some(url) = url else { return Ok(None) };
        let is_disabled =
            variables.choice(&["OTEL_SDK_DISABLED".into()], &[("true", true), ("false", false)]);
        let is_listed =
            variables.read(&[format!("OTEL_{upper}_EXPORTER")], "otlp or none", has_otlp);
        if is_disabled == Some(true) || is_listed == Some(false) {
            return Ok(None);
        }
        if !matches!(mode, OtlpMode::To(Some(_))) {
            // Collectors take both of OTLP/HTTP's encodings on one port, and gRPC on another.
            let expected = "OTLP/HTTP, which alone skillspy speaks. Give it the collector's HTTP address, usually on port 4318";
            let is_http =
                |protocol: &str| protocol.to_lowercase().starts_with("http/").then_some(());
            variables.read(&names("PROTOCOL"), expected, is_http);
        }
        let mut batching =
            |suffix: &str| variables.number(&[format!("OTEL_{}_{suffix}", signal.batching)]);
        let max_queued = batching("MAX_QUEUE_SIZE").unwrap_or(2048).clamp(1, MAX_QUEUED);
        let max_batch = batching("MAX_EXPORT_BATCH_SIZE").unwrap_or(512).clamp(1, max_queued);
        let delay_ms = batching("SCHEDULE_DELAY").unwrap_or(signal.delay_ms).clamp(10, HOUR_MS);
        // 0 means no limit, which here is an hour.
        let timeout_ms =
            variables.number(&names("TIMEOUT")).unwrap_or(10_000).wrapping_sub(1).min(HOUR_MS) + 1;
        Ok(Some(Self {
            url,
            headers: variables.read(&names("HEADERS"), PAIRS, headers).unwrap_or_default(),
            timeout: Duration::from_millis(timeout_ms),
            is_gzipped: variables.choice(&names("COMPRESSION"), &[("gzip", true), ("none", false)])
                == Some(true),
            certificates: ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"]
                .map(|suffix| names(suffix).iter().find_map(|name| variable(name))),
            delay: Duration::from_millis(delay_ms),
            max_queued: max_queued as usize,
            max_batch: max_batch as usize,
        }))
    }
}

impl Sampler {
    pub fn of(variables: &mut Variables) -> Self {
        // Each has whether it follows a parent, and its share unless the argument gives that.
        let samplers = [
            ("always_on", (false, Some(1.0))),
            ("always_off", (false, Some(0.0))),
            ("traceidratio", (false, None)),
            ("parentbased_always_on", (true, Some(1.0))),
            ("parentbased_always_off", (true, Some(0.0))),
            ("parentbased_traceidratio", (true, None)),
        ];
        let (follows_parent, share) = variables
            .choice(&["OTEL_TRACES_SAMPLER".into()], &samplers)
            .unwrap_or((true, Some(1.0)));
        let parse = |text: &str| text.parse().ok().filter(|share| (0.0..=1.0).contains(share));
        let given =
            || variables.read(&["OTEL_TRACES_SAMPLER_ARG".into()], "a number from 0 to 1", parse);
        Self { follows_parent, share: share.or_else(given).unwrap_or(1.0) }
    }
}

/// What the variables say of every resource.
pub fn resource_attributes(variables: &mut Variables) -> Vec<(String, String)> {
    let listed = variables.read(&["OTEL_RESOURCE_ATTRIBUTES".into()], PAIRS, pairs);
    let name = variable("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name));
    listed.into_iter().flatten().chain(name).collect()
}
