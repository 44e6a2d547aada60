//! Judges the values in an output that upstream calls have returned.

use super::{
    cases::{FetchedValue, Verdict},
    judge::Judge,
    linking::open_during,
    origins::{Origin, OriginId},
    outbound::Position,
    scopes::{Owner, Standing},
    terms::Term,
};
use skillspy_event::{
    exposure::{Exposure, Reason, Route},
    facts::RequestRef,
};
use std::collections::BTreeMap;
use tracing::debug;

/// Plain words or short numbers are the same for two tenants by chance, but hardly two of one reply's.
const MIN_PLAIN_VALUES: usize = 2;

/// What the calls that returned a value say of the reader's right to it.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// None has returned it, or only a cache.
    Unknown,
    /// One was in the scope of the reader or of a teammate.
    Own,
    /// Calls under unrelated scopes have returned it.
    Common,
    Unscoped(&'a Origin),
    Undecided(&'a Origin),
    Foreign(OriginId, &'a Origin, Owner<'a>),
    /// As `Unknown` by the time of the output. A call under a foreign scope has returned it since.
    ForeignLater(OriginId, &'a Origin, Owner<'a>),
}

impl<'a> Judge<'a> {
    /// `earlier` had returned the value by the time of the output.
    pub fn source(&self, term: Term, earlier: &[OriginId]) -> Source<'a> {
        let origins = &self.lineage.origins;
        if origins.is_common(term) {
            return Source::Common;
        }
        let later = origins.readers(term).filter(|(id, _)| !earlier.contains(id));
        let all = earlier.iter().filter_map(|&id| Some((id, origins.get(id)?))).chain(later);
        let (mut is_own, mut unscoped, mut undecided) = (false, None, None);
        let mut foreign: Vec<(OriginId, &Origin, Owner)> = Vec::new();
        let (mut is_shared_with_reader, mut was_readers_before) = (false, false);
        for (id, origin) in all {
            match self.standing(origin) {
                Standing::Foreign(owner) | Standing::Undecided(owner)
                    if self.is_readers_other_call(origin, owner) =>
                {
                    is_shared_with_reader |= origin.is_alone && owner.position != Position::Setting;
                    was_readers_before = true;
                }
                // Teammates share data, but not credentials.
                Standing::Teammates(owner)
                    if owner.is_credential && self.is_readers_call(origin) =>
                {
                    foreign.push((id, origin, owner))
                }
                Standing::Own if origin.is_cache() => is_shared_with_reader = true,
                Standing::Own => is_own = true,
                Standing::Teammates(_) => is_shared_with_reader = true,
                Standing::Unscoped if origin.is_cache() => {}
                Standing::Unscoped if self.lineage.connections.hides_scope(origin) => {}
                Standing::Unscoped => unscoped = unscoped.or(Some(origin)),
                Standing::Undecided(_) => undecided = undecided.or(Some(origin)),
                Standing::Foreign(owner) => foreign.push((id, origin, owner)),
            }
        }
        let is_foreign_to = |origin: &Origin, owner: &Owner| {
            self.lineage.scopes.standing(origin, owner.user, origins).foreign().is_some()
        };
        let primary = || foreign.iter().filter(|(_, origin, _)| !origin.is_cache());
        let are_unrelated = primary().any(|(_, one, first)| {
            primary()
                .any(|(_, other, second)| is_foreign_to(one, second) && is_foreign_to(other, first))
        });
        if are_unrelated
            || (is_own && primary().any(|(_, origin, _)| self.standing(origin).foreign().is_some()))
        {
            return Source::Common;
        }
        // In a frequent race many calls of one user have the wrong scope, so one does not explain another.
        is_shared_with_reader |=
            was_readers_before && !primary().any(|(_, origin, _)| self.is_during_request(origin));
        let later = primary().next().copied();
        let best = foreign.into_iter().filter(|(id, ..)| earlier.contains(id));
        let best =
            best.min_by_key(|(_, origin, _)| (origin.is_cache(), !self.is_during_request(origin)));
        match (unscoped, undecided, best) {
            _ if is_own || is_shared_with_reader => Source::Own,
            (Some(origin), ..) => Source::Unscoped(origin),
            (_, Some(origin), _) => Source::Undecided(origin),
            (.., Some((id, origin, owner))) => Source::Foreign(id, origin, owner),
            _ => later.map_or(Source::Unknown, |(id, origin, owner)| {
                Source::ForeignLater(id, origin, owner)
            }),
        }
    }

    /// `unknown` counts the output's telling values that came from nowhere that was seen.
    pub fn fetched_values(&self, values: &[FetchedValue], mut unknown: usize) -> Verdict {
        let mut verdict = Verdict::Explained;
        let mut by_call: BTreeMap<OriginId, (&Origin, Owner, Vec<&FetchedValue>)> = BTreeMap::new();
        for value in values {
            match self.source(value.term, &value.origins) {
                Source::Unknown | Source::Undecided(_) if value.is_from_old_entry => {
                    unknown += usize::from(value.is_telling);
                    verdict = verdict.or_graver(Verdict::OwnerUnknown);
                }
                Source::ForeignLater(id, origin, owner) if value.is_from_old_entry => {
                    verdict = verdict.or_graver(Verdict::OwnerUnknown);
                    by_call.entry(id).or_insert_with(|| (origin, owner, Vec::new())).2.push(value)
                }
                Source::Unknown | Source::ForeignLater(..) | Source::Own | Source::Common => {}
                Source::Unscoped(origin) if !self.lineage.privacy.is_learning(origin) => {}
                Source::Unscoped(_) => verdict = verdict.or_graver(Verdict::Learning),
                Source::Undecided(origin) => {
                    // The reader's own call is about to teach their scope, and a common word hides nothing.
                    let may_hide_leak = !self.is_during_request(origin) && self.is_strong(value);
                    verdict = verdict.or_graver(if may_hide_leak {
                        Verdict::Undecided
                    } else {
                        Verdict::Learning
                    });
                }
                Source::Foreign(id, origin, owner) => {
                    by_call.entry(id).or_insert_with(|| (origin, owner, Vec::new())).2.push(value)
                }
            }
        }
        let verdicts = by_call.into_iter().map(|(id, (origin, owner, values))| {
            self.foreign_call(id, origin, owner, &values, unknown)
        });
        verdicts.fold(verdict, Verdict::or_graver)
    }

    fn is_strong(&self, value: &FetchedValue) -> bool {
        !value.predates && !self.lineage.origins.is_in_common_field(value.term)
    }

    /// Judges the values that one call under a foreign scope gave to the output.
    fn foreign_call(
        &self,
        id: OriginId,
        origin: &'a Origin,
        owner: Owner<'a>,
        values: &[&FetchedValue],
        unknown: usize,
    ) -> Verdict {
        let request = self.reader.request;
        // The reader's own data may come from a cache that is older than the trace, and share a value
        // or two with anyone's. A leak is most of the output, or most of the call.
        let is_most = values.len() > unknown
            || 2 * values.len() > origin.values
            || (origin.is_sampled && values.len() >= MIN_PLAIN_VALUES);
        if !is_most {
            debug!(
                request,
                unknown, "an output is no exposure: most of it is from before the trace"
            );
            return Verdict::Explained;
        }
        let Some(mut reason) = self.lineage.privacy.reason(origin, owner) else {
            debug!(request, "an output is no exposure: upstream called it public");
            return Verdict::Explained;
        };
        let strong = || values.iter().filter(|value| self.is_strong(value));
        let mut is_weak =
            !strong().any(|value| value.is_telling) && strong().count() < MIN_PLAIN_VALUES;

        let route = self.route(&values[0].origins, Some((origin, owner)));
        let is_later = values[0].is_from_old_entry;
        if is_later {
            if is_weak || !matches!(route, Route::Cache(_)) {
                return Verdict::OwnerUnknown;
            }
            if !self.asks_the_same(origin, &values[0].origins) {
                reason = Reason::FetchedLater;
            }
        }
        let is_readers_call = matches!(route, Route::WrongScope | Route::WrongCredential);
        let concurrent = self.concurrent_owners(origin).next();
        if is_readers_call {
            // A user may have a second tenant. Only a request of the owner's can have swapped the two.
            is_weak =
                owner.is_learnt && concurrent.is_none() && owner.position != Position::Setting;
        }
        let writer = if is_readers_call || is_later { None } else { self.fetcher(origin) };
        let user = writer
            .as_ref()
            .map(|writer| &writer.user)
            .or(concurrent.filter(|_| is_readers_call).map(|call| call.user()));
        let mut to_place: Vec<&&FetchedValue> =
            values.iter().filter(|_| route == Route::Unseen).collect();
        to_place.sort_by_key(|value| !value.is_telling);
        let exposure = Exposure {
            owner: Some(user.unwrap_or(owner.user).clone()),
            call: Some(origin.shape.clone()),
            value: id.into(),
            is_weak,
            is_concurrent: concurrent.is_some(),
            writer,
            ..self.exposure(reason, route)
        };
        Verdict::Exposed(
            Box::new(exposure),
            to_place.into_iter().map(|value| value.text.clone()).collect(),
        )
    }

    /// Whether a call has an argument that one of these reads of a cache had in its key, as the call that
    /// fills the entry has.
    fn asks_the_same(&self, call: &Origin, reads: &[OriginId]) -> bool {
        let reads = reads.iter().filter_map(|id| self.lineage.origins.get(*id));
        let mut keys = reads.flat_map(|read| &read.slots).filter(|slot| slot.is_argument);
        keys.any(|key| call.slots.iter().any(|slot| slot.is_argument && slot.value == key.value))
    }

    /// The request of the scope's owner that made a call.
    fn fetcher(&self, origin: &Origin) -> Option<RequestRef> {
        let has_scope = |user: &str| {
            let standing = self.lineage.scopes.standing(origin, user, &self.lineage.origins);
            matches!(standing, Standing::Own) && *user != *self.reader.user
        };
        origin.request.clone().filter(|request| has_scope(&request.user)).or_else(|| {
            let mut open = open_during(origin.start_ns, origin.end_ns, self.calls)
                .filter(|call| has_scope(call.user()));
            let only = open.next()?;
            open.next().is_none().then(|| only.start.at(origin.start_ns, None))
        })
    }
}
