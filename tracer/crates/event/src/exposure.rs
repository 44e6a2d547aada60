//! What the wire shows of private data that reached the wrong user. `docs/lineage.md` has the method.

use crate::facts::{PlaceRef, RequestRef};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// One output, or one upstream call, that was wrong. Exposures are not sampled.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exposure {
    pub id: u64,
    /// The request that got the data, or whose call ran under the wrong scope.
    pub reader: RequestRef,
    /// Whose data or scope it was. For a tenant's data, it is one of the tenant's users.
    pub owner: Option<Arc<str>>,
    /// Further users whose own data the output had.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_owners: Vec<Arc<str>>,
    /// The owner's request that sent, fetched or set it.
    pub writer: Option<RequestRef>,
    pub reason: Reason,
    pub route: Route,
    /// The shape of the upstream call that is involved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<Arc<str>>,
    /// Tells the values that crossed apart. For own data it is the id that `Fact::Public` names.
    pub value: u64,
    /// Two users may have had this value by chance, so by itself it proves little.
    pub is_weak: bool,
    /// The writer's request was in flight together with the reader's.
    pub is_concurrent: bool,
}

/// Why the data is private.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Credential,
    /// The owner sent it.
    Input,
    /// It is the owner's name, and stands in the reader's place.
    Name,
    /// The owner sent it, and a call with no scope read it back.
    ReadBack,
    /// It was fetched under the owner's scope, and nothing more is known.
    Scoped,
    /// It was fetched so, and upstream said `Cache-Control: private` or `Vary: Authorization`.
    SaidPrivate,
    /// It was fetched so, and the scope was a parameter, a part of a key or a setting.
    ScopeSelects,
    /// It was fetched so, and upstream refused the same call under another scope.
    OthersRefused,
    /// It was fetched so, and the same call has other answers under other scopes.
    AnswersDiffer,
    /// The reader's own input went upstream under the owner's scope.
    SentOut,
    /// The connection had a setting that the owner's request made.
    Setting,
    /// The statement's answers follow the connection, and not the caller.
    FollowsConnection,
    /// It came from an old entry of a cache, and only a later call under the owner's scope shows whose it is.
    /// That call may have another reason to return it, so this counts only beside other exposures.
    FetchedLater,
}

/// The way that the data took, as far as the wire shows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// No call brought it for the reader, so the process had kept it.
    Unseen,
    /// It came from a file, a child process or a protocol that is not read.
    Storage,
    /// The reader's own call fetched it, with no scope.
    Unscoped,
    /// The reader's own call ran under the owner's scope.
    WrongScope,
    /// The reader's own call carried the owner's credential.
    WrongCredential,
    /// It came from a key of this shape in Redis.
    Cache(Arc<PlaceRef>),
    /// It came over a pooled connection with this state.
    Connection(Arc<PlaceRef>),
}

impl Reason {
    /// Whether what crossed is something that the owner supplied.
    pub fn is_own_data(self) -> bool {
        matches!(self, Self::Credential | Self::Input | Self::Name | Self::ReadBack)
    }
}

impl Route {
    pub fn place(&self) -> Option<&Arc<PlaceRef>> {
        if let Self::Cache(place) | Self::Connection(place) = self { Some(place) } else { None }
    }

    pub fn place_mut(&mut self) -> Option<&mut Arc<PlaceRef>> {
        if let Self::Cache(place) | Self::Connection(place) = self { Some(place) } else { None }
    }
}
