//! rmcp's transport, over Streamable HTTP or the older HTTP with SSE.
//!
//! rmcp's own has neither the older kind, nor a way to choose the JSON-RPC id and the session id on the
//! wire, which the schedules need.

use crate::{
    Endpoint,
    http::{Failure, Http, Response},
};
use bytes::Bytes;
use futures::{Stream, StreamExt};
use hyper::{
    HeaderMap, Method,
    header::{ACCEPT, CONTENT_TYPE, COOKIE, HeaderValue, SET_COOKIE},
};
use rmcp::{
    RoleClient,
    model::{
        ClientJsonRpcMessage, CustomResult, ErrorData, RequestId, ServerJsonRpcMessage,
        ServerResult,
    },
    transport::Transport,
};
use serde_json::{Value, json};
use sse_stream::{Sse, SseStream};
use std::{
    collections::BTreeMap,
    convert::Infallible,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};
use tokio::{sync::mpsc, task::JoinSet, time::timeout};

/// A request's parameters may have `[JSON-RPC id, X-Request-Id]` under this key. It is not sent.
pub const TAG: &str = "$skillspy";
const SESSION: &str = "mcp-session-id";
const EVENTS: &str = "text/event-stream";
const MAX_REPLY_BYTES: usize = 16 << 20;
/// For a stream that stays open.
const MAX_STREAM_BYTES: usize = 256 << 20;
const MAX_WAITING_MESSAGES: usize = 256;
const MAX_COOKIES: usize = 16;
/// No exchange but an open stream outlasts this.
const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(15);
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct State {
    session: Option<HeaderValue>,
    version: Option<HeaderValue>,
    cookies: BTreeMap<String, String>,
    /// By the id on the wire: rmcp's id, and whether the request is a handshake.
    open: BTreeMap<String, (RequestId, bool)>,
    /// Why the latest request got no result.
    failure: Option<Failure>,
    /// Where messages are posted with the older transport.
    old_endpoint: Option<Endpoint>,
    tasks: JoinSet<()>,
}

/// One user's way to the server.
pub struct Link {
    http: Arc<Http>,
    endpoint: Endpoint,
    headers: HeaderMap,
    state: Mutex<State>,
    inbound: mpsc::Sender<ServerJsonRpcMessage>,
}

pub struct LinkTransport {
    pub link: Arc<Link>,
    inbound: mpsc::Receiver<ServerJsonRpcMessage>,
}

fn events(response: Response, limit: usize) -> impl Stream<Item = Sse> + Send {
    let events = SseStream::from_bytes_stream(response.chunks(limit));
    events
        .take_while(|event| std::future::ready(event.is_ok()))
        .filter_map(|event| async { event.ok() })
}

fn has_events(response: &Response) -> bool {
    response
        .text_of(CONTENT_TYPE.as_str())
        .is_some_and(|kind| kind.to_ascii_lowercase().starts_with(EVENTS))
}

impl LinkTransport {
    /// `session` is an id to offer, which the server has not issued.
    pub fn new(
        http: Arc<Http>,
        endpoint: Endpoint,
        headers: HeaderMap,
        session: Option<HeaderValue>,
    ) -> Self {
        let (sender, inbound) = mpsc::channel(MAX_WAITING_MESSAGES);
        let state = Mutex::new(State { session, ..State::default() });
        Self { link: Arc::new(Link { http, endpoint, headers, state, inbound: sender }), inbound }
    }
}

