//! `--otlp`, and the `OTEL_*` variables as OpenTelemetry's specification defines them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use std::{env, time::Duration};
use ureq::http::{HeaderName, HeaderValue, Uri};

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const MAX_QUEUED: u64 = 1 << 18;

#[derive(Clone, Copy)]
pub enum Wish<'a> {
    None,
    /// Only if a variable names a collector.
    IfNamed,
    /// With no URL, wherever the variables say.
    To(Option<&'a str>),
}

/// How a signal's variables are spelt, and its default delay.
pub struct Spelling {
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

/// An empty one counts as not set.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn number(name: &str, default: u64) -> Result<u64> {
    variable(name).map_or(Ok(default), |value| {
        value.parse().map_err(|_| {
            anyhow!("{name} is not a whole number. Set it to one such as {default}, or unset it")
        })
    })
}

/// `key=value,key=value`, percent-encoded. No message repeats them, since headers hold keys.
pub fn pairs(name: &str) -> Result<Vec<(String, String)>> {
    let decode = |part: &str| percent_decode_str(part.trim()).decode_utf8_lossy().into_owned();
    let list = variable(name).unwrap_or_default();
    let pairs = list
        .split(',')
        .filter(|pair| !pair.trim().is_empty())
        .map(|pair| pair.split_once('=').map(|(key, value)| (decode(key), decode(value))));
    pairs
        .collect::<Option<_>>()
        .with_context(|| format!("{name} is not a list of key=value. Separate them with commas"))
}

fn parse_url(text: &str, source: &str) -> Result<Uri> {
    let advice =
        || format!("{source} is not the URL of a collector. Give one such as {DEFAULT_ENDPOINT}");
    let url: Uri = text.parse().ok().with_context(advice)?;
    let has_scheme = url.scheme_str().is_some_and(|scheme| {
        ["http", "https"].iter().any(|known| known.eq_ignore_ascii_case(scheme))
    });
    let host = url.host().filter(|host| has_scheme && !host.is_empty()).with_context(advice)?;
    let has_bad_port = url.authority().is_some_and(|authority| !authority.as_str().ends_with(host))
        && url.port_u16().is_none();
    ensure!(!has_bad_port, advice());
    Ok(url)
}

/// With no credentials and no query.
pub fn shown(url: &Uri) -> String {
    let port = url.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
    format!("{}://{}{port}", url.scheme_str().unwrap_or_default(), url.host().unwrap_or_default())
}

impl Settings {
    /// `None` if this signal is not to be sent.
    pub fn of(wish: Wish, signal: &Spelling) -> Result<Option<Self>> {
        let upper = signal.name.to_uppercase();
        let own = |suffix: &str| format!("OTEL_EXPORTER_OTLP_{upper}_{suffix}");
        let name = |suffix: &str| {
            Some(own(suffix))
                .filter(|own| variable(own).is_some())
                .unwrap_or(format!("OTEL_EXPORTER_OTLP_{suffix}"))
        };
        let lower = |name: &str| variable(name).map(|value| value.to_lowercase());
        let (given, named) =
            (if let Wish::To(url) = wish { url } else { None }, variable(&name("ENDPOINT")));
        let is_off = lower("OTEL_SDK_DISABLED").as_deref() == Some("true")
            || lower(&format!("OTEL_{upper}_EXPORTER")).is_some_and(|list| !list.contains("otlp"));
        if is_off || matches!((wish, &named), (Wish::None, _) | (Wish::IfNamed, None)) {
            return Ok(None);
        }
        let below = |base: &str| {
            let (path, query) =
                base.trim().split_at(base.trim().find('?').unwrap_or(base.trim().len()));
            let path = path
                .trim_end_matches('/')
                .trim_end_matches("/v1/traces")
                .trim_end_matches("/v1/logs");
            format!("{path}/v1/{}{query}", signal.name)
        };
        let url = match (given, variable(&own("ENDPOINT"))) {
            (Some(base), _) => {
                parse_url(base.trim(), "--otlp").and_then(|_| parse_url(&below(base), "--otlp"))?
            }
            (None, Some(whole)) => parse_url(&whole, &own("ENDPOINT"))?,
            (None, None) => {
                parse_url(&below(named.as_deref().unwrap_or(DEFAULT_ENDPOINT)), &name("ENDPOINT"))?
            }
        };
        // Collectors take both of OTLP/HTTP's encodings on one port, and gRPC on another.
        ensure!(
            given.is_some()
                || lower(&name("PROTOCOL")).is_none_or(|protocol| protocol.starts_with("http/")),
            "{} asks for a protocol other than OTLP/HTTP. Give --otlp the collector's HTTP address, usually on port 4318",
            name("PROTOCOL")
        );
        let headers = pairs(&name("HEADERS"))?
            .into_iter()
            .map(|(key, value)| key.parse().ok().zip(value.parse().ok()));
        let batching =
            |suffix: &str, default| number(&format!("OTEL_{}_{suffix}", signal.batching), default);
        let max_queued = batching("MAX_QUEUE_SIZE", 2048)?.clamp(1, MAX_QUEUED);
        Ok(Some(Self {
            url,
            headers: headers.collect::<Option<_>>().with_context(|| {
                format!("{} has a character that no header can. Percent-encode it", name("HEADERS"))
            })?,
            // 0 means no limit, which here is an hour.
            timeout: Duration::from_millis(
                number(&name("TIMEOUT"), 10_000)?.wrapping_sub(1).min(3_600_000) + 1,
            ),
            is_gzipped: match lower(&name("COMPRESSION")).as_deref() {
                Some("gzip") => true,
                Some("none") | None => false,
                Some(_) => {
                    bail!("{} is neither gzip nor none. Set it to one of them", name("COMPRESSION"))
                }
            },
            certificates: ["CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"]
                .map(|suffix| variable(&name(suffix))),
            delay: Duration::from_millis(
                batching("SCHEDULE_DELAY", signal.delay_ms)?.clamp(10, 3_600_000),
            ),
            max_queued: max_queued as usize,
            max_batch: batching("MAX_EXPORT_BATCH_SIZE", 512)?.clamp(1, max_queued) as usize,
        }))
    }
}

impl Sampler {
    pub fn from_environment() -> Result<Self> {
        let name = variable("OTEL_TRACES_SAMPLER")
            .unwrap_or("parentbased_always_on".into())
            .to_lowercase();
        let share = match name.trim_start_matches("parentbased_") {
            "always_on" => 1.0,
            "always_off" => 0.0,
            "traceidratio" => {
                let share = variable("OTEL_TRACES_SAMPLER_ARG")
                    .map_or(Some(1.0), |share| share.parse().ok());
                share
                    .filter(|share| (0.0..=1.0).contains(share))
                    .context("OTEL_TRACES_SAMPLER_ARG is not a share. Give a number from 0 to 1")?
            }
            _ => bail!(
                "OTEL_TRACES_SAMPLER is not one that skillspy has. Use always_on, always_off or traceidratio, with or without parentbased_"
            ),
        };
        Ok(Self { follows_parent: name.starts_with("parentbased_"), share })
    }
}
