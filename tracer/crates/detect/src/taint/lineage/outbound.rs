//! An upstream call that has ended, in one form for HTTP and for every database.

use crate::{
    taint::leaves::{Leaf, has_digit, leaves},
    wire::{
        databases::{DatabaseCall, Effect, SlotKind},
        http::Head,
    },
};
use rustc_hash::FxBuildHasher;
use skillspy_event::{Nanos, Seq, calls::Protocol, names::Name, redact};
use std::{hash::BuildHasher, sync::Arc};

/// A scope stands among a call's first values. The rest of a large body is content.
const MAX_SLOTS: usize = 48;
/// Headers that say nothing of whom a call is for, by how their names start.
const PLAIN_HEADERS: [&str; 12] = [
    "accept",
    "baggage",
    "cache-",
    "connection",
    "content-",
    "date",
    "host",
    "if-",
    "sec-",
    "trace",
    "transfer-",
    "user-agent",
];
const METHODS: [&str; 7] = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"];
const READING_METHODS: usize = 3;
/// Settings that follow the user, and make no data private.
const PREFERENCES: [&str; 19] = [
    "lang", "language", "locale", "currency", "timezone", "zone", "tz", "region", "country",
    "plan", "tier", "units", "format", "limit", "offset", "version", "status", "sort", "timeout",
];
const TENANT_WORDS: [&str; 7] =
    ["org", "orgs", "organization", "organizations", "organisation", "workspace", "workspaces"];
/// A team or a company may also be what a call asks about, so these say less than a tenant's words.
const USER_WORDS: [&str; 7] =
    ["users", "accounts", "customers", "team", "teams", "company", "companies"];

/// Where in its call a slot stands.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Position {
    Host,
    Header,
    /// A header or a query parameter that is named like a secret.
    Credential,
    /// A parameter, a part of a path or of a key, or a value that is stored.
    Parameter,
    Setting,
}

/// What a slot's name says of its value.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Naming {
    Preference,
    Other,
    User,
    Tenant,
}

/// A named value that a call carries.
#[derive(Clone)]
pub struct Slot {
    /// The same wherever the value has the same meaning.
    pub id: u64,
    pub position: Position,
    pub naming: Naming,
    pub value: String,
}

/// What upstream said about who may see its response.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Audience {
    #[default]
    Unsaid,
    Public,
    Private,
}

pub struct Outbound {
    pub protocol: Protocol,
    pub shape: Arc<str>,
    /// The same for calls that differ only in their slots.
    pub statement: u64,
    pub start_ns: Nanos,
    pub end_ns: Nanos,
    pub context: Option<Seq>,
    pub slots: Vec<Slot>,
    pub reply: Vec<Leaf>,
    pub is_write: bool,
    pub failed: bool,
    /// Upstream turned the caller away, or hid what was asked for.
    pub is_refused: bool,
    pub audience: Audience,
    /// Its response is an event stream.
    pub is_streamed: bool,
    /// It is one event of such a stream, and no call of its own.
    pub is_part: bool,
}

pub fn is_tenant_name(name: &str) -> bool {
    Naming::of(name) == Naming::Tenant
}

impl Naming {
    pub fn of(name: &str) -> Self {
        // In `org_members.user_id` the column says what the value is, and in `orgs.id` the table does.
        let name = match name.rsplit_once('.') {
            Some((table, "id" | "_id" | "slug" | "name")) => table,
            Some((_, column)) => column,
            None => name,
        };
        let name = Name::of(name);
        if name.has(&PREFERENCES) || name.is_per_request() {
            Self::Preference
        } else if name.is_tenant() || name.has(&TENANT_WORDS) {
            Self::Tenant
        } else if name.is_identity() || name.has(&USER_WORDS) {
            Self::User
        } else {
            Self::Other
        }
    }
}

impl Slot {
    pub fn new(position: Position, name: &str, value: impl Into<String>) -> Self {
        let id = FxBuildHasher.hash_one((position as u8, name));
        Self { id, position, naming: Naming::of(name), value: value.into() }
    }

    fn of_field(name: &str, value: impl Into<String>, otherwise: Position) -> Self {
        let is_secret = Name::of(name).is_secret() && !Name::of(name).is_per_request();
        Self::new(
            if is_secret || name == "cookie" { Position::Credential } else { otherwise },
            name,
            value,
        )
    }
}