impl Link {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let tasks = &mut self.state().tasks;
        while tasks.try_join_next().is_some() {}
        tasks.spawn(task);
    }

    pub fn take_failure(&self) -> Option<Failure> {
        self.state().failure.take()
    }

    async fn exchange(
        &self,
        method: Method,
        mut headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response, Failure> {
        let endpoint = {
            let state = self.state();
            headers.extend(self.headers.clone());
            if let Some(session) = &state.session {
                headers.insert(SESSION, session.clone());
            }
            if let Some(version) = &state.version {
                headers.entry("mcp-protocol-version").or_insert(version.clone());
            }
            let given =
                headers.get(COOKIE).and_then(|value| value.to_str().ok()).unwrap_or_default();
            let given = given.split(';').filter_map(|pair| pair.trim().split_once('='));
            let mut cookies: BTreeMap<&str, &str> = given.collect();
            cookies.extend(state.cookies.iter().map(|(name, value)| (&**name, &**value)));
            let cookies =
                Vec::from_iter(cookies.iter().map(|(name, value)| format!("{name}={value}")));
            if let Some(cookies) =
                cookies.join("; ").parse().ok().filter(|_| !state.cookies.is_empty())
            {
                headers.insert(COOKIE, cookies);
            }
            state.old_endpoint.clone().filter(|_| method == Method::POST)
        };
        let response = self
            .http
            .send(method, endpoint.as_ref().unwrap_or(&self.endpoint), headers, body)
            .await?;
        let mut state = self.state();
        state.session = response.headers.get(SESSION).cloned().or(state.session.take());
        let set = response.headers.get_all(SET_COOKIE).iter();
        for (name, value) in
            set.filter_map(|cookie| cookie.to_str().ok()?.split(';').next()?.split_once('='))
        {
            if state.cookies.len() < MAX_COOKIES || state.cookies.contains_key(name) {
                state.cookies.insert(name.into(), value.into());
            }
        }
        drop(state);
        Ok(response)
    }

    async fn open_stream(&self) -> Result<impl Stream<Item = Sse> + Send + use<>, Failure> {
        let headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(EVENTS))]);
        let response = self.exchange(Method::GET, headers, Bytes::new()).await?;
        let failure = response.failure().or((!has_events(&response)).then_some(Failure::NoReply));
        if let Some(failure) = failure {
            let _ = response.bytes(MAX_REPLY_BYTES).await;
            return Err(failure);
        }
        Ok(events(response, MAX_STREAM_BYTES))
    }

    async fn take_events(&self, events: impl Stream<Item = Sse>) {
        let mut events = pin!(events);
        while let Some(event) = events.next().await {
            self.take_in(event.data.unwrap_or_default().as_bytes()).await;
        }
    }

    /// Opens the stream of the older transport, whose first event says where to post.
    pub async fn open_old_stream(self: &Arc<Self>) -> Result<(), Failure> {
        let mut events = Box::pin(self.open_stream().await?);
        let first = events.next().await.filter(|event| event.event.as_deref() == Some("endpoint"));
        let reference = first.and_then(|event| event.data).ok_or(Failure::NoReply)?;
        self.state().old_endpoint =
            Some(self.endpoint.resolve(reference.trim()).ok_or(Failure::Redirected)?);
        let link = self.clone();
        self.spawn(async move { link.take_events(events).await });
        Ok(())
    }

    /// Opens the stream on which a session gets what answers no request. A server need not have one.
    pub fn listen(self: &Arc<Self>) {
        let (link, has_session) = (self.clone(), self.state().session.is_some());
        if has_session {
            self.spawn(async move {
                if let Ok(events) = link.open_stream().await {
                    link.take_events(events).await;
                }
            });
        }
    }

    /// Posts one message, and passes on whatever comes back.
    pub async fn post(&self, message: &Value, request_id: Option<&str>) -> Result<(), Failure> {
        let params = &message["params"];
        let version = params["_meta"]["io.modelcontextprotocol/protocolVersion"].as_str();
        let mut headers = HeaderMap::new();
        for (name, value) in [
            (CONTENT_TYPE.as_str(), Some("application/json")),
            (ACCEPT.as_str(), Some("application/json, text/event-stream")),
            ("x-request-id", request_id),
            // From the revision that has no handshake on, the headers repeat these.
            ("mcp-protocol-version", version),
            ("mcp-method", version.and(message["method"].as_str())),
            ("mcp-name", version.and(params["name"].as_str().or(params["uri"].as_str()))),
        ] {
            if let Some(value) = value.and_then(|value| value.parse().ok()) {
                headers.insert(name, value);
            }
        }
        let response = self.exchange(Method::POST, headers, message.to_string().into()).await?;
        if let Some(failure) = response.failure() {
            let _ = response.bytes(MAX_REPLY_BYTES).await;
            return Err(failure);
        }
        match has_events(&response) {
            true => self.take_events(events(response, MAX_REPLY_BYTES)).await,
            false => self.take_in(&response.bytes(MAX_REPLY_BYTES).await.unwrap_or_default()).await,
        }
        Ok(())
    }

    /// A result stays plain JSON, so that a server which bends the protocol can be checked all the same.
    async fn take_in(&self, text: &[u8]) {
        let Ok(mut message) = serde_json::from_slice::<Value>(text) else { return };
        let is_reply = message.get("result").or(message.get("error")).is_some();
        let message = if is_reply {
            let wire_id = message["id"].to_string();
            let Some(result) = message.get_mut("result").map(Value::take) else {
                return self.fail(&wire_id, Failure::Rejected).await;
            };
            let Some((id, is_handshake)) = self.state().open.remove(&wire_id) else { return };
            if is_handshake {
                self.state().version =
                    result["protocolVersion"].as_str().and_then(|version| version.parse().ok());
                serde_json::from_value(json!({ "jsonrpc": "2.0", "id": id, "result": result })).ok()
            } else {
                Some(ServerJsonRpcMessage::response(
                    ServerResult::CustomResult(CustomResult(result)),
                    id,
                ))
            }
        } else {
            message.get("id").is_some().then(|| serde_json::from_value(message).ok()).flatten()
        };
        if let Some(message) = message {
            let _ = self.inbound.send(message).await;
        }
    }

    /// Ends a request that is still open.
    async fn fail(&self, wire_id: &str, failure: Failure) {
        let Some((id, _)) = self.state().open.remove(wire_id) else { return };
        self.state().failure = Some(failure);
        let _ = self
            .inbound
            .send(ServerJsonRpcMessage::error(
                ErrorData::internal_error("no result", None),
                Some(id),
            ))
            .await;
    }

    fn start_request(self: &Arc<Self>, id: RequestId, mut message: Value) {
        let tag = message.get_mut("params").and_then(|params| params.as_object_mut()?.remove(TAG));
        let tag = tag.unwrap_or_default();
        if tag[0].is_number() {
            message["id"] = tag[0].clone();
        }
        let wire_id = message["id"].to_string();
        let is_handshake =
            matches!(message["method"].as_str(), Some("initialize" | "server/discover"));
        self.state().open.insert(wire_id.clone(), (id, is_handshake));
        let link = self.clone();
        self.spawn(async move {
            let posted = timeout(EXCHANGE_TIMEOUT, link.post(&message, tag[1].as_str())).await;
            let is_old = link.state().old_endpoint.is_some();
            match posted.unwrap_or(Err(Failure::TimedOut)) {
                // The reply comes on the stream.
                Ok(()) if is_old => {}
                posted => link.fail(&wire_id, posted.err().unwrap_or(Failure::NoReply)).await,
            }
        });
    }

    /// Ends the session, and all that is still open.
    pub async fn close(&self) {
        let has_session = self.state().session.is_some();
        if has_session {
            let delete = async {
                self.exchange(Method::DELETE, HeaderMap::new(), Bytes::new())
                    .await
                    .ok()?
                    .bytes(MAX_REPLY_BYTES)
                    .await
                    .ok()
            };
            let _ = timeout(CLOSING_TIMEOUT, delete).await;
        }
        let mut state = self.state();
        state.session = None;
        state.tasks.abort_all();
    }
}

impl Transport<RoleClient> for LinkTransport {
    type Error = Infallible;

    fn send(
        &mut self,
        item: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), Infallible>> + Send + 'static {
        let link = self.link.clone();
        async move {
            let message = json!(item);
            match item {
                ClientJsonRpcMessage::Request(request) => link.start_request(request.id, message),
                _ => _ = timeout(EXCHANGE_TIMEOUT, link.post(&message, None)).await,
            }
            Ok(())
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        self.inbound.recv().await
    }

    async fn close(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}
