//! Names the user of a request. `docs/users.md` gives the order of the sources, and the reasons.

pub mod field_counts;
mod fields;
mod issuers;
mod lookup;
mod variety;

pub use fields::{Envelope, Source, jwt_claim, jwt_payload};
pub use lookup::user_named_by;

use super::http::Head;
use issuers::Issuers;
use skillspy_event::{
    ANONYMOUS, CREDENTIAL_PREFIX, Caller, UserSource,
    bounded::BoundedMap,
    fingerprint::Fingerprinter,
    names::{Name, is_opaque},
    redact::looks_generated,
    text::shorten,
};
use skillspy_observation::identity::{Claims, Field, FieldKind, Identity};
use std::sync::Arc;
use variety::Variety;

const USER_HEADERS: [&str; 2] = ["x-user-id", "x-forwarded-user"];
const USER_ARGUMENTS: [&str; 2] = ["userId", "user_id"];
const MAX_REMEMBERED: usize = 1 << 14;
const MAX_USER_CHARACTERS: usize = 128;
/// Node refuses a head of more than 16 KiB, unless it is told otherwise.
const MAX_VALUE_CHARACTERS: usize = 1 << 15;
const MAX_CREDENTIALS: usize = 16;

/// What earlier requests have shown of sessions and credentials.
pub struct Users {
    chosen: Vec<Source>,
    pub(super) fingerprinter: Fingerprinter,
    issuers: Issuers,
    sessions: BoundedMap<Arc<str>, Identity, MAX_REMEMBERED>,
    /// The user of each fingerprint of credentials.
    known: BoundedMap<Arc<str>, Arc<str>, MAX_REMEMBERED>,
    /// For credentials that seem to have been refreshed, what took their place.
    successors: BoundedMap<Arc<str>, Arc<str>, MAX_REMEMBERED>,
    variety: Variety,
}

fn is_user_header(field: &Field) -> bool {
    field.place == FieldKind::Header && USER_HEADERS.contains(&field.name.as_str())
}

/// Whether a field varies for a known reason: one user has many sessions, and many tokens with one subject.
fn is_accounted_for(field: &Field, value: &str) -> bool {
    Name::of(&field.name).is_session()
        || (field.name == "authorization" && jwt_claim(value, "sub").is_some())
}

/// Many tools take no `userId`, so one that does names its session until another one does.
fn named_by_argument(session: &Identity) -> Option<(Arc<str>, UserSource)> {
    let Caller { user, user_source, .. } = &session.caller;
    (*user_source == UserSource::Argument).then(|| (user.clone(), UserSource::Argument))
}

fn claim_of(claims: &Claims, claim: &str) -> Option<String> {
    jwt_claim(claims.get(&Field::new(FieldKind::Header, "authorization"))?, claim)
}

/// A user's name, unless it is also a credential. Two long names never become one.
fn name_of(value: &str, claims: &Claims, fingerprinter: &Fingerprinter) -> Arc<str> {
    let is_credential = claims.iter().any(|(field, secret)| {
        Name::of(&field.name).is_secret() && secret.split_whitespace().next_back() == Some(value)
    });
    match shorten(value, MAX_USER_CHARACTERS) {
        _ if is_credential && is_opaque(value) => fingerprinter.label(CREDENTIAL_PREFIX, value),
        start if start.len() < value.len() => {
            fingerprinter.label(shorten(start, MAX_USER_CHARACTERS / 2), value)
        }
        whole => whole.into(),
    }
}

impl Users {
    pub fn new(chosen: Vec<Source>, fingerprinter: Fingerprinter) -> Self {
        Self {
            chosen,
            fingerprinter,
            issuers: Issuers::default(),
            sessions: BoundedMap::default(),
            known: BoundedMap::default(),
            successors: BoundedMap::default(),
            variety: Variety::default(),
        }
    }

