//! What each user's requests write to one variable, and whether that depends on who writes.

use crate::taint::{calls::Call, values::Values};
use rustc_hash::FxBuildHasher;
use skillspy_event::{
    Seq,
    bounded::{BoundedMap, BoundedQueue},
    facts::RequestRef,
};
use skillspy_observation::Summary;
use std::{hash::BuildHasher, sync::Arc};

const MAX_USERS: usize = 64;
/// Each user is judged by this many of their latest requests, so a change of role is soon forgotten.
const MAX_REQUESTS: usize = 16;
/// Of a value, this many lines are compared, and as many traits.
const MAX_PARTS: usize = 16;
/// Room for the features of two large values, or of many small ones.
const MAX_FEATURES: usize = 4 * MAX_PARTS + 2;
/// One request in this many may lack a feature, since a watchpoint can miss a write.
const REQUESTS_PER_EXCEPTION: usize = 8;

/// How many requests a conclusion needs: from each of two users, and from both together.
#[derive(Clone, Copy)]
struct Quorum {
    each: usize,
    both: usize,
}

/// With only a write or two from each user, any value that changes would seem to go with its writer.
const FOR_WHOLE_VALUES: Quorum = Quorum { each: 3, both: 8 };
/// A value has many parts, so one of them goes with its writer by chance more often.
const FOR_PARTS: Quorum = Quorum { each: 7, both: 16 };
/// A suspicion costs only a watchpoint.
const FOR_SUSPICION: Quorum = Quorum { each: 2, both: 4 };

/// The hash of a whole value, of one of its lines, or of one of its traits.
type Feature = u32;

fn feature_of(part: impl std::hash::Hash) -> Feature {
    (FxBuildHasher.hash_one(part) >> 16) as Feature
}

/// One write, with its value reduced to hashes.
#[derive(Clone)]
pub struct Write {
    pub by: RequestRef,
    pub session: Option<Arc<str>>,
    /// The value has no text, like `null` or a boolean.
    pub is_blank: bool,
    pub is_number: bool,
    /// It has the own data of its writer, and of no one else.
    pub is_personal: bool,
    /// It is the name of the tool that wrote it.
    pub names_tool: bool,
    is_zero: bool,
    whole: Feature,
    parts: Vec<Feature>,
    /// The parts that are arguments of its request.
    arguments: Vec<Feature>,
}

impl Write {
    pub fn new(by: RequestRef, call: &Call, content: &Summary, values: &Values) -> Self {
        let lines = || content.text.lines().take(MAX_PARTS);
        let traits = (0..u128::BITS).filter(|bit| content.traits >> bit & 1 != 0).take(MAX_PARTS);
        let is_argument = |line: &&str| call.arguments.iter().any(|argument| argument == line);
        Self {
            session: call.session.clone(),
            is_blank: content.text.is_empty(),
            is_number: is_number(&content.text),
            is_personal: values.sole_owner_in(&content.text) == Some(&by.user),
            names_tool: content.text == *by.tool,
            is_zero: content.text == "0",
            whole: feature_of((content.hash, &content.text)),
            parts: lines().map(feature_of).chain(traits.map(feature_of)).collect(),
            arguments: lines().filter(is_argument).map(feature_of).collect(),
            by,
        }
    }

    pub fn has_same_value_as(&self, other: &Self) -> bool {
        self.whole == other.whole
    }

    /// Whether this text is one of the value's lines.
    pub fn has_line(&self, line: &str) -> bool {
        self.parts.contains(&feature_of(line))
    }

    fn has_argument_missing_from(&self, other: &Self) -> bool {
        self.arguments.iter().any(|argument| !other.parts.contains(argument))
    }

    /// Whether it has kept the arguments of an earlier write, as a list does that is copied to add to it.
    fn builds_on(&self, earlier: &Self) -> bool {
        let is_kept = |part: &Feature| self.parts.contains(part) && !self.arguments.contains(part);
        earlier.arguments.iter().any(is_kept)
    }
}

pub fn is_number(text: &str) -> bool {
    text.ends_with(|last: char| last.is_ascii_digit()) && text.parse::<f64>().is_ok()
}

/// All that one request wrote. A request often sets a variable, and later resets it.
struct RequestWrites {
    last: Write,
    features: BoundedQueue<Feature, MAX_FEATURES>,
    /// It replaced the value with one of its arguments.
    stored_argument: bool,
}

type Requests = BoundedQueue<RequestWrites, MAX_REQUESTS>;

/// The latest writes to one variable, by user.
#[derive(Default)]
pub struct Writers {
    by_user: BoundedMap<Arc<str>, Requests, MAX_USERS>,
    /// Some request has written two numbers other than 0, as when it counts itself in and out.
    is_gauge: bool,
}

