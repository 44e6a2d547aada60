//! Judges another user's input, name or credential in an output.

use super::{
    cases::{OwnValue, Verdict},
    fetched::Source,
    judge::Judge,
    origins::Origin,
    outbound::Position,
    scopes::Relation,
    terms::is_distinctive,
};
use skillspy_event::{
    exposure::{Exposure, Reason, Route},
    facts::Class,
};
use tracing::debug;

impl<'a> Judge<'a> {
    pub fn own_value(&self, value: &OwnValue) -> Verdict {
        let explained = |why: &'static str| {
            debug!(request = self.reader.request, value = value.id, why, "a value is no exposure");
            Verdict::Explained
        };
        let known = self.values.get(&value.text);
        if known.is_some_and(|known| known.is_public || *known.owner() == self.reader.user) {
            return explained("others have sent it too");
        }
        let source = self.source(value.term, &value.origins);
        let foreign = if let Source::Foreign(_, origin, owner) = source {
            Some((origin, owner))
        } else {
            None
        };
        let mut route = self.route(&value.origins, foreign);
        let mut reason = match value.class {
            Class::Credential => Reason::Credential,
            Class::Identity => Reason::Name,
            Class::Sent | Class::Result => Reason::Input,
        };
        let mut call = foreign.map(|(origin, _)| origin);

        if reason != Reason::Credential {
            let relation = self.lineage.scopes.relation(&self.reader.user, &value.writer.user);
            match source {
                _ if relation == Relation::Teammates => {
                    return explained("its owner is a teammate");
                }
                Source::Own | Source::Common => {
                    return explained("a call that the reader may make returned it");
                }
                Source::Unscoped(origin)
                    if reason == Reason::Name || !self.is_read_back(value, origin) =>
                {
                    return if self.lineage.privacy.is_learning(origin) {
                        Verdict::Learning
                    } else {
                        Verdict::Explained
                    };
                }
                Source::Unscoped(origin) => {
                    (reason, call) = (Reason::ReadBack, Some(origin));
                    if self.is_during_request(origin) {
                        route = Route::Unscoped;
                    }
                }
                Source::Undecided(origin) if self.is_during_request(origin) => {
                    return Verdict::Learning;
                }
                Source::Undecided(_) => return Verdict::Undecided,
                Source::Unknown | Source::ForeignLater(..)
                    if self.is_cached_under_one_key(value) =>
                {
                    return Verdict::Learning;
                }
                Source::Unknown | Source::ForeignLater(..) | Source::Foreign(..) => {}
            }
        }
        if route == Route::Unseen
            && value.is_stored
            && call.is_none()
            && reason != Reason::Credential
        {
            route = Route::Storage;
        }
        let exposure = Exposure {
            owner: Some(value.writer.user.clone()),
            writer: Some(value.writer.clone()),
            call: call.map(|origin| origin.shape.clone()),
            value: value.id,
            is_weak: foreign.is_none() && self.may_be_chance(value, &route),
            is_concurrent: value.is_concurrent,
            ..self.exposure(reason, route)
        };
        Verdict::Exposed(Box::new(exposure), Vec::new())
    }

    /// Whether the value may have been there before its owner sent it, as an id from a catalogue was.
    fn may_be_chance(&self, value: &OwnValue, route: &Route) -> bool {
        let inputs = &self.lineage.inputs;
        let is_plain = !is_distinctive(&value.text);
        match (value.class, value.argument) {
            (Class::Credential, _) => false,
            // A cached page may name its author.
            (Class::Identity, _) => is_plain || matches!(route, Route::Cache(_)),
            (_, Some(argument)) if inputs.is_menu(argument) => true,
            (_, Some(argument)) if inputs.is_reference(argument) => {
                is_plain || !value.is_concurrent
            }
            _ => is_plain,
        }
    }

    /// Whether a call with no scope read what the owner's call stored, and nothing ties the two together.
    fn is_read_back(&self, value: &OwnValue, read: &Origin) -> bool {
        let mut writes = self.lineage.origins.writers(value.term).peekable();
        let was_there_before = read.end_ns < value.sent_ns;
        !was_there_before
            && writes.peek().is_some()
            && writes.all(|(_, write)| shared_slots(read, write).next().is_none())
    }

    /// With one tenant in the trace, its part of a key cannot be learnt as a scope. It is steady, though.
    fn is_cached_under_one_key(&self, value: &OwnValue) -> bool {
        let (origins, dimensions) = (&self.lineage.origins, &self.lineage.scopes.dimensions);
        let mut reads = value.origins.iter().filter_map(|id| origins.get(*id));
        reads.any(|read| {
            let mut writes = origins.writers(value.term);
            writes
                .any(|(_, write)| shared_slots(read, write).any(|slot| dimensions.is_steady(slot)))
        })
    }
}

/// The slots of a read whose values a write had too, such as a tenant, a project or a service's key.
fn shared_slots<'a>(read: &'a Origin, write: &'a Origin) -> impl Iterator<Item = u64> {
    let given = |origin: &'a Origin| {
        origin.slots.iter().filter(|slot| !slot.is_argument && slot.position != Position::Host)
    };
    given(read)
        .filter(move |slot| given(write).any(|other| other.value == slot.value))
        .map(|slot| slot.id)
}
