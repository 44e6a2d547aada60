//! Takes in each upstream call that has ended, and later learns from the request that it was made for.

use super::{
    Lineage,
    cases::{Case, Subject},
    connections::{Setting, Use},
    linking::{Unlinked, is_argument, open_during},
    origins::{Bearer, BearerKind, HashedSlot, Origin, OriginId},
    outbound::{Naming, Outbound, Position, Slot},
    scopes::{Relation, Standing},
    terms::{Term, is_distinctive, pieces_of, term_of, values_of},
};
use crate::taint::{
    calls::{Call, Calls},
    leaves::Leaf,
    values::{Value, Values},
};
use rustc_hash::{FxBuildHasher, FxHashSet};
use skillspy_event::{
    calls::{Protocol, UpstreamTiming},
    facts::{Class, Privacy},
    names::Name,
};
use std::{hash::BuildHasher, sync::Arc};

/// Of a large reply, this many values are followed from its start, and as many again from the rest.
/// More would let a few large replies displace all others.
const FOLLOWED_VALUES: usize = 48;
/// A call is linked and compared by this many of its values.
const SAMPLED_VALUES: usize = 16;
/// A name or a value that is shorter than this equals an unrelated one too often.
const MIN_UNMISTAKABLE_BYTES: usize = 4;
/// A scope is short. A longer value is content.
const MAX_SCOPE_BYTES: usize = 4096;

fn is_small(value: &str) -> bool {
    value.len() < MIN_UNMISTAKABLE_BYTES
        || (value.len() < 2 * MIN_UNMISTAKABLE_BYTES && value.parse::<u32>().is_ok())
}

/// The values of a reply that are followed, each with its field, and how many it has in all.
fn followed_values(call: &Outbound) -> (Vec<(Term, u64)>, usize) {
    let mut seen = FxHashSet::default();
    // What a call carried itself, such as a search's words, says nothing of what it may read.
    if call.protocol != Protocol::Redis {
        for slot in call.slots.iter().filter(|slot| slot.value.len() <= MAX_SCOPE_BYTES) {
            pieces_of(&slot.value, &mut |piece| _ = seen.insert(piece.term));
        }
    }
    let mut values = Vec::new();
    for leaf in call.reply.iter().filter(|leaf| leaf.name.is_some()) {
        for text in leaf.text.split('\n') {
            values_of(text, &mut |piece| {
                if seen.insert(piece.term) {
                    let field =
                        FxBuildHasher.hash_one((call.statement, &leaf.name, piece.is_telling));
                    values.push((piece.term, field));
                }
            });
        }
    }
    let count = values.len();
    if count > 2 * FOLLOWED_VALUES {
        // The lowest hashes are the same values in every reply that has them.
        values[FOLLOWED_VALUES..].select_nth_unstable(FOLLOWED_VALUES);
        values.truncate(2 * FOLLOWED_VALUES);
    }
    (values, count)
}

fn bearer_kind(value: &Value, slot: &Slot) -> Option<BearerKind> {
    let is_whole = *value.text == *slot.value;
    match value.class {
        _ if value.is_public => None,
        Class::Credential => Some(BearerKind::Credential),
        _ if value.is_exchanged && slot.position == Position::Credential => {
            Some(BearerKind::Credential)
        }
        Class::Identity if is_whole && (!is_small(&slot.value) || slot.naming > Naming::Other) => {
            Some(BearerKind::Name)
        }
        _ => None,
    }
}

