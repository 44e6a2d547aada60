//! The parts of a request that may say whose it is.

use crate::wire::http::Head;
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use skillspy_observation::{
    identity::{FIELD_KINDS, Field, FieldKind},
    json::{Json, Members, member},
};
use std::{borrow::Cow, fmt, str::FromStr};

const MAX_FIELDS: usize = 128;

/// One value of `--user-from`: fields that together name a user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source(pub Vec<Field>);

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let field = |part: &str| {
            let (place, name) =
                part.split_once(':').map(|(place, name)| (place.trim(), name.trim()))?;
            let (place, _) =
                FIELD_KINDS.into_iter().find(|known| known.1.eq_ignore_ascii_case(place))?;
            let is_valid = if place == FieldKind::Path {
                name.parse::<usize>().is_ok()
            } else {
                !name.is_empty()
            };
            let name = if place == FieldKind::Header {
                name.to_ascii_lowercase()
            } else {
                name.to_owned()
            };
            is_valid.then_some(Field { place, name })
        };
        text.split('+').map(field).collect::<Option<_>>().map(Self).ok_or_else(|| {
            "use header:NAME, jwt:CLAIM, cookie:NAME, query:NAME, path:INDEX, arg:PATH or meta:KEY, \
             or several joined with +"
                .to_owned()
        })
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.iter().map(Field::to_string).collect::<Vec<_>>().join("+"))
    }
}

/// A JSON-RPC message with what it came in.
pub struct Envelope<'a> {
    pub head: Option<&'a Head>,
    pub connection: u64,
    params: Members<'a>,
    /// Headers, cookies, query parameters, `_meta` keys and the arguments at the top.
    pub fields: Vec<(Field, Cow<'a, str>)>,
}

impl<'a> Envelope<'a> {
    pub fn new(head: Option<&'a Head>, connection: u64, params: Option<Json<'a>>) -> Self {
        let params = params.map(Json::members).unwrap_or_default();
        let mut fields = Vec::new();
        if let Some(head) = head {
            let headers = head.headers.iter().filter(|header| header.0 != "cookie");
            fields.extend(
                headers.map(|(name, value)| (Field::new(FieldKind::Header, name), value.into())),
            );
            let cookies = head.cookies().take(MAX_FIELDS);
            fields.extend(
                cookies.map(|(name, value)| (Field::new(FieldKind::Cookie, name), value.into())),
            );
            fields.extend(
                head.query()
                    .take(MAX_FIELDS)
                    .map(|(name, value)| (Field::new(FieldKind::Query, &name), value)),
            );
        }
        for (place, key) in [(FieldKind::Meta, "_meta"), (FieldKind::Arg, "arguments")] {
            let members = member(&params, key).map(Json::members).unwrap_or_default().into_iter();
            let scalars = members
                .filter_map(|(name, value)| Some((Field::new(place, &name), value.scalar()?)));
            fields.extend(scalars.take(MAX_FIELDS));
        }
        fields.retain(|(_, value)| !value.is_empty());
        Self { head, connection, params, fields }
    }

    pub fn params(&self) -> &Members<'a> {
        &self.params
    }

    pub fn param(&self, name: &str) -> Option<Json<'a>> {
        member(&self.params, name)
    }

    pub fn value(&self, field: &Field) -> Option<Cow<'a, str>> {
        let nested = |root| field.name.split('.').try_fold(self.param(root)?, Json::get)?.scalar();
        let direct =
            self.fields.iter().find(|known| known.0 == *field).map(|known| known.1.clone());
        let value = direct.or_else(|| match field.place {
            FieldKind::Arg => nested("arguments"),
            FieldKind::Meta => nested("_meta"),
            FieldKind::Path => {
                let mut segments =
                    self.head?.path().split('/').filter(|segment| !segment.is_empty());
                Some(
                    percent_encoding::percent_decode_str(segments.nth(field.name.parse().ok()?)?)
                        .decode_utf8_lossy(),
                )
            }
            _ => None,
        });
        value.filter(|value| !value.is_empty())
    }
}

/// The claims of the JWT in an `Authorization` value. Its signature is the server's to check.
pub fn jwt_payload(authorization: &str) -> Option<String> {
    let token = authorization.split_whitespace().next_back()?;
    let [_, payload, _] = token.splitn(4, '.').collect::<Vec<_>>()[..] else { return None };
    String::from_utf8(URL_SAFE_NO_PAD.decode(payload.trim_end_matches('=')).ok()?).ok()
}

pub fn jwt_claim(authorization: &str, claim: &str) -> Option<String> {
    let payload = jwt_payload(authorization)?;
    let claims = Json::parse(&payload)?;
    let value = claims.get(claim).or_else(|| claim.split('.').try_fold(claims, Json::get))?;
    value.scalar().map(Cow::into_owned).filter(|value| !value.is_empty())
}
