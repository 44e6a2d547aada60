//! One user's MCP session.

use crate::{
    Endpoint, User,
    http::{Failure, Http},
    transport::{Link, LinkTransport, TAG},
};
use anyhow::anyhow;
use hyper::{HeaderMap, StatusCode, header::HeaderValue};
use rmcp::{
    RoleClient,
    model::{
        ClientCapabilities, ClientConfig, ClientRequest, CustomRequest, Implementation,
        ProtocolVersion, ServerResult,
    },
    service::{ClientLifecycleMode, RunningService, serve_client_with_lifecycle},
};
use serde_json::{Value, json};
use skillspy_event::check::{TENANT_HEADER, USER_HEADER};
use std::{sync::Arc, time::Duration};
use tokio::time::{sleep, timeout};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// A server may page without end.
const MAX_PAGES: usize = 50;
const MAX_LISTED: usize = 2000;
/// A request that is turned away with 429 is tried this often, and waits between these times.
pub const MAX_ATTEMPTS: u32 = 4;
const BACKOFFS: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(30)];

/// The ways to start a session.
#[derive(Clone, Copy, PartialEq)]
pub enum Revision {
    Streamable,
    WithoutHandshake,
    OldSse,
}

pub struct Connection {
    service: RunningService<RoleClient, ClientConfig>,
    link: Arc<Link>,
    pub revision: Revision,
}

/// How long to wait after a 429, at this attempt from 0.
pub fn backoff(retry_after: Option<Duration>, attempt: u32) -> Duration {
    retry_after.unwrap_or(BACKOFFS[0] * 2u32.pow(attempt)).clamp(BACKOFFS[0], BACKOFFS[1])
}

async fn patiently<T>(attempt: impl AsyncFn() -> Result<T, Failure>) -> Result<T, Failure> {
    for count in 0..MAX_ATTEMPTS - 1 {
        match attempt().await {
            Err(Failure::TooManyRequests(retry_after)) => sleep(backoff(retry_after, count)).await,
            result => return result,
        }
    }
    attempt().await
}

fn headers_of(user: &User) -> HeaderMap {
    let mut headers = user.headers.clone();
    for (name, value) in [(USER_HEADER, Some(&user.name)), (TENANT_HEADER, user.tenant.as_ref())] {
        if let Some(value) = value.and_then(|value| HeaderValue::from_bytes(value.as_bytes()).ok())
        {
            headers.insert(name, value);
        }
    }
    headers
}

/// The cause and the fix of a failure before any tool is called.
pub fn explain(failure: &Failure, endpoint: &Endpoint, user: &User) -> anyhow::Error {
    let (name, no_server) = (&user.name, "Check --url, which often ends in /mcp or /sse");
    match failure {
        Failure::Unreachable(cause) => {
            anyhow!("cannot reach {endpoint}: {cause}. Check --url, and that the server runs")
        }
        Failure::Redirected => anyhow!(
            "{endpoint} sends its clients to another origin, which is not followed. Give --url the address that serves MCP"
        ),
        Failure::Status(status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) => {
            anyhow!(
                "{endpoint} refused the login of {name} with HTTP {status}. Check that user's headers in the users file"
            )
        }
        Failure::TooManyRequests(_) => anyhow!(
            "{endpoint} keeps answering {name} with HTTP 429. Wait, or raise its rate limit for these users"
        ),
        Failure::Rejected => anyhow!(
            "{endpoint} refused {name} with a JSON-RPC error. Check that user's headers, and that --url is an MCP server"
        ),
        Failure::Status(status) => {
            anyhow!("{endpoint} is no MCP server: it answers with HTTP {status}. {no_server}")
        }
        Failure::NoReply => {
            anyhow!("{endpoint} is no MCP server: it does not answer in JSON-RPC. {no_server}")
        }
        Failure::TimedOut => anyhow!(
            "{endpoint} did not answer in {} s, so it may be no MCP server. {no_server}",
            HANDSHAKE_TIMEOUT.as_secs()
        ),
    }
}