impl Lineage {
    pub(super) fn add_call(
        &mut self,
        call: Outbound,
        on_connection: Option<Use>,
        values: &mut Values,
        calls: &Calls,
    ) {
        let open: Vec<&Call> = open_during(call.start_ns, call.end_ns, calls).collect();
        let (mut bearers, mut inputs, mut senders) = (Vec::new(), Vec::new(), Vec::new());
        for (index, slot) in call.slots.iter().enumerate() {
            for value in values.find(&slot.value) {
                if let Some(kind) = bearer_kind(value, slot) {
                    bearers.push(Bearer { slot: index, user: value.owner().clone(), kind });
                } else if value.class == Class::Sent && !value.is_public {
                    inputs.push(term_of(&value.text));
                    // A value stays one user's if the other was shown it first, as each tenant's `INV-1001` is.
                    let is_others_too = |other: &&Call| {
                        other.user() != value.owner() && other.has_sent(&value.text)
                    };
                    if is_distinctive(&value.text) && !open.iter().any(is_others_too) {
                        senders.push(value.latest.request);
                    }
                }
            }
            if (slot.naming == Naming::Tenant || !is_small(&slot.value))
                && slot.value.len() <= MAX_SCOPE_BYTES
                && let Some(user) = self.scopes.tenants.member_of(term_of(&slot.value))
            {
                bearers.push(Bearer { slot: index, user: user.clone(), kind: BearerKind::Tenant });
            }
        }
        let (followed, count) = followed_values(&call);
        if call.is_part && followed.is_empty() {
            return;
        }
        let hashed = |slot: &Slot| HashedSlot {
            id: slot.id,
            value: term_of(&slot.value),
            position: slot.position,
            naming: slot.naming,
            is_argument: false,
            is_small: is_small(&slot.value),
        };
        let mut origin = Origin {
            protocol: call.protocol,
            shape: call.shape.clone(),
            statement: call.statement,
            key: 0,
            start_ns: call.start_ns,
            end_ns: call.end_ns,
            context: call.context,
            request: None,
            is_alone: false,
            slots: call.slots.iter().map(hashed).collect(),
            has_unknown_setting: on_connection
                .as_ref()
                .is_some_and(|used| used.has_unknown_setting),
            bearers,
            audience: call.audience,
            values: followed.len(),
            is_sampled: count > followed.len(),
        };
        let texts = || call.slots.iter().map(|slot| slot.value.as_str());
        for (index, text) in texts().enumerate() {
            origin.slots[index].is_argument = self.is_from_arguments(&origin, index, text, &open);
        }
        let fixed = origin
            .slots
            .iter()
            .filter(|slot| !slot.is_argument && slot.naming != Naming::Preference);
        origin.key =
            fixed.fold(call.statement, |hash, slot| FxBuildHasher.hash_one((hash, slot.value)));
        let bearer = origin.bearers.iter().find(|bearer| bearer.kind == BearerKind::Credential);
        let bearers_request =
            bearer.and_then(|bearer| open.iter().find(|open| *open.user() == bearer.user));
        let id = self.origins.add(origin);

        for &input in inputs.iter().filter(|_| call.is_write) {
            self.origins.mention(input, 0, id, true);
        }
        let results = self.follow_reply(&call, id, &followed, values);
        if let Some(request) = bearers_request.filter(|_| call.protocol == Protocol::Http) {
            follow_exchanged_tokens(&call, request, values);
        }
        let is_personal =
            |leaf: &Leaf| leaf.name.as_deref().is_some_and(|name| Name::of(name).is_identity());
        let unlinked = Unlinked {
            origin: id,
            end_ns: call.end_ns,
            is_part: call.is_part,
            failed: call.failed,
            is_refused: call.is_refused,
            values: followed.iter().take(SAMPLED_VALUES).map(|value| value.0).collect(),
            is_personal: call.protocol == Protocol::Http
                && call.reply.iter().take(SAMPLED_VALUES).any(is_personal),
            results,
            senders,
            candidates: open.iter().map(|request| (request.seq(), false)).collect(),
            slots: call.slots.into_iter().map(|slot| slot.value).collect(),
            on_connection,
        };
        if let Some(oldest) = self.linker.add(unlinked) {
            self.link(oldest, values, calls);
        }
    }

