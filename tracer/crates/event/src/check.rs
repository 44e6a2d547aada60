//! What `skillspy check` adds to a recording: what it could not test, and how to see each finding again.

use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// By these headers `check` tells the trace who calls. Their values are its own, and not the server's data.
pub const USER_HEADER: &str = "x-skillspy-user";
pub const TENANT_HEADER: &str = "x-skillspy-tenant";

/// In the header of a recording whose traffic `check` has made.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub seed: u64,
    /// No process was traced, and the recording has only what the clients sent and got.
    pub is_client_view: bool,
}

/// A later one replaces an earlier one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Results {
    /// The tools that succeeded for two users or more.
    pub tested: Vec<Arc<str>>,
    pub untested: Vec<Untested>,
    /// The tools that make a new id at each call, which another tool takes. With no heap to show that the
    /// server keeps an id, only these count as issuing handles.
    pub issuers: Vec<Arc<str>>,
    pub reproductions: Vec<Reproduction>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Untested {
    pub tool: Arc<str>,
    pub reason: Reason,
    /// The `[[call]]` that would help, as TOML with blanks.
    pub call: String,
}

/// Why a tool was not tested.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    EveryCallFailed,
    OnlyOneUser,
    Hangs,
    RecursiveSchema,
    HugeSchema,
    OutOfTime,
    NotAllowed,
}

/// The fewest calls that were seen to bring a finding out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reproduction {
    /// The finding's id.
    pub finding: Arc<str>,
    /// The calls were made once more, and showed it again.
    pub is_confirmed: bool,
    pub calls: Vec<ReproducedCall>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReproducedCall {
    pub user: Arc<str>,
    pub tool: Arc<str>,
    /// What `check` made up. A value from a reply or from a `[[call]]` is replaced by where it came from.
    pub arguments: serde_json::Value,
    /// If it starts while the call before it is open: how long after that one's start.
    pub overlaps_after_ms: Option<u64>,
}

impl Reason {
    pub fn sentence(self) -> &'static str {
        match self {
            Self::EveryCallFailed => "Every call failed. Give arguments that work",
            Self::OnlyOneUser => "It succeeded for only one user. Give arguments that work for two",
            Self::Hangs => "It did not answer in time. Give arguments with which it is quicker",
            Self::RecursiveSchema => "Its schema is recursive. Give its arguments",
            Self::HugeSchema => "Its schema is too large. Give its arguments",
            Self::OutOfTime => {
                "The time ran out before its turn. Raise --duration, or allow fewer tools"
            }
            Self::NotAllowed => {
                "It is not marked read-only. Name it with --allow, or pass --allow-all"
            }
        }
    }
}
