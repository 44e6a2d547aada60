//! HTTP exchanges with the one origin. It uses no proxy, and bounds what it reads.

use crate::{
    Endpoint,
    client_view::{Exchange, Tap},
};
use anyhow::{Context, Result};
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::{BodyDataStream, Full};
use hyper::{
    HeaderMap, Method, Request, StatusCode,
    body::Incoming,
    header::{LOCATION, RETRY_AFTER},
};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

const MAX_REDIRECTS: usize = 3;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Why an exchange gave no answer. It holds nothing that the server has sent, which may be a secret.
#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    /// With the system's own words.
    Unreachable(String),
    Redirected,
    Status(StatusCode),
    TooManyRequests(Option<Duration>),
    /// It answered with something that is no JSON-RPC reply.
    NoReply,
    /// A JSON-RPC error.
    Rejected,
    TimedOut,
}

pub struct Http {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    tap: Option<Tap>,
}

pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Incoming,
    exchange: Option<Exchange>,
}

impl Http {
    /// `tap` gets a copy of all traffic.
    pub fn new(endpoint: &Endpoint, tap: Option<Tap>) -> Result<Self> {
        let mut roots = rustls::RootCertStore::empty();
        if endpoint.is_secure() {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
        #[allow(
            deprecated,
            reason = "rustls prefers aws-lc, a large C library that every install would compile"
        )]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions();
        let tls =
            tls.context("cannot set up TLS")?.with_root_certificates(roots).with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let connector =
            HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1();
        Ok(Self {
            client: Client::builder(TokioExecutor::new()).build(connector.wrap_connector(tcp)),
            tap,
        })
    }

    /// Follows redirects that keep the method and the origin.
    pub async fn send(
        &self,
        method: Method,
        endpoint: &Endpoint,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response, Failure> {
        let mut endpoint = endpoint.clone();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::new(Full::new(body.clone()));
            (*request.method_mut(), *request.uri_mut()) = (method.clone(), endpoint.0.clone());
            request.headers_mut().clone_from(&headers);
            let exchange = self.tap.as_ref().map(|tap| tap.request(&request, &body));
            let response = self.client.request(request).await.map_err(|error| {
                Failure::Unreachable(anyhow::Error::from(error).root_cause().to_string())
            })?;
            let (head, body) = response.into_parts();
            exchange.iter().for_each(|exchange| exchange.response(&head));
            if !head.status.is_redirection() {
                return Ok(Response { status: head.status, headers: head.headers, body, exchange });
            }
            let location = head.headers.get(LOCATION).and_then(|value| value.to_str().ok());
            endpoint = location
                .and_then(|location| endpoint.resolve(location))
                .ok_or(Failure::Redirected)?;
        }
        Err(Failure::Redirected)
    }
}

impl Response {
    pub fn text_of(&self, header: &str) -> Option<&str> {
        self.headers.get(header)?.to_str().ok()
    }

    /// `None` for a success.
    pub fn failure(&self) -> Option<Failure> {
        let retry_after = self.text_of(RETRY_AFTER.as_str()).and_then(|text| {
            let until_date =
                || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
            text.parse().ok().map(Duration::from_secs).or_else(until_date)
        });
        match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some(Failure::TooManyRequests(retry_after)),
            status => (!status.is_success()).then_some(Failure::Status(status)),
        }
    }

    /// The body as it comes. It fails once there is more than `limit`.
    pub fn chunks(self, limit: usize) -> impl Stream<Item = io::Result<Bytes>> + Send {
        let start = (BodyDataStream::new(self.body), self.exchange, limit);
        stream::try_unfold(start, |(mut body, exchange, room)| async move {
            let Some(chunk) = body.next().await.transpose().map_err(io::Error::other)? else {
                exchange.iter().for_each(Exchange::end);
                return Ok(None);
            };
            let room = room.checked_sub(chunk.len()).ok_or(io::ErrorKind::FileTooLarge)?;
            exchange.iter().for_each(|exchange| exchange.chunk(&chunk));
            Ok(Some((chunk, (body, exchange, room))))
        })
    }

    pub async fn bytes(self, limit: usize) -> io::Result<Vec<u8>> {
        self.chunks(limit).map_ok(Vec::from).try_concat().await
    }
}