impl Writers {
    /// `replaced` is the write before it, if that was seen.
    pub fn add(&mut self, write: Write, replaced: Option<&Write>) {
        let requests = self.by_user.get_or_insert_with(write.by.user.clone(), Requests::default);
        let position = requests.iter().rposition(|known| known.last.by.request == write.by.request);
        let earlier = position.and_then(|position| requests.remove(position));
        let counts = |write: &Write| write.is_number && !write.is_zero;
        self.is_gauge |= counts(&write) && earlier.as_ref().is_some_and(|own| counts(&own.last));

        let (mut features, mut stored_argument) =
            earlier.map(|own| (own.features, own.stored_argument)).unwrap_or_default();
        for &feature in [&write.whole].into_iter().chain(&write.parts) {
            features.try_push_unique(feature);
        }
        stored_argument |=
            !write.arguments.is_empty() && !replaced.is_some_and(|old| write.builds_on(old));
        requests.push(RequestWrites { last: write, features, stored_argument });
    }

    pub fn last_of_request(&self, user: &str, request: Seq) -> Option<&Write> {
        self.writes_of(user).find(|write| write.by.request == request)
    }

    /// The last write of each of a user's requests, the latest first.
    pub fn writes_of(&self, user: &str) -> impl Iterator<Item = &Write> {
        self.by_user.get(user).into_iter().flat_map(|all| all.iter().rev()).map(|one| &one.last)
    }

    /// Whether the two users have written through one and the same tool.
    pub fn share_a_tool(&self, one: &str, other: &str) -> bool {
        self.writes_of(one)
            .any(|left| self.writes_of(other).any(|right| left.by.tool == right.by.tool))
    }

    /// Whether the two values differ in something that one user always writes, and the other never.
    pub fn go_with_their_users(&self, one: &Write, other: &Write) -> bool {
        self.tell_users_apart(one, other, FOR_WHOLE_VALUES, FOR_PARTS)
    }

    /// The same on so few writes that it may be chance.
    pub fn may_go_with_their_users(&self, one: &Write, other: &Write) -> bool {
        self.tell_users_apart(one, other, FOR_SUSPICION, FOR_WHOLE_VALUES)
    }

    /// Whether both users keep storing their arguments here, and these two writes stored different ones.
    pub fn go_with_their_arguments(&self, one: &Write, other: &Write) -> bool {
        let Some((ones, others)) = self.requests_behind(one, other, FOR_WHOLE_VALUES) else {
            return false;
        };
        let stores = |requests: &Requests| {
            let storing = requests.iter().filter(|request| request.stored_argument).count();
            // The request that takes the value may clear the variable.
            let clearing =
                |request: &&RequestWrites| request.last.is_blank && !request.stored_argument;
            storing >= FOR_WHOLE_VALUES.each
                && is_nearly_all(storing + requests.iter().filter(clearing).count(), requests)
        };
        one.has_argument_missing_from(other)
            && other.has_argument_missing_from(one)
            && stores(ones)
            && stores(others)
    }

    fn tell_users_apart(&self, one: &Write, other: &Write, whole: Quorum, parts: Quorum) -> bool {
        [(one, other), (other, one)].into_iter().any(|(one, other)| {
            let is_mark = |feature: Feature, quorum| {
                self.requests_behind(one, other, quorum)
                    .is_some_and(|(ones, others)| marks(feature, ones, others))
            };
            is_mark(one.whole, whole) || one.parts.iter().any(|&part| is_mark(part, parts))
        })
    }

    fn requests_behind(
        &self,
        one: &Write,
        other: &Write,
        quorum: Quorum,
    ) -> Option<(&Requests, &Requests)> {
        let (ones, others) = (self.by_user.get(&one.by.user)?, self.by_user.get(&other.by.user)?);
        let is_enough =
            ones.len().min(others.len()) >= quorum.each && ones.len() + others.len() >= quorum.both;
        (is_enough && !(self.is_gauge && one.is_number)).then_some((ones, others))
    }
}

fn is_nearly_all(count: usize, requests: &Requests) -> bool {
    count + requests.len() / REQUESTS_PER_EXCEPTION >= requests.len()
}

/// Whether one user's requests write a feature, and the other's never do.
fn marks(feature: Feature, ones: &Requests, others: &Requests) -> bool {
    let has_it = |request: &&RequestWrites| request.features.contains(&feature);
    if others.iter().any(|request| has_it(&request)) {
        return false;
    }
    let times = || ones.iter().filter(has_it).map(|request| request.last.by.at_ns);
    let (Some(first_ns), Some(last_ns)) = (times().min(), times().max()) else { return false };
    // A value that changes with time does not come back. One that goes with a user does.
    let has_come_back =
        others.iter().any(|request| (first_ns..last_ns).contains(&request.last.by.at_ns));
    has_come_back && is_nearly_all(times().count(), ones)
}