    /// Indexes what a call returned. Returns those among it that are results of earlier replies.
    fn follow_reply(
        &mut self,
        call: &Outbound,
        id: OriginId,
        followed: &[(Term, u64)],
        values: &mut Values,
    ) -> Vec<Arc<str>> {
        let mut done: FxHashSet<Term> = followed.iter().map(|value| value.0).collect();
        // One string's first words may stand in the middle of another.
        let mut known = Vec::new();
        for leaf in &call.reply {
            pieces_of(&leaf.text, &mut |piece| {
                if self.origins.has(piece.term) && done.insert(piece.term) {
                    known.push((piece.term, 0));
                }
            });
        }
        let mut results = Vec::new();
        for text in values.find_texts(&Leaf::joined(&call.reply)) {
            let Some(class) = values.note_fetched(&text, call.protocol != Protocol::Http) else {
                continue;
            };
            if class == Class::Result {
                results.push(text);
            } else if done.insert(term_of(&text)) {
                known.push((term_of(&text), 0));
            }
        }
        for &(term, field) in followed.iter().chain(&known) {
            self.origins.mention(term, field, id, false);
        }
        results
    }

    /// Whether one of these requests gave the slot with this index as an argument.
    fn is_from_arguments(
        &self,
        origin: &Origin,
        index: usize,
        text: &str,
        requests: &[&Call],
    ) -> bool {
        // A user's own name or tenant is their scope, also where an argument is what names them.
        let is_own_name = |request: &Call| {
            origin.bearers.iter().any(|bearer| {
                bearer.slot == index
                    && self.scopes.relation(request.user(), &bearer.user) == Relation::Teammates
                    && (bearer.kind == BearerKind::Tenant || bearer.user == *request.user())
            })
        };
        let slot = &origin.slots[index];
        slot.position != Position::Credential
            && requests
                .iter()
                .any(|request| is_argument(text, slot.naming, request) && !is_own_name(request))
    }

    /// Whether a call with no scope looks the value up by an argument, as it does a town's position.
    fn is_looked_up(&self, slot: &HashedSlot) -> bool {
        slot.naming < Naming::Tenant
            && self.origins.readers(slot.value).any(|(_, lookup)| {
                lookup.slots.iter().any(|slot| slot.is_argument) && !self.scopes.is_scoped(lookup)
            })
    }

    pub(super) fn link(&mut self, call: Unlinked, values: &mut Values, calls: &Calls) {
        let Some(origin) = self.origins.get(call.origin) else { return };
        let fits = call.best_fits(origin, calls);
        let request =
            fits.last().copied().filter(|last| fits.iter().all(|fit| fit.user() == last.user()));
        let are_arguments: Vec<bool> = (origin.slots.iter().zip(&call.slots).enumerate())
            .map(|(index, (slot, text))| {
                self.is_from_arguments(origin, index, text, &fits) || self.is_looked_up(slot)
            })
            .collect();
        if !call.is_part {
            let timing = UpstreamTiming {
                protocol: origin.protocol,
                shape: origin.shape.clone(),
                at_ns: origin.start_ns,
                wall_ns: origin.end_ns.saturating_sub(origin.start_ns),
                queued_ns: 0,
                request: self.waiters.of(&call, origin, &fits),
                failed: call.failed,
            };
            self.timings.push(timing);
        }
        if let Some(origin) = self.origins.get_mut(call.origin) {
            origin.request = request.map(|request| request.start.at(origin.start_ns, None));
            origin.is_alone = request.is_some_and(|request| {
                let mut open = calls.during(request.start.at_ns, origin.start_ns);
                open.all(|other| other.user() == request.user())
            });
            for (slot, is_argument) in origin.slots.iter_mut().zip(are_arguments) {
                slot.is_argument = is_argument;
            }
        }
        if let Some(request) = request {
            self.learn_from_link(&call, request, calls);
        }
        if let Some(origin) = self.origins.get(call.origin) {
            self.privacy.add(origin, &call);
            self.publish_refetched(origin, &call, values);
        }
        self.origins.release(call.origin);
    }

