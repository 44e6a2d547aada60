//! `--otlp`, and the `OTEL_*` variables as OpenTelemetry's specification defines them.

use super::variables::{Variables, pairs};
use anyhow::{Context, Result};
use std::time::Duration;
use ureq::http::{HeaderName, HeaderValue, Uri};

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
/// These three defaults are the specification's.
const DEFAULT_QUEUE_SIZE: u64 = 2048;
const DEFAULT_BATCH_SIZE: u64 = 512;
const DEFAULT_TIMEOUT_MS: u64 = 10_000;
/// Whatever a variable says, a queue must not take the host's memory.
const MAX_QUEUED: u64 = 1 << 18;
/// A shorter delay would keep the runtime busy.
const MIN_DELAY_MS: u64 = 10;
/// An hour stands in for "no limit", and keeps deadlines from overflowing.
const HOUR_MS: u64 = 3_600_000;
const PAIRS: &str = "a list of key=value, separated by commas and percent-encoded";

/// Whether to export, and where to.
#[derive(Clone, Copy)]
pub enum OtlpMode<'a> {
    None,
    /// Export only if a variable names a collector.
    IfNamed,
    /// `--otlp` was given. With no URL, export to wherever the variables say.
    To(Option<&'a str>),
}

/// The parts of a signal's variable names, and its default delay.
pub struct SignalEnvNames {
    /// As in `OTEL_TRACES_EXPORTER`, and in the URL's path.
    pub name: &'static str,
    /// As in `OTEL_BSP_SCHEDULE_DELAY`.
    pub batching: &'static str,
    pub delay_ms: u64,
}

/// How one signal is exported.
pub struct Settings {
    pub url: Uri,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub timeout: Duration,
    pub is_gzipped: bool,
    pub tls: TlsFiles,
    pub delay: Duration,
    pub max_queued: usize,
    pub max_batch: usize,
}

/// The paths of PEM files.
pub struct TlsFiles {
    /// These replace the system's authorities.
    pub authorities: Option<String>,
    pub client_certificate: Option<String>,
    pub client_key: Option<String>,
}

