//! One POST to a collector, and what OTLP says that its answer means.

use super::settings::Settings;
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

const RETRYABLE: [u16; 4] = [429, 502, 503, 504];
const MAX_ANSWER_BYTES: u64 = 64 << 10;
const MAX_PEM_BYTES: u64 = 4 << 20;

pub enum Answer {
    /// With its body, which may say that some were rejected.
    Taken(Vec<u8>),
    /// Why, and after how long if the collector says so.
    Later(String, Option<Duration>),
    Refused(String),
}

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
    let [authorities, own, key] = &settings.certificates;
    let roots = match authorities {
        Some(path) => certificates(path)?,
        None if settings.url.scheme_str() == Some("http") => Vec::new(),
        None => rustls_native_certs::load_native_certs()
            .certs
            .iter()
            .map(|found| Certificate::from_der(found).to_owned())
            .collect(),
    };
    let identity = own.as_ref().zip(key.as_ref()).map(|(own, key)| {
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

    pub fn encode(&self, message: Vec<u8>) -> Vec<u8> {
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
                return Answer::Later("the collector is too slow to answer".into(), None);
            }
            Err(ureq::Error::Io(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                return Answer::Refused("TLS with the collector fails. Check its certificate, or set OTEL_EXPORTER_OTLP_CERTIFICATE".into());
            }
            Err(ureq::Error::Io(error)) => {
                return Answer::Later(
                    format!("the collector cannot be reached ({})", error.kind()),
                    None,
                );
            }
            Err(ureq::Error::Protocol(_)) => {
                return Answer::Refused(
                    "the collector does not speak HTTP/1. Use its OTLP/HTTP port, usually 4318"
                        .into(),
                );
            }
            Err(_) => return Answer::Later("the collector cannot be reached".into(), None),
        };
        let status = response.status().as_u16();
        let (cause, mut answer) =
            (format!("the collector answers with status {status}"), Vec::new());
        let _ = response.body_mut().as_reader().take(MAX_ANSWER_BYTES).read_to_end(&mut answer);
        match status {
            200..300 => Answer::Taken(answer),
            _ if RETRYABLE.contains(&status) => Answer::Later(
                cause,
                response
                    .headers()
                    .get("retry-after")
                    .and_then(|value| retry_after(value.to_str().ok()?)),
            ),
            _ => Answer::Refused(cause),
        }
    }
}
