//! The tenant that each user's requests claim, and the tenants that are reported.

use super::{
    dimensions::Dimension,
    terms::{Term, term_of},
};
use crate::wire::users::{Envelope, Source, jwt_claim};
use skillspy_event::{
    Tenant,
    bounded::BoundedMap,
    facts::Fact,
    fingerprint::Fingerprinter,
    names::{Name, is_opaque},
    text::shorten,
};
use skillspy_observation::identity::{Field, FieldKind};
use std::{borrow::Cow, sync::Arc};

const MAX_USERS: usize = 1 << 14;
const MAX_NAME_CHARACTERS: usize = 128;
const USUAL_SOURCES: [&str; 5] =
    ["jwt:tid", "jwt:org_id", "jwt:tenant_id", "header:x-tenant-id", "header:x-org-id"];

pub struct Tenants {
    /// Those of `--tenant-from`, and then the usual ones.
    sources: Vec<Source>,
    claimed: BoundedMap<Arc<str>, Term, MAX_USERS>,
    /// One user of each claimed tenant.
    members: BoundedMap<Term, Arc<str>, MAX_USERS>,
    /// The number that was last reported for each user with a learnt tenant.
    learnt: BoundedMap<Arc<str>, u64, MAX_USERS>,
    /// A learnt tenant is a parameter of a query, which no output may show. So it gets a number.
    numbers: BoundedMap<Term, u64, MAX_USERS>,
    last_number: u64,
}

impl Default for Tenants {
    fn default() -> Self {
        Self::new(Vec::new())
    }
}

fn value_of<'a>(field: &Field, envelope: &Envelope<'a>) -> Option<Cow<'a, str>> {
    if field.place != FieldKind::Jwt {
        return envelope.value(field);
    }
    jwt_claim(envelope.head?.header("authorization")?, &field.name).map(Cow::from)
}

impl Tenants {
    pub fn new(mut sources: Vec<Source>) -> Self {
        sources.extend(USUAL_SOURCES.iter().filter_map(|source| source.parse().ok()));
        let (claimed, members, learnt, numbers) = Default::default();
        Self { sources, claimed, members, learnt, numbers, last_number: 0 }
    }

    /// Returns a fact if the request claims a tenant that its user has not had.
    pub fn read_claim(
        &mut self,
        user: &Arc<str>,
        envelope: &Envelope,
        fingerprinter: &Fingerprinter,
    ) -> Option<Fact> {
        let (source, name) = self.sources.iter().find_map(|source| {
            let parts = source.0.iter().map(|field| value_of(field, envelope));
            Some((source, parts.collect::<Option<Vec<_>>>()?.join("+")))
        })?;
        let term = term_of(&name);
        if self.claimed.refresh(user).is_some_and(|known| *known == term) {
            return None;
        }
        self.claimed.insert(user.clone(), term);
        self.members.insert(term, user.clone());
        self.learnt.remove(user);
        let may_be_secret = source.0.iter().any(|field| {
            let field = Name::of(&field.name);
            let is_named_so = field.is_identity() || field.has(&["tid"]);
            field.is_secret() || field.is_session() || (is_opaque(&name) && !is_named_so)
        });
        let name = if may_be_secret || name.len() > MAX_NAME_CHARACTERS {
            fingerprinter.label("tenant", &name)
        } else {
            shorten(&name, MAX_NAME_CHARACTERS).into()
        };
        let tenant = Tenant { name, source: source.to_string().into() };
        Some(Fact::Tenant { user: user.clone(), tenant: Some(tenant) })
    }

    pub fn claimed(&self, user: &str) -> Option<Term> {
        self.claimed.get(user).copied()
    }

    /// A user who claims the tenant with this name.
    pub fn member_of(&self, name: Term) -> Option<&Arc<str>> {
        self.members.get(&name).filter(|user| self.claimed(user) == Some(name))
    }

    /// Puts out the learnt tenants that have changed.
    pub fn report_learnt(&mut self, dimension: Option<&Dimension>, facts: &mut Vec<Fact>) {
        self.learnt.retain(|user, _| {
            let is_known = dimension.is_some_and(|dimension| dimension.usual(user).is_some());
            if !is_known {
                facts.push(Fact::Tenant { user: user.clone(), tenant: None });
            }
            is_known
        });
        let mut users = Vec::from_iter(dimension.into_iter().flat_map(Dimension::users));
        users.sort_unstable();
        for (user, value) in users {
            if self.claimed.contains_key(user) {
                continue;
            }
            let number = *self.numbers.get_or_insert_with(*value, || {
                self.last_number += 1;
                self.last_number
            });
            if let Some(known) = self.learnt.try_get_or_insert_with(user.clone(), || 0)
                && std::mem::replace(known, number) != number
            {
                let tenant =
                    Tenant { name: format!("t-{number}").into(), source: Tenant::LEARNT.into() };
                facts.push(Fact::Tenant { user: user.clone(), tenant: Some(tenant) });
            }
        }
    }
}