    pub fn identify(&mut self, envelope: &Envelope) -> Identity {
        let session =
            envelope.head.and_then(Head::session).map(|id| self.fingerprinter.label("s", &id));
        let earlier = session.as_ref().and_then(|session| self.sessions.refresh(session)).cloned();
        let mut claims = self.claims_in(envelope);
        if let Some(earlier) = &earlier {
            // With a credential of its own, it may be someone else who has the session's id.
            let differs = claims.iter().any(|(field, value)| {
                earlier.claims.get(field).is_some_and(|known| known != value)
            });
            for (field, value) in earlier.claims.iter().filter(|(field, _)| {
                field.place != FieldKind::Jwt && !(differs && is_user_header(field))
            }) {
                claims.entry(field.clone()).or_insert_with(|| value.clone());
            }
        }

        let argument = || {
            USER_ARGUMENTS.iter().find_map(|name| envelope.value(&Field::new(FieldKind::Arg, name)))
        };
        let header =
            USER_HEADERS.iter().find_map(|name| claims.get(&Field::new(FieldKind::Header, name)));
        let fingerprinter = self.fingerprinter.clone();
        let named = |user: &str, source| (name_of(user, &claims, &fingerprinter), source);
        let (mut user, user_source) = (self.chosen_user(envelope, &claims))
            .or_else(|| header.map(|user| named(user, UserSource::Header)))
            .or_else(|| claim_of(&claims, "sub").map(|user| named(&user, UserSource::Jwt)))
            .or_else(|| {
                self.credential_user(&claims, earlier.as_ref())
                    .map(|user| (user, UserSource::Credential))
            })
            .or_else(|| argument().map(|user| named(&user, UserSource::Argument)))
            .or_else(|| earlier.as_ref().and_then(named_by_argument))
            .or_else(|| session.as_deref().map(|session| named(session, UserSource::Session)))
            .unwrap_or_else(|| match envelope.head {
                Some(_) => named(&format!("conn-{}", envelope.connection), UserSource::Connection),
                None => named("stdio", UserSource::Connection),
            });
        if user_source.uses_jwt() {
            let issuer = claim_of(&claims, "iss").unwrap_or_default();
            let qualified = self.issuers.qualify(&user, &issuer, &fingerprinter);
            if qualified != *user {
                // The server knows this user by the plain name, so that is the value to follow.
                claims.insert(Field::new(FieldKind::Jwt, "sub"), user.to_string());
                user = qualified.into();
            }
        }

        let identity =
            Identity { caller: Caller { user, user_source, session }, claims: Arc::new(claims) };
        let is_same_user = |earlier: Identity| {
            earlier.caller.user == identity.caller.user || earlier.claims.is_empty()
        };
        if let Some(session) = identity.caller.session.clone()
            && earlier.is_none_or(is_same_user)
        {
            self.sessions.insert(session, identity.clone());
        }
        identity
    }

    /// As `identify`, for a plain route. Health checks and browsers open many connections, which name no one.
    pub fn identify_route(&mut self, envelope: &Envelope) -> Identity {
        let mut identity = self.identify(envelope);
        if matches!(identity.caller.user_source, UserSource::Connection | UserSource::Argument) {
            (identity.caller.user, identity.caller.user_source) =
                (ANONYMOUS.into(), UserSource::None);
        }
        identity
    }

    /// A response sets cookies, and whoever comes with those is the same user. Returns that user if
    /// the request had none.
    pub fn accept_cookies(&mut self, response: &Head, sender: &Identity) -> Option<Caller> {
        let headers =
            response.headers.iter().filter(|header| header.0 == "set-cookie").take(MAX_CREDENTIALS);
        let cookies =
            headers.filter_map(|header| header.1.split(';').next()?.trim().split_once('='));
        let mut set = cookies
            .map(|(name, value)| (Field::new(FieldKind::Cookie, name), value.to_owned()))
            .filter(|(field, value)| field.is_credential() && !value.is_empty())
            .peekable();
        set.peek()?;
        let fingerprint =
            self.fingerprint(&(*sender.claims).clone().into_iter().chain(set).collect())?;
        if sender.caller.user_source == UserSource::Credential {
            self.known.insert(fingerprint.clone(), sender.caller.user.clone());
        }
        (&*sender.caller.user == ANONYMOUS).then_some(Caller {
            user: fingerprint,
            user_source: UserSource::Credential,
            session: None,
        })
    }

    /// The server has answered a request with a new session. Returns its caller as of now.
    pub fn start_session(&mut self, id: &str, initiator: &Identity) -> Caller {
        let session = self.fingerprinter.label("s", id);
        let mut caller = Caller { session: Some(session.clone()), ..initiator.caller.clone() };
        if matches!(caller.user_source, UserSource::Connection | UserSource::None) {
            (caller.user, caller.user_source) = (session.clone(), UserSource::Session);
        }
        self.sessions
            .insert(session, Identity { caller: caller.clone(), claims: initiator.claims.clone() });
        caller
    }

