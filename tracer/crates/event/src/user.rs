//! Who made a request, and how that is known.

use serde::{Deserialize, Serialize, Serializer};
use std::{fmt, sync::Arc};

/// The user of a plain HTTP request that does not say whose it is.
pub const ANONYMOUS: &str = "(anonymous)";

/// Starts the name of a user who is known only by a fingerprint of their credentials.
pub const CREDENTIAL_PREFIX: &str = "cred";

/// Whether a user's name is a fingerprint of credentials, such as `cred-9f2c01ab44d7`. One person
/// gets a new such name with each token, so the rules trust it less. Pseudonyms keep the prefix.
pub fn is_named_by_credential(user: &str) -> bool {
    user.strip_prefix(CREDENTIAL_PREFIX).is_some_and(|rest| rest.starts_with('-'))
}

/// The sender of a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caller {
    pub user: Arc<str>,
    pub user_source: UserSource,
    /// A fingerprint of the MCP session's id.
    pub session: Option<Arc<str>>,
}

impl Caller {
    pub fn is_channel(&self) -> bool {
        self.user_source.is_channel()
    }
}

/// The group of users who may share data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tenant {
    pub name: Arc<str>,
    /// The field that gave it, such as `header:x-tenant-id`, or `learnt`.
    pub source: Arc<str>,
}

impl Tenant {
    /// The source of a tenant that was learnt from upstream calls.
    pub const LEARNT: &str = "learnt";

    pub fn is_learnt(&self) -> bool {
        &*self.source == Self::LEARNT
    }
}

/// Where a user's name came from. It is serialized as the string that `as_str` gives.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "String")]
pub enum UserSource {
    /// Fields that `--user-from` chose, as it spells them: `header:x-tenant+jwt:sub`.
    Chosen(Arc<str>),
    /// `X-User-Id` or `X-Forwarded-User`.
    Header,
    /// The subject of a bearer JWT.
    Jwt,
    /// A fingerprint of all the request's credentials.
    Credential,
    /// A tool's `userId` or `user_id` argument.
    Argument,
    Session,
    Connection,
    /// Nothing names the user, who is then `ANONYMOUS`.
    #[default]
    None,
    /// A later version wrote it.
    Unknown(Arc<str>),
}

impl UserSource {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Header => "header",
            Self::Jwt => "jwt",
            Self::Credential => "credential",
            Self::Argument => "argument",
            Self::Session => "session",
            Self::Connection => "connection",
            Self::None => "none",
            Self::Chosen(text) | Self::Unknown(text) => text,
        }
    }

    /// Whether the user is only a session or a connection, of which one person may have many.
    pub fn is_channel(&self) -> bool {
        matches!(self, Self::Session | Self::Connection | Self::None)
    }

    /// Whether the name has a claim of a JWT in it, which is unique only within the JWT's issuer.
    pub fn uses_jwt(&self) -> bool {
        let Self::Chosen(fields) = self else { return *self == Self::Jwt };
        fields.split('+').any(|field| field.starts_with("jwt"))
    }
}

impl From<&str> for UserSource {
    fn from(text: &str) -> Self {
        match text {
            "header" => Self::Header,
            "jwt" => Self::Jwt,
            "credential" => Self::Credential,
            "argument" => Self::Argument,
            "session" => Self::Session,
            "connection" => Self::Connection,
            "none" => Self::None,
            _ if text.contains(':') => Self::Chosen(text.into()),
            _ => Self::Unknown(text.into()),
        }
    }
}

impl From<String> for UserSource {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl fmt::Display for UserSource {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl Serialize for UserSource {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn each_source_is_one_string_in_a_recording() {
        let sources = [
            ("header", UserSource::Header),
            ("jwt", UserSource::Jwt),
            ("credential", UserSource::Credential),
            ("argument", UserSource::Argument),
            ("session", UserSource::Session),
            ("connection", UserSource::Connection),
            ("none", UserSource::None),
            ("header:x-org+jwt:sub", UserSource::Chosen("header:x-org+jwt:sub".into())),
            ("certificate", UserSource::Unknown("certificate".into())),
        ];
        for (text, source) in sources {
            assert_eq!(json!(source), text);
            assert_eq!(serde_json::from_value::<UserSource>(json!(text)).unwrap(), source);
        }
    }

    #[test]
    fn a_chosen_source_uses_a_jwt_if_any_of_its_fields_does() {
        let sources = ["jwt", "path:1+jwt:sub", "header:jwt", "header"];
        assert_eq!(
            sources.map(|text| UserSource::from(text).uses_jwt()),
            [true, true, false, false]
        );
    }

    #[test]
    fn only_the_whole_prefix_marks_a_credential() {
        assert_eq!(
            ["cred-9f", "credence", "ann"].map(is_named_by_credential),
            [true, false, false]
        );
    }
}
