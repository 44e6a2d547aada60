//! Calls an MCP server as several users, in the orders that bring isolation faults out.
//!
//! It only makes traffic. The findings come from the same detection as any trace's: from probes on the
//! server, or else from `ClientView`. `docs/check.md` describes the schedules.
#![forbid(unsafe_code)]

mod catalogue;
mod client_view;
mod connection;
mod discovery;
mod driver;
mod endpoint;
mod http;
mod ids;
mod markers;
mod replay;
mod schedules;
mod schema;
mod transport;

pub use catalogue::{GivenCall, Permission};
pub use client_view::{ClientView, Tap};
pub use driver::{Driver, Limits, Progress, call_of_request_id, is_own_request_id};
pub use endpoint::Endpoint;
pub use hyper::header::{HeaderMap, HeaderName, HeaderValue};
pub use replay::Replay;

use std::sync::Arc;

/// One of those whom the server must keep apart.
#[derive(Clone)]
pub struct User {
    pub name: Arc<str>,
    pub tenant: Option<Arc<str>>,
    /// They hold credentials, so no message may show their values.
    pub headers: HeaderMap,
}