    fn learn_from_link(&mut self, call: &Unlinked, request: &Call, calls: &Calls) {
        let Some(origin @ Origin { request: Some(linked), .. }) = self.origins.get(call.origin)
        else {
            return;
        };
        // Under load a link may be wrong, so a setting is inherited only if it is older than every likely request.
        let alike = call.candidates.iter().filter_map(|candidate| calls.get(candidate.0));
        let starts =
            alike.filter(|other| other.tool() == request.tool()).map(|other| other.start.at_ns);
        let earliest_ns = starts.min().unwrap_or(request.start.at_ns);
        let settings = || call.on_connection.iter().flat_map(|used| &used.settings);

        // A forwarded credential needs no learning, and would make a service's key in the same header
        // look like someone's too.
        let is_forwarded = |index: usize| {
            let mut bearers = origin.bearers.iter();
            bearers.any(|bearer| bearer.slot == index && bearer.kind == BearerKind::Credential)
        };
        for (index, slot) in origin.slots.iter().enumerate() {
            if slot.naming == Naming::Preference || is_forwarded(index) {
                continue;
            }
            let is_older = |setting: &Setting| {
                setting.set_ns < request.start.at_ns && setting.slot().id == slot.id
            };
            if slot.position != Position::Setting || !settings().any(is_older) {
                self.scopes.dimensions.add(slot, linked, origin.is_alone);
            }
        }

        let mut subjects = Vec::new();
        if call.senders.contains(&request.seq()) {
            subjects.push(Subject::SentOut(call.origin));
        }
        if let Some(used) = &call.on_connection {
            self.connections.on_link(used, origin, request);
            if self.connections.affinity.follows_connection(
                origin.statement,
                used.connection,
                &linked.user,
            ) {
                subjects.push(Subject::FollowsConnection(call.origin, used.connection));
            }
            for setting in settings() {
                let in_place_of = (setting.set_ns >= earliest_ns).then(|| {
                    self.connections.unused_values(setting, request.start.at_ns, origin.start_ns)
                });
                let setter = self.connections.setter(used.connection, setting).cloned();
                // A newer setting was put down to this request only because its statement came next.
                let setter = setter.filter(|by| in_place_of.is_none() || by.user != linked.user);
                if setter.as_ref().is_none_or(|setter| setter.user != linked.user)
                    && in_place_of.as_ref().is_none_or(|values| !values.is_empty())
                {
                    let (origin, setting) = (call.origin, setting.clone());
                    subjects.push(Subject::Inherited { origin, setting, setter, in_place_of });
                }
            }
        }
        let reader = linked.clone();
        for subject in subjects {
            self.cases
                .open(Case::new(reader.clone(), request.start.at_ns, subject), &mut self.origins);
        }
    }

    /// A result that a second user has fetched with a right of their own is no one's secret.
    fn publish_refetched(&self, origin: &Origin, call: &Unlinked, values: &mut Values) {
        let fetcher = origin.request.as_ref().map(|request| &request.user);
        let standing = self.scopes.standing(origin, fetcher.map_or("", |user| user), &self.origins);
        if origin.is_cache() || !matches!(standing, Standing::Own | Standing::Unscoped) {
            return;
        }
        for text in &call.results {
            if values
                .get(text)
                .is_some_and(|value| Some(value.owner()) != fetcher && !value.is_exchanged)
            {
                values.publish(text, "another user's request fetched it too");
            }
        }
    }
}

/// A token that upstream gives for a user's credential stands for that user, unless others get it too.
fn follow_exchanged_tokens(call: &Outbound, request: &Call, values: &mut Values) {
    let is_token =
        |leaf: &&Leaf| leaf.name.as_deref().is_some_and(|name| Name::of(name).is_secret());
    let by = request.start.at(call.start_ns, None);
    for text in call.reply.iter().filter(is_token).flat_map(Leaf::values) {
        match values.add(text, Class::Result, &by) {
            Some(value) => {
                value.fetched = Some(Privacy::FetchedWithCredential);
                value.is_exchanged = true;
            }
            None => values.obtain(text, &by),
        }
    }
}
