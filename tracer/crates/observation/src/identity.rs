//! Who a request is from, and the fields that say so.

use skillspy_event::{Caller, names::Name};
use std::{collections::BTreeMap, fmt, sync::Arc};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    Header,
    Jwt,
    Cookie,
    Query,
    Path,
    Arg,
    Meta,
}

pub const PLACES: [(Place, &str); 7] = [
    (Place::Header, "header"),
    (Place::Jwt, "jwt"),
    (Place::Cookie, "cookie"),
    (Place::Query, "query"),
    (Place::Path, "path"),
    (Place::Arg, "arg"),
    (Place::Meta, "meta"),
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Field {
    pub place: Place,
    pub name: String,
}

impl Field {
    pub fn new(place: Place, name: &str) -> Self {
        Self { place, name: name.to_owned() }
    }

    pub fn is_credential(&self) -> bool {
        let name = Name::of(&self.name);
        let is_login_cookie = self.place == Place::Cookie && name.is_session();
        // From 2026 on, some arguments are repeated in headers.
        let is_argument = self.place == Place::Arg || self.name.starts_with("mcp-param-");
        let is_sent_along = !is_argument && !matches!(self.place, Place::Path | Place::Jwt);
        is_sent_along
            && (name.is_secret() || name.is_tenant() || is_login_cookie)
            && !name.is_passing()
    }
}

impl fmt::Display for Field {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let place = PLACES.iter().find(|known| known.0 == self.place).map_or("", |known| known.1);
        write!(formatter, "{place}:{}", self.name)
    }
}

/// The fields that name a user, with their values in plaintext.
pub type Claims = BTreeMap<Field, String>;

#[derive(Clone)]
pub struct Identity {
    pub caller: Caller,
    pub claims: Arc<Claims>,
}
