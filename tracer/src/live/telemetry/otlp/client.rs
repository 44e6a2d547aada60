//! One POST to a collector, and what OTLP says that its answer means.

use super::settings::{Settings, TlsFiles};
use anyhow::{Result, anyhow, ensure};
use flate2::{Compression, write::GzEncoder};
use std::{
    fs::File,
    io::{Read, Write},
    sync::Arc,
    time::{Duration, SystemTime},
};
use ureq::{
    Agent,
    tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem},
};

/// OTLP allows a retry after these statuses and no others.
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];
/// An answer holds only a count and a message.
const MAX_ANSWER_BYTES: u64 = 64 << 10;
/// A system's whole bundle of authorities is well below this.
const MAX_PEM_BYTES: u64 = 4 << 20;

/// The outcome of one POST.
pub enum Answer {
    /// Holds the response's body, which may say that some items were rejected.
    Accepted(Vec<u8>),
    /// The failure may pass. The collector may say when to try again.
    Retry { cause: String, after: Option<Duration> },
    /// A retry would fail for the same cause.
    Refused(String),
}

impl Answer {
    fn retry(cause: impl Into<String>) -> Self {
        Self::Retry { cause: cause.into(), after: None }
    }
}

/// A blocking HTTP client for one signal's URL.
pub struct Client {
    agent: Agent,
    pub settings: Settings,
}

fn read_pem(path: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_PEM_BYTES).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| {
        anyhow!("cannot read {path}: {error}. Check the OTEL_EXPORTER_OTLP variable that names it")
    })
}

fn certificates(path: &str) -> Result<Vec<Certificate<'static>>> {
    let bytes = read_pem(path)?;
    let found: Vec<_> = parse_pem(&bytes)
        .filter_map(
            |item| if let Ok(PemItem::Certificate(found)) = item { Some(found) } else { None },
        )
        .collect();
    ensure!(!found.is_empty(), "{path} has no certificate. Give a PEM file");
    Ok(found)
}

#[allow(
    deprecated,
    reason = "rustls prefers aws-lc, a large C library that every install would compile"
)]
fn tls(settings: &Settings) -> Result<TlsConfig> {
    let TlsFiles { authorities, client_certificate, client_key } = &settings.tls;
    let roots = match authorities {
        Some(path) => certificates(path)?,
        None if settings.url.scheme_str() == Some("http") => Vec::new(),
        None => rustls_native_certs::load_native_certs()
            .certs
            .iter()
            .map(|found| Certificate::from_der(found).to_owned())
            .collect(),
    };
    let identity = client_certificate.as_ref().zip(client_key.as_ref()).map(|(own, key)| {
        let parsed = PrivateKey::from_pem(&read_pem(key)?)
            .map_err(|_| anyhow!("{key} has no private key. Give a PEM file"))?;
        anyhow::Ok(ClientCert::new_with_certs(&certificates(own)?, parsed))
    });
    let builder = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    Ok(builder
        .root_certs(RootCerts::new_with_certs(&roots))
        .client_cert(identity.transpose()?)
        .build())
}

fn retry_after(value: &str) -> Option<Duration> {
    let until = || {
        Some(
            httpdate::parse_http_date(value)
                .ok()?
                .duration_since(SystemTime::now())
                .unwrap_or_default(),
        )
    };
    value.trim().parse().ok().map(Duration::from_secs).or_else(until)
}

impl Client {
    pub fn new(settings: Settings) -> Result<Self> {
        let is_local = settings
            .url
            .host()
            .is_some_and(|host| host == "localhost" || host == "[::1]" || host.starts_with("127."));
        // A redirect would take the headers, and their keys, elsewhere.
        let builder = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_global(Some(settings.timeout));
        let builder = builder
            .user_agent(concat!("skillspy/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls(&settings)?);
        Ok(Self {
            agent: if is_local { builder.proxy(None) } else { builder }.build().into(),
            settings,
        })
    }

    /// Compresses only if the settings ask for that.
    pub fn compress(&self, message: Vec<u8>) -> Vec<u8> {
        if !self.settings.is_gzipped {
            return message;
        }
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(&message).and_then(|()| encoder.finish()).unwrap_or_default()
    }

    pub fn post(&self, body: &[u8]) -> Answer {
        let mut request =
            self.agent.post(&self.settings.url).content_type("application/x-protobuf");
        if self.settings.is_gzipped {
            request = request.header("content-encoding", "gzip");
        }
        let request = self
            .settings
            .headers
            .iter()
            .fold(request, |request, (name, value)| request.header(name, value));
        let mut response = match request.send(body) {
            Ok(response) => response,
            Err(ureq::Error::Timeout(_)) => {
                return Answer::retry("the collector is too slow to answer");
            }
            Err(ureq::Error::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                return Answer::Refused("TLS with the collector fails. Check its certificate, or set OTEL_EXPORTER_OTLP_CERTIFICATE".into());
            }
            Err(ureq::Error::Io(error)) => {
                return Answer::retry(format!(
                    "the collector cannot be reached ({})",
                    error.kind()
                ));
            }
            Err(ureq::Error::Protocol(_)) => {
                return Answer::Refused(
                    "the collector does not speak HTTP/1. Use its OTLP/HTTP port, usually 4318"
                        .into(),
                );
            }
            Err(_) => return Answer::retry("the collector cannot be reached"),
        };
        let status = response.status().as_u16();
        let cause = format!("the collector answers with status {status}");
        let mut answer = Vec::new();
        let _ = response.body_mut().as_reader().take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
        match status {
            200..300 => Answer::Accepted(answer),
            _ if RETRYABLE.contains(&status) => {
                let header = response.headers().get("retry-after");
                let after = header.and_then(|value| retry_after(value.to_str().ok()?));
                Answer::Retry { cause, after }
            }
            _ => Answer::Refused(cause),
        }
    }
}

#[test]
fn retry_after_is_in_seconds_or_a_date() {
    assert_eq!(retry_after(" 2 "), Some(Duration::from_secs(2)));
    assert_eq!(retry_after("Sun, 06 Nov 1994 08:49:37 GMT"), Some(Duration::ZERO));
    assert_eq!(retry_after("soon"), None);
}
