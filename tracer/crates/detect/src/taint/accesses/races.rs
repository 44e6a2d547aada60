//! Finds the reads at which a user gets another's value in place of the one that they wrote.
//!
//! The write and the read are in one request, or in two calls of one session. No data has to cross: it
//! is enough that the value depends on who wrote it.

use super::writers::{Write, Writers};
use crate::taint::{
    calls::Call,
    leaves::{Leaf, is_distinctive},
    waits::SECOND,
};
use skillspy_event::{
    Nanos, Seq,
    bounded::{BoundedMap, BoundedQueue},
    facts::{Overwrite, RequestRef},
    names::Name,
};
use skillspy_observation::PolledPlace;
use std::sync::Arc;
use tracing::debug;

const MAX_TOOLS: usize = 256;
/// A request reads a variable many times in a row, and this many can take turns at that.
const MAX_JUDGED: usize = 64;
/// A call follows up on one that is at most this old, which leaves a model time to think.
const FOLLOW_UP_NS: Nanos = 300 * SECOND;
/// Tools with these words report on the server as a whole, so they look at whoever's value came last.
const MONITORING: [&str; 9] = [
    "stats",
    "statistics",
    "metrics",
    "health",
    "healthz",
    "diagnostics",
    "debug",
    "ping",
    "usage",
];

/// Why two users' values are taken to depend on who wrote them.
#[derive(Clone, Copy, PartialEq)]
enum Dependence {
    OwnData,
    /// Each user keeps writing the same, such as a role.
    User,
    Arguments,
}

/// A call has read another user's value, and an earlier call of its session had written its own.
pub struct FollowUp {
    own: Write,
    other: Write,
    read: RequestRef,
}

/// What a read has shown.
pub enum Race {
    InRequest(Overwrite),
    /// It counts only once `Races::confirm` has seen the whole request.
    AcrossCalls(FollowUp),
}

/// The writes to one variable, against which its reads are judged.
#[derive(Default)]
pub struct Races {
    writers: Writers,
    /// The write whose value the variable holds, if its request is known.
    current: Option<Write>,
    /// The tools that write here, each with whether it has written a value that has text.
    writing_tools: BoundedMap<Arc<str>, bool, MAX_TOOLS>,
    /// The requests whose race has been found, each with whether it had written here itself.
    judged: BoundedQueue<(Seq, bool), MAX_JUDGED>,
}

impl Races {
    /// Returns whether the variable now looks as if its value depended on the writer.
    pub fn on_write(&mut self, write: Option<Write>) -> bool {
        let replaced = std::mem::replace(&mut self.current, write.clone());
        let Some(write) = write else { return false };
        *self.writing_tools.get_or_insert_with(write.by.tool.clone(), || false) |= !write.is_blank;
        self.writers.add(write.clone(), replaced.as_ref());
        replaced.is_some_and(|replaced| {
            replaced.by.user != write.by.user
                && (self.writers.may_go_with_their_users(&replaced, &write)
                    || self.writers.go_with_their_arguments(&replaced, &write))
        })
    }

    pub fn forget(&mut self) {
        self.current = None;
    }

    /// Whether the variable holds a value that has text.
    pub fn holds_text(&self) -> bool {
        self.current.as_ref().is_some_and(|write| !write.is_blank)
    }

    pub fn has_write_of(&self, by: &RequestRef) -> bool {
        self.writers.last_of_request(&by.user, by.request).is_some()
    }

    /// `call` has read the variable's current value.
    pub fn on_read(&mut self, read: &RequestRef, call: &Call, place: &PolledPlace) -> Option<Race> {
        let other = self.current.as_ref().filter(|other| other.by.user != read.user)?;
        let is_followed_up = |own: &&Write| {
            place.is_application
                && own.session == call.session
                && read.at_ns.saturating_sub(own.by.at_ns) < FOLLOW_UP_NS
        };
        let in_request = self.writers.last_of_request(&read.user, read.request);
        let own = in_request.or_else(|| self.writers.writes_of(&read.user).find(is_followed_up))?;
        let judged = (read.request, in_request.is_some());
        if own.has_same_value_as(other) || self.judged.contains(&judged) {
            return None;
        }
        let Some(dependence) = self.dependence(own, other, in_request.is_some(), place) else {
            debug!(
                request = read.request,
                overwriter = other.by.request,
                place = place.id,
                "an overwrite is not reported: its values do not depend on the user"
            );
            return None;
        };
        let race = if in_request.is_some() {
            Race::InRequest(overwrite(own, other, read, place))
        } else if Name::of(&read.tool).has(&MONITORING)
            || (dependence != Dependence::OwnData && is_getter_of(&read.tool, &other.by.tool))
        {
            debug!(request = read.request, place = place.id, "a read only shows a shared value");
            return None;
        } else {
            Race::AcrossCalls(FollowUp {
                own: own.clone(),
                other: other.clone(),
                read: read.clone(),
            })
        };
        self.judged.push(judged);
        Some(race)
    }

    /// Takes the call once it has been answered. Returns its race, unless it did without the value.
    pub fn confirm(
        &self,
        FollowUp { own, other, read }: FollowUp,
        call: &Call,
        reply: &[Leaf],
        place: &PolledPlace,
    ) -> Option<Overwrite> {
        let writes_such_values =
            self.writing_tools.get(call.tool()).is_some_and(|&has_text| has_text || other.is_blank);
        let is_own_line = |leaf: &Leaf| {
            is_distinctive(&leaf.text)
                && *leaf.text != **call.user()
                && own.has_line(&leaf.text)
                && !other.has_line(&leaf.text)
        };
        let reason = if !call.accepted {
            "it was refused, perhaps because the value was another's"
        } else if writes_such_values {
            "its tool writes there too, so it may only compare the value with its own"
        } else if reply.iter().any(is_own_line) {
            "its reply has the user's own value all the same"
        } else {
            return Some(overwrite(&own, &other, &read, place));
        };
        debug!(
            request = call.seq(),
            place = place.id,
            reason,
            "a read of another's value is no race"
        );
        None
    }

    fn dependence(
        &self,
        own: &Write,
        other: &Write,
        is_in_request: bool,
        place: &PolledPlace,
    ) -> Option<Dependence> {
        // Attribution can be wrong, so each value must belong to the user who seems to have written it.
        if own.is_personal && other.is_personal {
            return Some(Dependence::OwnData);
        }
        // A number inside a library's object is its bookkeeping, such as the index of a cache's newest entry.
        let is_named_by_application =
            place.is_application && place.reference.variable() == &*place.reference.path;
        if (own.is_number && !is_named_by_application) || own.names_tool || other.names_tool {
            return None;
        }
        // Where the users call different tools, a flag or a status may go with the tool.
        let could_go_with_tool = (own.is_blank && other.is_blank) || !is_in_request;
        if could_go_with_tool && !self.writers.share_a_tool(&own.by.user, &other.by.user) {
            None
        } else if self.writers.go_with_their_users(own, other) {
            Some(Dependence::User)
        } else {
            (place.is_application && self.writers.go_with_their_arguments(own, other))
                .then_some(Dependence::Arguments)
        }
    }
}

fn overwrite(own: &Write, other: &Write, read: &RequestRef, place: &PolledPlace) -> Overwrite {
    Overwrite {
        place: place.reference.clone(),
        write: own.by.clone(),
        overwrite: other.by.clone(),
        read: read.clone(),
    }
}

/// As `get_speed` is of `set_speed`.
fn is_getter_of(reader: &str, writer: &str) -> bool {
    reader.replacen("get", "set", 1) == writer
}
