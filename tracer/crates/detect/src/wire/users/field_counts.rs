//! Counts the values of each field that could name a user, and keeps none of them.

use super::{
    fields::{Envelope, jwt_payload},
    variety::may_name_callers,
};
use rustc_hash::{FxBuildHasher, FxHashSet};
use skillspy_event::{names::Name, redact::looks_generated};
use skillspy_observation::{
    identity::{Field, FieldKind},
    json::Json,
};
use std::{cmp::Reverse, collections::BTreeMap, hash::BuildHasher};

const MAX_FIELDS: usize = 256;
const MAX_VALUES: usize = 1 << 12;
const MAX_SEGMENTS: usize = 8;
/// These claims say when a token is valid, and not whose it is.
const CLAIMS_OF_THE_TOKEN: [&str; 5] = ["exp", "iat", "nbf", "jti", "auth_time"];

/// How many requests had a field, and with how many different values.
#[derive(Default)]
pub struct Tally {
    pub requests: u64,
    hashes: FxHashSet<u64>,
}

impl Tally {
    pub fn values(&self) -> u64 {
        self.hashes.len() as u64
    }
}

/// The tally of each field.
#[derive(Default)]
pub struct FieldCounts(BTreeMap<Field, Tally>);

impl FieldCounts {
    pub fn add(&mut self, envelope: &Envelope) {
        for (field, value) in &envelope.fields {
            self.count(field.clone(), value);
        }
        for (name, object) in envelope.param("arguments").map(Json::members).unwrap_or_default() {
            self.count_members(FieldKind::Arg, &format!("{name}."), object);
        }
        let Some(head) = envelope.head else { return };
        let payload = head.header("authorization").and_then(jwt_payload).unwrap_or_default();
        if let Some(claims) = Json::parse(&payload) {
            self.count_members(FieldKind::Jwt, "", claims);
        }
        for (index, segment) in head
            .path()
            .split('/')
            .filter(|segment| !segment.is_empty())
            .take(MAX_SEGMENTS)
            .enumerate()
        {
            self.count(Field::new(FieldKind::Path, &index.to_string()), segment);
        }
    }

    /// Those with the most values first. A path that never varies is only where the server is.
    pub fn fields(&self) -> Vec<(&Field, &Tally)> {
        let mut fields: Vec<_> = self
            .0
            .iter()
            .filter(|(field, tally)| field.place != FieldKind::Path || tally.values() > 1)
            .collect();
        fields
            .sort_by_key(|(_, tally)| (tally.values() == tally.requests, Reverse(tally.values())));
        fields
    }

    fn count_members(&mut self, kind: FieldKind, prefix: &str, object: Json) {
        for (name, value) in
            object.members().into_iter().filter(|(name, _)| !CLAIMS_OF_THE_TOKEN.contains(&&**name))
        {
            if let Some(value) = value.scalar() {
                self.count(Field::new(kind, &format!("{prefix}{name}")), &value);
            }
        }
    }

    fn count(&mut self, field: Field, value: &str) {
        let has_room = self.0.len() < MAX_FIELDS || self.0.contains_key(&field);
        if has_room
            && !looks_generated(&field.name)
            && may_name_callers(&field)
            && !Name::of(&field.name).is_per_request()
        {
            let tally = self.0.entry(field).or_default();
            tally.requests += 1;
            if tally.hashes.len() < MAX_VALUES {
                tally.hashes.insert(FxBuildHasher.hash_one(value));
            }
        }
    }
}