fn http_slots(head: &Head, body: &str) -> Vec<Slot> {
    let mut slots =
        vec![Slot::new(Position::Host, "host", head.header("host").unwrap_or_default())];
    for (name, value) in &head.headers {
        if !PLAIN_HEADERS.iter().any(|plain| name.starts_with(plain)) {
            slots.push(Slot::of_field(name, value, Position::Header));
        }
    }
    let mut previous = "";
    for (index, part) in head.path().split('/').filter(|part| !part.is_empty()).enumerate() {
        let value = percent_encoding::percent_decode_str(part).decode_utf8_lossy();
        slots.push(Slot::new(Position::Parameter, &format!("{previous}/{index}"), value));
        previous = if has_digit(part) { "" } else { part };
    }
    let is_form = head.says("content-type", "urlencoded");
    let form = form_urlencoded::parse(if is_form { body.as_bytes() } else { b"" });
    let fields = head.query().chain(form).take(MAX_SLOTS);
    slots.extend(fields.map(|(name, value)| Slot::of_field(&name, value, Position::Parameter)));
    if !is_form && !body.is_empty() {
        let named = leaves(body).into_iter().filter_map(|leaf| Some((leaf.name?, leaf.text)));
        let named = named.take(MAX_SLOTS);
        slots.extend(named.map(|(name, text)| Slot::new(Position::Parameter, &name, text)));
    }
    slots.truncate(MAX_SLOTS);
    slots
}

impl Outbound {
    /// A call whose response has yet to come.
    pub fn of_request(head: &Head, body: &str, context: Option<Seq>, at_ns: Nanos) -> Self {
        let method = METHODS.iter().position(|method| *method == head.method);
        let host = redact::host(head.header("host").unwrap_or_default());
        let route: Vec<&str> =
            head.path().split('/').map(|part| if has_digit(part) { "" } else { part }).collect();
        Self {
            protocol: Protocol::Http,
            shape: format!("{} {host}", method.map_or("_OTHER", |index| METHODS[index])).into(),
            statement: FxBuildHasher.hash_one((method, route)),
            start_ns: at_ns,
            end_ns: at_ns,
            context,
            slots: http_slots(head, body),
            reply: Vec::new(),
            is_write: method.is_none_or(|index| index >= READING_METHODS),
            failed: false,
            is_refused: false,
            audience: Audience::Unsaid,
            is_streamed: false,
            is_part: false,
        }
    }

    pub fn on_response(&mut self, head: &Head) {
        self.is_streamed = head.says("content-type", "text/event-stream");
        self.failed = head.status >= 400;
        self.is_refused = matches!(head.status, 401 | 403 | 404);
        if head.says("cache-control", "private") || head.says("vary", "authorization") {
            self.audience = Audience::Private;
        } else if head.says("cache-control", "public") {
            self.audience = Audience::Public;
        }
    }

    /// What an event stream has brought so far.
    pub fn take_part(&mut self, end_ns: Nanos) -> Self {
        let reply = std::mem::take(&mut self.reply);
        Self {
            shape: self.shape.clone(),
            slots: self.slots.clone(),
            end_ns,
            reply,
            is_part: true,
            ..*self
        }
    }

    pub fn of_database(call: &DatabaseCall) -> Self {
        let mut slots = Vec::new();
        let mut previous = "";
        for slot in call.slots.iter().take(MAX_SLOTS) {
            let is_setting = slot.kind == SlotKind::Setting;
            let position = if is_setting { Position::Setting } else { Position::Parameter };
            let mut new = Slot::new(position, &slot.name, &slot.value);
            if call.protocol == Protocol::Redis && !is_setting {
                // A key's part is named by the part before it, and what the shape shows is fixed.
                new.naming = Naming::of(std::mem::replace(&mut previous, &slot.value));
                let mut shown = call.shape.split(|letter: char| ": /.|".contains(letter));
                if shown.any(|word| word == slot.value) {
                    continue;
                }
            }
            slots.push(new);
        }
        let mut reply = Vec::new();
        for cell in &call.reply {
            reply.extend(leaves(&cell.text).into_iter().map(|leaf| match leaf.name.as_deref() {
                Some("") => Leaf { name: Some(cell.name.as_ref().into()), ..leaf },
                _ => leaf,
            }));
        }
        Self {
            protocol: call.protocol,
            shape: call.shape.clone(),
            statement: call.statement,
            start_ns: call.start_ns,
            end_ns: call.end_ns,
            context: call.context,
            slots,
            reply,
            is_write: call.effect == Effect::Write,
            failed: call.failed,
            is_refused: false,
            audience: Audience::Unsaid,
            is_streamed: false,
            is_part: false,
        }
    }
}
