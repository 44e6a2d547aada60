//! Decides a case by what is known of the scopes now. Outputs are judged in `fetched` and `own_data`.

use super::{
    Lineage,
    cases::{Case, Subject, Verdict},
    connections::Setting,
    origins::{Origin, OriginId},
    outbound::Position,
    scopes::{Owner, Relation, Standing},
    terms::Term,
};
use crate::taint::{
    calls::{Call, Calls},
    values::Values,
};
use skillspy_event::{
    Nanos,
    exposure::{Exposure, Reason, Route},
    facts::{PlaceRef, RequestRef},
    redact::looks_generated,
};
use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

/// One case, with all the evidence that bears on it.
#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub lineage: &'a Lineage,
    pub calls: &'a Calls,
    pub values: &'a Values,
    pub reader: &'a RequestRef,
    /// When the reader's request began.
    pub began_ns: Nanos,
}

impl Verdict {
    /// The user whose data it surely exposes.
    fn owner(&self) -> Option<Arc<str>> {
        let Self::Exposed(exposure, _) = self else { return None };
        exposure.owner.clone().filter(|_| !exposure.is_weak)
    }

    /// Of two verdicts on one output, the one that says more against it.
    pub fn or_graver(self, other: Self) -> Self {
        let rank = |verdict: &Self| match verdict {
            Self::Explained => (0, None),
            Self::OwnerUnknown => (1, None),
            Self::Learning => (2, None),
            Self::Exposed(exposure, _) if exposure.is_weak => (3, None),
            Self::Undecided => (4, None),
            Self::Exposed(exposure, _) => {
                let is_proven = !matches!(exposure.reason, Reason::ReadBack | Reason::Scoped);
                (5, Some((is_proven, exposure.route != Route::Storage, Reverse(exposure.reason))))
            }
        };
        if rank(&other) > rank(&self) { other } else { self }
    }
}

pub fn judge(case: &Case, lineage: &Lineage, values: &Values, calls: &Calls) -> Verdict {
    let judge = Judge { lineage, calls, values, reader: &case.reader, began_ns: case.began_ns };
    let origin = |id: &OriginId| lineage.origins.get(*id);
    let verdict = match &case.subject {
        Subject::Output { fetched, own, unknown } => {
            let verdicts = Vec::from_iter(own.iter().map(|value| judge.own_value(value)));
            let owners: BTreeSet<Arc<str>> = verdicts.iter().filter_map(Verdict::owner).collect();
            let fetched = judge.fetched_values(fetched, *unknown);
            let mut verdict = verdicts.into_iter().fold(fetched, Verdict::or_graver);
            if let Verdict::Exposed(exposure, _) = &mut verdict {
                let is_other = |owner: &Arc<str>| Some(owner) != exposure.owner.as_ref();
                exposure.other_owners = owners.into_iter().filter(is_other).collect();
            }
            Some(verdict)
        }
        Subject::SentOut(id) => origin(id).map(|origin| judge.sent_out(origin)),
        Subject::Inherited { origin: id, setting, setter, in_place_of } => {
            origin(id).map(|origin| {
                judge.inherited(origin, setting, setter.as_ref(), in_place_of.as_deref())
            })
        }
        Subject::FollowsConnection(id, connection) => {
            origin(id).map(|origin| judge.follows_connection(origin, *connection))
        }
    };
    // Evidence that has been forgotten since must not change a verdict.
    let is_forgotten = calls.get(case.reader.request).is_none()
        || case.origins().iter().any(|id| origin(id).is_none());
    match (case.earlier_exposure(), verdict) {
        (
            Some(earlier),
            None | Some(Verdict::Exposed(..) | Verdict::Learning | Verdict::OwnerUnknown),
        ) if is_forgotten => Verdict::Exposed(Box::new(earlier.clone()), Vec::new()),
        (_, verdict) => verdict.unwrap_or(Verdict::Explained),
    }
}

