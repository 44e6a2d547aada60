//! The calls that the server makes itself, with nothing of what they carried.

use crate::{Nanos, Seq};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// What an upstream call speaks.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Protocol {
    Http,
    Postgres,
    Redis,
    Mysql,
    Mongodb,
    /// A later version wrote it.
    #[serde(other)]
    Other,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// An upstream call that has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UpstreamTiming {
    pub protocol: Protocol,
    /// Such as `SELECT invoices`, `GET order:*` or `POST api.example.com`.
    pub shape: Arc<str>,
    /// When it went out.
    pub at_ns: Nanos,
    /// Until its reply had arrived.
    pub wall_ns: Nanos,
    /// How long the reply then waited for the event loop.
    #[serde(default, skip_serializing_if = "crate::is_zero")]
    pub queued_ns: Nanos,
    /// The request that it was made for, where the owner probes or its values give that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<Seq>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failed: bool,
}

impl UpstreamTiming {
    /// When Node read the end of its reply.
    pub fn read_ns(&self) -> Nanos {
        self.at_ns.saturating_add(self.wall_ns).saturating_add(self.queued_ns)
    }
}