impl Connection {
    /// Tries each revision, and fails as the first did, unless a later one gets further.
    pub async fn open(http: &Arc<Http>, endpoint: &Endpoint, user: &User) -> Result<Self, Failure> {
        let may_be_revision = |failure: &Failure| match failure {
            Failure::Status(status) => {
                status.is_client_error() && !matches!(status.as_u16(), 401 | 403)
            }
            other => matches!(other, Failure::Rejected | Failure::NoReply),
        };
        let mut first = None;
        let mut revisions = [Revision::Streamable, Revision::WithoutHandshake, Revision::OldSse];
        // A server of the older kind may not expect a POST at the address of its stream.
        if endpoint.0.path().trim_end_matches('/').ends_with("sse") {
            revisions.rotate_right(1);
        }
        for revision in revisions {
            match patiently(async || Self::open_as(revision, http, endpoint, user, None).await)
                .await
            {
                Err(failure) if may_be_revision(&failure) => _ = first.get_or_insert(failure),
                Err(Failure::TimedOut) if first.is_some() => break,
                result => return result,
            }
        }
        Err(first.unwrap_or(Failure::NoReply))
    }

    /// With `session`, that id is offered both before the handshake and in it.
    pub async fn open_as(
        revision: Revision,
        http: &Arc<Http>,
        endpoint: &Endpoint,
        user: &User,
        session: Option<&str>,
    ) -> Result<Self, Failure> {
        let offered = session.and_then(|id| id.parse().ok());
        let transport =
            LinkTransport::new(http.clone(), endpoint.clone(), headers_of(user), offered);
        let link = transport.link.clone();
        let handshake = async {
            if session.is_some() {
                let _ = link
                    .post(&json!({ "jsonrpc": "2.0", "id": 0, "method": "tools/list" }), None)
                    .await;
            }
            if revision == Revision::OldSse {
                link.open_old_stream().await?;
            }
            let mut client = ClientConfig::new(
                ClientCapabilities::default(),
                Implementation::new("skillspy", env!("CARGO_PKG_VERSION")),
            );
            client.protocol_version = ProtocolVersion::LATEST_WITH_INITIALIZE;
            let lifecycle = match revision {
                Revision::WithoutHandshake => ClientLifecycleMode::Discover {
                    preferred_versions: vec![ProtocolVersion::LATEST],
                },
                _ => ClientLifecycleMode::Initialize,
            };
            let service = serve_client_with_lifecycle(client, transport, lifecycle).await;
            service.map_err(|_| link.take_failure().unwrap_or(Failure::NoReply))
        };
        match timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or(Err(Failure::TimedOut)) {
            Ok(service) => {
                link.listen();
                Ok(Self { service, link, revision })
            }
            Err(failure) => {
                link.close().await;
                Err(failure)
            }
        }
    }

    /// `tag` is the JSON-RPC id and the `X-Request-Id` to send.
    pub async fn request(
        &self,
        method: &str,
        mut params: Value,
        tag: (u64, &str),
        limit: Duration,
    ) -> Result<Value, Failure> {
        params[TAG] = json!(tag);
        let request = ClientRequest::CustomRequest(CustomRequest::new(method, Some(params)));
        match timeout(limit, self.service.send_request(request)).await {
            Ok(Ok(ServerResult::CustomResult(result))) => Ok(result.0),
            Ok(_) => Err(self.link.take_failure().unwrap_or(Failure::NoReply)),
            Err(_) => Err(Failure::TimedOut),
        }
    }

    /// All pages of `tools`, `resources` or `prompts`.
    pub async fn list(&self, kind: &str, next_id: impl Fn() -> u64) -> Result<Vec<Value>, Failure> {
        let (method, mut params, mut all) = (format!("{kind}/list"), json!({}), Vec::new());
        for _ in 0..MAX_PAGES {
            let request = async || {
                self.request(&method, params.clone(), (next_id(), "check-list"), HANDSHAKE_TIMEOUT)
                    .await
            };
            let mut page = patiently(request).await?;
            if let Some(Value::Array(items)) = page.get_mut(kind).map(Value::take) {
                all.extend(items.into_iter().take(MAX_LISTED - all.len()));
            }
            let Some(cursor) = page["nextCursor"].as_str().filter(|_| all.len() < MAX_LISTED)
            else {
                break;
            };
            params = json!({ "cursor": cursor });
        }
        Ok(all)
    }

    pub async fn close(&self) {
        self.link.close().await;
    }
}