impl<'a> Judge<'a> {
    pub fn standing(&self, origin: &'a Origin) -> Standing<'a> {
        self.lineage.scopes.standing(origin, &self.reader.user, &self.lineage.origins)
    }

    /// Whether another request of the reader's made this call, under a learnt scope that is not their usual one.
    /// They may have a second tenant. If the call was wrong instead, it has a case of its own.
    pub fn is_readers_other_call(&self, origin: &Origin, owner: Owner) -> bool {
        owner.is_learnt
            && !self.is_during_request(origin)
            && origin.request.as_ref().is_some_and(|request| request.user == self.reader.user)
    }

    pub fn is_linked_to_reader(&self, origin: &Origin) -> bool {
        origin.request.as_ref().is_some_and(|by| by.request == self.reader.request)
    }

    pub fn is_during_request(&self, origin: &Origin) -> bool {
        origin.is_within(self.began_ns, self.reader.at_ns)
    }

    /// An exposure of the reader's with nothing more known of it.
    pub fn exposure(&self, reason: Reason, route: Route) -> Exposure {
        Exposure {
            id: 0,
            reader: self.reader.clone(),
            owner: None,
            other_owners: Vec::new(),
            writer: None,
            reason,
            route,
            call: None,
            value: 0,
            is_weak: false,
            is_concurrent: false,
        }
    }

    /// The requests of those whose scope a call has, which were in flight together with the reader's.
    pub fn concurrent_owners(&self, origin: &'a Origin) -> impl Iterator<Item = &'a Call> {
        let Lineage { scopes, origins, .. } = self.lineage;
        self.calls.during(self.began_ns, self.reader.at_ns).filter(move |call| {
            *call.user() != self.reader.user
                && matches!(scopes.standing(origin, call.user(), origins), Standing::Own)
        })
    }

    /// Whether the reader's request made this call, where it did not just share the owner's result.
    pub fn is_readers_call(&self, origin: &'a Origin) -> bool {
        if !self.is_during_request(origin) {
            return false;
        }
        let owners: Vec<&Call> = self.concurrent_owners(origin).collect();
        if origin.context == Some(self.reader.request)
            || !owners.iter().any(|owner| owner.overlaps(origin.start_ns, origin.start_ns))
        {
            return true;
        }
        // The scope was used more often than its owners' requests call for.
        let from_ns = owners.iter().map(|owner| owner.start.at_ns).fold(self.began_ns, u64::min);
        let to_ns =
            owners.iter().filter_map(|owner| owner.end_ns).fold(self.reader.at_ns, u64::max);
        let alike = owners.iter().filter(|owner| *owner.tool() == self.reader.tool).count();
        self.lineage.origins.count_alike(origin.key, from_ns, to_ns) > alike.max(1)
    }

    /// The way by which a value reached the reader. `origins` returned it, and `foreign` is one of them.
    pub fn route(&self, origins: &[OriginId], foreign: Option<(&'a Origin, Owner)>) -> Route {
        if let Some((origin, owner)) = foreign
            // A setting comes with the connection, so the owner's requests say nothing of who made the call.
            && (self.is_readers_call(origin)
                || (owner.position == Position::Setting && self.is_linked_to_reader(origin)))
        {
            return if owner.is_credential { Route::WrongCredential } else { Route::WrongScope };
        }
        let origins = origins.iter().filter_map(|id| self.lineage.origins.get(*id));
        let caches = origins.filter(|origin| {
            let may_be_readers =
                origin.request.as_ref().is_none_or(|by| by.user == self.reader.user);
            origin.is_cache() && self.is_during_request(origin) && may_be_readers
        });
        // The owner may read the value from another cache meanwhile. A hit is answered at once, so the
        // reader's is the last of those that are not known to be another request's.
        let cache = caches.max_by_key(|origin| {
            let request = origin.request.as_ref().map(|by| by.request).or(origin.context);
            (request.is_none_or(|request| request == self.reader.request), origin.end_ns)
        });
        match cache.map(|cache| (cache, self.standing(cache))) {
            Some((cache, Standing::Unscoped)) => {
                let key = cache.shape.split_once(' ').map_or(&*cache.shape, |(_, key)| key);
                Route::Cache(place_outside(cache, key))
            }
            Some((cache, Standing::Foreign(_))) if self.is_readers_call(cache) => Route::WrongScope,
            _ => Route::Unseen,
        }
    }

    fn sent_out(&self, origin: &'a Origin) -> Verdict {
        let Lineage { scopes, privacy, .. } = self.lineage;
        let owner = match self.standing(origin) {
            Standing::Foreign(owner) => owner,
            Standing::Undecided(_) => return Verdict::Learning,
            Standing::Unscoped if privacy.is_learning(origin) => return Verdict::Learning,
            _ => return Verdict::Explained,
        };
        // A call may name another user as its addressee. `upstream` judges the credentials that users send,
        // and `inherited` the settings.
        let is_other_tenant =
            scopes.relation(&self.reader.user, owner.user) == Relation::OtherTenant;
        let is_scope = owner.is_learnt || (is_other_tenant && !owner.is_credential);
        let Some(other) = self
            .concurrent_owners(origin)
            .next()
            .filter(|_| is_scope && owner.position != Position::Setting)
        else {
            return Verdict::Explained;
        };
        let route = if owner.is_credential { Route::WrongCredential } else { Route::WrongScope };
        let exposure = Exposure {
            owner: Some(other.user().clone()),
            call: Some(origin.shape.clone()),
            is_concurrent: true,
            ..self.exposure(Reason::SentOut, route)
        };
        Verdict::Exposed(Box::new(exposure), Vec::new())
    }

    fn inherited(
        &self,
        origin: &Origin,
        setting: &Setting,
        setter: Option<&RequestRef>,
        in_place_of: Option<&[Term]>,
    ) -> Verdict {
        let Lineage { scopes, connections, .. } = self.lineage;
        let user = &self.reader.user;
        let dimension = scopes.dimensions.of(setting.slot().id).map(|found| found.0);
        let holder = dimension.and_then(|dimension| dimension.holder(setting.term()));
        let Some(owner) = setter.map(|setter| &setter.user).or(holder) else {
            return Verdict::Learning;
        };
        if scopes.is_scoped(origin)
            || scopes.relation(user, owner) == Relation::Teammates
            || dimension.is_some_and(|dimension| dimension.usual(user) == Some(setting.term()))
        {
            return Verdict::Explained;
        }
        if let Some(unused) = in_place_of {
            match dimension.and_then(|dimension| dimension.usual(user)) {
                None => return Verdict::Learning,
                // The request has set the wrong value itself, which is no fault of the pool's.
                Some(own) if !unused.contains(&own) => return Verdict::Explained,
                Some(_) => {}
            }
        }
        if !connections.matters(origin.statement, &setting.name, user) {
            return Verdict::Learning;
        }
        // An application chooses its settings' names, and may put data in them.
        let name = if looks_generated(&setting.name) { "setting" } else { &setting.name };
        let exposure = Exposure {
            owner: Some(owner.clone()),
            writer: setter.cloned(),
            call: Some(origin.shape.clone()),
            ..self.exposure(Reason::Setting, Route::Connection(place_outside(origin, name)))
        };
        Verdict::Exposed(Box::new(exposure), Vec::new())
    }

    fn follows_connection(&self, origin: &Origin, connection: u64) -> Verdict {
        let Lineage { scopes, connections, .. } = self.lineage;
        if scopes.is_scoped(origin)
            || !connections.affinity.follows_connection(
                origin.statement,
                connection,
                &self.reader.user,
            )
        {
            return Verdict::Explained;
        }
        let relation = |other: &Arc<str>| scopes.relation(&self.reader.user, other);
        let strangers =
            connections.users(connection).filter(|other| relation(other) != Relation::Teammates);
        let exposure = Exposure {
            owner: strangers.max_by_key(|other| relation(other) == Relation::OtherTenant).cloned(),
            call: Some(origin.shape.clone()),
            ..self.exposure(
                Reason::FollowsConnection,
                Route::Connection(place_outside(origin, "connection")),
            )
        };
        Verdict::Exposed(Box::new(exposure), Vec::new())
    }
}

fn place_outside(origin: &Origin, name: &str) -> Arc<PlaceRef> {
    Arc::new(PlaceRef::outside(&format!("{} {name}", origin.protocol.name())))
}
