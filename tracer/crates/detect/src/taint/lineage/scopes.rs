//! Whose scope a call ran under, and how two users are related.

use super::{
    dimensions::Dimensions,
    origins::{BearerKind, HashedSlot, Origin, Origins},
    outbound::Position,
    tenants::Tenants,
    terms::Term,
};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Relation {
    /// They are one user, or are known to share a tenant.
    Teammates,
    /// They are known to be in different tenants.
    OtherTenant,
    /// The second is in a tenant, and the first's is yet to be learnt.
    Undecided,
    /// Nothing says that they share a tenant.
    Strangers,
}

/// The user whose scope a call has, and what shows that.
#[derive(Clone, Copy)]
pub struct Owner<'a> {
    pub user: &'a Arc<str>,
    pub position: Position,
    pub is_credential: bool,
    /// The scope was learnt from the calls, and is no name or credential that the user sent.
    pub is_learnt: bool,
}

/// How a call's scope stands to a user.
#[derive(Clone, Copy)]
pub enum Standing<'a> {
    /// The call has no scope, as far as is known.
    Unscoped,
    Own,
    Teammates(Owner<'a>),
    Foreign(Owner<'a>),
    /// It is someone's, and the user's own scope is not known yet.
    Undecided(Owner<'a>),
}

#[derive(Default)]
pub struct Scopes {
    pub dimensions: Dimensions,
    pub tenants: Tenants,
}

impl<'a> Standing<'a> {
    pub fn foreign(self) -> Option<Owner<'a>> {
        if let Self::Foreign(owner) = self { Some(owner) } else { None }
    }
}

impl Scopes {
    pub fn relation(&self, user: &str, other: &str) -> Relation {
        let learnt = |user| self.dimensions.tenants()?.usual(user);
        let claims = self.tenants.claimed(user).zip(self.tenants.claimed(other));
        match claims.or(learnt(user).zip(learnt(other))) {
            _ if user == other => Relation::Teammates,
            Some((one, two)) if one == two => Relation::Teammates,
            Some(_) => Relation::OtherTenant,
            None if learnt(other).is_some() => Relation::Undecided,
            None => Relation::Strangers,
        }
    }

    pub fn standing<'a>(
        &'a self,
        origin: &'a Origin,
        user: &str,
        origins: &Origins,
    ) -> Standing<'a> {
        let bearers = || {
            let with_slots =
                origin.bearers.iter().map(|bearer| (bearer, &origin.slots[bearer.slot]));
            with_slots
                .filter(|(bearer, slot)| bearer.kind == BearerKind::Credential || !slot.is_argument)
        };
        let by_relation =
            |owner: Owner<'a>, is_own_scope_known: bool| match self.relation(user, owner.user) {
                Relation::Teammates => Standing::Teammates(owner),
                Relation::OtherTenant => Standing::Foreign(owner),
                Relation::Strangers if is_own_scope_known => Standing::Foreign(owner),
                Relation::Strangers | Relation::Undecided => Standing::Undecided(owner),
            };

        // Upstream checks a credential, so whatever it returns for one is its bearer's to see.
        let credentials = bearers().filter(|(bearer, _)| bearer.kind == BearerKind::Credential);
        if let Some((bearer, slot)) = credentials.min_by_key(|(bearer, _)| *bearer.user != *user) {
            let owner = Owner {
                user: &bearer.user,
                position: slot.position,
                is_credential: true,
                is_learnt: false,
            };
            return if *bearer.user == *user { Standing::Own } else { by_relation(owner, true) };
        }

        // A tenant's scope decides. Of the others, one that is the user's own is enough.
        let (mut is_own, mut other) = (false, None);
        for (bearer, slot) in bearers() {
            let owner = Owner {
                user: &bearer.user,
                position: slot.position,
                is_credential: false,
                is_learnt: false,
            };
            if bearer.kind == BearerKind::Tenant && self.tenants.claimed(user) == Some(slot.value) {
                return Standing::Own;
            } else if bearer.kind == BearerKind::Tenant && self.tenants.claimed(user).is_some() {
                return Standing::Foreign(owner);
            } else if bearer.kind == BearerKind::Name {
                is_own |= *bearer.user == *user;
                other = other.or(Some(by_relation(owner, true)));
            }
        }
        for slot in origin.slots.iter().filter(|slot| !slot.is_argument) {
            let Some((dimension, is_tenant)) = self.dimensions.of(slot.id) else { continue };
            let usual = dimension.usual(user);
            let requester = origin.request.as_ref().map(|request| &request.user);
            // A value that is no one's usual one, such as a renewed token, is its requester's. One that
            // several users' calls carry is the service's own.
            let requester = requester.filter(|_| !self.dimensions.is_common(slot));
            let holder = dimension.holder(slot.value).or(requester);
            let is_users = usual == Some(slot.value)
                || holder.is_some_and(|holder| **holder == *user)
                || is_granted(slot.value, user, origins);
            match holder {
                _ if is_users && is_tenant => return Standing::Own,
                _ if is_users => is_own = true,
                Some(holder) => {
                    let is_credential = slot.position == Position::Credential;
                    let owner = Owner {
                        user: holder,
                        position: slot.position,
                        is_credential,
                        is_learnt: true,
                    };
                    let standing = by_relation(owner, usual.is_some());
                    // Settings come last. Under another's, a call with a scope of its own finds nothing.
                    let is_overruled = is_own && slot.position == Position::Setting;
                    if is_tenant && usual.is_some() && !is_overruled {
                        return standing;
                    }
                    other = other.or(Some(standing));
                }
                None => {}
            }
        }
        if is_own { Standing::Own } else { other.unwrap_or(Standing::Unscoped) }
    }

    /// Whether a call has a scope of its own, whoever's that is.
    pub fn is_scoped(&self, origin: &Origin) -> bool {
        let is_scope = |(index, slot): (usize, &HashedSlot)| {
            let is_borne = || origin.bearers.iter().any(|bearer| bearer.slot == index);
            slot.position != Position::Setting
                && !slot.is_argument
                && (self.dimensions.of(slot.id).is_some() || is_borne())
        };
        origin.slots.iter().enumerate().any(is_scope)
    }
}

/// A user may belong to several tenants. A call with their own credential or name then returns each id.
fn is_granted(value: Term, user: &str, origins: &Origins) -> bool {
    origins.readers(value).any(|(_, origin)| {
        origin.bearers.iter().any(|bearer| {
            *bearer.user == *user
                && bearer.kind != BearerKind::Tenant
                && !origin.slots[bearer.slot].is_argument
        })
    })
}