/// Which requests become spans.
#[derive(Clone, Copy)]
pub struct Sampler {
    /// A request that comes with a `traceparent` is sampled if its parent is.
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

/// Appends the signal's path to a collector's URL, in place of any signal's path that it has.
fn signal_url(base: &str, signal: &SignalEnvNames) -> Option<Uri> {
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

/// Leaves out the credentials, the path and the query, which may hold keys.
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
        let [own, common] = names("ENDPOINT");
        let expected = format!("a collector's URL, such as {DEFAULT_ENDPOINT}");
        let mut named = || {
            let whole = variables.read(std::slice::from_ref(&own), &expected, parse_url);
            whole.or_else(|| {
                variables
                    .read(std::slice::from_ref(&common), &expected, |base| signal_url(base, signal))
            })
        };
        let url = match mode {
            OtlpMode::None => None,
            OtlpMode::IfNamed => named(),
            OtlpMode::To(None) => named().or_else(|| signal_url(DEFAULT_ENDPOINT, signal)),
            OtlpMode::To(Some(base)) => Some(signal_url(base, signal).with_context(|| {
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
        let max_queued =
            batching("MAX_QUEUE_SIZE").unwrap_or(DEFAULT_QUEUE_SIZE).clamp(1, MAX_QUEUED);
        let max_batch =
            batching("MAX_EXPORT_BATCH_SIZE").unwrap_or(DEFAULT_BATCH_SIZE).clamp(1, max_queued);
        let delay_ms =
            batching("SCHEDULE_DELAY").unwrap_or(signal.delay_ms).clamp(MIN_DELAY_MS, HOUR_MS);
        let timeout_ms = match variables.number(&names("TIMEOUT")).unwrap_or(DEFAULT_TIMEOUT_MS) {
            // The specification takes 0 for no limit.
            0 => HOUR_MS,
            limit => limit.min(HOUR_MS),
        };
        let path = |suffix: &str| {
            names(suffix).iter().find_map(|name| variables.get(name)).map(String::from)
        };
        let tls = TlsFiles {
            authorities: path("CERTIFICATE"),
            client_certificate: path("CLIENT_CERTIFICATE"),
            client_key: path("CLIENT_KEY"),
        };
        Ok(Some(Self {
            url,
            headers: variables.read(&names("HEADERS"), PAIRS, headers).unwrap_or_default(),
            timeout: Duration::from_millis(timeout_ms),
            is_gzipped: variables.choice(&names("COMPRESSION"), &[("gzip", true), ("none", false)])
                == Some(true),
            tls,
            delay: Duration::from_millis(delay_ms),
            max_queued: max_queued as usize,
            max_batch: max_batch as usize,
        }))
    }
}

impl Sampler {
    pub fn of(variables: &mut Variables) -> Self {
        // Each says whether it follows a parent, and gives its share. `None` takes it from the argument.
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

/// The attributes for every resource. Of two with the same key, the later one counts.
pub fn resource_attributes(variables: &mut Variables) -> Vec<(String, String)> {
    let listed = variables.read(&["OTEL_RESOURCE_ATTRIBUTES".into()], PAIRS, pairs);
    let name = variables.get("OTEL_SERVICE_NAME").map(|name| ("service.name".into(), name.into()));
    listed.into_iter().flatten().chain(name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRACES: SignalEnvNames =
        SignalEnvNames { name: "traces", batching: "BSP", delay_ms: 5000 };

    /// Takes names without their `OTEL_`.
    fn variables(values: &[(&str, &str)]) -> Variables {
        Variables::new(values.iter().map(|(name, value)| (format!("OTEL_{name}"), (*value).into())))
    }

    fn settings(values: &[(&str, &str)]) -> Settings {
        Settings::of(OtlpMode::To(None), &TRACES, &mut variables(values)).unwrap().unwrap()
    }

    fn url(mode: OtlpMode, values: &[(&str, &str)]) -> Option<String> {
        Some(Settings::of(mode, &TRACES, &mut variables(values)).unwrap()?.url.to_string())
    }

    #[test]
    fn the_flag_comes_before_the_signals_endpoint_and_that_before_the_common_one() {
        let values = [
            ("EXPORTER_OTLP_ENDPOINT", "http://common/base/"),
            ("EXPORTER_OTLP_TRACES_ENDPOINT", "http://own/as-is"),
        ];
        let flag = OtlpMode::To(Some("https://flag/v1/logs?key=1"));
        assert_eq!(url(flag, &values).unwrap(), "https://flag/v1/traces?key=1");
        assert_eq!(url(OtlpMode::IfNamed, &values).unwrap(), "http://own/as-is");
        assert_eq!(url(OtlpMode::IfNamed, &values[..1]).unwrap(), "http://common/base/v1/traces");
        assert_eq!(url(OtlpMode::To(None), &[]).unwrap(), "http://localhost:4318/v1/traces");
    }

    #[test]
    fn nothing_is_sent_unasked() {
        assert_eq!(url(OtlpMode::None, &[("EXPORTER_OTLP_ENDPOINT", "http://common")]), None);
        assert_eq!(url(OtlpMode::IfNamed, &[("EXPORTER_OTLP_ENDPOINT", " ")]), None);
    }

    #[test]
    fn a_variable_can_turn_the_export_off() {
        let mode = OtlpMode::To(None);
        assert_eq!(url(mode, &[("SDK_DISABLED", "TRUE")]), None);
        assert_eq!(url(mode, &[("TRACES_EXPORTER", "none")]), None);
        assert!(url(mode, &[("TRACES_EXPORTER", "console, otlp")]).is_some());
    }

    #[test]
    fn a_bad_value_gives_way_to_the_next_and_is_not_repeated() {
        let mut variables = variables(&[
            ("EXPORTER_OTLP_TRACES_HEADERS", "secret"),
            ("EXPORTER_OTLP_HEADERS", "x-key = a%20b,"),
        ]);
        let settings = Settings::of(OtlpMode::To(None), &TRACES, &mut variables).unwrap().unwrap();
        assert_eq!(settings.headers, [("x-key".parse().unwrap(), "a b".parse().unwrap())]);
        assert_eq!(
            Vec::from_iter(variables.warnings),
            [format!("OTEL_EXPORTER_OTLP_TRACES_HEADERS is ignored, since it is not {PAIRS}")]
        );
    }

    #[test]
    fn sizes_and_times_are_kept_within_their_limits() {
        let small = settings(&[("BSP_MAX_QUEUE_SIZE", "16"), ("BSP_SCHEDULE_DELAY", "0")]);
        assert_eq!([small.max_queued, small.max_batch], [16, 16]);
        assert_eq!(small.delay, Duration::from_millis(MIN_DELAY_MS));
        let large =
            settings(&[("BSP_MAX_QUEUE_SIZE", "999999999"), ("EXPORTER_OTLP_TIMEOUT", "0")]);
        assert_eq!(large.max_queued as u64, MAX_QUEUED);
        assert_eq!(large.timeout, Duration::from_millis(HOUR_MS));
    }

    #[test]
    fn only_a_ratio_sampler_takes_the_argument() {
        for (name, argument, expected) in [
            ("", "0.25", (true, 1.0)),
            ("always_off", "0.25", (false, 0.0)),
            ("parentbased_traceidratio", "0.25", (true, 0.25)),
            ("traceidratio", "2", (false, 1.0)),
        ] {
            let values = [("TRACES_SAMPLER", name), ("TRACES_SAMPLER_ARG", argument)];
            let sampler = Sampler::of(&mut variables(&values));
            assert_eq!((sampler.follows_parent, sampler.share), expected, "{name}");
        }
    }

    #[test]
    fn a_url_is_shown_without_its_secrets() {
        let url = parse_url("https://user:secret@collector:4318/secret?key=secret").unwrap();
        assert_eq!(shown(&url), "https://collector:4318");
    }
}
