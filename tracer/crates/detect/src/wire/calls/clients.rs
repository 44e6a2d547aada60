//! Finds a request to stand for the user of a message that is neither a request nor its reply.
//!
//! All that follows knows a user only by their requests.

use skillspy_event::{ANONYMOUS, Seq, UserSource, bounded::BoundedMap};
use skillspy_observation::identity::Identity;
use std::sync::Arc;

/// As many as `Users` remembers.
const MAX_REMEMBERED: usize = 1 << 14;
/// Taint tracking forgets a request once twice as many have followed it.
const MAX_REQUESTS_SINCE: Seq = 1 << 13;

/// A request, and whose it is.
#[derive(Clone)]
pub struct Anchor {
    pub seq: Seq,
    pub identity: Identity,
}

/// Whom a message is from, or for.
pub enum Party {
    Known(Anchor),
    /// They have no request that is still remembered.
    Idle(Identity),
    Unknown,
}

impl Party {
    pub fn of(anchor: &Anchor, last_seq: Seq) -> Self {
        match anchor.seq + MAX_REQUESTS_SINCE > last_seq {
            true => Self::Known(anchor.clone()),
            false => Self::Idle(anchor.identity.clone()),
        }
    }

    pub fn user(&self) -> Option<&Arc<str>> {
        match self {
            Self::Known(Anchor { identity, .. }) | Self::Idle(identity) => {
                Some(&identity.caller.user)
            }
            Self::Unknown => None,
        }
    }
}

/// Who is at the other end of a response, of a WebSocket or of stdio.
#[derive(Default)]
pub struct Client {
    /// As the head that opened it says.
    pub opener: Option<Identity>,
    /// The latest request that came on it.
    pub latest: Option<Anchor>,
    /// Requests of several users have come on it, so it is a gateway.
    pub is_shared: bool,
}

impl Client {
    pub fn add(&mut self, seq: Seq, identity: &Identity) {
        if let Some(Anchor { identity: Identity { caller: earlier, .. }, .. }) = &self.latest
            && !earlier.is_channel()
        {
            // Requests such as `ping` have no place for an argument that names a user.
            if identity.caller.is_channel() {
                return;
            }
            self.is_shared |= earlier.user != identity.caller.user;
        }
        self.latest = Some(Anchor { seq, identity: identity.clone() });
    }
}

/// The latest MCP request of each user and of each session.
#[derive(Default)]
pub struct LatestRequests {
    by_user: BoundedMap<Arc<str>, Anchor, MAX_REMEMBERED>,
    by_session: BoundedMap<Arc<str>, Anchor, MAX_REMEMBERED>,
    /// What named the user of the last request.
    source: Option<UserSource>,
}

impl LatestRequests {
    pub fn add(&mut self, seq: Seq, identity: &Identity) {
        let (caller, anchor) = (&identity.caller, Anchor { seq, identity: identity.clone() });
        if let Some(session) = &caller.session {
            self.by_session.insert(session.clone(), anchor.clone());
        }
        self.by_user.insert(caller.user.clone(), anchor);
        self.source = Some(caller.user_source.clone());
    }

    /// `identity` is from a head, and so lacks what only a request's `params` would say.
    pub fn find(&self, identity: &Identity, last_seq: Seq) -> Party {
        let caller = &identity.caller;
        // With a name of the same kind and another value, someone else is using the session.
        let is_same_person = |anchor: &&Anchor| {
            let known = &anchor.identity.caller;
            known.user == caller.user || known.user_source != caller.user_source
        };
        let in_session = caller.session.as_ref().and_then(|session| self.by_session.get(session));
        match in_session.filter(is_same_person).or_else(|| self.by_user.get(&caller.user)) {
            Some(anchor) => Party::of(anchor, last_seq),
            None if self.would_name_alike(identity) => Party::Idle(identity.clone()),
            None => Party::Unknown,
        }
    }

    /// One person under two names would seem to get someone else's data.
    fn would_name_alike(&self, Identity { caller, .. }: &Identity) -> bool {
        match &self.source {
            _ if &*caller.user == ANONYMOUS => false,
            Some(source) if *source == caller.user_source => true,
            Some(UserSource::Argument | UserSource::Chosen(_)) => false,
            _ => !caller.is_channel(),
        }
    }
}