    /// Reports each field whose count of recurring values has gone up.
    pub fn hints(&mut self, envelope: &Envelope, hint: &mut dyn FnMut(String, u64)) {
        let session = envelope.head.and_then(Head::session);
        let channel = session.map_or(envelope.connection, |id| self.fingerprinter.number(&id));
        for (field, value) in &envelope.fields {
            let count = self.variety.add(field, value, channel).filter(|&count| count > 1);
            if let Some(count) = count
                && !self.is_chosen(field)
                && !is_accounted_for(field, value)
                && !looks_generated(&field.name)
            {
                hint(field.to_string(), count);
            }
        }
    }

    fn is_chosen(&self, field: &Field) -> bool {
        self.chosen.iter().any(|source| source.0.contains(field))
    }

    fn claims_in(&self, envelope: &Envelope) -> Claims {
        let is_claim = |field: &Field| {
            is_user_header(field) || (field.is_credential() && !self.variety.is_nonce(field))
        };
        let usual = envelope
            .fields
            .iter()
            .filter(|(field, _)| is_claim(field))
            .take(MAX_CREDENTIALS)
            .cloned();
        let chosen = self
            .chosen
            .iter()
            .flat_map(|source| &source.0)
            .filter(|field| field.place != FieldKind::Arg);
        let chosen = chosen.filter_map(|field| Some((field.clone(), envelope.value(field)?)));
        usual
            .chain(chosen)
            .map(|(field, value)| (field, shorten(&value, MAX_VALUE_CHARACTERS).to_owned()))
            .collect()
    }

    fn chosen_user(&self, envelope: &Envelope, claims: &Claims) -> Option<(Arc<str>, UserSource)> {
        self.chosen.iter().find_map(|source| {
            let parts = source.0.iter().filter_map(|field| {
                let value = match field.place {
                    FieldKind::Jwt => claim_of(claims, &field.name)?,
                    FieldKind::Arg => envelope.value(field)?.into_owned(),
                    _ => claims.get(field)?.clone(),
                };
                Some(self.presentable(field, &value, claims))
            });
            let user = parts.collect::<Vec<_>>().join("+");
            (!user.is_empty()).then(|| (user.into(), UserSource::Chosen(source.to_string().into())))
        })
    }

    /// A chosen field's value, unless it may be a secret.
    fn presentable(&self, field: &Field, value: &str, claims: &Claims) -> Arc<str> {
        let name = Name::of(&field.name);
        let is_credential = claims.iter().any(|(other, secret)| {
            Name::of(&other.name).is_secret()
                && secret.split_whitespace().next_back() == Some(value)
        });
        let is_secret = name.is_secret() || name.is_session() || field.name == "cookie";
        if is_secret || is_credential || (is_opaque(value) && !name.is_identity()) {
            return self.fingerprinter.label(CREDENTIAL_PREFIX, value);
        }
        name_of(value, claims, &self.fingerprinter)
    }

    fn fingerprint(&self, claims: &Claims) -> Option<Arc<str>> {
        let credentials = claims
            .iter()
            .filter(|(field, _)| field.is_credential() && !self.variety.is_nonce(field));
        let joined: String =
            credentials.map(|(field, value)| format!("{field}\0{value}\0")).collect();
        (!joined.is_empty()).then(|| self.fingerprinter.label(CREDENTIAL_PREFIX, &joined))
    }

    fn credential_user(&mut self, claims: &Claims, earlier: Option<&Identity>) -> Option<Arc<str>> {
        let fingerprint = self.fingerprint(claims)?;
        // The old credentials are back, so what followed them was someone else's.
        if let Some(successor) = self.successors.remove(&fingerprint) {
            self.known.insert(successor.clone(), successor);
        }
        if let Some(user) = self.known.refresh(&fingerprint) {
            return Some(user.clone());
        }
        let is_same_tenant = |earlier: &&Identity| {
            let mut tenants = claims.iter().filter(|(field, _)| Name::of(&field.name).is_tenant());
            earlier.caller.user_source == UserSource::Credential
                && tenants.all(|(field, value)| earlier.claims.get(field) == Some(value))
        };
        let mut user = fingerprint.clone();
        if let Some(earlier) = earlier.filter(is_same_tenant) {
            user = earlier.caller.user.clone();
            if let Some(old) = self.fingerprint(&earlier.claims).filter(|old| *old != fingerprint) {
                self.successors.insert(old, fingerprint.clone());
            }
        }
        self.known.insert(fingerprint, user.clone());
        Some(user)
    }
}
