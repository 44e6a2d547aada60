//! Who a request is from, and the fields that say so.

use skillspy_event::{Caller, names::Name};
use std::{collections::BTreeMap, fmt, sync::Arc};

/// The part of a request that a field is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub enum FieldKind {
    Header,
    Jwt,
    Cookie,
    Query,
    Path,
    Arg,
    Meta,
}

/// Each kind with its name in `--user-from`.
pub const FIELD_KINDS: [(FieldKind, &str); 7] = [
    (FieldKind::Header, "header"),
    (FieldKind::Jwt, "jwt"),
    (FieldKind::Cookie, "cookie"),
    (FieldKind::Query, "query"),
    (FieldKind::Path, "path"),
    (FieldKind::Arg, "arg"),
    (FieldKind::Meta, "meta"),
];

/// A named value of a request, such as `header:x-tenant`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct Field {
    pub place: FieldKind,
    pub name: String,
}

impl Field {
    pub fn new(place: FieldKind, name: &str) -> Self {
        Self { place, name: name.to_owned() }
    }

    /// Whether its name marks it as a secret, a tenant or a login cookie that a client sends each time.
    pub fn is_credential(&self) -> bool {
        let name = Name::of(&self.name);
        let is_login_cookie = self.place == FieldKind::Cookie && name.is_session();
        // MCP's revisions from 2026 on repeat some arguments in headers.
        let is_argument = self.place == FieldKind::Arg || self.name.starts_with("mcp-param-");
        let is_sent_along = !is_argument && !matches!(self.place, FieldKind::Path | FieldKind::Jwt);
        is_sent_along
            && (name.is_secret() || name.is_tenant() || is_login_cookie)
            && !name.is_per_request()
    }
}

impl fmt::Display for Field {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let place =
            FIELD_KINDS.iter().find(|known| known.0 == self.place).map_or("", |known| known.1);
        write!(formatter, "{place}:{}", self.name)
    }
}

/// The fields that name a user, with their values in plaintext.
pub type Claims = BTreeMap<Field, String>;

/// A request's user, with the plaintext fields that name them.
#[derive(Clone)]
#[cfg_attr(feature = "capture", derive(serde::Serialize, serde::Deserialize))]
pub struct Identity {
    pub caller: Caller,
    pub claims: Arc<Claims>,
}
