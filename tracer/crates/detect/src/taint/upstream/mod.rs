//! The server's own HTTP calls: whom they are for, and whose credential they carry.
//!
//! This finds a wrong credential also where the call returns nothing that `lineage` could follow.

mod endpoints;
mod outgoing;

pub use outgoing::Outgoing;

use super::{
    calls::{Call, Calls},
    values::Values,
    waits,
};
use endpoints::Endpoints;
use skillspy_event::{
    Nanos,
    bounded::BoundedQueue,
    facts::{Credential, RequestRef, UpstreamCall},
};
use std::sync::Arc;
use tracing::debug;

/// When this many calls wait, all of them are judged early.
const MAX_WAITING: usize = 1 << 14;
const MAX_CREDENTIAL_USES: usize = 1 << 14;

/// A call that has not been judged.
struct Waiting {
    call: UpstreamCall,
    at_ns: Nanos,
    endpoint: u64,
    secret: Option<Arc<str>>,
}

/// The recent upstream calls.
#[derive(Default)]
pub struct Upstream {
    waiting: BoundedQueue<Waiting, MAX_WAITING>,
    endpoints: Endpoints,
    /// When a user's credential went out, and whose it was.
    credential_uses: BoundedQueue<(Nanos, Arc<str>), MAX_CREDENTIAL_USES>,
}

impl Upstream {
    pub fn is_backlog_full(&self) -> bool {
        self.waiting.is_full()
    }

    pub fn judge_later(&mut self, Outgoing { call, at_ns, endpoint, secret, .. }: Outgoing) {
        if let Credential::Of { user, .. } = &call.credential {
            self.credential_uses.push((at_ns, user.clone()));
        }
        self.waiting.push(Waiting { call, at_ns, endpoint, secret });
    }

    /// Completes the next call that has waited long enough. Returns it with the user's credential that it
    /// carried, if there is enough evidence of its request to say that this credential has crossed.
    pub fn judge_next(
        &mut self,
        now_ns: Nanos,
        calls: &Calls,
        values: &Values,
    ) -> Option<(UpstreamCall, Option<Arc<str>>)> {
        let caller_of = |call: &UpstreamCall| calls.get(call.by.as_ref()?.request);
        let is_due = |waiting: &mut Waiting| {
            let wait_ns = match caller_of(&waiting.call) {
                Some(caller) if caller.end_ns.is_none() => waits::UPSTREAM_CALL_OF_OPEN_REQUEST_NS,
                _ => waits::UPSTREAM_CALL_NS,
            };
            waiting.at_ns + wait_ns <= now_ns
        };
        let Waiting { mut call, at_ns, endpoint, secret } = self.waiting.pop_front_if(is_due)?;

        let usual_caller = self.endpoints.caller(endpoint, &call.credential, calls, at_ns);
        if call.by.is_none() {
            let reader =
                secret.as_ref().and_then(|secret| self.reader_of(secret, at_ns, calls, values));
            call.by = reader.or(usual_caller);
        }
        let own_credential_unused =
            caller_of(&call).is_some_and(|caller| self.is_own_credential_unused(caller, at_ns));
        call.is_own_credential_unused = own_credential_unused;
        if let Credential::Of { user, .. } = &call.credential {
            call.uses_per_request = self.uses_per_request(user, at_ns, now_ns, calls);
            let request = call.by.as_ref().map(|caller| caller.request);
            let is_bearers = call.by.as_ref().is_some_and(|caller| caller.user == *user);
            if !is_bearers && !call.data_agrees && !own_credential_unused {
                debug!(
                    request,
                    at_ns, "a credential is no crossing: the call's request is not sure"
                );
            }
        }
        let is_caller_known = call.data_agrees || own_credential_unused;
        Some((call, if is_caller_known { secret } else { None }))
    }

    fn uses_of(&self, user: &Arc<str>, from_ns: Nanos, to_ns: Nanos) -> usize {
        let start = self.credential_uses.partition_point(|(at_ns, _)| *at_ns < from_ns);
        self.credential_uses
            .range(start..)
            .take_while(|(at_ns, _)| *at_ns <= to_ns)
            .filter(|(_, known)| known == user)
            .count()
    }

    /// Whether a request was open at `at_ns`, and succeeded without its user's credential ever going out.
    fn is_own_credential_unused(&self, caller: &Call, at_ns: Nanos) -> bool {
        let Some(end_ns) = caller.end_ns else { return false };
        caller.accepted
            && at_ns <= end_ns
            && self.uses_of(caller.user(), caller.start.at_ns, end_ns) == 0
    }

    /// How often a user's credential went out for each request that they had open at `at_ns`.
    fn uses_per_request(&self, user: &Arc<str>, at_ns: Nanos, now_ns: Nanos, calls: &Calls) -> u32 {
        let open: Vec<&Call> =
            calls.during(at_ns, at_ns).filter(|call| call.user() == user).collect();
        let from_ns = open.iter().map(|call| call.start.at_ns).min().unwrap_or(at_ns);
        let to_ns = open.iter().map(|call| call.end_ns.unwrap_or(now_ns)).max().unwrap_or(at_ns);
        let uses = self.uses_of(user, from_ns, to_ns).checked_div(open.len());
        uses.map_or(0, |uses| uses.max(1)) as u32
    }

    /// For a call with no async context: another user's request that had just read its credential from a
    /// slot.
    fn reader_of(
        &self,
        secret: &str,
        at_ns: Nanos,
        calls: &Calls,
        values: &Values,
    ) -> Option<RequestRef> {
        let bearer = values.get(secret)?.owner();
        let is_first_use_since = |read_ns| self.uses_of(bearer, read_ns, at_ns) == 1;
        let has_read_it = |call: &&Call| {
            call.accesses.iter().any(|read| {
                read.written_by.is_some()
                    && read.text.contains(secret)
                    && is_first_use_since(read.by.at_ns)
            })
        };
        let mut others = calls.during(at_ns, at_ns).filter(|call| call.user() != bearer);
        others.find(has_read_it).map(|call| call.start.at(at_ns, None))
    }
}
